"""Batch normalisation, in any layout.

Each direction is a pass that sums over a channel and a pass that writes. With channels enough to fill the GPU, one
program does both and its second read comes from cache. Otherwise channels are split, and the passes are two launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton import tiling
from orchestrator.backends.triton.common import (
    implements,
    load,
    power_of_two,
    programs_to_fill,
    require,
    require_floats,
)
from orchestrator.backends.triton.tiling import Tiling, own_part, terms_of, tile_of

_MAX_SPLITS = 128


@triton.jit
def _vector(vector: tl.tuple, kept: tl.tensor, exists: tl.tensor, default: tl.constexpr) -> tl.tensor:
    """A per-channel argument, given as a pointer and a stride, or as None."""
    if vector is None:
        return tl.full(kept.shape, default, tl.float32)
    else:
        return load(vector[0] + kept * vector[1], exists)


@triton.jit
def _share(
    parts: tl.tensor, first: tl.tensor, second: tl.tensor, kept: tl.tensor, exists: tl.tensor, channels: tl.tensor,
) -> None:  # fmt: skip
    at = parts + tl.program_id(1) * 2 * channels + kept
    tl.store(at, first, exists)
    tl.store(at + channels, second, exists)


@triton.jit
def _gather(
    parts: tl.tensor, kept: tl.tensor, exists: tl.tensor, channels: tl.tensor, splits: tl.tensor, SPLITS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    split = tl.arange(0, SPLITS)[None, :]
    at, inside = parts + split * 2 * channels + kept[:, None], exists[:, None] & (split < splits)
    first, second = load(at, inside), load(at + channels, inside)
    if kept.shape[0] == 1:  # as scalars, or the compiler repeats the sum for each element that it is broadcast to
        return tl.sum(first) + tl.zeros([1], tl.float32), tl.sum(second) + tl.zeros([1], tl.float32)
    else:
        return tl.sum(first, 1), tl.sum(second, 1)


@triton.jit(do_not_specialize=["splits"])
def _forward(
    xs: tl.tensor, out: tl.tensor, weight: tl.tuple, bias: tl.tuple, running_mean: tl.tuple, running_var: tl.tuple,
    save_mean: tl.tensor, save_invstd: tl.tensor, parts: tl.tensor, splits: tl.tensor, momentum: tl.tensor,
    eps: tl.tensor, shape: tl.tuple, x_strides: tl.tuple, out_strides: tl.tuple, TRAINING: tl.constexpr,
    SUM: tl.constexpr, WRITE: tl.constexpr, SPLITS: tl.constexpr, KEPT: tl.constexpr, REDUCED: tl.constexpr,
    ACROSS: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    kept, exists, first, last = own_part(shape, KEPT, REDUCED, ACROSS, ALIGN, WIDE)
    if TRAINING:
        # Sums are taken around the channel's first element, so that a large mean does not swamp the variance.
        pivot = load(xs + kept * x_strides[0][0], exists)
    if SUM:
        sums, squares = tl.zeros([KEPT, REDUCED], tl.float32), tl.zeros([KEPT, REDUCED], tl.float32)
        block = first
        while block < last:
            reduced, inside = terms_of(block, exists, shape, REDUCED, ACROSS, ALIGN, WIDE)
            x = load(xs + tile_of(kept, reduced, shape, x_strides, ACROSS, ALIGN), inside)
            x = tl.where(inside, x - pivot[:, None], 0.0)
            sums, squares = sums + x, squares + x * x
            block += 1
        total, square = tl.sum(sums, 1), tl.sum(squares, 1)
        if not WRITE:
            _share(parts, total, square, kept, exists, shape[0])
    elif TRAINING:
        total, square = _gather(parts, kept, exists, shape[0], splits, SPLITS)
    if WRITE:
        if TRAINING:
            count = shape[1] * 1.0
            shift = total / count
            mean, variance = pivot + shift, tl.maximum(square / count - shift * shift, 0.0, tl.PropagateNan.ALL)
        else:
            mean, variance = _vector(running_mean, kept, exists, 0.0), _vector(running_var, kept, exists, 1.0)
        invstd = tl.rsqrt(variance + eps)
        scale, offset = invstd * _vector(weight, kept, exists, 1.0), _vector(bias, kept, exists, 0.0)
        if TRAINING:
            once = exists & (tl.program_id(1) == 0)
            tl.store(save_mean + kept, mean, once)
            tl.store(save_invstd + kept, invstd, once)
            if running_mean is not None:
                old_mean, old_variance = _vector(running_mean, kept, once, 0.0), _vector(running_var, kept, once, 1.0)
                tl.debug_barrier()  # several threads hold each channel, and all must read it before one writes
                unbiased = variance * count / (count - 1)
                tl.store(running_mean[0] + kept * running_mean[1], (1 - momentum) * old_mean + momentum * mean, once)
                tl.store(
                    running_var[0] + kept * running_var[1], (1 - momentum) * old_variance + momentum * unbiased, once
                )
        while last > first:  # backwards, since what was read last is likeliest to be in cache still
            last -= 1
            reduced, inside = terms_of(last, exists, shape, REDUCED, ACROSS, ALIGN, WIDE)
            x = load(xs + tile_of(kept, reduced, shape, x_strides, ACROSS, ALIGN), inside)
            y = (x - mean[:, None]) * scale[:, None] + offset[:, None]
            tl.store(out + tile_of(kept, reduced, shape, out_strides, ACROSS, ALIGN), y, inside)


@triton.jit(do_not_specialize=["splits"])
def _backward(
    xs: tl.tensor, grads: tl.tensor, out: tl.tensor, weight: tl.tuple, means: tl.tuple, spreads: tl.tuple,
    grad_weight: tl.tensor, grad_bias: tl.tensor, parts: tl.tensor, splits: tl.tensor, eps: tl.tensor, shape: tl.tuple,
    x_strides: tl.tuple, grad_strides: tl.tuple, out_strides: tl.tuple, TRAINING: tl.constexpr, SUM: tl.constexpr,
    WRITE: tl.constexpr, SPLITS: tl.constexpr, KEPT: tl.constexpr, REDUCED: tl.constexpr, ACROSS: tl.constexpr,
    ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`spreads` is the saved inverse deviation in training, and the running variance otherwise."""
    kept, exists, first, last = own_part(shape, KEPT, REDUCED, ACROSS, ALIGN, WIDE)
    mean, invstd = _vector(means, kept, exists, 0.0)[:, None], _vector(spreads, kept, exists, 1.0)
    if not TRAINING:
        invstd = tl.rsqrt(invstd + eps)
    scale = (invstd * _vector(weight, kept, exists, 1.0))[:, None]
    if SUM:
        sums, dots = tl.zeros([KEPT, REDUCED], tl.float32), tl.zeros([KEPT, REDUCED], tl.float32)
        block = first
        while block < last:
            reduced, inside = terms_of(block, exists, shape, REDUCED, ACROSS, ALIGN, WIDE)
            x = load(xs + tile_of(kept, reduced, shape, x_strides, ACROSS, ALIGN), inside)
            grad = load(grads + tile_of(kept, reduced, shape, grad_strides, ACROSS, ALIGN), inside)
            sums, dots = sums + grad, dots + grad * (x - mean)
            if not TRAINING:  # then the input's gradient does not depend on the sums
                tl.store(out + tile_of(kept, reduced, shape, out_strides, ACROSS, ALIGN), grad * scale, inside)
            block += 1
        total, dot = tl.sum(sums, 1), tl.sum(dots, 1)
        if not WRITE:
            _share(parts, total, dot, kept, exists, shape[0])
    else:
        total, dot = _gather(parts, kept, exists, shape[0], splits, SPLITS)
    if WRITE:
        tl.store(grad_weight + kept, dot * invstd, exists & (tl.program_id(1) == 0))
        tl.store(grad_bias + kept, total, exists & (tl.program_id(1) == 0))
        if TRAINING:
            count = shape[1] * 1.0
            centre, slope = (total / count)[:, None], (dot * invstd * invstd / count)[:, None]
            while last > first:
                last -= 1
                reduced, inside = terms_of(last, exists, shape, REDUCED, ACROSS, ALIGN, WIDE)
                x = load(xs + tile_of(kept, reduced, shape, x_strides, ACROSS, ALIGN), inside)
                grad = load(grads + tile_of(kept, reduced, shape, grad_strides, ACROSS, ALIGN), inside)
                result = (grad - centre - (x - mean) * slope) * scale
                tl.store(out + tile_of(kept, reduced, shape, out_strides, ACROSS, ALIGN), result, inside)


