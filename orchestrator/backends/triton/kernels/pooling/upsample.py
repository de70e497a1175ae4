"""Nearest and bilinear resizing, up or down. Positions are worked out in f32, with the roundings of eager on a GPU."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.pooling.images import (
    Division,
    PoolImage,
    Tiling,
    new_images,
    opened,
    own_tile,
    pixels,
    require_images,
    store_pair,
)
from orchestrator.backends.triton.kernels.pooling.weighted_sum import Taps, WeightedAxis, weighted_sum
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.common import implements, require, require_floats

Size = Sequence[int]


class Resize(NamedTuple):
    """One axis of the forward operator."""

    before: int
    after: int
    scale: float | None  # The caller's, which need not be the ratio of the two sizes.

    @property
    def step(self) -> float:
        """How far the input moves for one position of the output."""
        return _f32(1 / self.scale if self.scale else self.before / self.after)


class Spread(NamedTuple):
    scale: Any


class SourcePositions(NamedTuple):
    """Output position `at` lies at `step * (at + centre) - centre` of the input."""

    step: Any
    inverse_step: Any
    centre: Any


@triton.jit
def _nearest_source(position: tl.tensor, step: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum((position.to(tl.float32) * step).to(position.dtype), length - 1)


@triton.jit
def _nearest(
    out: PoolImage, source: PoolImage, division: Division, row_step: tl.tensor, column_step: tl.tensor,
    ROWS: tl.constexpr, PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    """A thread writes a value to ROWS rows, and if PAIRED to two columns, that are known to share their source."""
    result, image, tile = opened(out), opened(source), own_tile(division)
    row, column = tile.row * ROWS, tile.column * (2 if PAIRED else 1)
    top, left = _nearest_source(row, row_step, image.height), _nearest_source(column, column_step, image.width)
    value = tl.load(pixels(image, tile, top, left))
    for down in tl.static_range(ROWS):
        if PAIRED:
            store_pair(pixels(result, tile, row + down, column), value, value, True)
        else:
            tl.store(pixels(result, tile, row + down, column), value)


@triton.jit
def _nearest_backward_rule(position: tl.tensor, tap: tl.tensor, axis: WeightedAxis) -> tuple[tl.tensor, ...]:
    first = tl.ceil(position.to(tl.float32) * axis.settings.scale).to(position.dtype)
    end = tl.ceil((position + 1).to(tl.float32) * axis.settings.scale).to(position.dtype)
    return first, 1.0, first + tap < tl.minimum(end, axis.source_size)


@triton.jit
def _on_line(position: tl.tensor, line: SourcePositions, length: tl.tensor) -> tl.tensor:
    exact = line.step * (position.to(tl.float32) + line.centre) - line.centre
    return tl.minimum(tl.maximum(exact, 0.0), (length - 1).to(tl.float32))


@triton.jit
def _bilinear_rule(position: tl.tensor, tap: tl.tensor, axis: WeightedAxis) -> tuple[tl.tensor, ...]:
    exact = _on_line(position, axis.settings, axis.source_size)
    first = exact.to(position.dtype)
    past = exact - first.to(tl.float32)
    return first, tl.where(tap == 0, 1.0 - past, past), (tap == 0) | (first + 1 < axis.source_size)


@triton.jit
def _bilinear_backward_rule(position: tl.tensor, tap: tl.tensor, axis: WeightedAxis) -> tuple[tl.tensor, ...]:
    """The outputs that lie within 1 of this input. Rounding can only drop one whose weight is itself a rounding."""
    line, here = axis.settings, position.to(tl.float32)
    first = tl.maximum(tl.ceil((here - 1.0 + line.centre) * line.inverse_step - line.centre), 0.0).to(position.dtype)
    weight = 1.0 - tl.abs(_on_line(first + tap, line, axis.result_size) - here)
    return first, weight, (weight > 0) & (first + tap < axis.source_size)


def _f32(value: float) -> float:
    return float(np.float32(value))


def _resizes(tensor: Tensor, before: Size, after: Size, *scales: float | None) -> list[Resize]:
    require_floats(tensor)
    require_images(tensor, dims=[4])
    require(len(before) == len(after) == 2 and min(*before, *after) > 0, f"resizing from {before} to {after}")
    require(max(*before, *after) <= 2**24, "sizes that f32 cannot hold")
    if tuple(before) == tuple(after):  # Eager then copies, whatever the scales.
        scales = None, None
    axes = list(map(Resize, before, after, (scale if scale and scale > 0 else None for scale in scales)))
    for axis in axes:
        require((axis.after - 1) * axis.step < axis.before, "a scale that reaches past the input")
        ignored = axis.after in (axis.before, 2 * axis.before) and axis.step != axis.before / axis.after
        _require_one_answer(tensor, not ignored)
    return axes


def _require_one_answer(tensor: Tensor, devices_agree: bool) -> None:
    require(devices_agree or tensor.device.type != "cpu", "CPU tensors where eager's answer differs from a GPU's")


def _backward_resizes(grad: Tensor, output_size: Size, input_size: Size, *scales: float | None) -> list[Resize]:
    require(grad.shape == (*input_size[:2], *output_size), "a gradient whose shape is not the output's")
    return _resizes(grad, input_size[2:], output_size, *scales)


def _size_and_scales(image: Tensor, size: Size | None, scales: Sequence[float] | None) -> tuple[Size, Sequence[Any]]:
    """The `.vec` forms take one or the other."""
    require((size is None) != (scales is None), "both or neither of a size and scale factors")
    if scales is None:
        return size or (), (None, None)
    require(image.dim() == 4 and len(scales) == 2, "anything but two scale factors for a batch of images")
    return [int(length * scale) for length, scale in zip(image.shape[2:], scales, strict=True)], scales


@implements("upsample_nearest2d")
def nearest(self: Tensor, output_size: Size, scales_h: float | None = None, scales_w: float | None = None) -> Tensor:
    rows, columns = _resizes(self, self.shape[2:], output_size, scales_h, scales_w)
    out = new_images(self, output_size)
    if out.numel():
        cell = _cell(out, rows, columns)
        tiling = Tiling(out, self, most_channels=8, cell=cell)
        enqueue(_nearest, tiling.grid)(
            tiling.image(out), tiling.image(self), tiling.division, rows.step, columns.step, cell[0], cell[1] == 2
        )
    return out


def _cell(out: Tensor, rows: Resize, columns: Resize) -> tuple[int, int]:
    """Where the scale is a power of two, each even position has the same source as the next."""
    tall, wide = (
        axis.after % 2 == 0 and axis.step < 1 and math.log2(axis.step).is_integer() for axis in (rows, columns)
    )
    return 2 if tall else 1, 2 if wide and out.stride(3) == 1 else 1


@implements("upsample_nearest2d.vec")
def nearest_vec(input: Tensor, output_size: Size | None, scale_factors: Sequence[float] | None) -> Tensor:
    size, scales = _size_and_scales(input, output_size, scale_factors)
    return nearest(input, size, *scales)


def _spread(grad: Tensor, axis: Resize) -> Taps:
    """A GPU multiplies by the scale, where a CPU goes by the forward's division. At a boundary they may round apart."""
    scale = np.float32(axis.scale or axis.after / axis.before)
    counts = np.diff(np.ceil(np.arange(axis.before + 1, dtype=np.float32) * scale).clip(max=axis.after))
    sources = (np.arange(axis.after, dtype=np.float32) * np.float32(axis.step)).astype(int).clip(max=axis.before - 1)
    _require_one_answer(grad, np.array_equal(counts, np.bincount(sources, minlength=axis.before)))
    return Taps(int(counts.max()), Spread(float(scale)))


