"""`runs`: list the lake's runs."""

import itertools

from orchestrator.analysis.lake import listing
from orchestrator.cli import terminal
from orchestrator.cli.arguments import ReadingParser, positive
from orchestrator.errors import Exit, UserError
from orchestrator.lake.names import RunName
from orchestrator.lake.reader import Reader
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store


def main(argv: list[str]) -> Exit:
    parser = ReadingParser("runs", "List the lake's runs, oldest first.", "@KEY:VALUE", csv=True)
    parser.add_argument("--limit", type=positive, metavar="N", help="only the newest N")
    args = parser.read(argv)
    reader, filters = Reader(Store(args.lake)), RunName.of_filters(args.words)
    reader.require_runs()
    for table in SCHEMAS:  # Listing a table warns of the files in it that are not read.
        reader.run_ids(table)
    chosen = list(itertools.islice(filter(filters.admits, reader.newest_first()), args.limit))
    if not chosen:
        raise UserError(f"The lake at {reader.store.shown} has no run that fits {filters}.", Exit.NOTHING)
    runs = [run | {"tags": dict(run["tags"])} for run in listing(reader, chosen[::-1]).to_pylist()]
    if args.json or args.csv:
        terminal.show_records(runs, args.json)
        return Exit.CLEAN
    rows = [
        (
            run["run_id"],
            run["backend"],
            run["gpu_name"] or "CPU",
            f"suspects of {run['parent_run_id']}" if run["parent_run_id"] else run["suite"].rpartition("/")[2],
            (run["state"], "" if run["state"] == "complete" else "yellow"),
            f"{run['cases']:,}" if run["done"] == run["cases"] else f"{run['done']:,}/{run['cases']:,}",
            f"{run['passed']:,}",
            (f"{run['failed']:,}", "red" if run["failed"] else ""),
            " ".join(f"{key}={value}" for key, value in run["tags"].items()),
        )
        for run in runs
    ]
    headers = ["run", "backend", "device", "suite", "state", "cases", "passed", "failed", "tags"]
    terminal.show_table(headers, rows, text_columns=(0, 1, 2, 3, 4, 8))
    return Exit.CLEAN
