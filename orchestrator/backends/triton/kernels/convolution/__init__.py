"""Convolutions in one or two dimensions, plain and transposed, and their gradients.

There are three computations: a convolution, the gradient of its input, and that of its weight. A transposed convolution
is the second, and its input's gradient is the first. Where each channel has a filter of its own, `depthwise` does them
in registers. Otherwise `dense` does them as matrix products, a group at a time.
"""

from types import ModuleType

import torch
from torch import Tensor

from orchestrator.backends.triton.kernels import reduction
from orchestrator.backends.triton.kernels.convolution import dense, depthwise
from orchestrator.backends.triton.kernels.convolution.window import ConvWindow, Windows, memory_format_of
from orchestrator.backends.triton.lib.common import implements, require, require_floats


@implements("convolution")
def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], dilation: list[int],
    transposed: bool, output_padding: list[int], groups: int,
) -> Tensor:  # fmt: skip
    _require_operands(input, weight, bias)
    windows, rank = _windows(weight, stride, padding, dilation), input.dim() - 2
    axes = zip(windows[-rank:], input.shape[2:], (*output_padding, *output_padding)[:rank], strict=True)
    if transposed:
        shape = [weight.shape[1] * groups, *(window.inputs(size) + extra for window, size, extra in axes)]
    else:
        shape = [len(weight), *(window.outputs(size) for window, size, _ in axes)]
    out = _empty(input, [len(input), *shape], memory_format_of(input, weight))
    method = _method(weight, windows, groups)
    if out.numel():
        compute = method.input_gradient if transposed else method.forward
        compute(_planes(out), _planes(input), _planes(weight), bias, windows, groups)
    return out


@implements("convolution_backward")
def convolution_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias_sizes: list[int] | None, stride: list[int],
    padding: list[int], dilation: list[int], transposed: bool, output_padding: list[int], groups: int,
    output_mask: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    _require_operands(input, weight, grad_output)
    windows, memory_format = _windows(weight, stride, padding, dilation), memory_format_of(input, weight)
    method, grad = _method(weight, windows, groups), _planes(grad_output)
    grad_input = grad_weight = grad_bias = staged = None
    if output_mask[0]:
        grad_input = _empty(input, list(input.shape), memory_format)
        if input.numel():
            compute = method.forward if transposed else method.input_gradient
            staged = compute(_planes(grad_input), grad, _planes(weight), None, windows, groups)
    if output_mask[1]:
        grad_weight = _empty(weight, list(weight.shape), memory_format)
        outputs, inputs = (_planes(input), grad) if transposed else (grad if staged is None else staged, _planes(input))
        method.weight_gradient(_planes(grad_weight), outputs, inputs, windows, groups)
    if output_mask[2]:
        grad_bias = reduction.total(grad, [0, 2, 3])
    return grad_input, grad_weight, grad_bias


def _require_operands(image: Tensor, weight: Tensor, other: Tensor | None) -> None:
    require_floats(image, weight, other)
    require(image.dim() == weight.dim() in (3, 4), "convolutions in three dimensions")
    require(image.dtype == weight.dtype, "an input and a weight of different dtypes")
    require(weight.numel() and all(image.shape[1:]), "empty channels or planes")


def _windows(weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]) -> Windows:
    """One number in a list stands for both axes. A sequence is a plane of one row."""
    across = ConvWindow(weight.shape[-1], stride[-1], padding[-1], dilation[-1])
    down = ConvWindow(weight.shape[2], stride[0], padding[0], dilation[0]) if weight.dim() == 4 else ConvWindow(1)
    return down, across


def _method(weight: Tensor, windows: Windows, groups: int) -> ModuleType:
    return depthwise if weight.shape[:2] == (groups, 1) and depthwise.fits_in_registers(windows) else dense


def _planes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor.unsqueeze(2)


def _empty(like: Tensor, shape: list[int], memory_format: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)
