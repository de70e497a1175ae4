"""Bursts launched from Python, and timed between two CUDA events with no tracing."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from statistics import median

import torch

from orchestrator.engine.timing.bursts import BurstTimer, TimedPair
from orchestrator.engine.timing.lead_in import LeadIn
from orchestrator.platform.torch_compat import wait_for_gpu
from orchestrator.records import Side

_IDLE_SYNC_US = 25.0  # Waiting for an idle device takes less than this.
_MARGIN = 1.5  # The GPU is held for this many times as long as the launches are expected to take.
_WARM_CALLS = 12  # The first calls after other work find the CPU's caches cold, which those of a loop do not.


class Stopwatch:
    def __init__(self) -> None:
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._stream = torch.cuda.current_stream()

    def start(self) -> None:
        self._start.record(self._stream)

    def stop(self) -> None:
        self._end.record(self._stream)

    def elapsed_us(self) -> float:
        """Call this once the GPU has reached the stop."""
        return self._start.elapsed_time(self._end) * 1e3

    def read_us(self) -> float:
        """Waits for the stop. Work that other streams are still busy with after it counts too."""
        self._end.synchronize()
        started = time.perf_counter()
        wait_for_gpu()
        overrun_us = (time.perf_counter() - started) * 1e6
        return self.elapsed_us() + (overrun_us > _IDLE_SYNC_US) * overrun_us


@cache
def stopwatches(stream: int, count: int) -> list[Stopwatch]:
    """For the current stream. They serve case after case, since making one takes longer than a short burst."""
    return [Stopwatch() for _ in range(count)]


class QueuedTimer(BurstTimer):
    """The device's time for calls launched one by one. The whole burst is queued before it starts."""

    def __init__(
        self, pair: TimedPair, lead_in: LeadIn, set_cache: Callable[[], None], host_us: Mapping[Side, float]
    ) -> None:
        super().__init__(pair)
        self._lead_in, self._set_cache, self._stopwatch = lead_in, set_cache, Stopwatch()
        self._expected_us = host_us

    def time(self, side: Side) -> None:
        held_us = _MARGIN * (self._expected_us[side] * self._pair.shape.calls + 40)
        self._samples.append(self._burst(side, held_us)[1])

    def _burst(self, side: Side, held_us: float = 0.0, warm_ups: int = 0) -> tuple[float, float]:
        """The host's time and the device's, for each counted call. Unless it is held, the device may wait for calls."""
        pair = self._pair
        with pair.running(side):
            wait_for_gpu()
            self._lead_in.unpin()
            pair.warm_up(side, warm_ups)
            self._set_cache()
            if held_us:
                self._lead_in.hold(held_us)
            results, host_us = pair.launch(side, self._stopwatch.start)
            self._stopwatch.stop()
            device_us = self._stopwatch.read_us() / pair.shape.counted
        pair.outputs.keep(side, results)
        return host_us, device_us


class CallTimer(QueuedTimer):
    """The pace of calls made back to back from Python. The slower of the host and the device sets it."""

    def __init__(self, pair: TimedPair, lead_in: LeadIn) -> None:
        super().__init__(pair, lead_in, lead_in.flush, {})
        self._host_us: dict[Side, list[float]] = {side: [] for side in Side}
        self._near_host_bound: set[Side] = set()  # The others need no warm calls.

    def host_us(self) -> dict[Side, float]:
        return {side: median(samples) for side, samples in self._host_us.items()}

    def time(self, side: Side) -> None:
        lead = self._pair.shape.lead
        warm_ups = _WARM_CALLS - lead if lead and side in self._near_host_bound else 0
        host_us, device_us = self._burst(side, warm_ups=warm_ups)
        self._host_us[side].append(host_us)
        if min(self._host_us[side]) > 0.5 * device_us:
            self._near_host_bound.add(side)
        self._samples.append(max(host_us, device_us))
