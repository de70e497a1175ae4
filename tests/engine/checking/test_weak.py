"""A pass on inputs that could not have shown a fault is flagged."""

import pytest
import torch
import torch.nn.functional as F

import orchestrator
from harness.helpers import measure

LOGITS = "T([16, 3200], f32), T([16], i64)"


def cross_entropy(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits, target, reduction="none")


def wrapping(logits, target):
    return cross_entropy(logits, target % 16)


torch.library.custom_op("weak_test::plain", cross_entropy, mutates_args=())
torch.library.custom_op("weak_test::with_recipe", cross_entropy, mutates_args=())
orchestrator.recipe("weak_test.with_recipe")(lambda draw: draw.indices("target", draw["logits"].shape[1]))


def test_integers_with_no_recipe_are_weak_and_a_recipe_finds_the_fault(device):
    row = measure("weak_test.plain.default", LOGITS, wrapping, device)
    assert (row.status, "weak" in row.flags) == ("passed", True)
    assert measure("weak_test.with_recipe.default", LOGITS, wrapping, device).status == "incorrect"
    assert measure("weak_test.with_recipe.default", LOGITS, None, device).flags == []


@pytest.mark.parametrize("reference", [cross_entropy, torch.ops.weak_test.plain.default])
def test_integers_that_the_caller_gave_are_not_weak(reference):
    assert "weak" in orchestrator.check(cross_entropy, reference, LOGITS).flags
    result = orchestrator.check(cross_entropy, reference, (torch.randn(16, 3200), torch.randint(3200, [16])))
    assert result.passed and "weak" not in result.flags


@pytest.mark.parametrize("reference", [lambda x: (-x.abs() - 1).sqrt(), lambda x: (x.abs() + 1 > 0).float()])
def test_a_result_that_is_always_nan_or_constant_is_weak(reference):
    result = orchestrator.check(reference, reference, "T([99], f32)")
    assert result.passed and "weak" in result.flags


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("fill_.Scalar", "T([9], f16), 2"),
        ("new_zeros", "T([9], f16), [4]"),
        ("sum", "T([0], f16)"),
        ("neg", "T([0], f16)"),
        ("any", "T([99], b8)"),
        ("add.Tensor", "T([9], i64), 1"),
        ("embedding", "T([99, 4], f16), T([9], i64)"),
    ],
)
def test_fills_empty_tensors_and_operators_with_a_rule_are_not_weak(op, args, device):
    row = measure(op, args, None, device)
    assert (row.status, row.flags) == ("passed", [])
