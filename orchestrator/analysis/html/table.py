"""Tables as the JSON that page.js sorts, searches and shows a page at a time.

A table is a list of columns, and a column holds a list for each thing that its cells have. Every cell is written here,
so the script needs to know no format.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from orchestrator.analysis.words import printable, short_op

Fields = dict[str, Any]  # the values that one line of a table or one dot of a plot is made from
Column = dict[str, Any]


def table(columns: Sequence[Column], page_size: int = 10) -> dict[str, Any] | None:
    """Leaves out the columns with nothing in them, and is None if that leaves none."""
    filled = [column for column in columns if any(column["text"])]
    return {"columns": filled, "pageSize": page_size} if filled else None


def text(title: str, values: Iterable[str | None], minor: bool = False) -> Column:
    """A minor column is hidden on a narrow screen."""
    return {"title": title, "kind": "text", "minor": minor, "text": _texts(values)}


def number(
    title: str, rows: Sequence[Fields], key: str, write: Callable[[Any], str], tone: str = "", minor: bool = False
) -> Column:
    values = [row[key] if row[key] is not None and math.isfinite(row[key]) else None for row in rows]
    column = text(title, (None if value is None else write(value) for value in values), minor)
    keys = [float(f"{value:.6g}") if isinstance(value, float) else value for value in values]
    return column | {"kind": "number", "keys": keys, "tone": tone}


def label(title: str, values: Sequence[str], tones: Mapping[str, str]) -> Column:
    """Statuses or verdicts. `tones` gives each one's colour, in the order in which they sort."""
    spaced = {name.replace("_", " "): tone for name, tone in tones.items()}
    return text(title, (value.replace("_", " ") for value in values)) | {"kind": "label", "tones": spaced}


def case(rows: Sequence[Fields], notes: Iterable[str | None]) -> Column:
    """The operator, its arguments and a note, which open to show the id and the models. All of it can be searched."""
    return text("case", (short_op(row["op"]) for row in rows)) | {
        "kind": "case",
        "args": _texts(row["args"] for row in rows),
        "notes": _texts(notes),
        "ids": _texts(row["case_id"] for row in rows),
        "models": _texts(", ".join(row["models"] or []) for row in rows),
    }


def _texts(values: Iterable[str | None]) -> list[str]:
    return [printable(value or "") for value in values]
