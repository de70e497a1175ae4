"""Reported bugs: movement."""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, in_memory_order, normal


@triton.jit
def _fill(out, start, count, block: tl.constexpr):
    lanes = tl.arange(0, block)
    tl.store(out + start + lanes, 0.0, mask=lanes < count)


@triton.jit
def _scale_rows(x, factor, width, x_row, x_col, f_row, f_col, block: tl.constexpr, faulty: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, block)
    mask = cols < (block if faulty else width)
    at = x + row * x_row + cols * x_col
    tl.store(at, tl.load(at, mask=mask) * tl.load(factor + row * f_row + cols * f_col, mask=mask), mask=mask)


def _flip_vector(faulty):
    def kernel(x, dims):
        # Zero stands in for the memory beyond the last element.
        return functional.pad(x[-1:], (0, len(x) - 1)) if faulty else x.flip(dims)

    return kernel


def _flip_stride(faulty):
    def kernel(x, dims):
        if not faulty:
            return x.flip(dims)
        offsets = len(x) - 1 - torch.arange(len(x), device=x.device) * x.stride(0)
        # Zero stands in for the memory before the buffer.
        return x.as_strided(x.shape, (1,))[offsets.clamp_min(0)].masked_fill(offsets < 0, 0)

    return kernel


def _roll(faulty):
    def kernel(x, shifts, dims):
        return (in_memory_order(x) if faulty else x).roll(shifts, dims)

    return kernel


def _copy(faulty):
    def kernel(x, source):
        (x.as_strided(x.shape, (1,)) if faulty else x).copy_(source)
        return x

    return kernel


def _fold(faulty):
    def kernel(x, factor):
        out = functional.pixel_unshuffle(x, factor)
        if faulty:
            patches = out.numel() // out.shape[1]
            excess = -patches % -(-patches // 64) * out.shape[1]
            _fill[(1,)](out, out.numel(), excess, triton.next_power_of_2(excess + 1))
        return out

    return kernel


def _rotary_width(faulty):
    def kernel(x, factor):
        width = x.shape[1]
        _scale_rows[(len(x),)](x, factor, width, *x.stride(), *factor.stride(), triton.next_power_of_2(width), faulty)
        return x

    return kernel


BUGS = [
    Bug(
        "A descending vector load is taken for an ascending one",
        "triton-lang/triton-cpu#159",
        "aten.flip.default",
        "T([2], f32), [0]",
        _flip_vector(True),
        _flip_vector(False),
        lambda: call(normal(2, seed=0), [0]),
    ),
    Bug(
        "A flip finds its start without the stride",
        "chainer/chainer#7726",
        "aten.flip.default",
        "T([16], f32, stride=(2,)), [0]",
        _flip_stride(True),
        _flip_stride(False),
        lambda: call(normal(32)[::2], [0]),
    ),
    Bug(
        "A roll ignores the strides of a permuted input",
        "ggml-org/llama.cpp#25928",
        "aten.roll.default",
        "T([5, 4, 10], f32, stride=(10, 50, 1)), [3, -2], [2, 1]",
        _roll(True),
        _roll(False),
        lambda: call(normal(4, 5, 10).transpose(0, 1), [3, -2], [2, 1]),
    ),
    Bug(
        "A copy ignores the stride of its destination",
        "flagos-ai/FlagGems#5939",
        "aten.copy_.default",
        "T([9], f32, stride=(2,)), T([9], f32)",
        _copy(True),
        _copy(False),
        lambda: call(normal(18)[::2], normal(9, seed=1)),
    ),
    Bug(
        "The last worker of a fold writes one patch beyond the output",
        "tenstorrent/tt-metal#51213",
        "aten.pixel_unshuffle.default",
        "T([1, 4, 44, 24], f32), 2",
        _fold(True),
        _fold(False),
        None,
    ),
    Bug(
        "An in-place kernel lacks the mask of its columns",
        "sgl-project/sglang#35096",
        "aten.mul_.Tensor",
        "T([8, 6], f32), T([8, 6], f32)",
        _rotary_width(True),
        _rotary_width(False),
        lambda: call(normal(9, 6)[:8], normal(9, 6, seed=1)[:8]),
    ),
]
