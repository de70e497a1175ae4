"""NaN, infinities, degenerate slices and truncation, in the corpus's operators and beyond them."""

import math

import pytest
import torch

import orchestrator
from harness.helpers import measure

aten = torch.ops.aten
X, CUBE, IMAGE = "T([12, 20], @)", "T([2, 2, 6, 6, 6], @)", "T([2, 3, 8, 8], @)"
LINE = "T([2, 3, 8], @)"
# Operators that share a recipe share a line.
RULES = {
    "cummax cummin logcumsumexp cumsum cumprod argsort sort mode median nanmedian prod _safe_softmax glu": f"{X}, 1",
    "kthvalue topk": f"{X}, 3",
    "logsumexp nansum nanmean var std count_nonzero": f"{X}, [1]",
    "aminmax msort median nanmedian prod nan_to_num isfinite isposinf signbit relu6 atan sinh erfc tan": X,
    "celu selu log_sigmoid_forward linalg_vector_norm": X,
    "fmax fmin copysign hypot logaddexp atan2 xlogy searchsorted cosine_similarity": f"{X}, {X}",
    "l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits": f"{X}, {X}",
    "binary_cross_entropy_backward": f"T([], @), {X}, {X}",
    "bucketize prelu": f"{X}, T([20], @)",
    "rms_norm": f"{X}, [20]",
    "take": f"{X}, T([30], i64)",
    "take_along_dim": f"{X}, T([12, 4], i64), 1",
    "masked_scatter": f"{X}, T([20], b8), T([100], @)",
    "masked_select": f"{X}, T([12, 20], b8)",
    "scatter_reduce": f"{X}, 1, T([12, 20], i64), {X}, 'amax'",
    "index_reduce": f"{X}, 0, T([12], i64), {X}, 'amin'",
    "max_pool1d max_pool1d_with_indices adaptive_max_pool1d avg_pool1d upsample_nearest1d": f"{LINE}, [3]",
    "reflection_pad1d replication_pad1d pad": f"{LINE}, [2, 1]",
    "max_pool2d adaptive_max_pool2d adaptive_avg_pool2d": f"{IMAGE}, [3, 3]",
    "max_pool3d_with_indices adaptive_max_pool3d _adaptive_avg_pool3d": f"{CUBE}, [2, 2, 2]",
    "adaptive_max_pool2d_backward": f"T([2, 3, 3, 3], @), {IMAGE}, T([2, 3, 3, 3], i64)",
}
CASES = [(name, args) for names, args in RULES.items() for name in names.split()]


def check(kernel, name, args, dtype="f32", **settings):
    return orchestrator.check(kernel, f"aten.{name}", args.replace("@", dtype), device="cpu", **settings)


@pytest.mark.parametrize(("name", "args"), CASES, ids=[name for name, _ in CASES])
def test_eager_passes_on_telling_values(name, args):
    result = check(getattr(aten, name), name, args, "bf16")
    assert result.passed, result
    assert "weak" not in result.flags


@pytest.mark.parametrize(
    "name", ["cummin", "cumsum", "cumprod", "median", "nanmedian", "kthvalue", "argsort", "std", "fmax", "tan"]
)
def test_dropping_nan_is_caught(name):
    def kernel(x, *rest):
        return getattr(aten, name)(x.masked_fill(x.isnan(), 0), *rest)

    assert check(kernel, name, next(args for one, args in CASES if one == name)).status == "incorrect"


def plain_logsumexp(x, dims):
    peak = x.amax(dims, keepdim=True)
    return (x - peak.masked_fill(peak == math.inf, 0)).exp().sum(dims).log() + peak.squeeze(1)


def mean_loss_of_zero(*args):
    return tuple(part.nan_to_num(0, math.inf, -math.inf) for part in aten.nll_loss_forward(*args))


@pytest.mark.parametrize(
    ("kernel", "name", "args"),
    [
        (plain_logsumexp, "logsumexp", f"{X}, [1]"),
        (torch.softmax, "_safe_softmax", f"{X}, 1"),
        (mean_loss_of_zero, "nll_loss_forward", f"{X}, T([12], i64), None, 1, -100"),
        (lambda x, y: (x * y).sum(1) / x.norm(dim=1) / y.norm(dim=1), "cosine_similarity", f"{X}, {X}"),
    ],
)
def test_a_degenerate_slice_is_tried(kernel, name, args):
    assert check(kernel, name, args).status == "incorrect"


@pytest.mark.parametrize("elements", [1, 2, 5])
def test_a_tiny_tensor_gets_every_special_value(elements):
    seen = set()

    def kernel(x):
        seen.update(map(str, x.tolist()))
        return x.exp()

    assert check(kernel, "exp", f"T([{elements}], @)").passed
    assert {"nan", "inf", "-inf"} <= seen


@pytest.mark.parametrize(("dtype", "dropped_bits"), [("bf16", 16), ("f16", 13)])
def test_truncation_is_caught_and_can_be_allowed(dtype, dropped_bits):
    def kernel(x, y):
        return ((x.float() * y.float()).view(torch.int32) & -(2**dropped_bits)).view(torch.float32).to(x.dtype)

    args = "T([32, 32], @), T([32, 32], @)"
    assert "truncated" in check(kernel, "mul", args, dtype).reason
    assert "tolerated" in check(kernel, "mul", args, dtype, tolerance="2x").flags


@pytest.mark.parametrize(("name", "scalar"), [("mul", 1.0027), ("mul", 1.0038), ("mul", 1.5038), ("add", 96.249)])
def test_a_rounded_scalar_is_not_taken_for_truncation(name, scalar):
    def kernel(x, other):
        return getattr(torch, name)(x, torch.full_like(x, other))

    assert check(kernel, f"{name}.Tensor", f"T([64, 64], bf16), {scalar}").passed


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
@pytest.mark.parametrize("divisor", ["3.0", "T([9, 40], @)"])
@pytest.mark.parametrize(("op", "whole"), [(torch.fmod, torch.trunc), (torch.remainder, torch.floor)])
def test_a_remainder_is_exact_for_large_quotients(op, whole, divisor, dtype):
    name = f"{op.__name__}.{'Scalar' if divisor == '3.0' else 'Tensor'}"
    args = f"T([9, 40], @), {divisor}".replace("@", dtype)
    assert measure(name, args, lambda x, y: op(x.double(), y).to(x.dtype), "cpu").status == "passed"
    assert measure(name, args, lambda x, y: x - whole(x / y) * y, "cpu").status == "incorrect"


@pytest.mark.parametrize("dtype", ["f32", "i64"])
@pytest.mark.parametrize("op", [torch.argmax, torch.argmin])
def test_the_first_of_equal_extremes_wins(op, dtype):
    name, args = f"{op.__name__}.default", f"T([70, 30], {dtype}), 1"
    assert measure(name, args, lambda x, dim: op(x.double(), dim), "cpu").status == "passed"
    assert "the first, among equal" in measure(name, args, lambda x, dim: 29 - op(x.flip(dim), dim), "cpu").reason
