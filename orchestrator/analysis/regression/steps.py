"""The steps in each operator's or case's time over a series of runs, and where cases began or ceased to fail."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.analysis.regression import changepoints, noise, shifts, verdicts
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import WATCHED, WatchedTime
from orchestrator.lake.runs import Run
from orchestrator.records import FAILURES, Status, SuiteRow

_AROUND = 10  # a step's size is taken from this many runs on each side, at most
_ROWS_AT_ONCE = 100_000  # Each read of the lake has a fixed cost, so small runs are read together.
_PASSED, _FAILED, _UNMEASURED = 1, 2, 3  # and 0 for a case that a run did not plan


@dataclass(frozen=True)
class Step:
    op: str
    kind: str  # slower, faster, eager_slower, eager_faster, failing, lost or fixed
    before: Run  # the last run at the old level
    after: Run  # the first at the new one
    cases: int
    case: SuiteRow | None = None  # set if the step is one case's
    time: str | None = None  # the watched time that moved
    change: float | None = None  # of the candidate's time
    reference_change: float | None = None


@dataclass(frozen=True)
class _Series:
    """Arrays of [runs, cases]."""

    runs: list[Run]
    timer: str
    statuses: NDArray[np.int8]
    times: dict[str, NDArray[np.float32]]  # logarithms, by column; NaN for none


def find_steps(reader: Reader, runs: list[Run], rows: list[SuiteRow], by_case: bool) -> list[Step]:
    """Finds the steps in a series. `runs` are oldest first, and `rows` has each case once."""
    series = _read(reader, runs, [row.case_id for row in rows])
    groups: dict[str, list[int]] = {}
    for at, row in enumerate(rows):
        groups.setdefault(row.case_id if by_case else row.op, []).append(at)
    steps = []
    for members in groups.values():
        row = rows[members[0]]
        found = list(_status_steps(series, row.op, members))
        for watched in WATCHED:
            found += _time_steps(series, row.op, members, watched)
        steps += [replace(step, case=row if by_case else None) for step in found]
    return sorted(steps, key=lambda step: (step.after.started_at, step.op))


def _read(reader: Reader, runs: list[Run], case_ids: list[str]) -> _Series:
    """Reads a series. A second measurement replaces the first, so a fluke that did not repeat is no step."""
    columns = [column for watched in WATCHED for column in (watched.candidate, watched.reference)]
    wanted, shape = pa.array(case_ids, pa.string()), (len(runs), len(case_ids))
    statuses, times = np.zeros(shape, np.int8), {column: np.full(shape, np.nan, np.float32) for column in columns}
    timers = np.full(shape, -1, np.int8)
    names: list[str] = []
    place = {run.id: at for at, run in enumerate(runs)}
    size = 1 + _ROWS_AT_ONCE // max(1, *(run.planned for run in runs))
    batches = [runs[start : start + size] for start in range(0, len(runs), size)]
    for batch in (*batches, *([other] for other in reader.runs.values() if other.parent_id in place)):
        ids, places = [run.id for run in batch], np.array([place[run.parent_id or run.id] for run in batch])
        table = reader.read("measurements", ids, ["run_id", "case_id", "status", "timer", *columns])
        table = table.filter(pc.is_in(table["case_id"], wanted))
        where = places[pc.index_in(table["run_id"], pa.array(ids))], pc.index_in(table["case_id"], wanted).to_numpy()
        passed = pc.is_in(table["status"], pa.array([Status.PASSED])).to_numpy()
        failed = pc.is_in(table["status"], pa.array(FAILURES)).to_numpy()
        statuses[where] = np.select([passed, failed], [_PASSED, _FAILED], _UNMEASURED)
        names += [name for name in table["timer"].drop_null().unique().to_pylist() if name not in names]
        timers[where] = pc.index_in(table["timer"], pa.array(names, pa.string())).fill_null(-1).to_numpy()
        for column in columns:
            values = table[column].to_numpy()
            times[column][where] = np.log(np.where(passed & (values > 0), values, np.nan))
    # Times compare only within one timer, so those of any but the usual one are left out.
    usual = max(range(len(names)), key=lambda number: (timers == number).sum(), default=-1)
    for values in times.values():
        values[timers != usual] = np.nan
    return _Series(runs, names[usual] if names else "", statuses, times)


def _status_steps(series: _Series, op: str, members: list[int]) -> Iterator[Step]:
    statuses = series.statuses[:, members]
    last, last_run = np.zeros(len(members), np.int8), np.zeros(len(members), int)
    differs = np.flatnonzero(np.diff(statuses, axis=0).any(axis=1)).tolist()
    for at in sorted({*differs, *(before + 1 for before in differs)}):  # the runs on either side of a difference
        now = statuses[at]
        kinds = {
            "failing": (now == _FAILED) & np.isin(last, (_PASSED, _UNMEASURED)),
            "lost": (now == _UNMEASURED) & (last == _PASSED),
            "fixed": (now == _PASSED) & (last == _FAILED),
        }
        for kind, changed in kinds.items():
            if changed.any():
                before = Counter(last_run[changed].tolist()).most_common(1)[0][0]
                yield Step(op, kind, series.runs[before], series.runs[at], int(changed.sum()))
        last, last_run = np.where(now > 0, now, last), np.where(now > 0, at, last_run)


def _time_steps(series: _Series, op: str, members: list[int], watched: WatchedTime) -> Iterator[Step]:
    own, eager = (series.times[column][:, members].astype(float) for column in (watched.candidate, watched.reference))
    counts = np.isfinite(own + eager).sum(axis=1)
    if not (counts.any() and watched.is_taken_by(series.timer)):
        return
    kept = np.flatnonzero(counts >= np.median(counts[counts > 0]) / 2)  # a rerun of a few cases says little of the rest
    cases, typical_us = int(np.median(counts[kept])), float(np.exp(np.nanmedian(own[kept])))
    own, eager = (
        times[kept, 0] if len(members) == 1 else changepoints.common_level(times[kept]) for times in (own, eager)
    )
    least = noise.least_deviation(series.timer) / 2
    assumed = math.hypot(least, noise.assumed_deviation(series.timer) / math.sqrt(2 * cases))
    # The ratio shows a small step through the machine's moods, which move both sides. A CPU's eager is too noisy.
    signals = [own] if series.timer == "wall" else [own, own - eager]
    edges = [0, *changepoints.find(np.stack(signals, axis=1), assumed, least), len(kept)]
    settled = 1  # the edge at which the level after the last reported step ends
    for number, at in enumerate(edges[1:-1], start=1):
        new = slice(at, min(edges[number + 1], at + _AROUND))
        # A step under the floors is measured again from further back, so that drift adds up to one.
        for since in dict.fromkeys((number, settled)):
            old = slice(max(edges[since - 1], edges[since] - _AROUND), edges[since])
            change, eager_change = (float(np.median(times[new]) - np.median(times[old])) for times in (own, eager))
            if kind := _kind(change, eager_change, typical_us, cases, watched, series.timer):
                before, after = series.runs[kept[old.stop - 1]], series.runs[kept[at]]
                sizes = math.expm1(change), math.expm1(eager_change)
                yield Step(op, kind, before, after, int(counts[kept[at]]), None, watched.name, *sizes)
                settled = number + 1
                break


def _kind(
    change: float, eager_change: float, typical_us: float, cases: int, watched: WatchedTime, timer: str
) -> str | None:
    """Names the kind of a step. It is None for one that is under the floors of the regression rule."""
    controlled, uncontrolled = verdicts.floors(watched, timer)
    if cases >= shifts.MIN_CASES and timer != "wall":
        floors = [math.log1p(share) for share in watched.operator_shares]
    else:
        floors = [math.log1p(max(floor.share, floor.us / typical_us)) for floor in (controlled, uncontrolled)]
    against_eager = (change - eager_change) * math.copysign(1, change) if timer != "wall" else abs(change)
    if abs(change) >= floors[1] or (abs(change) >= floors[0] and against_eager >= floors[0] / 2):
        return "slower" if change > 0 else "faster"
    if abs(eager_change) >= floors[1]:
        return "eager_slower" if eager_change > 0 else "eager_faster"
    return None
