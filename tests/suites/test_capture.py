import ctypes
import subprocess
import sys
from collections import Counter

import pytest
import torch

from harness import warm
from orchestrator import UserError, capture, notation, suites
from orchestrator.backends.eager import EagerBackend
from orchestrator.config import MeasureConfig, OperatorsConfig, SuiteConfig
from orchestrator.engine.runner import CaseRunner

SCRIPT = """
import sys, torch
layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True).bfloat16()
for _ in range(int(sys.argv[2])):
    layer(torch.ones(2, 9, 32).bfloat16()).float().square().mean().backward()
"""


def load(path):
    return suites.load(SuiteConfig("file", str(path)), OperatorsConfig()).cases


def test_a_captured_transformer_has_both_passes_and_runs_as_a_suite(tmp_path, in_process, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")  # These three are put back after the command has changed them.
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert in_process("capture", "--out", "rows.csv", "train.py", "--steps", "3")[0] == 0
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


def calls(path):
    return {(case.op.removeprefix("aten."), case.args): case.calls for case in load(path)}


@pytest.fixture
def warnings_of(monkeypatch):
    """Captures a function, and returns the warnings."""
    said = []
    monkeypatch.setattr("orchestrator.suites.capture.log.warning", lambda text, *values: said.append(text % values))

    def warned(path, step):
        with capture(path):
            step()
        return said

    return warned


def test_a_residual_block_has_exact_strides_scalars_and_counts_in_both_passes(tmp_path, warnings_of):
    convolution, norm = torch.nn.Conv2d(4, 4, 3, padding=1, bias=False), torch.nn.BatchNorm2d(4, eps=0.25)
    x = torch.ones(2, 4, 5, 5).contiguous(memory_format=torch.channels_last)

    def step():
        for _ in range(3):
            norm(convolution(x)).add_(x, alpha=0.5).relu_().sum().backward()

    assert warnings_of(tmp_path / "rows.csv", step) == []
    found = calls(tmp_path / "rows.csv")
    image, weight, vector = "T([2, 4, 5, 5], f32, stride=(100, 1, 20, 4))", "T([4, 4, 3, 3], f32)", "T([4], f32)"
    geometry = "[1, 1], [1, 1], [1, 1], False, [0, 0], 1"
    for op, args in {
        "convolution.default": f"(({image}, {weight}, None, {geometry}), {{}})",
        "native_batch_norm.default": f"(({image}, {', '.join([vector] * 4)}, True, 0.1, 0.25), {{}})",
        "add_.Tensor": f"(({image}, {image}), {{'alpha': 0.5}})",
        "threshold_backward.default": f"((T([2, 4, 5, 5], f32, stride=(0, 0, 0, 0)), {image}, 0), {{}})",
    }.items():
        assert found[op, args] == 3
    assert found["add_.Tensor", f"(({vector}, {vector}), {{}})"] == 2 * 2  # Each first gradient is kept, not added.


def test_autocast_is_recorded_as_the_casts_and_dtypes_that_run(tmp_path):
    layer, x = torch.nn.Linear(8, 4, bias=False), torch.ones(2, 8)
    with capture(tmp_path / "rows.csv"), torch.autocast("cpu", torch.bfloat16):
        layer(x), layer(x)
    assert calls(tmp_path / "rows.csv") == {
        ("_to_copy.default", "((T([2, 8], f32),), {'dtype': bf16})"): 2,
        ("_to_copy.default", "((T([4, 8], f32),), {'dtype': bf16})"): 1,  # Autocast keeps a weight's cast.
        ("mm.default", "((T([2, 8], bf16), T([8, 4], bf16, stride=(1, 8))), {})"): 2,
    }


def test_inference_mode_gives_the_rows_that_no_grad_gives(tmp_path):
    layer, x = torch.nn.Linear(4, 4), torch.ones(2, 3, 4)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), capture(tmp_path / f"{mode.__name__}.csv"):
            y = layer(x.transpose(0, 1)).mT.reshape(1, 1, -1).half().divide(3)
            torch.nn.functional.interpolate(y, scale_factor=2).softmax(-1)
    assert calls(tmp_path / "inference_mode.csv") == calls(tmp_path / "no_grad.csv")


