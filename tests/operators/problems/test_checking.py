import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

from harness.helpers import case, measure
from orchestrator.config import MeasureConfig
from orchestrator.engine.checking import emulation
from orchestrator.engine.checking.verdict import Skipped
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.pipeline import Engine
from orchestrator.records import Flag
from tests.operators.problems.driving import measured, problem_file, statuses

NORM = """
@orchestrator.problem(args="T([4, 4096], bf16), T([4, 4096], bf16), T([4096], bf16)", backward=True{more})
def add_norm(x, residual, weight, eps=1e-6):
    wide = (x + residual).float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(torch.bfloat16)
"""


def fused(eps_share=1.0, mean_share=1.0, gradient_share=1.0, in_place=False):
    """It computes in f32 and rounds once, where the reference rounds three times."""

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, residual, weight, eps):
            total = x.float() + residual.float()
            scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + eps * eps_share)
            ctx.save_for_backward(total * scale, scale, weight)
            return (x if in_place else torch.empty_like(x)).detach().copy_(total * scale * weight)

        @staticmethod
        def backward(ctx, dy):
            unit, scale, weight = ctx.saved_tensors
            weighted, dweight = dy.float() * weight, (dy * unit).sum(0).to(dy.dtype)
            dx = (weighted - mean_share * unit * (weighted * unit).mean(-1, keepdim=True)) * scale * gradient_share
            return dy.copy_(dx), dy, dweight, None

    return Norm.apply


@pytest.fixture
def norm(tmp_path):
    return lambda more="": problem_file(tmp_path, NORM.format(more=more))


def test_a_kernel_that_rounds_elsewhere_passes_and_is_timed_both_ways(norm, device):
    forward, backward = measured(norm(), fused(), device=device, timing=True, min_samples=3, max_samples=3)
    assert statuses([forward, backward]) == ["passed", "passed"], backward.reason
    assert forward.speedup and backward.speedup and Flag.WEAK not in backward.flags
    row, weights = 2 * 4 * 4096, 2 * 4096
    assert (forward.bytes, backward.bytes) == (3 * row + weights, 5 * row + 2 * weights)


@pytest.mark.parametrize("fault", [{"mean_share": 0.0}, {"gradient_share": 1.02}])
def test_a_wrong_gradient_fails_only_the_backward_case(norm, fault):
    forward, backward = measured(norm(), fused(**fault))
    assert statuses([forward, backward]) == ["passed", "incorrect"]
    assert "(the gradient of x)" in backward.reason


@pytest.mark.parametrize("share", [0.0, 2.0])
def test_a_dropped_or_doubled_epsilon_fails(norm, share):
    assert statuses(measured(norm(), fused(eps_share=share))) == ["incorrect", "incorrect"]


def test_only_a_named_argument_may_be_overwritten(norm):
    assert "input 'x'" in measured(norm(), fused(in_place=True))[0].reason
    rows = measured(norm(", overwrites=['x']"), fused(in_place=True), timing=True, min_samples=3, max_samples=3)
    assert statuses(rows) == ["passed", "passed"]


def test_a_kernel_with_no_autograd_function_declines_the_backward_case(norm):
    assert statuses(measured(norm(), torch.no_grad()(fused()))) == ["passed", "unsupported"]


@pytest.mark.parametrize(
    ("stated", "status"), [("{'rtol': 1e-2}", "passed"), ("{'rtol': 1e-4}", "incorrect"), ("'999x'", "passed")]
)
def test_a_stated_tolerance_is_used_and_flagged(tmp_path, stated, status):
    source = f"""
    @orchestrator.problem(grid={{"n": 64}}, args="T([n], f32)", tolerance={stated}, bytes=lambda n: n, flops=7)
    def double(x):
        return 2 * x
    """
    (row,) = measured(problem_file(tmp_path, source), lambda x: 2.002 * x)
    assert (row.status, Flag.TOLERATED in row.flags, row.bytes, row.flops) == (status, status == "passed", 64, 7)


