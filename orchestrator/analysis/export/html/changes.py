"""Plots of how each case's time moved between two runs."""

import itertools
from typing import Literal

from orchestrator.analysis.export.html.plot import AMBER, GREEN, GREY, RED, Axis, Marks, Plot, rounded
from orchestrator.analysis.export.html.table import Fields
from orchestrator.analysis.regression.verdicts import ChangeKind
from orchestrator.lake.results import WATCHED

# The last is drawn on top.
_COLOURS = {ChangeKind.SAME: GREY, ChangeKind.INCONCLUSIVE: AMBER, ChangeKind.FASTER: GREEN, ChangeKind.SLOWER: RED}
_TIMES = dict(zip((watched.name for watched in WATCHED), ("", " from Python"), strict=True))


def plots(cases: list[Fields]) -> list[Plot]:
    rows = [case for case in cases if case["change"] is not None and case["verdict"] in _COLOURS]
    if not rows:
        return []
    both = [1 + row[side] for row in rows for side in ("change", "reference_change")]  # the two plots share a scale
    x = Axis("the candidate's time in the base run", "duration", log=True)
    y = Axis("change in time", "change", log=True, includes=[min(*both, 0.97), max(*both, 1.03)])
    sides = [
        ("change", "The candidate", "Above the line, the new run is slower."),
        ("reference_change", "Eager, timed beside it", "A change here comes from PyTorch or the machine."),
    ]
    return [Plot(title, caption, x, y, {"": _dots(rows, key)}, y_rules=[1]) for key, title, caption in sides]


def _dots(rows: list[Fields], key: str) -> list[Marks]:
    marks = []
    for (verdict, colour), (time, suffix) in itertools.product(_COLOURS.items(), _TIMES.items()):
        if found := [row for row in rows if (row["verdict"], row["time"]) == (verdict, time)]:
            x, y = rounded(row["base_us"] for row in found), rounded(1 + row[key] for row in found)
            kind: Literal["rings", "dots"] = "rings" if suffix else "dots"
            marks.append(Marks(kind, verdict + suffix, colour, x, y, [row["at"] for row in found]))
    return marks
