"""The verdicts on a whole run: by case, by operator and overall, before and after a second measurement. Pure."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.analysis.regression import noise, shifts, verdicts
from orchestrator.analysis.regression.noise import Bounds, Changes, Floats
from orchestrator.analysis.regression.shifts import Shift
from orchestrator.analysis.regression.verdicts import CaseFinding, ChangeKind, Pairing
from orchestrator.lake.levels import AcceptedLevel
from orchestrator.lake.results import SLOW_GPU, WATCHED, CaseResult, Results, WatchedTime
from orchestrator.records import Flag

# For a watched time and some cases: the deviations that their own pasts show, in the candidate, reference and ratio.
PastNoise = Callable[[WatchedTime, list[str]], tuple[Floats, Floats, Floats]]


_OVERALL_SAMPLE = 200  # cases are measured again to confirm that a whole run is slower


class JudgedCase(NamedTuple):
    base: CaseResult | None
    first: CaseResult | None
    again: CaseResult | None  # its second measurement
    finding: CaseFinding

    @property
    def latest(self) -> CaseResult | None:
        return self.again or self.first

    @property
    def fails_only_after_others(self) -> bool:
        passes_alone = bool(self.again and (self.again.passed or Flag.INTERMITTENT in self.again.flags))
        return self.finding.verdict is ChangeKind.NEWLY_FAILING and passes_alone


@dataclass(frozen=True)
class OperatorShift:
    op: str
    watched: int  # the place in WATCHED
    shift: Shift
    confirmed: bool


@dataclass(frozen=True)
class Overall:
    """The change in the device's time across a run."""

    cases: int
    ratios: dict[str, float | None]  # for the reference and the candidate: the geometric mean of new time over old


@dataclass(frozen=True)
class Judgement:
    cases: dict[str, JudgedCase]
    shifts: list[OperatorShift]
    overall: Overall

    @property
    def measured_once(self) -> dict[str, CaseFinding]:
        """The findings on the cases that have no second measurement."""
        return {case_id: case.finding for case_id, case in self.cases.items() if not case.again}


class RunJudge:
    """Judges a run's own results once, and then any second measurement in their light."""

    def __init__(
        self,
        base: Results,
        first: Results,
        pairing: Pairing,
        past: PastNoise | None = None,
        levels: Mapping[str, AcceptedLevel] | None = None,
    ) -> None:
        """`levels` are the accepted levels that `base` comes from, if it does."""
        self._levels, self._pairing = levels or {}, pairing
        measured_once = {one for one, level in self._levels.items() if len(level.results) == 1 and not level.settled}
        comparable = {} if pairing.mismatch else first
        self._timed = [_PairedTimes(at, base, comparable, past, measured_once) for at in range(len(WATCHED))]
        self._cases = {}
        for case_id in base | first:
            old, new = base.get(case_id), first.get(case_id)
            self._cases[case_id] = JudgedCase(old, new, None, self._judge(old, new))

    def judgement(self, again: Results) -> Judgement:
        cases = dict(self._cases)
        for case_id, second in again.items():
            if (case := cases.get(case_id)) and case.first:
                finding = verdicts.confirm(case.finding, self._judge(case.base, second), case.first, second)
                cases[case_id] = case._replace(again=second, finding=finding)
        _share_triage(cases, again)
        found = [shift for times in self._timed for shift in times.operator_shifts(again)]
        for one in sorted(found, key=lambda one: one.shift.change):  # slowdowns last, so that they have the last word
            for case_id in self._timed[one.watched].cases_of(one.op):
                finding = _with_shift(cases[case_id], one.shift, one.watched, "its operator", not one.confirmed)
                cases[case_id] = cases[case_id]._replace(finding=finding)
        device = self._timed[0]
        slowdown, members, suspects = device.overall_slowdown(again, lambda one: cases[one].finding.alarm)
        if slowdown:
            for case_id in members:
                finding = _with_shift(cases[case_id], slowdown, 0, "the run", case_id in suspects)
                cases[case_id] = cases[case_id]._replace(finding=finding)
        return Judgement(cases, found, device.overall(again))

    def _judge(self, base: CaseResult | None, new: CaseResult | None) -> CaseFinding:
        level = self._levels.get(base.case_id) if base and not base.timer else None
        if level and level.recovery_speedup and new and new.timer and not new.noisy:
            times = new.times[0]
            if not times or times.speedup < level.recovery_speedup:
                return CaseFinding(ChangeKind.SLOWER, note="it was slower when its times could last be compared")
        return verdicts.judge(base, new, self._pairing, self._bounds)

    def _bounds(self, at: int, case_id: str) -> Bounds:
        return self._timed[at].bounds(case_id)


