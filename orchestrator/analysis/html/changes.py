"""Plots of how each case's time moved between two runs."""

from orchestrator.analysis.html import canvas, units
from orchestrator.analysis.html.canvas import AMBER, GREEN, GREY, RED, Plot
from orchestrator.analysis.html.table import Fields
from orchestrator.analysis.verdicts import Verdict

_COLOURS = {Verdict.SAME: GREY, Verdict.INCONCLUSIVE: AMBER, Verdict.FASTER: GREEN, Verdict.SLOWER: RED}  # last on top


def plots(cases: list[Fields]) -> list[Plot]:
    rows = [case for case in cases if case["change"] is not None and case["verdict"] in _COLOURS]
    if not rows:
        return []
    return [
        _plot(rows, "change", "The candidate", "Above the line, the new run is slower."),
        _plot(rows, "reference_change", "Eager, timed beside it", "A change here is not the kernel's doing."),
    ]


def _plot(rows: list[Fields], key: str, title: str, caption: str) -> Plot:
    ax = canvas.axes("the candidate's time in the base run", "change in time")
    legend = {}
    for verdict, colour in _COLOURS.items():
        if found := [row for row in rows if row["verdict"] == verdict]:
            canvas.dots(ax, [row["base_us"] for row in found], [1 + row[key] for row in found], colour)
            legend[str(verdict)] = colour
    canvas.log_axis(ax, "x", [row["base_us"] for row in rows], units.duration)
    both = [1 + row[side] for row in rows for side in ("change", "reference_change")]  # the two plots share a scale
    canvas.ratio_axis(ax, "y", both, units.change)
    return canvas.finish(ax, title, caption, legend)
