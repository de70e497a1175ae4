"""Bugs in operators that move or mask values."""

import math

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _roll(faulty):
    def kernel(x, shifts, dims):
        totals = {}
        for shift, dim in zip(shifts, dims, strict=True):
            totals[dim] = shift if faulty else totals.get(dim, 0) + shift
        for dim, shift in totals.items():
            x = x.index_select(dim, (torch.arange(x.shape[dim], device=x.device) - shift) % x.shape[dim])
        return x

    return kernel


def _tril(faulty):
    def kernel(x, diagonal=0):
        row, column = (torch.arange(size, device=x.device) for size in x.shape)
        offset = column - row[:, None]
        # The faulty kernel tells rows from columns by their strides, which are equal in a single column.
        swapped = faulty and x.stride(0) <= x.stride(1)
        return torch.where((-offset if swapped else offset) <= diagonal, x, 0)

    return kernel


def _im2col(faulty):
    def kernel(x, kernel_size, dilation, padding, stride):
        """Unfold without dilation or padding."""
        packed = [math.prod(x.shape[axis + 1 :]) for axis in range(x.dim())]
        read = x.as_strided(x.shape, packed) if faulty else x
        patches = read.unfold(2, kernel_size[0], stride[0]).unfold(3, kernel_size[1], stride[1])
        return patches.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)

    return kernel


BUGS = [
    Bug(
        "A roll that names an axis twice applies only one shift",
        "PaddlePaddle/Paddle#52012",
        "aten.roll.default",
        "T([10, 24], f32), [1, 1], [1, 1]",
        _roll(True),
        _roll(False),
        lambda: call(normal(10, 24), [1, 1], [1, 1]),
    ),
    Bug(
        "The triangle of a single column is cut on the wrong side",
        "pytorch/pytorch#15226",
        "aten.tril.default",
        "T([200, 1], f32), 2",
        _tril(True),
        _tril(False),
        lambda: call(normal(200, 1), 2),
    ),
    Bug(
        "Im2col reads a cropped image as contiguous",
        "ggml-org/llama.cpp#15956",
        "aten.im2col.default",
        "T([2, 3, 8, 10], f32, stride=(360, 120, 12, 1)), [3, 3], [1, 1], [0, 0], [1, 1]",
        _im2col(True),
        _im2col(False),
        lambda: call(normal(2, 3, 10, 12)[..., :8, :10], [3, 3], [1, 1], [0, 0], [1, 1]),
    ),
]
