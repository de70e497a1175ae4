"""What each worker was doing, and when."""

from collections import defaultdict

import numpy as np

from orchestrator.analysis.export.html.plot import GREY, SERIES, Axis, Marks, Plot, rounded
from orchestrator.analysis.export.html.table import Fields
from orchestrator.lake.runs import Run

_MAX_LABELS = 32
_THE_REST = "the rest"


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
    names = np.array([row["family"] if row["family"] in legend else _THE_REST for row in rows])
    table_rows = np.array([row["at"] for row in rows])
    slots = _slots(lanes, start_s, start_s + wall_s)
    depth = int(slots.max()) + 1
    thickness = Marks.thickness / depth
    places = (lanes + (slots - (depth - 1) / 2) * thickness).round(3)

    def bars(name: str) -> Marks:
        inside = names == name
        left, right = (rounded(seconds[inside] / unit_s, 7) for seconds in (start_s, start_s + wall_s))
        y, found = places[inside].tolist(), table_rows[inside].tolist()
        return Marks("bars", name, legend[name], left, y, found, ends=right, thickness=thickness)

    busy = [_covered_s(start_s[lanes == lane], wall_s[lanes == lane]) / span_s for lane in range(len(workers))]
    labelled = range(0, len(workers), -(-len(workers) // _MAX_LABELS))
    y = Axis("", names={lane: f"worker {workers[lane]}, {busy[lane]:.0%} busy" for lane in labelled})
    caption = "A bar is the wall time of a case: making inputs, compiling, checking and timing. "
    caption += "A worker can have several cases at once. It is busy while it has any, even if its GPU is idle."
    if resumes_s:
        caption += " An upright line is a resume; the pause before it is left out."
    x, height = Axis(f"{unit} from the first case"), min(100 + max(24, 8 * depth) * len(workers), 700)
    views, resumes = {"": [*map(bars, legend)]}, [resume_s / unit_s for resume_s in resumes_s]
    return [Plot("Cases on each worker, by family", caption, x, y, views, height, x_rules=resumes)]


def _slots(lanes: np.ndarray, start_s: np.ndarray, end_s: np.ndarray) -> np.ndarray:
    """Gives each case a line within its worker's lane, so that cases that run at once do not hide each other."""
    slots, free_from = np.zeros_like(lanes), defaultdict[int, dict[int, float]](dict)
    for at in np.argsort(start_s):
        lines = free_from[lanes[at]]
        slots[at] = slot = next((one for one, free_s in lines.items() if free_s <= start_s[at] + 1e-3), len(lines))
        lines[slot] = end_s[at]
    return slots


def _covered_s(start_s: np.ndarray, wall_s: np.ndarray) -> float:
    """The time in which at least one of these cases was running."""
    starts, ends = np.sort(start_s), np.sort(start_s + wall_s)
    return float(ends[-1] - starts[0] - np.maximum(starts[1:] - ends[:-1], 0).sum())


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
    legend = dict(zip(sorted(spent, key=lambda family: -spent[family]), SERIES, strict=False))
    return legend | ({_THE_REST: GREY} if len(spent) > len(legend) else {})
