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
from orchestrator.platform.paths import reraise, user_path
from orchestrator.suites.formats import traces
from orchestrator.suites.formats.columns import FormatError, field_of
from orchestrator.suites.formats.limits import MAX_FILES

log = logging.getLogger(__name__)

COLUMNAR_SUFFIXES = {".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"}
_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".json", ".jsonl", ".ndjson", *COLUMNAR_SUFFIXES}
# What Spark, Dask and `datasets` write beside the data.
_BOOKKEEPING = {"_SUCCESS", "_metadata", "_common_metadata", "state.json", "dataset_info.json", "dataset_dict.json"}


def named_by(path: str) -> list[Path]:
    """Lists the suite files that a file's name, a folder or a glob stands for."""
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
    """Returns the fields that the Hive folders around a file give, such as `model=resnet50`. The nearest one wins."""
    folders = list(itertools.takewhile(lambda name: "=" in name, reversed(file.absolute().parent.parts)))
    headers = [unquote(name.partition("=")[0]) for name in reversed(folders)]
    header_of = {name: header for header in headers if (name := field_of(header))}
    if not header_of:
        return {}
    import pyarrow as pa
    import pyarrow.dataset as ds  # It imports pandas, which takes longer than reading most suites.

    as_text = pa.schema((header, pa.string()) for header in header_of.values())  # Inference would make 007 into 7.
    try:
        values = ds.get_partition_keys(ds.HivePartitioning(as_text).parse("/".join(folders) + "/"))
    except ValueError:
        raise FormatError("the name of a folder around it is not UTF-8") from None
    return {name: values[header] for name, header in header_of.items()}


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
        message = "skipped %d files in %s that are not suites by their names, such as %s"
        log.warning(message, len(others), match, others[0].name)
    return sorted(suites)


def _is_trace(file: Path) -> bool:
    if not (file.is_file() and os.access(file, os.R_OK)):
        return False
    with file.open("rb") as source:
        return traces.is_trace(source.read(traces.HEAD_BYTES))


def _visible_files(top: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top, onerror=reraise):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in subfolders:
            if Path(folder, name).is_symlink():
                log.warning("skipped %s, which is a link to a folder", Path(folder, name))
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if path.is_symlink() or path.is_file())  # A dangling link is reported later.


def _without_bookkeeping(files: list[Path]) -> list[Path]:
    """Drops what writers keep beside the data. `datasets` even keeps copies of the rows, from each `map` and save."""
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
