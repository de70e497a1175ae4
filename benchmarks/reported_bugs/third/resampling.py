"""Bugs in pooling and resizing."""

import math

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _max_pool(faulty):
    def kernel(x, kernel_size, stride):
        """Pool without padding or dilation."""
        count = (x.shape[3] - kernel_size[1]) // stride[1] + 1
        starts = torch.arange(count, device=x.device) * stride[0 if faulty else 1]
        columns = starts[:, None] + torch.arange(kernel_size[1], device=x.device)
        return x[..., columns].amax(-1).unfold(2, kernel_size[0], stride[0]).amax(-1).contiguous()

    return kernel


def _ceiling_windows(size, taps, step, *, keeps_empty=False):
    """Return each window's share of an axis without padding, as a matrix of zeros and ones."""
    starts = torch.arange(math.ceil((size - taps) / step) + 1) * step
    offsets = torch.arange(size) - (starts if keeps_empty else starts[starts < size])[:, None]
    return ((offsets >= 0) & (offsets < taps)).double()


def _average(x, kernel_size, stride, *, keeps_empty=False, counts_overhang=False):
    axes = zip(x.shape[2:], kernel_size, stride, strict=True)
    rows, columns = (_ceiling_windows(*axis, keeps_empty=keeps_empty).sum(1).to(x.device) for axis in axes)
    reach = [
        (len(counts) - 1) * step + taps for counts, step, taps in zip((rows, columns), stride, kernel_size, strict=True)
    ]
    padded = functional.pad(x.double(), (0, reach[1] - x.shape[3], 0, reach[0] - x.shape[2]))
    total = padded.unfold(2, kernel_size[0], stride[0]).unfold(3, kernel_size[1], stride[1]).sum((-1, -2))
    return (total / (math.prod(kernel_size) if counts_overhang else rows.outer(columns))).to(x.dtype)


def _overhanging_pool(faulty):
    def kernel(x, kernel_size, stride, padding, ceil_mode, count_include_pad):
        return _average(x, kernel_size, stride, counts_overhang=faulty)

    return kernel


def _sparse_pool(faulty):
    def kernel(x, kernel_size, stride, padding, ceil_mode, count_include_pad):
        return _average(x, kernel_size, stride, keeps_empty=faulty)

    return kernel


def _bilinear(faulty):
    def kernel(x, output_size, align_corners):
        """Resize without aligning the corners."""
        out, centre = x.double(), 0.0 if faulty else 0.5
        for axis, size in enumerate(output_size, 2):
            at = torch.arange(size, dtype=torch.float64, device=x.device)
            source = ((at + centre) * x.shape[axis] / size - centre).clamp_min(0)
            low = source.long()
            high = (low + 1).clamp_max(x.shape[axis] - 1)
            line, share = out.movedim(axis, -1), source - low
            out = (line[..., low] * (1 - share) + line[..., high] * share).movedim(-1, axis)
        return out.to(x.dtype).contiguous()

    return kernel


def _nearest(faulty):
    def kernel(x, output_size):
        out = x
        for axis, size in enumerate(output_size, 2):
            source = torch.arange(size, device=x.device) * (x.shape[axis] / size)
            picked = (source + 0.5 if faulty else source).long().clamp_max(x.shape[axis] - 1)
            out = out.index_select(axis, picked)
        return out

    return kernel


BUGS = [
    Bug(
        "Max pooling steps across by its vertical stride",
        "Maratyszcza/NNPACK#16",
        "aten.max_pool2d.default",
        "T([2, 3, 12, 16], f32), [2, 2], [1, 2]",
        _max_pool(True),
        _max_pool(False),
        lambda: call(normal(2, 3, 12, 16), [2, 2], [1, 2]),
    ),
    Bug(
        "Average pooling counts the overhang of ceiling mode as padding",
        "apple/coremltools#2772",
        "aten.avg_pool2d.default",
        "T([2, 3, 9, 11], f32), [2, 2], [2, 2], [0, 0], True, True",
        _overhanging_pool(True),
        _overhanging_pool(False),
        lambda: call(normal(2, 3, 9, 11), [2, 2], [2, 2], [0, 0], True, True),
    ),
    Bug(
        "Ceiling mode adds a window that starts outside the image",
        "PaddlePaddle/Paddle#51542",
        "aten.avg_pool2d.default",
        "T([1, 2, 6, 7], f32), [1, 1], [2, 2], [0, 0], True, False",
        _sparse_pool(True),
        _sparse_pool(False),
        lambda: call(normal(1, 2, 6, 7), [1, 1], [2, 2], [0, 0], True, False),
    ),
    Bug(
        "Bilinear upsampling samples from pixel corners instead of centres",
        "microsoft/onnxruntime#1179",
        "aten.upsample_bilinear2d.default",
        "T([1, 3, 8, 10], f32), [16, 20], False",
        _bilinear(True),
        _bilinear(False),
        lambda: call(normal(1, 3, 8, 10), [16, 20], False),
    ),
    Bug(
        "Nearest upsampling rounds its source position instead of flooring it",
        "apache/tvm#20415",
        "aten.upsample_nearest2d.default",
        "T([1, 3, 8, 10], f32), [16, 20]",
        _nearest(True),
        _nearest(False),
        lambda: call(normal(1, 3, 8, 10), [16, 20]),
    ),
]
