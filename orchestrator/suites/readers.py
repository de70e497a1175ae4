"""From files to rows. A bad row is named by file and line, and none is dropped without a word."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator import notation
from orchestrator.errors import UserError
from orchestrator.records import SuiteRow
from orchestrator.redaction import redact
from orchestrator.suites import files, formats, names
from orchestrator.suites.formats.child import ChildParser
from orchestrator.suites.formats.columns import FormatError, Record
from orchestrator.suites.formats.limits import Budget, TooLarge

log = logging.getLogger(__name__)

_MAX_SHOWN = 5
_MAX_COUNTED = 20  # Reading stops at this many problems, so that a large file of the wrong kind is refused at once.
# What word processors and web pages make of quotes, minus signs and spaces.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\u00a0\u202f", "''\"\"--  ", "\u200b\ufeff")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' ])\d{3}(\1\d{3})*")


@dataclass
class Suite:
    rows: list[SuiteRow] = field(default_factory=list)
    first_seen: dict[str, str] = field(default_factory=dict)  # where each operator first occurs


def read(path: str, synthetic: bool = False) -> Suite:
    """Reads the rows of a file, a folder or a glob."""
    reading = _Reading(synthetic)
    with contextlib.closing(ChildParser()) as child:
        report(reading.problems_in(files.named_by(path), child))
    if reading.left_out:
        log.info("left out %d synthetic rows, which no model calls; suite.synthetic=true keeps them", reading.left_out)
    if not reading.suite.rows:
        cause = "only synthetic rows. Add suite.synthetic=true" if reading.left_out else "no rows"
        raise UserError(f"{path} holds {cause}.")
    if reading.empty:
        log.warning("%d files hold no rows, such as %s", len(reading.empty), reading.empty[0])
    if len({file.parent for file in reading.parts_without_model}) > 1:
        message = "%s has no model column. If its folder's name is the model's, write that as model=NAME"
        log.warning(message, reading.parts_without_model[0])
    return reading.suite


def report(problems: Iterable[str]) -> None:
    """Raises a `UserError` that shows the first few problems, if there are any."""
    found = list(itertools.islice(problems, _MAX_COUNTED))
    if not found:
        return
    lines = [problem.rstrip(".") for problem in found[:_MAX_SHOWN]]
    if len(found) > _MAX_SHOWN:
        at_least = "at least " if len(found) == _MAX_COUNTED else ""
        lines.append(f"and {at_least}{len(found) - _MAX_SHOWN} more")
    raise UserError("\n       ".join(lines))


@dataclass
class _Reading:
    """Fills `suite` for as long as its problems are asked for."""

    keeps_synthetic: bool
    suite: Suite = field(default_factory=Suite)
    left_out: int = 0
    empty: list[Path] = field(default_factory=list)
    parts_without_model: list[Path] = field(default_factory=list)
    _ids: dict[tuple[str, str], str] = field(default_factory=dict)

    def problems_in(self, paths: list[Path], child: ChildParser) -> Iterator[str]:
        # Every file is measured before any row is parsed, which takes a hundred times as long.
        budget, opened = Budget(), {}
        for file in paths:
            try:
                opened[file] = formats.records(file, budget, files.partition_fields(file), child)
            except (FormatError, OSError, MemoryError) as error:
                yield _problem(file, error)
                if isinstance(error, TooLarge | MemoryError):
                    return
        child.close()
        for file, records in opened.items():
            try:
                yield from self._add(file, records)
            except (FormatError, MemoryError) as error:
                yield _problem(file, error)
                if isinstance(error, TooLarge):
                    return

    def _add(self, file: Path, records: Iterator[Record]) -> Iterator[str]:
        is_empty, has_model = True, False
        for record in records:
            is_empty, has_model = False, has_model or record.model is not None
            try:
                if _is_true(record.synthetic) and not self.keeps_synthetic:
                    self.left_out += 1
                    continue
                rows = _rows(record, self._ids)
            except ValueError as error:
                yield f"{file}, {record.where}: {error}"
                continue
            Budget(rows=len(self.suite.rows)).require_room(rows=len(rows))  # A cell may list many models.
            self.suite.rows += rows
            if rows[0].op not in self.suite.first_seen:
                self.suite.first_seen[rows[0].op] = f"{file}, {record.where}"
        if is_empty:
            self.empty.append(file)
        elif not has_model and file.suffix.lower() in files.COLUMNAR_SUFFIXES and "=" not in file.parent.name:
            self.parts_without_model.append(file)


def _problem(file: Path, error: Exception) -> str:
    if isinstance(error, FormatError):
        return f"{file}{f', {error.where}' if error.where else ''}: {error}"
    return f"{file}: {error.strerror if isinstance(error, OSError) else 'there is not enough memory to read it'}"


def _rows(record: Record, ids: dict[tuple[str, str], str]) -> list[SuiteRow]:
    op, args = key = names.qualified(_text(record.op, "operator")), _text(record.args, "args")
    if key not in ids:
        ids[key] = notation.case_id(op, notation.parse(args))
    models, calls = _models(record.model), _count(record.count)
    if len(models) <= 1:
        return [SuiteRow(ids[key], op, args, models[0] if models else None, calls)]
    # The count is the models' total, and how it divides among them is not known.
    return [SuiteRow(ids[key], op, args, None, calls), *(SuiteRow(ids[key], op, args, model, None) for model in models)]


def _text(value: Any, what: str) -> str:
    value = value.decode() if isinstance(value, bytes) else value  # Older writers do not mark Parquet's text as such.
    if not isinstance(value, str | None):
        raise ValueError(f"the {what} is not text")
    if not (value and value.strip()):
        raise ValueError(f"the {what} is missing")
    if len(value) > notation.MAX_CHARACTERS:
        raise ValueError(f"the {what} has {len(value):,} characters; the limit is {notation.MAX_CHARACTERS:,}")
    return (value if value.isascii() else value.encode(errors="replace").decode().translate(_TYPOGRAPHY)).strip()


def _models(value: Any) -> list[str]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # a list, as pandas or JSON writes it into a cell
        value = re.findall(r"[^\s\[\],'\"][^\[\],'\"]*", _text(value, "model"))
    listed = value if isinstance(value, list) else [value]
    present = [item for item in listed if item is not None and item == item]  # NaN is pandas's empty cell
    named = [item if isinstance(item, bytes | list | dict) else str(item) for item in present]
    return list(dict.fromkeys(_text(name, "model") for name in named if not isinstance(name, str) or name.strip()))


def _count(value: Any) -> int:
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 13:
        return int(value)
    text = "" if value is None or value != value else str(value).translate(_TYPOGRAPHY).strip()
    if isinstance(value, str) and _GROUPED.fullmatch(text):
        if re.fullmatch(r"\d+[,.]000", text):
            raise ValueError(f"the count {text} could be {text[:-4]} or {text[:-4]}000: write it with no separator")
        text = re.sub(r"\D", "", text)
    try:
        number = float(text.replace(",", ".") or 1)
    except ValueError:
        number = -1
    if not (0 <= number < 1e12 and number.is_integer()):
        raise ValueError(f"the count '{redact(text)[:40]}' is not a whole number from 0 to 10^12")
    return int(number)


def _is_true(value: Any) -> bool:
    text = "" if value is None else str(value).strip().lower()
    if text not in ("", "nan", "false", "f", "no", "n", "0", "0.0", "true", "t", "yes", "y", "1", "1.0"):
        raise ValueError(f"is_synthetic is '{redact(text)[:40]}', and not true or false")
    return text[:1] in ("t", "y", "1")
