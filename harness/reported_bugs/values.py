"""Helpers that the kernels and their witnesses share."""

import torch


def normal(*shape, dtype=torch.float32, seed=0, mean=0.0, std=1.0):
    """Return repeatable normal values."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * std + mean).to(dtype)


def integers(low, high, *shape, seed=0):
    """Return repeatable integers from low up to, but without, high."""
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))


def call(*args, **kwargs):
    """Pack a call as a witness returns it."""
    return args, kwargs


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def in_memory_order(x):
    """Read a dense tensor as a kernel does that takes it for row-major."""
    order = sorted(range(x.dim()), key=lambda dim: -x.stride(dim))
    return x.permute(order).contiguous().view(x.shape)


def as_packed_rows(x):
    """Read a matrix with gaps between its rows as a kernel does that takes the rows for adjacent."""
    return x.as_strided(x.shape, (x.shape[1], 1))


def leave_stale_memory(*shape):
    """Free buffers full of NaN, which the allocator is then likely to hand out again."""
    buffers = [torch.full(shape, torch.nan) for _ in range(64)]
    buffers.clear()
