"""`runs`: list the lake's runs."""

from orchestrator.analysis.lake import Lake
from orchestrator.cli import terminal
from orchestrator.cli.arguments import ReadingParser
from orchestrator.errors import Exit
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store


def main(argv: list[str]) -> Exit:
    args = ReadingParser("runs", "List the lake's runs, oldest first.").read(argv, at_most=0)
    runs = [run | {"tags": dict(run["tags"])} for run in Lake(args.lake).runs().to_pylist()]
    if not runs:
        Reader(Store(args.lake)).require_runs()
    if args.json:
        terminal.show_json(runs)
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
