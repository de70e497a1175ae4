"""The tables that `query` offers. Each is read as DuckDB asks for it: only the runs and columns that the SQL needs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow import fs

from orchestrator.analysis.formatting import short_op
from orchestrator.analysis.tensors import tensors_if_readable, tensors_of
from orchestrator.errors import UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.lake.schema import SCHEMAS

_RUNS_AT_ONCE = 8  # enough to overlap the requests to a remote lake, and few enough to hold in memory
_DATE = pa.field("date", pa.date32())
_OF_THE_RUN = {
    "started_at": SCHEMAS["runs"].field("occurred_at").type,
    **{name: SCHEMAS["runs"].field(name).type for name in ("tags", "suite", "parent_run_id")},
    "complete": pa.bool_(),
}
_OF_THE_ARGUMENTS = {"dtype": pa.string(), "shapes": pa.list_(pa.list_(pa.int64()))}
_RESULTS_ADDS = {"recorded_op": pa.string(), **_OF_THE_ARGUMENTS, **_OF_THE_RUN}
_ON_FINISH = ("outcome", "statuses", "wall_s", "notes")


@dataclass(frozen=True)
class _Scanner:
    batches: pa.RecordBatchReader

    def to_reader(self) -> pa.RecordBatchReader:
        return self.batches


class StoredTable(ds.Dataset):
    """One of the lake's tables, with `date`. DuckDB takes it for an Arrow dataset, and calls `scanner`."""

    def __init__(self, reader: Reader, table: str, only: Run | None) -> None:
        self._reader, self._table, self._only = reader, table, only
        self.failure: UserError | None = None  # DuckDB passes on only the text of what a scan raises.

    @property
    def schema(self) -> pa.Schema:
        return SCHEMAS[self._table].append(_DATE)

    def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None) -> _Scanner:
        shown = pa.schema([self.schema.field(name) for name in columns or self.schema.names])
        return _Scanner(pa.RecordBatchReader.from_batches(shown, self._batches(shown.names, filter)))

    def _batches(self, columns: list[str], condition: ds.Expression | None) -> Iterator[pa.RecordBatch]:
        words = {"run_id", *columns, *re.findall(r"\w+", str(condition))}
        needed = [name for name in self.schema.names if name in words]
        try:
            listed = [self._only.id] if self._only else self._reader.run_ids(self._table)
            run_ids = _admitted(listed, self.schema, condition)
            for start in range(0, len(run_ids), _RUNS_AT_ONCE):
                rows = self._rows(run_ids[start : start + _RUNS_AT_ONCE], needed)
                if _DATE.name in needed:
                    rows = rows.append_column(_DATE, _mapped(rows["run_id"], _date, _DATE.type))
                yield from (rows if condition is None else rows.filter(condition)).select(columns).to_batches()
        except UserError as error:
            self.failure = error
            raise

    def _rows(self, run_ids: list[str], columns: list[str]) -> pa.Table:
        """At least those of the columns that are not `date`."""
        stored = [name for name in columns if name in SCHEMAS[self._table].names]
        return self._reader.read_stored(self._table, run_ids, stored)


class RunsView(StoredTable):
    """One row for each run: its start, with its latest tags and what its last event says of the end."""

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(field for field in super().schema if field.name != "event")

    def _rows(self, run_ids: list[str], columns: list[str]) -> pa.Table:
        rows = [
            run.start | {name: run.events[-1][name] for name in ("tags", *_ON_FINISH)}
            for run in self._reader.load(run_ids)
        ]
        return pa.Table.from_pylist(rows, SCHEMAS["runs"])


class ResultsView(StoredTable):
    """`measurements` with short operator names, each case's dtype and shapes, and what is known of its run."""

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*super().schema, *_RESULTS_ADDS.items()])

    def _rows(self, run_ids: list[str], columns: list[str]) -> pa.Table:
        parsed = any(name in columns for name in _OF_THE_ARGUMENTS)
        rows = super()._rows(run_ids, list(dict.fromkeys([*columns, "op", *["args"] * parsed])))
        added = {"recorded_op": rows["op"], "op": _mapped(rows["op"], short_op, pa.string())}
        if parsed:
            added["dtype"] = _mapped(rows["args"], _dtype, _RESULTS_ADDS["dtype"])
            added["shapes"] = _mapped(rows["args"], _shapes, _RESULTS_ADDS["shapes"])
        if of_the_run := [name for name in _OF_THE_RUN if name in columns]:
            runs = self._reader.load(run_ids)
            places = pc.index_in(rows["run_id"], pa.array([run.id for run in runs], pa.string()))
            for name in of_the_run:
                values = [run.parent_id if name == "parent_run_id" else getattr(run, name) for run in runs]
                added[name] = pa.array(values, _RESULTS_ADDS[name]).take(places)
        return pa.table({name: rows[name] for name in rows.column_names} | added)


def _dtype(args: str) -> str | None:
    return next((tensor.dtype for tensor in tensors_of(args)), None)


def _shapes(args: str) -> list[tuple[int, ...]] | None:
    tensors = tensors_if_readable(args)
    return None if tensors is None else [tensor.shape for tensor in tensors]


def _mapped(column: pa.ChunkedArray, function: Callable[[str], Any], kind: pa.DataType) -> pa.ChunkedArray:
    """Calls the function once for each distinct text."""
    distinct = column.unique().drop_null()
    return pa.array([function(text) for text in distinct.to_pylist()], kind).take(pc.index_in(column, distinct))


def _date(run_id: str) -> date:
    return date.fromisoformat(run_id[1:9])


def _admitted(run_ids: list[str], schema: pa.Schema, condition: ds.Expression | None) -> list[str]:
    """The runs that a condition does not rule out by their id or date. Arrow decides, and opens no file."""
    if condition is None:
        return run_ids
    parquet, disk = ds.ParquetFileFormat(), fs.LocalFileSystem()
    known = [(pc.field("run_id") == one) & (pc.field(_DATE.name) == _date(one)) for one in run_ids]
    files = [parquet.make_fragment(one, disk, facts) for one, facts in zip(run_ids, known, strict=True)]
    return [file.path for file in ds.FileSystemDataset(files, schema, parquet, disk).get_fragments(condition)]
