"""Which files are a lake's parts. results/README.md describes the layout, and how upkeep changes it."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from functools import cache, cached_property
from typing import NamedTuple

from orchestrator.errors import UserError
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store, folder

_RUN_FILE = r"(\w+/date=[\d-]+)/(r\d{8}-\d{6}-[0-9a-f]{6})"
_PART = re.compile(rf"{_RUN_FILE}-\w+\.parquet")
# While it exists, the runs that have a guard of `prune` are removed, though their parts may not be deleted yet. It is
# empty, or lists those runs itself. It lies in `runs`, which every reader lists anyway, and other tools skip its name.
PRUNED = "runs/_pruned.json"
_MERGED = "-merged"
# A guard is named like Parquet and is not, so other tools fail on it, with its name as their message. It lies beside a
# run's parts for as long as those would give a row twice, or only some rows. One guard sorts before the merged part,
# for a reader that stops at a LIMIT. The others sort last, for a reader whose listing of S3 takes several requests.
# This protects a tool that lists a day's folder before it opens its files, and on a disk does so within `LISTING_S`.
COMPACT_GUARDS = ("lake-compact-is-unfinished", "run-lake-compact-again")
PRUNE_GUARD = "run-lake-prune-again"
GUARD_BYTES = 64  # Some tools skip an empty file.
_GUARD = re.compile(rf"{_RUN_FILE}-({'|'.join([*COMPACT_GUARDS, PRUNE_GUARD])})\.parquet")
_MAX_NAMED = 3


class Part(NamedTuple):
    path: str  # relative to the lake
    run_id: str
    size: int | None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_merged(self) -> bool:
        return self.name.startswith(self.run_id + _MERGED)


class Guard(NamedTuple):
    table: str
    run_id: str
    kind: str  # one of COMPACT_GUARDS, or PRUNE_GUARD

    @property
    def path(self) -> str:
        return f"{folder(self.table, self.run_id)}/{self.run_id}-{self.kind}.parquet"


def merged_path(table: str, run_id: str, replaced: list[str]) -> str:
    """It sorts after the parts that it replaces, so a listing of S3 that comes too late for one of them finds it."""
    digest = hashlib.sha256(" ".join(replaced).encode()).hexdigest()[:8]
    return f"{folder(table, run_id)}/{run_id}{_MERGED}{len(replaced):06d}_{digest}.parquet"


def named(paths: Iterable[str]) -> str:
    """A few paths, for a message."""
    every = list(paths)
    return ", ".join(every[:_MAX_NAMED]) + f" and {len(every) - _MAX_NAMED:,} more" * (len(every) > _MAX_NAMED)


@dataclass
class _Listing:
    by_run: dict[str, list[Part]] = field(default_factory=lambda: defaultdict(list))
    guards: set[Guard] = field(default_factory=set)
    others: list[str] = field(default_factory=list)


class Catalog:
    """Lists each folder once, and warns of any file in it that could hold rows and is not named like a part."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._listings: dict[tuple[str, bool], _Listing] = {}

    def of_table(self, table: str) -> dict[str, list[Part]]:
        """By run, in the order of their ids. The parts of pruned runs are among them."""
        return self._listing(table).by_run

    def of_run(self, table: str, run_id: str) -> list[Part]:
        return self._listing_with(table, run_id).by_run.get(run_id, [])

    def has_prune_guard(self, table: str, run_id: str) -> bool:
        return Guard(table, run_id, PRUNE_GUARD) in self._listing_with(table, run_id).guards

    def guards(self) -> list[Guard]:
        """Every guard in the lake, with those of `runs` last."""
        found = (guard for table in SCHEMAS for guard in self._listing(table).guards)
        return sorted(found, key=lambda guard: (guard.table == "runs", guard))

    @cached_property
    def run_ids(self) -> list[str]:
        """The runs that have events and are not pruned, in order."""
        return sorted(self.of_table("runs").keys() - self.pruned)

    @property
    def prune_is_unfinished(self) -> bool:
        return PRUNED in self._listing("runs").others or bool(self._guarded_by_prune())

    @cached_property
    def pruned(self) -> frozenset[str]:
        """The runs that `prune` has removed, and has not finished deleting."""
        if not self.prune_is_unfinished:
            return frozenset()
        try:
            listed = self._store.read(PRUNED).to_pybytes()
            return frozenset(json.loads(listed) if listed else self._guarded_by_prune())
        except FileNotFoundError:  # It has deleted nothing yet, or has finished since the listing.
            return frozenset()
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot read {PRUNED} in {self._store.shown}: {self._store.explain(error)}") from None

    def _guarded_by_prune(self) -> set[str]:
        return {guard.run_id for guard in self._listing("runs").guards if guard.kind == PRUNE_GUARD}

    def _listing_with(self, table: str, run_id: str) -> _Listing:
        if (table, True) in self._listings:
            return self._listing(table)
        self._listing(table, recursive=False)  # only for its warning
        # A run's id holds its date, so reading a few runs lists a few folders, however large the lake is.
        return self._listing(folder(table, run_id))

    def _listing(self, under: str, recursive: bool = True) -> _Listing:
        if (under, recursive) not in self._listings:
            self._listings[under, recursive] = self._list(under, recursive)
        return self._listings[under, recursive]

    def _list(self, under: str, recursive: bool) -> _Listing:
        try:
            sizes = self._store.listing(under, recursive)
        except OSError as error:
            raise UserError(f"Cannot read the lake at {self._store.shown}: {self._store.explain(error)}") from None
        found, table = _Listing(), under.partition("/")[0]
        for path, size in sizes.items():
            if (match := _PART.fullmatch(path)) and match[1] == _folder_of(table, match[2]):
                found.by_run[match[2]].append(Part(path, match[2], size))
            elif (match := _GUARD.fullmatch(path)) and match[1] == _folder_of(table, match[2]):
                found.guards.add(Guard(table, match[2], match[3]))
            else:
                found.others.append(path)
        if strays := [path for path in found.others if not _is_bookkeeping(path.rpartition("/")[2])]:
            self._store.warn(
                f"Not read, in {self._store.shown}: {named(strays)}. A part is named <run_id>-<letters or digits>"
                ".parquet, holds that run's rows, and lies in the folder of that run's date. Rename it or move it out."
            )
        return found


@cache
def _folder_of(table: str, run_id: str) -> str | None:
    """None if the id holds no real date."""
    try:
        date.fromisoformat(run_id[1:9])
    except ValueError:
        return None
    return folder(table, run_id)


def _is_bookkeeping(name: str) -> bool:
    """Such as `_SUCCESS`, `.DS_Store` and macOS's `._` twins."""
    return name.startswith("._") or (name.startswith((".", "_")) and not name.endswith(".parquet"))
