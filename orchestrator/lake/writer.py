"""Writes one run to the lake, in batches, off the scheduling thread."""

import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import UserError, describe
from orchestrator.lake import schema
from orchestrator.lake.lease import EXPIRY_S, Lease, LeaseLost
from orchestrator.lake.redaction import redact_table
from orchestrator.lake.store import Store, folder
from orchestrator.records import SuiteRow

log = logging.getLogger(__name__)

FLUSH_S = 4.0  # what a killed driver can lose, against the number of files a long run leaves
RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0, 8.0)
_RAY_JOB_FOLDER = "/runtime_resources/working_dir_files/"


def new_run_id() -> str:
    return f"r{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


class Writer:
    """Holds the run's lease from construction to `close`. After a failure it writes nothing more."""

    def __init__(self, store: Store, run_id: str, *, resuming: bool, table: str = "measurements") -> None:
        """`table` is where the rows of `add` go."""
        if store.local and _RAY_JOB_FOLDER in os.path.normpath(store.root):
            raise UserError(
                f"The lake at {store.root} is in a Ray job's working directory, which Ray deletes after the job. "
                "Set lake.uri to a bucket, or to the absolute path of a folder that lasts."
            )
        self.run_id = run_id
        self.failure: str | None = None
        self._store, self._table = store, table
        self._lease = Lease(store, run_id)
        self._session = secrets.token_hex(3)  # keeps a resumed run's part names apart from the earlier ones
        self._parts = 0
        self._waiting: queue.SimpleQueue[pa.Table] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._closing = threading.Event()
        try:
            self._lease.take_over() if resuming else self._lease.claim()
        except LeaseLost as holder:
            raise UserError(
                f"Run {run_id} is still being written, by {holder}. "
                f"If that machine is gone, try again in {EXPIRY_S:.0f} s."
            ) from None
        except OSError as error:
            why = store.explain(error)
            raise UserError(f"Cannot write to the lake at {store.shown}: {why}. Set lake.uri.") from None
        self._thread = threading.Thread(target=self._keep_flushing, name="lake-writer", daemon=True)
        self._thread.start()

    def plan(self, rows: list[SuiteRow], operator_digests: dict[str, str] | None = None) -> None:
        columns = {name: [getattr(row, name) for row in rows] for name in SuiteRow.__slots__}
        columns["operator_digest"] = [(operator_digests or {}).get(row.op) for row in rows]
        columns |= {"run_id": [self.run_id] * len(rows), "schema_version": [schema.SCHEMA_VERSION] * len(rows)}
        self._publish("cases", pa.table(columns, schema.SCHEMAS["cases"]))

    def event(self, event: str, columns: dict[str, Any]) -> None:
        self._publish("runs", schema.build("runs", [columns | {"event": event, "occurred_at": datetime.now(UTC)}]))

    def add(self, rows: pa.Table) -> None:
        if rows.num_rows:
            self._waiting.put(rows)

    def flush(self) -> None:
        with self._lock, self._recording_failure():
            tables = [self._waiting.get() for _ in range(self._waiting.qsize())]
            self._publish(self._table, pa.concat_tables(tables).combine_chunks() if tables else None)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        try:
            self.flush()
        finally:
            self._lease.release()

    def _keep_flushing(self) -> None:
        with contextlib.suppress(BaseException), self._recording_failure():  # The sweep reports the failure.
            while not self._closing.wait(FLUSH_S):
                self.flush()

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """Whatever is raised may have cost rows, so it fails the writer, and no `finish` can call the run complete."""
        try:
            yield
        except BaseException as error:
            if not self.failure:
                self.failure = "the lake's writer failed"  # This needs no memory, which the next line does.
                self.failure += f" ({describe(error)})"
            if not isinstance(error, Exception):
                raise

    def _publish(self, table: str, rows: pa.Table | None) -> None:
        """Renew the lease, and write the rows if there are any. A retry keeps its name, so it cannot double them."""
        with self._lock, self._recording_failure():
            if self.failure:
                return
            self._parts += rows is not None
            path = f"{folder(table, self.run_id)}/{self.run_id}-{self._session}{self._parts:05d}.parquet"
            for delay in (*RETRY_DELAYS_S, None):
                try:
                    self._lease.renew()
                    if rows is not None:
                        self._store.write(path, serialise(rows))
                    return
                except LeaseLost as error:
                    self.failure = f"{error} has taken over run {self.run_id}"
                    return
                except OSError as error:
                    problem = f"cannot write to the lake at {self._store.shown}: {self._store.explain(error)}"
                    if delay is None:
                        self.failure = problem
                        return
                    log.warning("%s; trying again in %g s", problem, delay)
                    time.sleep(delay)


def serialise(rows: pa.Table) -> pa.Buffer:
    """Every new row passes through here on its way into the lake, so this is where secrets are taken out."""
    return as_parquet(redact_table(rows))


def as_parquet(rows: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    # Parts are small, so opening one costs more than reading it. Statistics are kept only where filters use them.
    keys = [name for name in ("run_id", "op", "status") if name in rows.column_names]
    pq.write_table(rows, sink, compression="zstd", write_page_checksum=True, write_statistics=keys)
    return sink.getvalue()
