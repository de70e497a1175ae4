"""Convolutions in which each channel has one filter of its own.

They have too few products for the tensor cores, and too many to load a value for each. So a thread takes a tile of
outputs, loads the patch of inputs under it once, and does all the products in registers, fully unrolled.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.convolution.patches import image_of, read_patch, vector_of, write_patch
from orchestrator.backends.triton.kernels.convolution.vectors import load_vector, store_vector
from orchestrator.backends.triton.kernels.convolution.window import ConvWindow, Windows
from orchestrator.backends.triton.kernels.reduction import add_parts
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    block_of,
    divided,
    extent,
    needs_wide_offsets,
    offsets,
    walk_along,
)
from orchestrator.backends.triton.lib.common import INTERPRETED, cdiv, clamped, interpreter_block, load, multiprocessors

_WARPS_FOR_A_MULTIPROCESSOR = 64  # As many as it can hold.
_MAX_PARTS = 1024  # `add_parts` reads all the parts of a sum at once.


class Stencil(NamedTuple):
    """Along one axis: which of its patch a tile's outputs take. Places in the source are counted in vectors."""

    advance: int  # From one tile's patch to the next.
    first: int  # Where the first tile's patch starts.
    length: int  # Of a patch.
    sources: tuple[tuple[int, ...], ...]  # [output][tap]: an element of the patch, or -1 for none.


@triton.jit
def _patch_under(
    source: tl.tuple, batch: tl.tensor, channel: tl.tensor, y: tl.tensor, x: tl.tensor, exists: tl.tensor,
    down: tl.tuple, across: tl.tuple,
) -> tl.tuple:  # fmt: skip
    top, left = y * down.advance + down.first, x * across.advance + across.first
    return read_patch(source, batch, channel, top, left, exists, down.length, across.length)


@triton.jit
def _weighted_sum(
    total: tl.tensor, patch: tl.tuple, weights: tl.tuple, rows: tl.tuple, columns: tl.tuple
) -> tl.tensor:  # fmt: skip
    for down in tl.static_range(len(rows)):
        for across in tl.static_range(len(columns)):
            if rows[down] >= 0 and columns[across] >= 0:
                total += patch[rows[down]][columns[across]] * weights[down * len(columns) + across]
    return total


