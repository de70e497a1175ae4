"""Kernels that are wrong only exactly where their operator jumps, beside right ones."""

import pytest
import torch

from harness.helpers import measure

PAIR = "T([32, 48], f32), T([48], f32)"


def histogram(right):
    def kernel(x, bins, low, high):
        inside = x[(x >= low) & (x <= high)].double()
        at = torch.bucketize(inside, torch.linspace(low, high, bins + 1).double()[1:-1], right=right)
        return at.bincount(minlength=bins).float()

    return kernel


@pytest.mark.parametrize(
    ("op", "args", "wrong", "right"),
    [
        ("floor_divide", PAIR, lambda x, y: (x * (1 / y)).floor(), lambda x, y: (x.double() / y).floor().float()),
        (
            "div.Tensor_mode",
            f"(({PAIR}), {{'rounding_mode': 'trunc'}})",
            lambda x, y, **_: (x * (1 / y)).trunc(),
            lambda x, y, **_: (x / y).trunc(),
        ),
        ("histc", "T([256], f32), 8, -2, 2", histogram(right=False), histogram(right=True)),
        (
            "round.decimals",
            "((T([256], f32),), {'decimals': 1})",
            lambda x, **_: (x * 10 + 0.5).floor() / 10,
            lambda x, **_: (x * 10).round() / 10,
        ),
    ],
)
def test_the_wrong_side_of_a_jump_is_incorrect(op, args, wrong, right):
    assert measure(op, args, wrong).status == "incorrect"
    assert measure(op, args, right).status == "passed"


@pytest.mark.parametrize("op", ["fmod", "remainder"])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(("overload", "other"), [("Scalar", "3"), ("Tensor", "T([9, 48], {})")])
def test_a_wider_remainder_passes(op, dtype, overload, other):
    def kernel(x, y):
        return getattr(torch, op)(x.double(), y).to(x.dtype)

    assert measure(f"{op}.{overload}", f"T([48], {dtype}), {other.format(dtype)}", kernel).status == "passed"
