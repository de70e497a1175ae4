"""Reported bugs: norms."""

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _rms_weight(faulty):
    def kernel(x, shape, weight, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 if faulty else weight)

    return kernel


def _layer_padding(faulty):
    def kernel(x, shape, weight, bias, eps=1e-5):
        n, mean = shape[0], x.mean(-1, keepdim=True)
        padding = (1 << (n - 1).bit_length()) - n if faulty else 0
        variance = ((x - mean).square().sum(-1, keepdim=True) + padding * mean**2) / n
        return (x - mean) * (variance + eps).rsqrt() * weight + bias

    return kernel


def _layer_backward(faulty):
    def kernel(grad, x, shape, mean, rstd, weight, bias, mask):
        unit, scaled = (x - mean) * rstd, grad * weight
        sums = [t.sum(1, keepdim=True) for t in (scaled, scaled * unit)]
        if faulty:
            sums = [torch.cat([b.sum().expand_as(b) for b in t.split(2)]) for t in sums]
        return rstd * (scaled - (sums[0] + unit * sums[1]) / shape[0]), (grad * unit).sum(0), grad.sum(0)

    return kernel


BUGS = [
    Bug(
        "An RMS norm never receives its weight",
        "1bit-MONSTER/1bit-MONSTER#1154",
        "aten.rms_norm.default",
        "T([8, 64], f32), [64], T([64], f32), 1e-5",
        _rms_weight(True),
        _rms_weight(False),
        lambda: call(normal(8, 64, seed=0), [64], normal(64, seed=1), 1e-5),
    ),
    Bug(
        "Padding lanes enter the variance of a layer norm",
        "triton-lang/triton#9838",
        "aten.layer_norm.default",
        "T([8, 127], f32), [127], T([127], f32), T([127], f32)",
        _layer_padding(True),
        _layer_padding(False),
        lambda: call(normal(8, 127, mean=3), [127], normal(127), normal(127, seed=1)),
    ),
    Bug(
        "Layer norm backward sums over every row of a block",
        "flagos-ai/FlagGems#59",
        "aten.native_layer_norm_backward.default",
        "T([8, 64], f32), T([8, 64], f32), [64], T([8, 1], f32), T([8, 1], f32), T([64], "
        "f32), T([64], f32), [True, True, True]",
        _layer_backward(True),
        _layer_backward(False),
        lambda: call(
            normal(8, 64, seed=0),
            normal(8, 64, seed=1),
            [64],
            normal(8, 1, seed=2),
            normal(8, 1, seed=3),
            normal(64, seed=4),
            normal(64, seed=5),
            [True, True, True],
        ),
    ),
]
