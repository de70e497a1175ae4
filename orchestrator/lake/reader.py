"""Reads a lake: its runs, and the rows of the ones asked for."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from orchestrator.errors import Exit, UserError
from orchestrator.lake.lease import Lease
from orchestrator.lake.results import RESULT_COLUMNS, Results, typed_results
from orchestrator.lake.runs import Run, find
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store, folder, redact
from orchestrator.records import Row

_PART = re.compile(r"\w+/date=[\d-]+/(r\d{8}-\d{6}-[0-9a-f]{6})-\w+\.parquet")
_STAMP = len("r20261225-041500")
_FIRST_BATCH, _LARGEST_BATCH = 4, 64


def _age(run: Run) -> tuple[str, Any]:
    return run.id[:_STAMP], run.started_at


class Reader:
    """A snapshot: each table's files are listed once."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._runs: dict[str, Run] = {}
        self._listings: dict[str, dict[str, list[str]]] = {}

    @cached_property
    def runs(self) -> dict[str, Run]:
        """By id, oldest first."""
        return {run.id: run for run in reversed(list(self.newest_first()))}

    def newest_first(self, before: Run | None = None) -> Iterator[Run]:
        """Reads only as far back as the caller goes, since most questions are about the last few of many runs."""
        ids = sorted(
            (one for one in self._listing("runs") if not before or one[:_STAMP] <= before.id[:_STAMP]), reverse=True
        )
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

    def run_ids(self) -> list[str]:
        return list(self._listing("runs"))

    def require_runs(self) -> None:
        if not self._listing("runs"):
            raise UserError(f"The lake at {self.store.shown} has no runs. Run a sweep, or set lake.uri.", Exit.NOTHING)

    def get(self, run_id: str) -> Run | None:
        return self.load([run_id])[0] if run_id in self._listing("runs") else None

    def find(self, name: str) -> Run:
        return find(self, name)

    def load(self, run_ids: list[str]) -> list[Run]:
        if missing := [one for one in run_ids if one not in self._runs]:
            events = defaultdict(list)
            paths = [path for one in missing for path in self._listing("runs")[one]]
            for event in self._read("runs", paths).sort_by("occurred_at").to_pylist():
                events[event["run_id"]].append(event)
            self._runs |= {run_id: Run(found) for run_id, found in events.items()}
        return [self._runs[one] for one in run_ids]

    def state(self, run: Run) -> str:
        if run.finish:
            return run.finish["outcome"]
        return "running" if Lease(self.store, run.id).holder() else "killed"

    def read(self, table: str, run_ids: Iterable[str] | None = None, columns: list[str] | None = None) -> pa.Table:
        """Rows of some runs, or of all, in today's schema: a column that an old part lacks is null."""
        return self._read(table, self._paths(table, run_ids), columns)

    def results(self, runs: Iterable[Run]) -> Results:
        """Of one run, or of several with the later ones laid over the earlier."""
        tables = (self.read("measurements", [run.id], RESULT_COLUMNS) for run in runs)
        return {result.case_id: result for table in tables for result in typed_results(table)}

    def has(self, table: str, run: Run) -> bool:
        return bool(self._paths(table, [run.id]))

    def plan(self, run: Run) -> list[Row]:
        columns = self.read("cases", [run.id], list(Row.__slots__)).to_pydict()
        return [Row(*values) for values in zip(*columns.values(), strict=True)]

    def _read(self, table: str, paths: list[str], columns: list[str] | None = None) -> pa.Table:
        try:
            return self._dataset(table, paths).to_table(columns=columns)
        except (pa.ArrowException, OSError) as error:
            self.name_damaged_part(table, paths)
            raise UserError(f"Cannot read the lake at {self.store.shown}: {redact(str(error))}") from None

    def dataset(self, table: str) -> ds.Dataset:
        """A whole table, read lazily, with `date` from the folder names."""
        return self._dataset(table, self._paths(table, None), pa.field("date", pa.date32()))

    def name_damaged_part(self, table: str, paths: list[str] | None = None) -> None:
        """After a failed read: raise an error that names the file at fault, if one is."""

        def problem(path: str) -> str | None:
            try:
                pq.read_table(self.store.read(path), schema=SCHEMAS[table], page_checksum_verification=True)
            except (pa.ArrowException, OSError) as error:
                return redact(str(error)).splitlines()[0]
            return None

        paths = self._paths(table, None) if paths is None else paths
        with ThreadPoolExecutor(8) as pool:
            for path, why in zip(paths, pool.map(problem, paths), strict=True):
                if why:
                    pool.shutdown(cancel_futures=True)
                    cure = ", then resume its run to measure those cases again" if table == "measurements" else ""
                    raise UserError(
                        f"{path} in {self.store.shown} is corrupt ({why}). Restore it or move it out{cure}."
                    )

    def _dataset(self, table: str, paths: list[str], *partition: pa.Field) -> ds.Dataset:
        options = ds.ParquetFragmentScanOptions(page_checksum_verification=True)
        return ds.dataset(
            [f"{self.store.root}/{path}" for path in paths],
            schema=pa.schema([*SCHEMAS[table], *partition]),
            format=ds.ParquetFileFormat(default_fragment_scan_options=options),
            filesystem=self.store.filesystem,
            partitioning=ds.partitioning(pa.schema(partition), flavor="hive") if partition else None,
            partition_base_dir=f"{self.store.root}/{table}",
        )

    def _paths(self, table: str, run_ids: Iterable[str] | None) -> list[str]:
        # A run's id holds its date, so reading a few runs lists a few folders, however large the lake is.
        wanted = None if run_ids is None else list(dict.fromkeys(run_ids))
        if wanted is None:
            return [path for paths in self._listing(table).values() for path in paths]
        return [path for run_id in wanted for path in self._listing(folder(table, run_id)).get(run_id, [])]

    def _listing(self, under: str) -> dict[str, list[str]]:
        if under not in self._listings:
            by_run = defaultdict(list)
            try:
                for path in self.store.files(under):
                    if part := _PART.fullmatch(path):
                        by_run[part[1]].append(path)
            except OSError as error:
                raise UserError(f"Cannot read the lake at {self.store.shown}: {redact(str(error))}") from None
            self._listings[under] = by_run
        return self._listings[under]