@triton.jit(do_not_specialize=["count"])
def _slide(
    out: tl.tuple, source: tl.tuple, weight: tl.tensor, bias: tl.tensor, count: tl.tensor, channels: tl.tuple,
    tile_rows: tl.tuple, tile_columns: tl.tuple, filter_walk: tl.tuple, tap_walk: tl.tuple, bias_walk: tl.tuple,
    down: tl.tuple, across: tl.tuple, CHANNELS_LAST: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A thread for each tile, in the order of the output's memory."""
    tile = block_of(tl.program_id(0), BLOCK, WIDE)
    exists = tile < count
    if CHANNELS_LAST:
        tile, channel = divided(tile, channels, WIDE)
    tile, x = divided(tile, tile_columns, WIDE)
    batch, y = divided(tile, tile_rows, WIDE)
    if not CHANNELS_LAST:
        batch, channel = divided(batch, channels, WIDE)
    patch = _patch_under(source, batch, channel, y, x, exists, down, across)
    weight += offsets(channel, filter_walk)
    weights, always = (), tl.full([BLOCK], True, tl.int1)
    for tap in tl.static_range(len(down.sources[0]) * len(across.sources[0])):
        weights += load_vector(weight + offsets(tl.full([], tap, tl.int32), tap_walk), always, 1)
    start = tl.zeros([BLOCK], tl.float32) if bias is None else load(bias + offsets(channel, bias_walk), exists)
    results = ()
    for row in tl.static_range(len(down.sources)):
        line = ()
        for column in tl.static_range(len(across.sources)):
            line += (_weighted_sum(start, patch, weights, down.sources[row], across.sources[column]),)  # type: ignore[assignment]
        results += (line,)  # type: ignore[assignment]
    write_patch(out, batch, channel, y * len(results), x * (len(across.sources) // out.vector), exists, results)


@triton.jit
def _add_products(totals: tl.tuple, grads: tl.tuple, patch: tl.tuple, down: tl.tuple, across: tl.tuple) -> tl.tuple:
    """Adds to each tap's total the tile's gradients, times the inputs that the tap gave them."""
    added = ()
    for tap_row in tl.static_range(len(down.sources[0])):
        for tap_column in tl.static_range(len(across.sources[0])):
            total = totals[len(added)]
            for y in tl.static_range(len(grads)):
                for x in tl.static_range(len(grads[y])):
                    total += grads[y][x] * patch[down.sources[y][tap_row]][across.sources[x][tap_column]]
            added += (total,)  # type: ignore[assignment]
    return added


@triton.jit(do_not_specialize=["count", "chunk", "channel_count"])
def _sum_over_tiles(
    parts: tl.tensor, grad: tl.tuple, source: tl.tuple, count: tl.tensor, chunk: tl.tensor, channel_count: tl.tensor,
    tile_rows: tl.tuple, tile_columns: tl.tuple, down: tl.tuple, across: tl.tuple, CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Axis 1 of the grid takes `chunk` of a channel's `count` tiles, and leaves its sums in `parts`.

    A program's threads take different channels if these come last, and otherwise different tiles of one channel.
    """
    TAPS: tl.constexpr = len(down.sources[0]) * len(across.sources[0])
    lane = block_of(tl.zeros([], tl.int32), BLOCK, WIDE)
    channel = tl.program_id(0) * BLOCK + lane if CHANNELS_LAST else tl.program_id(0) + 0 * lane
    first = tl.program_id(1).to(lane.dtype) * chunk
    end = tl.minimum(first + chunk, count)
    totals = ()
    for _ in tl.static_range(TAPS):
        totals += (tl.zeros([BLOCK], tl.float32),)  # type: ignore[assignment]
    while first < end:
        tile = first + (0 if CHANNELS_LAST else 1) * lane
        exists = (tile < end) & (channel < channel_count)
        tile, x = divided(tile, tile_columns, WIDE)
        batch, y = divided(tile, tile_rows, WIDE)
        ROWS: tl.constexpr = len(down.sources)
        VECTORS: tl.constexpr = len(across.sources) // grad.vector
        grads = read_patch(grad, batch, channel, y * ROWS, x * VECTORS, exists, ROWS, VECTORS)
        patch = _patch_under(source, batch, channel, y, x, exists, down, across)
        totals = _add_products(totals, grads, patch, down, across)
        first += 1 if CHANNELS_LAST else BLOCK
    parts += (tl.program_id(1).to(tl.int64) * channel_count + channel) * TAPS
    for tap in tl.static_range(TAPS):
        if CHANNELS_LAST:
            store_vector(parts + tap, channel < channel_count, totals, tap, 1)
        else:
            store_vector(parts + tap, lane == 0, (tl.sum(totals[tap]),), 0, 1)


def fits_in_registers(windows: Windows) -> bool:
    return math.prod(max(window.reach, window.stride) for window in windows) <= 121


def _stencil(window: ConvWindow, tile: int, vector: int, backward: bool) -> Stencil:
    """A tile has `tile` of the convolution's outputs, or `backward`, the inputs that these advance over."""
    shifts = [tap * window.dilation - window.padding for tap in range(window.taps)]
    step = window.stride
    places: list[list[int | None]]
    if backward:
        places = [[None if (at - by) % step else (at - by) // step for by in shifts] for at in range(tile * step)]
    else:
        places = [[at * step + by for by in shifts] for at in range(tile)]
    used = [place for row in places for place in row if place is not None]
    first, last = min(used) // vector, max(used) // vector
    sources = tuple(tuple(-1 if place is None else place - first * vector for place in row) for row in places)
    return Stencil((tile if backward else tile * step) // vector, first, last - first + 1, sources)


def _constant(stencil: Stencil) -> Any:
    sources = tuple(tuple(map(tl.constexpr, row)) for row in stencil.sources)
    return Stencil._make((*map(tl.constexpr, stencil[:3]), sources))


def _tile(outputs: Tensor, windows: Windows) -> tuple[int, int]:
    """Rows and columns of the convolution's outputs for a thread.

    The more it has, the fewer inputs it reads twice. With a stride they share few, and a small tile wastes less.
    """
    height, width = outputs.shape[2:]
    columns = 2 if outputs.stride(3) != 1 else math.gcd(width, 4)
    taps = windows[0].taps * windows[1].taps
    if taps <= 9 and windows[0].stride > 1:
        most = 2
    else:
        most = 7 if taps > 9 and columns <= 2 and outputs.stride(3) == 1 else 4
    if taps * columns > 100:  # Each product is an instruction of its own, and the compiler's time grows faster.
        columns = 2 if taps <= 50 else 1
    return cdiv(height, cdiv(height, most)) if height < 4 * most else most, columns


def _launch_slide(
    out: Tensor, source: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, backward: bool
) -> None:
    rows, columns = _tile(source if backward else out, windows)
    wide = needs_wide_offsets(out, source, weight)
    vector = vector_of(source, columns if backward else columns * windows[1].stride)
    down, across = _stencil(windows[0], rows, 1, backward), _stencil(windows[1], columns, vector, backward)
    tiles = out.shape[1], cdiv(out.shape[2], len(down.sources)), cdiv(out.shape[3], len(across.sources))
    count = len(out) * math.prod(tiles)
    block = interpreter_block(count, 4096) if INTERPRETED else 128
    enqueue(_slide, (cdiv(count, block),))(
        image_of(out, vector_of(out, len(across.sources)), wide), image_of(source, vector, wide), weight, bias, count,
        *(extent(size, wide) for size in tiles), walk_along(weight, [0], wide), walk_along(weight, [2, 3], wide),
        None if bias is None else walk_along(bias, [0], wide), _constant(down), _constant(across),
        out.stride(1) < out.stride(3), block, wide, num_warps=4,
    )  # fmt: skip


def forward(out: Tensor, image: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> None:
    _launch_slide(out, image, weight, bias, windows, backward=False)


def input_gradient(
    out: Tensor, grad: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int
) -> None:
    _launch_slide(out, grad, weight, bias, windows, backward=True)


def weight_gradient(out: Tensor, grad: Tensor, image: Tensor, windows: Windows, groups: int) -> None:
    """A program is one warp, so that its threads add up their totals without shared memory."""
    rows, columns = _tile(grad, windows)
    wide, channels_last = needs_wide_offsets(grad, image), image.stride(1) < image.stride(3)
    vector = vector_of(image, columns * windows[1].stride)
    down, across = _stencil(windows[0], rows, 1, False), _stencil(windows[1], columns, vector, False)
    tiles = cdiv(grad.shape[2], rows), cdiv(grad.shape[3], columns)
    count, block = len(grad) * math.prod(tiles), 256 if INTERPRETED else 32
    programs, step = (cdiv(groups, block), 1) if channels_last else (groups, block)
    # With the channels last each thread leaves its own sums, so a large filter needs fewer threads with more to do.
    warps = _WARPS_FOR_A_MULTIPROCESSOR * 9 // max(out[0].numel() if channels_last else 0, 9)
    wanted = (1 if INTERPRETED else warps) * multiprocessors(out.device)
    chunk = step * max(cdiv(count, step * clamped(wanted // programs, 1, _MAX_PARTS)), 1)
    splits = max(cdiv(count, chunk), 1)
    parts = out if splits == 1 else out.new_empty((splits, out.numel()), dtype=torch.float32)
    enqueue(_sum_over_tiles, (programs, splits))(
        parts, image_of(grad, vector_of(grad, columns), wide), image_of(image, vector, wide), count, chunk, groups,
        *(extent(size, wide) for size in tiles), _constant(down), _constant(across), channels_last, block, wide,
        num_warps=1,
    )  # fmt: skip
    if splits > 1:
        add_parts(parts, out)
