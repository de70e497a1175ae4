"""The verdicts on a whole run: each case, then each operator, then what a second measurement makes of them. Pure."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.analysis import noise, shifts, verdicts
from orchestrator.analysis.noise import Bounds, Changes, Floats
from orchestrator.analysis.shifts import Shift
from orchestrator.analysis.verdicts import Finding, Pairing, Verdict
from orchestrator.lake.results import WATCHED, CaseResult, Results, WatchedTime

# For a watched time and some cases: the deviations that their own pasts show, in the candidate, reference and ratio.
PastNoise = Callable[[WatchedTime, list[str]], tuple[Floats, Floats, Floats]]


class JudgedCase(NamedTuple):
    base: CaseResult | None
    first: CaseResult | None
    again: CaseResult | None  # its second measurement
    finding: Finding
    ran_slower: bool  # at first, whatever came of it

    @property
    def latest(self) -> CaseResult | None:
        return self.again or self.first


@dataclass(frozen=True)
class OperatorShift:
    op: str
    watched: int  # the place in WATCHED
    shift: Shift
    confirmed: bool


@dataclass(frozen=True)
class Judgement:
    cases: dict[str, JudgedCase]
    shifts: list[OperatorShift]


class RunJudge:
    """Judges a run's own results once, and then any second measurement in their light."""

    def __init__(
        self,
        base: Results,
        first: Results,
        pairing: Pairing,
        past: PastNoise | None = None,
        measured_once: Collection[str] = (),
    ) -> None:
        """`measured_once` are the cases whose accepted level rests on one measurement, which may have been lucky."""
        comparable = {} if pairing.mismatch else first
        self._timed = [_PairedTimes(at, base, comparable, past, measured_once) for at in range(len(WATCHED))]
        self._pairing = pairing
        self._cases = {}
        for case_id in base | first:
            old, new = base.get(case_id), first.get(case_id)
            finding = verdicts.judge(old, new, pairing, self._bounds)
            self._cases[case_id] = JudgedCase(old, new, None, finding, finding.verdict is Verdict.SLOWER)

    def judgement(self, again: Results) -> Judgement:
        cases = dict(self._cases)
        for case_id, second in again.items():
            if (case := cases.get(case_id)) and case.first:
                finding = verdicts.confirm(
                    case.finding, verdicts.judge(case.base, second, self._pairing, self._bounds), second
                )
                cases[case_id] = case._replace(again=second, finding=finding)
        found = [shift for times in self._timed for shift in times.operator_shifts(again)]
        for shift in sorted(found, key=lambda one: one.shift.change):  # slowdowns last, so that they have the last word
            for case_id in self._timed[shift.watched].cases_of(shift.op):
                cases[case_id] = cases[case_id]._replace(finding=_with_operator(cases[case_id], shift))
        return Judgement(cases, found)

    def _bounds(self, at: int, case_id: str) -> Bounds:
        return self._timed[at].bounds(case_id)


def _with_operator(case: JudgedCase, found: OperatorShift) -> Finding:
    """A case's finding, once its operator is known to have shifted."""
    finding, shift = case.finding, found.shift
    if shift.change < 0:
        return replace(finding, gain=True, side=shift.side) if finding.verdict is Verdict.SAME else finding
    before, after = (result and result.times[found.watched] for result in (case.base, case.latest))
    if finding.alarm or not (before and after):
        return finding
    side = "reference_us" if shift.side == "reference" else "candidate_us"
    changes = math.log(getattr(after, side) / getattr(before, side)), math.log(before.speedup / after.speedup)
    if max(changes) < math.log1p(WATCHED[found.watched].operator_shares[0]) / 2:
        return replace(finding, suspect=not found.confirmed, gain=False)
    note = f"its operator's {shift.cases:,} cases are {math.expm1(shift.change):.1%} slower together"
    return Finding(Verdict.SLOWER, shift.side, note, suspect=not found.confirmed, watched=found.watched)


class _PairedTimes:
    """The cases that have one watched time in both runs, and what they show together."""

    def __init__(
        self, at: int, base: Results, new: Results, past: PastNoise | None, measured_once: Collection[str]
    ) -> None:
        self._at, self._base, self._new, self._past, self._measured_once = at, base, new, past, measured_once
        self._ids = [case_id for case_id, result in new.items() if self._paired(result)]
        self._place = {case_id: place for place, case_id in enumerate(self._ids)}
        self._ops, self._operator = np.unique([new[case_id].op for case_id in self._ids], return_inverse=True)
        self._timer = (
            Counter(new[case_id].timer or "" for case_id in self._ids).most_common(1)[0][0] if self._ids else ""
        )
        self._changes = self._changes_in(new, self._ids)
        self._deviation = noise.pooled(self._changes.reference, self._changes.reference_us, self._timer)
        self._host_change = 0.0
        if WATCHED[at].follows_host:
            self._host_change, deviation = noise.of_host(self._changes.reference[self._host_bound()])
            self._deviation = np.maximum(self._deviation, deviation)
        self._z = noise.critical_z(len(self._ids))

    def bounds(self, case_id: str) -> Bounds:
        if case_id not in self._place:  # only its second measurement was timed
            return Bounds(self._z, math.inf, math.inf, math.inf)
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
            if shift := shifts.find(
                self._changes.of(members), self._deviation[members], steady[members], self._background
            ):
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
        return bool(result and base and result.times[self._at] and base.times[self._at] and base.timer == result.timer)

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
            bounds = np.maximum(bounds, np.minimum(self._z * past, noise.MOST_LUCK))
        if self._measured_once:
            lucky = np.array([case_id in self._measured_once for case_id in self._ids])
            bounds = np.maximum(bounds, lucky * noise.luck(self._changes))
        return bounds.T + self._host_change
