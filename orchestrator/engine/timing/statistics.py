"""From samples to a time, and to an interval on the speedup. Pure."""

import math
from collections.abc import Sequence

# Student's t at 97.5%, by degrees of freedom. Past the table it is close to 2.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12)


def centre(samples: Sequence[float]) -> float:
    """The mean of the middle half: as deaf to outliers as a median, and finer than the timer's tick."""
    cut = len(samples) // 4
    middle = sorted(samples)[cut : len(samples) - cut]
    return sum(middle) / len(middle)


def _relative_variance(samples: Sequence[float]) -> tuple[float, int]:
    """Of `centre`, by Yuen's formula, and its degrees of freedom."""
    ordered, cut = sorted(samples), len(samples) // 4
    kept = len(ordered) - 2 * cut
    clipped = [min(max(sample, ordered[cut]), ordered[-1 - cut]) for sample in ordered]
    mean = sum(clipped) / len(clipped)
    return sum((sample - mean) ** 2 for sample in clipped) / (kept * (kept - 1)) / centre(samples) ** 2, kept - 1


def half_width(reference: Sequence[float], candidate: Sequence[float]) -> float:
    """Of the 95% interval on the logarithm of the speedup."""
    (first, first_freedom), (second, second_freedom) = _relative_variance(reference), _relative_variance(candidate)
    if not first + second:
        return 0.0
    freedom = max(1, int((first + second) ** 2 / (first**2 / first_freedom + second**2 / second_freedom)))
    return (_T[freedom - 1] if freedom <= len(_T) else 2.0 + 2 / freedom) * math.sqrt(first + second)
