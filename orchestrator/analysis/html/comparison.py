"""The page of one run judged against another."""

from typing import Any

from orchestrator.analysis.compare import Comparison
from orchestrator.analysis.html import changes, table, units
from orchestrator.analysis.html.render import render
from orchestrator.analysis.html.table import Column, Fields
from orchestrator.analysis.verdicts import Verdict
from orchestrator.analysis.words import percent, short_op
from orchestrator.errors import Exit
from orchestrator.lake.reader import Reader

ALARMS = (Verdict.NEWLY_FAILING, Verdict.SLOWER)
_TONES: dict[str, str] = {
    **dict.fromkeys(Verdict, ""),
    **dict.fromkeys(ALARMS, "bad"),
    **dict.fromkeys((Verdict.INCONCLUSIVE, Verdict.MISSING), "warn"),
    **dict.fromkeys((Verdict.FIXED, Verdict.FASTER), "good"),
}
_OUTCOMES = {Exit.CLEAN: "good", Exit.FAILED: "bad", Exit.REGRESSION: "bad"}
_SIDES = {"reference": "eager moved, not the candidate", "both": "eager moved too"}


def comparison_page(reader: Reader, comparison: Comparison) -> str:
    operators, models = comparison.operators, comparison.models
    cases = [case._asdict() for case in comparison.cases]
    return render(
        "comparison.html",
        comparison=comparison,
        tone=_OUTCOMES.get(comparison.exit_code, "warn"),
        tones=_TONES,
        runs=[(name, run, reader.state(run)) for name, run in (("Base", comparison.base), ("New", comparison.new))],
        unconfirmed=not all(case.remeasured for case in comparison.alarms),
        plots=changes.plots(cases),
        tables={
            "operators": _roll_up(table.text("operator", (short_op(row["op"]) for row in operators)), operators),
            "models": _roll_up(table.text("model", (row["model"] for row in models)), models),
            "cases": _cases(cases),
        },
    )


def _roll_up(names: Column, rows: list[Fields]) -> dict[str, Any] | None:
    counts = [
        table.number(verdict.replace("_", " "), rows, verdict, units.nonzero, tone, minor=verdict not in ALARMS)
        for verdict, tone in _TONES.items()
    ]
    return table.table([names, *counts, table.number("time", rows, "change", percent)])


def _cases(rows: list[Fields]) -> dict[str, Any] | None:
    columns = [
        table.label("verdict", [row["verdict"] for row in rows], _TONES),
        table.case(rows, map(_note, rows)),
        table.number("base µs", rows, "base_us", units.amount, minor=True),
        table.number("new µs", rows, "new_us", units.amount, minor=True),
        table.number("eager's change", rows, "reference_change", percent, minor=True),
        table.number("change", rows, "change", percent),
    ]
    return table.table(columns, page_size=25)


def _note(row: Fields) -> str:
    return "; ".join(filter(None, (row["note"], _SIDES.get(row["side"]))))
