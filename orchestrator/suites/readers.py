"""From files to rows. A bad row is named by file and line, and none is dropped without a word."""

import glob
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator import notation
from orchestrator.errors import UserError, suggestion
from orchestrator.records import Row
from orchestrator.suites import formats, names
from orchestrator.suites.formats import FormatError, Record

log = logging.getLogger(__name__)

_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".json", ".jsonl", ".ndjson", ".parquet"}
_MAX_SHOWN = 5
# What word processors and web pages make of quotes, minus signs and spaces.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\u00a0\u202f", "''\"\"--  ", "\u200b\ufeff")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' ])\d{3}(\1\d{3})*")


@dataclass
class Suite:
    rows: list[Row] = field(default_factory=list)
    first_seen: dict[str, str] = field(default_factory=dict)  # where each operator first occurs


def read(path: str, synthetic: bool = False) -> Suite:
    """`path` is a file, a folder or a glob."""
    suite, problems, left_out = Suite(), [], 0
    ids: dict[tuple[str, str], str] = {}
    for file in _files(path):
        found = 0
        try:
            for found, record in enumerate(formats.records(file), 1):  # noqa: B007
                try:
                    if _is_true(record.synthetic) and not synthetic:
                        left_out += 1
                        continue
                    rows = _rows(record, ids)
                except ValueError as error:
                    problems.append(f"{file}, {record.where}: {error}")
                    continue
                suite.rows += rows
                if rows[0].op not in suite.first_seen:
                    suite.first_seen[rows[0].op] = f"{file}, {record.where}"
            if not found:
                raise FormatError("it holds no rows")
        except FormatError as error:
            problems.append(f"{file}{f', {error.where}' if error.where else ''}: {error}")
        except OSError as error:
            problems.append(f"{file}: {error.strerror}")
    report(problems)
    if left_out:
        log.info("left out %d synthetic rows, which no model calls; suite.synthetic=true keeps them", left_out)
    if not suite.rows:
        raise UserError(f"{path} holds only synthetic rows. Add suite.synthetic=true.")
    return suite


def report(problems: list[str]) -> None:
    if problems:
        more = [f"and {len(problems) - _MAX_SHOWN:,} more"] if len(problems) > _MAX_SHOWN else []
        raise UserError("\n       ".join(problem.rstrip(".") for problem in problems[:_MAX_SHOWN] + more))


def _files(path: str) -> list[Path]:
    named = Path(path).expanduser()
    matches = [named] if named.exists() else sorted(map(Path, glob.glob(str(named), recursive=True)))  # noqa: PTH207
    if not matches:
        nearby = [str(sibling) for sibling in named.parent.glob("*")]
        raise UserError(f"suite.path={path} names no file.{suggestion(str(named), nearby)}")
    files = []
    for match in matches:
        if not match.is_dir():
            files.append(match)
            continue
        inside = [file for file in sorted(match.rglob("*")) if file.is_file()]
        visible = [file for file in inside if not any(part[0] == "." for part in file.relative_to(match).parts)]
        files += [file for file in visible if file.suffix.lower() in _SUFFIXES]
        if others := [file for file in visible if file.suffix.lower() not in _SUFFIXES]:
            log.warning(
                "passed over %d files in %s that are not suites by their names, such as %s",
                len(others),
                match,
                others[0].name,
            )
    if not files:
        raise UserError(f"suite.path={path} holds no file ending in {', '.join(sorted(_SUFFIXES))}.")
    return list(dict.fromkeys(files))


def _rows(record: Record, ids: dict[tuple[str, str], str]) -> list[Row]:
    op, args = key = names.qualified(_text(record.op, "operator")), _text(record.args, "args")
    if key not in ids:
        ids[key] = notation.case_id(op, notation.parse(args))
    models, calls = _models(record.model), _count(record.count)
    if len(models) <= 1:
        return [Row(ids[key], op, args, models[0] if models else None, calls)]
    # The count is the models' total, and how it divides among them is not known.
    return [Row(ids[key], op, args, None, calls), *(Row(ids[key], op, args, model, None) for model in models)]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(
            f"the {what} is missing" if value is None or isinstance(value, str) else f"the {what} is not text"
        )
    return (value if value.isascii() else value.encode(errors="replace").decode().translate(_TYPOGRAPHY)).strip()


def _models(value: Any) -> list[str]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # a list, as pandas or JSON writes it into a cell
        value = re.findall(r"[^\s\[\],'\"][^\[\],'\"]*", value)
    listed = value if isinstance(value, list) else [value]
    named = [str(item) for item in listed if item is not None and item == item]  # NaN is pandas's empty cell
    return list(dict.fromkeys(_text(name, "model") for name in named if name.strip()))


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
        raise ValueError(f"the count '{text[:40]}' is not a whole number from 0 to 10^12")
    return int(number)


def _is_true(value: Any) -> bool:
    text = "" if value is None else str(value).strip().lower()
    if text not in ("", "nan", "false", "f", "no", "n", "0", "0.0", "true", "t", "yes", "y", "1", "1.0"):
        raise ValueError(f"is_synthetic is '{text[:40]}', and not true or false")
    return text[:1] in ("t", "y", "1")
