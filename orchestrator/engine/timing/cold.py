"""`measure.cache=cold`: one call at a time, with L2 emptied before it, timed by CUPTI's records."""

import contextlib
import ctypes
from collections.abc import Iterator
from functools import partial

import torch

from orchestrator.engine.timing.bursts import BurstTimer, TimedPair
from orchestrator.engine.timing.cupti import Activity, Cupti, CuptiError
from orchestrator.engine.timing.lead_in import LeadIn, elapsed_us
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.platform.torch_compat import spin, wait_for_gpu
from orchestrator.records import Side

_MAX_LEAD_US = 2000.0


class Tracer:
    """A sample is all that is launched between `arm` and `end`, on any stream or thread."""

    def __init__(self, device: torch.device, lead_in: LeadIn) -> None:
        self._lead_in = lead_in
        self._cupti = Cupti()
        self._marker = torch.empty(1, dtype=torch.uint64, device=device)  # No real kernel fills this dtype.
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
        self._tracing_us = LEASE.calibrated("tracing", self._cost_of_tracing)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        self._count = 0
        self._cupti.start()
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # It fails after a fault on the GPU, which is the error to report.
                self._cupti.stop()
                wait_for_gpu()
                self._cupti.take()  # Or its buffer would go to whoever profiles next.

    def arm(self, host_us: float) -> None:
        """Empties L2, then keeps the GPU busy until the host has queued the whole call, which takes it `host_us`.

        The gaps that remain between a call's kernels are the device's own, or come from the call waiting on the device.
        """
        self._count += 1
        wait_for_gpu()
        self._marker.fill_(1)
        self._lead_in.unpin()
        self._lead_in.flush()
        self._lead_in.hold(min(1.25 * host_us + 25 - self._lead_in.flush_us, _MAX_LEAD_US))

    def end(self) -> None:
        wait_for_gpu()
        self._marker.fill_(1)

    def collect(self) -> list[float | None]:
        wait_for_gpu()
        stretches: list[list[Activity]] = [[]]
        for record in self._cupti.take():
            if record.name == self._marker_name:
                stretches.append([])
            elif stretches[-1] or record.name == self._spin_name:
                stretches[-1].append(record)
        samples = stretches[1::2]  # Each starts at its lead-in. What lies between two samples is not timed.
        count, self._count = self._count, 0
        if len(samples) != count or not all(samples):
            raise CuptiError(f"CUPTI reported {len(samples)} of {count} samples")
        return [device_time_us(work, lead_in.end_ns, self._tracing_us) for lead_in, *work in samples]

    def _cost_of_tracing(self) -> float:
        """Tracing widens each gap between two kernels by about 0.2 µs, which a call of many should not pay for."""

        def traced(kernels: int) -> float:
            with self.session():
                for _ in range(5):
                    self.arm(_MAX_LEAD_US)
                    spin_often(kernels)
                    self.end()
                return min(filter(None, self.collect()))

        def spin_often(kernels: int) -> None:
            for _ in range(kernels):
                spin(2000)

        untraced = [min(elapsed_us(partial(spin_often, kernels)) for _ in range(5)) for kernels in (1, 51)]
        return min(max((traced(51) - traced(1) - untraced[1] + untraced[0]) / 50, 0.0), 0.5)


class TracedTimer(BurstTimer):
    """Use it inside the tracer's session."""

    def __init__(self, pair: TimedPair, tracer: Tracer, host_us: dict[Side, float]) -> None:
        super().__init__(pair)
        self._tracer, self._host_us = tracer, dict(host_us)
        self._first = set(Side)

    def time(self, side: Side) -> None:
        with self._pair.guard.running(side):
            # A lone call under tracing takes the host longer than one in a burst, until it has been measured.
            expected_us = self._host_us[side] * (3 if side in self._first else 1) + 10
            results, self._host_us[side] = self._pair.launch(side, partial(self._tracer.arm, expected_us))
            self._tracer.end()
        self._first.discard(side)
        self._pair.outputs.keep(side, results)

    def collect(self) -> list[float | None]:
        return self._tracer.collect()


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
