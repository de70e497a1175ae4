"""Bursts launched from Python, and timed between two CUDA events with no tracing."""

import math
import time
from collections.abc import Callable, Mapping
from functools import cache
from statistics import median

import torch

from orchestrator.engine.timing.bursts import BurstTimer, TimedPair
from orchestrator.engine.timing.lead_in import LeadIn
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.platform.torch_compat import current_stream_handle, wait_for_gpu
from orchestrator.records import Side

_IDLE_SYNC_US = 25.0  # Waiting for an idle device takes less than this.
_MARGIN = 1.5  # The GPU is held for this many times as long as the launches are expected to take.
USUAL_HOST_US = 20.0  # Few calls take longer to launch.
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

    def overrun_us(self) -> float:
        """Waits for the stop, and gives the time for which other streams are still busy after it."""
        self._end.synchronize()
        started = time.perf_counter()
        wait_for_gpu()
        waited_us = (time.perf_counter() - started) * 1e6
        return waited_us if waited_us > _IDLE_SYNC_US else 0.0


@cache
def stopwatches(stream: int, count: int) -> list[Stopwatch]:
    """For the current stream. They serve case after case, since making one takes longer than a short burst."""
    return [Stopwatch() for _ in range(count)]


class HeldTimer(BurstTimer):
    """The device's time for calls launched one by one. A spinning kernel holds the stream until all are launched."""

    def __init__(
        self, pair: TimedPair, lead_in: LeadIn, set_cache: Callable[[], None], host_us: Mapping[Side, float]
    ) -> None:
        super().__init__(pair)
        self._lead_in, self._set_cache, self._expected_us = lead_in, set_cache, host_us

    def prepare(self, pairs: int) -> None:
        self._stopwatches = iter(stopwatches(current_stream_handle(self._lead_in.device), 2 * pairs))

    def time(self, side: Side) -> None:
        held_us = _MARGIN * (self._expected_us[side] * self._pair.shape.calls + 40)
        self._samples.append(self._burst(side, held_us)[1]())

    def _burst(self, side: Side, held_us: float = 0.0, warm_ups: int = 0) -> tuple[float, Callable[[], float]]:
        """The host's time for each counted call, and a way to read the device's once that has run them."""
        pair, stopwatch, overrun_us = self._pair, next(self._stopwatches), 0.0
        with pair.guard.running(side, self.queues):
            if not self.queues:
                wait_for_gpu()
            self._lead_in.unpin()
            pair.warm_up(side, warm_ups)
            self._set_cache()
            if held_us:
                self._lead_in.hold(held_us)
            results, host_us = pair.launch(side, stopwatch.start)
            stopwatch.stop()
            if not self.queues:
                overrun_us = stopwatch.overrun_us()
        pair.outputs.keep(side, results)
        return host_us, lambda: (stopwatch.elapsed_us() + overrun_us) / pair.shape.counted


class CallTimer(HeldTimer):
    """The pace of calls made back to back from Python. The slower of the host and the device sets it."""

    def __init__(self, pair: TimedPair, lead_in: LeadIn, graph_us: Mapping[Side, float]) -> None:
        """`graph_us` are the times in graphs, if any. Sides that have them keep to one stream and never wait for it."""
        super().__init__(pair, lead_in, lead_in.flush, {})
        self.queues = pair.guard.may_queue and bool(graph_us)
        self._device_us = dict(graph_us or dict.fromkeys(Side, math.inf))
        self._host_us: dict[Side, list[float]] = {side: [] for side in Side}
        self._bursts: list[tuple[Side, float, Callable[[], float]]] = []

    def host_us(self) -> dict[Side, float]:
        return {side: median(samples) for side, samples in self._host_us.items()}

    def time(self, side: Side) -> None:
        lead = self._pair.shape.lead
        is_near_host_bound = min(self._host_us[side], default=USUAL_HOST_US) > 0.5 * self._device_us[side]
        was_deferring = LEASE.is_deferring
        host_us, device_us = self._burst(side, warm_ups=_WARM_CALLS - lead if lead and is_near_host_bound else 0)
        self._bursts.append((side, host_us, device_us))
        if LEASE.is_deferring is was_deferring:  # Otherwise it may hold a wait for the lease.
            self._host_us[side].append(host_us)
        if not self.queues:
            self._device_us[side] = min(self._device_us[side], device_us())

    def expected(self) -> list[float | None] | None:
        return [max(host_us, self._device_us[side]) for side, host_us, _ in self._bursts] if self.queues else None

    def collect(self) -> list[float | None]:
        self._pair.guard.wait_for_queued()
        bursts, self._bursts = self._bursts, []
        return [max(host_us, device_us()) for _, host_us, device_us in bursts]
