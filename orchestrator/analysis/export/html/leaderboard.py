"""The leaderboard of several runs, as a page."""

from collections import Counter

from orchestrator.analysis.export.html import table, variants
from orchestrator.analysis.export.html.case_table import CaseTable, case_table, details
from orchestrator.analysis.export.html.render import render
from orchestrator.analysis.export.html.table import Fields, Table
from orchestrator.analysis.leaderboard.ranking import DEVICE_NOISE, HOST_NOISE, CaseRanking
from orchestrator.analysis.leaderboard.standings import TIE, Leaderboard, best_of, outcome, spell_winners
from orchestrator.analysis.scope import what_was_measured
from orchestrator.lake.reader import Reader
from orchestrator.records import FAILURES

_NOBODY = "none"
_FIGURES = {"time_us": "µs", "call_us": "µs from Python", "gb_per_s": "GB/s", "tflop_per_s": "TFLOP/s"}


def leaderboard_page(reader: Reader, leaderboard: Leaderboard) -> str:
    rows = [_row(case) for case in leaderboard.cases]
    return render(
        "leaderboard.html",
        leaderboard=leaderboard,
        tie=TIE,
        noise={"device": DEVICE_NOISE, "host": HOST_NOISE},
        measured={label: what_was_measured(summary, "It") for label, summary in leaderboard.summaries.items()},
        flags=Counter(flag for row in rows for flag in row["flags"]),
        plots={"variants": variants.plots(leaderboard)},
        tables={"operators": _operators(leaderboard), "cases": _cases(leaderboard, rows)},
        details=details(reader, leaderboard.runs, rows),
    )


def _row(case: CaseRanking) -> Fields:
    entries = case.entries.items()
    flags = list(dict.fromkeys(flag for _, entry in entries for flag in entry.flags))
    notes = [f"{label} {entry.status}: {entry.reason}" for label, entry in entries if entry.status in FAILURES]
    notes += [spell_winners(case.winners)] if len(case.winners) > 1 else []
    if case.call_winners and set(case.call_winners) != set(case.winners):
        notes.append(f"fastest from Python: {', '.join(case.call_winners)}")
    notes += [f"{flag} in {', '.join(label for label, one in entries if flag in one.flags)}" for flag in flags]
    figures = {f"{label} {name}": getattr(entry, name) for label, entry in entries for name in _FIGURES}
    return vars(case) | figures | {"note": "; ".join(notes), "flags": flags}


def _operators(leaderboard: Leaderboard) -> Table | None:
    groups = leaderboard.operators
    names = table.operators(groups)
    columns = [names, table.number("shared cases", groups, "cases", "whole")]
    for label in leaderboard.runs:
        rows = [{name: group[name].get(label) for name in ("speedup", "call_speedup", "failed")} for group in groups]
        columns += [
            *table.in_view("speedup on the device", table.number(label, rows, "speedup", "times")),
            *table.in_view("speedup from Python", table.number(f"{label} from Python", rows, "call_speedup", "times")),
            table.failed(names, rows, f"{label} failed"),
        ]
    return table.table(*columns, table.text("best", map(best_of, groups)))


def _cases(leaderboard: Leaderboard, rows: list[Fields]) -> CaseTable | None:
    winners = [outcome(case.winners) or _NOBODY for case in leaderboard.cases]
    numbers = []
    for name, unit in _FIGURES.items():
        columns = (table.number(f"{one} {unit}", rows, f"{one} {name}", "amount") for one in leaderboard.entrants)
        numbers += table.in_view(unit, *columns)
    failed = (any(entry.status in FAILURES for entry in case.entries.values()) for case in leaderboard.cases)
    labels = table.label("winner", winners, dict.fromkeys(leaderboard.entrants, "good"))
    return case_table(rows, labels, numbers, {"failed": failed})
