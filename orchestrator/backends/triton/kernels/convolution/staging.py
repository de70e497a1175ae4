"""Copies planes into the layout that the tensor cores' loads need: channels last, aligned, and with their padding."""

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    aligned,
    block_of,
    divisor,
    needs_wide_offsets,
    offsets,
    quotient,
    walk_along,
    with_levels,
)
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    can_overlap,
    cdiv,
    flatten_tile,
    interpreter_block,
    let_next_start,
    power_of_two,
    wait_for_previous,
)

_OF_OUT = ["pixels", "height", "width", "depth", "by_height", "by_width", "top", "left", "across"]
_OF_SOURCE = ["channels", "rows", "columns", "channel_step", "row_step", "column_step"]


@triton.jit
def _read(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(flatten_tile(at), flatten_tile(inside), 0.0).reshape(at.shape)


@triton.jit(do_not_specialize=_OF_OUT + _OF_SOURCE)
def _stage(
    out: tl.tensor, source: tl.tensor, image_walk: tl.tuple, pixels: tl.tensor, height: tl.tensor, width: tl.tensor,
    depth: tl.tensor, by_height: tl.tensor, by_width: tl.tensor, top: tl.tensor, left: tl.tensor, channels: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, channel_step: tl.tensor, row_step: tl.tensor, column_step: tl.tensor,
    across: tl.tensor, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is [image, height, width, depth], and the source's images are [channels, rows, columns]."""
    pixel = block_of(tl.program_id(0) // across, PIXELS, WIDE)
    channel = block_of(tl.program_id(0) % across, CHANNELS, WIDE)
    line = quotient(pixel, by_width, WIDE)
    image = quotient(line, by_height, WIDE)
    y, x = line - image * height - top, pixel - line * width - left
    inside = (pixel < pixels) & (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
    source += offsets(image, image_walk) + y * row_step + x * column_step
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)
    if CHANNELS_LAST:
        values = _read(source[:, None] + (channel * channel_step)[None, :], inside[:, None] & (channel < channels))
    else:
        values = _read(source[None, :] + (channel * channel_step)[:, None], inside & (channel < channels)[:, None]).T
    depth = aligned(depth, ALIGN)
    out += pixel[:, None] * depth + channel[None, :]
    tl.store(out, values, (pixel < pixels)[:, None] & (channel < depth)[None, :])


def padded_channels(count: int) -> int:
    """Accesses of 16 bytes are the fastest, and those of 8 will do where they save half of the work."""
    return 4 if count <= 4 else cdiv(count, 8) * 8


def _tile(depth: int, count: int) -> tuple[int, int]:
    """Pixels and channels. A pixel's channels are written 64 bytes at a time, which is two of memory's sectors."""
    channels = min(power_of_two(depth), 32)
    return (interpreter_block(count) if INTERPRETED else 4096 if count > 2**20 else 1024) // channels, channels


def staged(source: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """A copy of [a, b, channel, row, column] with planes of the given size, in which the source's start at `top` and
    `left`. It is zero elsewhere, and in the channels that it adds.
    """
    depth = padded_channels(source.shape[2])
    out = source.new_empty((*source.shape[:2], height, width, depth))
    if pixels := out.numel() // depth:
        wide, (block, channels) = needs_wide_offsets(out, source), _tile(depth, out.numel())
        across, channels_last, overlap = cdiv(depth, channels), source.stride(2) == 1, can_overlap(out.device)
        enqueue(_stage, (cdiv(pixels, block) * across,))(
            out, source, with_levels(walk_along(source, [0, 1], wide), 1), pixels, height, width, depth,
            divisor(height, wide), divisor(width, wide), top, left, *source.shape[2:], *source.stride()[2:], across,
            block, channels, min(depth, 8), channels_last, wide, overlap, launch_pdl=overlap,
        )  # fmt: skip
    return out.permute(0, 1, 4, 2, 3)
