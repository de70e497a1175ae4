"""Plots of each entrant's time: along each axis of a problem, and for any other operator against its size."""

import itertools
from collections import defaultdict
from typing import Any, Literal, NamedTuple

from orchestrator.analysis.export.html.plot import GREY, SERIES, Axis, Marks, Plot, rounded
from orchestrator.analysis.formatting import case_axes, printable, short_op, spell_axes
from orchestrator.analysis.leaderboard.ranking import EAGER, CaseRanking
from orchestrator.analysis.leaderboard.standings import Leaderboard

_TIME = Axis("time on the device", "duration", log=True)


class _Point(NamedTuple):
    at: int  # Its row in the table of cases.
    case: CaseRanking
    axes: dict[str, Any]


def plots(leaderboard: Leaderboard) -> list[Plot]:
    others = [label for label in leaderboard.entrants if label != EAGER]
    colours = {EAGER: GREY} | dict(zip(others, itertools.cycle(SERIES)))
    by_op = defaultdict(list)
    for at, case in enumerate(leaderboard.cases):
        if case.winners:
            by_op[case.op].append(_Point(at, case, case_axes(case.op, case.args)))
    found, by_size = [], {}
    for op, points in by_op.items():
        along_axes = [_along(op, axis, points, colours) for axis in _axes(points)]
        found += along_axes
        sized = [(float(point.case.bytes), point) for point in points if point.case.bytes]
        if sized and not along_axes:
            by_size[printable(short_op(op))] = _marks("dots", sized, colours)
    if by_size:
        size = Axis("bytes read and written", "size", log=True)
        fullest_first = dict(sorted(by_size.items(), key=lambda pair: -sum(len(marks.x) for marks in pair[1])))
        found.append(Plot("Time by size of case", "Lower is faster.", size, _TIME, fullest_first))
    return found


def _axes(points: list[_Point]) -> list[str]:
    """Picks the axes to plot along: those with numbers that vary, or else any that vary, such as the dtype."""
    names = dict.fromkeys(name for point in points for name in point.axes)
    varying = [name for name in names if len({repr(point.axes.get(name)) for point in points}) > 1]
    return [name for name in varying if _is_numeric(name, points)] or varying


def _is_numeric(axis: str, points: list[_Point]) -> bool:
    return all(type(point.axes.get(axis, 0)) in (int, float) for point in points)


def _along(op: str, axis: str, points: list[_Point], colours: dict[str, str]) -> Plot:
    """Plots times along one axis. A menu fixes the others; if axes move only together, all points are dots."""
    points = [point for point in points if axis in point.axes]
    values = [point.axes[axis] for point in points]
    if _is_numeric(axis, points):
        x = Axis(printable(axis), log=min(values) > 0, ticks=sorted(set(values)))
    else:
        names = list(dict.fromkeys(map(str, values)))
        x = Axis(printable(axis), names=dict(enumerate(map(printable, names))))
        values = [names.index(str(value)) for value in values]
    slices = defaultdict(list)
    for value, point in zip(values, points, strict=True):
        others = {name: held for name, held in point.axes.items() if name != axis}
        slices[printable(spell_axes(others))].append((value, point))
    if any(len(members) > 1 for members in slices.values()):
        longest_first = sorted(slices.items(), key=lambda pair: -len(pair[1]))
        views = {name: _marks("line", members, colours) for name, members in longest_first}
    else:
        views = {"the other axes vary too": _marks("dots", list(zip(values, points, strict=True)), colours)}
    caption = "Lower is faster. A case that failed has no dot."
    return Plot(f"{short_op(op)} along {axis}", caption, x, _TIME, views)


def _marks(kind: Literal["dots", "line"], points: list[tuple[float, _Point]], colours: dict[str, str]) -> list[Marks]:
    points, marks = sorted(points, key=lambda pair: pair[0]), []
    for label, colour in colours.items():
        entries = ((x, point.case.entries.get(label), point.at) for x, point in points)
        if timed := [(x, entry.time_us, at) for x, entry, at in entries if entry and entry.time_us]:
            xs, times_us, rows = zip(*timed, strict=True)
            marks.append(Marks(kind, printable(label), colour, list(xs), rounded(times_us), rows))
    return marks