@implements("upsample_nearest2d_backward")
def nearest_backward(
    grad_output: Tensor, output_size: Size, input_size: Size, scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:  # fmt: skip
    axes = _backward_resizes(grad_output, output_size, input_size, scales_h, scales_w)
    rows, columns = (_spread(grad_output, axis) for axis in axes)
    return weighted_sum(new_images(grad_output, input_size[2:]), grad_output, _nearest_backward_rule, rows, columns)


def _line(axis: Resize, align_corners: bool) -> SourcePositions:
    step = axis.step
    if align_corners:
        step = _f32((axis.before - 1) / (axis.after - 1)) if axis.after > 1 else 0.0
    return SourcePositions(step, 1 / step if step else 0.0, 0.0 if align_corners else 0.5)


@implements("upsample_bilinear2d")
def bilinear(
    self: Tensor, output_size: Size, align_corners: bool, scales_h: float | None = None, scales_w: float | None = None
) -> Tensor:
    if self.shape[2:] == tuple(output_size):  # A weight of 0 would turn an infinity beside it into NaN.
        return nearest(self, output_size)
    axes = _resizes(self, self.shape[2:], output_size, scales_h, scales_w)
    rows, columns = (Taps(2, _line(axis, align_corners)) for axis in axes)
    return weighted_sum(new_images(self, output_size), self, _bilinear_rule, rows, columns)


@implements("upsample_bilinear2d.vec")
def bilinear_vec(
    input: Tensor, output_size: Size | None, align_corners: bool, scale_factors: Sequence[float] | None
) -> Tensor:
    size, scales = _size_and_scales(input, output_size, scale_factors)
    return bilinear(input, size, align_corners, *scales)


def _outputs_within_one(axis: Resize, align_corners: bool) -> Taps:
    line = _line(axis, align_corners)
    return Taps(min(math.ceil(2 / line.step), axis.after) if line.step else axis.after, line)


@implements("upsample_bilinear2d_backward")
def bilinear_backward(
    grad_output: Tensor, output_size: Size, input_size: Size, align_corners: bool, scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:  # fmt: skip
    axes = _backward_resizes(grad_output, output_size, input_size, scales_h, scales_w)
    rows, columns = (_outputs_within_one(axis, align_corners) for axis in axes)
    return weighted_sum(new_images(grad_output, input_size[2:]), grad_output, _bilinear_backward_rule, rows, columns)
