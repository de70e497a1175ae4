"""Bugs in pointwise operators, activations and their backwards."""

import math

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, integers, normal


def _clamp(faulty):
    def kernel(x, min=None, max=None):
        larger, smaller = (torch.fmax, torch.fmin) if faulty else (torch.maximum, torch.minimum)
        y = x.float()
        if min is not None:
            y = larger(y, torch.full_like(y, min))
        if max is not None:
            y = smaller(y, torch.full_like(y, max))
        return y.to(x.dtype)

    return kernel


def _clamp_witness():
    x = normal(32, 65)
    x[3, 7] = math.nan
    return call(x, 0.0, 1.0)


def _expm1(faulty):
    def kernel(x):
        if faulty:
            return (x.float().exp() - 1).to(x.dtype)
        return x.double().expm1().to(x.dtype)

    return kernel


def _floor_divide(faulty):
    def kernel(x, other):
        quotient = torch.div(x, other, rounding_mode="trunc")
        if faulty:
            return quotient
        rounded_up = (quotient * other != x) & ((x < 0) != (other < 0))
        return quotient - rounded_up.to(x.dtype)

    return kernel


def _power(faulty):
    def kernel(x, exponent):
        y = x.float() ** exponent
        if faulty:
            y = (y.view(torch.int32) & -65536).view(torch.float32)
        return y.to(x.dtype)

    return kernel


def _gelu(faulty):
    def kernel(x, *, approximate="none"):
        v = x.float()
        if approximate == "none":
            return (0.5 * v * torch.erfc(-v * math.sqrt(0.5))).to(x.dtype)
        inner = math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)
        grown = (2 * inner).exp()
        tanh = (grown - 1) / (grown + 1) if faulty else inner.tanh()
        return (0.5 * v * (1 + tanh)).to(x.dtype)

    return kernel


def _softplus(faulty):
    def kernel(x, beta=1, threshold=20):
        v = x.float()
        y = (v * beta).exp().log1p() / beta
        return (y if faulty else torch.where(v * beta > threshold, v, y)).to(x.dtype)

    return kernel


def _hardswish_backward(faulty):
    def kernel(grad_output, x):
        grad, v = grad_output.float(), x.float()
        low, high = (v < -3, v > 3) if faulty else (v <= -3, v >= 3)
        return torch.where(low, 0.0, torch.where(high, grad, grad * (v / 3 + 0.5))).to(x.dtype)

    return kernel


def _hardswish_witness():
    x = normal(32, 96, dtype=torch.bfloat16, std=2)
    x[0, 0], x[0, 1] = -3, 3
    return call(normal(32, 96, dtype=torch.bfloat16, seed=1), x)


def _hardsigmoid_backward(faulty):
    def kernel(grad_output, x):
        grad = grad_output.float()
        return torch.where(x.abs() < 3, grad / 6, grad if faulty else 0.0).to(x.dtype)

    return kernel


BUGS = [
    Bug(
        "Clamp turns NaN into a bound",
        "pytorch/pytorch#120899",
        "aten.clamp.default",
        "T([32, 65], f32), 0.0, 1.0",
        _clamp(True),
        _clamp(False),
        _clamp_witness,
    ),
    Bug(
        "Expm1 subtracts one from exp and loses small inputs",
        "pytorch/pytorch#144039",
        "aten.expm1.default",
        "T([1000], f32)",
        _expm1(True),
        _expm1(False),
        lambda: call(normal(1000, std=1e-7)),
    ),
    Bug(
        "Integer floor division rounds toward zero",
        "flagos-ai/FlagGems#204",
        "aten.floor_divide.default",
        "T([16, 40], i32), T([16, 40], i32)",
        _floor_divide(True),
        _floor_divide(False),
        lambda: call(integers(-50, 50, 16, 40).int(), integers(1, 9, 16, 40, seed=1).int()),
    ),
    Bug(
        "A square is truncated to bfloat16 instead of rounded",
        "tenstorrent/tt-metal#57408",
        "aten.pow.Tensor_Scalar",
        "T([64, 64], bf16), 2",
        _power(True),
        _power(False),
        lambda: call(normal(64, 64, dtype=torch.bfloat16), 2),
    ),
    Bug(
        "GELU builds tanh from an exponential that overflows",
        "intel/llm-scaler#484",
        "aten.gelu.default",
        "((T([8, 2112], f16),), {'approximate': 'tanh'})",
        _gelu(True),
        _gelu(False),
        lambda: call(normal(8, 2112, dtype=torch.float16, std=8), approximate="tanh"),
    ),
    Bug(
        "Softplus has no linear branch and overflows",
        "tracel-ai/burn#5373",
        "aten.softplus.default",
        "T([16, 100], f32), 1, 20",
        _softplus(True),
        _softplus(False),
        lambda: call(normal(16, 100, std=50), 1, 20),
    ),
    Bug(
        "Hardswish backward takes the wrong branch at its knees",
        "tenstorrent/tt-metal#55291",
        "aten.hardswish_backward.default",
        "T([32, 96], bf16), T([32, 96], bf16)",
        _hardswish_backward(True),
        _hardswish_backward(False),
        _hardswish_witness,
    ),
    Bug(
        "Hardsigmoid backward has slope one where it saturates",
        "FluxML/NNlib.jl#706",
        "aten.hardsigmoid_backward.default",
        "T([4, 24], f32), T([4, 24], f32)",
        _hardsigmoid_backward(True),
        _hardsigmoid_backward(False),
        lambda: call(normal(4, 24), normal(4, 24, seed=1, std=4)),
    ),
]
