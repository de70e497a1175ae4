"""The file formats of a suite. Each is known by its content, whatever the file is called, and yields records."""

import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.suites.formats import columnar, encodings, json_text, line_text, traces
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


def records(file: Path, budget: Budget, from_folders: dict[str, str | None]) -> Iterator[Record]:
    """Charges the whole file to the budget at once, and makes its records only as they are asked for.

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
        return columnar.parquet_records(data, budget, from_folders)
    if data.startswith((columnar.ARROW_FILE, columnar.ARROW_STREAM)):
        return columnar.arrow_records(data, budget, from_folders)
    for magic, what in _PACKED.items():
        if re.match(magic, data):
            raise FormatError(f"it is {what}; unpack it, or save it as CSV")
    if data.startswith(_POINTER):
        raise FormatError("it is a Git LFS pointer, not the file itself; run git lfs pull")
    budget.spend(size=len(data))
    data = encodings.normalized(data)
    if re.match(rb"\s*+(\{|\[\s*+[\[{\]])", data):
        json_text.charge(data, budget)
        return json_text.records(encodings.as_utf8(data, file), from_folders)
    line_text.charge(data, budget)
    return line_text.records(encodings.as_utf8(data, file), from_folders, file)
