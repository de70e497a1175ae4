"""The backends beside the built-in kernels, and the documented examples."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch

from harness.helpers import ROOT, case
from orchestrator import UserError
from orchestrator.backends.directory import DirectoryBackend
from orchestrator.backends.flag_gems import FlagGemsBackend
from orchestrator.config import MeasureConfig
from orchestrator.engine.inputs.prepare import subject_of
from orchestrator.engine.runner import CaseRunner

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


def flag_gems_with(monkeypatch, *names):
    """A stand-in for the library, which needs a GPU. Its functions are eager's overloads of these names."""
    entries = [(name, subject_of(f"aten.{name}" if "." in name else f"aten.{name}.default")) for name in names]
    monkeypatch.setitem(sys.modules, "flag_gems", SimpleNamespace(__version__="0", _FULL_CONFIG=entries))
    monkeypatch.setenv("FLAGGEMS_DB_URL", "sqlite://")
    return FlagGemsBackend()


@pytest.mark.parametrize(
    ("name", "served_by", "shape", "args", "kwargs"),
    [
        ("upsample_nearest2d.vec", "upsample_nearest2d", (2, 3, 5, 7), ([8, 9], None), {}),
        ("upsample_nearest2d.vec", "upsample_nearest2d", (2, 3, 5, 7), (None, [1.7, 2.4]), {}),
        ("upsample_nearest3d.vec", "upsample_nearest3d", (1, 2, 3, 4, 5), (None, [1.5, 0.7, 2.3]), {}),
        ("_upsample_nearest_exact1d.vec", "_upsample_nearest_exact1d", (2, 3, 5), (None,), {"scale_factors": [1.7]}),
        ("upsample_linear1d.vec", "upsample_linear1d", (2, 3, 5), ([9], True, None), {}),
        ("upsample_bicubic2d.vec", "upsample_bicubic2d", (2, 3, 5, 7), (None, False, [1.7, 2.4]), {}),
        (
            "upsample_bicubic2d.vec", "upsample_bicubic2d", (2, 3, 5, 7), (),
            {"scale_factors": None, "align_corners": True, "output_size": [8, 9]},
        ),
        ("add.Scalar", "add.Tensor", (9,), (2.5,), {}),
        ("add_.Scalar", "add_.Tensor", (9,), (2.5, 3), {}),
        ("sub.Scalar", "sub.Tensor", (9,), (2.5,), {"alpha": 0}),
        ("sub_.Scalar", "sub_.Tensor", (9,), (2.5, -2), {}),
        ("mul.Scalar", "mul.Tensor", (9,), (2.5,), {}),
    ],
)  # fmt: skip
def test_flag_gems_serves_the_overloads_that_pytorch_passes_on_to_it(monkeypatch, name, served_by, shape, args, kwargs):
    op, x = subject_of(f"aten.{name}"), torch.randn(shape)
    kernel = flag_gems_with(monkeypatch, served_by).kernel(op)
    assert torch.equal(kernel(x.clone(), *args, **kwargs), op(x.clone(), *args, **kwargs))
    assert flag_gems_with(monkeypatch, "neg").kernel(op) is None


def test_flag_gems_prefers_an_overloads_own_function_and_invents_no_route(monkeypatch):
    backend, aten = flag_gems_with(monkeypatch, "add.Tensor", "add.Scalar", "mul_.Tensor"), torch.ops.aten
    assert backend.kernel(aten.add.Scalar) is aten.add.Scalar
    assert backend.kernel(aten.mul_.Scalar) is None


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