def _share_triage(cases: dict[str, JudgedCase], again: Results) -> None:
    """One case of an operator is replayed to find what it fails after. This gives the answer to those like it."""
    replayed = {result.op: result for result in again.values() if result.failed and Flag.INTERMITTENT in result.flags}
    for case_id, second in again.items():
        case, like = cases.get(case_id), replayed.get(second.op)
        if case and case.first and like and second is not like and case.first.status == like.status:
            note = f"{like.status}, like case {like.case_id}: {like.reason}"
            cases[case_id] = case._replace(finding=CaseFinding(ChangeKind.NEWLY_FAILING, note=note))


def _with_shift(case: JudgedCase, shift: Shift, at: int, group: str, suspect: bool) -> CaseFinding:
    """A case's finding, once its operator or its whole run is known to have shifted."""
    finding = case.finding
    if shift.change < 0:
        return replace(finding, gain=True, side=shift.side) if finding.verdict is ChangeKind.SAME else finding
    before, after = (result and result.times[at] for result in (case.base, case.latest))
    if finding.alarm or not (before and after):
        return finding
    side = "reference_us" if shift.side == "reference" else "candidate_us"
    changes = math.log(getattr(after, side) / getattr(before, side)), math.log(before.speedup / after.speedup)
    if max(changes) < math.log1p(WATCHED[at].operator_shares[0]) / 2:
        return replace(finding, suspect=suspect or finding.suspect, gain=False)
    return CaseFinding(ChangeKind.SLOWER, shift.side, f"{group} is slower as a whole", suspect=suspect, watched=at)


