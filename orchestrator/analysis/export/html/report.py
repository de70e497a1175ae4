"""The page of one run."""

import math
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.analysis.export.html import activity, history, roofline, speedups, table
from orchestrator.analysis.export.html.case_table import CaseTable, case_table, details
from orchestrator.analysis.export.html.render import render
from orchestrator.analysis.export.html.table import Column, Fields, Table
from orchestrator.analysis.forecast.impact import BY_EAGER_TIME, FORECAST, SAVING, ModelImpact
from orchestrator.analysis.formatting import speedup_columns
from orchestrator.analysis.noisy import read_usable
from orchestrator.analysis.regression.gpus import measure_gpus, warnings
from orchestrator.analysis.regression.trend import trend
from orchestrator.analysis.roofline import Roofline, rates
from orchestrator.analysis.scope import what_was_measured
from orchestrator.analysis.summary import Summary
from orchestrator.lake.reader import Reader
from orchestrator.records import FAILURES, VERDICTS, Status, SuiteRow

_COLUMNS = ["case_id", "op", "args", "family", "models", "calls", "status", "reason", "flags", "adaptation"]
_COLUMNS += ["reference_us", "candidate_us", "speedup", "bytes", "flops", "measured_at", "wall_s", "worker"]
_COLUMNS += ["reference_call_us", "candidate_call_us", "call_speedup"]
_TONES: dict[str, str] = {
    **dict.fromkeys(FAILURES, "bad"),
    Status.CHECK_FAILED: "bad",
    Status.PASSED: "good",
    Status.REFERENCE_FAILED: "warn",
    Status.SKIPPED: "warn",
    Status.UNSUPPORTED: "",
}


def notice_page(headline: str, notes: list[str]) -> str:
    """Renders what stands in the place of a report, for a sweep that stored no run."""
    return render("notice.html", headline=headline, notes=notes)


def report_page(reader: Reader, summary: Summary, impact: ModelImpact, notices: Sequence[str] = ()) -> str:
    run = summary.run
    cases = _rows(read_usable(reader, [run.id], _COLUMNS).to_pylist(), reader.plan(run))
    timed = [row for row in cases if row["speedup"]]
    earlier, gpus = trend(reader, run), measure_gpus(reader, run)
    return render(
        "report.html",
        run=run,
        opening=what_was_measured(summary),
        notices=[*notices, *summary.caveats, *warnings(gpus)],
        words={"forecast": FORECAST, "saving": SAVING, "by_eager_time": BY_EAGER_TIME},
        summary=summary,
        impact=impact,
        trend=earlier,
        failures=FAILURES,
        plots={
            "speedups": speedups.plots(summary.operators, timed, summary.has_call_times),
            "roofline": roofline.plots(Roofline.of(run), timed),
            "history": history.plots(earlier),
            "activity": activity.plots(run, cases),
        },
        tables={
            "operators": _operators(summary.operators, summary.has_call_times),
            "gpus": table.gpus(gpus),
            "history": history.as_table(earlier),
            "models": _models([vars(model) for model in impact.models]),
            "next": _next_kernels([vars(kernel) for kernel in impact.ranked_kernels]),
            "slow": _slow_kernels([vars(kernel) for kernel in impact.furthest_from_roofline]),
            "cases": _cases(cases, summary.has_call_times),
        },
        details=details(reader, {"": run}, cases),
    )


def _rows(cases: list[Fields], plan: list[SuiteRow]) -> list[Fields]:
    """Sorts failures first, then the lowest speedups. `at` is a row's place, by which a plot's dot finds it."""
    calls: dict[str, dict[str, int]] = defaultdict(dict)
    for one in plan:
        if one.model and one.calls is not None:
            calls[one.case_id][one.model] = calls[one.case_id].get(one.model, 0) + one.calls
    rank = {status: at for at, status in enumerate(_TONES)}
    cases.sort(key=lambda row: (row["speedup"] or math.inf, row["op"], row["case_id"]))
    cases.sort(key=lambda row: rank.get(row["status"], len(rank)))
    for at, row in enumerate(cases):
        row |= {"at": at, "note": "; ".join(filter(None, (row["reason"], row["adaptation"])))}
        row["model_calls"] = calls[row["case_id"]]
        row |= rates(row["bytes"], row["flops"], row["candidate_us"] if row["speedup"] else None)
    return cases


