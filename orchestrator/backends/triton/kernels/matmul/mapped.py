"""The product for an H100, which copies whole tiles through tensor maps, with zeros beyond a tensor's edges.

That frees the threads from all work on addresses. A tile's width may be the sum of two powers of two, each with its own
accumulator, so that the number of tiles can suit the number of multiprocessors.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from orchestrator.backends.triton.kernels.matmul.epilogue import Epilogue
from orchestrator.backends.triton.kernels.matmul.factors import FULL_ALIGNMENT, Factor
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import MAX_NARROW, divided, extent
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    architecture,
    can_overlap,
    cdiv,
    let_next_start,
    load,
    multiprocessors,
    wait_for_previous,
)
from orchestrator.backends.triton.lib.product_tiles import MatmulTile, tile_at


class MappedFactor(NamedTuple):
    """Lines are the left factor's rows, or the right one's columns. The terms of a sum have up to three dimensions."""

    tensor: Tensor  # [batches, lines, *terms]
    lines_last: bool  # Whether the lines lie together in memory. Otherwise the last dimension of the terms does.


@triton.jit
def _read(
    factor: tl.tensor_descriptor, batch: tl.tensor, line: tl.tensor, place: tl.tuple, LINES: tl.constexpr,
    K: tl.constexpr, LINES_LAST: tl.constexpr, UPCAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[LINES, K]. `place` has the first term's position in each dimension."""
    if LINES_LAST:
        tile = factor.load((batch,) + place + (line,)).reshape(K, LINES).T
    else:
        tile = factor.load((batch,) + place[: len(place) - 1] + (line, place[len(place) - 1])).reshape(LINES, K)
    return tile.to(tl.float32) if UPCAST else tile


