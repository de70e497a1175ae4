"""The formats that are read a line at a time: delimited tables, operator logs, and text copied from a page."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.notation import MAX_CHARACTERS
from orchestrator.redaction import redact
from orchestrator.suites.formats.columns import REQUIRED, REQUIRED_IN_WORDS, FormatError, Record, field_of, positions
from orchestrator.suites.formats.limits import MAX_LINE_BYTES

_TITLE_LINES = 50
_MAX_HEADER_CHARACTERS = 5000
_LOG_SUITES = {"hf_train": "HuggingFace/", "timm_train": "TIMM/", "torchbench_train": "TorchBench/"}
_LOG_LINE = re.compile(r"(?i)operator\s*+:\s*+(.*)|cnt\s*+:\s*+([^,]*+),(.*)")
_LONE_OPERATOR = re.compile(r"(?:torch\.ops\.)?[a-z]\w*+(?:\.|::)\w++(?:\.\w++)?")


class TextLine(NamedTuple):
    number: int
    text: str


def records(text: str, from_folders: dict[str, str | None], file: Path) -> Iterator[Record]:
    if _starts_a_line(r"(?i:cnt)[ \t]*+:", text):
        return _log(_lines(text), from_folders.get("model") or _model_of_log(file))
    filled = (line for line in _lines(text) if line.text.strip())
    if any(_delimiter(line.text, from_folders) for line in itertools.islice(filled, _TITLE_LINES)):
        return _tables(_lines(text), from_folders)
    if _starts_a_line(r"\(\(", text):
        return _pasted(_lines(text))
    if _starts_a_line(r'\[?\{?[ \t]*+"\w++"[ \t]*+:', text):
        raise FormatError("it looks like JSON, with other text before it", "line 1")
    raise FormatError(f"no header names the columns {REQUIRED_IN_WORDS}" if text.strip() else "it is empty")


def _starts_a_line(pattern: str, text: str) -> bool:
    # Searching for the line feed is many times faster than trying ^ at every character.
    return bool(re.match(r"[ \t]*+" + pattern, text) or re.search(r"\n[ \t]*+" + pattern, text))


def _lines(text: str) -> Iterator[TextLine]:
    for number, line in enumerate(re.finditer(r".+\n?|\n", text), 1):
        if len(line[0]) > MAX_LINE_BYTES:
            raise FormatError(f"it is past the limit of {MAX_LINE_BYTES >> 20} MB for a line", f"line {number}")
        yield TextLine(number, line[0])


def _delimiter(line: str, known: Collection[str]) -> str | None:
    """What separates the cells of this line, if it is a header."""
    if "((" in line or len(line) > _MAX_HEADER_CHARACTERS or "arg" not in line.lower():
        return None
    fitting = (mark for mark in ",;\t|" if REQUIRED.issubset([*map(field_of, line.split(mark)), *known]))
    return max(fitting, key=line.count, default=None)


def _tables(lines: Iterator[TextLine], from_folders: dict[str, str | None]) -> Iterator[Record]:
    """Where files were joined, each header starts a table with columns of its own. A title may precede the first."""
    header_at = 0

    def number_of_header(line: TextLine) -> int:
        nonlocal header_at
        header_at = line.number if _delimiter(line.text, from_folders) else header_at
        return header_at

    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CHARACTERS))
    for start, table in itertools.groupby(lines, number_of_header):
        if start:
            yield from _table((line.text for line in table), start, from_folders)
        elif row := next((line for line in table if "((" in line.text and "})" in line.text), None):
            raise FormatError("this row has no header above it", f"line {row.number}")


def _table(lines: Iterator[str], start: int, from_folders: dict[str, str | None]) -> Iterator[Record]:
    header, number = next(lines), start
    delimiter = _delimiter(header, from_folders) or ","
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=True)
    try:
        headers = [cell.strip() for cell in next(reader)]
        columns = positions(headers, f"line {number}", from_folders)
        number += reader.line_num
        for cells in reader:
            where, number = f"line {number}", start + reader.line_num
            if "".join(cells[len(headers) :]).strip():
                raise FormatError(
                    f"it has {len(cells)} cells under {len(headers)} headers; args needs quotes around it", where
                )
            if "".join(cells).strip(" \t-:\u00a0"):  # Neither an empty row nor a Markdown table's rule is a record.
                values = {name: cells[at] for name, at in columns.items() if at < len(cells)}
                yield Record(where, **(from_folders | values))
    except csv.Error as error:
        raise FormatError(f"{error}; a quote may be left open, or the row is too long", f"line {number}") from None


def _model_of_log(file: Path) -> str:
    return _LOG_SUITES.get(file.absolute().parent.name, "") + file.stem.removesuffix("_training")


def _log(lines: Iterator[TextLine], model: str) -> Iterator[Record]:
    """PyTorch's operator logs."""
    op = None
    for number, text in lines:
        found = _LOG_LINE.fullmatch(line := text.strip())
        if found and found[1] is not None:
            op = found[1]
        elif found:
            yield Record(f"line {number}", op, found[3], model, found[2])
        elif line and not line.startswith("#") and (op or "((" in line):  # a title may come first
            raise FormatError("expected 'Operator: NAME' or 'cnt: N, ARGS'", f"line {number}")


def _pasted(lines: Iterator[TextLine]) -> Iterator[Record]:
    """The dataset viewer's table, copied: a cell a line, between the page's own text."""
    cells = (TextLine(number, kept) for number, text in lines if (kept := text.strip(" \t\n|\u00a0")))
    pending: list[TextLine] = []  # an operator, and perhaps a model
    for cell, following in itertools.pairwise(itertools.chain(cells, [TextLine(0, "")])):
        if cell.text.startswith("(("):
            if not pending:
                raise FormatError("these arguments have no operator above them", f"line {cell.number}")
            model = pending[1].text if pending[1:] else None
            count = following.text if following.text.isdigit() else None
            yield Record(f"line {pending[0].number}", pending[0].text, cell.text, model, count)
            pending = []
        elif len(pending) == 2 or (pending and cell.text.startswith("aten.")):
            break
        elif pending or _LONE_OPERATOR.fullmatch(cell.text):
            pending.append(cell)
    if pending:
        raise FormatError(f"{redact(pending[0].text)[:80]} has no arguments after it", f"line {pending[0].number}")
