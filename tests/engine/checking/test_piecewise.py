"""Problems that are too large to be run again whole in f64. Here that is any above 64 kB."""

import pytest
import torch

import orchestrator
from orchestrator.engine.checking import piecewise


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(piecewise, "LARGE_BYTES", 1 << 16)


def with_room_for(elements, function):
    def reference(*args):
        if args[0].dtype is torch.float64 and args[0].numel() > elements:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return function(*args)

    return reference


def spoilt(result):
    result[100, 3] += 0.01 * result[100].abs().max()
    return result


def scaled(x):
    return x / x.square().mean(0).sqrt()


def variance(x):
    return x.var(1, keepdim=True) * x


@pytest.mark.parametrize(
    ("function", "honest", "inputs", "is_cut"),
    [
        (variance, lambda x: variance(x.double()).float(), 1, True),
        (lambda a, b: a @ b + 1, lambda a, b: (a.double() @ b.double() + 1).float(), 2, True),
        (scaled, lambda x: scaled(x.double()).float(), 1, False),
    ],
    ids=["rows apart", "square product", "across the batch"],
)
def test_both_verdicts_are_reached_without_room_for_the_wider_reference(function, honest, inputs, is_cut, device):
    reference, args = with_room_for(64 * 128, function), ", ".join(["T([128, 128], f32)"] * inputs)
    orchestrator.check(honest, reference, args, device=device).raise_for_status()
    result = orchestrator.check(lambda *args: spoilt(honest(*args)), reference, args, device=device)
    assert result.status == "incorrect" and "1 of " in result.reason, result
    assert result.reason.startswith("in rows ") == is_cut
