"""A lake for upkeep to work on, and what must be true of it wherever the upkeep stops."""

import contextlib
from collections import Counter
from unittest import mock

from harness.lakes import Synthetic
from orchestrator import Lake
from orchestrator.lake.levels import Acceptance, write_acceptance
from orchestrator.lake.reader import Reader
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store, folder
from orchestrator.lake.writer import serialise

SECRET = "hunter2hunter2"  # of the S3 server
CHANGES = ("write", "write_zeros", "delete")  # the methods of Store that change a file


class InParts(Synthetic):
    """As sweeps leave it: a part for each event, and several of measurements. It may be in S3."""

    def __init__(self, path, parts=3):
        super().__init__(path)
        self.parts = parts

    def write(self, table, run_id, rows, part=0):
        size = {"runs": 1, "measurements": -(-len(rows) // self.parts)}.get(table, len(rows)) or 1
        for start in range(0, len(rows), size):
            path = f"{folder(table, run_id)}/{run_id}-{part:03d}{start:06d}.parquet"
            self.store.write(path, serialise(rows.slice(start, size)))

    def accept(self, run_id, reason="meant"):
        run = self.reader().find(run_id)
        seen = [other.id for other in self.reader().runs.values() if other.started_at <= run.finish["occurred_at"]]
        write_acceptance(self.store, Acceptance(run_id, run.finish["occurred_at"], reason, None, None, seen))


@contextlib.contextmanager
def after_each_change(check):
    """Calls a function whenever a file has been written or deleted: at each state that a kill can leave."""

    def watched(real):
        def change(store, path, *data):
            real(store, path, *data)
            if not path.startswith((".leases/", ".index/")):
                check()

        return change

    with mock.patch.multiple(Store, **{name: watched(getattr(Store, name)) for name in CHANGES}):
        yield


def contents(uri, without=()):
    """Every row of every table, and how often it occurs."""
    reader = Reader(Store(str(uri)))
    rows = ((table, row) for table in SCHEMAS for row in reader.read(table).to_pylist())
    return Counter((table, repr(row)) for table, row in rows if row["run_id"] not in without)


def counts_by_sql(uri):
    rows = Lake(uri).query("SELECT run_id, count(*) AS n FROM results GROUP BY run_id").to_pylist()
    return {row["run_id"]: row["n"] for row in rows}
