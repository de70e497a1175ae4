"""Softmax, log-softmax and their backward operators, along any dimension.

Rows that fit in registers are read once. Longer ones are read twice, the second time from L2.
"""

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
    needs_wide_offsets,
    offsets,
    power_of_two,
    require_floats,
    warps_for,
)

_LONGEST_IN_REGISTERS = 16384
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite start for maxima, as -inf - -inf would be NaN


@triton.jit
def _finish(
    x: tl.tensor, y: tl.tensor, top: tl.tensor, total: tl.tensor, LOG: tl.constexpr, BACKWARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Forward, `x` is the input. Backward, it is the gradient and `y` is the forward output."""
    if BACKWARD:
        result = x - tl.exp(y) * total if LOG else y * (x - total)
    else:
        result = x - top - tl.log(total) if LOG else tl.exp(x - top) * (1 / total)
    return result


@triton.jit
def _short_rows(
    out: tl.tensor, xs: tl.tensor, ys: tl.tensor, rows: tl.tensor, length: tl.tensor, sizes: tl.tuple,
    strides: tl.tuple, steps: tl.tuple, LOG: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = block_of(tl.program_id(0), ROWS, WIDE)[:, None]
    column = tl.arange(0, BLOCK)[None, :].to(row.dtype)
    length = aligned(length, ALIGN)
    inside = (row < rows) & (column < length)
    x = tl.load(xs + aligned(offsets(row, sizes, strides[1], 1), ALIGN) + column * steps[1], inside, 0.0).to(tl.float32)
    if BACKWARD:
        y = tl.load(ys + aligned(offsets(row, sizes, strides[2], 1), ALIGN) + column * steps[2], inside, 0.0).to(
            tl.float32
        )
        result = _finish(x, y, 0.0, tl.sum(x if LOG else x * y, 1)[:, None], LOG, BACKWARD)
    else:
        x = tl.where(column < length, x, -float("inf"))
        top = tl.max(x, 1)[:, None]
        result = _finish(x, x, top, tl.sum(tl.exp(x - top), 1)[:, None], LOG, BACKWARD)
    tl.store(out + aligned(offsets(row, sizes, strides[0], 1), ALIGN) + column * steps[0], result, inside)


@triton.jit
def _accumulate(
    xs: tl.tensor, ys: tl.tensor, inside: tl.tensor, top: tl.tensor, total: tl.tensor, LOG: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Folds a [lanes, 8] tile into each lane's running maximum and sum."""
    x = tl.load(xs, inside, 0.0, eviction_policy="evict_last").to(tl.float32)
    if BACKWARD:
        if not LOG:
            x *= tl.load(ys, inside, 0.0, eviction_policy="evict_last").to(tl.float32)
        total += tl.sum(x, 1)
    else:
        x = tl.where(inside, x, -float("inf"))
        higher = tl.maximum(top, tl.max(x, 1))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher[:, None]), 1)
        top = higher
    return top, total


