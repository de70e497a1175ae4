"""The table `evaluations`, as a store of results by key."""

import pickle
import sqlite3
import threading
from typing import Any

from orchestrator.errors import UserError
from orchestrator.lake import schema
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import redact_table
from orchestrator.lake.store import Store
from orchestrator.lake.writer import Writer, new_run_id
from orchestrator.records import Evaluation, Status

_TABLE = "evaluations"


class EvaluationTable:
    """Any thread may use it. Its index is a temporary database on disk, so that a long service's memory stays flat."""

    def __init__(self, store: Store) -> None:
        self.run_id, self._lock = new_run_id(), threading.Lock()
        self._index = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._index.execute("CREATE TABLE results (key TEXT PRIMARY KEY, row BLOB)")
        reader = Reader(store)
        for run_id in sorted(reader.run_ids(_TABLE)):
            for batch in reader.read_stored(_TABLE, [run_id]).sort_by("evaluated_at").to_batches(4096):
                self._remember(batch.to_pylist())
        self._writer = Writer(store, self.run_id, resuming=False, table=_TABLE)

    def get(self, key: str) -> Evaluation | None:
        with self._lock:
            found = self._index.execute("SELECT row FROM results WHERE key = ?", [ascii(key)]).fetchone()
        return _evaluation(pickle.loads(found[0])) if found else None

    def add(self, result: Evaluation, columns: dict[str, Any]) -> Evaluation:
        """Returns the result as it is stored, once it is. Those that arrive during a write share the next part."""
        row = {name: getattr(result, name) for name in Evaluation.__slots__}
        rows = redact_table(schema.build(_TABLE, [row | columns]))
        self._writer.add(rows)
        self._writer.flush()
        if self._writer.failure:
            raise UserError(f"A result was not stored: {self._writer.failure}.")
        self._remember(stored := rows.to_pylist())
        return _evaluation(stored[0])

    def close(self) -> None:
        """Results can still be looked up afterwards."""
        self._writer.close()

    def _remember(self, rows: list[dict[str, Any]]) -> None:
        entries = [(ascii(row["key"]), pickle.dumps(row)) for row in rows if row["status"] in list(Status)]
        with self._lock:
            self._index.executemany("REPLACE INTO results VALUES (?, ?)", entries)


def _evaluation(row: dict[str, Any]) -> Evaluation:
    typed: dict[str, Any] = {
        "status": Status(row["status"]),
        "flags": tuple(row["flags"]),
        "seconds": dict(row["seconds"]),
    }
    return Evaluation(**{name: row[name] for name in Evaluation.__slots__} | typed)
