"""What one run shows. docs/analysis.md defines each figure."""

import math
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis import sql
from orchestrator.analysis.words import counted
from orchestrator.errors import Exit
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.records import FAILURES, VERDICTS, WEAK_ADVICE, Flag, Status

Figures = dict[str, Any]  # what SQL gives for one group of cases, under the names that --json prints

PERF_AT = (1.0, 1.1, 1.5, 2.0)
_FAILED = f"status IN {tuple(map(str, FAILURES))}"
_JUDGED = f"status IN {tuple(map(str, VERDICTS))}"
_COUNTS = ", ".join(f"count(*) FILTER (status = '{status}') AS {status}" for status in Status)
# A speedup is null unless the case passed and was timed, so a failure never enters a mean, as 1.0 or otherwise.
_FIGURES = f"""count(*) AS cases, {_COUNTS}, count(*) FILTER ({_FAILED}) AS failed, count(speedup) AS timed,
    count(*) FILTER ({_JUDGED}) / nullif(count(*), 0) AS coverage,
    count(*) FILTER (status = 'passed') / nullif(count(*) FILTER ({_JUDGED}), 0) AS pass_rate,
    exp(avg(ln(speedup))) AS speedup, min(speedup) AS min_speedup, max(speedup) AS max_speedup,
    exp(avg(ln(call_speedup)) FILTER (speedup IS NOT NULL)) AS call_speedup,
    sum(least(candidate_us, greatest(bytes / $copy / 1e3, flops / $matmul / 1e6)))
        FILTER (speedup IS NOT NULL AND $copy IS NOT NULL)
        / sum(candidate_us) FILTER (speedup IS NOT NULL) AS roofline"""
_COLUMNS = ["case_id", "op", "args", "family", "status", "reason", "flags", "speedup", "candidate_us", "bytes", "flops"]
_COLUMNS += ["call_speedup"]


@dataclass(frozen=True)
class Summary:
    run: Run
    state: str
    total: Figures
    families: list[Figures]
    operators: list[Figures]
    failures: list[Figures]
    not_measured: list[Figures]  # a reason for each operator and status
    flags: dict[str, int]

    @property
    def exit_code(self) -> Exit:
        if self.total["cases"] < self.run.planned:
            return Exit.INCOMPLETE
        if not self.total["coverage"]:
            return Exit.NOTHING
        return Exit.FAILED if self.total["failed"] else Exit.CLEAN

    @property
    def has_call_times(self) -> bool:
        """On a CPU they are the device's times, and older runs have none."""
        return bool(self.run.gpu_name and self.total["call_speedup"])

    @property
    def caveats(self) -> list[str]:
        """Where `passed` means less than usual."""
        found = []
        if (tolerance := self.run.config["measure"].get("tolerance", "strict")) != "strict":
            needed = counted(self.flags.get(Flag.TOLERATED, 0), "case")
            found.append(f"Checked with measure.tolerance={tolerance}. {needed} passed only thanks to it.")
        if weak := self.flags.get(Flag.WEAK):
            found.append(f"{counted(weak, 'case')} passed a weak check. {WEAK_ADVICE}")
        if unsanitized := self.flags.get(Flag.NOT_SANITIZED):
            found.append(f"compute-sanitizer could not run on {counted(unsanitized, 'case')}. `printed` says why.")
        return found

    @property
    def scores(self) -> Figures:
        """BackendBench's, which weigh each operator that the backend has equally."""
        covered = [row for row in self.operators if row["coverage"]]
        correct = [row for row in covered if not row["failed"]]
        speedups = [row["speedup"] for row in correct if row["speedup"]]
        return {
            "correctness": len(correct) / len(covered) if covered else None,
            "performance": math.exp(sum(map(math.log, speedups)) / len(speedups)) if speedups else None,
            "perf_at": {str(p): sum(s > p for s in speedups) / len(covered) for p in PERF_AT if self.total["timed"]},
        }


def summarise(reader: Reader, run: Run) -> Summary:
    db = sql.connect(m=reader.read("measurements", [run.id], _COLUMNS))
    rates = {"copy": run.start["copy_gb_per_s"], "matmul": run.start["matmul_tflops"]}
    flags = sql.rows(db, "SELECT flag, count(*) AS n FROM (SELECT unnest(flags) AS flag FROM m) GROUP BY 1 ORDER BY 1")
    return Summary(
        run,
        reader.state(run),
        sql.rows(db, f"SELECT {_FIGURES} FROM m", **rates)[0],
        sql.rows(db, f"SELECT family, {_FIGURES} FROM m GROUP BY family ORDER BY family", **rates),
        sql.rows(db, f"SELECT op, {_FIGURES} FROM m GROUP BY op ORDER BY op", **rates),
        sql.rows(db, f"SELECT case_id, op, args, status, reason FROM m WHERE {_FAILED} ORDER BY op, length(args), 1"),
        sql.rows(
            db,
            """SELECT status, op, count(*) AS cases, min(reason) AS reason FROM m
            WHERE status IN ('skipped', 'reference_failed') GROUP BY ALL ORDER BY status, cases DESC, op""",
        ),
        {row["flag"]: row["n"] for row in flags},
    )
