"""The verdict on one case, from its results in two runs. Pure. docs/regressions.md gives the thresholds (floors)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from orchestrator.analysis.regression.noise import MAX_LUCK, Bounds
from orchestrator.lake.results import SLOW_GPU, WATCHED, CaseResult, CaseTimes, Floor, WatchedTime
from orchestrator.records import Flag, Status

# On a CPU's wall clock, a call of some microseconds can take twice as long when its process has just been
# switched in or woken, for whole runs at a time. A change must be larger than that.
WALL_CONTROLLED_US = 50.0
_WALL_UNCONTROLLED = Floor(0.25, 200.0)


class ChangeKind(StrEnum):
    """Worst first."""

    NEWLY_FAILING = "newly_failing"
    SLOWER = "slower"
    INCONCLUSIVE = "inconclusive"
    MISSING = "missing"
    NOT_COMPARABLE = "not_comparable"
    FIXED = "fixed"
    FASTER = "faster"
    NEW = "new"
    SAME = "same"


RANK = {verdict: at for at, verdict in enumerate(ChangeKind)}


@dataclass(frozen=True)
class CaseFinding:
    verdict: ChangeKind
    side: str | None = None  # what got slower or faster: candidate, reference or both
    note: str | None = None
    suspect: bool = False  # it may be worse, and is worth measuring again
    gain: bool = False  # it is faster, alone or with the rest of its operator
    lost: bool = False  # it passed, and the same backend no longer gives it a verdict
    blind: bool = False  # both runs have a verdict on it, and their times say nothing
    watched: int = 0  # the place in WATCHED of the time that moved

    @property
    def alarm(self) -> bool:
        return self.lost or self.verdict in (ChangeKind.NEWLY_FAILING, ChangeKind.SLOWER)


@dataclass(frozen=True)
class Pairing:
    """What is known of the two runs as wholes."""

    mismatch: str | None  # why their times cannot be compared, if they cannot
    same_kernels: bool  # one backend on one GPU model, so what ran in the first should run in the second


class _Move(NamedTuple):
    direction: int  # 1 is slower, -1 is faster, and 0 is under a floor
    clear: bool  # of the noise


_SAME = CaseFinding(ChangeKind.SAME)
_ANY_CHANGE = Bounds(1.0, math.inf, math.inf, math.inf)  # what chance can do to a time that is flagged noisy


def judge(
    base: CaseResult | None, new: CaseResult | None, pairing: Pairing, bounds: Callable[[int, str], Bounds]
) -> CaseFinding:
    """Gives the finding on a case from its two results. `bounds` gives the noise of one of its watched times."""
    if not new:
        return CaseFinding(ChangeKind.MISSING)
    if new.failed and not (base and base.failed):
        # A worker's death has been looked into already, and a kernel that kills only now and then would pass again.
        settled = new.status == Status.CRASHED or Flag.INTERMITTENT in new.flags
        return CaseFinding(ChangeKind.NEWLY_FAILING, note=_why(new), suspect=not settled)
    if not (base and base.has_verdict):
        if new.has_verdict or not base:
            return CaseFinding(ChangeKind.NEW)
        return CaseFinding(ChangeKind.NOT_COMPARABLE, note="neither run measured it")
    if not new.has_verdict:
        lost = base.passed and pairing.same_kernels
        return CaseFinding(ChangeKind.MISSING, note=_why(new), suspect=lost, lost=lost)
    if base.failed and new.passed:
        return CaseFinding(ChangeKind.FIXED)
    if pairing.mismatch:
        return _not_comparable(pairing.mismatch)
    if new.failed:
        return CaseFinding(ChangeKind.SAME, note=f"still failing: {new.reason}")
    if base.timer != new.timer:
        both_timed = base.timer and new.timer
        return _not_comparable(f"timer {base.timer} against {new.timer}" if both_timed else "timed in one run only")
    findings = [_by_time(base, new, at, bounds) for at in range(len(WATCHED)) if base.times[at] and new.times[at]]
    if findings:
        return min(findings, key=lambda finding: (RANK[finding.verdict], not finding.suspect))
    if base.times[0] or new.times[0]:  # A view has only a call time, and losing that alone is no mismatch.
        return _not_comparable("timed in one run only")
    return CaseFinding(ChangeKind.SAME, note="not timed")


def confirm(first: CaseFinding, second: CaseFinding, measured: CaseResult, again: CaseResult) -> CaseFinding:
    """A case's final verdict, from the findings on its two measurements, `measured` and `again`."""
    if first.verdict is ChangeKind.NEWLY_FAILING or first.lost:
        if not (again.passed and first.suspect):
            return replace(first, note=second.note if Flag.INTERMITTENT in again.flags else first.note, suspect=False)
        if measured.status == Status.INCORRECT:  # No accident of the machine makes a result wrong.
            return replace(first, note=f"{first.note}. It passed when measured again", suspect=False)
        return CaseFinding(ChangeKind.INCONCLUSIVE, note=f"passed when measured again; before that, {first.note}")
    if second.verdict is ChangeKind.NEWLY_FAILING or second.lost:
        return replace(second, note=f"when measured again, {second.note}", suspect=False)
    if not (first.suspect or first.gain):
        return first
    if first.verdict is ChangeKind.SLOWER and again.noisy and second.suspect:
        return replace(first, suspect=False)  # A noisy time that agrees refutes nothing.
    if second.verdict is (ChangeKind.FASTER if first.gain else ChangeKind.SLOWER):
        side = first.side if first.gain and first.side == "both" else second.side
        return replace(second, side=side, note="confirmed", suspect=False)
    if second.verdict is ChangeKind.SAME:
        return CaseFinding(ChangeKind.SAME, note="noise: gone when measured again")
    return CaseFinding(
        ChangeKind.INCONCLUSIVE, note=f"when measured again: {second.note or second.verdict}", blind=second.blind
    )


