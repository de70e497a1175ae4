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
from orchestrator.lake.store import Store, folder

_PART = re.compile(r"(\w+/date=[\d-]+)/(r\d{8}-\d{6}-[0-9a-f]{6})-\w+\.parquet")
# It lists the runs that `prune` has removed and may not have finished deleting. It lies in `runs`, which every reader
# lists anyway, under a name that other tools pass over.
PRUNED = "runs/_pruned.json"
_MERGED = "-merged"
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
        if (table, True) in self._listings:
            return self.of_table(table).get(run_id, [])
        self._listing(table, recursive=False)  # only for its warning
        # A run's id holds its date, so reading a few runs lists a few folders, however large the lake is.
        return self._listing(folder(table, run_id)).by_run.get(run_id, [])

    @cached_property
    def pruned(self) -> frozenset[str]:
        if PRUNED not in self._listing("runs").others:
            return frozenset()
        try:
            return frozenset(json.loads(self._store.read(PRUNED).to_pybytes()))
        except FileNotFoundError:  # The prune has finished since.
            del self._listings["runs", True]
            return self.pruned
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot read {PRUNED} in {self._store.shown}: {self._store.explain(error)}") from None

    def _listing(self, under: str, recursive: bool = True) -> _Listing:
        if (under, recursive) not in self._listings:
            self._listings[under, recursive] = self._list(under, recursive)
        return self._listings[under, recursive]

    def _list(self, under: str, recursive: bool) -> _Listing:
        try:
            sizes = self._store.listing(under, recursive)
        except OSError as error:
            raise UserError(f"Cannot read the lake at {self._store.shown}: {self._store.explain(error)}") from None
        found = _Listing()
        for path, size in sizes.items():
            if (match := _PART.fullmatch(path)) and match[1] == _folder_of(under.partition("/")[0], match[2]):
                found.by_run[match[2]].append(Part(path, match[2], size))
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
