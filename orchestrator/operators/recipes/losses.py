"""Losses that branch on a difference, or take the logarithm of a probability."""

from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.recipes.pointwise import plant_nan, signed
from orchestrator.operators.rules import NAN, Check, always, define, extend


def _difference(draw: Draw) -> None:
    """In one round many differences are 0, or lie where the loss changes its formula."""
    if draw.round is Round.TIED:
        for tensor in draw.unfilled():
            draw.integers(tensor, -1, 2)
    signed(draw)


def _probabilities(draw: Draw) -> None:
    """Only the weight may be NaN, or outside [0, 1]: eager asserts on the others. Its logarithm stops at -100."""
    draw.uniform("self", 0.02, 0.98)
    draw.uniform("target", 0, 1)
    draw.uniform("weight", 0.5, 1.5)
    plant_nan(draw, "weight")
    if draw.round is Round.DEGENERATE:
        draw.integers("self", 0, 2)
        draw.integers("target", 0, 2)


def _logits(draw: Draw) -> None:
    draw.uniform("target", 0, 1)
    for name in ("weight", "pos_weight"):
        draw.uniform(name, 0.5, 1.5)
    if draw.round is Round.LARGE:
        draw.signal("self")
        draw.plant("self", [100.0, -100.0])  # These are past where exp overflows f32.


extend("l1_loss smooth_l1_loss huber_loss", Check.SUMMED, _difference, [Round.TIED], specials=NAN)
define("binary_cross_entropy", Check.SUMMED, _probabilities, rounds=always(Round.DEGENERATE))
define("binary_cross_entropy_backward", Check.SUMMED, _probabilities, rounds=always())
extend("binary_cross_entropy_with_logits", Check.SUMMED, _logits, specials=NAN)
