"""How the kernels see a batch of images, and how they divide the one that they write among threads.

A thread has one pixel of several channels. Which source pixels that needs, and with what weights, takes more
instructions to work out than reading them does, and is the same for every channel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.lib.addressing import (
    alignment,
    divisor,
    needs_wide_offsets,
    packed,
    quotient,
    unpacked,
)
from orchestrator.backends.triton.lib.allocating import suggested_format
from orchestrator.backends.triton.lib.common import INTERPRETED, cdiv, multiprocessors, power_of_two, require


class PoolImage(NamedTuple):
    """A tensor of [batch, channels, height, width]. The numbers are packed, so that one build serves every shape."""

    data: Any
    height: Any
    width: Any
    batch_step: Any
    channel_step: Any
    row_step: Any
    column_step: Any
    UNIT_DIM: Any  # The dimension whose stride is 1, if that is the channels or the columns.
    ALIGN: Any  # What the other strides are multiples of.
    WIDE: Any


class Division(NamedTuple):
    """Threads are numbered by image, group of channels, row and column, in the order of the result's memory."""

    threads: Any
    channels: Any
    groups: Any
    rows: Any
    columns: Any
    by_groups: Any
    by_rows: Any
    by_columns: Any
    CHANNELS_LAST: Any
    VECTOR: Any  # Whether a group's channels make one wide access to the result.
    GROUP: Any  # How many channels a thread has.
    LANES: Any  # The same as a power of two. A spare lane repeats the last channel.
    BLOCK: Any
    WIDE: Any


class PoolTile(NamedTuple):
    """A program's share. Each field has BLOCK * LANES elements, one for each channel of each thread."""

    batch: Any
    first_channel: Any
    member: Any  # Which of the group's channels.
    row: Any
    column: Any


