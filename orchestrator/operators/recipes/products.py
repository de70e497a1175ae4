"""Matrix products and convolutions.

They get no NaN or infinity in a factor: how far one spreads depends on the algorithm (Winograd, FFT, padding by zeros).
"""

import math

from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.rules import RANGE, Check, define


def _factors(call: Call) -> list[Tensor]:
    return [tensor for _, tensor in call.leaves(Tensor)][-2:]


def _product(draw: Draw) -> None:
    """The product comes out as large as the bias, so that neither can be left out unnoticed."""
    left, right = _factors(draw.call)
    terms = max(left.shape[-1], 1)
    draw.signal(left)
    draw.normal(right, draw.reach * draw.safe_std(right, terms**-0.5, terms) / (4 if 0 in left.stride() else 1))
    for bias in draw.unfilled():
        draw.signal(bias, draw.reach)
        draw.spoil(bias)


def _unread_bias(draw: Draw) -> None:
    for tensor in draw.unfilled():
        draw.default(tensor)
    draw.spoil("self")


def _product_rounds(call: Call) -> list[Round]:
    """With a beta of 0 the bias is not read, and may be memory that was never written."""
    return [*RANGE, *([Round.IRRELEVANT] if call.get("beta") == 0 else [])]


def _product_flops(call: Call, outputs: list[Tensor]) -> int:
    """Rows or columns that a broadcast factor repeats need to be multiplied only once."""
    left, right = _factors(call)
    rows = left.shape[-2] if left.dim() > 1 and not left.stride(-2) else 1
    columns = right.shape[-1] if right.dim() > 1 and not right.stride(-1) else 1
    return 2 * outputs[0].numel() // max(rows * columns, 1) * left.shape[-1]


def _fan_in(weight: Tensor) -> int:
    return max(math.prod(weight.shape[1:]), 1)


def _convolution(draw: Draw) -> None:
    draw.normal("weight", draw.reach * _fan_in(draw["weight"]) ** -0.5)
    if draw.round in RANGE:
        draw.signal(draw.call.get("bias"), draw.reach)


def _convolution_backward(draw: Draw) -> None:
    grad = draw["grad_output"]
    _convolution(draw)
    draw.normal("input", draw.reach)
    draw.signal(grad, terms=grad.numel() // max(grad.shape[1], 1))


def _convolution_flops(call: Call, outputs: list[Tensor]) -> int:
    output = call["grad_output"] if "grad_output" in call else outputs[0]
    passes = sum(call["output_mask"][:2]) if "output_mask" in call else 1
    return 2 * passes * (call["input"] if call["transposed"] else output).numel() * _fan_in(call["weight"])


define(
    "mm bmm addmm baddbmm mv addmv dot", Check.SUMMED, _product, large=16, rounds=_product_rounds, flops=_product_flops
)
define("convolution", Check.SUMMED, _convolution, large=16, flops=_convolution_flops)
define("convolution_backward", Check.SUMMED, _convolution_backward, large=16, flops=_convolution_flops)
# Their factors need no recipe.
define("addbmm addr _addmm_activation", Check.SUMMED, _unread_bias, rounds=_product_rounds)
