"""The part of a measurement that runs are judged on, as typed records."""

from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.records import FAILURES, VERDICTS, Flag, Status

# A flag that no measurement has. The analysis adds it to the results of a GPU that it finds slow.
SLOW_GPU = "slow_gpu"


class Floor(NamedTuple):
    """The least change that counts."""

    share: float
    us: float

    def __str__(self) -> str:
        return f"{self.share:.0%} and {self.us:g} µs"


@dataclass(frozen=True)
class WatchedTime:
    """A pair of times that the regression rule, the accepted levels and `history` all follow."""

    name: str
    reference: str  # this and the next three are columns of `measurements`
    candidate: str
    speedup: str
    speedup_high: str
    # When the candidate moves against the reference that was timed beside it, the machine's state cancels out.
    # A change that has no such control has to be larger.
    controlled: Floor
    uncontrolled: Floor
    operator_shares: tuple[float, float]  # The same two floors, for the median over an operator's cases.
    follows_host: bool = False  # It moves with the CPU that launches the calls, which is noisier than a GPU.

    @property
    def columns(self) -> tuple[str, str, str, str]:
        return self.reference, self.candidate, self.speedup, self.speedup_high

    def is_taken_by(self, timer: str | None) -> bool:
        """On a CPU the call's time is the device's, and is watched only once."""
        return not (self.follows_host and timer == "wall")


WATCHED = (
    WatchedTime(
        "device",
        *("reference_us", "candidate_us", "speedup", "speedup_high"),
        controlled=Floor(0.05, 1),
        uncontrolled=Floor(0.08, 2),
        operator_shares=(0.02, 0.05),
    ),
    WatchedTime(
        "call",
        *("reference_call_us", "candidate_call_us", "call_speedup", "call_speedup_high"),
        controlled=Floor(0.2, 5),
        uncontrolled=Floor(0.5, 15),
        operator_shares=(0.15, 0.35),
        follows_host=True,
    ),
)
TIME_COLUMNS = [column for watched in WATCHED for column in watched.columns]


class CaseTimes(NamedTuple):
    reference_us: float
    candidate_us: float
    speedup: float
    speedup_high: float


class CaseResult(NamedTuple):
    """One case in one run. An accepted level keeps only the fields before `op`."""

    times: tuple[CaseTimes | None, ...]  # for each of WATCHED; None where the case earned no speedup
    run_id: str
    case_id: str
    status: str
    timer: str | None
    flags: list[str]
    gpu_uuid: str | None = None
    op: str = ""
    args: str = ""
    models: list[str] | None = None
    reason: str | None = None

    @property
    def passed(self) -> bool:
        return self.status == Status.PASSED

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    @property
    def has_verdict(self) -> bool:
        return self.status in VERDICTS

    @property
    def disturbances(self) -> set[str]:
        return {flag for flag in self.flags if flag in (Flag.THROTTLED, Flag.SHARED, SLOW_GPU)}

    @property
    def noisy(self) -> bool:
        return Flag.NOISY in self.flags


Results = dict[str, CaseResult]  # by case id
RESULT_COLUMNS = [*CaseResult._fields[1:], *TIME_COLUMNS]


def typed_results(table: pa.Table) -> list[CaseResult]:
    """From a table that has the time columns, and a leading part of the other fields."""
    fields = [table[name].to_pylist() for name in CaseResult._fields if name in table.column_names]
    times = zip(*(_times(table, watched) for watched in WATCHED), strict=True)
    return [CaseResult(*values) for values in zip(times, *fields, strict=True)]


def _times(table: pa.Table, watched: WatchedTime) -> list[CaseTimes | None]:
    rows = zip(*(table[name].to_pylist() for name in (*watched.columns, "timer")), strict=True)
    return [
        CaseTimes(eager, kernel, speedup, high or speedup) if speedup and watched.is_taken_by(timer) else None
        for eager, kernel, speedup, high, timer in rows
    ]


def for_cases(table: pa.Table, case_ids: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Takes a table's row for each of these cases, in their order. A case that it lacks gets a row of nulls."""
    return table.take(pc.index_in(case_ids, table["case_id"].combine_chunks()))
