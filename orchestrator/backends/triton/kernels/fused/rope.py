"""Rotary position embedding of queries and keys, in one launch. The backward pass is the opposite rotation."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from orchestrator.backends.triton.kernels.fused.rows import address, needs_gradient, require_one_float_type
from orchestrator.backends.triton.launch.cache import with_launch_cache
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.common import cdiv, load, power_of_two, require, warps_for

_LARGEST_HEAD = 1024


@triton.jit
def _rotate_heads(
    out: tl.tensor, xs: tl.tensor, strides: tl.tuple, angles: tl.tuple, token: tl.tensor, head: tl.tensor,
    column: tl.tensor, tokens: tl.tensor, heads: tl.tensor, BACKWARD: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """`angles` points at the cosines and the sines. The tables hold each twice, so their first halves are enough."""
    inside = (token < tokens) & (head < heads) & (column < HALF)
    source = xs + token * strides[0] + head * strides[1]
    first, second = load(source + column * strides[2], inside), load(source + (column + HALF) * strides[2], inside)
    cos, sin = load(angles[0], inside), load(angles[1], inside)
    if BACKWARD:
        sin = -sin
    target = out + (token * heads + head) * (2 * HALF) + column
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["tokens", "q_heads", "k_heads"])
def _rotate(
    q_out: tl.tensor, k_out: tl.tensor, qs: tl.tensor, ks: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    strides: tl.tuple, tokens: tl.tensor, q_heads: tl.tensor, k_heads: tl.tensor, BACKWARD: tl.constexpr,
    HALF: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one group of heads, of either tensor. Its neighbours take the same tokens, and so the angles."""
    q_groups = tl.cdiv(q_heads, HEADS)
    groups = q_groups + tl.cdiv(k_heads, HEADS)
    group = tl.program_id(0) % groups
    line, column = tl.arange(0, TOKENS * HEADS)[:, None], tl.arange(0, BLOCK)[None, :].to(tl.int64)
    token = (tl.program_id(0) // groups).to(tl.int64) * TOKENS + line // HEADS
    head = (group * HEADS + line % HEADS).to(tl.int64)
    angles = address(cosines, strides[2], token, column), address(sines, strides[3], token, column)
    if group < q_groups:
        _rotate_heads(q_out, qs, strides[0], angles, token, head, column, tokens, q_heads, BACKWARD, HALF)
    else:
        k_head = head - q_groups * HEADS
        _rotate_heads(k_out, ks, strides[1], angles, token, k_head, column, tokens, k_heads, BACKWARD, HALF)


def _tile(fewest_heads: int, block: int) -> tuple[int, int, int]:
    """Tokens, heads and warps: two 16-byte accesses for each thread and half of a head."""
    lines = 2048 // block
    heads = min(power_of_two(fewest_heads), lines)
    return lines // heads, heads, warps_for(lines * block, 16)


@with_launch_cache
def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    require_one_float_type(q, k, cos, sin)
    require(q.dim() == k.dim() == 3, "other than [tokens, heads, head_dim]")
    (tokens, q_heads, head_dim), k_heads = q.shape, k.shape[1]
    require(k.shape[::2] == cos.shape == sin.shape == (tokens, head_dim), "tensors that differ in tokens or head_dim")
    require(head_dim % 2 == 0 and head_dim <= _LARGEST_HEAD, f"a head_dim that is odd, or over {_LARGEST_HEAD}")
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    if q.numel() or k.numel():
        block = power_of_two(head_dim // 2)
        tile_tokens, tile_heads, warps = _tile(min(q_heads, k_heads), block)
        grid = (cdiv(tokens, tile_tokens) * (cdiv(q_heads, tile_heads) + cdiv(k_heads, tile_heads)),)
        strides = q.stride(), k.stride(), cos.stride(), sin.stride()
        constants = backward, head_dim // 2, tile_tokens, tile_heads, block
        enqueue(_rotate, grid)(
            q_out, k_out, q, k, cos, sin, strides, tokens, q_heads, k_heads, *constants, num_warps=warps
        )
    return q_out, k_out


class _Rope(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return rotate(q, k, cos, sin, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        return *rotate(q_grad, k_grad, *ctx.saved_tensors, True), None, None


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    require(not needs_gradient(cos, sin), "tables that need a gradient")
    return _Rope.apply(q, k, cos, sin) if needs_gradient(q, k) else rotate(q, k, cos, sin, False)
