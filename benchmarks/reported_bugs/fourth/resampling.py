"""Reported bugs: resampling."""

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _pool_shape(faulty):
    def kernel(x, size, stride, padding, ceil_mode):
        if faulty:
            x, padding = functional.pad(x, [padding[1]] * 2 + [padding[0]] * 2), 0
        return functional.avg_pool2d(x, size, stride, padding, ceil_mode)

    return kernel


def _pool_divisor(faulty):
    def kernel(x, size, stride, padding, ceil_mode):
        return functional.avg_pool2d(x, size, stride, padding, ceil_mode, True, size[0] * size[1] if faulty else None)

    return kernel


def _nearest_exact(faulty):
    def kernel(x, size):
        return functional.interpolate(x, size, mode="nearest" if faulty else "nearest-exact")

    return kernel


def _nearest(faulty):
    def kernel(x, size):
        return functional.interpolate(x, size, mode="nearest-exact" if faulty else "nearest")

    return kernel


def _bilinear(faulty):
    def kernel(x, size, align_corners):
        return functional.interpolate(x, size, mode="bilinear", align_corners=align_corners or faulty)

    return kernel


def _bilinear_backward(faulty):
    def kernel(grad, size, shape, align_corners):
        if faulty and shape[2] > shape[3]:
            shift = (shape[3] - shape[2]) // (2 * shape[3])
            grad = grad[..., (torch.arange(size[1], device=grad.device) + shift).clamp_min(0)]
        return torch.ops.aten.upsample_bilinear2d_backward(grad, size, shape, align_corners)

    return kernel


BUGS = [
    Bug(
        "A pool keeps a last window that starts in the padding",
        "apache/tvm#18641",
        "aten.avg_pool2d.default",
        "T([1, 3, 17, 17], f32), [2, 2], [2, 2], [1, 1], True",
        _pool_shape(True),
        _pool_shape(False),
        lambda: call(normal(1, 3, 17, 17, seed=0), [2, 2], [2, 2], [1, 1], True),
    ),
    Bug(
        "A pool miscounts the overhanging window of ceil mode",
        "microsoft/onnxruntime#29631",
        "aten.avg_pool2d.default",
        "T([1, 3, 10, 10], f32), [3, 3], [2, 2], [1, 1], True",
        _pool_divisor(True),
        _pool_divisor(False),
        lambda: call(normal(1, 3, 10, 10, seed=0), [3, 3], [2, 2], [1, 1], True),
    ),
    Bug(
        "Exact nearest upsampling lacks its half pixel",
        "flagos-ai/FlagGems#5229",
        "aten._upsample_nearest_exact1d.default",
        "T([2, 3, 10], f32), [16]",
        _nearest_exact(True),
        _nearest_exact(False),
        lambda: call(normal(2, 3, 10, seed=0), [16]),
    ),
    Bug(
        "Nearest upsampling adds a half pixel",
        "Oneflow-Inc/oneflow#5347",
        "aten.upsample_nearest2d.default",
        "T([1, 2, 6, 6], f32), [9, 9]",
        _nearest(True),
        _nearest(False),
        lambda: call(normal(1, 2, 6, 6, seed=0), [9, 9]),
    ),
    Bug(
        "Bilinear upsampling places pixels by the corners",
        "pytorch/pytorch#5511",
        "aten.upsample_bilinear2d.default",
        "T([1, 2, 6, 8], f32), [12, 16], False",
        _bilinear(True),
        _bilinear(False),
        lambda: call(normal(1, 2, 6, 8, seed=0), [12, 16], False),
    ),
    Bug(
        "Bilinear backward finds a column with the height",
        "intel/torch-xpu-ops#4322",
        "aten.upsample_bilinear2d_backward.default",
        "T([1, 2, 24, 8], f32), [24, 8], [1, 2, 12, 4], False",
        _bilinear_backward(True),
        _bilinear_backward(False),
        lambda: call(normal(1, 2, 24, 8, seed=0), [24, 8], [1, 2, 12, 4], False),
    ),
]
