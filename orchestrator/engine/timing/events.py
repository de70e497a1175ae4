"""Bursts launched from Python, and timed between two CUDA events with no tracing."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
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
            pair.warm_up(side, warm_ups)
            self._set_cache()
            if queued:
                self._lead_in.hold(_MARGIN * (self._expected_us[side] * pair.shape.calls + 40))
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
        self._paces_us: dict[Side, list[float]] = {side: [] for side in Side}
        self._device_us: dict[Side, Iterator[float]] = {}

    def host_us(self) -> dict[Side, float]:
        return {side: median(samples) for side, samples in self._host_us.items()}

    def excess(self, side: Side, device_us: float) -> float:
        """How many times as long as the host, or as `device_us`, the least disturbed burst so far has taken."""
        bursts = zip(self._host_us[side], self._paces_us[side], strict=True)
        return min(pace_us / max(host_us, device_us) for host_us, pace_us in bursts)

    def time_host_only(self, device_us: Mapping[Side, Sequence[float]]) -> None:
        """Takes the device's part from these samples. The rest can then be timed on a shared GPU."""
        self.access, self._device_us = Access.SHARED, {side: itertools.cycle(device_us[side]) for side in Side}

    def time(self, side: Side) -> None:
        lead, hosts, paces = self._pair.shape.lead, self._host_us[side], self._paces_us[side]
        is_near_host_bound = min(hosts) > 0.5 * min(paces) if hosts else self._pair.shape.is_full
        host_us, pace_us = self._burst(side, False, _WARM_CALLS - lead if lead and is_near_host_bound else 0)
        hosts.append(host_us)
        paces.append(pace_us)
        self._samples.append(max(host_us, next(self._device_us[side]) if self._device_us else pace_us))
