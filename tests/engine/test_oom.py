"""A case that runs out of memory on a GPU that others hold. The GPU is a stand-in, but for the last test."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from harness.helpers import Only, case, measure
from orchestrator.config import MeasureConfig
from orchestrator.engine import oom
from orchestrator.engine.checking import structure
from orchestrator.engine.checking.verdict import Verdict
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.pipeline import Engine, Result
from orchestrator.engine.runner import CaseRunner
from orchestrator.engine.timing import graphs
from orchestrator.records import Side, Status

GB = 10**9
SMALL = case("neg", "T([8], f32)")
MODEST = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has")
REWORDED = torch.OutOfMemoryError("the allocator says no")
MENTION = RuntimeError("this kernel cannot recover from an OutOfMemoryError")
CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


@pytest.mark.parametrize(
    ("error", "before_gb", "now_gb", "shared", "status"),
    [
        (MODEST, 70, 70, False, "skipped"),  # In a container NVML sees no other process.
        (MODEST, 1, 70, True, "skipped"),
        (REWORDED, 70, 70, True, "skipped"),
        (CUBLAS, 70, 70, True, "skipped"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), 70, 70, True, "skipped"),
        (MODEST, 1, 1, True, "error"),
        (MODEST, 1, 70, False, "error"),  # The kernel has called cudaMalloc itself.
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2048.00 GiB."), 70, 70, True, "error"),
        (ValueError("no"), 70, 70, True, "error"),
        (MENTION, 70, 70, True, "error"),
        (RuntimeError("out of memory"), 70, 70, True, "skipped"),
        (MemoryError("cuMemAlloc failed: out of memory"), 70, 70, True, "skipped"),
        (ValueError(f"OutOfMemoryError: {MODEST}"), 70, 70, True, "error"),
    ],
)
def test_only_memory_that_others_hold_excuses_a_kernel(monkeypatch, error, before_gb, now_gb, shared, status):
    row = crowded(monkeypatch, raising(error), before_gb, now_gb, shared).measure(SMALL)
    assert (row.status, row.reason.startswith("other processes hold at least 67.9 GB")) == (status, status == "skipped")


@pytest.mark.parametrize(
    ("owner", "name", "status"), [(Operands, "allocate", "reference_failed"), (structure, "match", "check_failed")]
)
@pytest.mark.parametrize("error", [REWORDED, CUBLAS, MENTION])
def test_it_excuses_the_reference_and_the_checker_too(monkeypatch, owner, name, status, error):
    monkeypatch.setattr(owner, name, raising(error))
    row = crowded(monkeypatch, torch.neg, 70, 70, True).measure(SMALL)
    excused = error is not MENTION
    assert (row.status, row.reason.startswith("other processes")) == ("skipped" if excused else status, excused)


def test_others_are_not_blamed_for_a_case_that_an_empty_gpu_could_not_hold(monkeypatch):
    runner = crowded(monkeypatch, torch.neg, 70, 70, True)
    too_large = Verdict(Status.SKIPPED, "too large for the GPU's 80.0 GB", cause=oom.OutOfMemory())
    monkeypatch.setattr(runner.engine, "run", lambda *_, audit: Result(too_large))
    assert runner.measure(case("neg", "T([500000, 1000000], f16)")).reason.startswith("too large")
    assert runner.measure(case("neg", "T([8], f16)")).reason.startswith("other processes")


@pytest.mark.parametrize(("error", "status"), [(REWORDED, "skipped"), (MENTION, "error")])
def test_a_kernel_is_excused_where_the_check_itself_fills_the_gpu(error, status):
    runner = CaseRunner(lambda: Only(raising(error)), "cpu", MeasureConfig(timing=False))
    verdict, engine = runner.run(SMALL).verdict, runner.engine
    engine.gpu = SimpleNamespace(memory_bytes=80 * GB)
    assert engine._unless_crowded_out(verdict, prepare(SMALL, engine.device), held=40 * GB).status == status


@pytest.mark.parametrize(
    ("in_work", "at_end", "capturable", "unjoined"),
    [
        (REWORDED, None, None, False),
        (REWORDED, RuntimeError("the capture was invalidated"), None, False),
        (MENTION, None, False, False),
        (None, RuntimeError("CUDA error: capturing stream has unjoined work"), False, True),
        (None, None, True, False),
    ],
)
def test_a_capture_that_fails_keeps_its_cause(monkeypatch, in_work, at_end, capturable, unjoined):
    for name in ("CUDAGraph", "_WithoutFills", "cuda_driver", "torch_compat"):
        monkeypatch.setattr(graphs, name, mock.MagicMock())
    graphs.CUDAGraph().capture_end.side_effect = at_end
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    recorder = object.__new__(graphs.GraphRecorder)
    recorder.device = recorder._stream = recorder._pool = recorder.renew_pool = renew_pool = mock.Mock()
    pair = mock.MagicMock(**{"guard.running": contextlib.nullcontext, "shape.lead": 0, "shape.calls": 1})
    pair.rotation.calls.return_value = [mock.Mock(**{"run.side_effect": in_work})]
    timer = graphs.GraphTimer(pair, recorder, lambda: None)
    assert (timer.capture(Side.CANDIDATE), timer.left_work_behind) == (capturable, unjoined)
    assert renew_pool.called == bool(at_end)


def crowded(monkeypatch, kernel, before_gb, now_gb, shared):
    """A runner that believes it has a GPU. Its cases go through an engine that knows better."""
    config = MeasureConfig(timing=False)
    runner = CaseRunner(lambda: Only(kernel), "cpu", config)
    monkeypatch.setattr(runner.engine, "gpu", SimpleNamespace(state=lambda: SimpleNamespace(shared=shared)))
    monkeypatch.setattr(runner.engine, "run", Engine(runner.device, config).run)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((80 - before_gb) * GB, 80 * GB))
    runner._memory_at_start = runner._gpu_memory()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((80 - now_gb) * GB, 80 * GB))
    return runner


HOLDER = """
import torch
held = torch.empty(torch.cuda.mem_get_info()[0] - (6 << 30), dtype=torch.int8, device="cuda")
print(flush=True)
input()
"""


@pytest.mark.gpu
def test_a_kernel_that_needs_what_another_process_holds_is_skipped():
    torch.cuda.empty_cache()
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        row = measure("neg", "T([8], f32)", lambda x: -x + x.new_zeros(3 << 30)[0], "cuda")
        holder.communicate(b"\n")
    assert (row.status, "other processes hold" in row.reason) == ("skipped", True)
