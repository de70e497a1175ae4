"""Bursts launched from Python, and timed between two CUDA events with no tracing."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import torch

from orchestrator.engine.timing.bursts import BurstTimer, TimedPair
from orchestrator.engine.timing.lead_in import LeadIn
from orchestrator.platform.gpu_lease import Access
from orchestrator.platform.torch_compat import current_stream_handle, wait_for_gpu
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

    def overrun_us(self) -> float:
        """Waits for the stop. Gives how long other streams stay busy after it."""
        self._end.synchronize()
        started = time.perf_counter()
        wait_for_gpu()
        overrun_us = (time.perf_counter() - started) * 1e6
        return overrun_us if overrun_us > _IDLE_SYNC_US else 0.0

    def read_us(self) -> float:
        return self.overrun_us() + self.elapsed_us()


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
        pair = self._pair
        with pair.running(side):
            wait_for_gpu()
            self._lead_in.unpin()
            self._set_cache()
            self._lead_in.hold(_MARGIN * (self._expected_us[side] * pair.shape.calls + 40))
            results, _ = pair.launch(side, self._stopwatch.start)
            self._stopwatch.stop()
            self._samples.append(self._stopwatch.read_us() / pair.shape.counted)
        pair.outputs.keep(side, results)


class CallTimer(BurstTimer):
    """The pace of calls made back to back from Python. The slower of the host and the device sets it.

    It starts on a shared GPU, where the host's time is right and the device's can only read too long.
    """

    def __init__(self, pair: TimedPair, lead_in: LeadIn) -> None:
        super().__init__(pair)
        self.access, self._lead_in = Access.SHARED, lead_in
        self.host_us: dict[Side, list[float]] = {side: [] for side in Side}
        self._paces_us: dict[Side, list[float]] = {side: [] for side in Side}
        self._queued: list[tuple[Side, float, float, Stopwatch]] = []
        self._device_us: dict[Side, Iterator[float]] = {}

    def excess(self, side: Side, device_us: float) -> float:
        """How many times as long as the host, or as `device_us`, the least disturbed burst so far has taken."""
        bursts = zip(self.host_us[side], self._paces_us[side], strict=True)
        return min(pace_us / max(host_us, device_us) for host_us, pace_us in bursts)

    def take_device_times_from(self, device_us: Mapping[Side, Sequence[float]]) -> None:
        self._device_us = {side: itertools.cycle(device_us[side]) for side in Side}

    def measure_device_times(self) -> None:
        """From now on it has the GPU alone. It forgets the bursts so far, since a kernel may have waited in them."""
        self.access = Access.EXCLUSIVE
        for times in (*self.host_us.values(), *self._paces_us.values()):
            times.clear()

    def prepare(self, pairs: int) -> None:
        self._stopwatches = stopwatches(current_stream_handle(self._lead_in.device), 2 * pairs)

    def time(self, side: Side) -> None:
        pair, stopwatch = self._pair, self._stopwatches[len(self._queued)]
        hosts, paces, lead = self.host_us[side], self._paces_us[side], pair.shape.lead
        is_near_host_bound = min(hosts) > 0.5 * min(paces) if paces else pair.shape.is_full
        with pair.running(side):
            if self.access is Access.EXCLUSIVE:
                wait_for_gpu()
                self._lead_in.unpin()
            pair.warm_up(side, _WARM_CALLS - lead if lead and (is_near_host_bound or self._device_us) else 0)
            if not self._device_us:
                self._lead_in.flush()
            results, host_us = pair.launch(side, stopwatch.start)
            stopwatch.stop()
            overrun_us = stopwatch.overrun_us() if self.access is Access.EXCLUSIVE else 0.0
        self._queued.append((side, host_us, overrun_us, stopwatch))
        pair.outputs.keep(side, results)

    def collect(self) -> list[float | None]:
        queued, self._queued = self._queued, []
        wait_for_gpu()
        for side, host_us, overrun_us, stopwatch in queued:
            pace_us = (stopwatch.elapsed_us() + overrun_us) / self._pair.shape.counted
            self.host_us[side].append(host_us)
            self._paces_us[side].append(pace_us)
            self._samples.append(max(host_us, next(self._device_us[side]) if self._device_us else pace_us))
        return super().collect()
