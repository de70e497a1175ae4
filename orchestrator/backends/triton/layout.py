"""Copies, and the backward operators of slicing, which write their zeros and their values in one pass."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.common import (
    INTERPRETED,
    aligned,
    alignment,
    block_of,
    cdiv,
    collapse,
    implements,
    needs_wide_offsets,
    offsets,
    require,
    require_floats,
)
from orchestrator.backends.triton.elementwise import apply


@triton.jit
def _same(x: tl.tensor) -> tl.tensor:
    return x


@implements("copy_")
def copy(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    require(isinstance(src, Tensor) and src.device == self.device, "a source on another device")
    return apply(_same, src, out=self)


@implements("clone")
def clone(self: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    return copy(torch.empty_like(self, memory_format=memory_format or torch.preserve_format), self)


@triton.jit
def _pad_rows(
    out: tl.tensor, grad: tl.tensor, count: tl.tensor, width: tl.tensor, start: tl.tensor, taken: tl.tensor,
    inner: tl.tensor, step: tl.tensor, sizes: tl.tuple, strides: tl.tuple, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Each output row of `width` holds, from `start` on, `taken` elements of `grad`: `inner` in every `step`."""
    width, start, taken = aligned(width, ALIGN), aligned(start, ALIGN), aligned(taken, ALIGN)
    index = block_of(tl.program_id(0), BLOCK, WIDE)
    inside = index < aligned(count, ALIGN)
    row, column = index // width, index % width
    kept = inside & (column >= start)
    if step is None:
        kept &= column < start + taken
        column -= start
    else:
        column -= start
        kept &= column % step < inner
        column = column // step * inner + column % step
        kept &= column < taken
    tl.store(out + index, tl.load(grad + offsets(row * taken + column, sizes, strides, 1), kept, 0.0), inside)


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
    inner = math.prod(input_sizes[dim % len(shape) + 1 :])
    row = input_sizes[dim] * inner, chosen.start * inner, len(chosen) * inner
    sizes, (strides,) = collapse([max(size, 1) for size in shape], [grad.stride()])
    spacing = (None, None) if step == 1 else (inner, step * inner)
    block = 32768 if INTERPRETED else 2048 if out.numel() > 2**21 else 1024
    launch = alignment(*row), block, needs_wide_offsets(out, grad)
    _pad_rows[(cdiv(out.numel(), block),)](out, grad, out.numel(), *row, *spacing, sizes, strides, *launch)
    return out


@implements("select_backward")
def select_backward(grad_output: Tensor, input_sizes: list[int], dim: int, index: int) -> Tensor:
    dim, index = dim % len(input_sizes), index % input_sizes[dim]
    grad = grad_output.expand(input_sizes[:dim] + input_sizes[dim + 1 :]).unsqueeze(dim)
    return slice_backward(grad, input_sizes, dim, index, index + 1, 1)
