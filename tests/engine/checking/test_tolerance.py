"""What `measure.tolerance` allows, and when a reason blames a lack of precision."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from harness import formulas
from harness.helpers import measure
from orchestrator.engine.checking import error_bound
from orchestrator.errors import UserError
from orchestrator.tolerance import Tolerance

aten = torch.ops.aten
MM, HALF_MM = (f"T([32, 2048], {dtype}), T([2048, 32], {dtype})" for dtype in ("f32", "f16"))
Q = "T([1, 2, 48, 32], f32)"


def tf32(x):
    return torch.ldexp(torch.frexp(x).mantissa.mul(2048).trunc() / 2048, torch.frexp(x).exponent)


def dot(a, b):
    return tf32(a) @ tf32(b)


def tf32_attention(q, k, v):
    logits = dot(q, k.mT) * q.shape[-1] ** -0.5
    out, top, total = 0, torch.full_like(logits[..., :1], -1e30), 0
    for block, values in zip(logits.split(16, -1), v.split(16, -2), strict=True):
        old, top = top, torch.maximum(top, block.amax(-1, keepdim=True))
        weights, shrink = (block - top).exp(), (old - top).exp()
        out, total = out * shrink + dot(weights, values), total * shrink + weights.sum(-1, keepdim=True)
    return out / total, logits.logsumexp(-1)


def half_accumulator(a, b, block=16):
    total = a.new_zeros(len(a), b.shape[1], dtype=torch.float16)
    for start in range(0, len(b), block):
        total += (a[:, start : start + block].float() @ b[start : start + block].float()).half()
    return total.to(a.dtype)


def half_sum(x, dim):
    total = x.new_zeros(len(x), 32)
    for block in x.split(32, 1):
        total += block
    return total.sum(1)


def spoiled(result):
    result[3, 5] += 1
    return result


def allowing(tolerance, *case):
    return measure(*case, tolerance=tolerance)


def test_the_three_forms_are_read():
    found = list(map(Tolerance.parse, ["strict", "tf32", "4x", "1.5x"]))
    assert found == [Tolerance(), Tolerance(tf32=True), Tolerance(4), Tolerance(1.5)]


@pytest.mark.parametrize("text", ["", "4", 4, None, "x", "0.5x", "-2x", "infx", "nanx", "TF32", "4x ", "9" * 400 + "x"])
def test_anything_else_is_refused_with_the_choices(text):
    with pytest.raises(UserError, match=r"measure\.tolerance is .* strict, tf32, or a multiple"):
        Tolerance.parse(text)


TF32 = {
    "mm": ("mm", MM, dot),
    "dot": ("dot", "T([999], f32), T([999], f32)", dot),
    "addmm": ("addmm", f"T([32], f32), {MM}", lambda bias, a, b: bias + dot(a, b)),
    "convolution": (
        "convolution",
        "T([2, 6, 9, 9], f32), T([4, 6, 3, 3], f32), T([4], f32), [1, 1], [0, 0], [1, 1], False, [0, 0], 1",
        lambda x, weight, *rest: aten.convolution(tf32(x), tf32(weight), *rest),
    ),
    "attention": ("_scaled_dot_product_flash_attention_for_cpu", f"{Q}, {Q}, {Q}", tf32_attention),
}


@pytest.mark.parametrize("name", TF32)
def test_tf32_is_named_and_passes_flagged_once_it_is_allowed(name):
    strict, allowed = measure(*TF32[name]), allowing("tf32", *TF32[name])
    assert strict.status == "incorrect"
    assert "TF32" in strict.reason and "measure.tolerance=tf32" in strict.reason
    assert (allowed.reason, "tolerated" in allowed.flags) == (None, True)


@pytest.mark.parametrize("tolerance", ["tf32", "64x"])
def test_a_row_that_did_not_need_the_tolerance_is_not_flagged(tolerance):
    row = allowing(tolerance, "mm", MM, formulas.split_k)
    assert (row.status, row.flags) == ("passed", ["calls_reference"])


@pytest.mark.parametrize(
    "case",
    [
        ("mm", MM, lambda a, b: a.bfloat16().float() @ b.bfloat16().float()),
        ("mm", MM, lambda a, b: a.half().float() @ b.half().float()),  # As precise as TF32, without its range.
        ("mm", MM, lambda a, b: spoiled(dot(a, b))),
        ("mm", HALF_MM, half_accumulator),
        ("mul.Tensor", "T([99], f32), T([99], f32)", lambda a, b: tf32(a) * tf32(b)),
    ],
)
def test_tf32_allows_nothing_else(case):
    assert allowing("tf32", *case).status == "incorrect"


def test_a_multiple_widens_the_bound_by_that_much_and_leaves_exact_operators_exact():
    approximate = ("gelu", "T([999], f16)", partial(F.gelu, approximate="tanh"))
    assert allowing("1.5x", *approximate).status == "incorrect"
    assert "tolerated" in allowing("32x", *approximate).flags
    assert allowing("1000x", "neg", "T([99], f32)", lambda x: x * -1.0000002).status == "incorrect"


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (("mm", HALF_MM, half_accumulator), "an accumulator kept in f16"),
        (("mm", HALF_MM, partial(half_accumulator, block=64)), "an accumulator kept in f16"),
        (("sum.dim_IntList", "T([256, 4096], f16), [1]", half_sum), "an accumulator kept in f16"),
        (("mm", HALF_MM, lambda a, b: (a.bfloat16().float() @ b.bfloat16().float()).half()), "rounded to bf16"),
        (("mm", MM, lambda a, b: (a.bfloat16() @ b.bfloat16()).float()), "rounded to bf16"),
    ],
)
def test_half_precision_is_named_with_a_multiple_that_allows_it(case, cause):
    reason = measure(*case).reason
    assert cause in reason
    row = allowing(reason.split("measure.tolerance=")[1].split()[0], *case)
    assert (row.reason, "tolerated" in row.flags) == (None, True)


def test_a_lost_range_is_named_and_no_tolerance_is_offered():
    row = measure("mul.Tensor", "T([999], bf16), 3", lambda x, factor: (x.half().float() * factor).bfloat16())
    assert "narrowed to f16" in row.reason and "tolerance" not in row.reason


@pytest.mark.parametrize(
    "case",
    [
        ("mm", MM, lambda a, b: a @ b * (1 - 7e-4)),  # Truncation shrinks a product by as much.
        ("mm", MM, lambda a, b: a @ b + 4e-4 * torch.randn(32, 32)),
        ("mm", MM, lambda a, b: spoiled(dot(a, b))),
        ("mm", MM, lambda a, b: a[:, 1:] @ b[1:]),
        ("mm", HALF_MM, lambda a, b: a[:, 1:] @ b[1:]),
        ("mm", HALF_MM, lambda a, b: spoiled(a @ b)),
        ("mm", HALF_MM, lambda a, b: torch.zeros_like(a @ b)),
        ("gelu", "T([999], f32)", partial(F.gelu, approximate="tanh")),
        ("sum", "T([99999], f16)", lambda x: x.sum() * 1.01),
    ],
)
def test_an_unrelated_fault_is_not_blamed_on_precision(case):
    row = measure(*case)
    assert row.status == "incorrect"
    assert not any(word in row.reason for word in ("TF32", "tolerance", "match", "narrowed"))


@pytest.mark.parametrize(("start", "length"), [(0, 2**22 + 4), (1, 2**22 + 4), (0, 2**22 + 1)])
def test_large_tensors_are_identical_only_to_their_last_bit(start, length):
    first, second = (torch.zeros(start + length, dtype=torch.float16)[start:] for _ in range(2))
    assert error_bound.identical(first, second)
    second[-1] = -0.0
    assert not error_bound.identical(first, second)
