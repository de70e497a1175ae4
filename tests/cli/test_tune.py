"""`tune` from the command line, on real workers."""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch

import orchestrator
from harness.helpers import rows, suite, vectors
from orchestrator.cli.composition import tune_config
from orchestrator.dispatch.run_kernels import RunKernels
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

KERNEL = """
import os, signal, time
import torch

def relu_kernel_impl(x, *, block=1):
    if block == "wrong":
        return x.clone()
    if block == "crash" and len(x) == 16:
        os.kill(os.getpid(), signal.SIGSEGV)
    if block == "hang" and len(x) == 16:
        time.sleep(1000)
    if isinstance(block, str):
        raise ValueError("does not build")
    os.environ["TUNED_BLOCK"] = str(block)
    time.sleep(0.0002 if block == len(x) else 0.006)
    return x.clamp(min=0)
"""


@pytest.fixture
def selection(tmp_path):
    (tmp_path / "kernels/relu").mkdir(parents=True)
    (tmp_path / "kernels/relu/relu_implementation_v1.py").write_text(KERNEL)
    cases = suite(tmp_path, [*vectors("relu", [16, 64]), *vectors("gelu", [16])])
    return *cases, "backend=directory", "backend.path=kernels"


def test_tuning_survives_bad_settings_resumes_and_serves_a_sweep_and_apply(
    sweep, here, selection, tmp_path, monkeypatch
):
    common = *selection, "cluster=cpu", "cluster.cpu_workers=1", "measure=quick", "measure.timeout_s=2"
    done = sweep("tune", "--json", "--out", "tuned.py", *common, "tune.space.block=wrong,crash,hang,16,64")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    winners = {row["args"]: row for row in report["cases"] if row["best"]}
    assert {args[5:7]: row["best"] for args, row in winners.items()} == {"16": {"block": 16}, "64": {"block": 64}}
    assert all(row["gain"] > 1.5 for row in winners.values())
    failures = {(one["setting"]["block"], one["status"]) for one in report["failures"]}
    assert failures > {("wrong", "incorrect"), ("crash", "crashed"), ("hang", "timeout"), ("crash", "error")}
    stored = rows(tmp_path, "trials")
    confirmed = [row["candidate_us"] for row in stored if row["stage"] == "confirm"]
    assert sorted(confirmed) == sorted(row["candidate_us"] for row in winners.values())
    assert "param_block" in stored[0] and not rows(tmp_path)
    assert runpy.run_path("tuned.py")["config"](torch.ops.aten.relu.default, torch.empty(48)) == {"block": 64}

    again = sweep("tune", "--out", "tuned.json", "--html", "t.html", *common, "tune.space.block=wrong,hang,16,64")
    assert (
        again.returncode == 0 and "Tuned 2 of 3 cases" in again.stdout and len(rows(tmp_path, "trials")) == len(stored)
    )
    assert "relu: time against each parameter" in Path("t.html").read_text()
    assert here("lake", "compact").returncode == 0
    assert here("query", "--csv", "SELECT count(DISTINCT param_block) AS n FROM trials").stdout.split() == ["n", "6"]

    assert sweep(*common, "backend.tuned=tuned.json").returncode == 0
    assert {(row["backend"], row["status"]) for row in rows(tmp_path) if "relu" in row["op"]} == {
        ("directory/tuned", "passed")
    }
    monkeypatch.setenv("TUNED_BLOCK", "")
    reader = Reader(Store("results"))
    RunKernels(reader, reader.find("latest")).kernel(torch.ops.aten.relu.default)(torch.ones(20))
    assert os.environ["TUNED_BLOCK"] == "16"
    Path("tuned.json").write_text(Path("tuned.json").read_text().replace('"block": 16', '"block": 8'))
    with pytest.raises(orchestrator.UserError, match=r"backend\.tuned"):
        orchestrator.apply("latest").__enter__()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--out", "t.yaml"], "must end in .py or .json"),
        (["tune.space.blok=1,2"], "for tune.space.blok. Did you mean block?"),
        (["tune.space=1"], "is not a keyword with its values"),
        (["tune.space.block="], "is not a keyword with its values"),
        (["tune.space.block=(("], "Cannot parse"),
        (["tune.trails=3"], "Did you mean trials?"),
        (["tune.trials=0"], "must be above 0"),
        (["tune.budget_s=1,2"], "tune.budget_s cannot be"),
        (["measure=check"], "has to time kernels"),
        (["resume=latest"], "run the same command again"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(in_process, selection, words, said):
    code, _, error = in_process("tune", *selection, *words)
    assert code == 2 and said in error


def test_a_keywords_values_keep_their_types():
    words = "a=1,2,2", "b=[true,null]", "c=range(2,5)", "d=x", "e=[1,2],[3,4]", "f=0.5"
    assert tune_config([f"tune.space.{word}" for word in words]).space == {
        **{"a": [1, 2], "b": [True, None], "c": [2, 3, 4]},
        **{"d": ["x"], "e": [[1, 2], [3, 4]], "f": [0.5]},
    }
