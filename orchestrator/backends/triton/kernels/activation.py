"""Activations and their backward operators."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.pointwise import clamp
from orchestrator.backends.triton.lib.common import require
from orchestrator.backends.triton.lib.formulas import elementwise, simple
from orchestrator.backends.triton.lib.promotion import to_float, without_bools


@simple("relu", types=without_bools)
@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)


@triton.jit
def _threshold_backward(x: tl.tensor, grad: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(x <= threshold, 0.0, grad)


@elementwise("threshold_backward")
def threshold_backward(grad_output: Tensor, self: Tensor, threshold: float) -> tuple[Any, ...]:
    """`self` goes first, as in eager, so that the result takes its layout."""
    return _threshold_backward, self, grad_output, threshold


@elementwise("hardtanh")
def hardtanh(self: Tensor, min_val: float = -1, max_val: float = 1) -> tuple[Any, ...]:
    return clamp(self, min_val, max_val)


@simple("hardtanh_backward")
@triton.jit
def _hardtanh_backward(grad: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where((x <= low) | (x >= high), 0.0, grad)


@triton.jit
def _leaky_relu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * slope)


@elementwise("leaky_relu")
def leaky_relu(self: Tensor, negative_slope: float = 0.01) -> tuple[Any, ...]:
    return _leaky_relu, self, negative_slope


@triton.jit
def _leaky_relu_backward(x: tl.tensor, grad: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, grad, grad * slope)


@elementwise("leaky_relu_backward")
def leaky_relu_backward(
    grad_output: Tensor, self: Tensor, negative_slope: float, self_is_result: bool
) -> tuple[Any, ...]:
    """`self` goes first, as in eager, so that the result takes its layout."""
    require(not (self_is_result and negative_slope < 0), "a result in the place of the input, with a negative slope")
    return _leaky_relu_backward, self, grad_output, negative_slope


@triton.jit
def _elu(x: tl.tensor, negative_scale: tl.tensor, scale: tl.tensor, input_scale: tl.tensor) -> tl.tensor:
    z = x * input_scale  # Near zero exp(z) - 1 cancels, and its Taylor series is exact to f32.
    series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120)))))
    return tl.where(x > 0, x * scale, tl.where(tl.abs(z) < 0.125, series, tl.exp(z) - 1) * negative_scale)


@elementwise("elu")
def elu(self: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> tuple[Any, ...]:
    return _elu, self, alpha * scale, scale, input_scale


@triton.jit
def _elu_backward(
    grad: tl.tensor, x: tl.tensor, negative_scale: tl.tensor, scale: tl.tensor, input_scale: tl.tensor
) -> tl.tensor:
    return grad * tl.where(x <= 0, input_scale * negative_scale * tl.exp(x * input_scale), scale)


@triton.jit
def _elu_backward_from_result(
    grad: tl.tensor, y: tl.tensor, negative_scale: tl.tensor, scale: tl.tensor, input_scale: tl.tensor
) -> tl.tensor:
    return grad * tl.where(y <= 0, input_scale * (y + negative_scale), scale)


@elementwise("elu_backward")
def elu_backward(
    grad_output: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, self_or_result: Tensor
) -> tuple[Any, ...]:
    require(not (is_result and alpha < 0), "a result in the place of the input, with a negative alpha")
    function = _elu_backward_from_result if is_result else _elu_backward
    return function, grad_output, self_or_result, alpha * scale, scale, input_scale


@simple("sigmoid", types=to_float)
@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@simple("sigmoid_backward")
@triton.jit
def _sigmoid_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return grad * (1 - y) * y


@simple("silu")
@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * _sigmoid(x)


@simple("silu_backward")
@triton.jit
def _silu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    y = _sigmoid(x)
    return grad * y * (1 + x * (1 - y))


@simple("tanh", types=to_float)
@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    square = x * x  # near zero the usual formula cancels, and its Taylor series is exact to f32
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@simple("tanh_backward")
@triton.jit
def _tanh_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return grad * (1 - y * y)


@simple("hardsigmoid")
@triton.jit
def _hardsigmoid(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= -3, 0.0, tl.where(x >= 3, 1.0, (x + 3) * (1 / 6)))


@simple("hardsigmoid_backward")
@triton.jit
def _hardsigmoid_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where((x > -3) & (x < 3), grad * (1 / 6), 0.0)


@simple("hardswish")
@triton.jit
def _hardswish(x: tl.tensor) -> tl.tensor:
    return x * _hardsigmoid(x)


@simple("hardswish_backward")
@triton.jit
def _hardswish_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x <= -3, 0.0, tl.where(x < 3, grad * (x * (1 / 3) + 0.5), grad))


@triton.jit
def _normal(x: tl.tensor) -> tl.tuple:
    """The normal distribution and density at x, from one exponential: Abramowitz and Stegun 26.2.17, good to 7.5e-8."""
    density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x < 0, tail, 1 - tail), density


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return x * _normal(x)[0]


@triton.jit
def _gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@elementwise("gelu")
def gelu(self: Tensor, approximate: str = "none") -> tuple[Any, ...]:
    return _gelu_tanh if approximate == "tanh" else _gelu, self


@triton.jit
def _gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    distribution, density = _normal(x)
    return grad * (distribution + x * density)


@elementwise("gelu_backward")
def gelu_backward(grad_output: Tensor, self: Tensor, approximate: str = "none") -> tuple[Any, ...]:
    require(approximate == "none", "the tanh approximation")
    return _gelu_backward, grad_output, self
