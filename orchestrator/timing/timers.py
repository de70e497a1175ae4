"""Three ways to time a call. Each sample is `begin`, any set-up, `arm`, the call, `end`."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import torch

from orchestrator.compat import spin, wait_for_gpu
from orchestrator.errors import UserError
from orchestrator.timing.cupti import Activity, Cupti, CuptiError

_MAX_LEAD_US = 2000.0


class Timer(Protocol):
    name: str

    def session(self) -> contextlib.AbstractContextManager[None]: ...
    def begin(self) -> None: ...
    def arm(self, host_us: float) -> None:
        """`host_us` is how long the call is expected to take to launch."""

    def end(self) -> None: ...
    def collect(self) -> list[float | None]:
        """Microseconds for each sample since the last call; None where nothing ran on the device."""


class _DirectTimer:
    """A timer that knows each sample as it ends."""

    def __init__(self) -> None:
        self._samples: list[float | None] = []

    def session(self) -> contextlib.AbstractContextManager[None]:
        self._samples = []
        return contextlib.nullcontext()

    def begin(self) -> None:
        pass

    def collect(self) -> list[float | None]:
        samples, self._samples = self._samples, []
        return samples


class WallTimer(_DirectTimer):
    name = "wall"
    _started = 0.0

    def arm(self, host_us: float) -> None:
        self._started = time.perf_counter()

    def end(self) -> None:
        self._samples.append((time.perf_counter() - self._started) * 1e6)


class LeadIn:
    """Empties the L2 cache, then keeps the GPU busy until the host has queued the whole call.

    The gaps that remain between a call's kernels are the device's own, or come from the call waiting on the device.
    """

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        # Reading leaves clean lines. Writing would leave dirty ones, and bill their eviction to the call.
        self._buffer = torch.ones(2 * properties.L2_cache_size // 4096, 1024, device=device)
        self._sums = self._buffer.sum(1)
        self._cycles_per_us = 1e6 / min(elapsed_us(lambda: spin(1_000_000)) for _ in range(3))
        self._flush_us = min(elapsed_us(self._flush) for _ in range(3))

    def __call__(self, host_us: float) -> None:
        self._flush()
        wait_us = min(1.25 * host_us + 25 - self._flush_us, _MAX_LEAD_US)
        spin(int(max(wait_us, 2.0) * self._cycles_per_us))

    def _flush(self) -> None:
        torch.sum(self._buffer, 1, out=self._sums)


class CuptiTimer:
    name = "cupti"

    def __init__(self, device: torch.device) -> None:
        self._lead_in = LeadIn(device)
        self._cupti = Cupti()
        self._marker = torch.empty(1, dtype=torch.uint64, device=device)  # no real kernel fills this dtype
        self._count = 0
        with self.session():
            self._marker.fill_(1)
            spin(1)
            wait_for_gpu()
            records = self._cupti.take()
        if len(records) != 2 or b"spin" not in ctypes.string_at(records[1].name):
            raise CuptiError("CUPTI does not report kernels; another profiler may be attached")
        self._marker_name, self._spin_name = (record.name for record in records)
        self._tracing_us = 0.0
        self._tracing_us = self._cost_of_tracing()

    def _cost_of_tracing(self) -> float:
        """Tracing widens each gap between two kernels by about 0.2 µs, which a call of many should not pay for."""

        def traced(kernels: int) -> float:
            with self.session():
                for _ in range(5):
                    self.begin()
                    self.arm(_MAX_LEAD_US)
                    spin_often(kernels)
                    self.end()
                return min(filter(None, self.collect()))

        def spin_often(kernels: int) -> None:
            for _ in range(kernels):
                spin(2000)

        untraced = [min(elapsed_us(partial(spin_often, kernels)) for _ in range(5)) for kernels in (1, 51)]
        return min(max((traced(51) - traced(1) - untraced[1] + untraced[0]) / 50, 0.0), 0.5)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        self._count = 0
        self._cupti.start()
        try:
            yield
        finally:
            with contextlib.suppress(CuptiError):  # after a fault on the GPU, which is the error to report
                self._cupti.stop()
                if self._count:
                    self._cupti.take()

    def begin(self) -> None:
        self._count += 1
        self._marker.fill_(1)

    def arm(self, host_us: float) -> None:
        self._lead_in(host_us)

    def end(self) -> None:
        wait_for_gpu()

    def collect(self) -> list[float | None]:
        """A sample is all that was launched after its lead-in and before the next marker, on any stream or thread."""
        samples: list[list[Activity]] = []
        for record in self._cupti.take():
            if record.name == self._marker_name:
                samples.append([])
            elif samples and (samples[-1] or record.name == self._spin_name):
                samples[-1].append(record)
        count, self._count = self._count, 0
        if len(samples) != count or not all(samples):
            raise CuptiError(f"CUPTI reported {len(samples)} of {count} samples")
        return [device_time_us(work, lead_in.end_ns, self._tracing_us) for lead_in, *work in samples]


def device_time_us(records: list[Activity], lead_in_end_ns: int, tracing_us: float) -> float | None:
    """From the first start to the last end. Work on another stream can start early; its wait for us is not counted."""
    if not records:
        return None
    records = sorted(records, key=lambda record: record.start_ns)
    total_ns, reached = 0.0, records[0].start_ns
    for record in records:
        total_ns += max(record.start_ns - max(reached, lead_in_end_ns) - tracing_us * 1000, 0)  # the gap before it
        total_ns += max(record.end_ns - max(reached, record.start_ns), 0)
        reached = max(reached, record.end_ns)
    return max(total_ns, 1) / 1000


class EventTimer(_DirectTimer):
    """Reads high, as the events take time themselves, and cannot tell a call that launches nothing."""

    name = "events"
    _IDLE_SYNC_US = 25.0  # waiting for an idle device takes less than this

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._lead_in = LeadIn(device)
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def arm(self, host_us: float) -> None:
        self._lead_in(host_us + 10)
        self._start.record()

    def end(self) -> None:
        self._end.record()
        self._end.synchronize()
        started = time.perf_counter()
        wait_for_gpu()  # other streams may still be busy
        overrun_us = (time.perf_counter() - started) * 1e6
        self._samples.append(self._start.elapsed_time(self._end) * 1e3 + (overrun_us > self._IDLE_SYNC_US) * overrun_us)


def elapsed_us(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    spin(2_000_000)  # so that the launch is not timed
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def make_timer(device: torch.device, choice: str) -> Timer:
    if device.type != "cuda":
        return WallTimer()
    if choice != "events":
        try:
            return CuptiTimer(device)
        except (CuptiError, OSError) as error:
            if choice == "cupti":
                raise UserError(f"measure.timer=cupti cannot be used: {error}.") from None
    return EventTimer(device)
