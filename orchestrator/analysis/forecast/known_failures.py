"""What the whole lake knows against the kernels of some runs. `apply` uses no kernel that it has cause to doubt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

import pyarrow.compute as pc

from orchestrator.lake.loaded import loaded_the_same
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.operators.migration import current_name
from orchestrator.records import FAILURES, Flag, Status

_COLUMNS = ["run_id", "case_id", "op", "status", "flags", "measured_at"]


@dataclass
class KnownFailures:
    """Of one run's code, in any run that had the same digest and loaded the same files."""

    crashes: dict[str, str] = field(default_factory=dict)  # By operator, a run with a crash or a flaky failure.
    failed_at: dict[str, datetime] = field(default_factory=dict)  # By case, its last failure on this GPU model.

    def rule_out(self, op: str, case_id: str, passed_at: datetime) -> bool:
        """A crash counts against all of the operator's cases, since the case that shows it need not be its cause."""
        failed_since = case_id in self.failed_at and self.failed_at[case_id] >= passed_at
        return failed_since or current_name(op) in self.crashes


def known_failures(reader: Reader, run: Run, among: Sequence[Run]) -> KnownFailures:
    """`among` are the runs to look in."""
    failing = (other for other in among if other.backend_digest == run.backend_digest and _may_fail(other))
    same_code = {other.id: other for other in failing if other.id == run.id or loaded_the_same(reader, run, other)}
    rows = reader.read("measurements", same_code, _COLUMNS)
    found = KnownFailures()
    for row in rows.filter(pc.field("status").isin(FAILURES)).to_pylist():
        if row["status"] == Status.CRASHED or Flag.INTERMITTENT in (row["flags"] or ()):
            found.crashes[current_name(row["op"])] = row["run_id"]
        elif same_code[row["run_id"]].gpu_name == run.gpu_name:
            last = found.failed_at.get(row["case_id"], row["measured_at"])
            found.failed_at[row["case_id"]] = max(last, row["measured_at"])
    return found


def _may_fail(run: Run) -> bool:
    """A finished run has counted its statuses, so most runs need not be read."""
    return not run.finish or any(count and status in FAILURES for status, count in run.finish["statuses"] or ())
