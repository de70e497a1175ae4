"""Max pooling with indices, and its backward. An index counts the pixels of one channel, row by row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.pooling.images import (
    Division,
    PoolImage,
    Tiling,
    channels_for,
    moved,
    new_images,
    opened,
    own_tile,
    pixels,
    require_gradient,
    require_images,
    store_pair,
    unrolling,
)
from orchestrator.backends.triton.kernels.pooling.windows import (
    Pair,
    PoolWindow,
    constant,
    first_window_over,
    in_image,
    most_windows_over,
    slide,
    window_start,
)
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.common import implements, load, require, require_floats


@triton.jit
def _padding_skipped(start: tl.tensor, window: PoolWindow) -> tl.tensor:
    """How far it is from a window's start to its first position in the image."""
    return (tl.maximum(-start, 0) + window.dilation - 1) // window.dilation * window.dilation


@triton.jit
def _max_pool(
    out: PoolImage, indices: PoolImage, source: PoolImage, division: Division, vertical: PoolWindow,
    horizontal: PoolWindow,
    UNROLL_ROWS: tl.constexpr, UNROLL_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A thread scans its window row by row. As in eager, the first of equal values wins, and the last NaN."""
    image, tile = opened(source), own_tile(division)
    top, left = window_start(tile.row, vertical), window_start(tile.column, horizontal)
    corner = pixels(image, tile, top, left)
    best = tl.full(corner.shape, float("-inf"), tl.float32)
    winner = _padding_skipped(top, vertical) * image.width + _padding_skipped(left, horizontal)  # from the corner
    for row in tl.range(vertical.size, loop_unroll_factor=UNROLL_ROWS):
        down = row * vertical.dilation
        for column in tl.range(horizontal.size, loop_unroll_factor=UNROLL_COLUMNS):
            right = column * horizontal.dilation
            inside = in_image(top + down, image.height, vertical) & in_image(left + right, image.width, horizontal)
            value = tl.load(moved(corner, image, down, right), inside, float("-inf")).to(tl.float32)
            wins = (value > best) | (value != value)
            best, winner = tl.where(wins, value, best), tl.where(wins, down * image.width + right, winner)
    tl.store(pixels(opened(out), tile, tile.row, tile.column), best)
    tl.store(pixels(opened(indices), tile, tile.row, tile.column), top * image.width + left + winner)


@triton.jit
def _max_pool_backward(
    out: PoolImage, grad: PoolImage, indices: PoolImage, division: Division, vertical: PoolWindow,
    horizontal: PoolWindow,
    CELL_ROWS: tl.constexpr, CELL_COLUMNS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    UNROLL_ROWS: tl.constexpr, UNROLL_COLUMNS: tl.constexpr, SPARING: tl.constexpr, PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    """A thread has a cell of pixels, and reads the ROWS by COLUMNS windows that touch it.

    Each pixel sums the gradients of the windows whose index is its own. With SPARING, only those gradients are read.
    """
    result, grads, winners, tile = opened(out), opened(grad), opened(indices), own_tile(division)
    row, column = tile.row * CELL_ROWS, tile.column * CELL_COLUMNS
    top, left = first_window_over(row, vertical), first_window_over(column, horizontal)
    own_index = row * result.width + column
    totals = (tl.zeros(tile.row.shape, tl.float32),) * (CELL_ROWS * CELL_COLUMNS)
    for down in tl.range(ROWS, loop_unroll_factor=UNROLL_ROWS):
        row_touches = (top + down < grads.height) & (window_start(top + down, vertical) < row + CELL_ROWS)
        for right in tl.range(COLUMNS, loop_unroll_factor=UNROLL_COLUMNS):
            touches = (left + right < grads.width) & (window_start(left + right, horizontal) < column + CELL_COLUMNS)
            touches &= row_touches
            winner = tl.load(moved(pixels(winners, tile, top, left), winners, down, right), touches, -1)
            ahead = winner.to(own_index.dtype) - own_index
            if SPARING:
                touches &= (ahead >= 0) & (ahead < CELL_ROWS * result.width) & (ahead % result.width < CELL_COLUMNS)
            value = load(moved(pixels(grads, tile, top, left), grads, down, right), touches)
            added = ()
            for at in tl.static_range(len(totals)):
                won = ahead == at // CELL_COLUMNS * result.width + at % CELL_COLUMNS
                added += (tl.where(won, totals[at] + value, totals[at]),)  # type: ignore[assignment]
            totals = added
    corner = pixels(result, tile, row, column)
    if PAIRED:
        for down in tl.static_range(CELL_ROWS):
            inside = row + down < result.height
            store_pair(moved(corner, result, down, 0), totals[2 * down], totals[2 * down + 1], inside)
    else:
        for at in tl.static_range(len(totals)):
            inside = (row + at // CELL_COLUMNS < result.height) & (column + at % CELL_COLUMNS < result.width)
            tl.store(moved(corner, result, at // CELL_COLUMNS, at % CELL_COLUMNS), totals[at], inside)


@implements("max_pool2d_with_indices")
def max_pool(
    self: Tensor, kernel_size: Pair, stride: Pair = (), padding: Pair = 0, dilation: Pair = 1, ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    require_floats(self)
    require_images(self)
    size, windows = slide(self.shape, kernel_size, stride, padding, dilation, ceil_mode)
    vertical, horizontal = windows
    out, indices = new_images(self, size), new_images(self, size, torch.int64)
    if out.numel():
        tiling = Tiling(out, self, most_channels=channels_for(vertical.size * horizontal.size))
        enqueue(_max_pool, tiling.grid)(
            *map(tiling.image, (out, indices, self)), tiling.division, *map(constant, windows),
            *unrolling(vertical.size, horizontal.size),
        )  # fmt: skip
    return out, indices


@implements("max_pool2d_with_indices_backward")
def max_pool_backward(
    grad_output: Tensor, self: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair,
    ceil_mode: bool, indices: Tensor,
) -> Tensor:  # fmt: skip
    require_floats(self)
    require_images(self, grad_output, indices)
    size, windows = slide(self.shape, kernel_size, stride, padding, dilation, ceil_mode)
    require_gradient(grad_output, self, size)
    require(indices.shape == grad_output.shape and indices.dtype is torch.int64, "indices unlike the forward's")
    out = new_images(self, self.shape[-2:])
    if out.numel():
        cell = _cell(windows[1])
        rows, columns = map(most_windows_over, windows, cell)
        tiling = Tiling(out, grad_output, indices, self, most_channels=2, cell=cell)  # Each holds a cell.
        # A warp that reads across the gradient's memory order takes a cache line for each element.
        sparing = tiling.channels_last and grad_output.stride(-3) > 1
        paired = cell[1] == 2 and not tiling.channels_last and out.shape[-1] % 2 == 0
        enqueue(_max_pool_backward, tiling.grid)(
            *map(tiling.image, (out, grad_output, indices)), tiling.division, *map(constant, windows),
            *cell, rows, columns, *unrolling(rows, columns), sparing, paired,
        )  # fmt: skip
    return out


def _cell(horizontal: PoolWindow) -> tuple[int, int]:
    """Neighbouring pixels lie under much the same windows, so a thread that has several reads less for each."""
    return 2, 2 if horizontal.stride > 1 else 1
