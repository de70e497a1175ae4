"""A run beside the earlier ones that it can be compared with."""

import math
from typing import Any

from matplotlib.axes import Axes

from orchestrator.analysis import sql
from orchestrator.analysis.html import canvas, table, units
from orchestrator.analysis.html.canvas import BLUE, GREY, RED, Plot
from orchestrator.analysis.html.table import Fields
from orchestrator.analysis.words import percent, times
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run, earlier_alike
from orchestrator.records import FAILURES

_MAX_EARLIER = 30
_COLUMNS = ["run_id", "case_id", "status", "timer", "speedup", "reference_us", "candidate_us"]
# Runs differ in their cases, so each is judged only on those it shares with this one. Otherwise a change of suite
# would look like a change of speed.
_FIGURES = f"""SELECT run_id, count(*) AS shared, count(*) FILTER (status IN {tuple(map(str, FAILURES))}) AS failed,
        count(*) FILTER (paired) AS timed, exp(avg(ln(speedup)) FILTER (paired)) AS speedup,
        exp(avg(ln(candidate)) FILTER (paired)) - 1 AS candidate, exp(avg(ln(eager)) FILTER (paired)) - 1 AS eager
    FROM (
        SELECT m.run_id, m.status, m.speedup, m.speedup > 0 AND this.speedup > 0 AND m.timer = this.timer AS paired,
            m.candidate_us / this.candidate_us AS candidate, m.reference_us / this.reference_us AS eager
        FROM m JOIN m AS this ON m.case_id = this.case_id AND this.run_id = $run
    ) GROUP BY run_id"""


def gather(reader: Reader, run: Run) -> list[Fields]:
    """A row for each run that shares a case with this one, oldest first. Empty if no earlier run does."""
    runs = [*earlier_alike(reader, run, _MAX_EARLIER), run]
    db = sql.connect(m=reader.read("measurements", [one.id for one in runs], _COLUMNS))
    found = {row["run_id"]: row for row in sql.rows(db, _FIGURES, run=run.id)}
    rows = [found[one.id] | {"run": one} for one in runs if one.id in found]
    return rows if len(rows) > 1 else []


def as_table(history: list[Fields]) -> dict[str, Any] | None:
    rows = history[::-1]
    runs = [row["run"] for row in rows]
    columns = [
        table.text("run", (run.id for run in runs)),
        table.text("kernel digest", (run.backend_digest for run in runs), minor=True),
        table.text("tags", (", ".join(f"{k}={v}" for k, v in run.tags.items()) for run in runs), minor=True),
        table.number("shared cases", rows, "shared", units.whole),
        table.number("failed", rows, "failed", units.nonzero, "bad"),
        table.number("time against this run", rows, "candidate", percent, minor=True),
        table.number("speedup", rows, "speedup", times),
    ]
    return table.table(columns, page_size=5)


def plots(history: list[Fields]) -> list[Plot]:
    rows = [row for row in history if row["timed"]]
    if len(rows) < 2:
        return []
    speedup = _lines(rows, {BLUE: [row["speedup"] for row in rows]})
    canvas.ratio_axis(speedup, "y", [row["speedup"] for row in rows], lambda ratio: f"{ratio:g}x")
    failing = [(at, row["speedup"]) for at, row in enumerate(rows) if row["failed"]]
    legend = {"geometric mean": BLUE}
    if failing:
        speedup.plot(*zip(*failing, strict=True), "o", markersize=9, color=RED, fillstyle="none")
        legend["had failures"] = RED
    ratios = {colour: [1 + row[side] for row in rows] for side, colour in (("eager", GREY), ("candidate", BLUE))}
    time = _lines(rows, ratios)
    canvas.ratio_axis(time, "y", list(ratios.values()), units.change)
    return [
        canvas.finish(speedup, "Speedup over eager", "A hollow dot timed only some of this run's cases.", legend),
        canvas.finish(
            time,
            "Time against this run",
            "Where eager moves too, the cause is the machine or PyTorch.",
            {"eager": GREY, "candidate": BLUE},
        ),
    ]


def _lines(rows: list[Fields], series: dict[str, list[float]]) -> Axes:
    ax = canvas.axes("runs in order, by start (UTC)", height=2.6)
    for colour, values in series.items():
        ax.plot(values, color=colour, linewidth=1.4, zorder=4)
        faces = [colour if row["timed"] == rows[-1]["timed"] else "white" for row in rows]
        ax.scatter(range(len(rows)), values, s=20, c=faces, edgecolors=colour, zorder=5)
    labels = [row["run"].started_at.strftime("%b %d\n%H:%M") for row in rows[:-1]] + ["this run"]
    ticks = range(len(rows) - 1, -1, -math.ceil(len(rows) / 7))
    ax.set_xticks(ticks, [labels[at] for at in ticks])
    ax.set_xlim(-0.5, len(rows) - 0.5)
    return ax
