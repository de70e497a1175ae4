"""Finds slow GPUs from the lake's rows. All changes are logarithms of ratios.

Eager is the same code on every GPU, and a case moves between GPUs from run to run. So the change in its eager time is
the slowness of the GPU that it has now, less that of the GPU that it had then.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.analysis.noisy import noisy_rows
from orchestrator.analysis.regression import noise
from orchestrator.analysis.regression.noise import Floats
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import SLOW_GPU, Results, for_cases
from orchestrator.lake.runs import Run

Groups = NDArray[np.intp]  # a number for each case, from 0, with none left out

CURE = "Check its clocks, power limit and cooling with nvidia-smi -q, or take it out of the pool"
_SLOW = math.log(1.035)  # so that a GPU that is 4% slower is named even if its estimate is a little low
_STANDARD_ERRORS = 4
_MIN_CASES = 8
_MIN_OPERATORS = 3  # with fewer, a change in one operator's eager kernel would pass for the GPU's
_FIT_ROUNDS, _CLIP = 40, 0.02
_LATEST_REFERENCES = 2
_RUNS_SEARCHED = 32
_COLUMNS = ["case_id", "op", "timer", "flags", "gpu_uuid", "host", "reference_us", "candidate_us"]


@dataclass(frozen=True)
class GpuSpeed:
    """One GPU of a run. The two ratios are of eager's times, and None if the lake has too little to tell."""

    uuid: str
    host: str | None
    cases: int  # that it timed
    against_pool: float | None  # its time over the other GPUs'
    against_past: float | None  # its time over its own in earlier runs, beyond the change of the rest of its pool
    slow: bool

    @property
    def warning(self) -> str:
        ratio, other = max((self.against_pool or 0, "the other GPUs"), (self.against_past or 0, "it used to be"))
        return f"{self.uuid} on {self.host} is {ratio - 1:.1%} slower than {other}"

    def as_changes(self) -> dict[str, float | None]:
        """Its figures for a table, with each ratio as a change."""
        pool, past = (ratio and ratio - 1 for ratio in (self.against_pool, self.against_past))
        return {"cases": self.cases, "against_pool": pool, "against_past": past}


@dataclass(frozen=True)
class _Estimate:
    against_pool: float | None
    against_past: float | None
    slow: bool


def measure_gpus(reader: Reader, run: Run, base: Run | None = None) -> list[GpuSpeed]:
    """Measures each GPU that timed cases of a run, against a few earlier runs and `base`. Slow GPUs come first."""
    if not (run.gpu_name and run.timed):
        return []
    rows = _timed_rows(reader, run)
    references = _references(reader, run, base) if len(rows) else []
    fits = [_estimates(rows, _timed_rows(reader, other), run, other) for other in references]
    gpus = []
    for found in rows.group_by("gpu_uuid").aggregate([("host", "min"), ([], "count_all")]).to_pylist():
        estimates = [fit[found["gpu_uuid"]] for fit in fits if found["gpu_uuid"] in fit]
        # The worst counts, since a run from after the GPU slowed down may show nothing.
        pool = max((math.exp(one.against_pool) for one in estimates if one.against_pool is not None), default=None)
        past = max((math.exp(one.against_past) for one in estimates if one.against_past is not None), default=None)
        slow = any(one.slow for one in estimates)
        gpus.append(GpuSpeed(found["gpu_uuid"], found["host_min"], found["count_all"], pool, past, slow))
    return sorted(gpus, key=lambda gpu: (not gpu.slow, gpu.host or "", gpu.uuid))


def slow_gpus(reader: Reader) -> list[GpuSpeed]:
    """The GPUs that were slow in the latest sweep that could measure them."""
    latest: dict[str, GpuSpeed] = {}
    for run in itertools.islice(reader.sweeps(), _RUNS_SEARCHED):
        used = reader.read("measurements", [run.id], ["gpu_uuid"])["gpu_uuid"].drop_null().unique().to_pylist()
        if set(used) - latest.keys():
            measured = (gpu for gpu in measure_gpus(reader, run) if gpu.against_pool or gpu.against_past)
            latest = {gpu.uuid: gpu for gpu in measured} | latest
    return [gpu for gpu in latest.values() if gpu.slow]


def warnings(gpus: Sequence[GpuSpeed]) -> list[str]:
    return [f"{gpu.warning}. {CURE}." for gpu in gpus if gpu.slow]


def to_blame(gpus: Sequence[GpuSpeed]) -> frozenset[str]:
    """The UUIDs of the slow GPUs. With no other GPU as a control, a slowdown may be anything's, and has to alarm."""
    return frozenset(gpu.uuid for gpu in gpus if gpu.slow and gpu.against_pool)


def results_on(gpus: Sequence[GpuSpeed], reader: Reader, of_runs: Iterable[Run]) -> Results:
    """Reads some runs' results, and flags those that come from a slow GPU."""
    results, slow = reader.results(of_runs), to_blame(gpus)
    flagged = (result for result in results.values() if result.gpu_uuid in slow and result.timer)
    return results | {result.case_id: result._replace(flags=[*result.flags, SLOW_GPU]) for result in flagged}


def _references(reader: Reader, run: Run, base: Run | None) -> list[Run]:
    """The latest sweeps of any backend whose eager times compare with a run's, and one of the lake's oldest."""

    def serves(other: Run) -> bool:
        comparable = other.timed and not other.conditions.mismatch(run.conditions)
        return comparable and other.id != run.id and not other.parent_id and 2 * other.planned >= run.planned

    recent = list(filter(serves, itertools.islice(reader.sweeps(run), _RUNS_SEARCHED)))
    own_backend = [other for other in recent if other.backend == run.backend]  # which has the same cases
    oldest = (reader.get(one) for one in sorted(reader.run_ids())[:_RUNS_SEARCHED] if one < run.id)
    found = [*(own_backend or recent)[:_LATEST_REFERENCES], next(filter(serves, filter(None, oldest)), None), base]
    return list({other.id: other for other in found if other and serves(other)}.values())


