"""Batch normalisation, in any layout.

Each direction is a pass that sums over a channel and a pass that writes. With channels enough to fill the GPU, one
program does both, and holds a short channel in registers or reads a long one again from cache. Otherwise channels are
split, and the passes are two launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.aliasing import Writes
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib import tiling
from orchestrator.backends.triton.lib.addressing import offsets
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    REGISTER_CAP,
    can_overlap,
    cdiv,
    clamped,
    implements,
    let_next_start,
    load,
    power_of_two,
    require,
    require_floats,
    wait_for_previous,
)
from orchestrator.backends.triton.lib.tiling import (
    Layout,
    ReductionLaunch,
    ReductionTile,
    own_part,
    read,
    terms_of,
    tile_of,
)

_MAX_SPLITS = 128


@triton.jit
def _at(vector: tl.tuple, kept: tl.tensor) -> tl.tensor:
    return vector[0] + kept.to(tl.int64) * vector[1]


@triton.jit
def _vector(vector: tl.tuple, kept: tl.tensor, exists: tl.tensor, default: tl.constexpr) -> tl.tensor:
    """A per-channel argument, given as a pointer and a stride, or as None."""
    if vector is None:
        return tl.full(kept.shape, default, tl.float32)
    else:
        return load(_at(vector, kept), exists)


@triton.jit
def _sum_tile(tile: tl.tensor) -> tl.tensor:
    if tile.shape[0] == 1:  # as a scalar, or the compiler repeats the sum for each element that it is broadcast to
        return tl.sum(tile) + tl.zeros([1], tl.float32)
    else:
        return tl.sum(tile, 1)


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
    return _sum_tile(load(at, inside)), _sum_tile(load(at + channels, inside))


@triton.jit
def _pivot(starts: tl.tensor, exists: tl.tensor, count: tl.tensor, walk: tl.tuple, LONG: tl.constexpr) -> tl.tensor:
    """Sums are taken around a typical element, so that a large mean does not swamp the variance: a median of three."""
    first, last = load(starts, exists), load(starts + offsets(count - 1, walk), exists)
    middle = load(starts + offsets(count // 2, walk), exists)
    pivot = tl.maximum(tl.minimum(first, last), tl.minimum(tl.maximum(first, last), middle))
    if LONG:  # noqa: SIM102
        if count >= 2**17:
            # So many values on both sides of zero have a tiny mean, which the pivot would swamp in its turn. These
            # are separate loads, since a tile of them would make the compiler lay the whole kernel out otherwise.
            beyond_zero = tl.zeros_like(pivot)
            for at in tl.static_range(1, 17):
                value = load(starts + offsets(count * 0 + at, walk), exists)
                beyond_zero += tl.where(value * pivot < 0, tl.abs(value), 0.0)
            pivot = tl.where(beyond_zero > tl.abs(pivot), 0.0, pivot)
    return pivot


@triton.jit
def _moments(
    x: tl.tuple, pivot: tl.tensor, block: tl.tensor, exists: tl.tensor, count: tl.tensor, ACROSS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    sums, squares = 0.0, 0.0
    for ahead in tl.static_range(len(x)):
        inside = terms_of(block + ahead, exists, count, x[0].shape[1], ACROSS, ALIGN)[1]
        moved = tl.where(inside, x[ahead] - pivot[:, None], 0.0)
        sums, squares = sums + moved, squares + moved * moved
    return sums, squares


@triton.jit
def _products(x: tl.tuple, grad: tl.tuple, mean: tl.tensor) -> tl.tuple:
    sums, dots = grad[0], grad[0] * (x[0] - mean[:, None])
    for ahead in tl.static_range(1, len(x)):
        sums, dots = sums + grad[ahead], dots + grad[ahead] * (x[ahead] - mean[:, None])
    return sums, dots


@triton.jit
def _write(
    out: tl.tensor, walks: tl.tuple, x: tl.tuple, grad: tl.tuple, line: tl.tuple, block: tl.tensor, kept: tl.tensor,
    exists: tl.tensor, count: tl.tensor, ACROSS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """`line` holds each channel's coefficients: (mean, slope, offset) forward, those and the gradient's scale backward,
    and that scale alone outside training.
    """
    for ahead in tl.static_range(len(x)):
        reduced, inside = terms_of(block + ahead, exists, count, x[0].shape[1], ACROSS, ALIGN)
        if len(line) == 1:
            result = grad[ahead] * line[0][:, None]
        else:
            result = (x[ahead] - line[0][:, None]) * line[1][:, None] + line[2][:, None]
            if len(line) == 4:
                result = (grad[ahead] - result) * line[3][:, None]
        tl.store(tile_of(out, kept, reduced, walks), result, inside)


@triton.jit(do_not_specialize=["splits", *tiling.COUNTS])
def _forward(
    xs: tl.tensor, out: tl.tensor, weight: tl.tuple, bias: tl.tuple, running_mean: tl.tuple, running_var: tl.tuple,
    save_mean: tl.tensor, save_invstd: tl.tensor, parts: tl.tensor, splits: tl.tensor, momentum: tl.tensor,
    eps: tl.tensor, kept_count: tl.tensor, reduced_count: tl.tensor, chunk: tl.tensor, x_walks: tl.tuple,
    out_walks: tl.tuple, TRAINING: tl.constexpr, SUM: tl.constexpr, WRITE: tl.constexpr, SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr, KEPT: tl.constexpr, REDUCED: tl.constexpr, DEPTH: tl.constexpr, ACROSS: tl.constexpr,
    ALIGN: tl.constexpr, WIDE: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP and not WRITE)
    kept, exists, first, last = own_part(kept_count, reduced_count, chunk, KEPT, REDUCED, ACROSS, ALIGN, WIDE, WHOLE)
    # Everything that can be is asked for at once, so that memory's latency is paid once.
    ONCE: tl.constexpr = WHOLE or not SUM
    x = read(xs, x_walks, first, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, ONCE)
    if WRITE:
        scale, offset = _vector(weight, kept, exists, 1.0), _vector(bias, kept, exists, 0.0)
        mean, variance = _vector(running_mean, kept, exists, 0.0), _vector(running_var, kept, exists, 1.0)
    if TRAINING:
        pivot = _pivot(xs + offsets(kept, x_walks[0]), exists, reduced_count, x_walks[1], not WHOLE)
    if SUM:
        sums, squares = _moments(x, pivot, first, exists, reduced_count, ACROSS, ALIGN)
        if not WHOLE:
            block = first + DEPTH
            while block < last:
                more = read(xs, x_walks, block, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, False)
                moments = _moments(more, pivot, block, exists, reduced_count, ACROSS, ALIGN)
                sums, squares, block = sums + moments[0], squares + moments[1], block + DEPTH
        total, square = _sum_tile(sums), _sum_tile(squares)
        if not WRITE:
            _share(parts, total, square, kept, exists, kept_count)
    elif TRAINING:
        wait_for_previous(OVERLAP)
        total, square = _gather(parts, kept, exists, kept_count, splits, SPLITS)
    if WRITE:
        if TRAINING:
            count, once = reduced_count * 1.0, exists & (tl.program_id(1) == 0)
            old_mean, old_variance, shift = mean, variance, total / count
            mean, variance = pivot + shift, tl.maximum(square / count - shift * shift, 0.0, tl.PropagateNan.ALL)
        invstd = tl.rsqrt(variance + eps)
        line = mean, invstd * scale, offset
        if WHOLE or not SUM:
            _write(out, out_walks, x, x, line, first, kept, exists, reduced_count, ACROSS, ALIGN)
            first += DEPTH
        if not WHOLE:
            last = first + tl.cdiv(last - first, DEPTH) * DEPTH
            while last > first:  # backwards, since what was read last is likeliest to be in cache still
                last -= DEPTH
                again = read(xs, x_walks, last, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, True)
                _write(out, out_walks, again, again, line, last, kept, exists, reduced_count, ACROSS, ALIGN)
        if TRAINING:
            tl.store(save_mean + kept, mean, once)
            tl.store(save_invstd + kept, invstd, once)
            if running_mean is not None:
                tl.debug_barrier()  # several threads hold each channel, and all must read it before one writes
                variance = (1 - momentum) * old_variance + momentum * variance * count / (count - 1)
                tl.store(_at(running_mean, kept), (1 - momentum) * old_mean + momentum * mean, once)
                tl.store(_at(running_var, kept), variance, once)


@triton.jit(do_not_specialize=["splits", *tiling.COUNTS])
def _backward(
    xs: tl.tensor, grads: tl.tensor, out: tl.tensor, weight: tl.tuple, means: tl.tuple, spreads: tl.tuple,
    grad_weight: tl.tensor, grad_bias: tl.tensor, parts: tl.tensor, splits: tl.tensor, eps: tl.tensor,
    kept_count: tl.tensor, reduced_count: tl.tensor, chunk: tl.tensor, x_walks: tl.tuple, grad_walks: tl.tuple,
    out_walks: tl.tuple, TRAINING: tl.constexpr, SUM: tl.constexpr, WRITE: tl.constexpr, SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr, KEPT: tl.constexpr, REDUCED: tl.constexpr, DEPTH: tl.constexpr, ACROSS: tl.constexpr,
    ALIGN: tl.constexpr, WIDE: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    """`spreads` is the saved inverse deviation in training, and the running variance otherwise.

    Outside training the input's gradient does not depend on the sums, and is written as they are taken.
    """
    let_next_start(OVERLAP and not WRITE)
    kept, exists, first, last = own_part(kept_count, reduced_count, chunk, KEPT, REDUCED, ACROSS, ALIGN, WIDE, WHOLE)
    ONCE: tl.constexpr = WHOLE or not SUM or not TRAINING
    if SUM or TRAINING:
        x = read(xs, x_walks, first, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, ONCE)
        grad = read(grads, grad_walks, first, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, ONCE)
    mean, invstd = _vector(means, kept, exists, 0.0), _vector(spreads, kept, exists, 1.0)
    if not TRAINING:
        invstd = tl.rsqrt(invstd + eps)
    scale = invstd * _vector(weight, kept, exists, 1.0)
    if SUM:
        sums, dots = _products(x, grad, mean)
        if not TRAINING:
            _write(out, out_walks, x, grad, (scale,), first, kept, exists, reduced_count, ACROSS, ALIGN)
        if not WHOLE:
            block = first + DEPTH
            while block < last:
                more = (
                    read(xs, x_walks, block, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, ONCE),
                    read(grads, grad_walks, block, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, ONCE),
                )
                if not TRAINING:
                    _write(out, out_walks, *more, (scale,), block, kept, exists, reduced_count, ACROSS, ALIGN)
                products = _products(*more, mean)
                sums, dots, block = sums + products[0], dots + products[1], block + DEPTH
        total, dot = _sum_tile(sums), _sum_tile(dots)
        if not WRITE:
            _share(parts, total, dot, kept, exists, kept_count)
    else:
        wait_for_previous(OVERLAP)
        total, dot = _gather(parts, kept, exists, kept_count, splits, SPLITS)
    if WRITE:
        if TRAINING:
            count = reduced_count * 1.0
            line = mean, dot * invstd * invstd / count, total / count, scale
            if WHOLE or not SUM:
                _write(out, out_walks, x, grad, line, first, kept, exists, reduced_count, ACROSS, ALIGN)
                first += DEPTH
            if not WHOLE:
                last = first + tl.cdiv(last - first, DEPTH) * DEPTH
                while last > first:
                    last -= DEPTH
                    again = (
                        read(xs, x_walks, last, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, True),
                        read(grads, grad_walks, last, kept, exists, reduced_count, REDUCED, DEPTH, ACROSS, ALIGN, True),
                    )
                    _write(out, out_walks, *again, line, last, kept, exists, reduced_count, ACROSS, ALIGN)
        tl.store(grad_weight + kept, dot * invstd, exists & (tl.program_id(1) == 0))
        tl.store(grad_bias + kept, total, exists & (tl.program_id(1) == 0))


def _strided(vector: Tensor | None) -> tuple[Tensor, int] | None:
    return None if vector is None else (vector, vector.stride(-1))


def _tile(layout: Layout, training: bool, backward: bool) -> ReductionTile:
    channels, length, vector, units = layout.kept, layout.reduced, layout.vector, layout.multiprocessors
    padded, summing = max(power_of_two(length), 128 if layout.across else 256), training or backward
    most = _MAX_SPLITS if summing else 4096
    if INTERPRETED:
        return tiling.interpreter_tile(layout)
    if layout.across:
        if length <= 1024:
            lanes = min(padded, 256)
            return ReductionTile(
                min(vector, power_of_two(channels)), lanes, padded // lanes, clamped(lanes // 32, 1, 8), 1
            )
        kept = min(4 * vector, power_of_two(channels))
        return ReductionTile(
            kept, 128 * vector // kept, 4, 4, min(4 * units // cdiv(channels, kept), most), 2 * REGISTER_CAP
        )
    accesses = length // vector
    # With a program for each channel, this share of the multiprocessors' time is used. Splitting costs a launch.
    busy = channels / (cdiv(channels, units) * units)
    if length > 2048 and not summing:
        return ReductionTile(1, 128 * vector, 2 if vector >= 4 else 4, 4, min(8 * units // channels, most))
    if length > 2**14 and busy <= (0.5 if accesses <= 2**15 else 0.8):
        depth, crowd = (8, 16) if vector < 4 else (2, 4) if backward else (4, 8)
        return ReductionTile(1, 256 * vector, depth, 8, min(crowd * units // channels, most), REGISTER_CAP)
    # The channels in progress at one time must fit in L2, so longer ones get wider programs.
    narrow = vector < 4 or (accesses <= 2**12 and channels > 2 * units)
    widest = 32 if channels <= units or length >= 2**16 else 8 if narrow else 16
    warps = clamped(padded // (32 * (16 if padded > 1024 or vector < 4 else 8)), 1, widest)
    warps = 4 if warps == 2 else warps  # one size fewer to build
    lanes = min(32 * warps * vector, padded)
    if padded // lanes * max(vector, 2) <= (16 if backward and warps == 32 else 32):
        return ReductionTile(1, lanes, padded // lanes, warps, 1)
    return ReductionTile(1, lanes, 8 if vector < 4 and warps == 32 else 2 if backward and vector == 8 else 4, warps, 1)


def _prepare(
    tensors: list[Tensor], training: bool, backward: bool
) -> tuple[Layout, ReductionLaunch, Tensor | None, list[dict[str, object]]]:
    """The layout, the launch, room for the splits' sums, and the constants of each pass."""
    source = tensors[0]
    require(source.numel(), "empty batches")
    layout = tiling.layout_of(tensors, [0, *range(2, source.dim())])
    launch = tiling.launch(layout, _tile(layout, training, backward))
    summing = training or backward
    splits = launch.grid[1] if summing else 1
    parts = source.new_empty((splits, 2, layout.kept), dtype=torch.float32) if splits > 1 else None
    overlap = splits > 1 and can_overlap(source.device)
    constants = launch.constants | {"OVERLAP": overlap, "SPLITS": 1}
    if splits == 1:
        return layout, launch, parts, [constants | {"SUM": summing, "WRITE": True}]
    writing = {"SUM": False, "WRITE": True, "SPLITS": 32 if splits <= 32 else _MAX_SPLITS, "launch_pdl": overlap}
    return layout, launch, parts, [constants | {"SUM": True, "WRITE": False}, constants | writing]


