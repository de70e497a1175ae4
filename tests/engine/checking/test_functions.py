"""`check` gives a plain function the rules of a problem."""

import pytest
import torch

import orchestrator
from orchestrator.errors import UserError


def gated(x, gate, scale=1.0):
    return x * gate.sigmoid() * scale


def gated_kernel(gate_gradient_factor):
    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gate, scale):
            ctx.save_for_backward(x, gate.sigmoid())
            ctx.scale = scale
            return gated(x, gate, scale)

        @staticmethod
        def backward(ctx, grad):
            (x, opened), grad = ctx.saved_tensors, grad * ctx.scale
            return grad * opened, gate_gradient_factor * grad * x * opened * (1 - opened), None

    return lambda x, gate, scale=1.0: Gated.apply(x, gate, scale)


def pair():
    return torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.mark.parametrize("by_keyword", [False, True])
def test_backward_checks_each_gradient(by_keyword):
    x, gate = pair()
    call = ((x,), {"scale": 0.5, "gate": gate}) if by_keyword else ((x, gate, 0.5), None)
    assert orchestrator.check(gated_kernel(1.0), gated, *call, backward=True)
    assert orchestrator.check(gated_kernel(1.01), gated, *call)
    assert orchestrator.check(gated_kernel(1.01), gated, *call, backward=["x"])
    assert "the gradient of gate" in orchestrator.check(gated_kernel(1.01), gated, *call, backward=True).reason


def test_backward_takes_an_operator_as_the_reference():
    def detached_sum(x, dim):
        weights = (x - x.amax(dim, keepdim=True)).exp()
        return weights / weights.sum(dim, keepdim=True).detach()

    args = "T([8, 32], f32), 1"
    assert orchestrator.check(torch.softmax, "softmax.int", args, backward=True)
    assert orchestrator.check(detached_sum, "softmax.int", args, backward=True).status == "incorrect"


def test_a_kernel_that_works_in_place_is_told_of_overwrites_and_passes_with_it():
    def in_place(x, gate):
        return x.mul_(gate.sigmoid())

    assert "`overwrites`" in orchestrator.check(in_place, gated, pair()).reason
    assert orchestrator.check(in_place, gated, pair(), overwrites=["x"])
    assert not orchestrator.check(in_place, gated, pair(), overwrites=["gate"])


@pytest.mark.parametrize("setting", ["backward", "overwrites"])
def test_a_setting_that_names_no_argument_is_refused(setting):
    with pytest.raises(UserError, match=f"{setting} names 'y', and the reference's arguments are x, gate"):
        orchestrator.check(gated, gated, pair(), **{setting: ["y"]})


def test_benchmark_times_both_passes():
    table = orchestrator.benchmark(
        {"right": gated_kernel(1.0), "wrong": gated_kernel(2.0)}, gated, pair(), backward=True
    )
    assert table["status"].to_pylist() == ["passed", "incorrect"]


def test_a_random_function_whose_elements_move_together_is_judged_by_whole_calls():
    def dropped(x, share=0.5):
        return torch.nn.functional.dropout(x, share).softmax(-1)

    assert orchestrator.check(lambda x: dropped(x), dropped, "T([64, 1024], f32)")
    assert not orchestrator.check(lambda x: dropped(x, 0.45), dropped, "T([64, 1024], f32)")
