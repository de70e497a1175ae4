"""`mm`, `addmm` and `bmm`: one tiled kernel, accumulating in f32. f32 inputs are multiplied in full, never as TF32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.addressing import aligned, alignment, block_of, blocks_in, needs_wide_offsets
from orchestrator.backends.triton.common import (
    INTERPRETED,
    cdiv,
    implements,
    load,
    multiprocessors,
    require,
    require_floats,
)
from orchestrator.backends.triton.plan import enqueue
from orchestrator.backends.triton.reduction import add_parts

_GROUP = tl.constexpr(8)  # rows of tiles that run together, so that they share columns of the right factor in L2
_SIZES = ["m", "n", "k", "chunk", "a_batch", "a_row", "a_column", "b_batch", "b_row", "b_column"]


@triton.jit
def _tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor, row_step: tl.tensor,
    column_step: tl.tensor, UNIT: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Pointers and mask. UNIT says along which dimension elements lie together, if any."""
    if UNIT == 1:
        at, width = rows[:, None] * aligned(row_step, ALIGN) + columns[None, :], aligned(width, ALIGN)
    elif UNIT == 0:
        at, height = rows[:, None] + columns[None, :] * aligned(column_step, ALIGN), aligned(height, ALIGN)
    else:
        at = rows[:, None] * row_step + columns[None, :] * column_step
    return base + at, (rows < height)[:, None] & (columns < width)[None, :]


# Builds differ by layout and alignment alone, or each new shape would compile again.
@triton.jit(do_not_specialize=[*_SIZES, "bias_row", "bias_column"])
def _matmul(
    out: tl.tensor, a: tl.tensor, b: tl.tensor, bias: tl.tensor, alpha: tl.tensor, beta: tl.tensor, m: tl.tensor,
    n: tl.tensor, k: tl.tensor, chunk: tl.tensor, a_batch: tl.tensor, a_row: tl.tensor, a_column: tl.tensor,
    b_batch: tl.tensor, b_row: tl.tensor, b_column: tl.tensor, bias_row: tl.tensor, bias_column: tl.tensor,
    A_UNIT: tl.constexpr, A_ALIGN: tl.constexpr, B_UNIT: tl.constexpr, B_ALIGN: tl.constexpr, OUT_ALIGN: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WIDE: tl.constexpr, UPCAST: tl.constexpr,
) -> None:  # fmt: skip
    """Axis 1 of the grid splits the sum into runs of `chunk` tiles, each with an output of its own."""
    down, across = blocks_in(m, M), blocks_in(n, N)
    batch, program = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    top = program // (_GROUP * across) * _GROUP
    height = tl.minimum(down - top, _GROUP)
    rows = block_of(top + program % (_GROUP * across) % height, M, WIDE)
    columns = block_of(program % (_GROUP * across) // height, N, WIDE)
    a, b = a + batch * aligned(a_batch, A_ALIGN), b + batch * aligned(b_batch, B_ALIGN)
    first = tl.program_id(1) * chunk
    total = tl.zeros([M, N], tl.float32)
    for step in range(tl.minimum(chunk, blocks_in(k, K) - first)):
        terms = block_of(first + step, K, WIDE)
        left_at, left_inside = _tile(a, rows, terms, m, k, a_row, a_column, A_UNIT, A_ALIGN)
        right_at, right_inside = _tile(b, terms, columns, k, n, b_row, b_column, B_UNIT, B_ALIGN)
        left, right = tl.load(left_at, left_inside, 0.0), tl.load(right_at, right_inside, 0.0)
        if UPCAST:
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left, right, total, input_precision="ieee")
    total *= alpha
    if bias is not None:
        if bias_row is None:
            total += beta * load(bias + columns * bias_column, columns < n)[None, :]
        else:
            bias_at, bias_inside = _tile(bias, rows, columns, m, n, bias_row, bias_column, -1, 1)
            total += beta * load(bias_at, bias_inside)
    out += (batch + tl.program_id(1)) * m * aligned(n, OUT_ALIGN)
    at, inside = _tile(out, rows, columns, m, n, n, 1, 1, OUT_ALIGN)
    tl.store(at, total, inside)


def _layout(factor: Tensor) -> tuple[int, int]:
    for unit in (1, 0):
        if factor.stride(unit + 1) == 1:
            batch = factor.stride(0) if factor.shape[0] > 1 else 0
            return unit, 8 if alignment(factor.shape[unit + 1], factor.stride(2 - unit), batch) == 8 else 1
    return -1, 1


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None = None, alpha: float = 1, beta: float = 1) -> Tensor:
    require_floats(a, b, bias)
    require(a.dtype == b.dtype and a.shape[2] == b.shape[1], "factors that do not match")
    (batches, m, k), n = a.shape, b.shape[2]
    out = a.new_empty((batches, m, n))
    if not out.numel():
        return out
    layouts = *_layout(a), *_layout(b)
    units = multiprocessors(a.device)
    # Large tiles need enough of them to fill the GPU, and the asynchronous copies that only aligned factors allow.
    large = min(m, n) > 64 and batches * cdiv(m, 128) * cdiv(n, 128) >= 0.7 * units
    if a.dtype is torch.float32:
        tile, stages, warps = (64, 64, 32), 2, 4
    elif large and layouts[1] == layouts[3] == 8:
        tile, stages, warps = (128, 128, 64), 3, 8
    else:
        tile, stages, warps = (64, 64, 64), 4, 4
    tiles, steps = batches * cdiv(m, tile[0]) * cdiv(n, tile[1]), max(cdiv(k, tile[2]), 1)
    can_split = batches == 1 and bias is None and 2 * tiles <= units
    chunk = cdiv(steps, max(1, min(2 * units // tiles, steps // 16))) if can_split else steps
    splits = cdiv(steps, chunk)
    parts = out if splits == 1 else out.new_empty((splits, m, n), dtype=torch.float32)
    bias = bias.expand(m, n) if bias is not None and beta else None  # a beta of 0 ignores even NaN
    bias_steps = (None, None) if bias is None else (bias.stride(0) or None, bias.stride(1))
    constants = *layouts, 8 if n % 8 == 0 else 1, *tile, needs_wide_offsets(a, b, bias, parts), INTERPRETED
    sizes = m, n, k, chunk, *a.stride(), *b.stride(), *bias_steps
    enqueue(_matmul, (tiles, splits))(
        parts, a, b, bias, float(alpha), float(beta), *sizes, *constants, num_stages=stages, num_warps=warps
    )
    if splits > 1:
        add_parts(parts, out)
    return out


@implements("bmm")
def bmm(self: Tensor, mat2: Tensor) -> Tensor:
    return _multiply(self, mat2)


@implements("mm")
def mm(self: Tensor, mat2: Tensor) -> Tensor:
    return _multiply(self[None], mat2[None])[0]


@implements("addmm")
def addmm(self: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _multiply(mat1[None], mat2[None], self, alpha, beta)[0]
