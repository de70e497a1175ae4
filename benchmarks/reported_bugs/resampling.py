"""Bugs in pooling and upsampling."""

import math

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, leave_stale_memory, normal


def _window_members(size, kernel, stride, pad, ceil_mode, device):
    """Return which inputs each window covers along one axis, and its length with the padding."""
    count = (size + 2 * pad - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    if (count - 1) * stride >= size + pad:
        count -= 1
    starts = torch.arange(count, device=device)[:, None] * stride - pad
    places = torch.arange(size, device=device)
    return (places >= starts) & (places < starts + kernel), (starts + kernel).clamp_max(size + pad) - starts


def _avg_pool(faulty):
    def kernel(
        x, kernel_size, stride=(), padding=(0, 0), ceil_mode=False, count_include_pad=True, divisor_override=None
    ):
        axes = zip(x.shape[2:], kernel_size, stride or kernel_size, padding, strict=True)
        (rows, heights), (columns, widths) = (_window_members(*axis, ceil_mode, x.device) for axis in axes)
        inside = rows[:, None, :, None] & columns[None, :, None, :]
        total = torch.where(inside, x.double()[:, :, None, None], 0).sum((-2, -1))
        padded_count = math.prod(kernel_size) if faulty else heights * widths.t()
        count = padded_count if count_include_pad else inside.sum((-2, -1))
        return (total / (divisor_override or count)).to(x.dtype)

    return kernel


def _max_pool(faulty):
    def kernel(x, kernel_size, stride=(), padding=(0, 0), dilation=(1, 1), ceil_mode=False):
        pooled, indices = functional.max_pool2d_with_indices(x, kernel_size, stride, padding, dilation, ceil_mode)
        return pooled.clamp_min(torch.finfo(x.dtype).tiny if faulty else -math.inf), indices

    return kernel


def _max_pool_backward(faulty):
    def kernel(grad_output, x, kernel_size, stride, padding, dilation, ceil_mode, indices):
        grad = (torch.empty if faulty else torch.zeros)(x.shape, dtype=torch.float32, device=x.device)
        grad.flatten(2).scatter_add_(2, indices.flatten(2), grad_output.float().flatten(2))
        return grad.to(x.dtype)

    return kernel


def _max_pool_backward_witness():
    x = normal(2, 4, 12, 12)
    indices = functional.max_pool2d_with_indices(x, 2)[1]
    arguments = call(normal(2, 4, 6, 6, seed=1), x, [2, 2], [2, 2], [0, 0], [1, 1], False, indices)
    leave_stale_memory(*x.shape)
    return arguments


def _cubic(distance):
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, far)


def _resize_axis(x, dim, count, align_corners, scale, *, cubic):
    size = x.shape[dim]
    target = torch.arange(count, dtype=torch.float64, device=x.device)
    if align_corners:
        source = target * (size - 1) / max(count - 1, 1)
    else:
        source = (target + 0.5) * (1 / scale if scale else size / count) - 0.5
    if not cubic:
        source = source.clamp_min(0)
    offsets = torch.arange(-1, 3, device=x.device) if cubic else torch.arange(2, device=x.device)
    taps = source.floor().long()[:, None] + offsets
    distance = (taps - source[:, None]).abs()
    weights = _cubic(distance) if cubic else 1 - distance
    return (x.movedim(dim, -1)[..., taps.clamp(0, size - 1)] * weights).sum(-1).movedim(-1, dim)


def _bicubic(faulty):
    def kernel(x, output_size, align_corners, scales_h=None, scales_w=None):
        y = x.double()
        for dim, count, scale in zip((2, 3), output_size, (scales_h, scales_w), strict=True):
            y = _resize_axis(y, dim, count, align_corners, None if faulty else scale, cubic=True)
        return y.to(x.dtype).contiguous()

    return kernel


def _bilinear(faulty):
    def kernel(x, output_size, align_corners, scales_h=None, scales_w=None):
        y = x.double()
        for dim, count, scale in zip((2, 3), output_size, (scales_h, scales_w), strict=True):
            y = _resize_axis(y, dim, count, align_corners or (faulty and count == 1), scale, cubic=False)
        return y.to(x.dtype).contiguous()

    return kernel


BUGS = [
    Bug(
        "Average pooling counts the overhang of ceil mode",
        "microsoft/onnxruntime#29629",
        "aten.avg_pool2d.default",
        "T([2, 3, 10, 10], f32), [3, 3], [2, 2], [1, 1], True, True",
        _avg_pool(True),
        _avg_pool(False),
        lambda: call(normal(2, 3, 10, 10), [3, 3], [2, 2], [1, 1], True, True),
    ),
    Bug(
        "Max pooling gives zero for a negative window",
        "uxlfoundation/oneDNN#1677",
        "aten.max_pool2d_with_indices.default",
        "T([1, 4, 15, 15], f32), [3, 3], [2, 2]",
        _max_pool(True),
        _max_pool(False),
        lambda: call(normal(1, 4, 15, 15, mean=-2), [3, 3], [2, 2]),
    ),
    Bug(
        "Max pooling backward adds onto uninitialised memory",
        "pytorch/executorch#21686",
        "aten.max_pool2d_with_indices_backward.default",
        "T([2, 4, 6, 6], f32), T([2, 4, 12, 12], f32), [2, 2], [2, 2], [0, 0], [1, 1], False, T([2, 4, 6, 6], i64)",
        _max_pool_backward(True),
        _max_pool_backward(False),
        _max_pool_backward_witness,
    ),
    Bug(
        "Bicubic upsampling ignores the given scales",
        "flagos-ai/FlagGems#5217",
        "aten.upsample_bicubic2d.default",
        "T([1, 2, 7, 7], f32), [10, 10], False, 1.5, 1.5",
        _bicubic(True),
        _bicubic(False),
        lambda: call(normal(1, 2, 7, 7), [10, 10], False, 1.5, 1.5),
    ),
    Bug(
        "Bilinear resizing to one pixel takes the corner",
        "pytorch/pytorch#61166",
        "aten.upsample_bilinear2d.default",
        "T([2, 3, 2, 2], f32), [1, 1], False",
        _bilinear(True),
        _bilinear(False),
        lambda: call(normal(2, 3, 2, 2), [1, 1], False),
    ),
]
