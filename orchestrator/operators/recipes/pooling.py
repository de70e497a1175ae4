"""Pooling and resampling."""

import math

import torch
from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.operator import parameters_of
from orchestrator.operators.recipes.pointwise import plant_nan, signed
from orchestrator.operators.recipes.reduction import picked
from orchestrator.operators.rules import (
    HALVES,
    MOVES,
    NAN,
    SELECTS,
    Check,
    define,
    extend,
    retype,
)

_WINDOW = ("kernel_size", "stride", "padding", "dilation")


def _max_pool(draw: Draw) -> None:
    if draw.round is Round.SMALL:
        draw.uniform("self", -8, -1)  # so that padding with zeros would win
    signed(draw)
    if draw.round is Round.SPECIAL and draw["self"].is_floating_point() and draw["self"].shape[:-2].numel() > 1:
        draw["self"][(-1,) * (draw["self"].dim() - 2)].fill_(-math.inf)  # so that a finite start would


def _average(draw: Draw) -> None:
    signed(draw)
    plant_nan(draw, "self")


def _in_window(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    values, indices = outputs
    source = call["self"]
    size, stride, padding, dilation = (
        _pair(call[name] or call["kernel_size"] * (name == "stride")) for name in _WINDOW
    )
    inside = torch.ones_like(indices, dtype=torch.bool)
    for axis, position in enumerate((indices // source.shape[-1], indices % source.shape[-1])):
        starts = torch.arange(indices.shape[axis - 2], device=indices.device) * stride[axis] - padding[axis]
        step = position - (starts if axis else starts[:, None])
        inside &= (step >= 0) & (step < size[axis] * dilation[axis]) & (step % dilation[axis] == 0)
    pointed = picked(source.flatten(-2), -1, indices.flatten(-2))
    if source.is_cuda and source.dim() == 4 and source.stride(1) == 1:
        # With channels last, eager gives a window that holds only -inf the index 0, wherever the window lies.
        inside |= (as_eager := values.isneginf() & (indices == 0))
        pointed["the values indexed"].masked_fill_(as_eager.flatten(-2), -math.inf)
    return {"output 0": values, "whether each index is in its window": inside} | pointed


def _in_plane(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    dims = next(dims for dims in (1, 2, 3) if f"{dims}d" in call.operator.base_name)
    return {"output 0": outputs[0]} | picked(call["self"].flatten(-dims), -1, outputs[1].flatten(-dims))


def _indices_of_maxima(draw: Draw) -> None:
    signed(draw)
    forward = getattr(torch.ops.aten, draw.call.operator.base_name.removesuffix("_backward")).default
    given = {name: draw[name] for name in parameters_of(forward) if name in draw.call}
    if "output_size" in parameters_of(forward):
        given["output_size"] = draw["indices"].shape[-3 if "3d" in str(forward) else -2 :]
    draw.assign("indices", forward(**given)[1])


def _pair(value: int | list[int]) -> list[int]:
    return [value] * 2 if isinstance(value, int) else ((value or [0]) * 2)[:2]


def _grid(draw: Draw) -> None:
    draw.uniform("grid", -1.1, 1.1)
    if draw.round in (Round.LARGE, Round.SMALL):  # Far outside, where a reflection folds more than once.
        draw.plant("grid", [sign * far for far in (1.37, 2.61, 3.29, 5.83) for sign in (1, -1)])


def _half_grid(call: Call, device: torch.device) -> str | None:
    if device.type == "cpu" and retype(call, HALVES, "f32"):
        return "half tensors became f32: CPU's half-precision grid sampling is wrong on large images"
    return None


define("max_pool2d_with_indices", Check.TIES, _max_pool, observe=_in_window, **SELECTS)
define("max_pool1d max_pool2d max_pool3d", Check.EXACT, _max_pool, **SELECTS)
define(
    "max_pool1d_with_indices max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
    Check.TIES,
    _max_pool,
    observe=_in_plane,
    **SELECTS,
)
define(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
    "adaptive_max_pool2d_backward adaptive_max_pool3d_backward",
    Check.SUMMED,
    _indices_of_maxima,
    large=64,
    unread=["self"],
)
extend(
    "avg_pool1d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool3d",
    Check.SUMMED,
    signed,
    specials=NAN,
)
define("avg_pool2d _adaptive_avg_pool2d", Check.SUMMED, _average, large=4096)
define(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    Check.EXACT,
    signed,
    gathered=["self", "input"],
    **MOVES,
)
define("upsample_bilinear2d upsample_bicubic2d", Check.SUMMED)
define("upsample_nearest2d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward", Check.SUMMED)
define("grid_sampler_2d grid_sampler_2d_backward", Check.SUMMED, _grid, large=2, adapt=_half_grid)
