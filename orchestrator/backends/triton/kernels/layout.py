"""Copies, conversions, and the backward operators of slicing, which write their zeros and values in one pass."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.aliasing import SELF_ELEMENTWISE
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    aligned,
    alignment,
    block_of,
    divisor,
    needs_wide_offsets,
    offsets_in_runs,
    quotient,
    run_of,
    walk,
)
from orchestrator.backends.triton.lib.allocating import require_beside
from orchestrator.backends.triton.lib.bits import as_bits
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    cdiv,
    implements,
    interpreter_block,
    load,
    require,
    require_floats,
)
from orchestrator.backends.triton.lib.elementwise import apply, same

# Eager converts to these by way of a wider type. That decides how a large integer rounds, and a negative float wraps.
_CONVERTED_THROUGH = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.uint8: torch.int64}


@implements("copy_", writes=SELF_ELEMENTWISE)
def copy(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    require(isinstance(src, Tensor) and src.device == self.device, "a source on another device")
    if src.dtype is self.dtype:
        bits = as_bits(self)
        apply(same, as_bits(src), out=bits, read_as=bits.dtype)
        return self
    return apply(same, src, out=self, read_as=_CONVERTED_THROUGH.get(self.dtype, self.dtype))


@implements("clone")
def clone(self: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    return copy(torch.empty_like(self, memory_format=memory_format), self)


@implements("lift_fresh_copy")
def lift_fresh_copy(self: Tensor) -> Tensor:
    return clone(self, torch.contiguous_format)


@implements("_to_copy")
def to_copy(
    self: Tensor,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **options: Any,
) -> Tensor:
    require_beside(self, **options)
    return copy(torch.empty_like(self, dtype=dtype, memory_format=memory_format), self)


@implements("repeat")
def repeat(self: Tensor, repeats: list[int]) -> Tensor:
    """A broadcast copy, once each dimension is split into its repeats and its own size."""
    require(len(repeats) >= self.dim(), "fewer repeats than dimensions")
    pairs = list(zip(repeats, [1] * (len(repeats) - self.dim()) + list(self.shape), strict=True))
    out = self.new_empty([times * size for times, size in pairs])
    source = self.view([count for _, size in pairs for count in (1, size)])
    copy(out.view([count for pair in pairs for count in pair]), source)
    return out


@triton.jit(do_not_specialize=["count", "width", "start", "taken", "inner", "step"])
def _pad_rows(
    out: tl.tensor, grad: tl.tensor, count: tl.tensor, by_width: tl.tensor, width: tl.tensor, start: tl.tensor,
    taken: tl.tensor, by_step: tl.tensor, inner: tl.tensor, step: tl.tensor, grad_walk: tl.tuple, RUN: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Each output row of `width` holds, from `start` on, `taken` runs of `grad`: `inner` in every `step`.

    A run is RUN elements, and all of these count runs.
    """
    index = block_of(tl.program_id(0), BLOCK, WIDE)
    inside = index < aligned(count, ALIGN)
    row = quotient(index // RUN, by_width, WIDE)
    column = index // RUN - row * width - start
    taking = inside & (column >= 0)
    if step is not None:
        steps = quotient(column, by_step, WIDE)
        column -= steps * step
        taking &= column < inner
        column += steps * inner
    at = offsets_in_runs(row * taken + column, index % RUN, grad_walk)
    tl.store(out + index, load(grad + at, taking & (column < taken)), inside)


@implements("slice_backward")
def slice_backward(grad_output: Tensor, input_sizes: list[int], dim: int, start: int, end: int, step: int) -> Tensor:
    require_floats(grad_output)
    out = grad_output.new_empty(input_sizes)
    chosen = range(*slice(start, end, step).indices(input_sizes[dim]))
    shape = list(input_sizes)
    shape[dim] = len(chosen)
    grad = grad_output.expand(shape)
    if not out.numel() or len(chosen) == input_sizes[dim]:
        return copy(out, grad) if out.numel() else out
    step = step if len(chosen) > 1 else 1
    inner = math.prod(input_sizes[dim % len(shape) + 1 :])
    row = input_sizes[dim] * inner, chosen.start * inner, len(chosen) * inner
    spacing = () if step == 1 else (inner, step * inner)
    count, wide = out.numel(), needs_wide_offsets(out, grad)
    source = walk(tuple(shape), grad.stride(), wide, alignment(*row, *spacing))
    run = run_of(source)
    rows = divisor(row[0] // run, wide), *(length // run for length in row)
    steps = (divisor(spacing[1] // run, wide), *(length // run for length in spacing)) if spacing else (None,) * 3
    block = interpreter_block(count) if INTERPRETED else 2048 if count > 2**19 else 1024 if count > 2**16 else 256
    enqueue(_pad_rows, (cdiv(count, block),))(
        out, grad, count, *rows, *steps, source, run, block, alignment(count), wide
    )
    return out


@implements("select_backward")
def select_backward(grad_output: Tensor, input_sizes: list[int], dim: int, index: int) -> Tensor:
    dim, index = dim % len(input_sizes), index % input_sizes[dim]
    grad = grad_output.expand(input_sizes[:dim] + input_sizes[dim + 1 :]).unsqueeze(dim)
    return slice_backward(grad, input_sizes, dim, index, index + 1, 1)
