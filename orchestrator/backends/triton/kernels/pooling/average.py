"""Average pooling, with sliding or adaptive windows, as rules for `weighted_sum`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.pooling.images import new_images, require_gradient, require_images
from orchestrator.backends.triton.kernels.pooling.weighted_sum import Taps, WeightedAxis, weighted_sum
from orchestrator.backends.triton.kernels.pooling.windows import (
    Pair,
    PoolWindow,
    constant,
    first_window_over,
    in_image,
    last_end,
    most_windows_over,
    slide,
    window_start,
)
from orchestrator.backends.triton.lib.addressing import divisor, quotient
from orchestrator.backends.triton.lib.common import cdiv, implements, require, require_floats


class Sliding(NamedTuple):
    window: Any
    UNIFORM: Any  # Whether all windows have one divisor, which is then the sum's factor.
    MARGIN: Any  # How far beyond the image a position still counts towards the divisor.


class Adaptive(NamedTuple):
    by_length: Any
    by_windows: Any


@triton.jit
def _share(start: tl.tensor, length: tl.tensor, sliding: Sliding) -> tl.tensor:
    """The weight of each position in the window that starts here."""
    if sliding.UNIFORM:
        return 1.0
    else:
        count = tl.minimum(start + sliding.window.size, length + sliding.MARGIN) - tl.maximum(start, -sliding.MARGIN)
        return 1.0 / tl.maximum(count, 1).to(tl.float32)


@triton.jit
def _sliding_rule(index: tl.tensor, tap: tl.tensor, axis: WeightedAxis) -> tuple[tl.tensor, ...]:
    start = window_start(index, axis.settings.window)
    return (
        start,
        _share(start, axis.source_size, axis.settings),
        in_image(start + tap, axis.source_size, axis.settings.window),
    )


@triton.jit
def _sliding_backward_rule(position: tl.tensor, tap: tl.tensor, axis: WeightedAxis) -> tuple[tl.tensor, ...]:
    first = first_window_over(position, axis.settings.window)
    start = window_start(first + tap, axis.settings.window)
    return first, _share(start, axis.result_size, axis.settings), (start <= position) & (first + tap < axis.source_size)


@triton.jit
def _adaptive_window(
    index: tl.tensor, length: tl.tensor, windows: tl.tensor, adaptive: Adaptive
) -> tuple[tl.tensor, tl.tensor]:
    """Where it starts and ends: its even share of the length, rounded outwards."""
    start = quotient(index * length, adaptive.by_windows, False)
    return start, quotient((index + 1) * length + windows - 1, adaptive.by_windows, False)


@triton.jit
def _adaptive_rule(index: tl.tensor, tap: tl.tensor, axis: WeightedAxis) -> tuple[tl.tensor, ...]:
    start, end = _adaptive_window(index, axis.source_size, axis.result_size, axis.settings)
    return start, 1.0 / (end - start).to(tl.float32), start + tap < end


@triton.jit
def _adaptive_backward_rule(position: tl.tensor, tap: tl.tensor, axis: WeightedAxis) -> tuple[tl.tensor, ...]:
    first = quotient(position * axis.source_size, axis.settings.by_length, False)
    index = tl.minimum(first + tap, axis.source_size - 1)
    start, end = _adaptive_window(index, axis.result_size, axis.source_size, axis.settings)
    return first, 1.0 / (end - start).to(tl.float32), (start <= position) & (first + tap < axis.source_size)


def _sliding(
    image: Tensor, pooled: Tensor, windows: Sequence[PoolWindow], count_include_pad: bool, divisor_override: int | None
) -> tuple[list[Sliding], float]:
    """Each axis' settings, and the factor of the sums."""
    require(divisor_override != 0, "a divisor of 0")
    settings, count = [], 1
    for length, outputs, window in zip(image.shape[-2:], pooled.shape[-2:], windows, strict=True):
        margin = window.padding if count_include_pad else 0
        all_count = margin == window.padding and last_end(window, outputs) <= length + margin
        uniform = all_count or divisor_override is not None
        settings.append(Sliding(constant(window), tl.constexpr(uniform), tl.constexpr(margin)))
        count *= window.size if uniform else 1
    return settings, 1 / (divisor_override or count)


@implements("avg_pool2d")
def avg_pool(
    self: Tensor, kernel_size: Pair, stride: Pair = (), padding: Pair = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    require_floats(self)
    require_images(self)
    size, windows = slide(self.shape, kernel_size, stride, padding, 1, ceil_mode)
    out = new_images(self, size)
    settings, factor = _sliding(self, out, windows, count_include_pad, divisor_override)
    rows, columns = map(Taps, (window.size for window in windows), settings)
    return weighted_sum(out, self, _sliding_rule, rows, columns, factor)


@implements("avg_pool2d_backward")
def avg_pool_backward(
    grad_output: Tensor, self: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, ceil_mode: bool,
    count_include_pad: bool, divisor_override: int | None,
) -> Tensor:  # fmt: skip
    require_floats(self)
    require_images(self, grad_output)
    size, windows = slide(self.shape, kernel_size, stride, padding, 1, ceil_mode)
    require_gradient(grad_output, self, size)
    settings, factor = _sliding(self, grad_output, windows, count_include_pad, divisor_override)
    rows, columns = map(Taps, map(most_windows_over, windows), settings)
    return weighted_sum(new_images(self, self.shape[-2:]), grad_output, _sliding_backward_rule, rows, columns, factor)


def _adaptive(length: int, windows: int) -> Adaptive:
    require((length + 1) * (windows + 1) < 2**31, "an input size times an output size past 2^31")
    return Adaptive(divisor(length, False), divisor(windows, False))


def _most_overlapped(parts: int, by: int) -> int:
    """A line is cut evenly into `parts`, and again into `by` pieces. How many of the parts can one piece overlap?"""
    return cdiv(parts + by - math.gcd(parts, by), by)


@implements("_adaptive_avg_pool2d")
def adaptive_avg_pool(self: Tensor, output_size: Sequence[int]) -> Tensor:
    require_floats(self)
    require_images(self)
    require(len(output_size) == 2 and min(output_size) >= 0, f"an output size of {output_size}")
    out = new_images(self, output_size)
    if not out.numel():
        return out
    rows, columns = (
        Taps(_most_overlapped(length, windows), _adaptive(length, windows))
        for length, windows in zip(self.shape[-2:], output_size, strict=True)
    )
    return weighted_sum(out, self, _adaptive_rule, rows, columns)


@implements("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool_backward(grad_output: Tensor, self: Tensor) -> Tensor:
    require_floats(self)
    require_images(self, grad_output)
    require_gradient(grad_output, self, grad_output.shape[-2:])
    rows, columns = (
        Taps(_most_overlapped(windows, length), _adaptive(length, windows))
        for length, windows in zip(self.shape[-2:], grad_output.shape[-2:], strict=True)
    )
    return weighted_sum(new_images(self, self.shape[-2:]), grad_output, _adaptive_backward_rule, rows, columns)
