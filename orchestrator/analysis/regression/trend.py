"""A run beside the earlier ones that it can be compared with, over the cases that all of them timed."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.analysis.noisy import read_usable
from orchestrator.lake.lookup import earlier_alike
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import for_cases
from orchestrator.lake.runs import Run
from orchestrator.records import FAILURES

_MAX_EARLIER = 30
_TIMES = ("speedup", "candidate_us", "reference_us")
_COLUMNS = ["case_id", "status", "timer", *_TIMES]

Mask = NDArray[np.bool_]  # Over the latest run's cases.


@dataclass(frozen=True)
class TrendPoint:
    """A run that timed too few of the trend's cases has only its counts."""

    run: Run
    shared: int  # Cases that the latest run has too.
    failed: int  # Of those.
    speedup: float | None = None
    candidate: float | None = None  # This and the next are changes in time, against the latest run.
    eager: float | None = None


@dataclass(frozen=True)
class Trend:
    cases: int  # How many every figure rests on.
    points: list[TrendPoint]  # Oldest first. There are none unless an earlier run shares a case.


def trend(reader: Reader, run: Run) -> Trend:
    earlier = earlier_alike(reader, run, _MAX_EARLIER)
    latest = read_usable(reader, [run.id], _COLUMNS)
    tables = {other.id: for_cases(read_usable(reader, [other.id], _COLUMNS), latest["case_id"]) for other in earlier}
    paired = {run_id: _timed_alike(table, latest) for run_id, table in tables.items()}
    common = _common(list(paired.values()), _timed_alike(latest, latest))
    points = [_point(other, tables[other.id], latest, common) for other in earlier]
    points = [point for point in points if point.shared]
    return Trend(int(common.sum()), [*points, _point(run, latest, latest, common)] if points else [])


def _timed_alike(table: pa.Table, latest: pa.Table) -> Mask:
    same_timer = pc.fill_null(pc.equal(table["timer"], latest["timer"]), False).to_numpy()
    return same_timer & (table["speedup"].to_numpy() > 0) & (latest["speedup"].to_numpy() > 0)


def _common(paired: list[Mask], timed: Mask) -> Mask:
    """Finds the cases that the runs share. No run, such as a small rerun, may cut them below half the best overlap."""
    largest_first = sorted(paired, key=lambda mask: -mask.sum())
    least = max(1, largest_first[0].sum() / 2) if paired else 1
    for mask in largest_first:
        if (timed & mask).sum() >= least:
            timed = timed & mask
    return timed


def _point(run: Run, table: pa.Table, latest: pa.Table, common: Mask) -> TrendPoint:
    statuses = table["status"].drop_null().to_pylist()
    counts = len(statuses), sum(status in FAILURES for status in statuses)
    if not common.any() or not _timed_alike(table, latest)[common].all():
        return TrendPoint(run, *counts)

    def mean(found: pa.Table, name: str) -> float:
        return float(np.exp(np.log(found[name].to_numpy()[common]).mean()))

    changes = (mean(table, name) / mean(latest, name) - 1 for name in _TIMES[1:])
    return TrendPoint(run, *counts, mean(table, "speedup"), *changes)
