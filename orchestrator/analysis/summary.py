"""What one run shows."""

from dataclasses import dataclass
from typing import Any

from orchestrator.analysis import sql
from orchestrator.errors import Exit
from orchestrator.lake.reader import Reader, Run
from orchestrator.records import FAILURES, VERDICTS, Status

_FAILED = f"status IN {tuple(map(str, FAILURES))}"
_COUNTS = ", ".join(f"count(*) FILTER (status = '{status}') AS {status}" for status in Status)
# A speedup is null unless the case passed and was timed, so a failure never enters a mean, as 1.0 or otherwise.
_FIGURES = f"""count(*) AS cases, {_COUNTS}, count(*) FILTER ({_FAILED}) AS failed, count(speedup) AS timed,
    exp(avg(ln(speedup))) AS speedup, min(speedup) AS min_speedup, max(speedup) AS max_speedup"""


@dataclass(frozen=True)
class Summary:
    run: Run
    state: str
    total: dict[str, Any]
    operators: list[dict[str, Any]]
    failures: list[dict[str, Any]]
    not_measured: list[dict[str, Any]]  # a reason for each operator and status
    flags: dict[str, int]

    @property
    def exit_code(self) -> Exit:
        if self.total["cases"] < self.run.start["cases"]:
            return Exit.INCOMPLETE
        if not any(self.total[status] for status in VERDICTS):
            return Exit.NOTHING
        return Exit.FAILED if self.total["failed"] else Exit.CLEAN


def summarise(reader: Reader, run: Run) -> Summary:
    columns = ["case_id", "op", "args", "status", "reason", "flags", "speedup"]
    db = sql.connect(m=reader.read("measurements", [run.id], columns))
    flags = sql.rows(
        db, "SELECT flag, count(*) AS cases FROM (SELECT unnest(flags) AS flag FROM m) GROUP BY 1 ORDER BY 1"
    )
    return Summary(
        run,
        reader.state(run),
        sql.rows(db, f"SELECT {_FIGURES} FROM m")[0],
        sql.rows(db, f"SELECT op, {_FIGURES} FROM m GROUP BY op ORDER BY op"),
        sql.rows(
            db, f"SELECT case_id, op, args, status, reason FROM m WHERE {_FAILED} ORDER BY op, length(args), case_id"
        ),
        sql.rows(
            db,
            """SELECT status, op, count(*) AS cases, min(reason) AS reason FROM m
            WHERE status IN ('skipped', 'reference_failed') GROUP BY ALL ORDER BY status, cases DESC, op""",
        ),
        {row["flag"]: row["cases"] for row in flags},
    )
