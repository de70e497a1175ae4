"""Plots as the data that static/plots.js draws with BokehJS."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.analysis.export.html.table import Format

# Colours are named after page.css's variables, so that they follow the theme.
INK, BLUE, GREY, RED, GREEN, AMBER, ORANGE = "ink", "blue", "grey", "bad", "good", "amber", "orange"
SERIES = (BLUE, ORANGE, "teal", "violet", "sky", "pink", "lime", "brown")  # No red, which means a failure.


@dataclass(frozen=True)
class Axis:
    label: str
    format: Format = "amount"
    log: bool = False
    includes: Sequence[float] = ()  # Values that stay in view, beside those of the marks.
    ticks: Sequence[float] = ()  # Where the labels go, if there is room, in the place of round numbers.
    names: Mapping[int, str] = field(default_factory=dict)  # With these it is an axis of categories, at whole numbers.


@dataclass(frozen=True)
class Marks:
    """Dots, rings, a line through dots, bars from `x` to `ends`, short upright ticks, or a plain guide line."""

    kind: Literal["dots", "rings", "line", "bars", "ticks", "guide"]
    name: str  # For the legend, which leaves out marks with none.
    colour: str
    x: list[float]
    y: list[float]
    cases: Sequence[int] = ()  # Each one's row in the table of cases.
    labels: Sequence[str] = ()  # What hovering says of those that are not cases.
    ends: Sequence[float] = ()
    thickness: float = 0.76  # Of a bar, in the units of y.


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    x: Axis
    y: Axis
    views: Mapping[str, list[Marks]]  # A menu chooses among several.
    height: int = 320
    x_rules: Sequence[float] = ()  # Lines across the whole plot.
    y_rules: Sequence[float] = ()

    @property
    def legend(self) -> dict[str, Marks]:
        return {marks.name: marks for view in self.views.values() for marks in view if marks.name}


def rounded(values: Iterable[float], digits: int = 4) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]