@triton.jit
def _place(step: tl.tensor, extents: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """A step takes K terms along their last dimension. `extents` count the steps along each one but the first.

    A box over several dimensions would reach the tensor cores through registers, which Triton 3.6 refills too early.
    """
    place = ()
    for dim in tl.static_range(len(extents)):
        step, at = divided(step, extents[len(extents) - 1 - dim], False)
        place = (at if dim else at * K,) + place  # type: ignore[assignment]
    return (step if len(extents) else step * K,) + place


@triton.jit
def _write(
    out: tl.tensor_descriptor, matrix: tl.tensor, top: tl.tensor, left: tl.tensor, total: tl.tensor, alpha: tl.tensor,
    beta: tl.tensor, bias: tl.tensor, bias_length: tl.tensor, BIAS_AXIS: tl.constexpr,
) -> None:  # fmt: skip
    total *= alpha
    if bias is not None:
        at = (left if BIAS_AXIS else top) + tl.arange(0, total.shape[BIAS_AXIS])
        total += beta * load(bias + at, at < bias_length).expand_dims(1 - BIAS_AXIS)
    out.store([matrix, top, left], total.to(out.dtype).reshape(out.block_shape))


@triton.jit
def _sums(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, b_rest: tl.tensor_descriptor, a_batch: tl.tensor,
    b_batch: tl.tensor, top: tl.tensor, left: tl.tensor, first: tl.tensor, steps: tl.tensor, extents: tl.tuple,
    A_LINES_LAST: tl.constexpr, B_LINES_LAST: tl.constexpr, M: tl.constexpr, N: tl.constexpr, REST: tl.constexpr,
    K: tl.constexpr, UPCAST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The first N columns of a tile, and the REST."""
    total, rest = tl.zeros([M, N], tl.float32), tl.zeros([M, REST if REST else 1], tl.float32)
    for step in range(steps):
        place = _place(first + step, extents, K)
        rows = _read(a, a_batch, top, place, M, K, A_LINES_LAST, UPCAST)
        columns = _read(b, b_batch, left, place, N, K, B_LINES_LAST, UPCAST)
        if REST:  # The wider product comes last, so that it hides the start of the next step.
            rest = tl.dot(rows, _read(b_rest, b_batch, left + N, place, REST, K, B_LINES_LAST, UPCAST).T, rest)
        total = tl.dot(rows, columns.T, total)
    return total, rest


@triton.jit(do_not_specialize=["batches", "a_step", "b_step", "steps", "down", "across", "tiles", "bias_length"])
def _mapped_matmul(
    out: tl.tensor_descriptor, out_rest: tl.tensor_descriptor, a: tl.tensor_descriptor, b: tl.tensor_descriptor,
    b_rest: tl.tensor_descriptor, batches: tl.tensor, a_step: tl.tensor, b_step: tl.tensor, steps: tl.tensor,
    extents: tl.tuple, down: tl.tensor, across: tl.tensor, tiles: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    bias: tl.tensor, bias_length: tl.tensor, BIAS_AXIS: tl.constexpr, A_LINES_LAST: tl.constexpr,
    B_LINES_LAST: tl.constexpr, M: tl.constexpr, N: tl.constexpr, REST: tl.constexpr, K: tl.constexpr,
    RESIDENT: tl.constexpr, UPCAST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The output's matrices go by split and then by batch. `a_step` and `b_step` are 0 for a factor that is broadcast.

    A RESIDENT program goes from tile to tile, and starts to read for the next while it writes the last.
    """
    tl.assume(steps > 0)
    wait_for_previous(OVERLAP)
    finished = tl.program_id(0)  # With a count of its own, the writing does not hold the reading back.
    first, end, stride = (finished, tiles, tl.num_programs(0)) if RESIDENT else (0, 1, 1)
    for tile in tl.range(first, end, stride, flatten=RESIDENT):
        matrix, y, x = tile_at(tile if RESIDENT else finished, down, across)
        total, rest = _sums(
            a, b, b_rest, matrix % batches * a_step, matrix % batches * b_step, y * M, x * (N + REST),
            matrix // batches * steps, steps, extents, A_LINES_LAST, B_LINES_LAST, M, N, REST, K, UPCAST,
        )  # fmt: skip
        let_next_start(OVERLAP and not RESIDENT)
        matrix, y, x = tile_at(finished, down, across)
        finished += tl.num_programs(0)
        top, left = y * M, x * (N + REST)
        if out.block_shape[2] < N:
            first_half, second_half = total.reshape(M, 2, N // 2).permute(0, 2, 1).split()
            _write(out, matrix, top, left, first_half, alpha, beta, bias, bias_length, BIAS_AXIS)
            _write(out, matrix, top, left + N // 2, second_half, alpha, beta, bias, bias_length, BIAS_AXIS)
        else:
            _write(out, matrix, top, left, total, alpha, beta, bias, bias_length, BIAS_AXIS)
        if REST:
            _write(out_rest, matrix, top, left + N, rest, alpha, beta, bias, bias_length, BIAS_AXIS)
    let_next_start(OVERLAP and RESIDENT)


def has_tensor_maps(tensor: Tensor) -> bool:
    """Whether this kernel is used for its dtype on its device."""
    return tensor.itemsize == 2 and (INTERPRETED or architecture(tensor.device) == 90)


def as_mapped(a: Factor, b: Factor, epilogue: Epilogue) -> tuple[MappedFactor, MappedFactor] | None:
    """Every line must start on 16 bytes, the output's too. A bias must be one contiguous row or column."""
    (batches, m, k), n, bias = a.tensor.shape, b.tensor.shape[2], epilogue.bias
    is_line = bias is None or (bias.stride()[1:] in ((0, 1), (1, 0)) and (batches == 1 or not bias.stride(0)))
    repeats = any(one.tensor.shape[dim] > 1 and not one.strides[dim] for one in (a, b) for dim in (1, 2))
    aligned = a.align == b.align == FULL_ALIGNMENT and n % FULL_ALIGNMENT == 0
    if has_tensor_maps(a.tensor) and aligned and is_line and not repeats and k and max(batches, m, n, k) <= MAX_NARROW:
        return MappedFactor(a.tensor, a.unit == 0), MappedFactor(b.tensor.mT, b.unit == 1)
    return None


def _map_of(factor: MappedFactor, lines: int, terms: int) -> TensorDescriptor:
    tensor = factor.tensor.movedim(1, -1 if factor.lines_last else -2)
    tensor = tensor if tensor.stride(0) else tensor[:1]
    block = [1] * (tensor.dim() - 2) + ([terms, lines] if factor.lines_last else [lines, terms])
    steps = [step if size > 1 else FULL_ALIGNMENT for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return TensorDescriptor(tensor, list(tensor.shape), [*steps[:-1], 1], block)


def multiply_mapped(parts: Tensor, a: MappedFactor, b: MappedFactor, epilogue: Epilogue, tile: MatmulTile) -> None:
    """`parts` is [splits, batches, m, n], and contiguous."""
    (splits, batches, m, n), overlap, bias = parts.shape, can_overlap(parts.device), epilogue.bias
    width = 1 << tile.n.bit_length() - 1
    rest, counts = tile.n - width, (*a.tensor.shape[2:-1], cdiv(a.tensor.shape[-1], tile.k))
    out = MappedFactor(parts.flatten(0, 1), False)
    # A resident program writes a wide tile in halves, since the next one's factors leave no room for the whole.
    written = width // 2 if tile.residents and width >= 128 else width
    outs = _map_of(out, tile.m, written), _map_of(out, tile.m, rest) if rest else None
    factors = _map_of(a, tile.m, tile.k), _map_of(b, width, tile.k), _map_of(b, rest, tile.k) if rest else None
    batch_steps = (int(one.tensor.stride(0) > 0) for one in (a, b))
    steps = cdiv(math.prod(counts), splits), tuple(extent(count, False) for count in counts[1:])
    down, across = cdiv(m, tile.m), cdiv(n, tile.n)
    tiles = splits * batches * down * across
    programs = min(tiles, tile.residents * multiprocessors(parts.device) or tiles)
    bias_axis = 1 if bias is None else bias.stride(2)
    constants = bias_axis, a.lines_last, b.lines_last, tile.m, width, rest, tile.k, tile.residents > 0
    enqueue(_mapped_matmul, (programs,))(
        *outs, *factors, batches, *batch_steps, *steps, down, across, tiles, epilogue.alpha, epilogue.beta, bias,
        (m, n)[bias_axis], *constants, INTERPRETED, overlap,
        num_stages=tile.stages, num_warps=tile.warps, launch_pdl=overlap,
    )  # fmt: skip
