"""A comparison as JSON data, as Markdown for a pull request, and as JUnit XML."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree import ElementTree

from orchestrator.analysis.compare import Comparison
from orchestrator.analysis.verdicts import Row, Verdict
from orchestrator.analysis.words import percent, printable, short_args, short_op
from orchestrator.errors import Exit

ALARMS = (Verdict.NEWLY_FAILING, Verdict.SLOWER)
_MAX_ROWS = 25  # a pull request's comment holds 65,536 characters


def as_data(comparison: Comparison) -> dict[str, Any]:
    return {
        "base": comparison.base.id,
        "new": comparison.new.id,
        "exit_code": int(comparison.exit_code),
        "counts": comparison.counts,
        "changes": {key: {"base": before, "new": after} for key, (before, after) in comparison.changes.items()},
        "notes": comparison.notes,
        "operators": comparison.operators,
        "models": comparison.models,
        "cases": comparison.cases,
    }


def moved(rows: list[Row]) -> list[Row]:
    """The operators or models in which any case got worse or better."""
    return [row for row in rows if any(row[verdict] for verdict in (*ALARMS, Verdict.FIXED, Verdict.FASTER))]


def roll_up_table(rows: list[Row], key: str) -> tuple[list[str], list[list[str]]]:
    verdicts = [verdict for verdict in Verdict if any(row[verdict] for row in rows)]
    headers = ["operator" if key == "op" else key, *(verdict.replace("_", " ") for verdict in verdicts), "time"]
    cells = [
        [
            short_op(row[key]) if key == "op" else row[key],
            *(f"{row[v]:,}" if row[v] else "" for v in verdicts),
            percent(row["change"]),
        ]
        for row in rows
    ]
    return headers, cells


def explanation(case: Row) -> str:
    if case["verdict"] != Verdict.SLOWER:
        return case["note"] or ""
    times = f"{case['base_us']:,.1f} -> {case['new_us']:,.1f} us ({percent(case['change'])})"
    reference = f", eager {percent(case['reference_change'])}" if case["side"] != "candidate" else ""
    return f"{times}{reference}{', confirmed' if case['remeasured'] else ''}"


def markdown(comparison: Comparison) -> str:
    blocks = [f"### {comparison.headline}", f"{_code(comparison.new.id)} against {_code(comparison.base.id)}"]
    blocks += [f"> {_code(note)}" for note in comparison.notes]
    changes = [[key, str(before), str(after)] for key, (before, after) in comparison.changes.items()]
    alarms = [
        [case["verdict"], short_op(case["op"]), short_args(case["args"]), explanation(case)]
        for case in comparison.cases
        if case["verdict"] in ALARMS
    ]
    for headers, rows in (
        (["changed", "base", "new"], changes),
        roll_up_table(moved(comparison.operators), "op"),
        roll_up_table(moved(comparison.models), "model"),
        (["verdict", "operator", "arguments", "detail"], alarms),
    ):
        if rows:
            lines = [
                _line(headers),
                _line("---" for _ in headers),
                *(_line(map(_code, row)) for row in rows[:_MAX_ROWS]),
            ]
            blocks.append(
                "\n".join(lines) + (f"\n\nAnd {len(rows) - _MAX_ROWS:,} more." if len(rows) > _MAX_ROWS else "")
            )
    return "\n\n".join(blocks) + "\n"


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


def junit(comparison: Comparison) -> str:
    by_op = defaultdict(list)
    for case in comparison.cases:
        by_op[case["op"]].append(case)
    root = ElementTree.Element("testsuites", name=f"{comparison.new.id} against {comparison.base.id}")
    for op, cases in by_op.items():
        _suite(root, op, [(f"{c['case_id']} {short_args(c['args'])}", c["verdict"], explanation(c)) for c in cases])
    if comparison.exit_code in (Exit.INCOMPLETE, Exit.NOTHING):  # or a job that compared nothing would look green
        _suite(root, "comparison", [("complete", "error", " ".join([comparison.headline, *comparison.notes]))])
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _suite(root: ElementTree.Element, name: str, cases: Sequence[tuple[str, str, str]]) -> None:
    tags = dict.fromkeys(map(str, ALARMS), "failure") | {"error": "error"}
    tags |= dict.fromkeys((Verdict.INCONCLUSIVE, Verdict.MISSING, Verdict.NOT_COMPARABLE), "skipped")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(name), tests=str(len(cases)))
    for title, verdict, detail in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=printable(name), name=printable(title))
        if verdict in tags:
            ElementTree.SubElement(element, tags[verdict], message=printable(f"{verdict}: {detail}"))
    for tag, attribute in (("failure", "failures"), ("error", "errors"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
