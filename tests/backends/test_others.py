"""The backends beside the built-in kernels, and the documented examples."""

import importlib.util

import pytest
import torch

from orchestrator import UserError
from orchestrator.backends.directory import DirectoryBackend
from orchestrator.backends.flag_gems import FlagGemsBackend
from orchestrator.config import MeasureConfig
from orchestrator.runner import CaseRunner
from tests.helpers import ROOT, case

CHECK = MeasureConfig(timing=False)


def test_inductor_compiles_every_case_past_the_recompile_limit_or_declines(device):
    from orchestrator.backends.inductor import InductorBackend

    runner = CaseRunner(InductorBackend, device, CHECK)
    with torch._dynamo.config.patch(recompile_limit=1):
        # Dynamo compiles each shape anew, but both give the same C++, which is built once.
        rows = [runner.measure(case("relu", x)) for x in ("T([100], f32)", "T([10, 10], f32)")]
    assert [(row.status, row.flags) for row in rows] == [("passed", [])] * 2
    row = runner.measure(case("mm", "T([40, 40], f32), T([40, 40], f32)"))
    assert (row.status, "no kernel" in row.reason) == ("unsupported", True)


def test_flag_gems_says_how_to_install_it():
    if importlib.util.find_spec("flag_gems"):
        pytest.skip("it is installed")
    with pytest.raises(UserError, match="pip install --no-deps flag_gems"):
        CaseRunner(FlagGemsBackend, "cpu", CHECK)


@pytest.mark.gpu
def test_flag_gems_leaves_the_reference_alone():
    if not importlib.util.find_spec("flag_gems"):
        pytest.skip("FlagGems is not installed")
    before = set(torch.library._impls)
    assert CaseRunner(FlagGemsBackend, "cuda", CHECK).measure(case("neg", "T([999], f16)")).status == "passed"
    assert not {key for key in set(torch.library._impls) - before if key.startswith("aten/") and key.endswith("/CUDA")}


def test_backendbenchs_folder_names(tmp_path):
    for name, version, answer in [("add__Tensor", 1, 1), ("add__Tensor", 2, 0), ("add___Tensor", 1, 2), ("add", 1, 3)]:
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / f"{name}_implementation_v{version}.py").write_text(f"{name}_kernel_impl = lambda: {answer}")
    backend, aten = DirectoryBackend(str(tmp_path)), torch.ops.aten
    assert [backend.kernel(op)() for op in (aten.add.Tensor, aten.add_.Tensor, aten.add.Scalar)] == [1, 2, 3]
    assert backend.kernel(aten.add_.Scalar) is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_examples_pass(triton_device):
    from examples.my_backend import Decomposed

    folder = CaseRunner(lambda: DirectoryBackend(str(ROOT / "examples/kernels")), triton_device, CHECK)
    rows = [
        folder.measure(case("threshold_backward", f"{x}, {x}, 0"))
        for x in ("T([9, 99], f16)", "T([9], f16, stride=(2,))")
    ]
    assert [row.status for row in rows] == ["passed", "unsupported"]
    row = CaseRunner(Decomposed, "cpu", CHECK).measure(case("_softmax", "T([9, 99], f16), 1, False"))
    assert (row.status, row.flags) == ("passed", ["uses_torch"])
