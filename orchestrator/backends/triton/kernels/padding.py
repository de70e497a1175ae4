"""Padding, `roll` and `flip`: copies in which each coordinate of the result maps to one of the source.

The result is written once, in the order of its memory.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.fills import fill
from orchestrator.backends.triton.kernels.layout import clone, copy
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    alignment,
    block_of,
    divisor,
    needs_wide_offsets,
    packed,
    quotient,
    runs_in_block,
    unpacked,
)
from orchestrator.backends.triton.lib.allocating import outermost_first, suggested_format
from orchestrator.backends.triton.lib.bits import as_bits, bits_of, joined_integer, split_integer
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    cdiv,
    flatten_tile,
    implements,
    interpreter_block,
    require,
)


class PaddedAxis(NamedTuple):
    """A dimension of the result."""

    size: int
    source_size: int
    source_stride: int
    shift: int | None  # Subtracted from a coordinate before it is mapped. None if the dimension is only copied.


@triton.jit
def _unchanged(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    return at


@triton.jit
def _reflected(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    return size - 1 - tl.abs(size - 1 - tl.abs(at))


@triton.jit
def _wrapped(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(at < 0, at + size, at)


@triton.jit
def _reversed(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    return size - 1 - at


@triton.jit
def _below(at: tl.tensor, size: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    return at.to(tl.uint64 if WIDE else tl.uint32) < size  # Unsigned, a negative one is too large.


@triton.jit
def _locate(position: tl.tensor, axes: tl.tuple, MAP: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """Where these positions of the result lie in the source, and whether they do. `axes` starts with the innermost."""
    offset, found = tl.zeros_like(position), tl.full(position.shape, True, tl.int1)
    for level in tl.static_range(len(axes)):
        at = position
        if level < len(axes) - 1:
            position = quotient(at, axes[level][0], WIDE)
            at -= position * unpacked(axes[level][1], WIDE)
        if len(axes[level]) > 3:
            source_size = unpacked(axes[level][3], WIDE)
            at = MAP(at - unpacked(axes[level][4], WIDE), source_size)
            found &= _below(at, source_size, WIDE)
        offset += at * unpacked(axes[level][2], WIDE)
    return offset, found


@triton.jit(do_not_specialize=["runs"])
def _remap(
    out: tl.tensor, source: tl.tensor, padding: tl.tuple, runs: tl.tensor, axes: tl.tuple, MAP: tl.constexpr,
    RUN: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Runs of RUN elements lie together on both sides, and `axes` counts in those."""
    run, place = runs_in_block(tl.program_id(0), BLOCK // RUN, WIDE)[:, None], tl.arange(0, RUN)[None, :]
    offset, found = _locate(run, axes, MAP, WIDE)
    value = tl.load(
        source + offset * RUN + place, (run < runs) & found, joined_integer(padding).to(out.dtype.element_ty)
    )
    tl.store(out + run * RUN + place, value, run < runs)


@triton.jit(do_not_specialize=["groups"])
def _remap_groups(
    out: tl.tensor, source: tl.tensor, padding: tl.tuple, groups: tl.tensor, inner: tl.tuple, outer: tl.tuple,
    MAP: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """For rows that have no runs, where locating each element would take longer than moving it.

    A thread stores GROUP elements at once. They reach into two rows at most, so it locates only those.
    """
    group = block_of(tl.program_id(0), BLOCK // GROUP, WIDE)[:, None]
    row, width = quotient(group * GROUP, inner[0], WIDE), unpacked(inner[1], WIDE)
    source_width, shift = (unpacked(inner[3], WIDE), unpacked(inner[4], WIDE)) if len(inner) > 3 else (width, 0)
    start, found = _locate(row, outer, MAP, WIDE)
    next_start, next_found = _locate(row + 1, outer, MAP, WIDE)
    # A row that the source lacks ends at 0. Numbers cost fewer instructions here than a mask for each element does.
    readable = tl.where(group < groups, source_width, 0)
    end, next_end = tl.where(found, readable, 0), tl.where(next_found, readable, 0)
    first, place = group * GROUP - row * width, tl.arange(0, GROUP)[None, :]
    in_next = place >= width - first
    column = tl.where(in_next, first - shift - width, first - shift) + place
    if len(inner) > 3:
        column = MAP(column, source_width)
    offset = tl.where(in_next, next_start, start) + column
    exists = _below(column, tl.where(in_next, next_end, end), WIDE)
    value = tl.load(
        source + flatten_tile(offset), flatten_tile(exists), joined_integer(padding).to(out.dtype.element_ty)
    )
    position = block_of(tl.program_id(0), BLOCK, WIDE)
    tl.store(out + position, value, position // GROUP < groups)


def _axes(out: Tensor, source: Tensor, shifts: Mapping[int, int]) -> list[PaddedAxis]:
    """Innermost first. Neighbours that are only copied become one where the source's strides allow."""
    axes: list[PaddedAxis] = []
    for dim in reversed(outermost_first(out)):
        axis = PaddedAxis(out.shape[dim], source.shape[dim], source.stride(dim), shifts.get(dim))
        if axis.shift is None and axis.size == 1:
            continue
        last = axes[-1] if axes and axes[-1].shift is None and axis.shift is None else None
        if last and axis.source_stride == last.size * last.source_stride:
            axes[-1] = PaddedAxis(last.size * axis.size, last.size * axis.size, last.source_stride, None)
        else:
            axes.append(axis)
    return axes


def _run_length(axes: list[PaddedAxis], mapping: Any) -> int:
    inner, *outer = axes
    if inner.source_stride != 1 or (inner.shift is not None and mapping in (_reflected, _reversed)):
        return 1
    return alignment(inner.size, inner.source_size, inner.shift or 0, *(axis.source_stride for axis in outer))


def _group_length(inner: PaddedAxis, out: Tensor) -> int:
    """As many elements as one store takes, if a row has that many."""
    group = min(alignment(out.numel()), 16 // out.itemsize)
    return group if inner.source_stride == 1 and group <= inner.size else 1


def _block(count: int) -> int:
    return interpreter_block(count, 8192) if INTERPRETED else 2048 if count > 2**20 else 1024


def _in_runs(axes: list[PaddedAxis], run: int) -> list[PaddedAxis]:
    inner, *outer = axes
    shift = None if inner.shift is None else inner.shift // run
    inner = PaddedAxis(inner.size // run, inner.source_size // run, inner.source_stride, shift)
    return [inner, *(axis._replace(source_stride=axis.source_stride // run) for axis in outer)]


def _argument(axis: PaddedAxis, wide: bool) -> tuple[int, ...]:
    counts = [axis.size, axis.source_stride] + ([] if axis.shift is None else [axis.source_size, axis.shift])
    return divisor(axis.size, wide), *(packed(count, wide) for count in counts)


def _remap_into(out: Tensor, source: Tensor, mapping: Any, shifts: Mapping[int, int], padding: int = 0) -> Tensor:
    """`out` is dense, and `mapping` serves the dimensions in `shifts`. What maps to nothing gets the bits `padding`."""
    if not shifts or not out.numel():
        return copy(out, source) if out.numel() else out
    axes, wide = _axes(out, source, shifts), needs_wide_offsets(out, source)
    run, count = _run_length(axes, mapping), out.numel()
    block, group = _block(count), _group_length(axes[0], out) if run == 1 else 1
    arguments = tuple(_argument(axis, wide) for axis in _in_runs(axes, run))
    given, grid = (as_bits(out), as_bits(source), split_integer(padding)), (cdiv(count, block),)
    if group >= 4:
        enqueue(_remap_groups, grid)(*given, count // group, arguments[0], arguments[1:], mapping, group, block, wide)
    else:
        enqueue(_remap, grid)(*given, count // run, arguments, mapping, run, block, wide)
    return out


def _pairs(self: Tensor, pad: list[int]) -> dict[int, tuple[int, int]]:
    """What is added before and after each dimension that changes."""
    require(len(pad) % 2 == 0 and len(pad) <= 2 * self.dim(), "padding that is not in pairs, one for a dimension")
    pairs = zip(reversed(range(self.dim())), zip(pad[::2], pad[1::2], strict=True), strict=False)
    return {dim: pair for dim, pair in pairs if any(pair)}


def _padded_shape(self: Tensor, pairs: Mapping[int, tuple[int, int]]) -> list[int]:
    return [size + sum(pairs.get(dim, ())) for dim, size in enumerate(self.shape)]


@implements("constant_pad_nd")
def constant_pad(self: Tensor, pad: list[int], value: float = 0) -> Tensor:
    pairs, kept = _pairs(self, pad), self
    for dim, (before, after) in pairs.items():
        length = self.shape[dim] + min(before, 0) + min(after, 0)
        require(length >= 0, "negative padding of more than there is")
        kept = kept.narrow(dim, max(-before, 0), length)
    shifts = {dim: max(pair[0], 0) for dim, pair in pairs.items() if max(pair) > 0}
    if not shifts:
        return clone(kept)
    shape, memory_format = _padded_shape(self, pairs), suggested_format(self)
    out = torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=memory_format)
    if not kept.numel():
        return fill(out, value)
    return _remap_into(out, self, _unchanged, {dim: pair[0] for dim, pair in pairs.items()}, bits_of(value, self.dtype))


@implements("reflection_pad2d")
def reflection_pad(self: Tensor, padding: list[int]) -> Tensor:
    require(self.dim() in (3, 4) and len(padding) == 4, "anything but images")
    pairs = _pairs(self, padding)
    require(all(0 <= count < self.shape[dim] for dim in pairs for count in pairs[dim]), "negative or too much padding")
    shifts = {dim: before for dim, (before, _) in pairs.items()}
    return _remap_into(self.new_empty(_padded_shape(self, pairs)), self, _reflected, shifts)


def _wrapped_dims(self: Tensor, dims: list[int]) -> list[int]:
    require(all(-self.dim() <= dim < self.dim() for dim in dims), "a dimension out of range")
    return [dim % self.dim() for dim in dims]


@implements("roll")
def roll(self: Tensor, shifts: list[int], dims: list[int] | None = None) -> Tensor:
    if not dims:
        flat = self if self.is_contiguous() else clone(self, torch.contiguous_format)
        return roll(flat.view(-1), shifts, [0]).view(self.shape)
    require(len(shifts) == len(dims), "other than one shift for each dimension")
    totals: dict[int, int] = {}
    for dim, shift in zip(_wrapped_dims(self, dims), shifts, strict=True):
        totals[dim] = (totals.get(dim, 0) + shift) % max(self.shape[dim], 1)
    return _remap_into(self.new_empty(self.shape), self, _wrapped, {dim: by for dim, by in totals.items() if by})


@implements("flip")
def flip(self: Tensor, dims: list[int]) -> Tensor:
    require(len(set(_wrapped_dims(self, dims))) == len(dims), "a dimension twice")
    shifts = {dim: 0 for dim in _wrapped_dims(self, dims) if self.shape[dim] > 1}
    return _remap_into(torch.empty_like(self), self, _reversed, shifts)
