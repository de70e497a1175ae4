"""Matrix products, convolutions and fused attention.

They get no NaN or infinity: how far one spreads depends on the algorithm (Winograd, FFT, padding by zeros).
"""

import math

from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw
from orchestrator.operators.operator import find_operator
from orchestrator.operators.rules import Check, define


def _factors(call: Call) -> list[Tensor]:
    return [tensor for _, tensor in call.leaves(Tensor)][-2:]


def _product(draw: Draw) -> None:
    """The product comes out as large as the bias, so that neither can be left out unnoticed."""
    left, right = _factors(draw.call)
    terms = max(left.shape[-1], 1)
    draw.signal(left)
    draw.normal(right, draw.safe_std(right, terms**-0.5, terms) / (4 if 0 in left.stride() else 1))
    for bias in draw.unfilled():
        draw.signal(bias)


def _product_flops(call: Call, outputs: list[Tensor]) -> int:
    return 2 * outputs[0].numel() * _factors(call)[0].shape[-1]


def _fan_in(weight: Tensor) -> int:
    return max(math.prod(weight.shape[1:]), 1)


def _convolution(draw: Draw) -> None:
    draw.normal("weight", _fan_in(draw["weight"]) ** -0.5)


def _convolution_backward(draw: Draw) -> None:
    grad = draw["grad_output"]
    _convolution(draw)
    draw.normal("input")
    draw.signal(grad, terms=grad.numel() // max(grad.shape[1], 1))


def _convolution_flops(call: Call, outputs: list[Tensor]) -> int:
    output = call["grad_output"] if "grad_output" in call else outputs[0]
    passes = sum(call["output_mask"][:2]) if "output_mask" in call else 1
    return 2 * passes * (call["input"] if call["transposed"] else output).numel() * _fan_in(call["weight"])


def _attention(draw: Draw) -> None:
    for name in ("query", "key"):
        draw.normal(name)


def _attention_backward(draw: Draw) -> None:
    """Runs the forward operator, and hands its outputs to the parameters of the same names."""
    call = draw.call
    forward = find_operator(f"aten.{call.operator.base_name.removesuffix('_backward')}.default")
    _attention(draw)
    for name in ("value", "attn_bias", "attn_mask"):
        draw.normal(call.get(name))
    given = {name: call[name] for name in forward.parameters if name in call}
    if "compute_log_sumexp" in forward.parameters:
        given["compute_log_sumexp"] = True
    names = ["out", "logsumexp", *forward.result_names[2:]]
    for name, value in zip(names, forward.reference(**given), strict=True):
        if isinstance(call.get(name), Tensor) and isinstance(value, Tensor) and value.numel() == call[name].numel():
            draw.assign(name, value.nan_to_num() if name == "logsumexp" else value)  # its padding is uninitialised


def _attention_flops(call: Call, outputs: list[Tensor]) -> int:
    products = 5 if "grad_out" in call or "grad_out_" in call else 2
    flops = 2 * products * call["query"].numel() * call["key"].shape[-2]
    return flops // 2 if call["is_causal"] else flops


define("mm bmm addmm baddbmm mv addmv dot", Check.SUMMED, _product, large=16, flops=_product_flops)
define("convolution", Check.SUMMED, _convolution, large=16, flops=_convolution_flops)
define("convolution_backward", Check.SUMMED, _convolution_backward, large=16, flops=_convolution_flops)
for _kind in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu"):
    # Past the output come a log-sum-exp whose padding is uninitialised, and random-number state.
    _name = f"_scaled_dot_product_{_kind}"
    define(_name, Check.SUMMED, _attention, ignored=lambda call: range(1, 9), flops=_attention_flops)
    define(f"{_name}_backward", Check.SUMMED, _attention_backward, flops=_attention_flops)
