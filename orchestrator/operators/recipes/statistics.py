"""Reductions and scans that multiply, exponentiate or skip NaN, and operators that divide by a row's length."""

import math

import torch

from orchestrator.operators.draw import GENERAL_ROUNDS, Draw, Round
from orchestrator.operators.recipes.pointwise import signed
from orchestrator.operators.recipes.reduction import plant_infinity, term_count
from orchestrator.operators.recipes.slices import empty_out, fill_last_rows
from orchestrator.operators.rules import NAN, NON_FINITE, Check, extend


def _product(draw: Draw) -> None:
    """Factors of either sign near 1, since a long product of plain noise is always 0."""
    source = draw["self"]
    if not source.is_floating_point():
        draw.integers(source, 1, 2)
        draw.plant(source, [-1, 2, 3, *([0] if draw.round is Round.SMALL else [])])
    elif draw.round not in GENERAL_ROUNDS:
        draw.normal(source)
        noise = source.double()
        sizes = ((noise.abs() - math.sqrt(2 / math.pi)) * max(term_count(draw.call), 1) ** -0.5).exp()
        draw.assign(source, torch.copysign(sizes, noise))
        draw.plant(source, {Round.SPECIAL: NAN, Round.DEGENERATE: [0.0]}.get(draw.round, ()))
        plant_infinity(draw)


def _log_sum(draw: Draw) -> None:
    if draw.round is Round.SMALL:
        draw.normal("self", mean=-200)  # This underflows unless the row's own maximum is subtracted.
    signed(draw)
    plant_infinity(draw)
    if draw.round is Round.DEGENERATE:
        empty_out(draw, -math.inf)


def _skipping_nan(draw: Draw) -> None:
    draw.signal("self", terms=term_count(draw.call))
    if draw.round is Round.SPECIAL:
        draw.plant("self", NAN * 32)  # These are enough to move a mean that counts them.
    plant_infinity(draw)
    if draw.round is Round.DEGENERATE:
        empty_out(draw, math.nan)


def _zero_row(draw: Draw) -> None:
    source = draw.unfilled()[0]
    signed(draw)
    if draw.round is Round.DEGENERATE:
        fill_last_rows(source, draw["dim"] if "dim" in draw.call else -1, [0.0], spare=0)


_EDGES = (Round.INFINITE, Round.DEGENERATE)
extend("prod cumprod", Check.SUMMED, _product, _EDGES, specials=NAN, redraws=True)
extend("logsumexp logcumsumexp _logcumsumexp", Check.SUMMED, _log_sum, _EDGES, large=100, specials=NON_FINITE)
extend("nansum nanmean", Check.SUMMED, _skipping_nan, _EDGES, large=64, specials=NAN)
extend("count_nonzero", Check.EXACT, _zero_row, [Round.DEGENERATE], specials=NON_FINITE)
extend("cosine_similarity rms_norm _fused_rms_norm", Check.SUMMED, _zero_row, [Round.DEGENERATE], large=100)
