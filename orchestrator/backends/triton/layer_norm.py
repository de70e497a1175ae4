"""Layer normalisation, with each row in registers."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.common import (
    INTERPRETED,
    aligned,
    alignment,
    block_of,
    cdiv,
    collapse,
    implements,
    load,
    needs_wide_offsets,
    offsets,
    power_of_two,
    programs_to_fill,
    require,
    require_floats,
    warps_for,
)

_LONGEST_ROW = 16384


@triton.jit
def _at(row: tl.tensor, column: tl.tensor, sizes: tl.tuple, strides: tl.tuple, ALIGN: tl.constexpr) -> tl.tensor:
    """`sizes` and `strides` are each a pair: for the rows, and within a row."""
    return aligned(offsets(row, sizes[0], strides[0], 1), ALIGN) + offsets(column, sizes[1], strides[1], ALIGN)


@triton.jit
def _forward(
    xs: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor, means: tl.tensor, rstds: tl.tensor,
    rows: tl.tensor, length: tl.tensor, eps: tl.tensor, sizes: tl.tuple, strides: tl.tuple, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    length = aligned(length, ALIGN)
    row = block_of(tl.program_id(0), ROWS, WIDE)[:, None]
    column = tl.arange(0, BLOCK)[None, :].to(row.dtype)
    inside = (row < rows) & (column < length)
    x = load(xs + _at(row, column, sizes, strides, ALIGN), inside)
    scale = 1.0 if weight is None else load(weight + column, column < length)
    offset = 0.0 if bias is None else load(bias + column, column < length)
    mean = tl.sum(x, 1)[:, None] / length
    x = tl.where(inside, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / length + eps)
    tl.store(out + row * length + column, x * rstd * scale + offset, inside)
    tl.store(means + row, mean, row < rows)
    tl.store(rstds + row, rstd, row < rows)


@triton.jit
def _backward(
    xs: tl.tensor, grads: tl.tensor, out: tl.tensor, weight: tl.tensor, means: tl.tensor, rstds: tl.tensor,
    parts: tl.tensor, rows: tl.tensor, length: tl.tensor, sizes: tl.tuple, x_strides: tl.tuple, grad_strides: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every so many tiles of rows, and keeps its share of the parameters' gradients as it goes."""
    length = aligned(length, ALIGN)
    column = block_of(tl.program_id(0) * 0, BLOCK, WIDE)[None, :]
    scale = 1.0 if weight is None else load(weight + column, column < length)
    weight_sums, bias_sums = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    tile = tl.program_id(0)
    while tile < tl.cdiv(rows, ROWS):
        row = block_of(tile, ROWS, WIDE)[:, None]
        inside = (row < rows) & (column < length)
        x = load(xs + _at(row, column, sizes, x_strides, ALIGN), inside)
        grad = load(grads + _at(row, column, sizes, grad_strides, ALIGN), inside)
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


@triton.jit(do_not_specialize=["count"])
def _add_parts(
    parts: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor, count: tl.tensor, length: tl.tensor,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column, part = block_of(tl.program_id(0), BLOCK, False), tl.arange(0, PARTS)[:, None]
    at = parts + (part * 2 + tl.program_id(1)) * length + column[None, :]
    total = tl.sum(load(at, (part < count) & (column < length)[None, :]), 0)
    tl.store(grad_weight + column, total, (column < length) & (tl.program_id(1) == 0))
    tl.store(grad_bias + column, total, (column < length) & (tl.program_id(1) == 1))


def _plan(tensors: list[Tensor], rank: int, parameters: list[Tensor | None], tile: int) -> tuple[Any, ...]:
    require_floats(*tensors, *parameters)
    require(all(found is None or found.is_contiguous() for found in parameters), "strided parameters or statistics")
    shape = tensors[0].shape
    split = len(shape) - rank
    rows, length = math.prod(shape[:split]), math.prod(shape[split:])
    require(0 < length <= _LONGEST_ROW, f"rows that are empty, or longer than {_LONGEST_ROW}")
    (row_sizes, row_strides), (sizes, strides) = (
        collapse(shape[part], [tensor.stride()[part] for tensor in tensors])
        for part in (slice(split), slice(split, None))
    )
    outer = [step for found in row_strides for step in found] + [step for found in strides for step in found[1:]]
    together = all(found[0] == 1 for found in strides)
    block = power_of_two(length)
    # In a transposed tensor, neighbouring rows are what lies together in memory.
    tile = 32768 if INTERPRETED else tile if together else min(16 * block, 8192)
    tile_rows = max(1, tile // block)
    constants = {"ROWS": tile_rows, "BLOCK": block, "ALIGN": alignment(sizes[0], *outer) if together else 1}
    constants |= {
        "WIDE": needs_wide_offsets(*tensors),
        "num_warps": warps_for(tile_rows * block, 8 if rows < 1024 else 16),
    }
    return rows, length, (row_sizes, sizes), list(zip(row_strides, strides, strict=True)), constants


@implements("native_layer_norm")
def layer_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    rank = len(normalized_shape)
    rows, length, sizes, (strides,), constants = _plan([input], rank, [weight, bias], tile=1024)
    out = input.new_empty(input.shape)
    mean, rstd = (input.new_empty([*input.shape[:-rank], *[1] * rank], dtype=torch.float32) for _ in range(2))
    if rows:
        grid = (cdiv(rows, constants["ROWS"]),)
        _forward[grid](input, out, weight, bias, mean, rstd, rows, length, float(eps), sizes, strides, **constants)
    return out, mean, rstd


@implements("native_layer_norm_backward")
def layer_norm_backward(
    grad_out: Tensor, input: Tensor, normalized_shape: list[int], mean: Tensor, rstd: Tensor, weight: Tensor | None,
    bias: Tensor | None, output_mask: list[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    plan = _plan([input, grad_out], len(normalized_shape), [weight, mean, rstd], tile=2048)
    rows, length, sizes, strides, constants = plan
    programs = max(1, min(cdiv(rows, constants["ROWS"]), programs_to_fill(input.device) * 3 // 4, 512))
    out, parts = input.new_empty(input.shape), input.new_empty((programs, 2, length), dtype=torch.float32)
    sums = [(input if like is None else like).new_empty(normalized_shape) for like in (weight, bias)]
    _backward[(programs,)](input, grad_out, out, weight, mean, rstd, parts, rows, length, sizes, *strides, **constants)
    if any(output_mask[1:]):
        block = 256 if INTERPRETED else 8
        _add_parts[(cdiv(length, block), 2)](parts, *sums, programs, length, 64 if programs <= 64 else 512, block)
    return tuple(result if wanted else None for result, wanted in zip((out, *sums), output_mask, strict=True))
