"""What follows the sum: its scale and the bias, and first the adding of its parts if it was split."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import aligned, alignment, block_of, needs_wide_offsets
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    can_overlap,
    cdiv,
    load,
    wait_for_previous,
)


@dataclass(frozen=True)
class Epilogue:
    """The result is alpha * product + beta * bias."""

    alpha: float = 1.0
    beta: float = 0.0
    bias: Tensor | None = None  # [batches, m, n]

    def arguments(self) -> tuple[Any, ...]:
        """The step between rows is None for a bias that is the same in all of them."""
        if self.bias is None:
            return self.alpha, self.beta, None, None, None, None
        batch_step, row_step, column_step = self.bias.stride()
        return self.alpha, self.beta, self.bias, batch_step, row_step or None, column_step


@triton.jit
def bias_tile(
    bias: tl.tensor, rows: tl.tensor, columns: tl.tensor, m: tl.tensor, n: tl.tensor, row_step: tl.tensor,
    column_step: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if row_step is None:
        return tl.load(bias + columns * column_step, columns < n, 0.0)[None, :]
    else:
        at = rows[:, None] * row_step + columns[None, :] * column_step
        return tl.load(bias + at, (rows < m)[:, None] & (columns < n)[None, :], 0.0)


@triton.jit(do_not_specialize=["count", "length", "m", "n", "bias_batch", "bias_row", "bias_column"])
def _finish_parts(
    out: tl.tensor, parts: tl.tensor, count: tl.tensor, length: tl.tensor, m: tl.tensor, n: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, bias: tl.tensor, bias_batch: tl.tensor, bias_row: tl.tensor,
    bias_column: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program adds all the parts of BLOCK elements of the output, in a fixed order."""
    index, length = block_of(tl.program_id(0), BLOCK, WIDE), aligned(length, ALIGN)
    part = tl.arange(0, PARTS)[:, None].to(index.dtype)
    if bias is not None:
        bias += index // n // m * bias_batch + index % n * bias_column
        if bias_row is not None:
            bias += index // n % m * bias_row
    wait_for_previous(OVERLAP)
    terms = load(parts + part * length + index[None, :], (part < count) & (index < length)[None, :])
    addend = 0.0 if bias is None else beta * load(bias, index < length)
    tl.store(out + index, alpha * tl.sum(terms, 0) + addend, index < length)


def _finishing_tile(count: int) -> tuple[int, int, int]:
    """Parts, elements and warps. With few parts, a thread adds all those of its elements, and needs no exchange."""
    if INTERPRETED:
        return 8, 4096, 1
    return (4, 512, 4) if count <= 4 else (16, 128, 1) if count <= 16 else (64, 32, 4) if count <= 64 else (512, 8, 4)


def finish_parts(out: Tensor, parts: Tensor, epilogue: Epilogue) -> None:
    """`parts` is [splits, batches, m, n], as the launch just before left it."""
    count, _, m, n = parts.shape
    length, overlap = out.numel(), can_overlap(out.device)
    rows, block, warps = _finishing_tile(count)
    constants = rows, block, 4 if alignment(length) >= 4 else 1, needs_wide_offsets(parts, epilogue.bias), overlap
    enqueue(_finish_parts, (cdiv(length, block),))(
        out, parts, count, length, m, n, *epilogue.arguments(), *constants, num_warps=warps, launch_pdl=overlap
    )
