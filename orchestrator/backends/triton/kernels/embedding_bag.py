"""Embedding bags: the sum, mean or maximum of the rows that each stretch of indices names."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    aligned,
    alignment,
    block_of,
    divisor,
    needs_wide_offsets,
    offsets,
    quotient,
    walk_along,
)
from orchestrator.backends.triton.lib.assertions import assert_in_range, is_in_range
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    REGISTER_CAP,
    cdiv,
    clamped,
    implements,
    load,
    power_of_two,
    require,
    require_floats,
)
from orchestrator.backends.triton.lib.lookup import flat_walk, require_indices

SUM, MEAN, MAX = range(3)  # The modes, as aten numbers them.


@triton.jit
def _rows_of(sample: tl.tensor, end: tl.tensor, indices: tl.tensor, index_walk: tl.tuple) -> tl.tensor:
    return tl.load(indices + offsets(sample, index_walk), sample < end, -1)


@triton.jit
def _read_rows(
    sample: tl.tensor, end: tl.tensor, column: tl.tensor, in_width: tl.tensor, indices: tl.tensor, index_walk: tl.tuple,
    table: tl.tensor, rows: tl.tensor, padding: tl.tensor, row_walk: tl.tuple, column_walk: tl.tuple,
    PADDED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The table's values for these samples, with 0 for padding and past the `end`, and which samples count."""
    row = _rows_of(sample, end, indices, index_walk)
    counts = sample < end
    if PADDED:
        counts &= row != padding
    at = offsets(row.to(sample.dtype), row_walk) + offsets(column, column_walk)
    return load(table + at, counts & is_in_range(row, rows) & in_width), counts


