"""Text for a terminal. Names and messages come from users' files and kernels, so none is taken as markup or control."""

import csv
import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.analysis.formatting import printable
from orchestrator.errors import UserError
from orchestrator.lake.redaction import redact, redact_data


def complain(error: UserError) -> None:
    print(f"error: {printable(redact(str(error)))}", file=sys.stderr)


def console() -> Console:
    """Tables fit a terminal, and are never cut short in a file or a pipe."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
    return Console(width=width, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: Sequence[int] = (0,)) -> None:
    """Columns are right-aligned but for `text_columns`. A cell is a value, or a value and a style."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, header in enumerate(headers):
        table.add_column(Text(printable(header)), justify="left" if at in text_columns else "right", overflow="fold")
    for row in rows:
        cells = (cell if isinstance(cell, tuple) else (cell, "") for cell in row)
        table.add_row(*(Text("" if value is None else printable(value), style) for value, style in cells))
    console().print(table)


def show_csv(headers: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Prints CSV, with lists and mappings as JSON. A quote goes before any text that a spreadsheet would run."""

    def cell(value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return json.dumps(redact_data(value), default=str)
        if isinstance(value, str):
            return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
        return value.isoformat() if isinstance(value, date) else value

    csv.writer(sys.stdout, lineterminator="\n").writerows([cell(value) for value in row] for row in (headers, *rows))


def show_records(records: Sequence[Mapping[str, Any]], as_json: bool, headers: Sequence[str] = ()) -> None:
    """Prints records as JSON or as CSV. `headers` is needed only if there may be no records."""
    if as_json:
        show_json(records)
    else:
        show_csv(headers or list(records[0]), (record.values() for record in records))


def show_json(value: Any) -> None:
    def spell(other: Any) -> Any:
        if isinstance(other, Decimal):
            return float(other)
        return other.isoformat() if isinstance(other, date) else str(other)

    value = redact_data(value)
    try:
        print(json.dumps(value, default=spell, allow_nan=False))
    except ValueError:  # JSON has no NaN or infinity
        print(json.dumps(json.loads(json.dumps(value, default=spell), parse_constant=lambda _: None)))
