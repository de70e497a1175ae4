"""The residual addition and RMSNorm, with each row in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from orchestrator.backends.triton.kernels.fused.rows import address, needs_gradient, require_one_float_type
from orchestrator.backends.triton.kernels.reduction import add_parts
from orchestrator.backends.triton.launch.cache import with_launch_cache
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.common import (
    can_overlap,
    cdiv,
    clamped,
    let_next_start,
    load,
    multiprocessors,
    power_of_two,
    require,
    warps_for,
)

_LONGEST_ROW = 16384


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A plain product would be fused into the sum's first addition, and a row's threads would round differently."""
    return tl.sum(tl.fma(a, b, 0.0), 0)


@triton.jit
def _forward(
    out: tl.tensor, totals: tl.tensor, rstds: tl.tensor, xs: tl.tensor, residuals: tl.tensor, weights: tl.tensor,
    strides: tl.tuple, length: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < length
    x = load(address(xs, strides[0], row, column), inside)
    residual = load(address(residuals, strides[1], row, column), inside)
    weight = load(weights + column.to(tl.int64) * strides[2][0], inside)
    rounded = (x + residual).to(totals.dtype.element_ty)  # The backward pass will see the sum as it is stored.
    tl.store(totals + row * length + column, rounded, inside)
    total = rounded.to(tl.float32)
    rstd = tl.rsqrt(_dot(total, total) / length + eps)
    tl.store(out + row * length + column, total * rstd * weight, inside)
    tl.store(rstds + row, rstd)


@triton.jit
def _fetch(
    tensors: tl.tuple, strides: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """A row of each tensor. Converting it to f32 here would wait for the loads."""
    found = ()
    for at in tl.static_range(len(tensors)):
        found += (tl.load(address(tensors[at], strides[at], row, column), inside, 0.0),)  # type: ignore[assignment]
    return found


@triton.jit(do_not_specialize=["rows"])
def _backward(
    out: tl.tensor, parts: tl.tensor, rstds: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor,
    tensors: tl.tuple, strides: tl.tuple, rows: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every so many rows, and keeps its share of the weight's gradient as it goes.

    `tensors` are the sum, the output's gradient and, if there is one, the sum's gradient.
    """
    let_next_start(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < length
    current, rstd = _fetch(tensors, strides, row, column, inside & (row < rows)), load(rstds + row, row < rows)
    weight = load(weights + column.to(tl.int64) * weight_stride, inside)
    weight_grad = tl.zeros([BLOCK], tl.float32)
    while row < rows:
        # Too few programs run to hide each other's waiting, so the next row is on its way during this one's arithmetic.
        next_row = row + tl.num_programs(0)
        upcoming = _fetch(tensors, strides, next_row, column, inside & (next_row < rows))
        next_rstd = load(rstds + next_row, next_row < rows)
        normalised, grad = current[0].to(tl.float32) * rstd, current[1].to(tl.float32)
        weight_grad += grad * normalised
        grad *= weight
        result = (grad - normalised * (_dot(grad, normalised) / length)) * rstd
        if len(tensors) == 3:
            result += current[2].to(tl.float32)
        tl.store(out + row * length + column, result, inside)
        row, current, rstd = next_row, upcoming, next_rstd
    tl.store(parts + tl.program_id(0) * length + column, weight_grad, inside)


def _forward_warps(block: int) -> int:
    return warps_for(block, 32)


def _backward_crowd(rows: int, block: int) -> tuple[int, int]:
    """Warps, and programs on each multiprocessor. Each program leaves a row of sums, which few rows do not repay."""
    return warps_for(block, 16), clamped((8192 if rows > 2048 else 4096) // block, 1, 8)


@with_launch_cache
def forward(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The two results, and each row's reciprocal root mean square."""
    require_one_float_type(x, residual, weight)
    require(x.dim() == 2 and x.shape == residual.shape and weight.shape == x.shape[1:], "other than [tokens, hidden]")
    rows, length = x.shape
    require(0 < length <= _LONGEST_ROW, f"rows that are empty, or longer than {_LONGEST_ROW}")
    out, total, rstd = x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(rows, dtype=torch.float32)
    if rows:
        block, strides = power_of_two(length), (x.stride(), residual.stride(), weight.stride())
        enqueue(_forward, (rows,))(
            out, total, rstd, x, residual, weight, strides, length, float(eps), block, num_warps=_forward_warps(block)
        )
    return out, total, rstd


@with_launch_cache
def backward(
    total: Tensor, weight: Tensor, rstd: Tensor, out_grad: Tensor, total_grad: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradient that both terms of the sum get, and the weight's."""
    rows, length = total.shape
    block = power_of_two(length)
    warps, crowd = _backward_crowd(rows, block)
    rows_for_each = cdiv(rows, crowd * multiprocessors(total.device))
    programs = cdiv(rows, rows_for_each) if rows else 1
    grad, weight_grad = total.new_empty(total.shape), weight.new_empty(length)
    parts = total.new_empty((programs, 1, length), dtype=torch.float32)
    tensors = (total, out_grad) if total_grad is None else (total, out_grad, total_grad)
    strides, overlap = tuple(tensor.stride() for tensor in tensors), can_overlap(total.device)
    enqueue(_backward, (programs,))(
        grad, parts, rstd, weight, weight.stride(0), tensors, strides, rows, length, block, overlap, num_warps=warps
    )
    add_parts(parts, weight_grad)
    return grad, weight_grad


class _AddRMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, total, rstd = forward(x, residual, weight, eps)
        ctx.save_for_backward(total, weight, rstd)
        ctx.set_materialize_grads(False)  # An unused output's gradient is then None, not a tensor filled with zeros.
        return out, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor | None, total_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if out_grad is None:
            return total_grad, total_grad, None, None
        grad, weight_grad = backward(*ctx.saved_tensors, out_grad, total_grad)
        return grad, grad, weight_grad, None


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    if needs_gradient(x, residual, weight):
        return _AddRMSNorm.apply(x, residual, weight, eps)
    return forward(x, residual, weight, eps)[:2]
