"""Layer normalisation, with each row in registers."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.reduction import add_parts
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    aligned,
    alignment,
    block_of,
    blocks_in,
    collapse,
    needs_wide_offsets,
    offsets,
    walk_along,
)
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    can_overlap,
    cdiv,
    implements,
    let_next_start,
    load,
    multiprocessors,
    power_of_two,
    require,
    require_floats,
    warps_for,
)

_LONGEST_ROW = 16384


@triton.jit
def _at(row: tl.tensor, column: tl.tensor, walks: tl.tuple) -> tl.tensor:
    return offsets(row, walks[0]) + offsets(column, walks[1])


@triton.jit(do_not_specialize=["rows", "length"])
def _forward(
    xs: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor, means: tl.tensor, rstds: tl.tensor,
    rows: tl.tensor, length: tl.tensor, eps: tl.tensor, walks: tl.tuple, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    length = aligned(length, ALIGN)
    row = block_of(tl.program_id(0), ROWS, WIDE)[:, None]
    column = tl.arange(0, BLOCK)[None, :].to(row.dtype)
    inside = (row < rows) & (column < length)
    x = load(xs + _at(row, column, walks), inside)
    scale = 1.0 if weight is None else load(weight + column, column < length)
    offset = 0.0 if bias is None else load(bias + column, column < length)
    mean = tl.sum(x, 1)[:, None] / length
    x = tl.where(inside, x - mean, 0.0)
    # A plain product would be fused into the sum's first addition. The threads of a row would then round differently,
    # and race to hand their values to the store below.
    rstd = tl.rsqrt(tl.sum(tl.fma(x, x, 0.0), 1)[:, None] / length + eps)
    tl.store(out + row * length + column, x * rstd * scale + offset, inside)
    tl.store(means + row, mean, row < rows)
    tl.store(rstds + row, rstd, row < rows)


@triton.jit(do_not_specialize=["rows", "length"])
def _backward(
    xs: tl.tensor, grads: tl.tensor, out: tl.tensor, weight: tl.tensor, means: tl.tensor, rstds: tl.tensor,
    parts: tl.tensor, rows: tl.tensor, length: tl.tensor, x_walks: tl.tuple, grad_walks: tl.tuple,
    OVERLAP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every so many tiles of rows, and keeps its share of the parameters' gradients as it goes."""
    let_next_start(OVERLAP)
    length = aligned(length, ALIGN)
    column = block_of(tl.program_id(0) * 0, BLOCK, WIDE)[None, :]
    scale = 1.0 if weight is None else load(weight + column, column < length)
    weight_sums, bias_sums = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    tile = tl.program_id(0)
    while tile < blocks_in(rows, ROWS):
        row = block_of(tile, ROWS, WIDE)[:, None]
        inside = (row < rows) & (column < length)
        x = load(xs + _at(row, column, x_walks), inside)
        grad = load(grads + _at(row, column, grad_walks), inside)
        rstd = load(rstds + row, row < rows)
        x = (x - load(means + row, row < rows)) * rstd
        weight_sums, bias_sums = weight_sums + grad * x, bias_sums + grad
        grad *= scale
        correction = (tl.sum(grad, 1)[:, None] + x * tl.sum(grad * x, 1)[:, None]) * (1 / length)
        tl.store(out + row * length + column, (grad - correction) * rstd, inside)
        tile += tl.num_programs(0)
    at = parts + tl.program_id(0) * 2 * length + column
    tl.store(at, tl.sum(weight_sums, 0)[None, :], column < length)
    tl.store(at + length, tl.sum(bias_sums, 0)[None, :], column < length)


def _tile(rows: int, block: int, together: bool, backward: bool) -> tuple[int, int, int]:
    """Rows, warps, and for the backward operator the programs on each multiprocessor."""
    if INTERPRETED:
        return 32768 // block, 1, 2
    if not together:  # most often transposed, so that neighbouring rows share cache lines
        tile, per_thread, crowd = 4096, 32, 2
    elif backward and block >= 512:
        tile, per_thread, crowd = 4096 if rows * block > 2**21 or block > 512 else 2048, 32, 2
    else:
        tile, per_thread, crowd = 1024, 8 if rows < 1024 else 16, 7
    tile_rows = max(tile // block, 1)
    return tile_rows, warps_for(tile_rows * block, per_thread), crowd


def _prepare(tensors: list[Tensor], rank: int, parameters: list[Tensor | None]) -> tuple[Any, ...]:
    require_floats(*tensors, *parameters)
    require(all(found is None or found.is_contiguous() for found in parameters), "strided parameters or statistics")
    shape = tensors[0].shape
    split = len(shape) - rank
    rows, length = math.prod(shape[:split]), math.prod(shape[split:])
    require(0 < length <= _LONGEST_ROW, f"rows that are empty, or longer than {_LONGEST_ROW}")
    together = all(collapse(shape[split:], [tensor.stride()[split:]])[1][0][0] == 1 for tensor in tensors)
    block, align, wide = power_of_two(length), alignment(length), needs_wide_offsets(*tensors)
    tile_rows, warps, crowd = _tile(rows, block, together, backward=len(tensors) > 1)
    parts = range(split), range(split, len(shape))
    walks = [tuple(walk_along(tensor, dims, wide, align) for dims in parts) for tensor in tensors]
    constants = {"ROWS": tile_rows, "BLOCK": block, "ALIGN": align, "WIDE": wide, "num_warps": warps}
    return rows, length, walks, crowd, constants


@implements("native_layer_norm")
def layer_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    rank = len(normalized_shape)
    rows, length, (walks,), _, constants = _prepare([input], rank, [weight, bias])
    out = input.new_empty(input.shape)
    mean, rstd = (input.new_empty([*input.shape[:-rank], *[1] * rank], dtype=torch.float32) for _ in range(2))
    if rows:
        grid = (cdiv(rows, constants["ROWS"]),)
        enqueue(_forward, grid)(input, out, weight, bias, mean, rstd, rows, length, float(eps), walks, **constants)
    return out, mean, rstd


@implements("native_layer_norm_backward")
def layer_norm_backward(
    grad_out: Tensor, input: Tensor, normalized_shape: list[int], mean: Tensor, rstd: Tensor, weight: Tensor | None,
    bias: Tensor | None, output_mask: list[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    rows, length, walks, crowd, constants = _prepare([input, grad_out], len(normalized_shape), [weight, mean, rstd])
    programs = max(1, min(cdiv(rows, constants["ROWS"]), crowd * multiprocessors(input.device)))
    out, parts = input.new_empty(input.shape), input.new_empty((programs, 2, length), dtype=torch.float32)
    sums = [(input if like is None else like).new_empty(normalized_shape) for like in (weight, bias)]
    overlap = can_overlap(input.device)
    enqueue(_backward, (programs,))(
        input, grad_out, out, weight, mean, rstd, parts, rows, length, *walks, overlap, **constants
    )
    if any(output_mask[1:]):
        add_parts(parts, *sums)
    return tuple(result if wanted else None for result, wanted in zip((out, *sums), output_mask, strict=True))
