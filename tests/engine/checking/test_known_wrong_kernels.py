"""The wrong kernels that pass a plain `allclose` on uniform inputs, on cases of as few as two elements."""

import pytest
import torch

from harness.helpers import EVERY_OPERATOR, measure
from orchestrator import suites
from orchestrator.config import OperatorsConfig, SuiteConfig

aten = torch.ops.aten
IN_PLACE = "relu_ leaky_relu_ hardtanh_ add_ mul_ div_ silu_ hardswish_ sigmoid_ masked_fill_ fill_ bernoulli_"


def without_running_statistics(x, weight, bias, mean, variance, training, *rest):
    return aten.native_batch_norm(
        x, weight, bias, *(None if t is None else t.clone() for t in (mean, variance)), True, *rest
    )


def constant(value):
    return lambda op: lambda *args: torch.full_like(op(*args), value)


def plain(kernel):
    return lambda op: kernel


WRONG = [
    *((name, plain(lambda x, *_: x.clone())) for name in ("relu", "abs", "leaky_relu", "hardtanh", "clamp")),
    *((name, plain(lambda x, *_: x)) for name in (*IN_PLACE.split(), "clone")),
    ("elu", plain(lambda x, alpha=1, scale=1, *_: scale * x)),
    ("hardsigmoid", plain(lambda x: x / 6 + 0.5)),
    ("hardsigmoid_backward", plain(lambda grad, x: grad / 6)),
    ("hardswish", plain(lambda x: x * (x + 3) / 6)),
    ("gelu", plain(lambda x: x * torch.sigmoid(1.702 * x))),
    ("threshold_backward", plain(lambda grad, *_: grad.clone())),
    ("threshold_backward", plain(lambda grad, x, _: grad * (x != 0))),
    ("_softmax", constant(0)),
    ("_softmax", lambda op: lambda x, dim, wide: op(torch.zeros_like(x), dim, wide)),
    ("sum.default", plain(lambda x: x.new_tensor(x.numel() / 2, dtype=torch.float32).to(x.sum().dtype))),
    ("mean.dim", constant(0.5)),
    ("addmm", plain(lambda bias, a, b: a @ b)),
    ("div.Scalar", constant(0)),
    *((name, constant(value)) for name in ("isnan", "isinf", "any") for value in (False, True)),
    ("native_batch_norm", plain(without_running_statistics)),
]


@pytest.fixture(scope="module")
def every_case():
    return suites.load(SuiteConfig("file", EVERY_OPERATOR), OperatorsConfig()).cases


@pytest.mark.parametrize(("name", "make"), WRONG, ids=[name for name, _ in WRONG])
def test_is_caught(every_case, name, make):
    cases = [case for case in every_case if f"{case.op}.".startswith(f"aten.{name}.")]
    assert cases
    for case in cases:
        _, packet, overload = case.op.split(".")
        row = measure(case.op, case.args, make(getattr(getattr(aten, packet), overload)))
        assert row.status == "incorrect", (case.args, row.reason)


def test_a_constant_isnan_of_two_elements_is_caught():
    assert measure("isnan", "T([2, 1, 1], f16)", constant(False)(aten.isnan.default)).status == "incorrect"
