"""Parquet and Arrow. A small file can expand to any size, so these readers run only in the child process."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.suites.formats.columns import FormatError, Record, field_of, positions
from orchestrator.suites.formats.limits import Budget

PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
_JOINED = "it is several {} files joined, which cannot be read; put them in a folder"
_BATCH_ROWS = 1024


def parquet_records(data: bytes, from_folders: dict[str, str | None]) -> Iterator[Record]:
    if PARQUET * 2 in data:
        raise FormatError(_JOINED.format("Parquet"))
    with _damage_reported("Parquet"):
        file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)
        headers = _headers(file.schema_arrow, from_folders)
        table = file.read(list(headers.values()), use_threads=False)
        yield from _records(table, headers, from_folders)


def arrow_records(data: bytes, from_folders: dict[str, str | None]) -> Iterator[Record]:
    if ARROW_FILE * 2 in data:
        raise FormatError(_JOINED.format("Arrow"))
    is_stream, source = data.startswith(ARROW_STREAM), pa.BufferReader(data)
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    with _damage_reported("Arrow"):
        table = open_reader(source, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        if is_stream and source.tell() < len(data):
            raise FormatError(_JOINED.format("Arrow"))
        yield from _records(table, _headers(table.schema, from_folders), from_folders)


@contextlib.contextmanager
def _damage_reported(format_name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, IndexError, OverflowError) as error:
        raise FormatError(f"it is damaged {format_name}: {error}") from None


def _headers(schema: pa.Schema, from_folders: dict[str, str | None]) -> dict[str, str]:
    """Returns the header of each field's column."""
    headers = {name: schema.names[at] for name, at in positions(schema.names, "", from_folders).items()}
    for header in headers.values():
        kind = schema.field(header).type
        if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            kind = kind.value_type
        if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
            raise FormatError(f"its column '{header}' is {str(kind)[:80]}, and not text, numbers or a list of text")
    return headers


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """Returns the names behind each ClassLabel column, which `datasets` stores as numbers."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {field_of(key) or "": dict(enumerate(it["names"])) for key, it in features.items() if "names" in it}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def _records(table: pa.Table, headers: dict[str, str], from_folders: dict[str, str | None]) -> Iterator[Record]:
    Budget().require_room(rows=table.num_rows)  # sooner than counting the records
    class_names = _class_names(table.schema)
    columns = [_values(table[header], class_names.get(name)) for name, header in headers.items()]
    for number, row in enumerate(zip(*columns, strict=True), 1):
        yield Record(f"row {number}", **(from_folders | dict(zip(headers, row, strict=True))))


def _values(column: pa.ChunkedArray, class_names: dict[int, str] | None) -> Iterator[Any]:
    column.validate(full=True)
    for start in range(0, len(column), _BATCH_ROWS):
        values = column.slice(start, _BATCH_ROWS).to_pylist()
        yield from map(class_names.get, values) if class_names and pa.types.is_integer(column.type) else values