@triton.jit
def _bag_sum(
    start: tl.tensor, end: tl.tensor, column: tl.tensor, in_width: tl.tensor, source: tl.tuple, weights: tl.tensor,
    weight_walk: tl.tuple, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sum, and the bag's size. Each turn of the loop has DEPTH tiles of ROWS samples under way."""
    total = tl.zeros([ROWS, column.shape[0]], tl.float32)
    size = tl.zeros([ROWS, 1], start.dtype)
    while start < end:
        for tile in tl.static_range(DEPTH):
            sample = (start + tile * ROWS + tl.arange(0, ROWS))[:, None]
            values, counts = _read_rows(sample, end, column[None, :], in_width[None, :], *source)
            scale = 1.0 if weights is None else load(weights + offsets(sample, weight_walk), sample < end)
            total += values * scale
            size += counts.to(size.dtype)
        start += DEPTH * ROWS
    return tl.sum(total, 0), tl.sum(size)


@triton.jit
def _bag_max(
    start: tl.tensor, end: tl.tensor, column: tl.tensor, in_width: tl.tensor, source: tl.tuple, ROWS: tl.constexpr
) -> tl.tuple:
    """The maximum, the first sample that has it, and the bag's size. As in eager, only the first sample's NaN wins."""
    best = tl.full([ROWS, column.shape[0]], float("-inf"), tl.float32)
    best_sample = tl.zeros(best.shape, start.dtype) + end
    size = tl.zeros([ROWS, 1], start.dtype)
    first = size + end
    while start < end:
        sample = (start + tl.arange(0, ROWS))[:, None]
        values, counts = _read_rows(sample, end, column[None, :], in_width[None, :], *source)
        better = counts & (values > best)
        best, best_sample = tl.where(better, values, best), tl.where(better, sample, best_sample)
        first = tl.minimum(first, tl.where(counts, sample, end))
        size += counts.to(size.dtype)
        start += ROWS
    top = tl.max(best, 0)
    winner = tl.min(tl.where(best == top[None, :], best_sample, end), 0)
    leader = tl.zeros_like(winner) + tl.min(first)
    leading, _ = _read_rows(leader, end, column, in_width, *source)
    leads = (leading != leading) | (winner == end)
    return tl.where(leads, leading, top), tl.where(leads, leader, winner), tl.sum(size)


@triton.jit(do_not_specialize=["count", "bags", "width", "across", "checkers"])
def _bags(
    out: tl.tensor, offset2bag: tl.tensor, bag_size: tl.tensor, max_indices: tl.tensor, source: tl.tuple,
    starts: tl.tensor, start_walk: tl.tuple, weights: tl.tensor, weight_walk: tl.tuple, count: tl.tensor,
    bags: tl.tensor, width: tl.tensor, across: tl.tensor, by_across: tl.tensor, checkers: tl.tensor,
    AVERAGE: tl.constexpr, LAST_OFFSET: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr, WIDE: tl.constexpr, CHECKED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes COLUMNS of one bag, so `across` programs share a bag. The first of them keeps its books.

    The first `checkers` programs only check the indices. `source` has the last arguments of `_read_rows`.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    program = tl.program_id(0) - checkers
    if program < 0:
        checked = block_of(tl.program_id(0), CHECKED, WIDE)
        assert_in_range(is_in_range(_rows_of(checked, count, source[0], source[1]), source[3]) | (checked >= count))
        return
    bag = quotient(program, by_across, False)
    part = program - bag * across
    bag, width, column = bag.to(INDEX), aligned(width, ALIGN), block_of(part, COLUMNS, WIDE)
    # As on CUDA, the first bag starts at 0 and the last takes all that is left, whatever the offsets say.
    start = tl.load(starts + offsets(bag, start_walk), bag > 0, 0)
    end = tl.load(starts + offsets(bag + 1, start_walk), bag + 1 < bags, count)
    in_order = (start >= 0) & (start <= end) & (end <= count)
    start, end = tl.where(in_order, start, 0).to(INDEX), tl.where(in_order, end, 0).to(INDEX)
    if max_indices is None:
        result, size = _bag_sum(start, end, column, column < width, source, weights, weight_walk, ROWS, DEPTH)
        if AVERAGE:
            result /= tl.maximum(size, 1).to(tl.float32)
    else:
        result, winner, size = _bag_max(start, end, column, column < width, source, ROWS)
        row = _rows_of(winner, end, source[0], source[1])
        tl.store(max_indices + bag * width + column, row, column < width)
    tl.store(out + bag * width + column, result, column < width)
    if part == 0:
        tl.store(bag_size + bag, size)
        if LAST_OFFSET:
            tl.store(bag_size + bags, 0, bag == 0)
        while start < end:
            sample = start + tl.arange(0, 128)
            tl.store(offset2bag + sample, bag, sample < end)
            start += 128
        assert_in_range(in_order)


@dataclass(frozen=True)
class _Tile:
    rows: int
    depth: int
    columns: int
    warps: int


def _tile(width: int, usual_size: int, itemsize: int) -> _Tile:
    """All the rows of a usual bag are under way at once, since each has to wait for its index first."""
    if INTERPRETED:
        return _Tile(16, 2, min(power_of_two(width), 256), 1)
    columns = clamped(power_of_two(width), 8, 64 if usual_size > 8 else 256)
    warps = 4 if usual_size > 32 else 1
    rows = max(32 * warps * (16 // itemsize) // columns, 1)
    return _Tile(rows, clamped(power_of_two(cdiv(usual_size, rows)), 1, 4), columns, warps)


@implements("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Beside the result: each index's bag, each bag's size without padding, and the row of each maximum, or -1."""
    require_floats(weight, per_sample_weights)
    require_indices(weight, indices, offsets)
    require(weight.dim() == 2 and indices.dim() == offsets.dim() == 1, "tensors of these ranks")
    require(mode in (SUM, MEAN, MAX) and len(offsets) >= include_last_offset, "this mode, or no last offset")
    if per_sample_weights is not None:
        fits = per_sample_weights.shape == indices.shape and per_sample_weights.device == weight.device
        require(fits and mode == SUM, "per-sample weights other than one for each index of a sum")
    count, bags, (rows, width) = len(indices), len(offsets) - include_last_offset, weight.shape
    kind = torch.int64 if torch.int64 in (indices.dtype, offsets.dtype) else torch.int32
    out = weight.new_empty((bags, width))
    offset2bag, bag_size = indices.new_empty(count, dtype=kind), indices.new_empty(len(offsets), dtype=kind)
    max_indices = indices.new_empty(out.shape if mode == MAX else 0, dtype=kind)
    if bags:
        tile, align = _tile(width, cdiv(count, bags), weight.itemsize), alignment(width)
        wide = needs_wide_offsets(out, weight, indices, offsets, per_sample_weights)
        across = max(cdiv(width, tile.columns), 1)
        table_walks = (walk_along(weight, [dim], wide, align) for dim in (0, 1))
        # Triton 3.6 loses the constants of nested tuples in a call, unless the outer tuple also ends with one.
        padded = tl.constexpr(padding_idx >= 0)
        source = indices, flat_walk(indices, wide), weight, rows, padding_idx, *table_walks, padded
        checkers = cdiv(count, checked := 256 * tile.warps)
        enqueue(_bags, (checkers + bags * across,))(
            *(out, offset2bag, bag_size, max_indices if mode == MAX else None, source),
            *(offsets, flat_walk(offsets, wide), per_sample_weights, flat_walk(per_sample_weights, wide)),
            *(count, bags, width, across, divisor(across, False), checkers),
            *(mode == MEAN, include_last_offset, tile.rows, tile.depth, tile.columns, align, wide, checked),
            num_warps=tile.warps,
            maxnreg=2 * REGISTER_CAP,
        )
    return out, offset2bag, bag_size, max_indices
