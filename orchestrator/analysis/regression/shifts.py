"""A change too small to see in one case, but shared by an operator or a run. Pure. Changes are logarithms of ratios."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.analysis.regression import noise
from orchestrator.analysis.regression.noise import Changes, Floats
from orchestrator.analysis.regression.verdicts import WALL_CONTROLLED_US

MIN_CASES = 8
OVERALL_FLOOR = math.log(1.0275)  # so that a slowdown of 3% alarms even if its estimate is a little low
_OVERALL_Z = 3
_MEDIAN_ERROR = 1.2533  # a median is this much less exact than a mean


@dataclass(frozen=True)
class Shift:
    change: float  # over the cases; above 0 is slower
    side: str  # candidate, reference or both
    cases: int


@dataclass(frozen=True)
class Background:
    """What the whole run says of chance."""

    z: float
    timer: str
    machine: float  # eager's median change
    controlled: float  # the least shift of the candidate against the reference beside it
    uncontrolled: float  # the least shift of a side's own time, against eager's over the whole run


def find(changes: Changes, deviations: Floats, steady: NDArray[np.bool_], background: Background) -> Shift | None:
    """The shift of one operator's cases, if they have one. `steady` is false where the GPU was throttled or shared."""
    count = len(deviations)
    if count < MIN_CASES:
        return None
    deviation = float(np.median(deviations))

    def clear(values: Floats, floor: float, least: float) -> float:
        """The median, or 0 if it is under the floor or within the noise."""
        if abs(median := float(np.median(values))) < floor:
            return 0.0
        of_median = _MEDIAN_ERROR * max(least, noise.spread(values)) / math.sqrt(len(values))
        # An operator's cases run close together in time, so part of their noise is shared, and never averages out.
        error = math.hypot(of_median, noise.least_deviation(background.timer) / 2)
        return median if abs(median) > background.z * error else 0.0

    ratio, own = changes.ratio, changes.candidate
    if background.timer == "wall":
        # A CPU's load changes from one operator to the next, and moves a short reference most. So the candidate's own
        # time must shift, by more than one case's floor in microseconds, and the ratio need only follow.
        shift = clear(own, background.uncontrolled, noise.least_deviation("wall"))
        large = abs(math.expm1(shift)) * np.median(changes.candidate_us) >= WALL_CONTROLLED_US
        return Shift(shift, "candidate", count) if large and _follows(ratio, shift, background) else None
    if (shift := clear(ratio, background.controlled, math.sqrt(2) * deviation)) and _follows(own, shift, background):
        return Shift(min(shift, float(np.median(own)), key=abs), "candidate", count)
    if steady.sum() < MIN_CASES:
        return None
    candidate, reference = (
        clear(values[steady] - background.machine, background.uncontrolled, deviation)
        for values in (changes.candidate, changes.reference)
    )
    if reference > 0:
        return Shift(max(candidate, reference), "both" if candidate > 0 else "reference", count)
    return Shift(candidate, "both", count) if candidate > 0 else None


def overall_slowdown(changes: Changes, timer: str, floor: float = OVERALL_FLOOR) -> Shift | None:
    """The slowdown of a whole run's cases on a GPU, by the mean change of each side's own time, if they have one."""
    count = len(changes.reference)
    if count < MIN_CASES or timer == "wall":
        return None
    slower = {}
    for side, values in (("candidate", changes.candidate), ("reference", changes.reference)):
        error = math.hypot(float(values.std()) / math.sqrt(count), noise.least_deviation(timer) / 2)
        if values.mean() >= max(floor, _OVERALL_Z * error):
            slower[side] = float(values.mean())
    if not slower:
        return None
    return Shift(max(slower.values()), "both" if len(slower) == 2 else next(iter(slower)), count)


def _follows(values: Floats, shift: float, background: Background) -> bool:
    return float(np.median(values)) * math.copysign(1, shift) > background.controlled / 2
