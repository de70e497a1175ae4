"""The file formats of a suite. Each is known by its content, whatever the file is called, and yields records."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import charset_normalizer

from orchestrator.suites.formats import columnar, json_text, line_text, traces
from orchestrator.suites.formats.child import ChildParser
from orchestrator.suites.formats.columns import FormatError, Record
from orchestrator.suites.formats.limits import MAX_BYTES, Budget

_PACKED = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"\x1f\x8b": "gzipped",
    rb"BZh\d(1AY&SY|\x17rE8P)": "compressed with bzip2",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\x04\x22\x4d\x18": "compressed with lz4",
    rb"7z\xbc\xaf": "a 7z archive",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive",
}
_POINTER = b"version https://git-lfs."
_SMALL_JSON = 4 << 20  # Parsed, JSON takes up to 30 times its size. Up to this size, it needs no child process.
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_NOT_TEXT = "it is not text in UTF-8, Windows-1252 or UTF-16 with a byte order mark, nor Parquet or Arrow"


def records(file: Path, budget: Budget, from_folders: dict[str, str | None], child: ChildParser) -> Iterator[Record]:
    """Returns the records of a file, lazily. The whole file is charged to the budget before this returns.

    `from_folders` has the fields that a partitioned dataset keeps in the names of its folders.
    """
    with file.open("rb") as source:
        head = source.read(traces.HEAD_BYTES)
        if traces.is_trace(head):
            return traces.records(file, head, source, budget, from_folders)
        budget.require_room(file.stat().st_size)
        data = head + source.read(MAX_BYTES + 1 - len(head))  # A pipe or a device has no size to ask for.
    budget.require_room(len(data))
    if data.startswith(columnar.PARQUET):
        return child.records(partial(columnar.parquet_records, data, from_folders), budget)
    if data.startswith((columnar.ARROW_FILE, columnar.ARROW_STREAM)):
        return child.records(partial(columnar.arrow_records, data, from_folders), budget)
    for magic, what in _PACKED.items():
        if re.match(magic, data):
            raise FormatError(f"it is {what}; unpack it, or save it as CSV")
    if data.startswith(_POINTER):
        raise FormatError("it is a Git LFS pointer, not the file itself; run git lfs pull")
    text = _decode(data)
    if not re.match(r"\s*+(\{|\[\s*+[\[{\]])", text):
        budget.spend(size=len(data), rows=text.count("\n"))
        return line_text.records(text, from_folders, file)
    json_lines = text.count("}\n")
    if len(data) <= _SMALL_JSON:
        budget.spend(size=len(data), rows=json_lines)
        return json_text.records(text, from_folders)
    budget.require_room(rows=json_lines)  # sooner than the child would
    return child.records(partial(json_text.records, text, from_folders), budget)


def _decode(data: bytes) -> str:
    """Returns the text of a file, with a line feed alone at the end of each line."""
    # With no sample to score, the first encoding that fits wins. Scores would take some UTF-8 for Windows-1252.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=["utf_8", "utf_16", "cp1252"], steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    if match is None:
        raise FormatError(_NOT_TEXT)
    text = str(match)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise FormatError(f"{_NOT_TEXT}: it has a zero byte; save it as UTF-8", f"line {line}")
    if match.encoding == "cp1252" and (garbled := _UTF8_CHARACTER.search(data)):
        line = data.count(b"\n", 0, garbled.start()) + 1
        raise FormatError("it mixes UTF-8 with another encoding; save it as UTF-8", f"line {line}")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
