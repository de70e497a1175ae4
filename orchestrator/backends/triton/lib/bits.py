"""Elements as integers of their size. A kernel that only moves them is then exact, and one build serves many dtypes."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.lib.common import require
from orchestrator.backends.triton.lib.promotion import INTEGERS

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NUMPY_FLOATS = {torch.float16: "f2", torch.float32: "f4", torch.float64: "f8"}


def as_bits(tensor: Tensor) -> Tensor:
    """A view."""
    require(tensor.layout is torch.strided and not tensor.is_quantized, "sparse or quantized tensors")
    require(tensor.itemsize in _INTEGER_OF_SIZE, f"{tensor.dtype} tensors")
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


def bits_of(number: float, dtype: torch.dtype) -> int:
    """What an element that holds the number is in `as_bits`, but for its sign."""
    require(isinstance(number, int | float), "complex scalars")
    if dtype is torch.bool:
        return int(bool(number))
    require_fits(number, dtype)
    if dtype in INTEGERS:
        return int(number)
    if dtype is torch.bfloat16:
        single = bits_of(number, torch.float32)
        return (single + 0x7FFF + (single >> 16 & 1)) >> 16  # The upper half, rounded to the nearest even.
    # Eager reaches f16 by way of f32, and rounding twice can end elsewhere than rounding once.
    rounded = np.array(np.float32(number) if dtype is torch.float16 else number, _NUMPY_FLOATS[dtype])
    return int(rounded.view(f"u{dtype.itemsize}"))


def require_fits(number: float, dtype: torch.dtype) -> None:
    """Eager refuses most numbers that would overflow, and its own error says so best."""
    if dtype in INTEGERS:
        fits = torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    else:
        require(dtype is torch.bfloat16 or dtype in _NUMPY_FLOATS, f"{dtype} tensors")
        fits = not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    require(fits, f"{number} as a {dtype}")


def split_integer(number: int) -> tuple[int, int]:
    """What `joined_integer` takes: two odd 64-bit words, so that no value of the number causes a build of its own."""
    high, low = divmod(number % 2**64, 2**32)
    return 2**62 + 2 * high + 1, 2**62 + 2 * low + 1


@triton.jit
def joined_integer(words: tl.tuple) -> tl.tensor:
    return (words[0] >> 1 << 32) | (words[1] >> 1 & 0xFFFFFFFF)