def _timed_rows(reader: Reader, run: Run) -> pa.Table:
    rows = reader.read("measurements", [run.id], _COLUMNS).combine_chunks()
    timed = (pc.field("reference_us") > 0) & (pc.field("candidate_us") > 0) & pc.field("gpu_uuid").is_valid()
    return rows.filter(pc.invert(noisy_rows(rows))).filter(timed)


def _estimates(new: pa.Table, old: pa.Table, run: Run, earlier: Run) -> dict[str, _Estimate]:
    """What one earlier run says of each GPU of a run, by UUID."""
    old = for_cases(old, new["case_id"])
    paired = pc.fill_null(pc.equal(new["timer"], old["timer"]), False)
    new, old = new.filter(paired), old.filter(paired)
    # With one GPU, nothing shows what a change of software did.
    same_software = (run.backend, run.versions) == (earlier.backend, earlier.versions)
    if len(new) < _MIN_CASES or (len(new["gpu_uuid"].unique()) == 1 and not same_software):
        return {}
    estimates = _by_one_side(new, old, "reference_us", _SLOW)
    if run.backend != earlier.backend or not any(one.slow for one in estimates.values()):
        return estimates
    # A slow GPU slows the candidates too, which a slower eager kernel does not.
    by_candidate = _by_one_side(new, old, "candidate_us", _SLOW / 2)
    return {uuid: replace(one, slow=one.slow and by_candidate[uuid].slow) for uuid, one in estimates.items()}


def _by_one_side(new: pa.Table, old: pa.Table, side: str, floor: float) -> dict[str, _Estimate]:
    """Estimates each GPU from one side's times. `new` and `old` have the same cases in the same order."""
    (uuids, now), (old_uuids, then), (_, op) = map(_numbered, (new["gpu_uuid"], old["gpu_uuid"], new["op"]))
    change = np.log(new[side].to_numpy() / old[side].to_numpy())
    slowness, old_slowness = _fit(change, now, then, op)
    deviation = noise.spread(change - slowness[now] + old_slowness[then])
    present, past = _measurable(uuids, slowness, now, op), _measurable(old_uuids, old_slowness, then, op)
    if not past:
        return {}
    aged = {uuid: present[uuid] - past[uuid] for uuid in present.keys() & past.keys()}
    cases, estimates = dict(zip(uuids, np.bincount(now), strict=True)), {}
    for uuid in present:
        if len(uuids) == 1:
            against_pool, against_past = _lead(past | present, uuid), aged.get(uuid)
        else:
            against_pool, against_past = _lead(present, uuid), _lead(aged, uuid)
        least = max(floor, _STANDARD_ERRORS * deviation / math.sqrt(cases[uuid]))
        # A GPU also looks slower than its peers when it is they that have recovered.
        itself_slower = present[uuid] - min(past.values()) > _SLOW / 2
        slow = itself_slower and max(against_pool or 0, against_past or 0) >= least
        estimates[uuid] = _Estimate(against_pool, against_past, bool(slow))
    return estimates


def _measurable(uuids: list[str], slowness: Floats, gpu: Groups, op: Groups) -> dict[str, float]:
    """The slowness of the GPUs that timed enough cases, of enough operators."""
    ops = op.max() + 1
    own_ops = np.bincount(np.unique(gpu * ops + op) // ops)
    enough = (np.bincount(gpu) >= _MIN_CASES) & (own_ops >= min(_MIN_OPERATORS, ops))
    return {uuids[number]: float(slowness[number]) for number in np.flatnonzero(enough)}


def _lead(by_uuid: dict[str, float], uuid: str) -> float | None:
    """How far a GPU's value is above the median of the others'."""
    others = [value for other, value in by_uuid.items() if other != uuid]
    return by_uuid[uuid] - median_low(others) if others and uuid in by_uuid else None


def _numbered(names: pa.ChunkedArray) -> tuple[list[str], Groups]:
    encoded = names.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.intp)


def _fit(change: Floats, now: Groups, then: Groups, op: Groups) -> tuple[Floats, Floats]:
    """Solves change = slowness[now] - old_slowness[then]. Where the cases cannot tell, the old GPUs count as equal."""
    old_slowness = np.zeros(then.max() + 1)
    slowness = _median_over_operators(change, now, op)
    for _ in range(_FIT_ROUNDS):
        # Medians alone can stall, and means alone would follow an operator whose eager kernel has changed.
        residual = np.clip(change - slowness[now] + old_slowness[then], -_CLIP, _CLIP)
        old_slowness -= np.bincount(then, residual) / np.bincount(then)
        residual = np.clip(change - slowness[now] + old_slowness[then], -_CLIP, _CLIP)
        slowness += np.bincount(now, residual) / np.bincount(now)
    old_slowness = _median_over_operators(slowness[now] - change, then, op)
    slowness = _median_over_operators(change + old_slowness[then], now, op)
    return slowness, old_slowness


def _median_over_operators(values: Floats, gpu: Groups, op: Groups) -> Floats:
    """For each GPU, the median of its operators' medians."""
    ops = op.max() + 1
    cells, cell = np.unique(gpu * ops + op, return_inverse=True)
    return _medians(_medians(values, cell), cells // ops)


def _medians(values: Floats, groups: Groups) -> Floats:
    ordered, counts = values[np.lexsort((values, groups))], np.bincount(groups)
    starts = np.cumsum(counts) - counts
    return (ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2
