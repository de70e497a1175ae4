"""What the plots share: their look, their axes, and the way into a page."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.typing import ArrayLike

from orchestrator.analysis.words import printable

INK, MUTED, GRID = "#1c2430", "#5d6878", "#e9ecf0"
BLUE, GREY, RED, GREEN, AMBER = "#2a66c4", "#a6aebb", "#c2352b", "#1d7f4e", "#d9930d"
HALF, FULL = 5.6, 11.5  # inches, at about 100 CSS pixels each
FONT_SIZE = 9
_MAX_LABEL = 30


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    legend: dict[str, str]  # name: colour. The page sets it, so that it wraps.
    uri: str


def axes(x_label: str, y_label: str = "", width: float = HALF, height: float = 3.3) -> Axes:
    figure = Figure((width, height), layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    ax = figure.add_subplot(facecolor="white", axisbelow=True)
    ax.spines[:].set_visible(False)
    ax.grid(color=GRID, linewidth=0.8)
    ax.tick_params(which="both", length=0, pad=5, labelsize=FONT_SIZE, labelcolor=MUTED)
    ax.set_xlabel(x_label, size=FONT_SIZE, color=MUTED)
    ax.set_ylabel(y_label, size=FONT_SIZE, color=MUTED)
    return ax


def write_ticks(axis: Axis, write: Callable[[float], str]) -> None:
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: write(value)))
    axis.set_minor_locator(ticker.NullLocator())


def log_axis(ax: Axes, name: str, values: ArrayLike, write: Callable[[float], str]) -> None:
    """Makes axis `x` or `y` logarithmic, around some positive values and over at least a decade."""
    low, high = float(np.min(values)) / 1.5, float(np.max(values)) * 1.5
    if high < 10 * low:
        low, high = low / 2.2, high * 2.2
    ax.set(**{f"{name}scale": "log", f"{name}lim": (low, high)})
    axis = getattr(ax, f"{name}axis")
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=8))
    write_ticks(axis, write)


def ratio_axis(ax: Axes, name: str, ratios: ArrayLike, write: Callable[[float], str]) -> None:
    """A logarithmic axis with a line at 1, and round ticks whether it spans a few percent or a few decades."""
    low, high = min(float(np.min(ratios)), 0.97), max(float(np.max(ratios)), 1.03)
    margin = (high / low) ** 0.06
    low, high = low / margin, high * margin
    ax.set(**{f"{name}scale": "log", f"{name}lim": (low, high)})
    ticks: Sequence[float]
    if high < 4 * low:
        ticks = list(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high))
    elif high < 8 * low:
        ticks = [0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6]
    else:
        base = 2 if high < 200 * low else 10
        ticks = [base**power for power in range(math.floor(math.log(low, base)), math.ceil(math.log(high, base)))]
    axis = getattr(ax, f"{name}axis")
    axis.set_major_locator(ticker.FixedLocator([tick for tick in ticks if low <= tick <= high]))
    write_ticks(axis, write)
    (ax.axvline if name == "x" else ax.axhline)(1, color=MUTED, linewidth=0.8, zorder=3)


def dots(ax: Axes, x: ArrayLike, y: ArrayLike, colour: str) -> None:
    """As pixels, so that a page's size does not grow with its cases. The more dots, the finer each."""
    count = np.size(x)
    size, alpha = (4.5, 0.8) if count < 300 else (3.2, 0.55) if count < 3000 else (2.2, 0.4)
    ax.plot(x, y, "o", color=colour, markersize=size, markeredgewidth=0, alpha=alpha, rasterized=True)


def drawable(name: str) -> str:
    """A user's text as a label: one short line, with escapes for the characters that the font lacks."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    line = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in " ".join(printable(name).split()))
    return line if len(line) <= _MAX_LABEL else f"{line[: _MAX_LABEL - 13]}…{line[-12:]}"


def finish(ax: Axes, title: str, caption: str, legend: dict[str, str] | None = None) -> Plot:
    """An SVG that is shown as an image can neither run a script nor clash with the ids of another."""
    figure = ax.figure
    assert isinstance(figure, Figure)
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=200, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Plot(title, caption, legend or {}, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())
