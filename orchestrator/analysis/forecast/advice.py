"""Where a kernel could save most time: among the operators that lack one, and among those that have one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.analysis.forecast.eager_times import EagerTimes
from orchestrator.analysis.forecast.model_calls import launches_nothing
from orchestrator.analysis.noisy import read_usable
from orchestrator.analysis.roofline import CaseCost, Roofline
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.records import FAILURES, Status

_COLUMNS = ["case_id", "op", "args", "status", "models", "calls", "speedup", "candidate_us", "bytes", "flops"]


@dataclass(frozen=True)
class NextKernel:
    """An operator's cases that the backend declined or failed."""

    op: str
    calls: int
    models: int
    failed: int  # Cases.
    untimed: int  # Cases that have no time, and are in none of the figures below.
    eager_ms: float | None
    share: float | None  # Of eager's time for the whole suite, if that is known.
    saving_ms: float | None  # With a kernel at the roofline. Without a GPU there is none.


@dataclass(frozen=True)
class SlowKernel:
    """An operator's passing cases."""

    op: str
    calls: int
    candidate_ms: float
    saving_ms: float


class _Case(NamedTuple):
    calls: int
    models: list[str]
    failed: bool
    time_us: float | None  # This and the next are for all of its calls.
    saving_us: float | None


class Advice:
    def __init__(self, reader: Reader, run: Run, eager: EagerTimes) -> None:
        self._run, self._eager, self._roofline = run, eager, Roofline.of(run)
        self._rows = read_usable(reader, [run.id], _COLUMNS).to_pylist()
        for row in self._rows:
            row["calls"] = 1 if row["calls"] is None else row["calls"]
        eager.borrow([row["case_id"] for row in self._rows])

    def next_kernels(self) -> list[NextKernel]:
        """By the time to be saved. Where that is not known they follow by eager's time, and then by calls."""
        by_op: dict[str, list[_Case]] = defaultdict(list)
        for row in self._rows:
            if row["status"] in (Status.UNSUPPORTED, *FAILURES) and not launches_nothing(row["op"]):
                call = self._eager.calls.get(row["case_id"])
                if call is None and row["case_id"] not in self._eager.beyond_eager:
                    by_op[row["op"]].append(self._case(row, None, None))
                elif call and call.time_us:
                    by_op[row["op"]].append(self._case(row, call.work, call.time_us))
        whole_ms = self._whole_eager_ms()
        found = [_next_kernel(op, cases, whole_ms) for op, cases in by_op.items()]
        useful = (one for one in found if one.saving_ms != 0 or one.untimed)
        return sorted(useful, key=lambda one: (-(one.saving_ms or 0), -(one.eager_ms or 0), -one.calls, one.op))

    def furthest_from_roofline(self) -> list[SlowKernel]:
        by_op: dict[str, list[_Case]] = defaultdict(list)
        for row in self._rows:
            if row["speedup"]:
                work = CaseCost(row["args"], row["bytes"], row["flops"])
                by_op[row["op"]].append(self._case(row, work, row["candidate_us"]))
        found = [
            SlowKernel(op, sum(case.calls for case in cases), _ms(case.time_us for case in cases) or 0.0, saving_ms)
            for op, cases in by_op.items()
            if (saving_ms := _ms(case.saving_us for case in cases))
        ]
        return sorted(found, key=lambda one: (-one.saving_ms, one.op))

    def _case(self, row: dict, work: CaseCost | None, time_us: float | None) -> _Case:
        calls = row["calls"]
        saving_us = self._roofline.saving_us(work, time_us) if self._roofline and work and time_us else None
        totals = (None if value is None else calls * value for value in (time_us, saving_us))
        return _Case(calls, row["models"] or [], row["status"] in FAILURES, *totals)

    def _whole_eager_ms(self) -> float | None:
        """Sums eager's time over the cases that can be timed here. It is None if some were not."""
        known, beyond = self._eager.calls, self._eager.beyond_eager
        rows = [row for row in self._rows if row["case_id"] in known or not launches_nothing(row["op"])]
        untimed = {row["case_id"] for row in rows} - known.keys() - beyond
        if untimed or len(self._rows) < self._run.planned:
            return None
        return _ms(row["calls"] * known[row["case_id"]].time_us for row in rows if row["case_id"] in known)


def _next_kernel(op: str, cases: list[_Case], whole_ms: float | None) -> NextKernel:
    eager_ms = _ms(case.time_us for case in cases)
    return NextKernel(
        op,
        calls=sum(case.calls for case in cases),
        models=len({model for case in cases for model in case.models}),
        failed=sum(case.failed for case in cases),
        untimed=sum(case.time_us is None for case in cases),
        eager_ms=eager_ms,
        share=eager_ms / whole_ms if eager_ms and whole_ms else None,
        saving_ms=_ms(case.saving_us for case in cases),
    )


def _ms(times_us: Iterable[float | None]) -> float | None:
    known = [time_us for time_us in times_us if time_us is not None]
    return sum(known) / 1e3 if known else None
