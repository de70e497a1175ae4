"""The verdicts on a whole run: each case, then each operator, then what a second measurement makes of them. Pure."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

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


def judge_run(
    base: Results,
    first: Results,
    again: Results,
    pairing: Pairing,
    past: PastNoise | None = None,
    measured_once: Collection[str] = (),
) -> Judgement:
    """`measured_once` are the cases whose accepted level rests on one measurement, which may have been lucky."""
    timed = [_Timed(at, base, {} if pairing.mismatch else first, past, measured_once) for at in range(len(WATCHED))]

    def bounds(at: int, case_id: str) -> Bounds:
        return timed[at].bounds(case_id)

    cases = {}
    for case_id in base | first:
        old, new = base.get(case_id), first.get(case_id)
        finding = verdicts.judge(old, new, pairing, bounds)
        ran_slower = finding.verdict is Verdict.SLOWER
        if second := again.get(case_id) if new else None:
            finding = verdicts.confirm(finding, verdicts.judge(old, second, pairing, bounds), second)
        cases[case_id] = JudgedCase(old, new, second, finding, ran_slower)
    found = [shift for times in timed for shift in times.operator_shifts(again)]
    for shift in sorted(found, key=lambda one: one.shift.change):  # slowdowns last, so that they have the last word
        for case_id in timed[shift.watched].cases_of(shift.op):
            cases[case_id] = cases[case_id]._replace(finding=_with_operator(cases[case_id], shift))
    return Judgement(cases, found)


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
    if max(changes) < shifts.CONTROLLED / 2:
        return replace(finding, suspect=not found.confirmed, gain=False)
    note = f"its operator's {shift.cases:,} cases are {math.expm1(shift.change):.1%} slower together"
    return Finding(Verdict.SLOWER, shift.side, note, suspect=not found.confirmed, watched=found.watched)


class _Timed:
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
        self._changes = self._changes_in(new)
        self._deviation = noise.pooled(self._changes.reference, self._changes.reference_us, self._timer)
        self._z = noise.critical_z(len(self._ids))

    def bounds(self, case_id: str) -> Bounds:
        if case_id not in self._place:  # only its second measurement was timed
            return Bounds(self._z, math.inf, math.inf, math.inf)
        return Bounds(self._z, *self._bounds[self._place[case_id]].tolist())

    def cases_of(self, op: str) -> list[str]:
        return [self._ids[place] for place in np.flatnonzero(self._ops[self._operator] == op)]

    def operator_shifts(self, again: Results) -> list[OperatorShift]:
        if not self._ids:
            return []
        steady = np.array([not (self._base[one].disturbances or self._new[one].disturbances) for one in self._ids])
        machine = float(np.median(self._changes.reference))
        background = shifts.Background(noise.critical_z(len(self._ops)), self._timer, self._deviation, steady, machine)
        second = self._changes_in(again)
        found = []
        for number, op in enumerate(self._ops.tolist()):
            members = self._operator == number
            shift = shifts.find(self._changes, members, background)
            repeated = members & np.isfinite(second.ratio)
            confirmed = sum(self._ids[place] in again for place in np.flatnonzero(members)) >= shifts.MIN_CASES
            if shift and confirmed:
                repeat = shifts.find(second, repeated, background)
                shift = repeat if repeat and repeat.change * shift.change > 0 else None
            if shift:
                found.append(OperatorShift(op, self._at, shift, confirmed))
        return found

    def _paired(self, result: CaseResult | None) -> bool:
        base = result and self._base.get(result.case_id)
        return bool(result and base and result.times[self._at] and base.times[self._at] and base.timer == result.timer)

    def _changes_in(self, results: Results) -> Changes:
        """NaN for a case that these results did not time."""
        none = (math.nan,) * 4
        before = [self._base[one].times[self._at] for one in self._ids]
        after = [results[one].times[self._at] if self._paired(results.get(one)) else none for one in self._ids]
        old, new = (np.array(times, float).reshape(-1, 4) for times in (before, after))
        reference, candidate, speedup, _ = np.log(new / old).T
        return Changes(candidate, reference, -speedup, old[:, 0], old[:, 1], self._operator)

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
        return bounds.T
