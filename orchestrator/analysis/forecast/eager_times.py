"""Eager's time for each case: from the runs at hand, and for the cases that they declined, from runs of eager."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.analysis.forecast.routing import CallTimes, times_of
from orchestrator.analysis.roofline import CaseCost
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.records import Status

_RECENT_RUNS = 256  # How far back the search goes, so that it costs the same in any lake.
_MAX_LENDERS = 8
_COLUMNS = ["case_id", "args", "status", "timer", "bytes", "flops", "gpu_name"]
_COLUMNS += ["reference_us", "reference_host_us"]


@dataclass(frozen=True)
class EagerCall:
    run_id: str  # The run that timed it.
    time_us: float  # 0 if it launches nothing.
    times: CallTimes
    work: CaseCost


@dataclass
class EagerTimes:
    reader: Reader
    runs: Sequence[Run]
    calls: dict[str, EagerCall] = field(default_factory=dict)  # By case.
    beyond_eager: set[str] = field(default_factory=set)  # The cases that a run of eager could not time either.

    def __post_init__(self) -> None:
        for run in self.runs:
            self._read(run)

    @cached_property
    def lenders(self) -> list[Run]:
        """The runs of eager whose times compare with these runs', the likeliest to serve first."""
        first, own = self.runs[0], {run.id for run in self.runs}
        alike = [
            other
            for other in itertools.islice(self.reader.newest_first(), _RECENT_RUNS)
            if other.backend == "eager" and other.timed and not other.conditions.mismatch(first.conditions)
        ]

        def fitness(other: Run) -> tuple[bool, bool, bool, bool, int]:
            same_torch = other.versions.get("torch") == first.versions.get("torch")
            return other.suite == first.suite, same_torch, other.traits.times_calls, other.complete, other.planned

        return sorted((other for other in alike if other.id not in own), key=fitness, reverse=True)[:_MAX_LENDERS]

    def borrow(self, case_ids: Collection[str]) -> None:
        """Reads one lender after another, until these cases all have a time."""
        if missing := set(case_ids) - self.calls.keys():
            for lender in self.lenders:
                self._read(lender, missing)
                if not (missing := missing - self.calls.keys()):
                    return

    def _read(self, run: Run, wanted: Collection[str] | None = None) -> None:
        for row in self.reader.read("measurements", [run.id], _COLUMNS).to_pylist():
            case_id = row["case_id"]
            if case_id in self.calls or (wanted is not None and case_id not in wanted):
                continue
            if row["timer"]:
                work = CaseCost(row["args"], row["bytes"], row["flops"])
                self.calls[case_id] = EagerCall(run.id, row["reference_us"] or 0.0, times_of(row, "reference"), work)
            elif run.backend == "eager" and row["status"] in (Status.SKIPPED, Status.REFERENCE_FAILED):
                self.beyond_eager.add(case_id)
