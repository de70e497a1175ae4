"""The product for an H100, which copies whole tiles through tensor maps, with zeros beyond a tensor's edges.

That frees the threads from all work on addresses. A launch takes the host longer, so it is for large products.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from orchestrator.backends.triton.kernels.matmul.epilogue import Epilogue
from orchestrator.backends.triton.kernels.matmul.factors import FULL_ALIGNMENT, Factor
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import MAX_NARROW, block_of
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    can_overlap,
    cdiv,
    let_next_start,
    load,
    multiprocessors,
    wait_for_previous,
)
from orchestrator.backends.triton.lib.product_tiles import MatmulTile, tile_at


@triton.jit
def _read(factor: tl.tensor_descriptor, batch: tl.tensor, y: tl.tensor, x: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """The tile that is `y` down and `x` across. The map of a factor whose columns lie together is of its transpose."""
    LINES: tl.constexpr = factor.block_shape[1]
    LENGTH: tl.constexpr = factor.block_shape[2]
    if UNIT == 1:
        return factor.load([batch, y * LINES, x * LENGTH]).reshape(LINES, LENGTH)
    else:
        return factor.load([batch, x * LINES, y * LENGTH]).reshape(LINES, LENGTH).T


@triton.jit
def _write(
    out: tl.tensor_descriptor, matrix: tl.tensor, y: tl.tensor, x: tl.tensor, total: tl.tensor, n: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, bias: tl.tensor,
) -> None:  # fmt: skip
    total *= alpha
    if bias is not None:
        columns = block_of(x, total.shape[1], False)
        total += beta * load(bias + columns, columns < n)[None, :]
    out.store([matrix, y * total.shape[0], x * total.shape[1]], total.to(out.dtype).reshape(out.block_shape))


@triton.jit
def _sum(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, matrix: tl.tensor, y: tl.tensor, x: tl.tensor,
    batches: tl.tensor, steps: tl.tensor, A_UNIT: tl.constexpr, B_UNIT: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    UPCAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of one of the output's matrices, which go by split and then by batch."""
    batch, first = matrix % batches, matrix // batches * steps
    total = tl.zeros([M, N], tl.float32)
    for step in range(steps):
        left, right = _read(a, batch, y, first + step, A_UNIT), _read(b, batch, first + step, x, B_UNIT)
        if UPCAST:
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left, right, total)
    return total


@triton.jit(do_not_specialize=["n", "batches", "steps", "down", "across", "tiles"])
def _mapped_matmul(
    out: tl.tensor_descriptor, a: tl.tensor_descriptor, b: tl.tensor_descriptor, n: tl.tensor, batches: tl.tensor,
    steps: tl.tensor, down: tl.tensor, across: tl.tensor, tiles: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    bias: tl.tensor, A_UNIT: tl.constexpr, B_UNIT: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    RESIDENT: tl.constexpr, UPCAST: tl.constexpr, OVERLAP: tl.constexpr, RELEASE: tl.constexpr,
) -> None:  # fmt: skip
    """A RESIDENT program goes from tile to tile, and starts to read for the next while it writes the last."""
    let_next_start(RELEASE)
    tl.assume(steps > 0)
    wait_for_previous(OVERLAP)
    if RESIDENT:
        finished = tl.program_id(0)  # With a count of its own, the writing does not hold the reading back.
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            matrix, y, x = tile_at(tile, down, across)
            total = _sum(a, b, matrix, y, x, batches, steps, A_UNIT, B_UNIT, M, N, UPCAST)
            matrix, y, x = tile_at(finished, down, across)
            finished += tl.num_programs(0)
            # It is written in halves, since the next tile's factors leave no room for the whole in shared memory.
            first_half, second_half = total.reshape(M, 2, N // 2).permute(0, 2, 1).split()
            _write(out, matrix, y, 2 * x, first_half, n, alpha, beta, bias)
            _write(out, matrix, y, 2 * x + 1, second_half, n, alpha, beta, bias)
    else:
        matrix, y, x = tile_at(tl.program_id(0), down, across)
        total = _sum(a, b, matrix, y, x, batches, steps, A_UNIT, B_UNIT, M, N, UPCAST)
        _write(out, matrix, y, x, total, n, alpha, beta, bias)


def can_be_mapped(a: Factor, b: Factor, epilogue: Epilogue) -> bool:
    """Every line must start on 16 bytes, the output's too. A bias must be one contiguous row."""
    (batches, m, k), n, bias = a.tensor.shape, b.tensor.shape[2], epilogue.bias
    is_row = bias is None or (bias.stride()[1:] == (0, 1) and (batches == 1 or not bias.stride(0)))
    repeats = any(not step for one in (a, b) for step in one.strides[batches == 1 :])
    aligned = a.align == b.align == FULL_ALIGNMENT and n % FULL_ALIGNMENT == 0
    return (
        a.tensor.itemsize == 2 and aligned and is_row and not repeats and k > 0 and max(batches, m, n, k) <= MAX_NARROW
    )


def _map_of(tensor: Tensor, unit: int, rows: int, columns: int) -> TensorDescriptor:
    if unit == 0:
        return _map_of(tensor.mT, 1, columns, rows)
    steps = [
        step if size > 1 else FULL_ALIGNMENT for size, step in zip(tensor.shape[:2], tensor.stride(), strict=False)
    ]
    return TensorDescriptor(tensor, list(tensor.shape), [*steps, 1], [1, rows, columns])


def multiply_mapped(parts: Tensor, a: Factor, b: Factor, epilogue: Epilogue, tile: MatmulTile) -> None:
    """`parts` is [splits, batches, m, n], and contiguous."""
    (splits, batches, m, n), overlap = parts.shape, can_overlap(parts.device)
    out = _map_of(parts.flatten(0, 1), 1, tile.m, tile.n // 2 if tile.residents else tile.n)
    factors = _map_of(a.tensor, a.unit, tile.m, tile.k), _map_of(b.tensor, b.unit, tile.k, tile.n)
    steps, down, across = cdiv(a.tensor.shape[2], tile.k * splits), cdiv(m, tile.m), cdiv(n, tile.n)
    tiles = splits * batches * down * across
    programs = min(tiles, tile.residents * multiprocessors(parts.device) or tiles)
    constants = a.unit, b.unit, tile.m, tile.n, tile.residents > 0, INTERPRETED, overlap, overlap and splits > 1
    enqueue(_mapped_matmul, (programs,))(
        out, *factors, n, batches, steps, down, across, tiles, epilogue.alpha, epilogue.beta, epilogue.bias, *constants,
        num_stages=tile.stages, num_warps=tile.warps, launch_pdl=overlap,
    )  # fmt: skip
