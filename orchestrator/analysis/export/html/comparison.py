"""The page of one run judged against another."""

from collections import Counter

from orchestrator.analysis.export.html import changes, table
from orchestrator.analysis.export.html.case_table import CaseTable, case_table, details
from orchestrator.analysis.export.html.render import render
from orchestrator.analysis.export.html.table import Column, Fields, Table
from orchestrator.analysis.regression.compare import Comparison
from orchestrator.analysis.regression.verdicts import ChangeKind, floors
from orchestrator.analysis.scope import what_was_compared
from orchestrator.analysis.summary import summarise
from orchestrator.errors import Exit
from orchestrator.lake.lookup import second_measurements
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import WATCHED, Floor
from orchestrator.lake.runs import Run

ALARMS = (ChangeKind.NEWLY_FAILING, ChangeKind.SLOWER)
_TONES: dict[str, str] = {
    **dict.fromkeys(ChangeKind, ""),
    **dict.fromkeys(ALARMS, "bad"),
    **dict.fromkeys((ChangeKind.INCONCLUSIVE, ChangeKind.MISSING), "warn"),
    **dict.fromkeys((ChangeKind.FIXED, ChangeKind.FASTER), "good"),
}
_OUTCOMES = {Exit.CLEAN: "good", Exit.FAILED: "bad", Exit.REGRESSION: "bad"}
_SIDES = {"reference": "eager moved, not the candidate", "both": "eager moved too"}


def comparison_page(reader: Reader, comparison: Comparison) -> str:
    operators, models, cases = comparison.operators, comparison.models, _rows(comparison)
    summary = summarise(reader, comparison.new)
    return render(
        "comparison.html",
        comparison=comparison,
        opening=what_was_compared(comparison, summary),
        caveats=summary.caveats,
        flags=Counter(flag for row in cases for flag in row["flags"]),
        tone=_OUTCOMES.get(comparison.exit_code, "warn"),
        tones=_TONES,
        floors=_floors(comparison.new),
        runs=[(name, run, reader.state(run)) for name, run in (("Base", comparison.base), ("New", comparison.new))],
        unconfirmed=comparison.unconfirmed,
        plots={"changes": changes.plots(cases)},
        tables={
            "operators": _roll_up(table.operators(operators), operators),
            "models": _roll_up(table.models(models), models),
            "gpus": table.gpus(comparison.gpus),
            "cases": _cases(cases),
        },
        details=details(reader, _titled_runs(reader, comparison), cases),
    )


def _floors(run: Run) -> dict[str, tuple[Floor, Floor]]:
    """The two floors of each kind of time that a run is judged on."""
    if not run.gpu_name:
        return {"on a CPU": floors(WATCHED[0], "wall")}
    return dict(zip(("on the device", "from Python"), (floors(watched, None) for watched in WATCHED), strict=True))


def _rows(comparison: Comparison) -> list[Fields]:
    rows: list[Fields] = [case._asdict() | {"at": at} for at, case in enumerate(comparison.cases)]
    for row in rows:
        latest = comparison.judgement.cases[row["case_id"]].latest
        kind = None if row["time"] == WATCHED[0].name else "these times are from Python, with the launch overhead"
        row["note"] = "; ".join(filter(None, (row["note"], _SIDES.get(row["side"]), kind)))
        row |= {"flags": (latest and latest.flags) or [], "failed": bool(latest and latest.failed)}
    return rows


def _titled_runs(reader: Reader, comparison: Comparison) -> dict[str, Run]:
    """Accepted levels rest on several runs, and keep no samples."""
    again = {f"Measured again, {run.id}": run for run in second_measurements(reader, comparison.new)}
    return {"New run": comparison.new} | again | ({} if comparison.baseline.accepted else {"Base run": comparison.base})


def _roll_up(names: Column, rows: list[Fields]) -> Table | None:
    """Tabulates each operator's or model's count of each verdict, and the change in each side's time."""
    counts = []
    for verdict, tone in _TONES.items():
        links = [f"{link}&status={verdict}" for link in names.links]
        counts.append(table.number(verdict.replace("_", " "), rows, verdict, "nonzero", tone, links))
    sides = {"eager time": "reference_change", "candidate time": "change"}
    return table.table(names, *counts, *(table.number(title, rows, key, "percent") for title, key in sides.items()))


def _cases(rows: list[Fields]) -> CaseTable | None:
    numbers = [
        table.number("base µs", rows, "base_us", "amount"),
        table.number("new µs", rows, "new_us", "amount"),
        table.number("eager's change", rows, "reference_change", "percent"),
        table.number("change", rows, "change", "percent"),
    ]
    verdicts = table.label("verdict", [row["verdict"] for row in rows], _TONES)
    return case_table(rows, verdicts, numbers, {"failed": (row["failed"] for row in rows)})
