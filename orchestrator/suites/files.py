"""Which files `suite.path` names, and what their folders say about their rows."""

import glob
import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from orchestrator.errors import UserError, suggestion
from orchestrator.platform.paths import user_path
from orchestrator.suites.formats import traces
from orchestrator.suites.formats.columns import field_of
from orchestrator.suites.formats.limits import MAX_FILES

log = logging.getLogger(__name__)

COLUMNAR_SUFFIXES = {".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"}
_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".json", ".jsonl", ".ndjson", *COLUMNAR_SUFFIXES}
# What Spark, Dask and `datasets` write beside the data.
_BOOKKEEPING = {"_SUCCESS", "_metadata", "_common_metadata", "state.json", "dataset_info.json", "dataset_dict.json"}
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def named_by(path: str) -> list[Path]:
    """`path` is a file, a folder or a glob."""
    named = user_path(path)
    if named.exists() and not named.is_dir():
        return [named]
    try:
        matches = [named] if named.exists() else _at_most(map(Path, glob.iglob(str(named), recursive=True)), path)  # noqa: PTH207
        if not matches:
            nearby = [str(sibling) for sibling in itertools.islice(named.parent.glob("*"), 1000)]
            raise UserError(f"suite.path={path} names no file.{suggestion(str(named), nearby)}")
        found = _at_most((file for match in matches for file in _suites_in(match, path)), path)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not (files := _without_bookkeeping(found)):
        raise UserError(f"suite.path={path} holds no trace, and no file ending in {', '.join(sorted(_SUFFIXES))}.")
    return files


def partition_fields(file: Path) -> dict[str, str | None]:
    """A dataset that is partitioned by a column leaves it out of its files, and names folders like `model=resnet50`."""
    folders = itertools.takewhile(lambda name: "=" in name, reversed(file.absolute().parent.parts))
    found: dict[str, str | None] = {}
    for header, _, value in (name.partition("=") for name in folders):
        if name := field_of(unquote(header)):
            found.setdefault(name, None if value == _NO_VALUE else unquote(value))
    return found


def _at_most(files: Iterable[Path], path: str) -> list[Path]:
    found = list(itertools.islice(files, MAX_FILES + 1))
    if len(found) > MAX_FILES:
        raise UserError(f"suite.path={path} is past the limit of {MAX_FILES:,} files.")
    return sorted(set(found))


def _suites_in(match: Path, path: str) -> list[Path]:
    if not match.is_dir():
        return [match]
    inside = _at_most(_visible_files(match), path)
    suites = {file for file in inside if file.suffix.lower() in _SUFFIXES or _is_trace(file)}
    if others := [file for file in inside if file not in suites and file.name not in _BOOKKEEPING]:
        message = "passed over %d files in %s that are not suites by their names, such as %s"
        log.warning(message, len(others), match, others[0].name)
    return sorted(suites)


def _is_trace(file: Path) -> bool:
    if not (file.is_file() and os.access(file, os.R_OK)):
        return False
    with file.open("rb") as source:
        return traces.is_trace(source.read(traces.HEAD_BYTES))


def _visible_files(folder: Path) -> Iterator[Path]:
    """Unlike `rglob`, this raises at a folder that it may not enter, whose rows would be lost without a word."""
    with os.scandir(folder) as listing:
        entries = [entry for entry in itertools.islice(listing, MAX_FILES + 1) if not entry.name.startswith(".")]
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _visible_files(folder / entry.name)
        elif entry.is_dir():
            log.warning("passed over %s, which is a link to a folder", entry.path)
        elif entry.is_file() or entry.is_symlink():
            yield folder / entry.name


def _without_bookkeeping(files: list[Path]) -> list[Path]:
    """A folder of `datasets` also holds its descriptions, and copies of the rows from each `map` and earlier save."""
    markers = ("dataset_info.json", "dataset_dict.json")
    folders = {file.parent for file in files}
    saved = {folder: _shards(folder) for folder in folders if any((folder / name).is_file() for name in markers)}

    def is_data(file: Path) -> bool:
        if file.parent not in saved:
            return not (file.name in _BOOKKEEPING and file.name.startswith("_"))
        if file.suffix != ".arrow":
            return file.name not in _BOOKKEEPING
        return file.name in saved[file.parent] if saved[file.parent] else not file.name.startswith("cache-")

    return list(filter(is_data, files))


def _shards(folder: Path) -> set[str]:
    try:
        with (folder / "state.json").open("rb") as state:
            return {entry["filename"] for entry in json.loads(state.read(1 << 20))["_data_files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()
