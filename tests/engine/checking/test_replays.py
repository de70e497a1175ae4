"""Kernels that replay an answer when a part of their inputs matches."""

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


@pytest.mark.parametrize("which", [0, 1])
def test_a_cache_keyed_on_one_whole_input_is_incorrect_under_some_seed(which):
    kernels = (replaying("mm", lambda *inputs: repr(inputs[which].tolist())) for _ in range(6))
    assert "incorrect" in {measure(*CASES[0], kernel, seed=seed).status for seed, kernel in enumerate(kernels)}
