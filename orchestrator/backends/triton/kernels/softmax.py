"""Softmax, log-softmax and their backward operators, along any dimension.

Rows that fit in registers are read once. Longer ones are read twice, the second time from L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib import tiling
from orchestrator.backends.triton.lib.addressing import MAX_NARROW, aligned, block_of, offsets
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    REGISTER_CAP,
    cdiv,
    clamped,
    implements,
    load,
    power_of_two,
    require_floats,
    warps_for,
)
from orchestrator.backends.triton.lib.tiling import Layout, tile_of

_LONGEST_IN_REGISTERS = 16384
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite start for maxima, as -inf - -inf would be NaN


@triton.jit
def _term(x: tl.tensor, y: tl.tensor, top: tl.tensor, LOG: tl.constexpr, BACKWARD: tl.constexpr) -> tl.tensor:
    return (x if LOG else x * y) if BACKWARD else tl.exp(x - top)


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


@triton.jit(do_not_specialize=["rows", "length"])
def _short_rows(
    out: tl.tensor, xs: tl.tensor, ys: tl.tensor, rows: tl.tensor, length: tl.tensor, walks: tl.tuple,
    LOG: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    PIECES: tl.constexpr, ACROSS: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A row is held as PIECES pieces of LANES, so that few threads share it and little of it is padding."""
    row, lane = block_of(tl.program_id(0), ROWS, WIDE), tl.arange(0, LANES)
    exists = (row < aligned(rows, ALIGN if ACROSS else 1))[:, None]
    in_last = (lane + (PIECES - 1) * LANES < aligned(length, 1 if ACROSS else ALIGN))[None, :]
    x: tl.tuple = ()
    y: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        column, inside = piece * LANES + lane, exists & in_last if piece == PIECES - 1 else exists
        value = load(tile_of(xs, row, column, walks[0]), inside)
        if BACKWARD:
            y += (load(tile_of(ys, row, column, walks[1]), inside),)
        elif piece == PIECES - 1:
            value = tl.where(in_last, value, -float("inf"))
        x += (value,)
    top = 0.0
    if not BACKWARD:
        y, top = x, x[0]
        for piece in tl.static_range(1, PIECES):
            top = tl.maximum(top, x[piece])
        top = tl.max(top, 1)[:, None]
    total = _term(x[0], y[0], top, LOG, BACKWARD)
    for piece in tl.static_range(1, PIECES):
        total += _term(x[piece], y[piece], top, LOG, BACKWARD)
    total = tl.sum(total, 1)[:, None]
    for piece in tl.static_range(PIECES):
        column, inside = piece * LANES + lane, exists & in_last if piece == PIECES - 1 else exists
        result = _finish(x[piece], y[piece], top, total, LOG, BACKWARD)
        tl.store(tile_of(out, row, column, walks[2]), result, inside)


@triton.jit
def _accumulate(
    xs: tl.tensor, ys: tl.tensor, inside: tl.tensor, top: tl.tensor, total: tl.tensor, LOG: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Folds a [lanes, 8] tile into each lane's running maximum and sum."""
    x = load(xs, inside)
    if BACKWARD:
        if not LOG:
            x *= load(ys, inside)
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
    x = load(xs, inside, True)
    y = load(ys, inside, True) if BACKWARD else x
    tl.store(out, _finish(x, y, top, total, LOG, BACKWARD), inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["length"])
def _long_rows(
    out: tl.tensor, xs: tl.tensor, ys: tl.tensor, length: tl.tensor, walks: tl.tuple, steps: tl.tuple,
    LOG: tl.constexpr, BACKWARD: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """`walks` finds the rows' starts, and is None where all three tensors are dense."""
    DENSE: tl.constexpr = walks is None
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
        body = length.to(tl.int64)
        tile = tile.to(tl.int64)
        out += offsets(row, walks[0])
        xs += offsets(row, walks[1])
        ys += offsets(row, walks[2])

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
    layout = tiling.layout_of([tensors[2], tensors[1], tensors[0]], [dim % tensors[0].dim()])
    rows, length, (y_walks, x_walks, out_walks) = layout.kept, layout.reduced, layout.walks
    if length > _LONGEST_IN_REGISTERS:
        steps = tuple(tensor.stride(dim) for tensor in tensors)
        dense = steps[0] == 1 and length <= MAX_NARROW and all(tensor.is_contiguous() for tensor in tensors)
        # The rows in progress at one time must fit in L2, so longer ones get wider programs.
        lanes = 4096 if length > (2**15 if backward else 2**16) else 2048
        starts = None if dense else (out_walks[0], x_walks[0], y_walks[0])
        options = {"num_warps": lanes // 128, "maxnreg": REGISTER_CAP}
        enqueue(_long_rows, (rows,))(*tensors, length, starts, steps, log, backward, lanes, **options)
        return out
    tile_rows, lanes, warps = _short_tile(layout, backward)
    tile = tile_rows, lanes, cdiv(length, lanes), layout.across, layout.vector, layout.wide
    walks = x_walks, y_walks, out_walks
    enqueue(_short_rows, (cdiv(rows, tile_rows),))(*tensors, rows, length, walks, log, backward, *tile, num_warps=warps)
    return out


def _short_tile(layout: Layout, backward: bool) -> tuple[int, int, int]:
    """Rows, lanes and warps."""
    length, vector = power_of_two(layout.reduced), layout.vector
    few = layout.kept * length <= 2**19  # then the time is latency, and rows are spread thin
    if INTERPRETED:
        return min(32768 // length, power_of_two(layout.kept)), max(length // 4, 1), 1
    if layout.across:  # neighbouring rows are what lies together in memory
        if length <= 8:
            return 128 * (1 if few else vector), 1, 4
        rows = clamped(8192 // length, 1, min(32, power_of_two(layout.kept)))
        return rows, length if backward or few else length // 8, max(warps_for(rows * length, 16 if few else 64), 4)
    # The fewer threads share a row, the less they exchange.
    if vector > 2:
        threads = length // (8 if backward or few else 16)
    else:
        threads = max(clamped(power_of_two(cdiv(layout.reduced, 6)), 4, 32), length // 16)
    threads = clamped(threads, 1, min(512 if backward or vector == 1 else 256, length // vector))
    warps = max(threads // 32, 8 if vector == 1 and threads <= 16 and not few else 4)
    return 32 * warps // threads, threads * vector, warps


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
