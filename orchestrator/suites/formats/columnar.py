"""Parquet and Arrow. Both can store a long value once for any number of rows, so columns are measured while packed."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.suites.formats.columns import FormatError, Record, field_of, positions
from orchestrator.suites.formats.limits import MAX_BYTES, MAX_ROWS, Budget, TooLarge

PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
_LZ4_AND_ZSTD_FRAMES = (b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd")

Columns = dict[str, list[pa.Array]]  # each field's values, in pieces


def parquet_records(data: bytes, budget: Budget, from_folders: dict[str, str | None]) -> Iterator[Record]:
    if PARQUET * 2 in data:
        raise FormatError("it is several Parquet files joined, which cannot be read; put them in a folder")
    with _damage_reported("Parquet"):
        file = pq.ParquetFile(pa.BufferReader(data))
        headers = _headers(file.schema_arrow, from_folders)
        budget.spend(rows=file.metadata.num_rows)
        columns = {name: list(_parquet_pieces(data, file.metadata, header, budget)) for name, header in headers.items()}
    return _records(columns, _class_names(file.schema_arrow), from_folders)


def arrow_records(data: bytes, budget: Budget, from_folders: dict[str, str | None]) -> Iterator[Record]:
    if ARROW_FILE * 2 in data:
        raise FormatError("it is several Arrow files joined, which cannot be read; put them in a folder")
    budget.require_room(_unpacked_size(data))
    columns: Columns = {}
    source = pa.BufferReader(data)
    with _damage_reported("Arrow"):
        reader = pa.ipc.open_file(source) if data.startswith(ARROW_FILE) else pa.ipc.open_stream(source)
        headers = _headers(reader.schema, from_folders)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if data.startswith(ARROW_FILE) else reader
        for batch in batches:
            budget.spend(rows=batch.num_rows)
            for name, header in headers.items():
                batch[header].validate()
                budget.spend(size=_expanded_size(batch[header], header, budget))
                columns.setdefault(name, []).append(batch[header])
        if data.startswith(ARROW_STREAM) and source.tell() < len(data):
            raise FormatError("it is several Arrow files joined, which cannot be read; put them in a folder")
    return _records(columns, _class_names(reader.schema), from_folders)


@contextlib.contextmanager
def _damage_reported(format_name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, IndexError, OverflowError) as error:
        raise FormatError(f"it is damaged {format_name}: {error}") from None


def _headers(schema: pa.Schema, from_folders: dict[str, str | None]) -> dict[str, str]:
    return {name: schema.names[at] for name, at in positions(schema.names, "", from_folders).items()}


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """`datasets` stores a ClassLabel column as numbers, and their names in the schema."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {field_of(key) or "": dict(enumerate(it["names"])) for key, it in features.items() if "names" in it}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def _unpacked_size(data: bytes) -> int:
    """In Arrow, the eight bytes before each compressed buffer hold its size. pyarrow tells it only by unpacking."""
    starts = (found.start() for magic in _LZ4_AND_ZSTD_FRAMES for found in re.finditer(re.escape(magic), data))
    sizes = (int.from_bytes(data[start - 8 : start], "little") for start in starts)
    return sum(size for size in sizes if size < 1 << 48)  # A larger one is data that looks like a frame by chance.


def _parquet_pieces(data: bytes, metadata: pq.FileMetaData, header: str, budget: Budget) -> Iterator[pa.Array]:
    paths = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
    leaves = [at for at, path in enumerate(paths) if path == header or path.startswith(f"{header}.")]
    if len(leaves) != 1:
        raise FormatError(f"its column '{header}' has several parts, and is not text, numbers or a list of text")
    as_stored = pq.ParquetFile(pa.BufferReader(data), metadata=metadata)
    as_dictionary = pq.ParquetFile(pa.BufferReader(data), metadata=metadata, read_dictionary=leaves)
    without_pages = pq.ParquetFile(_WithoutPages(data), metadata=metadata, pre_buffer=False)
    for number in range(metadata.num_row_groups):
        if not (group := metadata.row_group(number)).num_rows:
            continue
        # On a damaged footer `group.column` aborts the process, whereas starting to read the column raises.
        with contextlib.suppress(_ReachedPages):
            without_pages.read_row_group(number, [header], use_threads=False)
        chunk = group.column(leaves[0])
        budget.require_room(chunk.total_uncompressed_size)
        if chunk.num_values > MAX_ROWS:
            raise TooLarge(f"its column '{header}' is past the limit of {MAX_ROWS:,} values")
        if _reads_as_dictionary(chunk):
            file, rows = as_dictionary, MAX_ROWS
        else:
            file, rows = as_stored, _rows_that_fit(chunk, group.num_rows, header)
        for batch in file.iter_batches(rows, row_groups=[number], columns=[header], use_threads=False):
            budget.spend(size=_expanded_size(batch[header], header, budget))
            yield batch[header]


