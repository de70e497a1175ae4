"""Plots of speedup: by operator, and by the size of the case."""

import random

from orchestrator.analysis.export.html.plot import BLUE, INK, Axis, Marks, Plot, rounded
from orchestrator.analysis.export.html.table import Fields
from orchestrator.analysis.formatting import printable, short_op, times

_MAX_OPERATORS = 24
_ABOVE_IS_FASTER = "Above the line, the candidate is faster."
_SPEEDUP = Axis("speedup over eager", "times", log=True, includes=[1])


def plots(operators: list[Fields], timed: list[Fields], has_call_times: bool) -> list[Plot]:
    """Plots speedups by operator and by size. With call times, a menu chooses between the two speedups."""
    if not timed:
        return []
    keys = {"on the device": "speedup", "called from Python": "call_speedup"} if has_call_times else {"": "speedup"}
    ranked = sorted((row for row in operators if row["speedup"]), key=lambda row: -row["speedup"])
    height = max(320, 70 + 19 * min(len(ranked), _MAX_OPERATORS))
    by_time = {name: [_by_time([row for row in timed if row[key]], key)] for name, key in keys.items()}
    eager_time = Axis("eager's time", "duration", log=True)
    by_size = Plot("By size of case", _ABOVE_IS_FASTER, eager_time, _SPEEDUP, by_time, height, y_rules=[1])
    return [_by_operator(ranked, timed, keys, height), by_size]


def _by_operator(ranked: list[Fields], timed: list[Fields], keys: dict[str, str], height: int) -> Plot:
    half, cut = _MAX_OPERATORS // 2, len(ranked) > _MAX_OPERATORS
    shown = ranked[:half] + ranked[-half:] if cut else ranked
    lanes = {row["op"]: lane for lane, row in enumerate(shown)}
    views = {
        name: _lanes(shown, [row for row in timed if row["op"] in lanes], lanes, key) for name, key in keys.items()
    }
    caption = "Only cases that passed have a speedup."
    if cut:
        caption = f"The {half} fastest and {half} slowest of {len(ranked):,} operators, on the device. {caption}"
    names = Axis("", names={lane: printable(short_op(op)) for op, lane in lanes.items()})
    return Plot("By operator", caption, _SPEEDUP, names, views, height, x_rules=[1], y_rules=[half - 0.5] * cut)


def _lanes(operators: list[Fields], cases: list[Fields], lanes: dict[str, int], key: str) -> list[Marks]:
    operators, cases = ([row for row in rows if row[key]] for rows in (operators, cases))
    jitter = random.Random(0)
    y = [round(lanes[row["op"]] + jitter.uniform(-0.25, 0.25), 2) for row in cases]
    means = rounded(row[key] for row in operators)
    labels = [f"{short_op(row['op'])}: {times(row[key])}" for row in operators]
    return [
        Marks("dots", "case", BLUE, rounded(row[key] for row in cases), y, [row["at"] for row in cases]),
        Marks("ticks", "geometric mean", INK, means, [lanes[row["op"]] for row in operators], labels=labels),
    ]


def _by_time(cases: list[Fields], key: str) -> Marks:
    x, y = (rounded(row[name] for row in cases) for name in ("reference_us", key))
    return Marks("dots", "case", BLUE, x, y, [row["at"] for row in cases])
