"""How far a time moves from run to run when nothing has changed. Pure. All changes are logarithms of ratios.

A case's noise bound is the largest of these:

- z standard deviations (`critical_z`) of eager's changes between the two runs, among cases of like length (`pooled`)
- z standard deviations of the case's own steps over the last eight runs of the baseline's branch (`historical`)
- z standard errors from the two speedups' own intervals (in verdicts.py)
- a little more than the luckiest case in a thousand gained, where there are that many (`tails`)
- for a level that rests on one run, a little more than eager gained in any case (`luck`). A slowdown within that
  becomes part of the level.

For times from Python, the change in the host's speed is added (`of_host`).
"""

import math
from dataclasses import dataclass, fields
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

FALSE_ALARMS = 0.05  # the chance that noise alone makes any suspect in a comparison, were it normal
_CLASSES_US = (5.0, 20.0, 100.0)  # short kernels are noisier, so noise is estimated for each class of length
_MIN_CLASS = 30
_MIN_HISTORY = 3
_EXPLAINED_STEP = 0.05
# Standard deviations of a change: the least that is believed, and what is assumed for a class with too few cases.
# The wall clock of a CPU is at the mercy of the scheduler and of frequency scaling.
_LEAST, _ASSUMED = {"wall": 0.02}, {"wall": 0.04, "events": 0.03}
_MIN_OTHERWISE, _ASSUMED_OTHERWISE = 0.005, 0.012
_ASSUMED_HOST = 0.06
# Real noise has a far longer tail than the normal curve: on an H100, one change in a thousand is past 10 deviations.
_TAIL, _MIN_TAIL_CLASS, _TAIL_MARGIN = 0.999, 1000, 1.25
MAX_LUCK = math.log(4 / 3)  # neither a tail, nor a case's past, nor a lucky first run excuses a change past this


class Bounds(NamedTuple):
    """How far one case's times and their ratio can move by chance, and how many standard deviations that is."""

    z: float
    candidate: float
    reference: float
    ratio: float


@dataclass(frozen=True)
class Changes:
    """How one watched time moved, for each case that has it in both runs."""

    candidate: Floats
    reference: Floats
    ratio: Floats  # of the candidate's time to the reference's
    reference_us: Floats  # in the earlier run
    candidate_us: Floats
    operator: NDArray[np.intp]  # a number for each

    def of(self, places: NDArray[np.intp]) -> "Changes":
        return Changes(*(getattr(self, field.name)[places] for field in fields(self)))


def critical_z(cases: int) -> float:
    """Bonferroni's bound: testing 18,000 cases at once takes 4.7 standard deviations, where one takes 2."""
    return NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / max(cases, 1))


def least_deviation(timer: str) -> float:
    return _LEAST.get(timer, _MIN_OTHERWISE)


def assumed_deviation(timer: str) -> float:
    return _ASSUMED.get(timer, _ASSUMED_OTHERWISE)


def spread(changes: Floats) -> float:
    """A standard deviation from the median deviation, so that real changes in a minority do not count as noise."""
    return float(1.4826 * np.median(np.abs(changes - np.median(changes))))


def pooled(reference_change: Floats, reference_us: Floats, timer: str) -> Floats:
    """Eager is the same code in both runs, so the spread of its changes over many cases is noise."""
    noise = np.full(len(reference_us), assumed_deviation(timer))
    classes = np.digitize(reference_us, _CLASSES_US)
    for found in np.unique(classes):
        changes = reference_change[(classes == found) & np.isfinite(reference_change)]
        if len(changes) >= _MIN_CLASS:
            noise[classes == found] = max(spread(changes), least_deviation(timer))
    return noise


def of_host(reference_change: Floats) -> tuple[float, float]:
    """From eager's changes where the host sets its pace: how much the host's speed changed, and its deviation.

    A run on another machine, or beside other work, changes every call's time by that much with no fault of a kernel.
    """
    if not len(reference_change):
        return 0.0, _ASSUMED_HOST
    deviation = spread(reference_change) if len(reference_change) >= _MIN_CLASS else _ASSUMED_HOST
    return abs(float(np.median(reference_change))), deviation


def tails(changes: Changes) -> tuple[Floats, Floats]:
    """For each case, the change that one case of its length in a thousand shows by chance: in a time, and in the ratio.

    Noise goes both ways, so it is read from the cases that got faster, and a slowdown can never excuse itself.
    """
    reference, ratio = (-_apart_from_operator(found, changes) for found in (changes.reference, changes.ratio))
    own, controlled = np.zeros((2, len(reference)))
    classes = np.digitize(changes.reference_us, _CLASSES_US)
    for members in (classes == found for found in np.unique(classes)):
        if members.sum() >= _MIN_TAIL_CLASS:
            eager = np.quantile(reference[members], _TAIL)
            own[members] = eager
            controlled[members] = min(np.quantile(ratio[members], _TAIL), math.sqrt(2) * eager)  # some gains are real
    return np.minimum(_TAIL_MARGIN * own, MAX_LUCK), np.minimum(_TAIL_MARGIN * controlled, MAX_LUCK)


def luck(changes: Changes) -> float:
    """How fast a single measurement may have been by chance: a little past the most that eager gained in any case."""
    gains = -_apart_from_operator(changes.reference, changes)
    gains = gains[gains * changes.reference_us > 1]  # under a microsecond, a change is the timer's tick
    return min(_TAIL_MARGIN * gains.max(initial=0), MAX_LUCK) if len(changes.reference) >= _MIN_CLASS else 0.0


def _apart_from_operator(values: Floats, changes: Changes) -> Floats:
    """What a whole operator shares is not chance."""
    apart = values.copy()
    for members in (changes.operator == found for found in np.unique(changes.operator)):
        apart[members] -= np.median(values[members])
    return apart


def historical(times: Floats, code_changed: NDArray[np.bool_]) -> Floats:
    """Each case's own noise, or 0 without enough history.

    `times` is [runs, cases], oldest first, with NaN for none. `code_changed` is [runs - 1].
    """
    steps = np.abs(np.diff(np.log(times), axis=0))
    steps[code_changed[:, None] & (steps > _EXPLAINED_STEP)] = np.nan
    counts = np.isfinite(steps).sum(axis=0)
    squares = np.nan_to_num(steps) ** 2
    # One step is let off, as a change of the machine that is here to stay.
    variance = (squares.sum(axis=0) - squares.max(axis=0, initial=0)) / np.maximum(counts - 1, 1)
    return np.where(counts >= _MIN_HISTORY, np.sqrt(np.maximum(variance, 0)), 0.0)
