"""The Python API for reading results."""

import os
from collections import Counter

import pyarrow as pa

from orchestrator.lake.reader import Reader, RunPruned
from orchestrator.lake.runs import Run
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store
from orchestrator.records import FAILURES, Status

_RUNS_AT_ONCE = 64
_FROM_START = ("run_id", "backend", "backend_digest", "gpu_name", "suite", "cases", "parent_run_id")
_RUNS = pa.schema(
    [
        *(SCHEMAS["runs"].field(name) for name in (*_FROM_START, "tags")),
        ("started_at", SCHEMAS["runs"].field("occurred_at").type),
        ("state", pa.string()),
        *((name, pa.int64()) for name in ("done", "passed", "failed")),
    ]
)


class Lake:
    """A lake of results. Every method reads it afresh, returns an Arrow table, and raises `UserError` on bad input.

    A run is named by its id, a unique prefix of it, `latest` or `previous`; the last two take filters, as in
    `latest@branch:main`.
    """

    def __init__(self, uri: str | os.PathLike[str] = "results") -> None:
        self._store = Store(os.fspath(uri))

    def runs(self) -> pa.Table:
        """A row for each run, oldest first."""
        reader = Reader(self._store)
        return listing(reader, list(reader.runs.values()))

    def measurements(self, run: str = "latest") -> pa.Table:
        """A row for each case of a run."""
        reader = Reader(self._store)
        return reader.read_stored("measurements", [reader.find(run).id])

    def compare(self, base: str = "previous", new: str = "latest") -> pa.Table:
        """A row for each case of either run, with its verdict, worst first. `base` may also be `accepted`."""
        from orchestrator.analysis.regression.accepted import named_baseline
        from orchestrator.analysis.regression.compare import CASES, compare

        reader = Reader(self._store)
        run = reader.find(new)
        cases = compare(reader, named_baseline(reader, base, run), run).cases
        return pa.Table.from_pylist([case._asdict() for case in cases], CASES)

    def query(self, text: str) -> pa.Table:
        """DuckDB SQL over the lake's tables, and the views `results` and `runs`."""
        from orchestrator.analysis.sql.queries import answer

        return answer(Reader(self._store), text)


def listing(reader: Reader, runs: list[Run]) -> pa.Table:
    """A row for each of the runs, but for those that are pruned meanwhile."""
    statuses = {run.id: Counter(dict(run.finish["statuses"] if run.finish else {})) for run in runs}
    unfinished = [run.id for run in runs if not run.finish]
    for start in range(0, len(unfinished), _RUNS_AT_ONCE):
        for row in _status_counts(reader, unfinished[start : start + _RUNS_AT_ONCE]).to_pylist():
            statuses[row["run_id"]][row["status"]] = row["count_all"]
    rows = [_listed(reader, run, statuses[run.id]) for run in runs if run.id not in reader.pruned_since]
    return pa.Table.from_pylist(rows, _RUNS)


def _status_counts(reader: Reader, run_ids: list[str]) -> pa.Table:
    try:
        rows = reader.read("measurements", run_ids, ["run_id", "status"])
    except RunPruned:
        return _status_counts(reader, [one for one in run_ids if one not in reader.pruned_since])
    return rows.group_by(["run_id", "status"], use_threads=False).aggregate([([], "count_all")])


def _listed(reader: Reader, run: Run, statuses: Counter[str]) -> dict[str, object]:
    return {name: run.start[name] for name in _FROM_START} | {
        "tags": run.tags,
        "started_at": run.started_at,
        "state": reader.state(run),
        "done": statuses.total(),
        "passed": statuses[Status.PASSED],
        "failed": sum(statuses[status] for status in FAILURES),
    }
