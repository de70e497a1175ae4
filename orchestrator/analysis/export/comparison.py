"""A comparison as JSON data, and as Markdown for a pull request."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from orchestrator.analysis.formatting import percent, printable, short_args, short_op
from orchestrator.analysis.regression.compare import CaseChange, Comparison, RollUp
from orchestrator.analysis.regression.verdicts import ChangeKind
from orchestrator.lake.results import WATCHED, Results
from orchestrator.records import Status

_MAX_ROWS = 25  # a pull request's comment holds 65,536 characters


def as_data(comparison: Comparison) -> dict[str, Any]:
    return {
        "base": comparison.base.id,
        "baseline": comparison.baseline.name,
        "new": comparison.new.id,
        "exit_code": int(comparison.exit_code),
        "headline": comparison.headline,
        "overall": comparison.judgement.overall.ratios,
        "counts": comparison.counts,
        "lost": comparison.lost,
        "still_failing": len(comparison.still_failing),
        "changes": {key: {"base": before, "new": after} for key, (before, after) in comparison.changes.items()},
        "notes": comparison.notes,
        "gpus": [asdict(gpu) for gpu in comparison.gpus],
        "operators": comparison.operators,
        "models": comparison.models,
        "cases": [case._asdict() for case in comparison.cases],
    }


def moved(rows: list[RollUp]) -> list[RollUp]:
    """The operators or models in which any case got worse or better."""
    return [row for row in rows if row["alarms"] or row[ChangeKind.FIXED] or row[ChangeKind.FASTER]]


def roll_up_table(rows: list[RollUp], key: str) -> tuple[list[str], list[list[str]]]:
    verdicts = [verdict for verdict in ChangeKind if any(row[verdict] for row in rows)]
    headers = ["operator" if key == "op" else key, *(verdict.replace("_", " ") for verdict in verdicts)]
    cells = [
        [
            short_op(row[key]) if key == "op" else row[key],
            *(f"{row[v]:,}" if row[v] else "" for v in verdicts),
            percent(row["reference_change"]),
            percent(row["change"]),
        ]
        for row in rows
    ]
    return [*headers, "eager time", "candidate time"], cells


def label(case: CaseChange) -> str:
    return "still_failing" if case.still_failing else case.verdict


def explanation(case: CaseChange) -> str:
    if case.verdict != ChangeKind.SLOWER or case.change is None:
        return (case.note or "").removeprefix("still failing: ")
    kind = "" if case.time == WATCHED[0].name else f"{case.time} time "
    parts = [f"{kind}{case.base_us:,.1f} -> {case.new_us:,.1f} us ({percent(case.change)})"]
    parts += [f"eager {percent(case.reference_change)}"] if case.side != "candidate" else []
    parts += [case.note] if case.note and case.note != "confirmed" else []
    return ", ".join([*parts, *(["confirmed"] if case.remeasured else [])])


def markdown(comparison: Comparison) -> str:
    changes = [[key, str(before), str(after)] for key, (before, after) in comparison.changes.items()]
    cases = [
        [[label(case), short_op(case.op), short_args(case.args), explanation(case)] for case in listed]
        for listed in (comparison.alarms, comparison.still_failing)
    ]
    tables = [
        (["changed", "base", "new"], changes),
        roll_up_table(moved(comparison.operators), "op"),
        roll_up_table(moved(comparison.models), "model"),
        *((["verdict", "operator", "arguments", "detail"], rows) for rows in cases),
    ]
    title = f"{_code(comparison.new.id)} against {_code(comparison.baseline.name)}"
    return _document(comparison.headline, f"{title}. {comparison.overall}", comparison.notes, tables)


def markdown_alone(headline: str, run_id: str | None, notes: list[str], results: Results) -> str:
    """Of a sweep that was not compared with anything."""
    failures = [
        [found.status, short_op(found.op), short_args(found.args), short_args(found.reason or "")]
        for found in results.values()
        if found.failed or found.status == Status.CHECK_FAILED
    ]
    return _document(headline, _code(run_id or ""), notes, [(["status", "operator", "arguments", "reason"], failures)])


def _document(headline: str, title: str, notes: list[str], tables: list[tuple[list[str], list[list[str]]]]) -> str:
    blocks = [f"### {headline}", title, *(f"> {_code(note)}" for note in notes)]
    for headers, rows in tables:
        if rows:
            lines = [_line(headers), _line("---" for _ in headers)]
            blocks.append("\n".join([*lines, *(_line(map(_code, row)) for row in rows[:_MAX_ROWS])]))
            blocks += [f"And {len(rows) - _MAX_ROWS:,} more."] if len(rows) > _MAX_ROWS else []
    return "\n\n".join(filter(None, blocks)) + "\n"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    """A code span is the one place where Markdown makes no link, mention or tag of anything."""
    text = " ".join(printable(text).split())
    if re.fullmatch(r"[-+\d.,%]*", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    # A bar would end a table's cell, and so would an escaped one after a backslash of the text's own.
    return fence + padding + re.sub(r"(\\*)\|", lambda found: found[1] * 2 + "\\|", text) + padding + fence
