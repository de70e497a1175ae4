"""Tables as the data that static/tables.js sorts and shows a page at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import urlencode

from orchestrator.analysis.formatting import printable, short_op
from orchestrator.analysis.regression.gpus import GpuSpeed

Fields = dict[str, Any]  # the values that one line of a table or one dot of a plot is made from
Format = Literal["whole", "nonzero", "amount", "times", "share", "percent", "change", "size", "duration"]  # formats.js


@dataclass(frozen=True)
class Column:
    title: str
    kind: Literal["text", "number", "label", "case"]
    values: list[Any]
    name: str = ""  # In a saved CSV file.
    format: Format | None = None
    tone: str = ""
    tones: Mapping[str, str] = field(default_factory=dict)  # Each label's colour, in the order in which they sort.
    links: Sequence[str] = ()
    view: str = ""  # A menu chooses which view's columns are shown. Those with none always are.

    @property
    def is_blank(self) -> bool:
        return not any(value or (value == 0 and self.format != "nonzero") for value in self.values)


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    page_size: int


def table(*columns: Column, page_size: int = 10) -> Table | None:
    """Makes a table of the columns that have something in them. It is None if none has."""
    filled = [column for column in columns if not column.is_blank]
    return Table(filled, page_size) if filled else None


def in_view(view: str, *columns: Column) -> list[Column]:
    return [replace(column, view=view) for column in columns]


def cases_link(**filters: str) -> str:
    """The address of the table of cases, under some filters."""
    return "#cases?" + urlencode({key: printable(value) for key, value in filters.items()})


def text(title: str, values: Iterable[str | None], links: Sequence[str] = ()) -> Column:
    return Column(title, "text", texts(values), links=links)


def operators(rows: Sequence[Fields], **filters: str) -> Column:
    names = [short_op(row["op"]) for row in rows]
    return text("operator", names, [cases_link(op=name, **filters) for name in names])


def models(rows: Sequence[Fields]) -> Column:
    return text("model", (row["model"] for row in rows), [cases_link(model=row["model"]) for row in rows])


def failed(names: Column, rows: Sequence[Fields], title: str = "failed") -> Column:
    """Counts the failures beside a column of operators or models. Each count links to its failing cases."""
    return number(title, rows, "failed", "nonzero", "bad", [f"{link}&status=failed" for link in names.links])


def gpus(found: Sequence[GpuSpeed]) -> Table | None:
    """Tabulates each GPU's speed. A single GPU with nothing to be compared with needs no table."""
    if len(found) == 1 and not found[0].against_past:
        return None
    rows = [gpu.as_changes() for gpu in found]
    return table(
        text("GPU", (gpu.uuid for gpu in found)),
        text("host", (gpu.host for gpu in found)),
        label("state", ["slow" if gpu.slow else "" for gpu in found], {"slow": "bad"}),
        number("cases timed", rows, "cases", "whole"),
        number("against the other GPUs", rows, "against_pool", "percent"),
        number("against its own past", rows, "against_past", "percent"),
    )


def number(
    title: str, rows: Sequence[Fields], key: str, format: Format, tone: str = "", links: Sequence[str] = ()
) -> Column:
    return Column(title, "number", [_finite(row.get(key)) for row in rows], key, format, tone, links=links)


def label(title: str, values: Sequence[str], tones: Mapping[str, str]) -> Column:
    """Statuses, verdicts or winners. One that `tones` lacks has no colour, and sorts last."""
    present = dict.fromkeys(values)
    ordered = {printable(name): tones.get(name, "") for name in (*tones, *present) if name in present}
    return Column(title, "label", texts(values), title, tones=ordered)


def texts(values: Iterable[str | None]) -> list[str]:
    return [printable(value or "") for value in values]


def _finite(value: float | None) -> float | None:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value
