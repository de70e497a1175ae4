"""Bursts launched from Python, and timed between two CUDA events with no tracing."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

from orchestrator.engine.timing.bursts import BurstTimer, TimedPair
from orchestrator.engine.timing.lead_in import LeadIn
from orchestrator.platform.gpu_lease import Access
from orchestrator.platform.torch_compat import wait_for_gpu
from orchestrator.records import Side

_IDLE_SYNC_US = 25.0  # Waiting for an idle device takes less than this.
_MARGIN = 1.5  # The GPU is held for this many times as long as the launches are expected to take.
_WARM_CALLS = 12  # The first calls after other work find the CPU's caches cold, which those of a loop do not.
_HOST_BOUND = 0.7  # Under this share of the host's time, the device's does not set the pace.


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
        """Work that other streams are still busy with after the stop counts too."""
        self._end.synchronize()
        started = time.perf_counter()
        wait_for_gpu()
        overrun_us = (time.perf_counter() - started) * 1e6
        return self.elapsed_us() + (overrun_us > _IDLE_SYNC_US) * overrun_us


class QueuedTimer(BurstTimer):
    """The device's time for calls launched one by one. The whole burst is queued before it starts."""

    def __init__(
        self, pair: TimedPair, lead_in: LeadIn, set_cache: Callable[[], None], host_us: Mapping[Side, float]
    ) -> None:
        super().__init__(pair)
        self._lead_in, self._set_cache, self._stopwatch = lead_in, set_cache, Stopwatch()
        self._expected_us = host_us

    def time(self, side: Side) -> None:
        self._samples.append(self._burst(side, queued=True)[1])

    def _burst(self, side: Side, queued: bool, warm_ups: int = 0) -> tuple[float, float]:
        """The host's time and the device's, for each counted call. Unless `queued`, the device may wait for calls."""
        pair = self._pair
        with pair.running(side):
            wait_for_gpu()
            self._lead_in.unpin()
            expected_us = pair.warm_up(side, warm_ups) or self._expected_us.get(side, 0.0)
            self._set_cache()
            if queued:
                self._lead_in.hold(_MARGIN * (expected_us * pair.shape.calls + 40))
            results, host_us = pair.launch(side, self._stopwatch.start)
            self._stopwatch.stop()
            device_us = self._stopwatch.read_us() / pair.shape.counted
        pair.outputs.keep(side, results)
        return host_us, device_us


class CallTimer(QueuedTimer):
    """The pace of calls made back to back from Python. The slower of the host and the device sets it.

    With `probing`, the first pair only finds out which that is. Other work on the GPU can only add to the device's
    time. So if the host is the slower all the same, the rest need no more than the host's clock and a shared GPU.
    """

    def __init__(self, pair: TimedPair, lead_in: LeadIn, probing: bool) -> None:
        super().__init__(pair, lead_in, lead_in.flush, {})
        self._host_us: dict[Side, list[float]] = {side: [] for side in Side}
        self._to_probe = set(Side) if probing else set()
        self._near_host_bound: set[Side] = set()  # The others need no warm calls.
        self._host_bound: dict[Side, float] = {}  # Each with the most that the device takes.

    def host_us(self) -> dict[Side, float]:
        return {side: median(samples) for side, samples in self._host_us.items()}

    def time(self, side: Side) -> None:
        lead, probing = self._pair.shape.lead, side in self._to_probe
        warm_ups = _WARM_CALLS - lead if lead and (probing or side in self._near_host_bound) else 0
        if self.access is Access.SHARED:
            host_us, device_us = self._launch_only(side, warm_ups), self._host_bound[side]
        else:
            host_us, device_us = self._burst(side, probing, warm_ups)
        self._samples.append(max(host_us, device_us))
        self._host_us[side].append(host_us)
        if min(self._host_us[side]) > 0.5 * device_us:
            self._near_host_bound.add(side)
        if probing and device_us < _HOST_BOUND * host_us:
            self._host_bound[side] = device_us
        self._to_probe.discard(side)
        if len(self._host_bound) == len(Side):
            self.access = Access.SHARED

    def _launch_only(self, side: Side, warm_ups: int) -> float:
        with self._pair.running(side):
            self._pair.warm_up(side, warm_ups)
            results, host_us = self._pair.launch(side)
        self._pair.outputs.keep(side, results)
        return host_us