@triton.jit
def _write(
    out: tl.tensor, xs: tl.tensor, ys: tl.tensor, inside: tl.tensor, top: tl.tensor, total: tl.tensor,
    LOG: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    x = tl.load(xs, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
    y = tl.load(ys, inside, 0.0, eviction_policy="evict_first").to(tl.float32) if BACKWARD else x
    tl.store(out, _finish(x, y, top, total, LOG, BACKWARD), inside, eviction_policy="evict_first")


@triton.jit
def _long_rows(
    out: tl.tensor, xs: tl.tensor, ys: tl.tensor, length: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    steps: tl.tuple, LOG: tl.constexpr, BACKWARD: tl.constexpr, DENSE: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    if DENSE:
        # A row of odd length starts unaligned. Its body, between multiples of 8 elements, takes 16-byte accesses,
        # and up to 7 elements on each side are done apart.
        first = row * length
        start = (first + 7) // 8 * 8
        body = ((first + length) // 8 * 8 - start).to(tl.int32)
        edge = tl.arange(0, 2)[:, None] * (start - first + body).to(tl.int32) + tl.arange(0, 8)[None, :]
        on_edge = tl.where(tl.arange(0, 2)[:, None] == 0, edge < start - first, edge < length)
        edge_out, edge_xs, edge_ys = out + first + edge, xs + first + edge, ys + first + edge
        out, xs, ys = out + start, xs + start, ys + start
    else:
        body = length
        tile = tile.to(tl.int64)
        out += offsets(row, sizes, strides[0], 1)
        xs += offsets(row, sizes, strides[1], 1)
        ys += offsets(row, sizes, strides[2], 1)

    tops, totals = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    done = body * 0
    while done < body:
        at = tl.multiple_of(done, 8) + tile
        tops, totals = _accumulate(xs + at * steps[1], ys + at * steps[2], at < body, tops, totals, LOG, BACKWARD)
        done += LANES * 8
    top = tl.max(tops, 0)
    total = tl.sum(totals if BACKWARD else totals * tl.exp(tops - top), 0)
    if DENSE:
        seed = tl.zeros([2], tl.float32)
        edge_tops, edge_totals = _accumulate(edge_xs, edge_ys, on_edge, seed + top, seed, LOG, BACKWARD)
        if BACKWARD:
            total += tl.sum(edge_totals, 0)
        else:
            higher = tl.max(edge_tops, 0)
            total = total * tl.exp(top - higher) + tl.sum(edge_totals * tl.exp(edge_tops - higher), 0)
            top = higher
        _write(edge_out, edge_xs, edge_ys, on_edge, top, total, LOG, BACKWARD)
    while done > 0:  # backwards, since what was read last is likeliest to be in L2 still
        done -= LANES * 8
        at = tl.multiple_of(done, 8) + tile
        _write(out + at * steps[0], xs + at * steps[1], ys + at * steps[2], at < body, top, total, LOG, BACKWARD)


def _launch(x: Tensor, y: Tensor | None, dim: int, dtype: torch.dtype, log: bool) -> Tensor:
    require_floats(x, y)
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    if not out.numel():
        return out
    backward = y is not None
    tensors = [tensor if tensor.dim() else tensor.view(1) for tensor in (out, x, x if y is None else y)]
    shape = list(tensors[0].shape)
    length = shape[dim]
    shape[dim] = 1
    rows = out.numel() // length
    sizes, strides = collapse(shape, [tensor.stride() for tensor in tensors])
    steps = tuple(tensor.stride(dim) for tensor in tensors)
    if length > _LONGEST_IN_REGISTERS:
        dense = steps[0] == 1 and length < 2**31 - 2**20 and all(tensor.is_contiguous() for tensor in tensors)
        lanes = 1024 if length > 24576 else 512
        _long_rows[(rows,)](*tensors, length, sizes, strides, steps, log, backward, dense, lanes, num_warps=lanes // 32)
        return out
    block = power_of_two(length)
    align = alignment(length, *(step for found in strides for step in found)) if set(steps) == {1} else 1
    # With few rows the time is latency, so they are spread thin. Along an outer dimension, neighbouring rows are what
    # lies together in memory.
    per_thread = 4 if out.numel() < 2**19 else 16
    tile = 32768 if INTERPRETED else min(8192, 32 * block) if steps[1] != 1 and length > 1 else 64 * per_thread
    tile_rows = max(1, min(tile // block, power_of_two(rows)))
    arguments = (
        rows,
        length,
        sizes,
        strides,
        steps,
        log,
        backward,
        tile_rows,
        block,
        align,
        needs_wide_offsets(*tensors),
    )
    _short_rows[(cdiv(rows, tile_rows),)](*tensors, *arguments, num_warps=warps_for(tile_rows * block, per_thread))
    return out


@implements("_softmax")
def softmax(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _launch(self, None, dim, torch.float32 if half_to_float else self.dtype, log=False)


@implements("_log_softmax")
def log_softmax(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _launch(self, None, dim, torch.float32 if half_to_float else self.dtype, log=True)


@implements("_log_softmax_backward_data")
def log_softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return _launch(grad_output, output, dim, input_dtype, log=True)


@implements("_softmax_backward_data")
def softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return _launch(grad_output, output, dim, input_dtype, log=False)
