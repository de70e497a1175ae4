"""Kernels that are wrong only on one rare kind of value, each beside a twin that is right."""

import math

import pytest
import torch

from harness.helpers import measure

aten = torch.ops.aten
X, IMAGE = "T([32, 40], @)", "T([2, 3, 8, 8], @)"


def status(op, args, kernel, dtype="f32", seed=0):
    return measure(op, args.replace("@", dtype), kernel, seed=seed).status


def overload(op):
    name, _, form = op.partition(".")
    return getattr(getattr(aten, name), form or "default")


def is_negative_nan(x):
    return x.isnan() & x.signbit()


def is_positive_nan(x):
    return x.isnan() & ~x.signbit()


def dropping(op, found):
    """The operator, with zeros in place of the elements that `found` marks."""

    def cleaned(x):
        return x.masked_fill(found(x), 0) if torch.is_tensor(x) and x.is_floating_point() else x

    return lambda *args: overload(op)(*map(cleaned, args))


def in_f64(op):
    def kernel(*args):
        floats = [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
        result = overload(op)(*(x.double() if any(x is one for one in floats) else x for x in args))
        return result.to(floats[0].dtype) if result.is_floating_point() else result

    return kernel


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("relu", X),
        ("isnan", X),
        ("maximum", f"{X}, {X}"),
        ("amax", f"{X}, [1]"),
        ("max_pool2d", f"{IMAGE}, [2, 2]"),
        ("avg_pool2d", f"{IMAGE}, [2, 2]"),
        ("_adaptive_avg_pool2d", f"{IMAGE}, [3, 3]"),
        ("index_add", f"{X}, 0, T([32], i64), {X}"),
        ("scatter_add", f"{X}, 1, T([32, 40], i64), {X}"),
        ("index_put", f"{X}, [T([32], i64)], {X}, True"),
        ("searchsorted.Tensor", f"{X}, {X}"),
        ("bucketize.Tensor", f"{X}, T([20], @)"),
        ("binary_cross_entropy", f"{X}, {X}, {X}, 0"),
    ],
)
def test_dropping_nan_of_either_sign_is_caught(op, args, dtype):
    assert status(op, args, dropping(op, is_negative_nan), dtype) == "incorrect"
    assert status(op, args, dropping(op, is_positive_nan), dtype) == "incorrect"
    assert status(op, args, in_f64(op), dtype) == "passed"


@pytest.mark.parametrize("op", ["max", "min"])
def test_an_extreme_of_a_whole_tensor_that_compares_bits_is_caught(op):
    def by_bits(x):
        bits = x.flatten().view(torch.int32)
        return x.flatten()[getattr(torch, f"arg{op}")(bits ^ (bits >> 31 & 0x7FFFFFFF))].clone()

    assert status(op, X, by_bits) == "incorrect"
    assert status(op, X, in_f64(op)) == "passed"


@pytest.mark.parametrize(
    ("op", "args", "forbidden"),
    [
        ("sort", f"{X}, 1", is_negative_nan),
        ("topk", "T([300], @), 3", is_negative_nan),
        ("median", X, is_negative_nan),
        ("copysign.Tensor", f"{X}, {X}", is_negative_nan),
        ("binary_cross_entropy", f"{X}, {X}, {X}", lambda x: ~((x >= 0) & (x <= 1))),
    ],
)
def test_no_value_is_drawn_on_which_a_gpu_would_differ_or_assert(op, args, forbidden):
    def kernel(*inputs):
        assert not any(forbidden(x).any() for x in inputs[:2] if torch.is_tensor(x))
        return overload(op)(*inputs)

    assert status(op, args, kernel) == "passed"


def sigmoid_by_tanh(x):
    return 0.5 + 0.5 * (x / 2).tanh()


def silu_slope(sigmoid):
    return lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)))


def softplus(log1p):
    return lambda x, beta=1: x.mul(beta).relu().add(log1p(x.mul(beta).abs().neg().exp())) / beta


def mish(log1p):
    return lambda x: x * softplus(log1p)(x).tanh()


def log_sigmoid(log1p):
    return lambda x: -softplus(log1p)(-x)


SIGMOIDS = sigmoid_by_tanh, lambda x: 1 / (1 + (-x * math.log2(math.e)).exp2())
LOGARITHMS = lambda x: (1 + x).log(), torch.log1p


def in_f32(formula):
    return lambda *args: formula(*(x.float() if torch.is_tensor(x) else x for x in args)).to(args[0].dtype)


@pytest.mark.parametrize(
    ("op", "args", "formula", "parts", "dtypes"),
    [
        ("sigmoid", X, lambda sigmoid: sigmoid, SIGMOIDS, ["f32"]),
        ("silu", X, lambda sigmoid: lambda x: x * sigmoid(x), SIGMOIDS, ["f32"]),
        ("silu_backward", f"{X}, {X}", silu_slope, SIGMOIDS, ["f32"]),
        ("softplus", X, softplus, LOGARITHMS, ["f32", "bf16"]),
        ("softplus", f"{X}, 4", softplus, LOGARITHMS, ["f32", "bf16"]),
        ("mish", X, mish, LOGARITHMS, ["f32", "bf16"]),
        ("log_sigmoid", X, log_sigmoid, LOGARITHMS, ["f32", "bf16"]),
    ],
)
def test_a_lost_tail_is_caught(op, args, formula, parts, dtypes):
    careless, sound = (in_f32(formula(part)) for part in parts)
    for dtype in ("f16", "bf16", "f32"):
        assert status(op, args, careless, dtype) == ("incorrect" if dtype in dtypes else "passed"), dtype
        assert status(op, args, sound, dtype) == "passed", dtype


def test_a_sigmoid_with_a_tail_still_gets_infinities():
    assert (
        status("sigmoid", X, lambda x: (x - x.relu()).exp() / ((-x.relu()).exp() + (x - x.relu()).exp())) == "incorrect"
    )


@pytest.mark.parametrize("args", [f"{X}, 1", "T([301], @), 0", "T([5, 3], @), 0, True"])
@pytest.mark.parametrize("dtype", ["f32", "i64"])
def test_mode_may_give_any_commonest_value_but_must_index_that_one(args, dtype):
    def largest(x, *rest):
        values, indices = torch.mode(-x, *rest)
        return -values, indices

    assert status("mode", args, largest, dtype) == "passed"
    assert status("mode", args, lambda *args: (torch.mode(*args)[0], largest(*args)[1]), dtype) == "incorrect"
    assert status("mode", args, lambda *args: tuple(torch.median(*args)), dtype) == "incorrect"
