import subprocess
import sys
from collections import Counter

import pytest
import torch

from orchestrator import UserError, capture, notation, suites
from orchestrator.backends.eager import EagerBackend
from orchestrator.config import MeasureConfig, OperatorsConfig, SuiteConfig
from orchestrator.runner import CaseRunner
from tests.helpers import run

SCRIPT = """
import sys, torch
layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True).bfloat16()
for _ in range(int(sys.argv[2])):
    layer(torch.ones(2, 9, 32).bfloat16()).float().square().mean().backward()
"""


def load(path):
    return suites.load(SuiteConfig("file", str(path)), OperatorsConfig()).cases


def test_a_captured_transformer_has_both_passes_and_runs_as_a_suite(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert run(tmp_path, "capture", "--out", "rows.csv", "train.py", "--steps", "3").returncode == 0
    cases = load(tmp_path / "rows.csv")
    attention = [case for case in cases if case.family == "attention"]
    assert [(case.op.endswith("backward.default"), case.calls, case.models) for case in attention] == [
        (False, 3, ("train",)),
        (True, 3, ("train",)),
    ]
    assert "bf16, stride=" in attention[0].args
    runner = CaseRunner(EagerBackend, "cpu", MeasureConfig(timing=False))
    assert [(row.case.op, row.reason) for row in map(runner.measure, cases) if row.status != "passed"] == []


def test_the_context_manager_keeps_what_it_saw_before_an_error(tmp_path):
    x = torch.zeros(4, 6)[1:].t()
    with pytest.raises(ZeroDivisionError), capture(tmp_path / "rows.csv", model="mine"):
        x.relu().sum(0) + 1 / 0
    relu, _ = load(tmp_path / "rows.csv")
    assert (relu.args, relu.models) == ("((T([6, 3], f32, stride=(1, 6), offset=2),), {})", ("mine",))


def test_an_output_that_cannot_be_written_is_refused_before_the_model_runs(tmp_path):
    with pytest.raises(UserError, match="Cannot write"), capture(tmp_path / "absent/rows.csv"):
        pytest.fail("the block ran")


def test_opinfo_samples_keep_their_values_and_their_ids(tmp_path, monkeypatch):
    script = """
from orchestrator.suites import opinfo_samples as samples
everything = samples.opinfo_database()
for name, keep in (("a.csv", ["softmax"]), ("b.csv", ["abs", "gather", "softmax"])):
    samples.opinfo_database = lambda: [info for info in everything if info.name in keep]
    samples.main(name)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)  # importing OpInfo changes global state
    alone, among_others = load(tmp_path / "a.csv"), load(tmp_path / "b.csv")
    assert {case.id for case in alone} < {case.id for case in among_others}
    assert {"aten._softmax.default", "aten._softmax_backward_data.default"} <= {case.op for case in alone}

    seen = []
    runner = CaseRunner(EagerBackend, "cpu", MeasureConfig(timing=False))
    assert Counter(runner.measure(case).status for case in among_others) == {"passed": len(among_others)}
    case = next(case for case in among_others if case.op == "aten.abs.default" and "T([20, 20], f32" in case.args)
    monkeypatch.setattr(EagerBackend, "kernel", lambda self, op: lambda x: (seen.append(x.numpy().tobytes()), op(x))[1])
    CaseRunner(EagerBackend, "cpu", MeasureConfig(timing=False)).measure(case)
    assert set(seen) == {notation.parse(case.args)[0][0].data}
