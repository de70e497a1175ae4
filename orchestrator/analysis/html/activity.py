"""What each worker was doing, and when."""

from collections import defaultdict

import numpy as np
from matplotlib.collections import PolyCollection

from orchestrator.analysis.html import canvas, units
from orchestrator.analysis.html.canvas import FONT_SIZE, GREY, MUTED, Plot
from orchestrator.analysis.html.table import Fields
from orchestrator.lake.runs import Run

# No red: on these pages that means a failure.
_COLOURS = (canvas.BLUE, "#e8a33d", "#2f9c8b", "#8b6bc2", "#86bdea", "#d983ab", "#96b854", "#8a6448")
_MAX_LABELS = 32


def plots(run: Run, cases: list[Fields]) -> list[Plot]:
    rows = [row for row in cases if row["worker"] is not None and row["wall_s"] and row["measured_at"]]
    if not rows:
        return []
    wall_s = np.array([row["wall_s"] for row in rows])
    start_s, resumes_s = _timeline(run, np.array([row["measured_at"].timestamp() for row in rows]), wall_s)
    span_s = float((start_s + wall_s).max())
    unit, unit_s = ("hours", 3600) if span_s > 10_800 else ("minutes", 60) if span_s > 300 else ("seconds", 1)
    workers, lanes = np.unique([row["worker"] for row in rows], return_inverse=True)
    legend = _legend(rows)

    ax = canvas.axes(f"{unit} from the first case", width=canvas.FULL, height=min(1 + 0.24 * len(workers), 7))
    left, right, top, bottom = start_s / unit_s, (start_s + wall_s) / unit_s, lanes - 0.38, lanes + 0.38
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]]).transpose(2, 0, 1)
    colours = [legend.get(row["family"], GREY) for row in rows]
    # Most cases are narrower than a pixel, and smoothing their edges would wash the colours out.
    ax.add_collection(
        PolyCollection(list(corners), facecolors=colours, linewidths=0, antialiased=False, rasterized=True)
    )
    for resume_s in resumes_s:
        ax.axvline(resume_s / unit_s, color=canvas.INK, linewidth=1, linestyle="--")
    ax.set(xlim=(0, span_s / unit_s), ylim=(len(workers) - 0.5, -0.5))
    ax.grid(False, axis="y")
    canvas.write_ticks(ax.xaxis, units.plain)
    labelled = range(0, len(workers), -(-len(workers) // _MAX_LABELS))
    ax.set_yticks(labelled, [f"worker {workers[lane]}" for lane in labelled])
    busy = np.minimum(np.bincount(lanes, wall_s) / span_s, 1)
    for lane in labelled:
        at = ax.get_yaxis_transform()
        ax.text(1.01, lane, f"{busy[lane]:.0%} busy", transform=at, va="center", size=FONT_SIZE, color=MUTED)
    caption = "A bar is the wall time of a case: making inputs, compiling, checking and timing."
    if resumes_s:
        caption += " A dashed line is a resume; the pause before it is left out."
    return [canvas.finish(ax, "Cases on each worker, by family", caption, legend)]


def _timeline(run: Run, started: np.ndarray, wall_s: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Seconds to each case and to each resume, without the pauses: a day's wait would dwarf the work around it."""
    resumed = [event["occurred_at"].timestamp() for event in run.events if event["event"] == "resume"]
    stretch = np.searchsorted(resumed, started, side="right")
    start_s, ends_s = np.zeros_like(started), [0.0]
    for number in np.unique(stretch):
        inside = stretch == number
        start_s[inside] = started[inside] - started[inside].min() + ends_s[-1]
        ends_s.append(float((start_s + wall_s)[inside].max()))
    return start_s, ends_s[1:-1]


def _legend(rows: list[Fields]) -> dict[str, str]:
    """The families that took longest get a colour each."""
    spent: dict[str, float] = defaultdict(float)
    for row in rows:
        spent[row["family"]] += row["wall_s"]
    legend = dict(zip(sorted(spent, key=lambda family: -spent[family]), _COLOURS, strict=False))
    return legend | ({"the rest": GREY} if len(spent) > len(legend) else {})
