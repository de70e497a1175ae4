"""`query`: SQL over the lake."""

import pyarrow as pa

from orchestrator.analysis.lake import Lake
from orchestrator.cli import terminal
from orchestrator.cli.arguments import ReadingParser
from orchestrator.errors import Exit

_MAX_SHOWN = 1000


def main(argv: list[str]) -> Exit:
    parser = ReadingParser("query", "Run DuckDB SQL over the tables measurements, cases and runs.", "SQL")
    args = parser.read(argv, at_least=1, at_most=1)
    table = Lake(args.lake).query(args.words[0])
    if args.json:
        terminal.show_json(table.to_pylist(maps_as_pydicts="lossy"))
        return Exit.CLEAN
    columns = [column.to_pylist() for column in table.slice(0, _MAX_SHOWN).columns]
    rows = [
        [f"{value:.6g}" if isinstance(value, float) else value for value in row] for row in zip(*columns, strict=True)
    ]
    numeric = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in table.schema.types]
    terminal.show_table(table.column_names, rows, [at for at, number in enumerate(numeric) if not number])
    if table.num_rows > _MAX_SHOWN:
        terminal.say(f"... {_MAX_SHOWN:,} of {table.num_rows:,} rows. --json prints them all.")
    return Exit.CLEAN
