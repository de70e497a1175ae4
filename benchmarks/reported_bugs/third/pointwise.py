"""Bugs in pointwise operators and activations."""

import math

import torch
import triton
import triton.language as tl

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, integers, normal


def _tanh(faulty):
    def kernel(x):
        if not faulty:
            return x.double().tanh().to(x.dtype)
        grown = (2 * x.float()).exp()
        return ((grown - 1) / (grown + 1)).to(x.dtype)

    return kernel


def _log1p(faulty):
    def kernel(x):
        wide = x.double()
        shifted = 1 + wide
        out = torch.where(shifted == 1, wide, wide * (shifted.log() / (shifted - 1)))
        return (out if faulty else torch.where(wide == math.inf, wide, out)).to(x.dtype)

    return kernel


def _infinite_witness():
    x = normal(24, 50).abs()
    x[3, 7] = math.inf
    return call(x)


@triton.jit
def _replace_low(x, out, count, threshold, value, lanes: tl.constexpr, strict: tl.constexpr):
    at = tl.program_id(0) * lanes + tl.arange(0, lanes)
    loaded = tl.load(x + at, mask=at < count).to(tl.float32)
    low = loaded < threshold if strict else loaded <= threshold
    tl.store(out + at, tl.where(low, value, loaded), mask=at < count)


def _threshold(faulty):
    def kernel(x, threshold, value):
        out, count = x.new_empty(x.shape), x.numel()
        _replace_low[(triton.cdiv(count, 512),)](
            x.contiguous(), out, count, float(threshold), float(value), 512, faulty
        )
        return out

    return kernel


def _truncating_division(faulty):
    def kernel(x, other, *, rounding_mode):
        """Divide integers and round towards zero."""
        floored = x // other
        return floored if faulty else floored + ((x % other != 0) & ((x < 0) != (other < 0)))

    return kernel


def _remainder(faulty):
    def kernel(x, other):
        rest = x.fmod(other)
        return rest if faulty else torch.where((rest != 0) & ((rest < 0) != (other < 0)), rest + other, rest)

    return kernel


def _float_floor_division(faulty):
    def kernel(x, other):
        if faulty:
            return (x * other.reciprocal()).floor()
        return torch.div(x, other, rounding_mode="floor")

    return kernel


def _exact_multiple_witness():
    other = integers(1, 100, 32, 48).float()
    return call(other * integers(1, 9, 32, 48, seed=1), other)


def _clamp_min(faulty):
    # The cache starts as an earlier call with a bound of zero leaves it.
    key_format = "f" if faulty else ".17g"
    compiled_bounds = {format(0.0, key_format): 0.0}

    def kernel(x, min):
        bound = compiled_bounds.setdefault(format(min, key_format), min)
        return torch.where(x < bound, bound, x)

    return kernel


BUGS = [
    Bug(
        "Tanh divides one overflowed exponential by another",
        "apache/tvm#16438",
        "aten.tanh.default",
        "T([16, 200], f32)",
        _tanh(True),
        _tanh(False),
        lambda: call(normal(16, 200, std=30.0)),
    ),
    Bug(
        "Log1p of infinity is NaN",
        "ml-explore/mlx#574",
        "aten.log1p.default",
        "T([24, 50], f32)",
        _log1p(True),
        _log1p(False),
        _infinite_witness,
    ),
    Bug(
        "A threshold keeps a value that equals it",
        "flagos-ai/FlagGems#3867",
        "aten.threshold.default",
        "T([20, 90], f32), 0.0, -1.0",
        _threshold(True),
        _threshold(False),
        lambda: call(normal(20, 90).relu(), 0.0, -1.0),
    ),
    Bug(
        "A truncating integer division rounds down",
        "tile-ai/tilelang#2973",
        "aten.div.Tensor_mode",
        "((T([16, 64], i32), T([16, 64], i32)), {'rounding_mode': 'trunc'})",
        _truncating_division(True),
        _truncating_division(False),
        lambda: call(integers(-50, 50, 16, 64).int(), integers(1, 9, 16, 64, seed=1).int(), rounding_mode="trunc"),
    ),
    Bug(
        "An integer remainder takes the sign of the dividend",
        "tile-ai/tilelang-ascend#1764",
        "aten.remainder.Scalar",
        "T([12, 80], i32), 7",
        _remainder(True),
        _remainder(False),
        lambda: call(integers(-50, 50, 12, 80).int(), 7),
    ),
    Bug(
        "Floor division by a rounded reciprocal falls short of exact quotients",
        "pytorch/pytorch#177926",
        "aten.floor_divide.default",
        "T([32, 48], f32), T([32, 48], f32)",
        _float_floor_division(True),
        _float_floor_division(False),
        _exact_multiple_witness,
    ),
    Bug(
        "A clamp to a tiny bound reuses the kernel compiled for zero",
        "pytorch/pytorch#167767",
        "aten.clamp_min.default",
        "T([16, 96], f32), 1e-7",
        _clamp_min(True),
        _clamp_min(False),
        lambda: call(torch.zeros(16, 96), 1e-7),
    ),
]
