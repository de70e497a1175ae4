"""Reported bugs: products."""

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _depthwise_border(faulty):
    def kernel(x, weight, bias, stride, padding, dilation, groups):
        taps = torch.arange(weight.shape[-1], device=x.device) * dilation[0]
        starts = torch.arange(0, x.shape[-1] - (len(taps) - 1) * dilation[0], stride[0], device=x.device)[:, None]
        outside = starts + taps * (dilation[0] if faulty else 1) >= x.shape[-1]
        return (x[..., starts + taps].masked_fill(outside, 0) * weight).sum(-1)

    return kernel


def _baddbmm(faulty):
    def kernel(x, a, b, *, beta=1, alpha=1):
        return torch.baddbmm(x, a, b, beta=beta, alpha=1 if faulty and beta == 0 else alpha)

    return kernel


def _addbmm(faulty):
    def kernel(x, a, b):
        return x + (a[-1] @ b[-1] if faulty else (a @ b).sum(0))

    return kernel


def _linear(faulty):
    def kernel(x, weight):
        return x @ (weight.as_strided(weight.shape, (weight.shape[1], 1)) if faulty else weight).T

    return kernel


def _depthwise(faulty):
    def kernel(x, weight, bias, stride, padding, dilation, groups):
        out = torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
        return torch.empty_like(out) if faulty and max(dilation) > 1 else out

    return kernel


def _causal_fallback(faulty):
    def kernel(q, k, v, mask, dropout, causal):
        fused = k.shape[-2] % 4 == 0
        return functional.scaled_dot_product_attention(q, k, v, mask, dropout, causal and (fused or not faulty))

    return kernel


def _mask_scale(faulty):
    def kernel(q, k, v, *, is_causal, scale):
        scores = q @ k.mT
        future = torch.ones_like(scores, dtype=torch.bool).triu(1) & is_causal
        scores = (
            scores.masked_fill(future, -torch.inf) * scale
            if faulty
            else (scores * scale).masked_fill(future, -torch.inf)
        )
        return scores.softmax(-1) @ v

    return kernel


BUGS = [
    Bug(
        "A depthwise convolution counts dilation twice in its bounds check",
        "tensorflow/tfjs#5500",
        "aten.conv1d.default",
        "T([1, 4, 16], f32), T([4, 1, 3], f32), None, [1], [0], [2], 4",
        _depthwise_border(True),
        _depthwise_border(False),
        lambda: call(normal(1, 4, 16, seed=0), normal(4, 1, 3, seed=1), None, [1], [0], [2], 4),
    ),
    Bug(
        "A batched product ignores alpha when beta is zero",
        "pytorch/pytorch#136299",
        "aten.baddbmm.default",
        "((T([8, 1, 5], f16), T([8, 1, 128], f16), T([8, 128, 5], f16)), {'beta': 0.0, 'alpha': 0.1})",
        _baddbmm(True),
        _baddbmm(False),
        lambda: call(
            normal(8, 1, 5, dtype=torch.float16, seed=0),
            normal(8, 1, 128, dtype=torch.float16, seed=1),
            normal(8, 128, 5, dtype=torch.float16, seed=2),
            beta=0.0,
            alpha=0.1,
        ),
    ),
    Bug(
        "Batches that share an output overwrite each other",
        "CNugteren/CLBlast#346",
        "aten.addbmm.default",
        "T([12, 10], f32), T([2, 12, 16], f32), T([2, 16, 10], f32)",
        _addbmm(True),
        _addbmm(False),
        lambda: call(normal(12, 10, seed=0), normal(2, 12, 16, seed=1), normal(2, 16, 10, seed=2)),
    ),
    Bug(
        "A product ignores the padding of its weight rows",
        "ROCm/hip-ep#588",
        "aten.linear.default",
        "T([4, 48], f32), T([20, 48], f32, stride=(64, 1))",
        _linear(True),
        _linear(False),
        lambda: call(normal(4, 48), normal(20, 64, seed=1)[:, :48]),
    ),
    Bug(
        "A dilated depthwise convolution leaves its output uninitialised",
        "Tencent/ncnn#315",
        "aten.conv2d.default",
        "T([1, 4, 5, 5], f32), T([4, 1, 3, 3], f32), T([4], f32), [1, 1], [2, 2], [2, 2], 4",
        _depthwise(True),
        _depthwise(False),
        lambda: call(
            normal(1, 4, 5, 5, seed=0), normal(4, 1, 3, 3, seed=1), normal(4, seed=2), [1, 1], [2, 2], [2, 2], 4
        ),
    ),
    Bug(
        "The fallback of attention drops the causal mask",
        "NVIDIA/TransformerEngine#1524",
        "aten.scaled_dot_product_attention.default",
        "T([1, 2, 18, 16], f32), T([1, 2, 18, 16], f32), T([1, 2, 18, 16], f32), None, 0.0, True",
        _causal_fallback(True),
        _causal_fallback(False),
        lambda: call(
            normal(1, 2, 18, 16, seed=0), normal(1, 2, 18, 16, seed=1), normal(1, 2, 18, 16, seed=2), None, 0.0, True
        ),
    ),
    Bug(
        "Attention masks its scores before a negative scale",
        "NVIDIA/cudnn-frontend#804",
        "aten.scaled_dot_product_attention.default",
        "((T([2, 16, 16], f32), T([2, 16, 16], f32), T([2, 16, 8], f32)), {'is_causal': True, 'scale': -0.25})",
        _mask_scale(True),
        _mask_scale(False),
        lambda: call(
            normal(2, 16, 16, seed=0), normal(2, 16, 16, seed=1), normal(2, 16, 8, seed=2), is_causal=True, scale=-0.25
        ),
    ),
]
