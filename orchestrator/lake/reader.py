"""Reads a lake: its runs, and the rows of the ones asked for."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from orchestrator.errors import Exit, UserError
from orchestrator.lake.event_index import Events, read_index
from orchestrator.lake.lease import Lease
from orchestrator.lake.parts import Catalog, Part
from orchestrator.lake.results import RESULT_COLUMNS, Results, typed_results
from orchestrator.lake.runs import Run, find
from orchestrator.lake.scan import PartVanished, read_parts
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store
from orchestrator.records import Row, Status

_STAMP = len("r20261225-041500")
_FIRST_BATCH, _LARGEST_BATCH = 4, 64
_ATTEMPTS = 10  # Each one that fails means that upkeep has just replaced or removed one of the runs being read.


def _age(run: Run) -> tuple[str, Any]:
    return run.id[:_STAMP], run.started_at


class Reader:
    """A snapshot: each table's files are listed once, and again only if upkeep deletes one of them."""

    def __init__(self, store: Store, without: Collection[str] = ()) -> None:
        """`without` shows the lake as it would be without some runs."""
        self.store, self.catalog, self._without = store, Catalog(store), without
        self._runs: dict[str, Run | None] = {}

    @cached_property
    def runs(self) -> dict[str, Run]:
        """By id, oldest first."""
        return {run.id: run for run in reversed(list(self.newest_first()))}

    def newest_first(self, before: Run | None = None) -> Iterator[Run]:
        """Reads only as far back as the caller goes, since most questions are about the last few of many runs."""
        ids = sorted((one for one in self.run_ids() if not before or one[:_STAMP] <= before.id[:_STAMP]), reverse=True)
        start = 0
        while start < len(ids):
            end = start + min(max(start, _FIRST_BATCH), _LARGEST_BATCH)
            while end < len(ids) and ids[end][:_STAMP] == ids[end - 1][:_STAMP]:  # ids do not order within a second
                end += 1
            batch, start = sorted(self.load(ids[start:end]), key=_age, reverse=True), end
            yield from (run for run in batch if not before or _age(run) < _age(before))

    def later_than(self, run: Run) -> list[Run]:
        """Oldest first."""
        return list(itertools.takewhile(lambda other: other.id != run.id, self.newest_first()))[::-1]

    def run_ids(self, table: str = "runs") -> list[str]:
        """Of the runs that have parts in a table."""
        listed = self.catalog.of_table(table)
        return [one for one in listed if one not in self.catalog.pruned and one not in self._without]

    def require_runs(self) -> None:
        if not self.run_ids():
            self.store.require_bucket()
            raise UserError(f"The lake at {self.store.shown} has no runs. Run a sweep, or set lake.uri.", Exit.NOTHING)

    def get(self, run_id: str) -> Run | None:
        return next(iter(self.load([run_id])), None) if run_id in self.run_ids() else None

    def find(self, name: str) -> Run:
        return find(self, name)

    def load(self, run_ids: list[str]) -> list[Run]:
        """Leaves out an id whose files hold no event of its own, as when they were copied from another run."""
        if not self.store.local and len(run_ids) > 1:
            self._load_from_index(run_ids)
        if missing := [one for one in run_ids if one not in self._runs]:
            events = defaultdict(list)
            for event in self._read("runs", missing).sort_by("occurred_at").to_pylist():
                events[event["run_id"]].append(event)
            self._runs |= {one: Run(events[one]) if one in events else None for one in missing}
        return [run for one in run_ids if (run := self._runs[one])]

    def state(self, run: Run) -> str:
        if run.finish:
            return run.finish["outcome"]
        return "running" if Lease(self.store, run.id).holder() else "killed"

    def read(self, table: str, run_ids: Iterable[str] | None = None, columns: list[str] | None = None) -> pa.Table:
        """Rows of some runs, or of all, in today's schema: a column that an old part lacks is null."""
        rows = self._read(table, None if run_ids is None else list(dict.fromkeys(run_ids)), columns)
        if table == "measurements" and "status" in rows.column_names:
            self._mention_unknown(rows["status"])
        return rows

    def results(self, runs: Iterable[Run]) -> Results:
        """Of one run, or of several with the later ones laid over the earlier."""
        tables = (self.read("measurements", [run.id], RESULT_COLUMNS) for run in runs)
        return {result.case_id: result for table in tables for result in typed_results(table)}

    def has(self, table: str, run: Run) -> bool:
        return bool(self._parts(table, [run.id]))

    def plan(self, run: Run) -> list[Row]:
        columns = self.read("cases", [run.id], list(Row.__slots__)).to_pydict()
        return [Row(*values) for values in zip(*columns.values(), strict=True)]

    @cached_property
    def _index(self) -> dict[Part, Events]:
        return read_index(self.store)

    def _load_from_index(self, run_ids: list[str]) -> None:
        for run_id in run_ids:
            parts = self.catalog.of_run("runs", run_id)
            if len(parts) == 1 and parts[0] in self._index:
                self._runs.setdefault(run_id, Run(self._index[parts[0]]))

    def _read(self, table: str, run_ids: list[str] | None, columns: list[str] | None = None) -> pa.Table:
        for _ in range(_ATTEMPTS):
            try:
                return read_parts(self.store, table, self._parts(table, run_ids), columns or SCHEMAS[table].names)
            except PartVanished as vanished:
                missing = str(vanished)
                self.catalog = Catalog(self.store)
                run_ids = run_ids and [one for one in run_ids if one not in self.catalog.pruned]
        raise UserError(f"Cannot read {missing} in {self.store.shown}: it is listed, but cannot be found.")

    def _parts(self, table: str, run_ids: list[str] | None) -> list[Part]:
        wanted = self.run_ids(table) if run_ids is None else run_ids
        return [part for run_id in wanted for part in self.catalog.of_run(table, run_id)]

    def _mention_unknown(self, statuses: pa.ChunkedArray) -> None:
        for status in sorted(set(statuses.unique().to_pylist()) - {*Status, None}):
            self.store.warn(
                f"Some rows in {self.store.shown} have the status '{status}', which a later version must have written. "
                "This one counts them as neither passed nor failed."
            )