def _strided(vector: Tensor | None) -> tuple[Tensor, int] | None:
    return None if vector is None else (vector, vector.stride(-1))


def _plan(tensors: list[Tensor], summing: bool) -> tuple[Tiling, Tensor, list[dict[str, object]]]:
    """The tiling, room for the splits' sums, and the constants of each launch."""
    source = tensors[0]
    require(source.numel(), "empty batches")
    dims = [0, *range(2, source.dim())]
    crowded = source.shape[1] >= programs_to_fill(source.device) // 2 and source.stride(1) != 1
    unsplit = 0 if not summing else 2**17 if crowded else 2**14
    tiles = tiling.plan(tensors, dims, unsplit, _MAX_SPLITS if summing else 4096)
    parts = source.new_empty((tiles.splits if summing else 1, 2, tiles.kept), dtype=torch.float32)
    passes = [(summing, True)] if tiles.splits == 1 or not summing else [(True, False), (False, True)]
    gathered = 32 if power_of_two(tiles.splits) <= 32 else _MAX_SPLITS
    launches = [{"SUM": sums, "WRITE": writes, "SPLITS": gathered if summing > sums else 1} for sums, writes in passes]
    return tiles, parts, [launch | tiles.constants for launch in launches]


@implements("native_batch_norm")
def batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    require_floats(input, weight, bias, running_mean, running_var)
    require((running_mean is None) == (running_var is None), "one running statistic without the other")
    out = torch.empty_like(input)
    saved = [input.new_empty(input.shape[1] if training else 0, dtype=torch.float32) for _ in range(2)]
    tiles, parts, launches = _plan([input, out], summing=training)
    vectors = [_strided(vector) for vector in (weight, bias, running_mean, running_var)]
    for launch in launches:
        scalars = tiles.splits, float(momentum), float(eps)
        _forward[tiles.grid](
            input, out, *vectors, *saved, parts, *scalars, tiles.shape, *tiles.strides, training, **launch
        )
    return out, saved[0], saved[1]


@implements("native_batch_norm_backward")
def batch_norm_backward(
    grad_out: Tensor, input: Tensor, weight: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    save_mean: Tensor | None, save_invstd: Tensor | None, train: bool, eps: float, output_mask: list[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    statistics = (save_mean, save_invstd) if train else (running_mean, running_var)
    require_floats(grad_out, input, weight, *statistics)
    out = torch.empty_like(input)
    sums = [input.new_empty(input.shape[1], dtype=torch.float32 if weight is None else weight.dtype) for _ in range(2)]
    tiles, parts, launches = _plan([input, grad_out, out], summing=True)
    vectors = [_strided(vector) for vector in (weight, *statistics)]
    for launch in launches:
        grid = tiles.grid if train or launch["SUM"] else tiles.grid[:1]
        scalars = tiles.splits, float(eps)
        _backward[grid](
            input, grad_out, out, *vectors, *sums, parts, *scalars, tiles.shape, *tiles.strides, train, **launch
        )
    return tuple(result if wanted else None for result, wanted in zip((out, *sums), output_mask, strict=True))
