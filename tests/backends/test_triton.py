"""The built-in kernels, judged by the product's own check: interpreted without a GPU, and compiled with one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.common import KERNELS
from orchestrator.config import MeasureConfig
from orchestrator.measure.bench import Bench
from tests.backends.kernel_cases import CASES
from tests.helpers import ROOT

SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one block can have on an A100 and an H100


@pytest.fixture(scope="module")
def bench(triton_device):
    return Bench(TritonBackend, triton_device, MeasureConfig(timing=False))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on planted NaN
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.op[5:]}{case.args[1:60]}")
def test_kernel_passes_and_torch_does_none_of_the_work(bench, case):
    row = bench.measure(case)
    assert (row.status, row.reason) == ("passed", None)
    assert not {"uses_torch", "calls_reference"} & set(row.flags)


def test_every_kernel_has_a_case():
    assert {case.op for case in CASES} >= set(KERNELS)


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_every_kernel_compiles_within_the_cards_shared_memory(capability):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability)],
        input=json.dumps([(case.op, case.args) for case in CASES]),
        env=env | {"PYTHONPATH": f"{ROOT}:{env.get('PYTHONPATH', '')}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    built = json.loads(result.stdout)
    assert built["launched_in_source"] == sorted(built["shared"])
    assert max(built["shared"].values()) <= SHARED_MEMORY_BYTES[capability]
