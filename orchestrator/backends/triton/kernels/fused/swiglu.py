"""SwiGLU. The backward pass computes the sigmoid again, which costs less than storing it."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from orchestrator.backends.triton.kernels.fused.rows import (
    address,
    needs_gradient,
    require_one_float_type,
    row_and_columns,
)
from orchestrator.backends.triton.launch.cache import with_launch_cache
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.common import cdiv, load, require


@triton.jit
def _forward(
    out: tl.tensor, gates: tl.tensor, ups: tl.tensor, strides: tl.tuple, length: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_and_columns(tl.program_id(0), length, BLOCK)
    inside = column < length
    gate = load(address(gates, strides[0], row, column), inside)
    up = load(address(ups, strides[1], row, column), inside)
    tl.store(out + row * length + column, gate / (1 + tl.exp(-gate)) * up, inside)


@triton.jit
def _backward(
    gate_grads: tl.tensor, up_grads: tl.tensor, gates: tl.tensor, ups: tl.tensor, grads: tl.tensor, strides: tl.tuple,
    length: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_and_columns(tl.program_id(0), length, BLOCK)
    inside = column < length
    gate = load(address(gates, strides[0], row, column), inside)
    up = load(address(ups, strides[1], row, column), inside)
    grad = load(address(grads, strides[2], row, column), inside)
    sigmoid = 1 / (1 + tl.exp(-gate))
    tl.store(gate_grads + row * length + column, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(up_grads + row * length + column, grad * (gate * sigmoid), inside)


def _block() -> tuple[int, int]:
    """Elements and warps: one 16-byte access for each thread and tensor."""
    return 1024, 4


@with_launch_cache
def forward(gate: Tensor, up: Tensor) -> Tensor:
    require_one_float_type(gate, up)
    require(gate.dim() == 2 and gate.shape == up.shape, "other than two matrices of one shape")
    (rows, length), (block, warps) = gate.shape, _block()
    out = gate.new_empty(gate.shape)
    if out.numel():
        grid = (rows * cdiv(length, block),)
        enqueue(_forward, grid)(out, gate, up, (gate.stride(), up.stride()), length, block, num_warps=warps)
    return out


@with_launch_cache
def backward(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    (rows, length), (block, warps) = gate.shape, _block()
    gate_grad, up_grad = gate.new_empty(gate.shape), up.new_empty(up.shape)
    if grad.numel():
        grid, strides = (rows * cdiv(length, block),), (gate.stride(), up.stride(), grad.stride())
        enqueue(_backward, grid)(gate_grad, up_grad, gate, up, grad, strides, length, block, num_warps=warps)
    return gate_grad, up_grad


class _SwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return forward(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return backward(*ctx.saved_tensors, grad)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up) if needs_gradient(gate, up) else forward(gate, up)
