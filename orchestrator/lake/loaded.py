"""Reads what a run's candidates loaded beyond their digest. backends/loading/loaded_files.py describes the entries."""

import pyarrow.compute as pc

from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run


def loaded_by(reader: Reader, run: Run) -> list[str]:
    """The entries of all of its rows. It is empty for a run from before they were recorded."""
    column = reader.read("measurements", [run.id], ["loaded_files"])["loaded_files"]
    return sorted(pc.list_flatten(column).unique().drop_null().to_pylist())


def loaded_the_same(reader: Reader, one: Run, other: Run) -> bool:
    """False if something that both runs loaded changed between them."""
    entries = [[entry.split(" ", 1) for entry in loaded_by(reader, run)] for run in (one, other)]
    versions = {name: version for version, name in entries[0]}
    return all(versions.get(name, version) == version for version, name in entries[1])
