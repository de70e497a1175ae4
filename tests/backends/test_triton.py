"""The built-in kernels, judged by the product's own check: interpreted without a GPU, and compiled with one."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from harness import warm
from harness.helpers import ROOT
from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.kernels import batch_norm
from orchestrator.backends.triton.lib import common
from orchestrator.backends.triton.lib.common import KERNELS
from orchestrator.config import TRITON_BACKEND, MeasureConfig
from orchestrator.debugging import alone, sanitizer
from orchestrator.engine.checking.checker import CaseChecker
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.engine.pipeline import Engine
from orchestrator.engine.runner import CaseRunner
from tests.backends.kernel_cases import CASES
from tests.backends.kernel_cases.matmul import LARGE_CASES

SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one block can have on an A100 and an H100

ONLY_ON_AN_H100 = "orchestrator.backends.triton.kernels.matmul.mapped._mapped_matmul"
CPU = torch.device("cpu")
TILED = ("pointwise", "copy", "reduction", "softmax", "norm")
TILE_CHOOSERS = [
    module
    for name, module in sys.modules.items()
    if name.startswith("orchestrator.backends.triton.") and hasattr(module, "INTERPRETED") and module is not common
]


# For the interpreter: less of these tensors, but enough to be split and tiled in the same ways.
SMALLER = {
    "[9, 40, 16, 16], bf16, stride=(10240,": "[5, 40, 13, 16], bf16, stride=(8320,",
    "[70, 1, 32, 32]": "[33, 1, 32, 32]",
    "[3, 65536]": "[3, 32768]",
    "[140000]": "[70000]",
}


def sized_for(device, case):
    for large, small in SMALLER.items() if device == "cpu" else ():
        case = replace(case, args=case.args.replace(large, small))
    return case


def name(case):
    return f"{case.op[5:]}{case.args[1:60]}"


@pytest.fixture(autouse=True)
def as_on_a_worker():
    speed_up_interpreter()


@pytest.fixture(scope="module")
def runner(triton_device):
    return CaseRunner(TritonBackend, triton_device, MeasureConfig(timing=False))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on planted NaN
@pytest.mark.parametrize("case", CASES, ids=name)
def test_kernel_passes_and_torch_does_none_of_the_work(runner, case, triton_device):
    row = runner.measure(sized_for(triton_device, case))
    assert (row.status, row.reason) == ("passed", None)
    assert not {"uses_torch", "calls_reference"} & set(row.flags)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", [case for case in CASES if case.family in TILED], ids=name)
def test_kernel_passes_in_the_interpreter_with_a_gpus_launch_settings(case, triton_device, monkeypatch):
    """One round of the check only: small tiles are slow to interpret."""
    if triton_device == "cuda":
        pytest.skip("a GPU uses them anyway")
    for module in TILE_CHOOSERS:
        monkeypatch.setattr(module, "INTERPRETED", False)
    prepared, engine = prepare(sized_for("cpu", case), CPU), Engine(CPU, MeasureConfig(timing=False))
    with engine.guarded() as guard:
        checker = CaseChecker(guard, Operands.allocate(prepared, CPU), TritonBackend().kernel(prepared.call.op))
        verdict = checker.check_round(first_round(0, case.id))
    assert (verdict.status, verdict.reason) == ("passed", None)
    assert verdict.max_rel_error < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE_CASES, ids=name)
def test_a_large_product_passes(runner, case):
    row = runner.measure(case)
    assert (row.status, row.reason, row.flags, row.capturable) == ("passed", None, [], True)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(4))
def test_compute_sanitizer_finds_nothing(part):
    if not alone.find_tool("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    assert sanitizer.sanitize(collect_sources({"_target_": TRITON_BACKEND}, []), CASES[part::4], seed=0) == []


@pytest.mark.parametrize("at", [0, 2**16, -1])
def test_one_outlier_does_not_spoil_batch_norms_variance(triton_device, at):
    x = torch.randn(1, 1, 2**17, generator=torch.Generator().manual_seed(0)).to(triton_device)
    x[0, 0, at] = 1e4
    _, _, invstd = batch_norm.batch_norm(x, None, None, None, None, True, 0.1, 0.0)
    assert invstd.item() == pytest.approx(1 / x.double().std(correction=0).item(), rel=1e-5)


def test_batch_norm_keeps_the_digits_of_a_mean_near_zero(triton_device):
    x = torch.randn(1, 4, 2**17, generator=torch.Generator().manual_seed(0)).to(triton_device)
    x -= x.mean(2, keepdim=True)
    x[:, :, [0, -1]] = 2.0  # The pivot is then far from the mean.
    _, mean, _ = batch_norm.batch_norm(x, None, None, None, None, True, 0.1, 0.0)
    assert (mean - x.double().mean((0, 2))).abs().max() < 1e-8


def test_every_kernel_has_a_case():
    assert {case.op for case in CASES} >= set(KERNELS)


def compiled(script, *arguments, given=""):
    """Runs a script beside this file without the interpreter."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [warm.python(), Path(__file__).with_name(script), *map(str, arguments)],
        input=given,
        env=env | {"PYTHONPATH": f"{ROOT}:{env.get('PYTHONPATH', '')}", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


def test_a_kernels_cache_key_does_not_depend_on_what_ran_before_it():
    """It does once a shared Triton function reads a global constant, and then workers rebuild each other's kernels."""
    forwards, backwards = compiled("cache_keys.py")
    assert forwards and forwards == backwards


def built_for(capability, cases):
    built = compiled("compile_ahead.py", capability, given=json.dumps([(case.op, case.args) for case in cases]))
    assert max(built["shared"].values()) <= SHARED_MEMORY_BYTES[capability]
    return built


def test_every_kernel_compiles_for_an_a100_within_its_shared_memory():
    square = replace(LARGE_CASES[-1], args="((T([4096, 4096], f16), T([4096, 4096], f16)), {})")
    built = built_for(80, [*CASES, LARGE_CASES[-1], square])
    assert set(built["launched_in_source"]) - set(built["shared"]) == {ONLY_ON_AN_H100}
    # The widest tile, of whose four stages one is in registers.
    assert built["shared"]["orchestrator.backends.triton.kernels.matmul.kernel._matmul"] == 3 * 2 * 64 * (128 + 256)


def test_the_kernels_that_differ_on_an_h100_compile_for_it():
    """Those are the matrix products, and the launches that overlap. The GPU tests build all the others there."""
    split = ("T([70, 1, 32, 32]", "T([140000]", "T([3, 50, 40], f16), T([3, 50, 40]")
    products = [case for case in CASES if case.family == "matmul" and "f32" not in case.args][:3] + LARGE_CASES[1:3]
    products += [LARGE_CASES[4], *(case for case in CASES if case.args.startswith("((T([2, 8, 2, 4]"))]
    built = built_for(90, products + [case for case in CASES if case.args[2:].startswith(split)])
    assert ONLY_ON_AN_H100 in built["shared"] and len(built["shared"]) >= 7