@implements("native_batch_norm", writes=Writes(("running_mean", "running_var")))
def batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    require_floats(input, weight, bias, running_mean, running_var)
    require((running_mean is None) == (running_var is None), "one running statistic without the other")
    out = torch.empty_like(input)
    saved = [input.new_empty(input.shape[1] if training else 0, dtype=torch.float32) for _ in range(2)]
    layout, launch, parts, passes = _prepare([input, out], training, backward=False)
    vectors = [_strided(vector) for vector in (weight, bias, running_mean, running_var)]
    scalars = launch.grid[1], float(momentum), float(eps), *launch.counts
    for constants in passes:
        enqueue(_forward, launch.grid)(
            input, out, *vectors, *saved, parts, *scalars, *layout.walks, training, **constants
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
    layout, launch, parts, passes = _prepare([input, grad_out, out], train, backward=True)
    vectors = [_strided(vector) for vector in (weight, *statistics)]
    scalars = launch.grid[1], float(eps), *launch.counts
    for constants in passes:
        grid = launch.grid if train or constants["SUM"] else launch.grid[:1]
        enqueue(_backward, grid)(
            input, grad_out, out, *vectors, *sums, parts, *scalars, *layout.walks, train, **constants
        )
    return tuple(result if wanted else None for result, wanted in zip((out, *sums), output_mask, strict=True))
