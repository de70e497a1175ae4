"""How far a time moves from run to run when nothing has changed. Pure. All changes are logarithms of ratios."""

from statistics import NormalDist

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
_LEAST_OTHERWISE, _ASSUMED_OTHERWISE = 0.005, 0.012


def critical_z(cases: int) -> float:
    """Bonferroni's bound: testing 18,000 cases at once takes 4.7 standard deviations, where one takes 2."""
    return NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / max(cases, 1))


def pooled(reference_change: Floats, reference_us: Floats, timer: str) -> Floats:
    """Eager is the same code in both runs, so the spread of its changes over many cases is noise."""
    noise = np.full(len(reference_us), _ASSUMED.get(timer, _ASSUMED_OTHERWISE))
    classes = np.digitize(reference_us, _CLASSES_US)
    for found in np.unique(classes):
        changes = reference_change[(classes == found) & np.isfinite(reference_change)]
        if len(changes) >= _MIN_CLASS:
            # The median deviation, so that real changes in a minority of the cases do not count as noise.
            spread = 1.4826 * np.median(np.abs(changes - np.median(changes)))
            noise[classes == found] = max(spread, _LEAST.get(timer, _LEAST_OTHERWISE))
    return noise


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
