"""Sums and means over any dimensions, in f32 or i64. Split sums are added in a fixed order, with no atomics."""

import math
from collections.abc import Collection

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib import tiling
from orchestrator.backends.triton.lib.addressing import aligned, block_of, needs_wide_offsets, offsets
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    REGISTER_CAP,
    can_overlap,
    cdiv,
    clamped,
    implements,
    let_next_start,
    power_of_two,
    require,
    require_floats,
    wait_for_previous,
    warps_for,
)
from orchestrator.backends.triton.lib.promotion import INTEGERS
from orchestrator.backends.triton.lib.tiling import Layout, ReductionTile, own_part, terms_of, tile_of
from orchestrator.operators.draw import span

_MAX_PARTS = 1024


@triton.jit
def _terms(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    terms = tl.load(pointers, inside, 0)
    return terms.to(tl.float32 if terms.dtype.is_floating() else tl.int64)


@triton.jit
def _total(
    source: tl.tensor, walks: tl.tuple, block: tl.tensor, kept: tl.tensor, exists: tl.tensor, reduced_count: tl.tensor,
    REDUCED: tl.constexpr, DEPTH: tl.constexpr, ACROSS: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of DEPTH tiles from `block` on, which are all loaded before the first is added."""
    tiles = ()
    for ahead in tl.static_range(DEPTH):
        reduced, inside = terms_of(block + ahead, exists, reduced_count, REDUCED, ACROSS, ALIGN)
        tiles += (_terms(tile_of(source, kept, reduced, walks), inside),)  # type: ignore[assignment]
    total = tiles[0]  # type: ignore[misc]
    for ahead in tl.static_range(1, len(tiles)):
        total += tiles[ahead]
    return total


@triton.jit(do_not_specialize=tiling.COUNTS)
def _sum(
    out: tl.tensor, source: tl.tensor, scale: tl.tensor, kept_count: tl.tensor, reduced_count: tl.tensor,
    chunk: tl.tensor, walks: tl.tuple, out_walk: tl.tuple, OVERLAP: tl.constexpr, KEPT: tl.constexpr,
    REDUCED: tl.constexpr, DEPTH: tl.constexpr, ACROSS: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    kept, exists, block, last = own_part(kept_count, reduced_count, chunk, KEPT, REDUCED, ACROSS, ALIGN, WIDE, WHOLE)
    if WHOLE:
        total = _total(source, walks, block, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN)
    else:
        out += tl.program_id(1).to(kept.dtype) * aligned(kept_count, ALIGN if ACROSS else 1)
        total = tl.zeros([KEPT, REDUCED], tl.float32 if source.dtype.element_ty.is_floating() else tl.int64)
        while block < last:
            total += _total(source, walks, block, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN)
            block += DEPTH
    total = tl.sum(total, 1)
    tl.store(out + offsets(kept, out_walk), total * scale if total.dtype.is_floating() else total, exists)


@triton.jit(do_not_specialize=["count", "length"])
def _add_parts(
    outs: tl.tuple, parts: tl.tensor, count: tl.tensor, length: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    column = block_of(tl.program_id(0), BLOCK, WIDE)
    part = tl.arange(0, PARTS)[:, None].to(column.dtype)
    at = parts + (part * len(outs) + tl.program_id(1)) * length + column[None, :]
    wait_for_previous(OVERLAP)
    total = tl.sum(_terms(at, (part < count) & (column < length)[None, :]), 0)
    for which in tl.static_range(len(outs)):
        tl.store(outs[which] + column, total, (column < length) & (tl.program_id(1) == which))


def add_parts(parts: Tensor, *outs: Tensor) -> None:
    """Adds what the launch just before left in `parts`, which is [programs, outputs, length]."""
    count, length, overlap = len(parts), outs[0].numel(), can_overlap(parts.device)
    rows = max(power_of_two(count), 8)
    block = min(power_of_two(length), 4096 if INTERPRETED else max(512 // rows, 8))
    warps = warps_for(rows * block, 4)
    enqueue(_add_parts, (cdiv(length, block), len(outs)))(
        outs, parts, count, length, rows, block, needs_wide_offsets(parts), overlap, num_warps=warps, launch_pdl=overlap
    )


def _along_rows(layout: Layout) -> ReductionTile:
    """The fewer threads share a row, the less they exchange. Each takes 16 elements, while that covers the row."""
    vector, length, rows, units = layout.vector, power_of_two(layout.reduced), layout.kept, layout.multiprocessors
    if length <= (4096 if vector > 1 else 2048):
        lanes = max(length // 16 * vector, 8 if length > 16 and vector < 8 else min(vector, length))
        warps = max(lanes // vector // 32, 4 if rows * length > 2**15 else 1)
        for_a_thread = 2 if length * vector <= 8 * lanes and rows > 2**16 else 1
        return ReductionTile(
            32 * warps * vector // lanes * for_a_thread, lanes, length // lanes, warps, 1, REGISTER_CAP
        )
    depth = 4 if vector >= 4 else 16
    if length <= (2**16 if 2 * rows >= units else 2**14) or rows >= 4 * units:
        warps = clamped(length // (32 * vector * depth), 1, 16 if rows < 4 * units else 4)
        return ReductionTile(1, 32 * warps * vector, depth, warps, 1, REGISTER_CAP)
    warps = clamped(power_of_two(rows * layout.reduced // (units * 32 * 32)), 1, 16)
    return ReductionTile(1, 32 * warps * vector, depth, warps, 4 * units // rows, REGISTER_CAP)


def _down_columns(layout: Layout) -> ReductionTile:
    vector, terms, columns, units = layout.vector, power_of_two(layout.reduced), layout.kept, layout.multiprocessors
    if terms <= 8 or columns >= 2**15:  # each thread sums columns of its own
        splits = units * (512 if vector >= 4 else 2048) * vector // columns if terms > 16 else 1
        return ReductionTile(128 * vector, 1, min(terms, 8), 4, splits, REGISTER_CAP)
    size = layout.reduced * columns
    if terms <= 4096 and (size <= 2**22 or 2048 <= columns <= 64 * units):  # narrow tiles, which save a launch
        kept = 4 if columns <= 256 else 8 if columns <= 512 else 16 if columns <= 2048 else 32
        kept = min(kept, power_of_two(columns))
        warps = clamped(terms * kept // (32 * 32 if vector >= 4 else 32 * 16), 1, 16)
        reduced = min(32 * warps * min(vector, kept) // kept, terms)
        return ReductionTile(kept, reduced, min(8, terms // reduced), warps, 1, REGISTER_CAP)
    kept = min(64 if size > 2**24 or vector < 4 else 32, power_of_two(columns))
    programs = units * (4 if vector >= 4 else 16)
    return ReductionTile(
        kept, 128 * vector // kept, 8, 4, min(programs // cdiv(columns, kept), _MAX_PARTS), REGISTER_CAP
    )


def _tile(layout: Layout) -> ReductionTile:
    return tiling.interpreter_tile(layout) if INTERPRETED else (_down_columns if layout.across else _along_rows)(layout)


def sum_into(out: Tensor, source: Tensor, dims: Collection[int], scale: float) -> Tensor:
    places = out.view([1 if dim in dims else size for dim, size in enumerate(source.shape)])
    layout = tiling.layout_of([source, places], dims)
    # Sums in i64 need twice the registers, and would spill under the cap.
    tile = _tile(layout) if source.is_floating_point() else _tile(layout)._replace(registers=None)
    launch = tiling.launch(layout, tile if span(out) == out.numel() else tile._replace(splits=1))  # Parts have no gaps.
    splits = launch.grid[1]
    accumulator = torch.float32 if source.is_floating_point() else torch.int64
    parts = out if splits == 1 else out.new_empty((splits, layout.kept), dtype=accumulator)
    overlap = splits > 1 and can_overlap(out.device)
    enqueue(_sum, launch.grid)(
        parts, source, scale, *launch.counts, layout.walks[0], layout.walks[1][0], overlap, **launch.constants
    )
    if splits > 1:
        add_parts(parts, out)
    return out


def _result_dtype(self: Tensor, dtype: torch.dtype | None, mean: bool) -> torch.dtype:
    if self.dtype in (*INTEGERS, torch.bool) and not mean:
        require(dtype in (None, *INTEGERS), f"a sum of integers as {dtype}")
        return dtype or torch.int64
    require_floats(self)
    require(dtype in (None, self.dtype, torch.float32), "a dtype that rounds the input")
    return dtype or self.dtype


def _reduce(self: Tensor, dim: list[int] | int | None, keepdim: bool, dtype: torch.dtype | None, mean: bool) -> Tensor:
    named = [dim] if isinstance(dim, int) else dim or range(self.dim())
    dims = {at % self.dim() for at in named} if self.dim() else set()
    shape = [1 if at in dims else size for at, size in enumerate(self.shape) if keepdim or at not in dims]
    out = self.new_empty(shape, dtype=_result_dtype(self, dtype, mean))
    terms = math.prod(self.shape[at] for at in dims)
    if not out.numel():
        return out
    return sum_into(out, self, dims, 1.0 if not mean else 1 / terms if terms else math.nan)


@implements("sum", "sum.dim_IntList")
def total(
    self: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return _reduce(self, dim, keepdim, dtype, mean=False)


@implements("mean", "mean.dim")
def mean(self: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(self, dim, keepdim, dtype, mean=True)
