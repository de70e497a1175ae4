"""`query`: SQL over the lake."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from orchestrator.analysis.sql.queries import answer
from orchestrator.cli import terminal
from orchestrator.cli.arguments import ReadingParser
from orchestrator.errors import Exit, UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

_MAX_SHOWN = 1000
_DESCRIPTION = """Run DuckDB SQL over the lake. Start with the view `results`, which has a row for each run and case.

The view `runs` has a row for each run. The tables are measurements, cases, events, acceptances, levels, evaluations
and trials."""
_SECONDS_A_DAY, _DAYS_A_MONTH = 86_400, 30  # as DuckDB's epoch() counts them


def main(argv: list[str]) -> Exit:
    parser = ReadingParser("query", _DESCRIPTION, "SQL", csv=True)
    parser.add_argument("--run", metavar="RUN", help="read only this run")
    args = parser.read(argv, at_least=1, at_most=1)
    reader = Reader(Store(args.lake))
    table = answer(reader, args.words[0], None if args.run is None else reader.find(args.run))
    if args.json:
        names = _distinct(table.column_names)
        terminal.show_json([dict(zip(names, row, strict=True)) for row in _rows(table, list)])
    elif args.csv:
        terminal.show_csv(table.column_names, _rows(table, _seconds))
    else:
        _show(table)
    return Exit.CLEAN


def _show(table: pa.Table) -> None:
    rows = [
        [f"{value:.6g}" if isinstance(value, float) else value for value in row]
        for row in _rows(table.slice(0, _MAX_SHOWN), lambda interval: f"{_seconds(interval):.10g} s")
    ]
    numeric = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in table.schema.types]
    terminal.show_table(table.column_names, rows, [at for at, number in enumerate(numeric) if not number])
    if table.num_rows > _MAX_SHOWN:
        terminal.say(f"... {_MAX_SHOWN:,} of {table.num_rows:,} rows. --json and --csv print them all.")


def _rows(table: pa.Table, spell_interval: Callable[[pa.MonthDayNano], Any]) -> list[tuple[Any, ...]]:
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            values = column.to_pylist(maps_as_pydicts="lossy")
        except (OverflowError, ValueError, TypeError, KeyError, pa.ArrowException) as error:
            raise UserError(f"Cannot print the column {name}: {error}. Cast it to VARCHAR.") from None
        is_plain = not pa.types.is_nested(column.type) and not pa.types.is_interval(column.type)
        columns.append(values if is_plain else [_plain(value, spell_interval) for value in values])
    return list(zip(*columns, strict=True))


def _plain(value: Any, spell_interval: Callable[[pa.MonthDayNano], Any]) -> Any:
    """As JSON can hold it."""
    if isinstance(value, pa.MonthDayNano):
        return spell_interval(value)
    if isinstance(value, dict):
        keys = (key if isinstance(key, int | float) else str(key) for key in value)
        return dict(zip(keys, _plain(list(value.values()), spell_interval), strict=True))
    return [_plain(item, spell_interval) for item in value] if isinstance(value, list | tuple) else value


def _seconds(interval: pa.MonthDayNano) -> float:
    return (interval.months * _DAYS_A_MONTH + interval.days) * _SECONDS_A_DAY + interval.nanoseconds / 1e9


def _distinct(names: list[str]) -> list[str]:
    """A JSON object has each name once. The last column of a name keeps it, and earlier ones are numbered."""
    total, seen = Counter(names), Counter[str]()
    found = []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == total[name] else f"{name}_{seen[name]}")
    return found
