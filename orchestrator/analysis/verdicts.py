"""The verdict on one case, from its rows in two runs. Pure. docs/regressions.md explains the rule."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from orchestrator.records import FAILURES, VERDICTS, Flag, Status

Row = dict[str, Any]

# The least change that counts, as a share and in microseconds. When the candidate moves against the reference that was
# timed beside it, the machine's state cancels out. A change that has no such control has to be larger.
CONTROLLED = 0.05, 1.0
UNCONTROLLED = 0.08, 2.0


class Verdict(StrEnum):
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


@dataclass(frozen=True)
class Noise:
    """Standard deviations of a case's change between runs, and how many of them a real change must span."""

    z: float
    candidate: float
    reference: float
    ratio: float


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    side: str | None = None  # what got slower or faster: candidate, reference or both
    note: str | None = None
    suspect: bool = False  # worth measuring again


_SAME = Finding(Verdict.SAME)
_SETTLED = math.sqrt(1 + CONTROLLED[0])


def judge(base: Row | None, new: Row | None, noise: Noise, mismatch: str | None) -> Finding:
    """`mismatch` says why the two runs' times cannot be compared, if they cannot."""
    before, after = (row["status"] if row and row["status"] in VERDICTS else None for row in (base, new))
    if new and after in FAILURES and before not in FAILURES:
        return Finding(Verdict.NEWLY_FAILING, note=f"{after}: {new['reason']}", suspect=True)
    if not (base and new and before and after):
        if before or not new:
            return Finding(Verdict.MISSING, note=f"{new['status']}: {new['reason']}" if new else None)
        return (
            Finding(Verdict.NEW)
            if after or not base
            else Finding(Verdict.NOT_COMPARABLE, note="neither run measured it")
        )
    if before in FAILURES and after == Status.PASSED:
        return Finding(Verdict.FIXED)
    if mismatch:
        return Finding(Verdict.NOT_COMPARABLE, note=mismatch)
    if after in FAILURES:
        return Finding(Verdict.SAME, note=f"still failing: {new['reason']}")
    if base["timer"] != new["timer"]:
        return Finding(Verdict.NOT_COMPARABLE, note=f"timer {base['timer'] or 'none'} against {new['timer'] or 'none'}")
    if not (base["speedup"] and new["speedup"]):
        same = not (base["speedup"] or new["speedup"])
        return (
            Finding(Verdict.SAME, note="not timed")
            if same
            else Finding(Verdict.NOT_COMPARABLE, note="timed in one run only")
        )
    return _by_time(base, new, noise)


def confirm(first: Finding, again: Finding, new: Row) -> Finding:
    """A suspect's final verdict, once it has been measured again. `new` is its row in that second measurement."""
    if first.verdict is Verdict.NEWLY_FAILING:
        if new["status"] == Status.PASSED:
            return Finding(Verdict.INCONCLUSIVE, note=f"passed when measured again; before that, {first.note}")
        return Finding(Verdict.NEWLY_FAILING, note=first.note)
    if again.verdict in (Verdict.SLOWER, Verdict.SAME):
        return Finding(again.verdict, again.side, "confirmed" if again.side else "noise: gone when measured again")
    return Finding(Verdict.INCONCLUSIVE, note=f"when measured again: {again.note or again.verdict}")


def _by_time(base: Row, new: Row, noise: Noise) -> Finding:
    if all(1 / _SETTLED < new[name] / base[name] < _SETTLED for name in ("candidate_us", "reference_us")):
        return _SAME  # most cases, and far under every floor
    sampling = math.hypot(*(math.log(row["speedup_high"] / row["speedup"]) / 2 for row in (base, new)))
    disturbed = {Flag.THROTTLED, Flag.SHARED} & {*base["flags"], *new["flags"]}

    def moved(before_us: float, after_us: float, floors: tuple[float, float], deviation: float) -> tuple[int, bool]:
        """The direction of a change that is large enough to count, and whether it stands clear of the noise."""
        change = math.log(after_us / before_us)
        if abs(change) < math.log1p(floors[0]) or abs(after_us - before_us) < floors[1]:
            return 0, False
        return (1 if change > 0 else -1), abs(change) > noise.z * max(deviation, sampling)

    before, after = base["candidate_us"], new["candidate_us"]
    moves = {
        side: moved(base[f"{side}_us"], new[f"{side}_us"], UNCONTROLLED, getattr(noise, side))
        for side in ("candidate", "reference")
    }
    if disturbed:
        moves = {side: (direction, False) for side, (direction, _) in moves.items()}
    direction, clear = moved(before, before * base["speedup"] / new["speedup"], CONTROLLED, noise.ratio)
    # The ratio also moves when only the reference does, so the candidate's own time has to follow it.
    follows = direction * math.log(after / before) > math.log1p(CONTROLLED[0]) / 2
    if follows and not moves["candidate"][1]:
        moves["candidate"] = direction, clear

    slower = [side for side, move in moves.items() if move == (1, True)]
    if slower:
        return Finding(Verdict.SLOWER, "both" if len(slower) == 2 else slower[0], suspect=True)
    if moves["candidate"] == (-1, True):
        return Finding(Verdict.FASTER, "both" if moves["reference"] == (-1, True) else "candidate")
    maybe_slower = any(direction == 1 for direction, _ in moves.values())
    if maybe_slower or moves["candidate"][0]:
        note = f"the GPU was {' and '.join(sorted(disturbed))}" if disturbed else "within this case's noise"
        return Finding(Verdict.INCONCLUSIVE, note=note, suspect=maybe_slower)
    return _SAME
