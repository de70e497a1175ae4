"""Bugs in copies, casts and padding."""

import math

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, leave_stale_memory, normal


def _triu(faulty):
    def kernel(x, diagonal=0):
        row, column = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        keep = column - row[:, None] >= diagonal
        return x * keep if faulty else torch.where(keep, x, 0.0)

    return kernel


def _cast(faulty):
    def kernel(x, *, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, memory_format=None):
        if faulty:
            x = torch.where(x.abs() < torch.finfo(dtype).tiny, x * 0, x)
        return x.to(dtype, copy=True)

    return kernel


def _reflection_pad(faulty):
    def kernel(x, padding):
        left, right = padding
        last = x.shape[-1] - 1
        source = last - (last - torch.arange(-left, last + 1 + right, device=x.device).abs()).abs()
        out = x.new_empty(*x.shape[:-1], len(source))
        # The faulty kernel crops first, so a reflection of the cropped part finds no data.
        found = source >= (-left if faulty else 0)
        out[..., found] = x[..., source[found]]
        return out

    return kernel


def _cropped_witness():
    x = normal(4, 6, 16)
    leave_stale_memory(4, 6, 12)
    return call(x, [-12, 8])


BUGS = [
    Bug(
        "A triangle is cut by multiplying, which turns an infinity into NaN",
        "tenstorrent/tt-metal#52038",
        "aten.triu.default",
        "T([48, 48], f32), 1",
        _triu(True),
        _triu(False),
        lambda: call(torch.full((48, 48), -math.inf), 1),
    ),
    Bug(
        "A cast to float16 flushes subnormal results to zero",
        "ROCm/rocm-libraries#11325",
        "aten._to_copy.default",
        "((T([32, 100], f32),), {'dtype': f16})",
        _cast(True),
        _cast(False),
        lambda: call(normal(32, 100, std=3e-5), dtype=torch.float16),
    ),
    Bug(
        "Reflection after a negative pad returns uninitialised memory",
        "microsoft/onnxruntime#11828",
        "aten.reflection_pad1d.default",
        "T([4, 6, 16], f32), [-12, 8]",
        _reflection_pad(True),
        _reflection_pad(False),
        _cropped_witness,
    ),
]
