"""Cross-entropy of each token. Each pass reads the logits once, and reads none of a token that is padding.

Rows are cut into blocks, so that a few hundred tokens fill the GPU evenly. A second, small launch joins the blocks.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from orchestrator.backends.triton.kernels.fused.rows import address, needs_gradient, row_and_columns
from orchestrator.backends.triton.launch.cache import with_launch_cache
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.assertions import assert_in_range, is_in_range
from orchestrator.backends.triton.lib.common import (
    can_overlap,
    cdiv,
    let_next_start,
    load,
    power_of_two,
    require,
    require_floats,
    wait_for_previous,
    warps_for,
)

_PADDING = tl.constexpr(-100)
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # A finite floor for maxima, as -inf - -inf would be NaN.


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.exp`, which also gives results under 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _sum_blocks(
    parts: tl.tensor, logits: tl.tensor, targets: tl.tensor, strides: tl.tuple, length: tl.tensor,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves in `parts` each block's maximum, and its sum of exponentials relative to that."""
    let_next_start(OVERLAP)
    row, column = row_and_columns(tl.program_id(0), length, BLOCK)
    if tl.load(targets + row * strides[1][0]) != _PADDING:
        x = tl.load(address(logits, strides[0], row, column), column < length, -float("inf")).to(tl.float32)
        top = tl.maximum(tl.max(x, 0), _LOWEST)
        part = parts + 2 * tl.program_id(0).to(tl.int64)
        tl.store(part, top)
        tl.store(part + 1, tl.sum(_exp(x - top), 0))


@triton.jit
def _join_blocks(
    losses: tl.tensor, statistics: tl.tensor, parts: tl.tensor, logits: tl.tensor, targets: tl.tensor,
    strides: tl.tuple, length: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The maximum and the logarithm stay apart in `statistics`, since their sum would lose digits of large logits."""
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    target = tl.load(targets + row * strides[1][0])
    exists = is_in_range(target, length)
    chosen = load(address(logits, strides[0], row, target), exists)
    wait_for_previous(OVERLAP)
    part, summed = parts + 2 * (row * blocks + block), (block < blocks) & (target != _PADDING)
    tops, totals = tl.load(part, summed, _LOWEST), tl.load(part + 1, summed, 0.0)
    top = tl.max(tops, 0)
    log_total = tl.log(tl.sum(tl.fma(totals, _exp(tops - top), 0.0), 0))
    tl.store(losses + row, tl.where(target == _PADDING, 0.0, top - chosen + log_total))
    tl.store(statistics + 2 * row, top)
    tl.store(statistics + 2 * row + 1, log_total)
    assert_in_range(exists | (target == _PADDING))


@triton.jit
def _backward(
    out: tl.tensor, statistics: tl.tensor, logits: tl.tensor, targets: tl.tensor, grads: tl.tensor, strides: tl.tuple,
    length: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A loss's backward pass follows its forward pass at once, so the last rows are still in L2. They go first.
    row, column = row_and_columns(tl.num_programs(0) - 1 - tl.program_id(0), length, BLOCK)
    target, grad = tl.load(targets + row * strides[1][0]), tl.load(grads + row * strides[2][0]).to(tl.float32)
    top, log_total = tl.load(statistics + 2 * row), tl.load(statistics + 2 * row + 1)
    counts = target != _PADDING
    x = load(address(logits, strides[0], row, column), (column < length) & counts)
    probability = _exp(x - top - log_total)
    result = tl.where(column == target, probability - 1, probability) * grad
    tl.store(out + row * length + column, tl.where(counts, result, 0.0), column < length)


def _block(length: int, backward: bool) -> tuple[int, int]:
    """Elements and warps. Forward, a thread takes many elements, so that the threads have little to exchange."""
    block = min(power_of_two(length), 2048 if backward else 4096)
    return block, warps_for(block, 16 if backward else 64)


@with_launch_cache
def forward(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The losses, and what the backward pass needs."""
    require_floats(logits)
    require(logits.dim() == 2 and logits.shape[1], "logits other than [tokens, vocabulary]")
    require(target.dtype is torch.int64 and target.shape == logits.shape[:1], "other than an i64 target for each token")
    rows, length = logits.shape
    block, warps = _block(length, backward=False)
    blocks, strides, overlap = cdiv(length, block), (logits.stride(), target.stride()), can_overlap(logits.device)
    losses, statistics = logits.new_empty(rows), logits.new_empty((rows, 2), dtype=torch.float32)
    if rows:
        parts = logits.new_empty((rows, blocks, 2), dtype=torch.float32)
        enqueue(_sum_blocks, (rows * blocks,))(parts, logits, target, strides, length, block, overlap, num_warps=warps)
        enqueue(_join_blocks, (rows,))(
            losses, statistics, parts, logits, target, strides, length, blocks, power_of_two(blocks), overlap,
            num_warps=warps_for(power_of_two(blocks), 8), launch_pdl=overlap,
        )  # fmt: skip
    return losses, statistics


@with_launch_cache
def backward(logits: Tensor, target: Tensor, statistics: Tensor, grad: Tensor) -> Tensor:
    rows, length = logits.shape
    block, warps = _block(length, backward=True)
    out = logits.new_empty(logits.shape)
    if rows:
        grid, strides = (rows * cdiv(length, block),), (logits.stride(), target.stride(), grad.stride())
        enqueue(_backward, grid)(out, statistics, logits, target, grad, strides, length, block, num_warps=warps)
    return out


class _CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        losses, statistics = forward(logits, target)
        ctx.save_for_backward(logits, target, statistics)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return backward(*ctx.saved_tensors, grad), None


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return _CrossEntropy.apply(logits, target) if needs_gradient(logits) else forward(logits, target)[0]