def _operators(operators: list[Fields], has_call_times: bool) -> Table | None:
    rows = sorted(operators, key=lambda row: (-row["failed"], -(row["speedup"] or 0), -row["passed"], -row["cases"]))
    return table.table(
        table.operators(rows),
        table.number("cases", rows, "cases", "whole"),
        table.failed(table.operators(rows), rows),
        table.number("coverage", rows, "coverage", "share"),
        table.number("of roofline", rows, "roofline", "share"),
        table.number("cases above it", rows, "above_roofline", "nonzero"),
        table.number("slowest", rows, "min_speedup", "times"),
        table.number("fastest", rows, "max_speedup", "times"),
        *_speedups(rows, has_call_times),
    )


def _models(rows: list[Fields]) -> Table | None:
    """Tabulates the models. One with no forecast shows no time, since a partial sum would pass for it."""
    rows = [row if row["covered"] else row | {"eager_ms": None} for row in rows]
    return table.table(
        table.models(rows),
        table.number("cases", rows, "cases", "whole"),
        table.failed(table.models(rows), rows),
        table.number("eager ms", rows, "eager_ms", "amount"),
        table.number("covered", rows, "covered", "share"),
        table.number("from Python", rows, "from_python", "times"),
        table.number("on a slow host", rows, "on_slow_host", "times"),
        table.number("on a quick host", rows, "on_quick_host", "times"),
        table.number("in a CUDA graph", rows, "in_graph", "times"),
        table.text("why there is no figure", (None if row["covered"] else row["reason"] for row in rows)),
    )


def _next_kernels(rows: list[Fields]) -> Table | None:
    return table.table(
        table.operators(rows),
        table.number("calls", rows, "calls", "whole"),
        table.number("models", rows, "models", "nonzero"),
        table.failed(table.operators(rows), rows),
        table.number("eager ms", rows, "eager_ms", "amount"),
        table.number("of eager time", rows, "share", "share"),
        table.number("could save, ms", rows, "saving_ms", "amount"),
    )


def _slow_kernels(rows: list[Fields]) -> Table | None:
    return table.table(
        table.operators(rows, status="timed"),
        table.number("calls", rows, "calls", "whole"),
        table.number("takes, ms", rows, "candidate_ms", "amount"),
        table.number("could save, ms", rows, "saving_ms", "amount"),
    )


def _cases(rows: list[Fields], has_call_times: bool) -> CaseTable | None:
    on_device = [
        table.number("eager µs", rows, "reference_us", "amount"),
        table.number("candidate µs", rows, "candidate_us", "amount"),
        table.number("GB/s", rows, "gb_per_s", "amount"),
        table.number("TFLOP/s", rows, "tflop_per_s", "amount"),
    ]
    from_python = [
        table.number("eager µs from Python", rows, "reference_call_us", "amount"),
        table.number("candidate µs from Python", rows, "candidate_call_us", "amount"),
    ]
    numbers = [
        table.number("calls", rows, "calls", "whole"),
        table.number("bytes", rows, "bytes", "size"),
        *table.in_view("times on the device", *on_device),
        *table.in_view("times from Python", *(from_python if has_call_times else ())),
        *_speedups(rows, has_call_times),
    ]
    groups = {
        "failed": [row["status"] in FAILURES for row in rows],
        "checked": [row["status"] in VERDICTS for row in rows],
        "timed": [row["speedup"] for row in rows],
    }
    return case_table(rows, table.label("status", [row["status"] for row in rows], _TONES), numbers, groups)


def _speedups(rows: list[Fields], has_call_times: bool) -> list[Column]:
    return [table.number(title, rows, key, "times") for title, key in speedup_columns(has_call_times).items()]
