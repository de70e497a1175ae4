"""Where a series of times steps to a new level. Pure. Times are logarithms."""

import itertools
import math

import numpy as np

from orchestrator.analysis.regression import noise
from orchestrator.analysis.regression.noise import Floats

_ENOUGH_TO_TELL_NOISE = 8  # with fewer runs, the steps themselves would be taken for it


def common_level(times: Floats) -> Floats:
    """The course that some cases share. `times` is [runs, cases], with NaN for none.

    Each case counts from where the others stood when it first appeared, so adding a slow case is not a step.
    """
    offsets = np.full(times.shape[1], np.nan)
    levels = np.zeros(len(times))
    present = np.isfinite(times)
    # Offsets change only where the set of cases does, so the runs between two such places are taken together.
    changes = np.flatnonzero(np.diff(present, axis=0, prepend=~present[:1]).any(axis=1))
    for start, stop in itertools.pairwise(sorted({*changes, *(changes + 1), len(times)})):
        known = (times[start:stop] - offsets).compress(present[start] & np.isfinite(offsets), axis=1)
        levels[start:stop] = known.mean(axis=1) if known.size else levels[start - 1] if start else 0.0
        offsets = np.where(np.isnan(offsets), times[start] - levels[start], offsets)
    return levels


def find(series: Floats, assumed_noise: float, least_noise: float) -> list[int]:
    """The places at which a new level starts. `series` is [runs, signals], and a step in any signal counts."""
    count = len(series)
    if count < 2:
        return []
    if count < _ENOUGH_TO_TELL_NOISE:
        deviations = np.full(series.shape[1], assumed_noise)
    else:
        deviations = np.array([max(noise.spread(np.diff(one)) / math.sqrt(2), least_noise) for one in series.T])
    scaled = (series - series.mean(axis=0)) / deviations
    # What a step must take off the squared error: several times the textbook's, since real noise has a long tail.
    penalty = 10 * math.log(count)
    # K steps make K + 1 levels, so they cannot pay for themselves unless one level gains more than half the penalty.
    if _most_gain(scaled) < penalty / 2:
        return []
    import ruptures  # It imports SciPy, which takes a second, and its search is quadratic in the runs between steps.

    return [int(at) for at in ruptures.KernelCPD(kernel="linear", min_size=1).fit(scaled).predict(pen=penalty)[:-1]]


def _most_gain(centred: Floats) -> float:
    """An upper bound on the squared error that any stretch of runs loses by having a level of its own.

    That loss is the stretch's sum, squared, over its length. The sum is at most the range of the running sums in a
    window that holds the stretch, and each pass widens the windows by a quarter.
    """
    high = low = np.cumsum(np.pad(centred.T, ((0, 0), (1, 0))), axis=1)
    most, length = 0.0, 1
    while length <= len(centred):
        more = min(1 + length // 4, len(centred) + 1 - length)
        high, low = np.maximum(high[:, :-more], high[:, more:]), np.minimum(low[:, :-more], low[:, more:])
        most = max(most, ((high - low) ** 2).sum(axis=0).max() / length)
        length += more
    return most
