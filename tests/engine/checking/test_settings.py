"""PyTorch's switches are pinned for a check, and afterwards the process behaves as if there had been none."""

import os
import pickle
import random
import subprocess
import sys
import warnings

import pytest
import torch
from torch import backends

from harness.helpers import ROOT, Only, case
from orchestrator import check
from orchestrator.config import MeasureConfig
from orchestrator.engine.checking import settings
from orchestrator.engine.runner import CaseRunner

X = "T([8], f32)"
LEVELS = ["", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.", "mkldnn.matmul.", "mkldnn.conv.", "mkldnn.rnn."]
TF32_READS = [f"backends.{level}fp32_precision" for level in [*LEVELS, "mkldnn."]]
TF32_READS += ["backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()"]
TF32_WRITES = [
    *(f"backends.{level}fp32_precision = {value!r}" for level in LEVELS for value in ("none", "ieee", "tf32")),
    *(f"backends.{level}fp32_precision = 'bf16'" for level in ("", "mkldnn.matmul.", "mkldnn.conv.")),
    *(f"backends.mkldnn.set_flags(_fp32_precision={value!r})" for value in ("none", "ieee", "bf16")),
    *(f"backends.{owner}.allow_tf32 = {value}" for owner in ("cudnn", "cuda.matmul") for value in (True, False)),
    *(f"torch.set_float32_matmul_precision({value!r})" for value in ("highest", "high", "medium")),
]
PARENT_WRITES = [
    f"backends.{level}fp32_precision = {value!r}" for level in ("", "cudnn.") for value in ("ieee", "tf32", "none")
]
# How to move each of the other switches off its default, and how to read it.
SWITCHES = {
    **{
        f"backends.{name} = not backends.{name}": f"backends.{name}"
        for name in (
            *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled", "mkldnn.deterministic"),
            "cuda.matmul.allow_fp16_accumulation",
        )
    },
    **{
        f"{name} = False, False": f"{name}, {name}_split_k"
        for name in (f"backends.cuda.matmul.allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16"))
    },
    **{
        f"backends.cuda.enable_{name}_sdp(False)": f"backends.cuda.{name}_sdp_enabled()"
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    "backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)": "backends.cuda.fp16_bf16_reduction_math_sdp_allowed()",
    "backends.mha.set_fastpath_enabled(False)": "backends.mha.get_fastpath_enabled()",
    "backends.nnpack.set_flags(False)": "torch._C._get_nnpack_enabled()",
    "torch.set_flush_denormal(True)": "(torch.tensor(2.0**-126) / 2).view(torch.int32).item()",
    "torch.set_autocast_dtype('cpu', torch.float16)": "torch.get_autocast_dtype('cpu')",
    "torch.set_autocast_dtype('cuda', torch.bfloat16)": "torch.get_autocast_dtype('cuda')",
}
GPU_SWITCHES = {
    "backends.cuda.preferred_blas_library('cublaslt')": "backends.cuda.preferred_blas_library()",
    "backends.cuda.preferred_linalg_library('cusolver')": "backends.cuda.preferred_linalg_library()",
    "backends.cudnn.benchmark_limit = 3": "backends.cudnn.benchmark_limit",
}
EVERY_SWITCH = [*SWITCHES.items(), *(pytest.param(*pair, marks=pytest.mark.gpu) for pair in GPU_SWITCHES.items())]


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(backends.m, "__allow_nonbracketed_mutation_flag", True)  # PyTorch's test utilities clear it.
    before = settings.read()
    yield
    settings.write(before)


def tf32_state():
    def read(expression):
        try:
            return eval(expression)
        except RuntimeError:
            return "refused"

    return [read(expression) for expression in TF32_READS]


def in_a_fork(function, *args):
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, pickle.dumps(function(*args)))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        found = pickle.load(pipe)
    os.waitpid(pid, 0)
    return found


def history(before, after, between):
    for statement in before:
        exec(statement)
    between()
    return [(exec(statement), tf32_state()) for statement in ["pass", *after]]


def pin_twice():
    with settings.pinned(), settings.pinned():
        assert tf32_state() == ["ieee"] * 9 + [False, False, "highest"]


def checked():
    assert check(torch.neg, "neg", X, device="cpu").passed


def compare_histories(count):
    """A fresh process has a state that no setter can bring back, so each history runs in a fork of one."""
    warnings.simplefilter("ignore")
    chance = random.Random(0)
    starts = [[], *([one] for one in TF32_WRITES), *(chance.sample(TF32_WRITES, 2 + at % 4) for at in range(count))]
    for before in starts:
        after = [*chance.sample(PARENT_WRITES, 6), *chance.sample(TF32_WRITES, 4)]
        wanted = in_a_fork(history, before, after, lambda: None)
        assert in_a_fork(history, before, after, pin_twice if before else checked) == wanted, (before, after)


def test_tf32_is_off_in_a_check_and_later_settings_act_as_if_there_had_been_none():
    script = f"from {__name__} import compare_histories; compare_histories(30)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("change", "read"), EVERY_SWITCH)
def test_a_callers_switch_is_pinned_and_put_back(change, read):
    default, seen = eval(read), []
    exec(change)
    callers = eval(read)
    assert check(lambda x: (seen.append(eval(read)), -x)[1], "neg", X, device="cpu").passed
    assert set(seen) == {default} != {callers}
    assert eval(read) == callers


@pytest.mark.parametrize(("change", "read"), EVERY_SWITCH)
def test_a_kernel_that_moves_a_switch_is_incorrect_and_changes_nothing(change, read):
    default = eval(read)
    result = check(lambda x: (exec(change), -x)[1], "neg", X, device="cpu")
    assert (result.status, result.reason[:21], eval(read)) == ("incorrect", "the candidate changed", default)


@pytest.mark.filterwarnings("ignore:TF32 acceleration")
@pytest.mark.parametrize("change", TF32_WRITES)
def test_what_an_import_sets_does_not_reach_later_kernels(change):
    seen, before = [], tf32_state()

    class Importing(Only):
        def kernel(self, op):
            if op is torch.ops.aten.neg.default:
                exec(change)
            return lambda x: (seen.append(tuple(tf32_state())), op(x))[1]

    runner = CaseRunner(Importing, "cpu", MeasureConfig(timing=False))
    assert [runner.measure(case(op, X)).status for op in ("neg", "abs")] == ["passed", "passed"]
    assert set(seen) == {("ieee",) * 9 + (False, False, "highest")}
    assert tf32_state() == before


def test_a_kernel_may_set_switches_for_its_own_calls():
    def kernel(x):
        with backends.cudnn.flags(enabled=False), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return -x

    before = tf32_state()
    assert check(kernel, "neg", X, device="cpu").passed
    assert tf32_state() == before


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["", "cudnn.", "cudnn.conv.", "cuda.matmul."])
def test_the_reference_does_not_run_in_the_callers_tf32(level):
    def in_f64(function):
        return lambda a, b: function(a.double(), b.double()).float()

    exec(f"backends.{level}fp32_precision = 'tf32'")
    convolution = torch.nn.functional.conv2d, "T([8, 64, 32, 32], f32), T([64, 64, 3, 3], f32)"
    for function, args in (convolution, (torch.mm, "T([256, 512], f32), T([512, 256], f32)")):
        result = check(in_f64(function), function, args, device="cuda")
        assert (result.expected - result.got).abs().max() < 2e-5 * result.got.abs().max()
