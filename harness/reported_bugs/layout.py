"""Reported bugs in operators that move or pad tensors."""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import call, channels_last, in_memory_order, leave_stale_memory, normal


def _pad(faulty):
    def kernel(x, pad, value=0):
        if faulty:
            half = torch.tensor([value, value], dtype=torch.bfloat16)
            value = half.view(torch.float32).item()
        left, right, top, bottom = pad
        height, width = x.shape[-2:]
        out = x.new_full((*x.shape[:-2], top + height + bottom, left + width + right), value)
        out[..., top : top + height, left : left + width] = x
        return out

    return kernel


@triton.jit
def _shift_right(source, target, size, left, value, block: tl.constexpr, faulty: tl.constexpr):
    place = tl.program_id(0) * block + tl.arange(0, block)
    inside = place < size + left
    readable = inside
    if not faulty:
        readable = inside & (place >= left)
    loaded = tl.load(source + place - left, mask=readable, other=0.0)
    tl.store(target + place, tl.where(place < left, value, loaded), mask=inside)


def _pad_vector_left(faulty):
    def kernel(x, pad, value=0):
        out = x.new_empty(len(x) + pad[0])
        _shift_right[(triton.cdiv(len(out), 128),)](x.contiguous(), out, len(x), pad[0], float(value), 128, faulty)
        return out

    return kernel


def _cat(faulty):
    def kernel(tensors, dim=0):
        if not faulty:
            return torch.cat(tensors, dim)
        blocks = torch.cat([in_memory_order(item) for item in tensors], dim)
        batch, channels, height, width = blocks.shape
        return blocks.view(batch, height, width, channels).permute(0, 3, 1, 2)

    return kernel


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


def _patch(faulty):
    def kernel(x, source, dim, start, end):
        if not faulty:
            return x.slice_scatter(source, dim, start, end)
        return x.flatten().slice_scatter(source.flatten(), 0, start, start + source.numel()).view(x.shape)

    return kernel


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


def _roll_permuted(faulty):
    def kernel(x, shifts, dims):
        return (in_memory_order(x) if faulty else x).roll(shifts, dims)

    return kernel


def _copy(faulty):
    def kernel(x, source):
        (x.as_strided(x.shape, (1,)) if faulty else x).copy_(source)
        return x

    return kernel


@triton.jit
def _fill(out, start, count, block: tl.constexpr):
    lanes = tl.arange(0, block)
    tl.store(out + start + lanes, 0.0, mask=lanes < count)


def _fold(faulty):
    def kernel(x, factor):
        out = functional.pixel_unshuffle(x, factor)
        if faulty:
            patches = out.numel() // out.shape[1]
            excess = -patches % -(-patches // 64) * out.shape[1]
            _fill[(1,)](out, out.numel(), excess, triton.next_power_of_2(excess + 1))
        return out

    return kernel


BUGS = [
    Bug(
        "A float32 pad value is packed as two bfloat16 halves",
        "tenstorrent/tt-metal#54223",
        "aten.constant_pad_nd.default",
        "T([1, 1, 32, 64], f32), [0, 32, 0, 32], 7.0",
        _pad(True),
        _pad(False),
        lambda: call(normal(1, 1, 32, 64), [0, 32, 0, 32], 7.0),
    ),
    Bug(
        "A select hides a read before the start of the input",
        "vllm-project/vllm-ascend#16275",
        "aten.constant_pad_nd.default",
        "T([300], f32), [1, 0], 0.0",
        _pad_vector_left(True),
        _pad_vector_left(False),
        None,
    ),
    Bug(
        "Concatenation copies channels-last inputs as row-major blocks",
        "pytorch/executorch#21865",
        "aten.cat.default",
        "[T([2, 3, 4, 5], f32, stride=(60, 1, 15, 3)), T([2, 6, 4, 5], f32, stride=(120, 1, 30, 6))], 1",
        _cat(True),
        _cat(False),
        lambda: call([channels_last(normal(2, 3, 4, 5)), channels_last(normal(2, 6, 4, 5, seed=1))], 1),
    ),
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
    Bug(
        "A scattered patch wraps into the next row",
        "ml-explore/mlx#1198",
        "aten.slice_scatter.default",
        "T([6, 8], f32), T([6, 2], f32), 1, 2, 4",
        _patch(True),
        _patch(False),
        lambda: call(normal(6, 8, seed=0), normal(6, 2, seed=1), 1, 2, 4),
        held_out=True,
    ),
    Bug(
        "A descending vector load is taken for an ascending one",
        "triton-lang/triton-cpu#159",
        "aten.flip.default",
        "T([2], f32), [0]",
        _flip_vector(True),
        _flip_vector(False),
        lambda: call(normal(2, seed=0), [0]),
        held_out=True,
    ),
    Bug(
        "A flip finds its start without the stride",
        "chainer/chainer#7726",
        "aten.flip.default",
        "T([16], f32, stride=(2,)), [0]",
        _flip_stride(True),
        _flip_stride(False),
        lambda: call(normal(32)[::2], [0]),
        held_out=True,
    ),
    Bug(
        "A roll ignores the strides of a permuted input",
        "ggml-org/llama.cpp#25928",
        "aten.roll.default",
        "T([5, 4, 10], f32, stride=(10, 50, 1)), [3, -2], [2, 1]",
        _roll_permuted(True),
        _roll_permuted(False),
        lambda: call(normal(4, 5, 10).transpose(0, 1), [3, -2], [2, 1]),
        held_out=True,
    ),
    Bug(
        "A copy ignores the stride of its destination",
        "flagos-ai/FlagGems#5939",
        "aten.copy_.default",
        "T([9], f32, stride=(2,)), T([9], f32)",
        _copy(True),
        _copy(False),
        lambda: call(normal(18)[::2], normal(9, seed=1)),
        held_out=True,
    ),
    Bug(
        "The last worker of a fold writes one patch beyond the output",
        "tenstorrent/tt-metal#51213",
        "aten.pixel_unshuffle.default",
        "T([1, 4, 44, 24], f32), 2",
        _fold(True),
        _fold(False),
        None,
        held_out=True,
    ),
]
