"""Reported bugs: pointwise."""

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _remainder(faulty):
    def kernel(x, y):
        quotient = ((x.float() / y.float()).view(torch.int32) & -65536).view(torch.float32)
        return (x.float() - y.float() * quotient.floor()).to(x.dtype) if faulty else x % y

    return kernel


def _maximum(faulty):
    def kernel(x, y):
        if faulty:
            x, y = (t.masked_fill(t.isnan() & t.signbit(), -torch.inf) for t in (x, y))
        return torch.maximum(x, y)

    return kernel


def _clamp_order(faulty):
    def kernel(x, low, high):
        return x.minimum(high).maximum(low) if faulty else x.maximum(low).minimum(high)

    return kernel


def _sigmoid(faulty):
    def kernel(x):
        return x.exp() / (1 + x.exp()) if faulty else 1 / (1 + (-x).exp())

    return kernel


def _gelu(faulty):
    def kernel(x, *, approximate="tanh"):
        z = 0.7978845608028654 * (x + 0.044715 * x**3)
        return x / 2 * (1 + (((2 * z).exp() - 1) / ((2 * z).exp() + 1) if faulty else z.tanh()))

    return kernel


def _log_sigmoid(faulty):
    def kernel(x):
        return -(1 + (-x).exp()).log() if faulty else x.clamp_max(0) - (-x.abs()).exp().log1p()

    return kernel


def _clamp(faulty):
    def kernel(x, low, high):
        return (torch.where(x.isnan(), low, x) if faulty else x).clamp(low, high)

    return kernel


def _elu_backward(faulty):
    def kernel(grad, alpha, scale, input_scale, is_result, x):
        growth = (x * input_scale).exp()
        sign = torch.where(x > 0, x, alpha * (growth - 1)) if faulty else x
        return grad * scale * torch.where(sign > 0, 1, alpha * input_scale * growth)

    return kernel


BUGS = [
    Bug(
        "A remainder truncates its quotient to bfloat16",
        "tenstorrent/tt-metal#16406",
        "aten.remainder.Tensor",
        "T([32, 32], bf16), T([32, 32], bf16)",
        _remainder(True),
        _remainder(False),
        lambda: call(
            normal(32, 32, dtype=torch.bfloat16, mean=95), normal(32, 32, dtype=torch.bfloat16, mean=-94.5, seed=1)
        ),
    ),
    Bug(
        "A maximum drops NaN of one sign",
        "tenstorrent/tt-metal#51470",
        "aten.maximum.default",
        "T([32, 32], f32), T([32, 32], f32)",
        _maximum(True),
        _maximum(False),
        lambda: call(normal(32, 32).sqrt().copysign(normal(32, 32, seed=2)), normal(32, 32, seed=1)),
    ),
    Bug(
        "A clamp applies crossed bounds in the wrong order",
        "pytorch/pytorch#123383",
        "aten.clamp.Tensor",
        "T([8, 32], f32), T([8, 32], f32), T([8, 32], f32)",
        _clamp_order(True),
        _clamp_order(False),
        lambda: call(normal(8, 32, seed=0), normal(8, 32, seed=1), normal(8, 32, seed=2)),
    ),
    Bug(
        "A sigmoid divides two overflowed exponentials",
        "clab/dynet#1525",
        "aten.sigmoid.default",
        "T([10, 33], f32)",
        _sigmoid(True),
        _sigmoid(False),
        lambda: call(normal(10, 33, std=100)),
    ),
    Bug(
        "The tanh inside GELU overflows",
        "ooples/AiDotNet.Tensors#594",
        "aten.gelu.default",
        "((T([8, 64], f32),), {'approximate': 'tanh'})",
        _gelu(True),
        _gelu(False),
        lambda: call(normal(8, 64, std=15), approximate="tanh"),
    ),
    Bug(
        "A log-sigmoid overflows far below zero",
        "pytorch/pytorch#2211",
        "aten.log_sigmoid.default",
        "T([8, 50], f32)",
        _log_sigmoid(True),
        _log_sigmoid(False),
        lambda: call(normal(8, 50, std=100)),
    ),
    Bug(
        "A clamp turns NaN into its lower bound",
        "tile-ai/tilelang#3024",
        "aten.clamp.default",
        "T([8, 32], f32), -1.0, 2.0",
        _clamp(True),
        _clamp(False),
        lambda: call(normal(8, 32).sqrt(), -1.0, 2.0),
    ),
    Bug(
        "ELU backward branches on the sign of the output",
        "pytorch/pytorch#47671",
        "aten.elu_backward.default",
        "T([8, 32], f32), -2.0, 1, 1, False, T([8, 32], f32)",
        _elu_backward(True),
        _elu_backward(False),
        lambda: call(normal(8, 32, seed=0), -2.0, 1, 1, False, normal(8, 32, seed=1)),
    ),
]
