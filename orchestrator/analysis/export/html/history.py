"""A run's trend, as plots and a table."""

import math

from orchestrator.analysis.export.html import table
from orchestrator.analysis.export.html.plot import BLUE, GREY, RED, Axis, Marks, Plot, rounded
from orchestrator.analysis.formatting import counted
from orchestrator.analysis.regression.trend import Trend, TrendPoint

_MAX_LABELS = 5


def as_table(trend: Trend) -> table.Table | None:
    rows = [vars(point) for point in reversed(trend.points)]
    runs = [row["run"] for row in rows]
    return table.table(
        table.text("run", (run.id for run in runs)),
        table.text("kernel digest", (run.backend_digest for run in runs)),
        table.text("tags", (", ".join(f"{k}={v}" for k, v in run.tags.items()) for run in runs)),
        table.number("cases in common", rows, "shared", "whole"),
        table.number("failed", rows, "failed", "nonzero", "bad"),
        table.number("time against this run", rows, "candidate", "percent"),
        table.number("speedup", rows, "speedup", "times"),
        page_size=5,
    )


def plots(trend: Trend) -> list[Plot]:
    points = [point for point in trend.points if point.speedup]
    if len(points) < 2:
        return []
    speedups = [point.speedup or 0 for point in points]
    marks = [_line("geometric mean", BLUE, points, speedups)]
    if failing := [at for at, point in enumerate(points) if point.failed]:
        marks.append(Marks("dots", "had failures", RED, [*failing], [speedups[at] for at in failing]))
    lines = [
        _line(side, colour, points, [1 + getattr(point, side) for point in points])
        for side, colour in (("eager", GREY), ("candidate", BLUE))
    ]
    labelled = range(len(points) - 1, -1, -math.ceil(len(points) / _MAX_LABELS))
    names = {at: points[at].run.started_at.strftime("%b %d\n%H:%M") for at in labelled} | {len(points) - 1: "this run"}
    x = Axis("runs in order, by start (UTC)", names=names)
    speedup = Axis("speedup", "times", log=True, includes=[1])
    change = Axis("change in time", "change", log=True, includes=[0.97, 1.03])
    shared = f"Every dot is over the same {counted(trend.cases, 'case')}."
    cause = "Above the line, that run was slower. Where eager moves too, the cause is the machine or PyTorch."
    return [
        Plot("Speedup over eager", shared, x, speedup, {"": marks}, height=260, y_rules=[1]),
        Plot("Time against this run", cause, x, change, {"": lines}, height=260, y_rules=[1]),
    ]


def _line(name: str, colour: str, points: list[TrendPoint], values: list[float]) -> Marks:
    return Marks("line", name, colour, [*range(len(points))], rounded(values), labels=[one.run.id for one in points])