def test_what_the_reference_writes_is_judged_and_products_are_counted(tmp_path):
    source = """
    @orchestrator.problem(args="T([4, 8], f32), T([8, 2], f32), T([4, 2], f32)")
    def accumulate(a, b, total):
        total += a @ b
    """
    path = problem_file(tmp_path, source)
    (right,), (wrong,) = measured(path), measured(path, lambda a, b, total: None)
    assert (right.status, right.flops) == ("passed", 2 * 4 * 8 * 2)
    assert wrong.reason.startswith("input 'total' after the call")


@pytest.mark.parametrize(
    "body", ["x * 0", "(x - x.mean(-1, keepdim=True)).mean(-1)", "torch.nn.functional.dropout(x, 1e-9) * 0"]
)
def test_zeros_never_pass_unflagged(tmp_path, body):
    path = problem_file(tmp_path, f"@orchestrator.problem(args='T([9, 99], f32)')\ndef flat(x):\n    return {body}")
    (row,) = measured(path, lambda x: torch.zeros_like(x[:, 0] if "mean" in body else x))
    assert (row.status, Flag.WEAK in row.flags) == ("passed", True)


def test_a_thread_left_behind_by_each_call_fails(tmp_path):
    path = problem_file(tmp_path, "@orchestrator.problem(args='T([9], f32)')\ndef neg(x):\n    return -x")
    done = threading.Event()
    (row,) = measured(path, lambda x: threading.Thread(target=done.wait).start() or -x)
    done.set()
    assert "leaves a thread running" in row.reason


LOW_PRECISION = """
@orchestrator.problem(args="T([16, 64], f8e4m3fn), T([16, 32], u8), T([16, 32], f4e2m1fnx2), T([16, 1], f8e8m0fnu)")
def dequantise(x, packed, pairs, scale):
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    return (x.float() * (nibbles - 8.0) * scale.float()).bfloat16(), pairs.view(torch.uint8) >> 4
"""


@pytest.mark.parametrize(("mask", "status"), [(15, "passed"), (7, "incorrect")])
def test_float8_and_packed_inputs_use_all_their_bits(tmp_path, device, mask, status):
    def kernel(x, packed, pairs, scale):
        nibbles = torch.stack([packed & 15, packed >> 4 & mask], -1).flatten(1)
        return (x.bfloat16() * scale.bfloat16()) * (nibbles - 8.0).bfloat16(), pairs.view(torch.uint8) // 16

    (row,) = measured(problem_file(tmp_path, LOW_PRECISION), kernel, device=device, timing=True, max_samples=8)
    assert (row.status, Flag.WEAK in row.flags) == (status, False), row.reason


@pytest.mark.parametrize("cast", [".to(torch.float8_e4m3fn)", ".round().to(torch.int8)"])
@pytest.mark.parametrize(("top", "status"), [(120, "passed"), (116, "incorrect")])
def test_a_quantised_output_may_be_a_step_off_as_often_as_eagers(tmp_path, cast, top, status):
    source = "@orchestrator.problem(args='T([8, 512], bf16)')\ndef quantise(x):\n"
    path = problem_file(tmp_path, f"{source}    return (x / x.abs().amax(-1, keepdim=True) * 120){cast}")
    kernel = eval(f"lambda x: (x.float() * ({top} / x.abs().amax(-1, keepdim=True).float())){cast}")
    (row,) = measured(path, kernel, timing=True, max_samples=8)
    assert row.status == status, row.reason


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("_to_copy", "((T([4, 8], f32),), {'dtype': f8e4m3fn})"),
        ("_to_copy", "((T([4, 8], f8e5m2),), {'dtype': bf16})"),
        ("clone", "T([4, 8], f8e4m3fn)"),
        ("clone", "T([4, 8], f4e2m1fnx2)"),
    ],
)
def test_operators_take_floats_of_one_byte(op, args):
    def zeros(x, dtype=None):
        return torch.zeros(*x.shape, (dtype or x.dtype).itemsize, dtype=torch.uint8).view(dtype or x.dtype)[..., 0]

    assert statuses([measure(op, args, timing=True), measure(op, args, zeros)]) == ["passed", "incorrect"]


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("mm", "T([600000, 1], f32), T([1, 600000], f32)"),
        ("add.Tensor", "T([600000, 1], f32), T([600000], f32)"),
        ("repeat", "T([1000], f32), [100000, 10000]"),
        ("constant_pad_nd", "T([2, 2], f32), [0, 900000, 0, 900000]"),
        ("diag_embed", "T([900000], f32)"),
        ("eye", "900000"),
        ("arange.start_step", "0, 1000, 1e-9"),
        ("embedding", "T([2, 600000], f32), T([600000], i64)"),
        ("upsample_nearest2d.vec", "T([1, 1, 2, 2], f32), None, [4e5, 4e5]"),
    ],
)
def test_a_case_whose_output_would_not_fit_is_skipped(op, args, device):
    row = measure(op, args, device=device)
    assert (row.status, "too large" in row.reason) == ("skipped", True)


