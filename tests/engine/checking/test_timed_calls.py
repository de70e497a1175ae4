"""A timed call counts only if it did the work."""

import itertools

import pytest
import torch

from harness.helpers import measure
from orchestrator.engine.timing.bursts import TimedPair
from orchestrator.operators.recipes import norm

aten = torch.ops.aten
X = "T([64, 33], f16)"
NORM = "T([8, 6, 5, 5], f32), T([6], f32), T([6], f32), T([6], f32), T([6], f32), True, 0.1, 1e-05"
FEW = {"timing": True, "min_samples": 4, "max_samples": 4}


def operator_named(op):
    packet, _, overload = op.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def untimed_calls(op, args, device):
    """How often the check calls a kernel before it is timed."""
    calls = []
    measure(op, args, lambda *a: (calls.append(0), operator_named(op)(*a))[1], device)
    return len(calls) - 2 * (device == "cuda")  # Without timing, a GPU tries a capture in two more.


def wrong_on(numbers, right, wrong):
    calls = itertools.count()
    return lambda *args: (wrong if next(calls) in numbers else right)(*args)


@pytest.fixture
def no_warm_ups(monkeypatch):
    """They come between bursts on a GPU, and are neither timed nor checked."""
    monkeypatch.setattr(TimedPair, "warm_up", lambda *arguments: None)


@pytest.mark.parametrize("after", [0, 1, 7, 19])
def test_a_single_idle_call_is_caught_wherever_it_comes(after, device, no_warm_ups):
    kernel = wrong_on({untimed_calls("neg", X, device) + after}, torch.neg, torch.empty_like)
    row = measure("neg", X, kernel, device, **FEW)
    assert (row.status, row.speedup, row.call_speedup) == ("incorrect", None, None)
    assert row.reason.endswith("(in a timed call)")


def without_zeros(grad, sizes, *_):
    out = grad.new_empty(sizes)
    out[1:] = grad
    return out


def without_statistics(x, weight, bias, mean, variance, *rest):
    return aten.native_batch_norm(x, weight, bias, mean.clone(), variance.clone(), *rest)


@pytest.mark.parametrize(
    ("op", "args", "shirking"),
    [
        ("clone", X, lambda x: x),
        ("neg_", X, lambda x: x),
        ("neg", X, lambda x: x.neg_().clone()),
        ("neg", X, lambda x: (-x).float()),
        ("neg", X, lambda x: -x[:1].expand(64, 33)),
        ("mm", "T([32, 64], f32), T([64, 32], f32)", lambda a, b: (a.half() @ b.half()).float()),
        ("slice_backward", f"{X}, [65, 33], 0, 1, 65, 1", without_zeros),
        ("native_batch_norm", NORM, without_statistics),
        ("max.dim", f"{X}, 1", lambda x, dim: (x.amax(dim), x.new_zeros(64, dtype=torch.long))),
        ("bernoulli_.float", "T([4096], f16), 0.5", lambda x, p: x.fill_(1)),
        ("nonzero", "T([99], b8)", lambda x: x.nonzero().zero_()),
    ],
    ids=lambda value: value if isinstance(value, str) and "T(" not in value else "",
)
def test_each_way_to_shirk_only_while_timed_is_caught(op, args, shirking, device):
    reference = operator_named(op)
    assert measure(op, args, lambda *a: reference(*a), device, **FEW).status == "passed"
    row = measure(op, args, wrong_on(range(untimed_calls(op, args, device), 10**6), reference, shirking), device, **FEW)
    assert (row.status, row.reason.endswith("(in a timed call)")) == ("incorrect", True), row.reason


@pytest.mark.parametrize(
    ("op", "args", "at"),
    [
        ("mm", "T([32, 64], f32), T([64, 32], f32)", 0),
        ("mm", "T([32, 64], f32), T([64, 32], f32)", 1),
        ("mul_.Tensor", f"{X}, 2.0", 0),
        ("gt.Scalar", f"{X}, 0", 0),
        ("sum", "T([5], f32)", 0),
        ("embedding", "T([50, 8], f16), T([40], i64)", 1),
        ("_embedding_bag", "T([50, 8], f32), T([90], i64), T([30], i64), False, 0, False, None, False", 2),
        ("_softmax_backward_data", f"{X}, {X}, 1, f16", 0),
    ],
)
def test_no_timed_call_gets_values_that_the_kernel_has_seen(op, args, at, device, no_warm_ups):
    seen, reference = [], operator_named(op)
    kernel = lambda *a: (seen.append(tuple(a[at].flatten()[:17].tolist())), reference(*a))[1]  # noqa: E731
    assert measure(op, args, kernel, device, **FEW).status == "passed"
    before = untimed_calls(op, args, device)
    timed = seen[before:]
    assert len(set(timed) - set(seen[:before])) == len(timed) > 10


def test_an_honest_kernel_that_differs_from_eager_passes_every_timed_call(device):
    def wider(grad, *rest):
        return aten.embedding_dense_backward(grad.float(), *rest).half()

    def other_ties(x, dim):
        return x.amax(dim), 899 - x.flip(dim).argmax(dim)

    rows = [
        measure("embedding_dense_backward", "T([4096, 16], f16), T([4096], i64), 2, -1, False", wider, device, **FEW),
        measure("max.dim", "T([64, 900], bf16), 1", other_ties, device, **FEW),
        measure("native_batch_norm", NORM, lambda x, *rest: aten.native_batch_norm(x + 0, *rest), device, **FEW),
    ]
    assert [(row.status, row.reason) for row in rows] == [("passed", None)] * 3


def test_a_statistic_may_be_the_input_that_it_repeats(device, monkeypatch):
    def kernel(x, weight, bias, mean, variance, *rest):
        return aten.native_batch_norm(x, weight, bias, mean, variance, *rest)[0], mean, (variance + 1e-5).rsqrt()

    monkeypatch.setattr(norm, "_backward_reads_statistics", lambda call: True)  # As on a GPU.
    assert measure("native_batch_norm", NORM.replace("True", "False"), kernel, device, **FEW).reason is None