class Tiling:
    """The launch of a kernel that writes `out`. With a `cell`, a thread has that many rows and columns of pixels."""

    def __init__(self, out: Tensor, *others: Tensor, most_channels: int, cell: tuple[int, int] = (1, 1)) -> None:
        """A thread has up to `most_channels`, unless they come last and make one wide access."""
        batch, channels, height, width = _batched(out).shape
        rows, columns = cdiv(height, cell[0]), cdiv(width, cell[1])
        self.wide = wide = needs_wide_offsets(out, *others)
        self.channels_last = channels > 1 and out.stride(-3) == 1 and height * width > 1
        self._vector = min(alignment(channels), 16 // out.itemsize) if self.channels_last else 1
        group = self._vector
        if group == 1:
            group = _channels_per_thread(channels, batch * channels * rows * columns, most_channels, out.device)
        groups = cdiv(channels, group)
        threads = batch * groups * rows * columns
        block = min(power_of_two(threads), 16384) if INTERPRETED else 128
        self.grid = (cdiv(threads, block),)
        self.division = Division(
            *(packed(count, wide) for count in (threads, channels, groups, rows, columns)),
            *(divisor(count, wide) for count in (groups, rows, columns)),
            *map(tl.constexpr, (self.channels_last, self._vector > 1, group, power_of_two(group), block, wide)),
        )

    def image(self, tensor: Tensor) -> PoolImage:
        tensor = _batched(tensor)
        steps = [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
        unit_dim = next((dim for dim in (3, 1) if steps[dim] == 1), 0)
        align = alignment(self._vector, steps[0], *steps[2:]) if unit_dim == 1 else 1
        numbers = *tensor.shape[2:], *(step // align for step in steps)
        constants = map(tl.constexpr, (unit_dim, align, self.wide))
        return PoolImage(tensor, *(packed(number, self.wide) for number in numbers), *constants)


def _channels_per_thread(channels: int, cells: int, group: int, device: torch.device) -> int:
    """More channels share the work on addresses, but take registers, and leave fewer threads to fill the GPU."""
    if channels == 3 and group >= 4:  # The colours of an image.
        group = 3
    while group > 1 and cdiv(channels, group) * group > 1.15 * channels:  # Too much would be done twice.
        group //= 2
    fills_the_gpu = cells >= 1024 * multiprocessors(device) or INTERPRETED
    return group if fills_the_gpu and group <= channels else 1


def channels_for(reads: int) -> int:
    """The most for a thread that makes so many loads for each, and has to hold them all."""
    return 8 if reads <= 9 else 4


def unrolling(rows: int, columns: int) -> tuple[int, int]:
    """How far to unroll the loops over a window. A small one is unrolled whole, so that its loads overlap."""
    return rows if rows * columns <= 25 else 1, columns if columns <= 16 else 8


def _batched(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor[None]


def require_images(*tensors: Tensor, dims: Sequence[int] = (3, 4)) -> None:
    for tensor in tensors:
        require(tensor.dim() in dims, f"images of {tensor.dim()} dimensions")
        require(all(tensor.shape[-2:]), "images without pixels")
        require(tensor.device == tensors[0].device, "tensors on several devices")


def require_gradient(grad: Tensor, source: Tensor, size: Sequence[int]) -> None:
    require(grad.shape == (*source.shape[:-2], *size), "a gradient whose shape is not the output's")
    require(grad.dtype == source.dtype, "a gradient of another dtype")


def new_images(like: Tensor, size: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """The same batch and channels at another height and width, in the memory format that eager would choose."""
    layout = suggested_format(like)
    return torch.empty((*like.shape[:-2], *size), dtype=dtype or like.dtype, device=like.device, memory_format=layout)


@triton.jit
def opened(image: PoolImage) -> PoolImage:
    """With its numbers unpacked, in a form that shows the compiler which accesses can be wide."""
    channel_step = unpacked(image.channel_step, image.WIDE)
    column_step = unpacked(image.column_step, image.WIDE) * image.ALIGN
    return PoolImage(
        image.data,
        unpacked(image.height, image.WIDE),
        unpacked(image.width, image.WIDE),
        unpacked(image.batch_step, image.WIDE) * image.ALIGN,
        1 if image.UNIT_DIM == 1 else channel_step,
        unpacked(image.row_step, image.WIDE) * image.ALIGN,
        1 if image.UNIT_DIM == 3 else column_step,
        0,
        0,
        0,
    )


@triton.jit
def _split(index: tl.tensor, count: tl.tensor, by_count: tl.tensor, WIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rest = quotient(index, by_count, WIDE)
    return rest, index - rest * unpacked(count, WIDE)


@triton.jit
def own_tile(division: Division) -> PoolTile:
    """It needs no mask: threads past the end repeat the last, and a short last group overlaps the one before."""
    WIDE: tl.constexpr = division.WIDE
    # The tile has one dimension, since Triton's versions differ in which of two they would spread over a warp.
    # It gives a thread neighbouring elements where they make a wide access, and otherwise every BLOCK-th.
    element = tl.arange(0, division.BLOCK * division.LANES)
    if division.VECTOR:
        thread, member = element // division.GROUP, element % division.GROUP
    else:
        thread, member = element % division.BLOCK, element // division.BLOCK
    if division.GROUP < division.LANES:
        member = tl.minimum(member, division.GROUP - 1)
    thread += tl.program_id(0).to(tl.int64 if WIDE else tl.int32) * division.BLOCK
    rest = tl.minimum(thread, unpacked(division.threads, WIDE) - 1)
    if division.CHANNELS_LAST:
        rest, group = _split(rest, division.groups, division.by_groups, WIDE)
    rest, column = _split(rest, division.columns, division.by_columns, WIDE)
    rest, row = _split(rest, division.rows, division.by_rows, WIDE)
    if not division.CHANNELS_LAST:
        rest, group = _split(rest, division.groups, division.by_groups, WIDE)
    channel = group * division.GROUP
    if not division.VECTOR:
        channel = tl.minimum(channel, unpacked(division.channels, WIDE) - division.GROUP)
    return PoolTile(rest, channel, member.to(rest.dtype), row, column)


@triton.jit
def pixels(image: PoolImage, tile: PoolTile, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to one pixel in each of the tile's channels."""
    plane = tile.batch * image.batch_step + tile.first_channel * image.channel_step
    return image.data + (plane + row * image.row_step + column * image.column_step) + tile.member * image.channel_step


@triton.jit
def moved(pointers: tl.tensor, image: PoolImage, down: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Added in two steps, so that a move along adjacent columns becomes a constant in the load."""
    return pointers + down * image.row_step + right * image.column_step


@triton.jit
def store_pair(pointers: tl.tensor, first: tl.tensor, second: tl.tensor, inside: tl.tensor) -> None:
    """Two adjacent elements in one store of twice the width, to which the pointers must be aligned."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    BITS: tl.constexpr = dtype.primitive_bitwidth
    single: tl.constexpr = tl.uint16 if BITS == 16 else tl.uint32
    double: tl.constexpr = tl.uint32 if BITS == 16 else tl.uint64
    low, high = first.to(dtype).to(single, bitcast=True), second.to(dtype).to(single, bitcast=True)
    tl.store(pointers.to(tl.pointer_type(double)), low.to(double) | high.to(double) << BITS, inside)
