"""Plots of speedup: by operator, and by the size of the case."""

from collections import defaultdict

import numpy as np

from orchestrator.analysis.html import canvas, units
from orchestrator.analysis.html.canvas import BLUE, FONT_SIZE, INK, Plot
from orchestrator.analysis.html.table import Fields
from orchestrator.analysis.words import short_op, times

_MAX_OPERATORS = 24


def plots(operators: list[Fields], timed: list[Fields]) -> list[Plot]:
    if not timed:
        return []
    ranked = sorted((row for row in operators if row["speedup"]), key=lambda row: -row["speedup"])
    height = max(3.3, 0.7 + 0.19 * min(len(ranked), _MAX_OPERATORS))
    return [_by_operator(ranked, timed, height), _by_time(timed, height)]


def _by_operator(ranked: list[Fields], timed: list[Fields], height: float) -> Plot:
    half, cut = _MAX_OPERATORS // 2, len(ranked) > _MAX_OPERATORS
    shown = ranked[:half] + ranked[-half:] if cut else ranked
    lanes = {row["op"]: lane for lane, row in enumerate(shown)}
    speedups = defaultdict(list)
    for row in timed:
        speedups[row["op"]].append(row["speedup"])
    x = np.concatenate([speedups[op] for op in lanes])
    y = np.concatenate([np.full(len(speedups[op]), lane) for op, lane in lanes.items()])

    ax = canvas.axes("speedup over eager", height=height)
    canvas.dots(ax, x, y + np.random.default_rng(0).uniform(-0.2, 0.2, len(y)), BLUE)
    means = [row["speedup"] for row in shown]
    ax.vlines(means, np.arange(len(shown)) - 0.34, np.arange(len(shown)) + 0.34, INK, linewidth=2, zorder=4)
    canvas.ratio_axis(ax, "x", x, _times)
    ax.set_yticks(range(len(shown)), [canvas.drawable(short_op(op)) for op in lanes], color=INK)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.grid(False, axis="y")
    for lane, mean in enumerate(means):
        ax.text(1.02, lane, times(mean), transform=ax.get_yaxis_transform(), va="center", size=FONT_SIZE, color=INK)
    caption = "Only cases that passed have a speedup."
    if cut:
        ax.axhline(half - 0.5, color=canvas.GREY, linewidth=0.8, linestyle=":")
        caption = f"The {half} fastest and {half} slowest of {len(ranked):,} operators. {caption}"
    return canvas.finish(ax, "By operator", caption, {"case": BLUE, "geometric mean": INK})


def _by_time(timed: list[Fields], height: float) -> Plot:
    eager_us, speedups = ([row[name] for row in timed] for name in ("reference_us", "speedup"))
    ax = canvas.axes("eager's time", "speedup over eager", height=height)
    canvas.dots(ax, eager_us, speedups, BLUE)
    canvas.log_axis(ax, "x", eager_us, units.duration)
    canvas.ratio_axis(ax, "y", speedups, _times)
    return canvas.finish(ax, "By size of case", "Above the line, the candidate is faster.", {"case": BLUE})


def _times(ratio: float) -> str:
    return f"{units.plain(ratio)}x"
