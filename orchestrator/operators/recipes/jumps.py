"""Values on the jumps of discontinuous operators. Only exact ones are used, so that each has one right answer."""

from fractions import Fraction

import torch
from torch import Tensor

from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.rules import NAN, Check, extend

_AWKWARD_DIVISOR = 41  # In f32, its product with its own reciprocal is under 1.
_MAX_EDGES = 4096
_FULL_PRECISION = (torch.float32, torch.float64)


def exact_multiples(draw: Draw) -> None:
    """Makes quotients whole numbers, which a product with a rounded reciprocal falls short of."""
    numerator, divisor = draw["self"], draw["other"]
    if isinstance(divisor, Tensor):
        if torch.broadcast_tensors(numerator, divisor)[0].shape == numerator.shape:
            draw.integers(divisor, 1, 128)
            divisor = divisor.double()
        else:
            draw.integers(divisor, _AWKWARD_DIVISOR, _AWKWARD_DIVISOR + 1)
            divisor = _AWKWARD_DIVISOR
    draw.integers(numerator, -8, 9)
    multiples = numerator.double() * divisor
    draw.assign(numerator, multiples.where(multiples.to(numerator.dtype) == multiples, divisor))


def _bin_edges(draw: Draw) -> None:
    source, bins, low, high = draw["self"], draw["bins"], draw["min"], draw["max"]
    draw.default(source)
    if draw.round is Round.JUMPS and source.dtype in _FULL_PRECISION and low < high:
        start, width = Fraction(low), (Fraction(high) - Fraction(low)) / bins
        edges = [start + at * width for at in range(min(bins, _MAX_EDGES) + 1)]
        # With so few bits, neither an edge nor its distance from the first, times the bins, is rounded in f32.
        draw.plant(source, [float(edge) for edge in edges if _is_short(edge) and _is_short((edge - start) * bins)])


def _is_short(value: Fraction) -> bool:
    return value.denominator.bit_count() == 1 and max(abs(value.numerator), value.denominator) < 2**24


def _decimal_ties(draw: Draw) -> None:
    source, decimals = draw["self"], draw["decimals"]
    draw.default(source)
    if draw.round is Round.JUMPS and source.dtype in _FULL_PRECISION and abs(decimals) <= 4:
        half = 2.0 ** -(decimals + 1) if decimals >= 0 else 10**-decimals / 2
        draw.plant(source, [odd * half for odd in range(-7, 8, 2)])


extend("histc", Check.SUMMED, _bin_edges, [Round.JUMPS])
extend("round.decimals round.decimals_out", Check.POINTWISE, _decimal_ties, [Round.JUMPS], specials=NAN)
