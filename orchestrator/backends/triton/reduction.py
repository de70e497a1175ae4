"""Sums and means over any dimensions, accumulated in f32. Split sums are added in a fixed order, with no atomics."""

import math
from collections.abc import Collection

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton import tiling
from orchestrator.backends.triton.common import implements, load, require, require_floats
from orchestrator.backends.triton.tiling import own_part, terms_of, tile_of

_UNSPLIT = 2**15  # a second launch costs about as long as one program takes over this many elements


@triton.jit
def _sum(
    out: tl.tensor, source: tl.tensor, scale: tl.tensor, shape: tl.tuple, strides: tl.tuple, KEPT: tl.constexpr,
    REDUCED: tl.constexpr, ACROSS: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    kept, exists, block, last = own_part(shape, KEPT, REDUCED, ACROSS, ALIGN, WIDE)
    total = tl.zeros([KEPT, REDUCED], tl.float32)
    while block < last:
        reduced, inside = terms_of(block, exists, shape, REDUCED, ACROSS, ALIGN, WIDE)
        total += load(source + tile_of(kept, reduced, shape, strides, ACROSS, ALIGN), inside)
        block += 1
    tl.store(out + tl.program_id(1).to(kept.dtype) * shape[0] + kept, tl.sum(total, 1) * scale, exists)


def sum_into(out: Tensor, source: Tensor, dims: Collection[int], scale: float = 1.0, unsplit: int = _UNSPLIT) -> Tensor:
    """`out` is contiguous, with an element for each kept position."""
    tiles = tiling.plan([source], dims, unsplit, max_splits=1024)
    parts = out if tiles.splits == 1 else out.new_empty((tiles.splits, tiles.kept), dtype=torch.float32)
    _sum[tiles.grid](parts, source, scale, tiles.shape, tiles.strides[0], **tiles.constants)
    return out if parts is out else sum_into(out, parts, [0], unsplit=parts.numel() * 64)


def _reduce(self: Tensor, dim: list[int] | int | None, keepdim: bool, dtype: torch.dtype | None, mean: bool) -> Tensor:
    named = [dim] if isinstance(dim, int) else dim or range(self.dim())
    dims = {at % self.dim() for at in named} if self.dim() else set()
    shape = [1 if at in dims else size for at, size in enumerate(self.shape) if keepdim or at not in dims]
    out = self.new_empty(shape, dtype=dtype)
    require_floats(self, out)
    require(dtype in (None, self.dtype, torch.float32), "a dtype that rounds the input")
    terms = math.prod(self.shape[at] for at in dims)
    if not out.numel():
        return out
    return sum_into(out, self, dims, 1.0 if not mean else 1 / terms if terms else math.nan)


@implements("sum", "sum.dim_IntList")
def total(
    self: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return _reduce(self, dim, keepdim, dtype, mean=False)


@implements("mean", "mean.dim")
def mean(self: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(self, dim, keepdim, dtype, mean=True)
