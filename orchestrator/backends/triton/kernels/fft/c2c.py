"""The operator: which passes it makes, and in what layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from orchestrator.backends.triton.kernels.fft.passes import Pass, make_pass
from orchestrator.backends.triton.kernels.fft.radices import Radix, radices_of
from orchestrator.backends.triton.lib.allocating import outermost_first
from orchestrator.backends.triton.lib.common import implements, require

_LARGEST_PRIME = 2**15  # The product of two indices below it fits in 32 bits.
_CUFFT_DIMS = 3  # How many eager transforms at once.


@implements("_fft_c2c")
def fft(self: Tensor, dim: list[int], normalization: int, forward: bool) -> Tensor:
    """`normalization` is the power of the square root of the size that the result is divided by."""
    require(self.dtype in (torch.complex32, torch.complex64), f"{self.dtype} tensors")
    require(dim and all(0 <= at < self.dim() for at in dim) and len(set(dim)) == len(dim), f"the dimensions {dim}")
    require(all(0 < self.shape[at] < 2**30 for at in dim), "a length of 0, or of 2^30 or more")
    require(normalization in (0, 1, 2), f"a normalization of {normalization}")
    order = _memory_order(self, dim)
    passes = [one for at in reversed(order) if at in dim for one in _passes_along(at, self.shape[at])]
    passes = passes or [Pass(dim[0], Radix(1), 1)]
    require(
        all(one.radix.size < _LARGEST_PRIME for one in passes), f"a length with a prime factor past {_LARGEST_PRIME}"
    )
    scale = math.prod(self.shape[at] for at in dim) ** (-normalization / 2)
    source = self
    for number, this in enumerate(passes, 1):
        last = number == len(passes)
        out = self.new_empty_strided(
            self.shape, _dense_strides(self.shape, order), dtype=self.dtype if last else torch.complex64
        )
        if out.numel():
            make_pass(out, source, this, scale if last else 1.0, forward, follows=number > 1)
        source = out
    return source


def _passes_along(dim: int, length: int) -> list[Pass]:
    radices = radices_of(length)
    return [Pass(dim, radix, math.prod(one.size for one in radices[:at])) for at, radix in enumerate(radices)]


def _memory_order(tensor: Tensor, dims: Sequence[int]) -> list[int]:
    """Eager's, outermost first. It transforms the innermost few dimensions at a time, and moves those inside."""
    order, left = outermost_first(tensor), set(dims)
    while left:
        moved = [at for at in order if at in left][-_CUFFT_DIMS:]
        order = [at for at in order if at not in moved] + moved
        left -= set(moved)
    return order


def _dense_strides(shape: Sequence[int], order: list[int]) -> list[int]:
    return [math.prod(shape[inner] for inner in order[order.index(at) + 1 :]) for at in range(len(shape))]
