"""One process's trials, and the table of tuned settings."""

import json
import math
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from harness.helpers import Only, case
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.backends.loading.tuning import lookup
from orchestrator.backends.loading.tuning.table import read_table, table_text, use_table
from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.kernels.convolution import contraction
from orchestrator.backends.triton.kernels.matmul import operators
from orchestrator.backends.triton.lib import product_tiles
from orchestrator.config import TRITON_BACKEND, MeasureConfig
from orchestrator.engine.runner import CaseRunner
from orchestrator.engine.trials import TrialRunner
from orchestrator.errors import UserError
from orchestrator.records import Stage, Trial

RELU, MM = torch.ops.aten.relu.default, torch.ops.aten.mm.default


def table_of(op, *cases, failed=()):
    """Each case is a config and its arguments."""
    entries = [{"config": at, "arguments": lookup.describe(args)} for at, (_, *args) in enumerate(cases)]
    tuned = {"configs": [config for config, *_ in cases], "failed_elsewhere": list(failed), "cases": entries}
    return {"format": 1, "gpu_name": None, "operators": {str(op): tuned}}


def trials_of(backend, device):
    return TrialRunner(CaseRunner(lambda: backend, device, MeasureConfig()), 0).run


@triton.jit
def _relu(out, x, n, BLOCK: tl.constexpr, WRONG: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    tl.store(out + at, tl.where(values < WRONG, 0, values), at < n)


@pytest.fixture
def autotuned():
    def prune(configs, named, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

    configs = [
        triton.Config({"BLOCK": block, "WRONG": wrong}) for block, wrong in ((100, 0), (64, 0), (128, 1), (512, 0))
    ]
    kernel = triton.autotune(configs, key=["n"], prune_configs_by={"early_config_prune": prune})(_relu)

    def relu(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](out, x, len(x))
        relu.blocks.append(kernel.best_config.kwargs["BLOCK"])
        return out

    relu.blocks = []
    return relu


def autotune_setting(block):
    options = {"BLOCK": block, "WRONG": 0, "num_warps": 4, "num_ctas": 1, "num_stages": 3}
    return {f"_relu.{name}": value for name, value in options.items()}


def test_an_autotuners_own_configs_are_listed_and_tried_one_by_one(autotuned, triton_device):
    run, small = trials_of(Only(autotuned), triton_device), case("relu", "T([256], f32)")
    (axis,) = run(small, Trial(Stage.LIST, {}))[1].axes  # Its first config does not build, and its last is pruned.
    assert [option["_relu.BLOCK"] for option in axis] == [100, 64, 128] and axis[1] == autotune_setting(64)
    autotuned.blocks.clear()
    rows = [run(small, Trial(Stage.SCREEN, option))[0] for option in axis]
    assert [row.status for row in rows] == ["error", "passed", "passed"] and "power of 2" in rows[0].reason
    assert list(dict.fromkeys(autotuned.blocks)) == [64, 128]
    assert run(small, Trial(Stage.CHECK, axis[2]))[0].status == "incorrect"


def test_screening_keeps_its_inputs_and_drops_a_slow_setting_early(device):
    addresses = {1: set(), 2: set()}

    def relu(x, *, repeats):
        addresses[repeats].add(x.data_ptr())
        return [x.relu() for _ in range(repeats)][-1]

    run, small = trials_of(Only(relu), device), case("relu", "T([4096], f32)")
    assert run(small, Trial(Stage.LIST, {"repeats": [1, 2], "other": [3]}))[1].axes == [
        [{"repeats": 1}, {"repeats": 2}]
    ]
    kept, dropped = (run(small, Trial(Stage.SCREEN, {"repeats": n}, us))[0] for n, us in ((1, 1e9), (2, 0.1)))
    assert (len(kept.candidate_samples_us), len(dropped.candidate_samples_us)) == (6, 2)
    assert addresses[1] == addresses[2]


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_screening_agrees_with_a_sweep_whether_or_not_a_kernel_can_be_captured(waits):
    def relu(x, *, repeats):
        if waits:
            torch.cuda.current_stream().synchronize()
        return [x.relu() for _ in range(repeats)][-1]

    run, large = trials_of(Only(relu), "cuda"), case("relu", "T([16777216], f32)")
    screened = [run(large, Trial(Stage.SCREEN, {"repeats": n}))[0].candidate_us for n in (2, 4)]
    checked = [run(large, Trial(Stage.CHECK, {"repeats": n}))[0].candidate_us for n in (2, 4)]
    assert screened == pytest.approx(checked, rel=0.15 if waits else 0.05)


def test_a_table_pins_an_autotuner_within_its_pruning_and_says_when_it_is_stale(autotuned, triton_device):
    small, medium, large = (torch.randn(size, device=triton_device) for size in (256, 400, 512))
    use_table(backend := Only(autotuned), table_of(RELU, (autotune_setting(64), small), (autotune_setting(512), large)))
    for x in (small, large, medium):
        assert torch.equal(backend.kernel(RELU)(x), x.relu())
    assert autotuned.blocks == [64, 512, 64]  # The last is nearer to 512, which is pruned there.
    use_table(stale := Only(autotuned), table_of(RELU, (autotune_setting(32), small)))
    with pytest.raises(LookupError, match="no longer lists"):
        stale.kernel(RELU)(small)


def test_the_built_in_tiles_are_listed_and_a_table_picks_one(tmp_path, monkeypatch, triton_device):
    space = trials_of(TritonBackend(), triton_device)(
        case("mm", "T([24, 512], f16), T([512, 16], f16)"), Trial(Stage.LIST, {})
    )[1]
    assert space.default == space.axes[0][0] == {"product.rule": 1}
    assert {option.get("product.m") for option in space.axes[0] if not option.get("product.mapped")} == {None, 16, 32}
    setting = next(option for option in space.axes[0] if option.get("product.waves") == 2)
    a, b = (torch.randn(shape, device=triton_device).half() for shape in ((24, 512), (512, 16)))
    (tmp_path / "t.json").write_text(table_text(table_of(MM, (setting, a, b)), ".json"))
    launched, multiply = [], operators.multiply_tiles
    monkeypatch.setattr(operators, "multiply_tiles", lambda *args: [launched.append(args), multiply(*args)])
    backend = collect_sources({"_target_": TRITON_BACKEND, "tuned": tmp_path / "t.json"}, []).load_as_guest()
    torch.testing.assert_close(backend.kernel(MM)(a, b).float(), a.float() @ b.float(), atol=0.05, rtol=2e-3)
    assert launched[0][-1][:3] == (16, 16, 32) and len(launched[0][0]) > 1
    backend.kernel(MM)(a.repeat(4, 1), b)
    assert (16, 16, 32) not in [args[-1][:3] for args in launched[1:]]  # It is far from the tuned case.
    assert hasattr(backend.kernel(MM), "for_layout") == backend.plans_launches


@pytest.mark.parametrize(("architecture", "widest"), [(80, 128), (90, 256)])
def test_convolutions_have_the_widest_tile_only_where_it_does_not_spill(monkeypatch, architecture, widest):
    for module in (contraction, product_tiles):
        monkeypatch.setattr(module, "architecture", lambda _: architecture)
    monkeypatch.setattr(contraction, "INTERPRETED", False)
    product = product_tiles.Product(1, 2**15, 512, 4608, torch.device("cpu"))
    monkeypatch.setattr(product_tiles, "shared_bytes", lambda _: 163 * 1024)
    assert math.prod(contraction._schedule("", product, 2, "contraction").tile[:2]) == 128 * widest


def test_the_module_stands_alone_and_takes_the_nearest_case_of_the_same_kind(tmp_path):
    def blank(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    inputs = blank(64, 64), blank(4096, 64), blank(512, 64, dtype=torch.float16), blank(64, 512).T, blank(1024, 64)
    table = table_of(RELU, *(({"k.block": at}, x) for at, x in enumerate(inputs)), failed=[4])
    (tmp_path / "tuned.py").write_text(table_text(table, ".py"))
    assert read_table(tmp_path / "tuned.py") == json.loads(table_text(table, ".json"))
    script = """if True:
        from types import SimpleNamespace as Tensor
        from tuned import config
        def x(rows, dtype="float32", strides=(64, 1)):
            return Tensor(shape=(rows, 64), dtype=f"torch.{dtype}", stride=lambda: strides)
        calls = x(16), x(256), x(1024), x(1040), x(10**6), x(64, "float16"), x(64, strides=(1, 64))
        print([config("relu", one)["block"] for one in calls], config("aten.mm.default", x(64)))"""
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[0, 0, 4, 1, 1, 2, 3] {}\n", "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.json", "[]"),
        ("t.json", '{"format": 2}'),
        ("t.json", '{"format": 1, "gpu_name": null, "operators": {"a": {"cases": [{"config": 0}]}}}'),
        ("t.json", '{"format": 1, "gpu_name": null, "operators": {"a": {"cases": []}}}'),
        ("t.py", "x = 1"),
        ("t.py", "TABLE: dict = open('ran', 'w')"),
    ],
)
def test_a_file_that_is_no_table_is_refused_and_never_run(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match="is not a table"):
        read_table(name)
    assert not (tmp_path / "ran").exists()