def test_a_problem_whose_intermediate_would_not_fit_is_skipped(tmp_path, device):
    source = "@orchestrator.problem(args='T([600000], f32)')\ndef pairs(x):\n    return (x[:, None] * x).sum()"
    assert statuses(measured(problem_file(tmp_path, source), device=device)) == ["skipped"]


@pytest.mark.gpu
def test_inductor_compiles_both_passes(norm):
    backend = {"_target_": "orchestrator.backends.inductor.InductorBackend"}
    rows = measured(norm(), backend=backend, device="cuda", timing=True)
    assert [(row.status, row.capturable) for row in rows] == [("passed", True)] * 2


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("STATE.add_(9) + x", "reference_failed"),
        ("STATE.copy_(x)[:] is None or STATE + 0", "incorrect"),
        ("x + 1e-12 * torch.rand(1)", "incorrect"),
    ],
)
def test_state_and_random_numbers_in_a_reference_neither_blame_a_kernel_nor_excuse_it(tmp_path, body, status):
    source = f"STATE = torch.zeros(99)\n@orchestrator.problem(args='T([99], f32)')\ndef same(x):\n    return {body}"
    assert statuses(measured(problem_file(tmp_path, source), lambda x: x * 1.001)) == [status]


@pytest.mark.parametrize(
    ("op", "args"),
    [("silu", "T([256, 256], f32)"), ("addmm", "T([256], f32), T([256, 256], f32), T([256, 256], f32)")],
)
def test_an_output_that_plainly_fits_is_not_sized_on_the_meta_device(op, args, monkeypatch):
    sized = []
    monkeypatch.setattr("orchestrator.operators.specs.on_meta", sized.append)
    assert (measure(op, args).status, sized) == ("passed", [])


@pytest.mark.parametrize(
    ("op", "args", "on_host"),
    [
        ("eye", "900000", True),
        ("zeros", "(([900000, 900000],), {'device': 'cpu'})", True),
        ("new_zeros", "((T([2], f32), [900000, 900000]), {'device': 'cpu'})", True),
        ("eye", "((900000,), {'device': 'cuda'})", False),
        ("new_zeros", "T([2], f32), [900000, 900000]", False),
    ],
)
def test_a_gpu_worker_also_minds_the_hosts_memory(op, args, on_host):
    engine = Engine(torch.device("cpu"), MeasureConfig())
    engine.gpu = SimpleNamespace(memory_bytes=80e9)
    with pytest.raises(Skipped, match="for this host") if on_host else contextlib.nullcontext():
        engine.require_room(prepare(case(op, args), torch.device("cuda", 0)))


def test_explaining_a_failure_never_converts_packed_floats():
    packed = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert emulation.through(torch.float16)(packed) is packed
