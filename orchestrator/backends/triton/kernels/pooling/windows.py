"""The sliding windows of average and max pooling, along one axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from orchestrator.backends.triton.lib.common import cdiv, require

Pair = int | Sequence[int]


class PoolWindow(NamedTuple):
    size: Any
    stride: Any
    padding: Any
    dilation: Any
    overhangs: Any = True  # Whether the last window goes past the image's end.


def slide(
    shape: Sequence[int], kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool
) -> tuple[list[int], list[PoolWindow]]:
    """The output's height and width, and the windows down and across. An empty stride means the kernel's size."""
    stride = stride if isinstance(stride, int) or stride else kernel_size
    counts, windows = [], []
    for length, window in zip(
        shape[-2:], map(PoolWindow, *map(_pair, (kernel_size, stride, padding, dilation))), strict=True
    ):
        require(min(window.size, window.stride, window.dilation) > 0, "a kernel size, stride or dilation under 1")
        require(0 <= window.padding <= window.size // 2, "padding that is negative, or more than half the kernel")
        counts.append(_count(length, window, ceil_mode))
        windows.append(window._replace(overhangs=last_end(window, counts[-1]) > length))
    return counts, windows


def _pair(value: Pair) -> tuple[int, int]:
    values = [value] if isinstance(value, int) else value
    require(len(values) in (1, 2), f"{len(values)} numbers for the two axes")
    return values[0], values[-1]


def _reach(window: PoolWindow) -> int:
    return (window.size - 1) * window.dilation + 1


def _count(length: int, window: PoolWindow, ceil_mode: bool) -> int:
    """With `ceil_mode` the last window may hang over the padding's end, but must start before the image's."""
    slack = length + 2 * window.padding - _reach(window)
    count = (cdiv(slack, window.stride) if ceil_mode else slack // window.stride) + 1
    count -= ceil_mode and (count - 1) * window.stride >= length + window.padding
    require(count > 0, "a window larger than the padded image")
    return count


def last_end(window: PoolWindow, count: int) -> int:
    """Where the last of `count` windows ends."""
    return (count - 1) * window.stride - window.padding + _reach(window)


def most_windows_over(window: PoolWindow, run: int = 1) -> int:
    """How many windows can touch `run` neighbouring positions, the first of which is a multiple of `run`."""
    starts = range(window.padding, window.padding + run * window.stride, run)
    return max((at + run - 1) // window.stride - (at - _reach(window)) // window.stride for at in starts)


def constant(window: PoolWindow) -> PoolWindow:
    """For a kernel's argument. Models use few kinds of window, and a build for each has no division by the stride."""
    return PoolWindow(*map(tl.constexpr, window))


@triton.jit
def window_start(index: tl.tensor, window: PoolWindow) -> tl.tensor:
    return index * window.stride - window.padding


@triton.jit
def in_image(position: tl.tensor, length: tl.tensor, window: PoolWindow) -> tl.tensor:
    """Whether a window's position is. Where none can be outside, the mask is a constant, which costs nothing."""
    inside = tl.full(position.shape, True, tl.int1)
    if window.padding > 0:
        inside &= position >= 0
    if window.overhangs:
        inside &= position < length
    return inside


@triton.jit
def first_window_over(position: tl.tensor, window: PoolWindow) -> tl.tensor:
    """The first that ends at or after this position."""
    earliest_start = position + window.padding - (window.size - 1) * window.dilation
    return tl.maximum(earliest_start + window.stride - 1, 0) // window.stride