class _ReachedPages(Exception):
    pass


class _WithoutPages(io.BytesIO):
    """Lets pyarrow go as far as a column's data, and expand none of it."""

    def read(self, size: int | None = -1) -> bytes:
        raise _ReachedPages


def _reads_as_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.physical_type == "BYTE_ARRAY" and not any(name.startswith("DELTA") for name in chunk.encodings)


def _rows_that_fit(chunk: pq.ColumnChunkMetaData, rows: int, header: str) -> int:
    """How many rows can safely be expanded at once, given that no value is longer than the chunk that holds it."""
    can_repeat = any(name == "DELTA_BYTE_ARRAY" or name.endswith("DICTIONARY") for name in chunk.encodings)
    if not (can_repeat and chunk.physical_type.endswith("BYTE_ARRAY")):
        return MAX_ROWS
    longest_list = max(chunk.num_values - rows + 1, 1)
    largest_row = chunk.total_uncompressed_size * longest_list
    if largest_row > 2 * MAX_BYTES:
        raise FormatError(f"the lists in '{header}' cannot be measured before they expand; save without delta encoding")
    return min(max(MAX_BYTES // 2 // max(largest_row, 1), 1), MAX_ROWS)


def _expanded_size(array: pa.Array, header: str, budget: Budget) -> int:
    kind = array.type
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        budget.spend(rows=max(len(array.values) - len(array), 0))  # Each model in a list becomes a row.
        return _expanded_size(array.values, header, budget)
    if pa.types.is_dictionary(kind):
        array.indices.validate(full=True)
        if len(array.dictionary) > MAX_ROWS:
            raise TooLarge(f"its column '{header}' is past the limit of {MAX_ROWS:,} values")
        return int(_lengths(array.dictionary, header)[array.indices.drop_null().to_numpy()].sum())
    return int(_lengths(array, header).sum())


def _lengths(array: pa.Array, header: str) -> np.ndarray:
    """The bytes of each value, from Arrow's own offsets and views."""
    kind, start, stop = array.type, array.offset, array.offset + len(array)
    if pa.types.is_nested(kind) or pa.types.is_run_end_encoded(kind) or isinstance(kind, pa.BaseExtensionType):
        raise FormatError(f"its column '{header}' is {str(kind)[:80]}, and not text, numbers or a list of text")
    if not len(array) or pa.types.is_null(kind):
        return np.zeros(len(array), np.int64)
    if kind in (pa.string_view(), pa.binary_view()):  # A view is 16 bytes, and starts with its length.
        return np.frombuffer(array.buffers()[1], np.uint32, 4 * stop)[4 * start :: 4].astype(np.int64)
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        offset_type = np.int32 if kind in (pa.string(), pa.binary()) else np.int64
        return np.diff(np.frombuffer(array.buffers()[1], offset_type, stop + 1)[start:].astype(np.int64))
    return np.full(len(array), kind.bit_width // 8, np.int64)


def _records(
    columns: Columns, class_names: dict[str, dict[int, str]], from_folders: dict[str, str | None]
) -> Iterator[Record]:
    with _damage_reported("data"):
        values = [_values(pieces, class_names.get(name)) for name, pieces in columns.items()]
        for number, row in enumerate(zip(*values, strict=True), 1):
            yield Record(f"row {number}", **(from_folders | dict(zip(columns, row, strict=True))))


def _values(pieces: list[pa.Array], class_names: dict[int, str] | None) -> Iterator[Any]:
    for piece in pieces:
        piece.validate(full=True)
        values = piece.to_pylist()
        yield from map(class_names.get, values) if class_names and pa.types.is_integer(piece.type) else values
