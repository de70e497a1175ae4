"""Kernels whose values are right, and which ignore their stream or do not repeat."""

import pytest
import torch

from harness.helpers import measure

X = "T([1000], f32)"


def test_a_kernel_that_resizes_its_buffer_passes(device):
    assert measure("neg", X, lambda x: torch.neg(x, out=x.new_empty(1).resize_(1000)), device).status == "passed"


def test_the_row_says_whether_a_kernel_repeats_where_eager_does(device):
    def shuffled(x):
        return x[:, torch.randperm(999, device=x.device)].sum(1)

    args = "T([64, 999], f32), [1]"
    rows = [measure("sum.dim_IntList", args, kernel, device) for kernel in (lambda x, _: shuffled(x), None)]
    assert [(row.status, row.repeatable) for row in rows] == [("passed", False), ("passed", True)]
    assert measure("normal_", X, device=device).repeatable is None


def on_stream(stream, waits, is_waited_for):
    def kernel(x):
        caller, out = torch.cuda.current_stream(), torch.empty_like(x)
        if waits:
            stream.wait_stream(caller)
        with torch.cuda.stream(stream):
            torch.neg(x, out=out)
        if is_waited_for:
            caller.wait_stream(stream)
        return out

    return kernel


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1000, 2**20, 2**26])
@pytest.mark.parametrize(("waits", "is_waited_for"), [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("which", ["side", "default"])
def test_work_on_another_stream_must_wait_and_be_waited_for(which, waits, is_waited_for, size):
    stream = torch.cuda.Stream() if which == "side" else torch.cuda.default_stream()
    row = measure("neg", f"T([{size}], f32)", on_stream(stream, waits, is_waited_for), "cuda")
    assert row.status == ("passed" if waits and is_waited_for else "incorrect")
    assert row.status == "passed" or "on a stream that is not the default" in row.reason, row.reason
