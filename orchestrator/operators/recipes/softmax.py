"""Softmax and losses."""

import math

import torch
from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.recipes.reduction import last_row
from orchestrator.operators.recipes.slices import empty_out, fill_last_rows
from orchestrator.operators.rules import HALVES, NON_FINITE, RANGE, Check, Recipe, always, define, retype
from orchestrator.platform.torch_compat import OpOverloadPacket

# Logits this spread put most of a row's weight on a few elements, so that probabilities stand clear of rounding.
_PEAKED = 3.0
_MEAN = 1  # As a loss's `reduction`.


def _logits(draw: Draw) -> None:
    if draw.round is Round.LARGE:
        draw.normal("self", 100)
    elif draw.round is Round.SMALL:
        draw.normal("self", mean=-200)  # underflows unless the row's own maximum is subtracted
    elif draw.round is Round.FLAT:
        draw.normal("self", 0.1)
    else:
        draw.normal("self", _PEAKED)
    if draw.round is Round.HUGE:  # In whole steps, since between nearly equal ones a single rounding would decide.
        draw.assign("self", draw["self"].round() * 2.0**16)
    logits = draw["self"]
    if not (logits.dim() and logits.numel()) or 0 in logits.stride():
        return
    rows = logits.movedim(draw["dim"], -1)
    first, last = rows[(0,) * (rows.dim() - 1)], last_row(logits, draw["dim"])
    if draw.round is Round.SMALL:  # the elements likeliest to be left out of a sum carry most of it
        draw.put(first, {0: -188, -1: -187})
        if last is not None:  # Less the maximum of any other row, this one overflows or the others underflow.
            last += 400
    elif draw.round is Round.FLAT and len(first) > 1:  # One probability of 5e-5 at most, which is subnormal in f16.
        draw.put(first, {-1: min(math.log(5e-5 * len(first)), -1)})
    elif draw.round is Round.HUGE and last is not None and draw.number % 2:
        # A masked row, below any finite stand-in for -inf. Its size excuses much, so the other huge round has none.
        last.fill_(-(2.0**127))
    elif draw.round is Round.SPECIAL:
        # A mask is -inf, often over a long run at the start of a row, or f16's lowest value, now and then over all.
        first[: len(first) * 3 // 4] = -math.inf
        fill_last_rows(logits, draw["dim"], [-math.inf] * 2, spare=3)
        if last is not None and logits.dtype is torch.float16:
            last.fill_(-65504)
        draw.plant(logits, NON_FINITE if logits.numel() > 16 * len(first) else [-math.inf])
    elif draw.round is Round.DEGENERATE:
        empty_out(draw, -math.inf)


def _backward(forward: OpOverloadPacket) -> Recipe:
    def fill(draw: Draw) -> None:
        output = draw["output"]
        draw.normal(output, _PEAKED)
        draw.assign(output, forward(output, draw["dim"], False))
        draw.signal("grad_output", terms=output.shape[draw["dim"]] if output.dim() else 1)

    return fill


def _half_to_float(call: Call, device: torch.device) -> str | None:
    if device.type != "cpu" or not call["half_to_float"]:
        return None
    retype(call, HALVES, "f32")
    call["half_to_float"] = False
    return "the input became f32 and half_to_float False: CPU has no half-to-float softmax"


def _float_to_half(call: Call, device: torch.device) -> str | None:
    if device.type != "cpu" or call["grad_output"].dtype != "f32" or call["input_dtype"] is torch.float32:
        return None
    call["input_dtype"] = torch.float32
    return "input_dtype became f32: CPU has no float-to-half softmax backward"


def _nll_loss(draw: Draw) -> None:
    scores, target, ignore = draw["self"], draw["target"], draw["ignore_index"]
    draw.normal(scores, _PEAKED)
    draw.assign(scores, scores.log_softmax(min(1, scores.dim() - 1)))
    if draw.round in RANGE:
        draw.assign(scores, scores * draw.reach)
    if draw.round is Round.SMALL and scores.dim() > 1 and scores.numel() and 0 not in scores.stride():
        scores[0] -= 500  # so that the first and last samples show in a mean of thousands
        scores[-1] -= 1000
    draw.uniform("weight", 0.5, 1.5)
    draw.indices(target, scores.shape[min(1, scores.dim() - 1)])
    if target.numel() > 1 and draw.round is not Round.SMALL:  # enough are ignored to move a mean, and never all
        positions = draw.random.sample(range(1, target.numel()), min(256, max(1, target.numel() // 8)))
        draw.put(target, dict.fromkeys(positions, ignore))
    if draw.round is Round.IRRELEVANT:
        _only_targets(draw)
    elif draw.round is Round.DEGENERATE and (scores.dim() > 1 or draw["reduction"] != _MEAN):
        draw.integers(target, ignore, ignore + 1)
    if "total_weight" in draw.call:
        kept: Tensor = target != ignore
        weights = kept if draw["weight"] is None else draw["weight"][target * kept] * kept
        draw.assign("total_weight", weights.sum())
        # Divided by thousands, a gradient near 1 would be subnormal in f16.
        draw.uniform("grad_output", 64 * draw.reach, 128 * draw.reach)
        if draw["grad_output"].shape == target.shape and not draw["reduction"]:
            draw.spoil("grad_output", ~kept)


def _only_targets(draw: Draw) -> None:
    """Of all the scores, only those of targets that are not ignored count. A lone target is ignored in this round."""
    scores, target, ignore = draw["self"], draw["target"], draw["ignore_index"]
    if target.numel() == 1 and (scores.dim() > 1 or draw["reduction"] != _MEAN):  # Devices differ on that mean.
        draw.put(target, {0: ignore})
    classes = min(1, scores.dim() - 1)
    every = torch.arange(scores.shape[classes], device=scores.device).view(-1, *[1] * (scores.dim() - classes - 1))
    chosen = target.unsqueeze(1) if classes else target
    draw.spoil(scores, None if "total_weight" in draw.call else (every != chosen) | (chosen == ignore))


def _mse_loss(draw: Draw) -> None:
    """Of independent noise, any large share has the same mean square, and so has the sum in place of the difference."""
    if "grad_output" in draw.call:
        draw.uniform("grad_output", 512, 1024)
    elif draw.round is Round.LARGE:
        draw.normal("self", mean=3)
        draw.normal("target", mean=1)
    elif draw.round is Round.SMALL:
        draw.normal("self", 0.05)
        draw.put("self", {0: 100, -1: 150})


_LOSS_ROUNDS = always(*RANGE, Round.IRRELEVANT, Round.DEGENERATE)
for _name, _more in {"_softmax": [Round.FLAT], "_log_softmax": []}.items():
    _rounds = always(Round.HUGE, Round.HUGE, *_more)
    define(_name, Check.SUMMED, _logits, specials=NON_FINITE, adapt=_half_to_float, rounds=_rounds)
_MASKED_ROUNDS = always(Round.HUGE, Round.HUGE, Round.FLAT, Round.DEGENERATE)
define("_safe_softmax", Check.SUMMED, _logits, specials=NON_FINITE, rounds=_MASKED_ROUNDS)
define("_softmax_backward_data", Check.SUMMED, _backward(torch.ops.aten._softmax), large=64, adapt=_float_to_half)
define("_log_softmax_backward_data", Check.SUMMED, _backward(torch.ops.aten._log_softmax), adapt=_float_to_half)
define(
    "nll_loss_forward nll_loss2d_forward",
    Check.SUMMED,
    _nll_loss,
    rounds=_LOSS_ROUNDS,
    gathered=["self"],
    ignored=lambda call: [] if call["reduction"] else [1],  # Without a reduction, nothing writes the total weight.
)
define("nll_loss_backward nll_loss2d_backward", Check.POINTWISE, _nll_loss, rounds=_LOSS_ROUNDS, unread=["self"])
define("mse_loss", Check.SUMMED, _mse_loss, rounds=always(*RANGE, Round.OFFSET))
define("mse_loss_backward", Check.POINTWISE, _mse_loss)
