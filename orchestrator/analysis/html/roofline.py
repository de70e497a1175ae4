"""How near each case comes to the rates that the run measured on its GPU."""

import numpy as np
from matplotlib.axes import Axes

from orchestrator.analysis.html import canvas, units
from orchestrator.analysis.html.canvas import BLUE, GREY, INK, Plot
from orchestrator.analysis.html.table import Fields
from orchestrator.lake.runs import Run

_SIDES = {"eager": GREY, "candidate": BLUE}


def plots(run: Run, timed: list[Fields]) -> list[Plot]:
    """Only products, convolutions and attention have a FLOP count, so the rest are set against the copy rate alone."""
    copy, matmul = run.start["copy_gb_per_s"], run.start["matmul_tflops"]
    memory = [row for row in timed if row["bytes"] and not row["flops"]]
    compute = [row for row in timed if row["bytes"] and row["flops"]]
    return ([_memory(memory, copy)] if memory else []) + ([_compute(compute, copy, matmul)] if compute else [])


def _memory(rows: list[Fields], copy: float | None) -> Plot:
    moved = _column(rows, "bytes")
    ax = canvas.axes("bytes read and written", "GB/s")
    _both_sides(ax, rows, moved, moved / 1e3, copy)
    canvas.log_axis(ax, "x", moved, units.size)
    caption = f"The cases with no FLOP count: {len(rows):,}. Small ones are bound by latency."
    if not copy:
        return canvas.finish(ax, "Memory-bound cases", f"{caption} This run measured no roof.", _SIDES)
    ax.axhline(copy, color=INK, linewidth=1.1, zorder=4)
    caption += " The line is a measured copy, not a hard limit, and a case can lie above it."
    return canvas.finish(ax, "Memory-bound cases", caption, _SIDES | {f"copy rate, {copy:,.0f} GB/s": INK})


def _compute(rows: list[Fields], copy: float | None, matmul: float | None) -> Plot:
    title, flops = "Products, convolutions and attention", _column(rows, "flops")
    intensity = flops / _column(rows, "bytes")
    ax = canvas.axes("FLOPs per byte", "TFLOP/s")
    _both_sides(ax, rows, intensity, flops / 1e6, matmul)
    caption = f"The cases with a FLOP count: {len(rows):,}."
    if not (copy and matmul):
        canvas.log_axis(ax, "x", intensity, units.plain)
        return canvas.finish(ax, title, f"{caption} This run measured no roof.", _SIDES)
    ridge = matmul * 1e3 / copy
    canvas.log_axis(ax, "x", np.append(intensity, [ridge / 2, ridge * 2]), units.plain)
    left, right = ax.get_xlim()
    ax.plot([left, ridge, right], [left * copy / 1e3, matmul, matmul], color=INK, linewidth=1.1, zorder=4)
    caption += " The flat roof is an f16 matrix product's rate, which wider types cannot reach."
    return canvas.finish(ax, title, caption, _SIDES | {f"roof, {copy:,.0f} GB/s and {matmul:,.0f} TFLOP/s": INK})


def _both_sides(ax: Axes, rows: list[Fields], x: np.ndarray, work: np.ndarray, roof: float | None) -> None:
    rates = [work / _column(rows, name) for name in ("reference_us", "candidate_us")]
    for rate, colour in zip(rates, _SIDES.values(), strict=True):
        canvas.dots(ax, x, rate, colour)
    canvas.log_axis(ax, "y", np.concatenate([*rates, [roof] if roof else []]), units.plain)


def _column(rows: list[Fields], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], float)
