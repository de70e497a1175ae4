"""Tensors that hold one value throughout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.addressing import (
    aligned,
    alignment,
    block_of,
    needs_wide_offsets,
    offsets,
    walk_along,
)
from orchestrator.backends.triton.common import INTERPRETED, cdiv, implements, require
from orchestrator.backends.triton.plan import enqueue


@triton.jit(do_not_specialize=["value", "count"])
def _fill(
    out: tl.tensor, value: tl.tensor, count: tl.tensor, walk: tl.tuple, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    index = block_of(tl.program_id(0), BLOCK, WIDE)
    tl.store(out + offsets(index, walk), value, index < aligned(count, ALIGN))


def fill(tensor: Tensor, value: float) -> Tensor:
    """Sets every element of a tensor of any strides, and returns it."""
    if count := tensor.numel():
        value = (
            float(value) if tensor.is_floating_point() else int(bool(value) if tensor.dtype is torch.bool else value)
        )
        dims, wide = sorted(range(tensor.dim()), key=tensor.stride, reverse=True), needs_wide_offsets(tensor)
        block, align = 32768 if INTERPRETED else 2048, alignment(count)
        places = walk_along(tensor, dims, wide, align)
        enqueue(_fill, (cdiv(count, block),))(tensor, value, count, places, block, align, wide)
    return tensor


@implements("zero_")
def zero(self: Tensor) -> Tensor:
    require(self.dtype is not torch.float64 and not self.is_complex(), f"{self.dtype} tensors")
    return fill(self, 0)
