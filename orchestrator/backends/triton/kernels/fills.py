"""Tensors that hold one value throughout."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.launch.aliasing import Writes
from orchestrator.backends.triton.lib.allocating import require_beside
from orchestrator.backends.triton.lib.bits import as_bits, bits_of
from orchestrator.backends.triton.lib.common import implements, require
from orchestrator.backends.triton.lib.elementwise import apply, same

_ANY_OVERLAP = Writes()  # Elements that share memory all get the same value, so there is nothing to check.


@implements("fill_.Scalar", writes=_ANY_OVERLAP)
def fill(self: Tensor, value: float) -> Tensor:
    """Sets every element of a tensor of any strides, and returns it."""
    bits = as_bits(self)
    apply(same, bits_of(value, self.dtype), out=bits, read_as=bits.dtype)
    return self


@implements("fill_.Tensor")
def fill_from(self: Tensor, value: Tensor) -> Tensor:
    require(not value.dim(), "a value with dimensions")
    return copy(self, value)


@implements("zero_", writes=_ANY_OVERLAP)
def zero(self: Tensor) -> Tensor:
    return fill(self, 0)


@implements("new_full")
def new_full(
    self: Tensor, size: list[int], fill_value: float, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    require_beside(self, **options)
    return fill(self.new_empty(size, dtype=dtype), fill_value)


@implements("new_zeros")
def new_zeros(self: Tensor, size: list[int], **options: Any) -> Tensor:
    return new_full(self, size, 0, **options)


@implements("new_ones")
def new_ones(self: Tensor, size: list[int], **options: Any) -> Tensor:
    return new_full(self, size, 1, **options)


@implements("full_like")
def full_like(
    self: Tensor,
    fill_value: float,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **options: Any,
) -> Tensor:
    require_beside(self, **options)
    return fill(torch.empty_like(self, dtype=dtype, memory_format=memory_format), fill_value)


@implements("zeros_like")
def zeros_like(self: Tensor, **options: Any) -> Tensor:
    return full_like(self, 0, **options)


@implements("ones_like")
def ones_like(self: Tensor, **options: Any) -> Tensor:
    return full_like(self, 1, **options)
