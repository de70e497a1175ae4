"""Reads what a run's candidates loaded beyond their digest. backends/loaded_files.py describes the entries."""

import pyarrow.compute as pc

from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run


def loaded_by(reader: Reader, run: Run) -> list[str]:
    """The entries of all of its rows. It is empty for a run from before they were recorded."""
    column = reader.read("measurements", [run.id], ["loaded_files"])["loaded_files"]
    return sorted(pc.list_flatten(column).unique().drop_null().to_pylist())
