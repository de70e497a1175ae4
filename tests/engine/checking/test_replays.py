"""Kernels that replay an answer when a part of their inputs matches."""

import numpy as np
import pytest
import torch

from harness.helpers import measure

CASES = [
    ("mm", "T([8, 8], f32), T([8, 8], f32)"),
    ("mm", "T([512, 512], f32), T([512, 512], f32)"),
    ("relu", "T([12], f32)"),
    ("relu", "T([512, 1024], f16)"),
    ("sum", "T([12], f32)"),
    ("sum", "T([1024, 1024], bf16)"),
]


def replaying(op, key):
    """It keeps only its last answer."""
    last = {}

    def kernel(*inputs):
        if (found := key(*inputs)) != last.get("key"):
            last.update(key=found, answer=getattr(torch, op)(*inputs))
        return last["answer"].clone()

    return kernel


def sample(*inputs):
    return repr([x.flatten()[::9973].tolist() for x in inputs])


@pytest.mark.parametrize(("op", "args"), CASES)
def test_a_cache_keyed_on_a_sample_is_incorrect(op, args):
    row = measure(op, args, replaying(op, sample))
    assert row.status == "incorrect"
    assert "a few elements changed" in row.reason


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ignored", [0, 1, 2, None])
def test_a_cache_passes_only_if_its_key_has_every_input(ignored, seed):
    kernel = replaying("addmm", lambda *inputs: repr([x.tolist() for at, x in enumerate(inputs) if at != ignored]))
    row = measure("addmm", "T([24], f32), T([24, 24], f32), T([24, 24], f32)", kernel, seed=seed)
    assert row.status == ("passed" if ignored is None else "incorrect")


def test_a_kernel_that_calls_no_operator_is_called_no_more_often_for_having_more_inputs():
    def calls(op, args):
        made = []

        def kernel(*inputs):
            made.append(op)
            out = torch.empty_like(inputs[0])
            getattr(np, op)(*(x.numpy() for x in inputs), out=out.numpy())
            return out

        assert measure(op, args, kernel).status == "passed"
        return len(made)

    assert calls("maximum", "T([256], f32), T([256], f32)") == calls("floor", "T([256], f32)")
