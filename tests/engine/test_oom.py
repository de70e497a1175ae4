"""A case that runs out of memory on a card that others hold. The card is a stand-in, but for the last test."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from harness.helpers import Only, case, measure
from orchestrator.config import MeasureConfig
from orchestrator.engine.checking.verdict import Verdict
from orchestrator.engine.pipeline import Result
from orchestrator.engine.runner import CaseRunner
from orchestrator.records import Status

GB = 10**9
MODEST = "raised OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has"


@pytest.mark.parametrize(
    ("reason", "before_gb", "now_gb", "shared", "status"),
    [
        (MODEST, 70, 70, False, "skipped"),  # In a container NVML sees no other process.
        (MODEST, 1, 70, True, "skipped"),
        ("raised RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", 70, 70, True, "skipped"),
        (MODEST, 1, 1, True, "error"),
        (MODEST, 1, 70, False, "error"),  # The kernel has called cudaMalloc itself.
        (MODEST.replace("20.00", "2048.00"), 70, 70, True, "error"),
        ("raised ValueError: no", 70, 70, True, "error"),
    ],
)
def test_only_memory_that_others_hold_excuses_a_kernel(monkeypatch, reason, before_gb, now_gb, shared, status):
    row = crowded(monkeypatch, reason, before_gb, now_gb, shared).measure(case("neg", "T([8], f32)"))
    assert (row.status, row.reason.startswith("other processes hold at least 67.9 GB")) == (status, status == "skipped")


def test_others_are_not_blamed_for_a_case_that_an_empty_card_could_not_hold(monkeypatch):
    runner = crowded(monkeypatch, "too large for the GPU's 80.0 GB", 70, 70, True)
    assert runner.measure(case("neg", "T([500000, 1000000], f16)")).reason.startswith("too large")
    assert runner.measure(case("neg", "T([8], f16)")).reason.startswith("other processes")


def crowded(monkeypatch, reason, before_gb, now_gb, shared):
    runner = CaseRunner(Only, "cpu", MeasureConfig(timing=False))
    monkeypatch.setattr(runner._engine, "gpu", SimpleNamespace(state=lambda: SimpleNamespace(shared=shared)))
    monkeypatch.setattr(runner._engine, "run", lambda *_: Result(Verdict(Status.ERROR, reason)))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((80 - before_gb) * GB, 80 * GB))
    runner._memory_at_start = runner._card_memory()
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
