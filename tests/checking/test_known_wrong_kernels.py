"""The wrong kernels that pass a plain `allclose` on uniform inputs, on the corpus's own cases."""

from collections import defaultdict

import pytest
import torch

from orchestrator import suites
from orchestrator.config import OperatorsConfig, SuiteConfig
from orchestrator.suites.selection import input_bytes
from tests.helpers import measure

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
def smallest(corpus):
    by_op = defaultdict(list)
    for case in suites.load(SuiteConfig("file", corpus), OperatorsConfig(include=[name for name, _ in WRONG])).cases:
        # Dividing by one does nothing, and batch norm updates nothing in eval mode or without running statistics.
        no_update = case.op.startswith("aten.native_batch") and ("False" in case.args or "None, True" in case.args)
        harmless = no_update or case.args.endswith(", 1.0), {})")
        if (size := input_bytes(case.args)) > 2 and not harmless:
            by_op[case.op].append((size, case.id, case))
    return {op: [case for *_, case in sorted(found)[:4]] for op, found in by_op.items()}


@pytest.mark.parametrize(("name", "make"), WRONG, ids=[name for name, _ in WRONG])
def test_is_caught(smallest, name, make):
    cases = [case for op, found in smallest.items() if f"{op}.".startswith(f"aten.{name}.") for case in found]
    assert cases
    for case in cases:
        _, packet, overload = case.op.split(".")
        row = measure(case.op, case.args, make(getattr(getattr(aten, packet), overload)))
        assert row.status == "incorrect", (case.args, row.reason)
