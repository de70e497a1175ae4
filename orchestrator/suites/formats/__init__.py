"""The file formats of a suite. Each is known by its content, whatever the file is called, and yields records."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.notation import MAX_CHARACTERS

# Headers, in lower case and with only their letters: the dataset viewer's, BackendBench's, the lake's and plain ones.
_HEADERS = {
    "op": ("operatorname", "opname", "operator", "op"),
    "args": ("args", "arguments"),
    "model": ("usedinmodel", "inmodels", "model", "models", "modelname"),
    "count": ("count", "cnt", "calls"),
    "synthetic": ("issynthetic",),
}
_FIELD_OF = {header: name for name, headers in _HEADERS.items() for header in headers}
_NEEDED = "'operator name' (or 'op_name') and 'args'"
_TITLE_LINES = 50
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PACKED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "gzipped",
}
_LOG_SUITES = {"hf_train": "HuggingFace/", "timm_train": "TIMM/", "torchbench_train": "TorchBench/"}
_LOG_LINE = re.compile(r"(?i)operator\s*:\s*(.*)|cnt\s*:\s*([^,]*),(.*)")
_LONE_OPERATOR = re.compile(r"(?:torch\.ops\.)?[a-z]\w*(?:\.|::)\w+(?:\.\w+)?")


class Record(NamedTuple):
    """Values as the file has them."""

    where: str
    op: Any = None
    args: Any = None
    model: Any = None
    count: Any = None
    synthetic: Any = None


class FormatError(Exception):
    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(message)
        self.where = where


def records(file: Path) -> Iterator[Record]:
    data = file.read_bytes()
    if data.startswith(b"PAR1"):
        return _parquet(data)
    text = _decoded(data).replace("\r\n", "\n").replace("\r", "\n")
    if re.match(r"\s*(\{|\[\s*[\[{\]])", text):
        return _json(text)
    if re.search(r"(?im)^[ \t]*cnt[ \t]*:", text):
        return _log(text, file)
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in ",;\t|":
            if len(line) < 5000 and {"op", "args"} <= set(map(_field, line.split(delimiter))):
                return _delimited(text, delimiter, number)
    if re.search(r"(?m)^[ \t]*\(\(", text):
        return _pasted(text)
    if re.search(r'(?m)^\s*\[?\{?\s*"\w+"\s*:', text):
        raise FormatError("it looks like JSON, with other text before it", "line 1")
    raise FormatError(f"no header names the columns {_NEEDED}" if text.strip() else "it is empty")


def _decoded(data: bytes) -> str:
    for magic, what in _PACKED.items():
        if data.startswith(magic):
            raise FormatError(f"it is {what}; unpack it, or save it as CSV")
    encoding = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
    if not encoding and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    for attempt in [encoding] if encoding else ["utf-8", "cp1252"]:  # the second is what Excel saves on Windows
        try:
            return data.decode(attempt).replace("\ufeff", "").rstrip("\x1a")
        except UnicodeDecodeError:
            continue
    raise FormatError("it is not text in UTF-8, UTF-16 or Windows-1252, nor Parquet")


def _field(header: str) -> str | None:
    return _FIELD_OF.get(re.sub("[^a-z]", "", header.lower()))


def _columns(headers: Iterable[str], where: str) -> dict[str, int]:
    """The position of each field."""
    headers = list(headers)
    found: dict[str, int] = {}
    for at, header in enumerate(headers):
        if (name := _field(header)) in found:
            raise FormatError(
                f"both '{headers[found[name]]}' and '{header}' could be the {name} column; remove one", where
            )
        if name:
            found[name] = at
    if not {"op", "args"} <= set(found):
        raise FormatError(f"it needs {_NEEDED}, and has {', '.join(headers)[:200] or 'nothing'}", where)
    return found


def _delimited(text: str, delimiter: str, title_lines: int) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CHARACTERS))
    body = text.split("\n", title_lines)[-1]
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    line = title_lines + 1
    try:
        headers = [cell.strip() for cell in next(reader)]
        columns = _columns(headers, f"line {line}")
        line += reader.line_num
        for cells in reader:
            where, line = f"line {line}", title_lines + reader.line_num + 1
            if any(cell.strip() for cell in cells[len(headers) :]):
                raise FormatError(
                    f"it has {len(cells)} cells under {len(headers)} headers; args needs quotes around it", where
                )
            values = {name: cells[at] for name, at in columns.items() if at < len(cells)}
            # Empty rows, a Markdown table's rule, and the header again where files were joined.
            if (
                any(cell.strip(" \t-:\u00a0") for cell in cells)
                and _FIELD_OF.get(values.get("args", "").strip().lower()) != "args"
            ):
                yield Record(where, **values)
    except csv.Error as error:
        raise FormatError(f"{error}; a quote may be left open, or the row is too long", f"line {line}") from None


def _parquet(data: bytes) -> Iterator[Record]:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        headers = file.schema_arrow.names
        columns = {name: headers[at] for name, at in _columns(headers, "").items()}
        table = file.read(list(columns.values())).to_pydict()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise FormatError(f"it is damaged Parquet: {error}") from None
    for at in range(len(table[columns["op"]])):
        yield Record(f"row {at + 1}", **{name: table[header][at] for name, header in columns.items()})


def _json(text: str) -> Iterator[Record]:
    """One document or several in a row, which takes in JSON Lines. Each is a record, a list of them, or holds one."""
    decoder, blank = json.JSONDecoder(object_pairs_hook=_distinct_keys), re.compile(r"\s*")
    position, line = 0, 1
    while (start := blank.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            document, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise FormatError(f"it is not valid JSON: {error.msg}", f"line {error.lineno}") from None
        except (RecursionError, ValueError) as error:
            raise FormatError(
                "it nests too deeply" if isinstance(error, RecursionError) else str(error), f"line {line}"
            ) from None
        if isinstance(document, dict) and "args" not in map(_field, document):
            lists = [value for value in document.values() if isinstance(value, list)]
            document = lists[0] if len(lists) == 1 else document.get("rows", document)
        if isinstance(document, list):
            yield from (_json_record(item, f"record {at}") for at, item in enumerate(document, 1))
        else:
            yield _json_record(document, f"line {line}")
        line += text.count("\n", start, position)


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def _json_record(item: Any, where: str) -> Record:
    if not isinstance(item, dict):
        raise FormatError(f"a record must be an object with {_NEEDED}", where)
    item = item["row"] if isinstance(item.get("row"), dict) else item  # as the dataset viewer's API wraps them
    values = list(item.values())
    return Record(where, **{name: values[at] for name, at in _columns(item, where).items()})


def _log(text: str, file: Path) -> Iterator[Record]:
    """PyTorch's operator logs. The file's name is the model's."""
    model, op = _LOG_SUITES.get(file.absolute().parent.name, "") + file.stem.removesuffix("_training"), None
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        found = _LOG_LINE.fullmatch(line)
        if found and found[1] is not None:
            op = found[1]
        elif found:
            yield Record(f"line {number}", op, found[3], model, found[2])
        elif line and not line.startswith("#") and (op or "((" in line):  # a title may come first
            raise FormatError("expected 'Operator: NAME' or 'cnt: N, ARGS'", f"line {number}")


def _pasted(text: str) -> Iterator[Record]:
    """The dataset viewer's table, copied: a cell a line, between the page's own text."""
    cells = [(number, cell) for number, line in enumerate(text.split("\n"), 1) if (cell := line.strip(" \t|\u00a0"))]
    pending: list[tuple[int, str]] = []  # an operator, and perhaps a model
    for at, (number, cell) in enumerate(cells):
        if cell.startswith("(("):
            if not pending:
                raise FormatError("these arguments have no operator above them", f"line {number}")
            following = cells[at + 1][1] if at + 1 < len(cells) else ""
            count = following if following.isdigit() else None
            yield Record(f"line {pending[0][0]}", pending[0][1], cell, pending[1][1] if pending[1:] else None, count)
            pending = []
        elif len(pending) == 2 or (pending and cell.startswith("aten.")):
            break
        elif pending or _LONE_OPERATOR.fullmatch(cell):
            pending.append((number, cell))
    if pending:
        raise FormatError(f"{pending[0][1]} has no arguments after it", f"line {pending[0][0]}")