class _PairedTimes:
    """The cases that have one watched time in both runs, and what they show together."""

    def __init__(
        self, at: int, base: Results, new: Results, past: PastNoise | None, measured_once: Collection[str]
    ) -> None:
        self._at, self._base, self._new, self._past, self._measured_once = at, base, new, past, measured_once
        self._ids = [case_id for case_id, result in new.items() if self._paired(result)]
        self._place = {case_id: place for place, case_id in enumerate(self._ids)}
        self._ops, self._operator = np.unique([new[case_id].op for case_id in self._ids], return_inverse=True)
        self._timer = statistics.mode([new[case_id].timer or "" for case_id in self._ids] or [""])
        self._changes = self._changes_in(new, self._ids)
        self._deviation = noise.pooled(self._changes.reference, self._changes.reference_us, self._timer)
        self._host_change = 0.0
        if WATCHED[at].follows_host:
            self._host_change, deviation = noise.of_host(self._changes.reference[self._host_bound()])
            self._deviation = np.maximum(self._deviation, deviation)
        self._z = noise.critical_z(len(self._ids))

    def bounds(self, case_id: str) -> Bounds:
        if case_id not in self._place:  # Only its second measurement has a usable time.
            return Bounds(self._z, *[noise.MAX_LUCK] * 3)
        return Bounds(self._z, *self._bounds[self._place[case_id]].tolist())

    def cases_of(self, op: str) -> list[str]:
        return [self._ids[place] for place in np.flatnonzero(self._operator == np.searchsorted(self._ops, op))]

    def operator_shifts(self, again: Results) -> list[OperatorShift]:
        found = []
        for op, shift in self._first_shifts.items():
            repeated = [case_id for case_id in self.cases_of(op) if case_id in again]
            if len(repeated) < shifts.MIN_CASES:
                found.append(OperatorShift(op, self._at, shift, confirmed=False))
                continue
            timed = [case_id for case_id in repeated if self._paired(again[case_id])]
            places = [self._place[case_id] for case_id in timed]
            repeat = shifts.find(
                self._changes_in(again, timed), self._deviation[places], self._steady(again, timed), self._background
            )
            if repeat and repeat.change * shift.change > 0:
                found.append(OperatorShift(op, self._at, repeat, confirmed=True))
        return found

    def overall(self, again: Results) -> Overall:
        latest = self._latest(again)
        ids = [case_id for case_id, result in latest.items() if SLOW_GPU not in result.flags] or list(latest)
        changes = self._changes_in(latest, ids)
        sides = {"reference": changes.reference, "candidate": changes.candidate}
        ratios = {side: math.exp(values.mean()) if ids else None for side, values in sides.items()}
        return Overall(len(ids), ratios)

    def overall_slowdown(
        self, again: Results, alarms: Callable[[str], bool]
    ) -> tuple[Shift | None, list[str], set[str]]:
        """The slowdown of the cases that raise no alarm yet, those cases, and the ones still to be measured again.

        Only undisturbed times count, and only those from GPUs that both runs used.
        """
        latest = self._latest(again)
        old_gpus, new_gpus = ({side[one].gpu_uuid for one in self._ids} for side in (self._base, self._new))
        base_names_gpus = any(old_gpus)
        shared = old_gpus & new_gpus if base_names_gpus else old_gpus | new_gpus
        ids = [one for one in latest if {self._base[one].gpu_uuid, latest[one].gpu_uuid} <= shared and not alarms(one)]
        ids = list(itertools.compress(ids, self._steady(latest, ids)))
        if 2 * len(ids) < sum(map(alarms, latest)):  # The few that are left of a run that alarms say nothing of it.
            return None, ids, set()
        slowdown = shifts.overall_slowdown(self._changes_in(latest, ids), self._timer)
        sample = sorted(ids)[:_OVERALL_SAMPLE]  # Ids are hashes, so this is a fair sample.
        repeated = [case_id for case_id in sample if case_id in again]
        if not slowdown or 2 * len(repeated) < len(sample):
            return slowdown, ids, set(sample)
        repeat = shifts.overall_slowdown(self._changes_in(latest, repeated), self._timer, shifts.OVERALL_FLOOR / 2)
        return (slowdown if repeat else None), ids, set()

    def _latest(self, again: Results) -> Results:
        """Each paired case's second measurement, or else its first."""
        first = {case_id: self._new[case_id] for case_id in self._ids}
        return first | {one: result for one, result in again.items() if one in first and self._paired(result)}

    @cached_property
    def _background(self) -> shifts.Background:
        machine = float(np.median(self._changes.reference))
        floors = (math.log1p(share) + self._host_change for share in WATCHED[self._at].operator_shares)
        return shifts.Background(noise.critical_z(len(self._ops)), self._timer, machine, *floors)

    @cached_property
    def _first_shifts(self) -> dict[str, Shift]:
        steady, found = self._steady(self._new, self._ids), {}
        for number, op in enumerate(self._ops.tolist()):
            members = np.flatnonzero(self._operator == number)
            changes = self._changes.of(members)
            if shift := shifts.find(changes, self._deviation[members], steady[members], self._background):
                found[op] = shift
        return found

    def _host_bound(self) -> NDArray[np.bool_]:
        """The cases in which eager's calls wait for the host in both runs, and so show how fast that was."""

        def waits(result: CaseResult) -> bool:
            device, call = result.times[0], result.times[self._at]
            return bool(call and (not device or call.reference_us > 1.5 * device.reference_us))

        return np.array([waits(self._base[case_id]) and waits(self._new[case_id]) for case_id in self._ids], bool)

    def _steady(self, results: Results, ids: list[str]) -> NDArray[np.bool_]:
        pairs = ((self._base[case_id], results[case_id]) for case_id in ids)
        return np.array([not any(side.flags and side.disturbances for side in pair) for pair in pairs], bool)

    def _paired(self, result: CaseResult | None) -> bool:
        base = result and self._base.get(result.case_id)
        if not (result and base and result.times[self._at] and base.times[self._at]):
            return False
        return base.timer == result.timer and not (base.noisy or result.noisy)

    def _changes_in(self, results: Results, ids: list[str]) -> Changes:
        old, new = (
            np.fromiter(itertools.chain.from_iterable(side[one].times[self._at] or () for one in ids), float).reshape(
                -1, 4
            )
            for side in (self._base, results)
        )
        reference, candidate, speedup, _ = np.log(new / old).T
        operator = self._operator[[self._place[case_id] for case_id in ids]]
        return Changes(candidate, reference, -speedup, old[:, 0], old[:, 1], operator)

    @cached_property
    def _bounds(self) -> Floats:
        """[cases, 3]: for the candidate, the reference and the ratio."""
        own, ratio = noise.tails(self._changes)
        deviations = np.stack([self._deviation, self._deviation, math.sqrt(2) * self._deviation])
        bounds = np.maximum(self._z * deviations, np.stack([own, own, ratio]))
        if self._past:
            past = np.stack(self._past(WATCHED[self._at], self._ids))
            bounds = np.maximum(bounds, np.minimum(self._z * past, noise.MAX_LUCK))
        if self._measured_once:
            lucky = np.array([case_id in self._measured_once for case_id in self._ids])
            bounds = np.maximum(bounds, lucky * noise.luck(self._changes))
        return bounds.T + self._host_change
