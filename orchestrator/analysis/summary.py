"""What one run shows. docs/analysis.md defines each figure."""

import math
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from orchestrator.analysis.formatting import counted
from orchestrator.analysis.noisy import read_usable
from orchestrator.analysis.roofline import HIGHEST_SHARE, CaseCost, Roofline
from orchestrator.analysis.sql import connection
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
    sum(least_us) FILTER (NOT above_roofline) / sum(candidate_us) FILTER (NOT above_roofline) AS roofline,
    count(*) FILTER (above_roofline) AS above_roofline"""
_NOT_MEASURED = """SELECT status, op, count(*) AS cases, min(reason) AS reason FROM m
    WHERE status IN ('skipped', 'reference_failed', 'check_failed') GROUP BY ALL ORDER BY status, cases DESC, op"""
_WITH_RANKS = """SELECT case_id, op, args, ranks, interconnect, candidate_us, rank_us, speedup, bus_gb_per_s FROM m
    WHERE rank_us IS NOT NULL ORDER BY op, ranks, bytes, case_id"""
# Reasons that differ only in their numbers are one reason, which is given without the details that hold those numbers.
_MAIN_REASONS = r"""SELECT status, count(*) AS cases,
    if(min(reason) = max(reason), min(reason), regexp_replace(min(reason), ' \([^)]*\d[^)]*\)|: .*\d.*', '', 'g'))
    FROM m WHERE reason IS NOT NULL GROUP BY status, regexp_replace(reason, '\b\d[\d,.]*', '', 'g')
    QUALIFY row_number() OVER (PARTITION BY status ORDER BY cases DESC, min(reason)) = 1"""
# A case that beats the roofline by far has a wrong count or a wrong time. It would hide how slow the others are.
_ROWS = f"CREATE TEMP VIEW m AS SELECT *, least_us > {HIGHEST_SHARE} * candidate_us AS above_roofline FROM measured"
_COLUMNS = ["case_id", "op", "args", "family", "status", "reason", "flags", "speedup", "candidate_us", "bytes", "flops"]
_COLUMNS += ["call_speedup", "timer", "ranks", "interconnect", "rank_us", "bus_gb_per_s"]
_TIMING_CAVEATS = {
    Flag.FEW_CORES: "had too few cores for the workers of a node, so waits for the CPU may be in the times. "
    "Give each worker a core; under Slurm, add --cpus-per-gpu=2.",
    Flag.NOISY: "had times too noisy to give a speedup, and no figure here includes them. "
    "Measure them again on an idle machine, or with measure=precise.",
    Flag.NO_GRAPH: "could not be captured in a CUDA graph, so the device's times hold the gaps between launches.",
    Flag.SHARED: "shared a GPU with another process, which may have slowed either side.",
}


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
    statuses: dict[str, int] = field(default_factory=dict)  # Those that occur, with any from a later version.
    untimed: dict[str, int] = field(default_factory=dict)  # The flags of the cases that passed and have no speedup.
    timed_by_events: int = 0
    with_ranks: list[Figures] = field(default_factory=list)  # The timed cases that span ranks.
    main_reasons: dict[str, tuple[int, str]] = field(default_factory=dict)  # By status: the commonest, with its count.

    @property
    def exit_code(self) -> Exit:
        if self.total["cases"] < self.run.planned:
            return Exit.INCOMPLETE
        if self.statuses.get(Status.CHECK_FAILED):
            return Exit.BUG
        if not (self.total["coverage"] or self.run.changed_since):  # Some of the cases that it left out had passed.
            return Exit.NOTHING
        return Exit.FAILED if self.total["failed"] else Exit.CLEAN

    @property
    def has_call_times(self) -> bool:
        """Whether there are times from Python to show. On a CPU they would only repeat the device's times."""
        return bool(self.run.gpu_name and self.total["call_speedup"])

    @property
    def caveats(self) -> list[str]:
        """Says where `passed`, or a time, means less than usual."""
        found = []
        if broken := self.statuses.get(Status.CHECK_FAILED):
            found.append(
                f"The checker itself raised on {counted(broken, 'case')}, which is a bug in this tool and says nothing "
                "of the kernel. The lake's `traceback` column shows where."
            )
        if unchecked := self.flags.get(Flag.BOUNDS_UNCHECKED):
            found.append(f"{counted(unchecked, 'case')} could not be checked in full for accesses out of bounds.")
        if (tolerance := self.run.traits.tolerance) != "strict":
            needed = counted(self.flags.get(Flag.TOLERATED, 0), "case")
            found.append(f"Checked with measure.tolerance={tolerance}. {needed} passed only thanks to it.")
        if weak := self.flags.get(Flag.WEAK):
            found.append(f"{counted(weak, 'case')} passed a weak check. {WEAK_ADVICE}")
        if unsanitized := self.flags.get(Flag.NOT_SANITIZED):
            found.append(f"compute-sanitizer could not run on {counted(unsanitized, 'case')}. `printed` says why.")
        if self.timed_by_events:
            hint = " CUPTI was missing or in use by a profiler: `python -m orchestrator doctor` checks it."
            why = "" if self.run.traits.timer == "events" else hint
            found.append(
                f"{counted(self.timed_by_events, 'case')} had the weaker timer, CUDA events, which reads high on short "
                f"kernels and so pulls their speedups towards 1.{why}"
            )
        for flag, sentence in _TIMING_CAVEATS.items():
            if count := self.flags.get(flag):
                found.append(f"{counted(count, 'case')} {sentence}")
        return found

    @property
    def roofline_note(self) -> str | None:
        if not (count := self.total["above_roofline"]):
            return None
        return (
            f"{counted(count, 'case')} read more than {HIGHEST_SHARE - 1:.0%} above the roofline, and so "
            f'{"is" if count == 1 else "are"} left out of "of roofline". Either the cache served them, or less work '
            "was done than is counted."
        )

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
    measured = read_usable(reader, [run.id], _COLUMNS)
    db = connection.connect_to_read(measured=measured.append_column("least_us", _least_us(run, measured)))
    db.execute(_ROWS)

    def counts(values: str) -> dict[str, int]:
        return dict(db.sql(f"SELECT value, count(*) FROM ({values}) AS found(value) GROUP BY 1 ORDER BY 1").fetchall())

    def rows(sql: str) -> list[Figures]:
        return db.sql(sql).to_arrow_table().to_pylist()

    statuses = counts("SELECT status FROM m")
    return Summary(
        run,
        reader.state(run),
        total=rows(f"SELECT {_FIGURES} FROM m")[0],
        families=rows(f"SELECT family, {_FIGURES} FROM m GROUP BY family ORDER BY family"),
        operators=rows(f"SELECT op, {_FIGURES} FROM m GROUP BY op ORDER BY op"),
        failures=rows(f"SELECT case_id, op, args, status, reason FROM m WHERE {_FAILED} ORDER BY op, length(args), 1"),
        not_measured=rows(_NOT_MEASURED),
        flags=counts("SELECT unnest(flags) FROM m"),
        statuses={status: statuses[status] for status in (*map(str, Status), *statuses) if status in statuses},
        untimed=counts("SELECT unnest(flags) FROM m WHERE status = 'passed' AND speedup IS NULL"),
        timed_by_events=counts("SELECT timer FROM m WHERE timer IS NOT NULL").get("events", 0),
        with_ranks=rows(_WITH_RANKS),
        main_reasons={status: (count, reason) for status, count, reason in db.sql(_MAIN_REASONS).fetchall()},
    )


def _least_us(run: Run, measured: pa.Table) -> pa.Array:
    """Null for a case that has no speedup, or no roofline."""
    roofline = Roofline.of(run)
    rows = zip(*(measured[name].to_pylist() for name in ("speedup", "args", "bytes", "flops")), strict=True)
    return pa.array(
        [roofline.least_us(CaseCost(*work)) if roofline and timed else None for timed, *work in rows], pa.float64()
    )