def floors(watched: WatchedTime, timer: str | None) -> tuple[Floor, Floor]:
    """The controlled floor and the uncontrolled one."""
    if timer == "wall":
        return Floor(watched.controlled.share, WALL_CONTROLLED_US), _WALL_UNCONTROLLED
    return watched.controlled, watched.uncontrolled


def _why(result: CaseResult) -> str:
    return f"{result.status}: {result.reason}"


def _not_comparable(why: str) -> CaseFinding:
    return CaseFinding(ChangeKind.NOT_COMPARABLE, note=why, blind=True)


def _by_time(base: CaseResult, new: CaseResult, at: int, bounds: Callable[[int, str], Bounds]) -> CaseFinding:
    before, after = base.times[at], new.times[at]
    assert before and after
    near = math.sqrt(1 + WATCHED[at].controlled.share)
    candidate_is_near = 1 / near < after.candidate_us / before.candidate_us < near
    if candidate_is_near and after.reference_us / before.reference_us < near:
        return _SAME  # most cases, and far under every floor
    disturbed, noisy = base.disturbances | new.disturbances, base.noisy or new.noisy
    limits = _ANY_CHANGE if noisy else bounds(at, new.case_id)
    candidate, reference = _moves(before, after, WATCHED[at], new.timer, limits, bool(disturbed) or noisy)
    slower = [side for side, move in (("candidate", candidate), ("reference", reference)) if move == (1, True)]
    if slower:
        return CaseFinding(ChangeKind.SLOWER, "both" if len(slower) == 2 else slower[0], suspect=True, watched=at)
    if candidate == (-1, True):
        side = "both" if reference.direction == -1 else "candidate"
        return CaseFinding(ChangeKind.FASTER, side, gain=True, watched=at)
    maybe_slower = 1 in (candidate.direction, reference.direction)
    if maybe_slower or candidate.direction:
        states = sorted("slow" if flag == SLOW_GPU else flag for flag in disturbed)
        note = f"the GPU was {' and '.join(states)}" if disturbed else "within this case's noise"
        blind = noisy or bool(disturbed - {SLOW_GPU})  # On a slow GPU, the speedup still shows a slower kernel.
        return CaseFinding(ChangeKind.INCONCLUSIVE, note=note, suspect=maybe_slower, blind=blind, watched=at)
    return _SAME if at else CaseFinding(ChangeKind.SAME, note=_why_same(before, after, *floors(WATCHED[0], new.timer)))


def _why_same(before: CaseTimes, after: CaseTimes, controlled: Floor, uncontrolled: Floor) -> str | None:
    """Says why a change in time does not count, if its percentage makes it look as if it should."""
    change_us, eager_us = after.candidate_us - before.candidate_us, after.reference_us - before.reference_us
    if abs(math.log(after.candidate_us / before.candidate_us)) < math.log1p(controlled.share):
        eager_is_slower = eager_us >= uncontrolled.share * before.reference_us
        return f"eager's {eager_us:+.2f} µs is under the floor of {uncontrolled}" if eager_is_slower else None
    if abs(change_us) < controlled.us:
        return f"{change_us:+.2f} µs is under the floor of {controlled}"
    unclear = f"the speedup shows no clear change, with eager's time at {eager_us / before.reference_us:+.1%}"
    return f"{change_us:+.2f} µs is under the floor of {uncontrolled}, and {unclear}"


def _moves(
    before: CaseTimes, after: CaseTimes, watched: WatchedTime, timer: str | None, bounds: Bounds, disturbed: bool
) -> tuple[_Move, _Move]:
    """The candidate's and the reference's."""
    controlled, uncontrolled = floors(watched, timer)
    sampling = bounds.z * math.hypot(*(math.log(times.speedup_high / times.speedup) / 2 for times in (before, after)))
    candidate_bound, reference_bound, ratio_bound = (max(bound, sampling) for bound in bounds[1:])
    # The ratio also moves when only the reference does, so the candidate's own time has to follow it.
    following = math.log1p(controlled.share) / 2
    if timer == "wall":
        # These bounds come from eager, which on a CPU is far noisier than a candidate that takes longer. They must not
        # hide a large change in such a candidate, nor may eager's swings pass for a small one.
        candidate_bound, following = min(candidate_bound, MAX_LUCK), min(bounds.candidate, MAX_LUCK)
    if disturbed:
        candidate_bound = reference_bound = math.inf
    candidate = _moved(before.candidate_us, after.candidate_us, uncontrolled, candidate_bound)
    reference = _moved(before.reference_us, after.reference_us, uncontrolled, reference_bound)
    ratio = _moved(before.candidate_us, before.candidate_us * before.speedup / after.speedup, controlled, ratio_bound)
    follows = ratio.direction * math.log(after.candidate_us / before.candidate_us) > following
    return (ratio if follows and not candidate.clear else candidate), reference


def _moved(before_us: float, after_us: float, floor: Floor, bound: float) -> _Move:
    change = math.log(after_us / before_us)
    if abs(change) < math.log1p(floor.share) or abs(after_us - before_us) < floor.us:
        return _Move(0, False)
    return _Move(1 if change > 0 else -1, abs(change) > bound)
