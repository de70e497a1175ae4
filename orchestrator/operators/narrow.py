"""Floats of one byte: float8, and float4 packed in pairs. PyTorch can store and convert them, and little else."""

import torch
from torch import Tensor

_FLOAT4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether it is a float or complex type that PyTorch can compute with."""
    return (dtype.is_floating_point and not is_narrow(dtype)) or dtype.is_complex


def as_bytes(tensor: Tensor) -> Tensor:
    """A view that can be copied, stacked and filled. Any other tensor is returned as it is."""
    return tensor.view(torch.uint8) if is_narrow(tensor.dtype) else tensor


def decoded(tensor: Tensor) -> Tensor:
    """Converts to f32. Pairs gain a last dimension of two."""
    if tensor.dtype is not torch.float4_e2m1fn_x2:
        return tensor.float()
    codes = as_bytes(tensor).int()
    table = torch.tensor([*_FLOAT4, *(-value for value in _FLOAT4)], device=tensor.device)
    return table[torch.stack([codes & 15, codes >> 4], -1)]


def encoded(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Bytes for drawn values, all of them finite. Scales are powers of two near 1, and a pair is any two values."""
    if dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):
        low, high = (0, 256) if dtype is torch.float4_e2m1fn_x2 else (125, 130)
        return torch.empty_like(values, dtype=torch.uint8).random_(low, high, generator=generator)
    return as_bytes(values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype))
