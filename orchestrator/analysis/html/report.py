"""The page of one run."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from orchestrator.analysis.html import activity, history, roofline, speedups, table, units
from orchestrator.analysis.html.render import render
from orchestrator.analysis.html.table import Column, Fields
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import TWO_SPEEDUPS, share, short_op, speedup_columns, times
from orchestrator.analysis.workload import Workload
from orchestrator.lake.reader import Reader
from orchestrator.records import FAILURES, Status

_COLUMNS = ["case_id", "op", "args", "family", "models", "calls", "status", "reason", "flags", "adaptation"]
_COLUMNS += ["reference_us", "candidate_us", "speedup", "bytes", "flops", "measured_at", "wall_s", "worker"]
_COLUMNS += ["call_speedup"]
_TONES: dict[str, str] = {
    **dict.fromkeys(FAILURES, "bad"),
    Status.PASSED: "good",
    Status.REFERENCE_FAILED: "warn",
    Status.SKIPPED: "warn",
    Status.UNSUPPORTED: "",
}


def notice_page(headline: str, notes: list[str]) -> str:
    """In the place of a report, for a sweep that stored no run."""
    return render("notice.html", headline=headline, notes=notes)


def report_page(reader: Reader, summary: Summary, workload: Workload, notices: Sequence[str] = ()) -> str:
    run = summary.run
    cases = reader.read("measurements", [run.id], _COLUMNS).to_pylist()
    timed = [row for row in cases if row["speedup"]]
    earlier = history.gather(reader, run)
    return render(
        "report.html",
        run=run,
        notices=[*notices, *summary.caveats],
        two_speedups=TWO_SPEEDUPS,
        summary=summary,
        workload=workload,
        statuses={status: summary.total[status] for status in Status if summary.total[status]},
        failures=FAILURES,
        plots={
            "speedups": speedups.plots(summary.operators, timed),
            "roofline": roofline.plots(run, timed),
            "history": history.plots(earlier),
            "activity": activity.plots(run, cases),
        },
        tables={
            "operators": _operators(summary.operators, summary.has_call_times),
            "history": history.as_table(earlier),
            "models": _models([asdict(one) for one in workload.models]),
            "next": _next_kernels([asdict(one) for one in workload.ranked_kernels]),
            "cases": _cases(cases, summary.has_call_times),
        },
    )


def _operators(operators: list[Fields], has_call_times: bool) -> dict[str, Any] | None:
    rows = sorted(operators, key=lambda row: (-row["failed"], -(row["speedup"] or 0), -row["passed"], -row["cases"]))
    columns = [
        table.text("operator", (short_op(row["op"]) for row in rows)),
        table.number("cases", rows, "cases", units.whole),
        table.number("failed", rows, "failed", units.nonzero, "bad"),
        table.number("coverage", rows, "coverage", share, minor=True),
        table.number("of roofline", rows, "roofline", share, minor=True),
        table.number("slowest", rows, "min_speedup", times, minor=True),
        table.number("fastest", rows, "max_speedup", times, minor=True),
        *_speedups(rows, has_call_times),
    ]
    return table.table(columns)


def _models(rows: list[Fields]) -> dict[str, Any] | None:
    rows = [row for row in rows if row["speedup"] or row["failed"]]
    columns = [
        table.text("model", (row["model"] for row in rows)),
        table.number("eager ms", rows, "eager_ms", units.amount, minor=True),
        table.number("covered", rows, "covered", share),
        table.number("untimed calls", rows, "untimed", lambda part: share(part or None)),
        table.number("failed", rows, "failed", units.nonzero, "bad"),
        table.number("speedup", rows, "speedup", times),
    ]
    return table.table(columns)


def _next_kernels(rows: list[Fields]) -> dict[str, Any] | None:
    columns = [
        table.text("operator", (short_op(row["op"]) for row in rows)),
        table.number("calls", rows, "calls", units.whole),
        table.number("models", rows, "models", units.nonzero),
        table.number("eager ms", rows, "eager_ms", units.amount, minor=True),
        table.number("of eager time", rows, "share", share),
    ]
    return table.table(columns)


def _cases(cases: list[Fields], has_call_times: bool) -> dict[str, Any] | None:
    rank = {status: at for at, status in enumerate(_TONES)}
    rows = sorted(
        cases,
        key=lambda row: (rank[row["status"]], not row["speedup"], row["speedup"] or 0, row["op"], row["case_id"]),
    )
    columns = [
        table.label("status", [row["status"] for row in rows], _TONES),
        table.case(rows, map(_note, rows)),
        table.number("calls", rows, "calls", units.whole, minor=True),
        table.number("eager µs", rows, "reference_us", units.amount, minor=True),
        table.number("candidate µs", rows, "candidate_us", units.amount, minor=True),
        *_speedups(rows, has_call_times),
    ]
    return table.table(columns, page_size=25)


def _speedups(rows: list[Fields], has_call_times: bool) -> list[Column]:
    return [table.number(title, rows, key, times) for title, key in speedup_columns(has_call_times).items()]


def _note(row: Fields) -> str:
    flags = f"flags: {', '.join(row['flags'])}" if row["flags"] else None
    return "; ".join(filter(None, (row["reason"], flags, row["adaptation"])))
