"""The tiled product. A program makes one tile of the output, from all the terms or from its share of them."""

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.matmul.epilogue import Epilogue, bias_tile
from orchestrator.backends.triton.kernels.matmul.factors import FULL_ALIGNMENT, Factor
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import aligned, alignment, block_of, blocks_in, needs_wide_offsets
from orchestrator.backends.triton.lib.common import INTERPRETED, can_overlap, cdiv, let_next_start, wait_for_previous
from orchestrator.backends.triton.lib.product_tiles import MatmulTile, tile_at

_SIZES = ["m", "n", "k", "chunk", "a_batch", "a_row", "a_column", "b_batch", "b_row", "b_column"]


@triton.jit
def _read(
    base: tl.tensor, lines: tl.tensor, terms: tl.tensor, count: tl.tensor, k: tl.tensor, line_step: tl.tensor,
    term_step: tl.tensor, LINES_DENSE: tl.constexpr, TERMS_DENSE: tl.constexpr, ALIGN: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of a factor. `lines` are rows of the left one or columns of the right one, and `terms` lie across them.

    Lines past the end repeat the last ones, and their results are not stored. A mask would do too, but it costs five
    instructions for each asynchronous copy of each step, and those then set the pace.
    """
    inside = terms < (aligned(k + (ALIGN - 1), ALIGN) if TERMS_DENSE else k)
    if not LINES_DENSE:
        base += tl.minimum(lines, count - 1) * aligned(line_step, ALIGN)
    elif ALIGN > 1:
        base += tl.minimum(lines // ALIGN, (count - 1) // ALIGN) * ALIGN + lines % ALIGN
    else:  # A minimum would hide from the compiler that these lie together.
        base += lines
        inside &= lines < count
    at = base + (terms if TERMS_DENSE else terms * aligned(term_step, ALIGN))
    if RAGGED:
        return tl.load(at, inside, 0.0)
    else:
        return tl.load(at)


# Builds differ by layout and alignment alone, or each new shape would compile again.
@triton.jit(do_not_specialize=[*_SIZES, "out_part", "bias_batch", "bias_row", "bias_column"])
def _matmul(
    out: tl.tensor, a: tl.tensor, b: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, chunk: tl.tensor,
    a_batch: tl.tensor, a_row: tl.tensor, a_column: tl.tensor, b_batch: tl.tensor, b_row: tl.tensor,
    b_column: tl.tensor, out_part: tl.tensor, alpha: tl.tensor, beta: tl.tensor, bias: tl.tensor,
    bias_batch: tl.tensor, bias_row: tl.tensor, bias_column: tl.tensor, A_UNIT: tl.constexpr, A_ALIGN: tl.constexpr,
    B_UNIT: tl.constexpr, B_ALIGN: tl.constexpr, OUT_ALIGN: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, WIDE: tl.constexpr, UPCAST: tl.constexpr, OVERLAP: tl.constexpr, RELEASE: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """Axis 1 of the grid splits the sum into runs of `chunk` steps, each with an output of its own."""
    batch, y, x = tile_at(tl.program_id(0), blocks_in(m, M), blocks_in(n, N))
    batch, rows, columns = batch.to(tl.int64), block_of(y, M, WIDE), block_of(x, N, WIDE)
    a, b = a + batch * aligned(a_batch, A_ALIGN), b + batch * aligned(b_batch, B_ALIGN)
    first = tl.program_id(1) * chunk
    steps = tl.minimum(chunk, blocks_in(k, K) - first)
    tl.assume(steps > 0)
    wait_for_previous(OVERLAP)
    # Read now, a bias costs no wait at the end. The widest tiles have no registers to keep it in.
    EARLY_BIAS: tl.constexpr = bias is not None and bias_row is None and N <= 128
    if EARLY_BIAS:
        addend = bias_tile(bias + batch * bias_batch, rows, columns, m, n, bias_row, bias_column)
    total = tl.zeros([M, N], tl.float32)
    for step in range(steps):
        terms = block_of(first + step, K, WIDE)
        left = _read(a, rows[:, None], terms[None, :], m, k, a_row, a_column, A_UNIT == 0, A_UNIT == 1, A_ALIGN, RAGGED)
        right = _read(
            b, columns[None, :], terms[:, None], n, k, b_column, b_row, B_UNIT == 1, B_UNIT == 0, B_ALIGN, RAGGED
        )
        if UPCAST:
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left, right, total, input_precision="ieee")
    let_next_start(RELEASE)  # Only for a split sum, since it slows the smallest programs by half.
    total *= alpha
    if bias is not None:
        if not EARLY_BIAS:
            addend = bias_tile(bias + batch * bias_batch, rows, columns, m, n, bias_row, bias_column)
        total += beta * addend.to(tl.float32)
    n = aligned(n, OUT_ALIGN)
    out += batch * m * n + tl.program_id(1).to(tl.int64) * aligned(out_part, OUT_ALIGN)
    tl.store(out + (rows[:, None] * n + columns[None, :]), total, (rows < m)[:, None] & (columns < n)[None, :])


def multiply_tiles(parts: Tensor, a: Factor, b: Factor, epilogue: Epilogue, tile: MatmulTile) -> None:
    """`parts` is [splits, batches, m, n], and contiguous."""
    (splits, batches, m, n), k = parts.shape, a.tensor.shape[2]
    sizes = m, n, k, max(cdiv(k, tile.k * splits), 1), *a.strides, *b.strides, parts.stride(0)
    layouts = a.unit, a.align, b.unit, b.align, alignment(n)
    wide, overlap = needs_wide_offsets(a.tensor, b.tensor, epilogue.bias, parts), can_overlap(parts.device)
    ragged = k % tile.k != 0 or k == 0 or min(a.align, b.align) < FULL_ALIGNMENT
    constants = *layouts, tile.m, tile.n, tile.k, wide, INTERPRETED, overlap, overlap and splits > 1, ragged
    enqueue(_matmul, (batches * cdiv(m, tile.m) * cdiv(n, tile.n), splits))(
        parts, a.tensor, b.tensor, *sizes, *epilogue.arguments(), *constants,
        num_stages=tile.stages, num_warps=tile.warps, launch_pdl=overlap,
    )  # fmt: skip