def test_calls_that_run_nothing_are_not_work(tmp_path, warnings_of):
    x = torch.ones(3, 4)

    def step():
        with torch.device("meta"):
            layer = torch.nn.Linear(4, 4)
        layer(x.to("meta"))
        layer.to_empty(device="cpu")
        with pytest.raises(RuntimeError):
            x @ x
        x.t_().neg()

    assert warnings_of(tmp_path / "rows.csv", step) == []
    assert list(calls(tmp_path / "rows.csv")) == [("neg.default", "((T([4, 3], f32, stride=(1, 4)),), {})")]


def test_kernels_that_are_not_operators_are_warned_of(tmp_path, warnings_of, triton_device):
    import triton
    import triton.language as tl

    @triton.jit
    def fill(out):
        tl.store(out + tl.arange(0, 4), 1.0)

    @torch.library.custom_op("capture_test::filled", mutates_args=())
    def filled(like: torch.Tensor) -> torch.Tensor:
        fill[(1,)](out := torch.empty_like(like))
        return out

    def step():
        fill[(1,)](out := torch.empty(4, device=triton_device))
        filled(out.neg())
        ctypes.memset((written := torch.empty(4)).data_ptr(), 0, 16)  # as an extension would
        written.neg()

    by_triton, by_extension, *_ = warnings_of(tmp_path / "rows.csv", step)
    assert by_triton.startswith("left out 1 launches of the Triton kernel fill:")
    assert by_extension.startswith("left out what filled 1 tensors outside PyTorch")
    ops = {op for op, _ in calls(tmp_path / "rows.csv")}
    assert ops == {"empty.memory_format", "neg.default", "capture_test.filled.default"}
    assert fill.__getitem__.__name__ == "__getitem__"


def test_compiled_code_runs_eagerly_and_a_call_that_takes_functions_is_warned_of(tmp_path, warnings_of):
    x, compiled = torch.ones(2), torch.compile(torch.sin, fullgraph=True)
    (warning,) = warnings_of(tmp_path / "rows.csv", lambda: torch.cond(x[0] > 0, torch.exp, torch.neg, (compiled(x),)))
    assert warning.startswith("left out 1 calls of cond")
    assert {op for op, _ in calls(tmp_path / "rows.csv")} == {"gt.Scalar", "sin.default"}


def test_a_call_past_the_notations_limits_does_not_spoil_the_file(tmp_path, monkeypatch, warnings_of):
    monkeypatch.setattr(notation, "MAX_CHARACTERS", 100)
    many = [torch.ones(1)] * 20
    (warning,) = warnings_of(tmp_path / "rows.csv", lambda: torch.cat(many).neg())
    assert "aten.cat.default: the arguments have" in warning
    assert list(calls(tmp_path / "rows.csv")) == [("neg.default", "((T([20], f32),), {})")]


@pytest.mark.gpu
def test_a_gpu_models_calls_on_the_host_are_not_its_work(tmp_path, warnings_of):
    (warning,) = warnings_of(tmp_path / "rows.csv", lambda: torch.ones(4).exp().cuda().mul(torch.tensor(2.0)))
    assert warning.startswith("left out 3 calls that ran on the CPU")
    assert list(calls(tmp_path / "rows.csv")) == [("mul.Tensor", "((T([4], f32), T([], f32)), {})")]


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
    subprocess.run([warm.python(), "-c", script], cwd=tmp_path, check=True)  # importing OpInfo changes global state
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


def test_opinfo_samples_hold_nothing_that_was_left_in_memory(tmp_path):
    script = """
import ctypes
from orchestrator.suites import opinfo_samples as samples
chosen = [info for info in samples.opinfo_database() if info.name in ("add", "nn.functional.pad")]
samples.opinfo_database = lambda: chosen
for byte in (1, 2):
    ctypes.CDLL(None).mallopt(-6, byte)  # M_PERTURB, which sets what glibc's new allocations hold.
    samples.main(f"{byte}.csv")
"""
    subprocess.run([warm.python(), "-c", script], cwd=tmp_path, check=True)
    first, second = load(tmp_path / "1.csv"), load(tmp_path / "2.csv")
    assert "aten.copy_.default" in {case.op for case in first}
    assert {case.id for case in first} == {case.id for case in second}
