"""`cat` and `stack`.

Seen in the order of its memory, the result is a matrix, and each input fills a band of its columns. One launch copies
all the inputs that are matrices too, or stacks of them, with any strides between rows. The others are copied singly.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    alignment,
    block_of,
    collapse,
    divisor,
    needs_wide_offsets,
    packed,
    quotient,
    unpacked,
)
from orchestrator.backends.triton.lib.allocating import outermost_first, suggested_format
from orchestrator.backends.triton.lib.bits import as_bits
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    cdiv,
    implements,
    interpreter_block,
    power_of_two,
    require,
)
from orchestrator.backends.triton.lib.promotion import promoted

_MAX_BANDS = 32  # In one launch. A kernel's parameters have to fit in 4 KB.


class Band(NamedTuple):
    source: Tensor
    column: int  # Where it starts in a row of the result.
    width: int
    row_stride: int  # In the source.
    plane_rows: int  # After each so many rows, the source jumps on by `jump` more.
    jump: int


@triton.jit
def _copy_block(
    out: tl.tensor, band: tl.tuple, first_program: tl.tensor, rows: tl.tensor, out_width: tl.tensor, RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Runs of RUN elements lie together on both sides, and a band's sizes are counted in those."""
    source, by_width, start, width, row_stride, planes = band
    index, width = block_of(tl.program_id(0) - unpacked(first_program, False), BLOCK, False), unpacked(width, False)
    row = quotient(index // RUN, by_width, False)
    if planes is not None:
        source += quotient(row, planes[0], False) * unpacked(planes[1], False) * RUN
    value = tl.load(source + (index + row * (unpacked(row_stride, False) - width) * RUN), row < rows)
    tl.store(out + unpacked(start, False) * RUN + (index + row * (out_width - width) * RUN), value, row < rows)


@triton.jit(do_not_specialize=["rows", "out_width"])
def _join(
    out: tl.tensor, rows: tl.tensor, out_width: tl.tensor, firsts: tl.tuple, bands: tl.tuple, RUN: tl.constexpr,
    BLOCK: tl.constexpr, LOW: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Each program finds its band by a binary search among COUNT from LOW on, and copies one block of it.

    `firsts` has each band's first program. They lie together, so that the search misses the constant cache less often.
    """
    if COUNT == 1:
        _copy_block(out, bands[LOW], firsts[LOW], rows, out_width, RUN, BLOCK)
    elif tl.program_id(0) < unpacked(firsts[LOW + COUNT // 2], False):
        _join(out, rows, out_width, firsts, bands, RUN, BLOCK, LOW, COUNT // 2)
    else:
        _join(out, rows, out_width, firsts, bands, RUN, BLOCK, LOW + COUNT // 2, COUNT // 2)


def _block(count: int, run: int) -> int:
    """A thread makes four wide accesses, or eight narrow ones, so that the search is a small part of its work."""
    return interpreter_block(count, 8192) if INTERPRETED else max(512 * run, 1024) if count > 2**16 else 1024


def _copy_bands(out: Tensor, bands: list[Band], out_width: int) -> None:
    counts = (count for band in bands for count in (band.column, band.width, band.row_stride, band.jump))
    run, jumps = alignment(out_width, *counts), any(band.jump for band in bands)
    arguments, programs, block = [], 0, _block(out.numel(), run)
    for band in bands:
        sizes = (packed(count // run, False) for count in (band.column, band.width, band.row_stride))
        planes = (divisor(band.plane_rows, False), packed(band.jump // run, False)) if jumps else None
        place = as_bits(band.source), divisor(band.width // run, False), *sizes, planes
        arguments.append((packed(programs, False), place))
        programs += cdiv(band.source.numel(), block)
    # Repeating the last band up to a power of two changes nothing, and saves a build for each number of inputs.
    arguments += arguments[-1:] * (power_of_two(len(bands)) - len(bands))
    firsts, places = zip(*arguments, strict=True)
    enqueue(_join, (programs,))(
        as_bits(out), out.numel() // out_width, out_width // run, firsts, places, run, block, 0, len(arguments)
    )


def _rows(tensor: Tensor, outer: list[int], inner: list[int]) -> tuple[int, int, int] | None:
    """A band's last three fields. None unless the inner dimensions lie together, and the outer ones are as two."""
    (widths, (column_strides,)), (heights, (row_strides,)) = (
        collapse([tensor.shape[dim] for dim in dims], [[tensor.stride(dim) for dim in dims]]) for dims in (inner, outer)
    )
    if len(heights) > 2 or not (widths == (1,) or column_strides == (1,)):
        return None
    return row_strides[0], heights[0], row_strides[1] - heights[0] * row_strides[0] if len(heights) == 2 else 0


def _join_into(out: Tensor, tensors: list[Tensor], dim: int) -> None:
    order = outermost_first(out)
    outer, inner = order[: order.index(dim)], order[order.index(dim) :]
    slice_width, start = math.prod(out.shape[at] for at in inner[1:]), 0
    bands: list[Band] = []
    for tensor in tensors:
        rows, length = _rows(tensor, outer, inner), tensor.shape[dim]
        if rows is None or tensor.dtype is not out.dtype or needs_wide_offsets(out, tensor):
            copy(out.narrow(dim, start, length), tensor)
        else:
            bands.append(Band(tensor, start * slice_width, length * slice_width, *rows))
        start += length
    for at in range(0, len(bands), _MAX_BANDS):
        _copy_bands(out, bands[at : at + _MAX_BANDS], start * slice_width)


@implements("cat")
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    require(tensors and all(tensor.dim() for tensor in tensors), "no tensors, or 0-d ones")
    require(len({tensor.device for tensor in tensors}) == 1, "tensors on several devices")
    dtype = tensors[0].dtype if len({tensor.dtype for tensor in tensors}) == 1 else promoted(tensors)
    formats = {suggested_format(tensor) for tensor in tensors}
    shaped = [tensor for tensor in tensors if tensor.shape != (0,)]  # For old code's sake, these go with any shape.
    if not shaped:
        return tensors[0].new_empty(0, dtype=dtype)
    shape = list(shaped[0].shape)
    require(-len(shape) <= dim < len(shape), "a dimension out of range")
    dim %= len(shape)
    others = {(tensor.dim(), *tensor.shape[:dim], *tensor.shape[dim + 1 :]) for tensor in shaped}
    require(len(others) == 1, "shapes that differ along another dimension")
    shape[dim] = sum(tensor.shape[dim] for tensor in shaped)
    memory_format = formats.pop() if len(formats) == 1 else torch.contiguous_format
    out = torch.empty(shape, dtype=dtype, device=tensors[0].device, memory_format=memory_format)
    _join_into(out, [tensor for tensor in shaped if tensor.numel()], dim)
    return out


@implements("stack")
def stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """As in eager, it joins along an existing dimension where it can, which keeps channels last."""
    require(len({tensor.shape for tensor in tensors}) == 1, "no tensors, or shapes that differ")
    shape = list(tensors[0].shape)
    require(-len(shape) - 1 <= dim <= len(shape), "a dimension out of range")
    dim %= len(shape) + 1
    if dim == len(shape):
        return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
    return cat(tensors, dim).view([*shape[:dim], len(tensors), *shape[dim:]])
