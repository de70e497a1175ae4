"""`apply` beside a program's other threads."""

import contextlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.helpers import case
from orchestrator.engine.checking import settings
from tests.dispatch.runs import HONEST, Runs, X, first

EXITS = int(os.environ.get("ORCHESTRATOR_TEST_EXITS", "1000"))


@contextlib.contextmanager
def busy(work):
    """Calls `work` over and over in another thread, and raises what it raised."""
    stop, interval = threading.Event(), sys.getswitchinterval()

    def loop():
        while not stop.is_set():
            work()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
            sys.setswitchinterval(interval)
        done.result()


def test_blocks_begin_and_end_while_another_thread_calls_the_routed_operators(runs):
    cases = [case("relu", X), case("threshold_backward", f"{X}, {X}, 0"), case("linear", f"{X}, {X}")]
    runs.add(cases, HONEST | {"linear": "return args[0] @ args[1].t()"}, backend=runs.device == "cuda")
    applied, x, other = runs.apply(), runs.ones(requires_grad=True), runs.ones(3)
    before = torch._C._dispatch_dump("aten::relu"), torch._C._dispatch_dump("aten::linear")

    def work():
        (gradient,) = torch.autograd.grad(x.relu().relu().relu(), x, runs.ones())
        assert first(torch.nn.functional.linear(gradient, gradient)) == 6 and first(other.relu()) == 1

    with busy(work):
        for _ in range(EXITS):
            with applied:
                other.relu()
    assert applied.hits
    assert (torch._C._dispatch_dump("aten::relu"), torch._C._dispatch_dump("aten::linear")) == before


def test_a_call_that_is_inside_a_kernel_when_the_block_ends_finishes(runs, monkeypatch):
    inside, ended = threading.Event(), threading.Event()
    monkeypatch.setattr(torch, "_test_events", (inside, ended), raising=False)
    waiting = "torch._test_events[0].set(), torch._test_events[1].wait(60)"
    waiting += "\n    import late\n    return args[0].relu() + late.SIX"
    runs.add([case("relu", X)], {"relu": waiting}, files={"late.py": "SIX = 6"})
    with ThreadPoolExecutor(1) as pool:
        with runs.apply():
            result = pool.submit(runs.ones().relu)
            assert inside.wait(60)
        ended.set()
        assert first(result.result()) == 7


def test_verifying_in_two_threads_changes_no_setting_and_rejects_no_right_call(runs):
    runs.add([case("relu", X)], HONEST)
    x, before, seen = runs.ones(), settings.read(), set()

    def work():
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        torch._C._set_cudnn_benchmark(True)  # The kernel must not be blamed for this.
        x.relu()
        torch._C._set_cudnn_benchmark(False)

    precision = torch.backends.cudnn.conv.fp32_precision
    with runs.apply(verify=True) as applied, busy(work):
        for _ in range(100):
            x.relu()
    assert (settings.read(), seen) == (before, {precision})
    assert applied.hits


def test_two_threads_never_share_a_kernels_workspace(runs):
    body = "WORK.copy_(args[0]), time.sleep(1e-4)\n    return WORK.clone()"
    runs.add([case("relu", X)], {"relu": f"{body}\nimport time\nWORK = torch.empty(4, 6, device='{runs.device}')"})

    def work(number=2):
        assert first((runs.ones() * number).relu()) == number

    with runs.apply() as applied, busy(work):
        for _ in range(200):
            work(3)
    assert applied.hits and "while another thread was inside a kernel" in repr(applied)


@pytest.mark.gpu
def test_nor_do_two_streams(tmp_path, path):
    runs = Runs(tmp_path, "cuda")
    body = "WORK.copy_(args[0]), torch.cuda._sleep(20_000_000)\n    return WORK.clone()"
    runs.add([case("relu", X)], {"relu": f"{body}\nWORK = torch.empty(4, 6, device='cuda')"})
    inputs, results = [runs.ones() * number for number in range(4)], []
    torch.cuda.synchronize()
    with runs.apply() as applied:
        for x in inputs:
            with torch.cuda.stream(torch.cuda.Stream()):
                results.append(x.relu())
    torch.cuda.synchronize()
    assert list(map(first, results)) == [0, 1, 2, 3] and applied.hits == 4
