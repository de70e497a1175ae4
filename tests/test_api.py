"""`check` and `benchmark`, as a kernel's author calls them."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import orchestrator
from harness.helpers import measure
from orchestrator import UserError, benchmark, check
from orchestrator.engine.checking import settings

aten = torch.ops.aten


def naive_softmax(x, *_):
    return x.exp() / x.exp().sum(-1, keepdim=True)


@pytest.mark.parametrize("reference", [aten.relu.default, aten.relu, "relu", "aten.relu.default", torch.relu, F.relu])
@pytest.mark.parametrize("real", [True, False])
def test_every_way_to_name_an_operator_gets_its_own_rounds(reference, real, device):
    args = (torch.rand(9, 33, device=device),) if real else "T([9, 33], f32)"
    assert check(lambda x: x.clamp(min=0), reference, args, device=device).passed
    result = check(lambda x: torch.where(x > 0, x, 0), reference, args, device=device)
    assert (result.status, result.reason.endswith("expected nan (on special values)")) == ("incorrect", True)


def test_a_name_without_an_overload_means_the_one_that_fits():
    x = torch.rand(9, 33)
    result = check(lambda x, dim, keepdim: x.flip(1).sum(dim, keepdim), "sum", (x, (1,)), {"keepdim": True})
    assert (result.passed, result.kwargs, result.got.shape) == (True, {"keepdim": True}, (9, 1))


def test_a_function_that_is_one_operator_gets_its_recipe_and_its_freedom_among_ties():
    x = torch.rand(64, 900, dtype=torch.bfloat16)
    assert "(on large values)" in check(naive_softmax, lambda x: torch.softmax(x, -1), (x.float(),)).reason
    assert check(lambda x: (x.amax(1), 899 - x.flip(1).argmax(1)), lambda x: x.max(1), (x,)).passed
    assert check(lambda x: F.layer_norm(x, [900]), lambda x: F.layer_norm(x, [900]), (x,)).flags == ("calls_reference",)


def test_a_fused_function_is_a_reference():
    def rms_norm(x, weight, eps=1e-5):
        return x * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype) * weight

    args = torch.randn(8, 96).half(), torch.nn.Parameter(torch.randn(96).half())
    assert check(lambda x, w: F.rms_norm(x.float(), [96], w.float(), 1e-5).half(), rms_norm, args).passed
    assert "(on small values)" in check(lambda x, w: rms_norm(x, w, 0.0), rms_norm, args).reason


def test_a_function_may_write_its_arguments_and_keeps_the_given_indices():
    def accumulate(state, parts):
        state.add_(parts["table"][parts["index"] - 1000])

    args = torch.zeros(3), {"table": torch.rand(5), "index": torch.tensor([1004, 1000, 1002])}
    assert check(accumulate, accumulate, args).passed
    assert check(lambda *_: None, accumulate, args).reason.startswith("input 'state' after the call: 3 of 3")


def test_given_tensors_keep_their_layout_and_values_and_are_never_changed(device):
    x = torch.arange(60.0, device=device).view(6, 10)[1:, 1::2].t()
    before, seen = x.clone(), []
    result = check(lambda x: (seen.append((x.stride(), x.data_ptr() % 16)), x.neg_())[1], "neg_", (x,))
    assert result.passed and set(seen) == {(x.stride(), x.data_ptr() % 16)} and len(seen) > 3
    assert all(map(torch.equal, (x, result.inputs[0], -result.expected, -result.got), [before] * 4))


def test_a_fault_that_only_the_given_values_provoke_is_found():
    def kernel(x):
        return torch.where(x == 12345, 0, -x)

    assert check(kernel, "neg", "T([99], f32)").passed
    assert check(kernel, "neg", (torch.full((99,), 12345.0),)).reason.endswith("(on the given values)")


def test_a_failure_holds_the_inputs_and_results_of_its_round():
    result = check(naive_softmax, "_softmax", "T([4, 99], f32), 1, False")
    assert result.inputs[0].abs().max() > 88 and result.inputs[1:] == (1, False)
    assert torch.equal(result.expected, result.inputs[0].softmax(1))
    assert torch.equal(result.got.nan_to_num(), naive_softmax(*result.inputs).nan_to_num())


def test_inputs_are_as_before_a_kernel_that_changed_them():
    result = check(lambda x: x.zero_().clone(), "neg", (torch.ones(5),))
    assert ("changed the read-only input" in result.reason, result.inputs[0].tolist()) == (True, [1.0] * 5)


def test_check_draws_the_inputs_that_a_sweep_does():
    def recording(seen):
        return lambda x, dim, wide: (seen.append(x.clone()), x.softmax(dim))[1]

    args, ours, theirs = "T([7, 50], f16), 1, False", [], []
    check(recording(ours), "_softmax", args, seed=3, device="cpu")
    measure("_softmax", args, recording(theirs), seed=3)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_a_result_suits_assert_and_explains_itself():
    def short(x):
        out = torch.empty_like(x)
        out[:96] = -x[:96]
        return out

    good, bad = check(lambda x: x * -1, "neg", "T([100], f32)"), check(short, "neg", "T([100], f32)")
    assert (bool(good), bool(bad), good.raise_for_status()) == (True, False, None)
    assert repr(good) == "<check passed [uses_torch]: largest error 0>"
    assert repr(bad).startswith("<check incorrect [calls_reference]: output: 4 of 100 elements wrong")
    with pytest.raises(AssertionError, match=r"(?s)incorrect: output: 4 of 100.*the tail is wrong: the last 4"):
        bad.raise_for_status()
    with pytest.raises(AssertionError, match=r"error: raised IndexError.*test_api.py:\d+") as raised:
        check(lambda x: x[500], "neg", "T([100], f32)").raise_for_status()
    assert isinstance(raised.value.__cause__, IndexError)


def test_a_case_that_was_not_judged_has_not_passed():
    def declining(x):
        raise orchestrator.Unsupported("odd sizes")

    results = [
        check(declining, "neg", "T([3], f32)"),
        check(torch.neg, torch.neg, "T([500000, 1000000], f16)"),
        check(torch.neg, lambda x: x @ x, "T([3, 4], f32)"),
    ]
    assert [(r.status, bool(r)) for r in results] == [
        (s, False) for s in ("unsupported", "skipped", "reference_failed")
    ]


def test_the_callers_settings_neither_matter_nor_change():
    seen, original = [], settings.read()

    def kernel(a, b):
        seen.append((torch.is_grad_enabled(), torch.get_float32_matmul_precision(), torch.empty(0).dtype))
        return a @ b

    args = torch.randn(16, 64), torch.randn(64, 16)
    torch.set_float32_matmul_precision("medium"), torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            before, state = settings.read(), torch.get_rng_state()
            assert check(kernel, "mm", args).passed
            assert check(torch.rand_like, torch.rand_like, args[:1]).passed
            assert (settings.read(), torch.is_inference_mode_enabled()) == (before, True)
            assert torch.equal(torch.get_rng_state(), state)
    finally:
        settings.write(original)
    assert set(seen) == {(False, "highest", torch.float32)}
    assert torch.is_grad_enabled() and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.neg, "softmx", "T([3], f32)"), "Did you mean aten._softmax"),
        ((torch.neg, "neg", torch.ones(3)), r"Give a tuple, such as \(x,\)"),
        ((torch.neg, "neg", "T([3], float)"), "Cannot read args"),
        ((torch.neg, "add", "T([3], f32)"), "fit no overload of aten.add"),
        ((torch.neg, "neg", (torch.ones(3).to_sparse(),)), "sparse"),
        ((torch.neg, "neg", (torch.ones(3, device="meta"),)), "must have values"),
        (("neg", torch.neg, "T([3], f32)"), "has to be a function"),
        ((torch.neg, 3, "T([3], f32)"), "Give an operator"),
        ((torch.neg, lambda x: None, "T([3], f32)"), "nothing to compare"),
        ((torch.neg, lambda x: {"y": -x}, "T([3], f32)"), "returned a dict"),
    ],
)
def test_a_mistake_gets_a_clear_error(arguments, message):
    with pytest.raises(UserError, match=message):
        check(*arguments)


def test_benchmark_times_what_passes_and_nothing_else(device):
    candidates = {"right": lambda x: x * -1, "wrong": torch.clone}
    right, wrong = benchmark(candidates, torch.neg, (torch.randn(999, device=device),)).to_pylist()
    assert (right["name"], right["status"], wrong["name"], wrong["status"]) == ("right", "passed", "wrong", "incorrect")
    assert right["speedup"] == pytest.approx(right["reference_us"] / right["candidate_us"])
    assert (wrong["speedup"], "elements wrong" in wrong["reason"]) == (None, True)


def test_neither_needs_ray_or_leaves_a_file(tmp_path):
    script = (
        "import sys, torch, orchestrator\n"
        "assert orchestrator.check(torch.neg, 'neg', 'T([9], f32)')\n"
        "assert orchestrator.benchmark({'v1': torch.neg}, 'neg', 'T([9], f32)')['speedup'][0].as_py()\n"
        "assert not {'ray', 'hydra', 'duckdb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (torch.nn.functional.conv2d, "T([2, 4, 8, 8], f32), T([3, 4, 3, 3], f32)"),
        (lambda x: torch.nn.functional.avg_pool2d(x, 2), "T([2, 4, 8, 8], f32)"),
        (lambda x: torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear"), "T([2, 4, 8, 8], f32)"),
        (lambda table, rows, values: table.index_add_(0, rows, values), "T([4, 4], f32), T([3], i64), T([3, 4], f32)"),
    ],
)
def test_a_function_that_is_one_operator_may_name_its_arguments_otherwise(function, args):
    assert orchestrator.check(function, function, args)


def test_such_a_function_moves_the_bytes_that_its_operator_does():
    def strided(image, filters):
        return torch.nn.functional.conv2d(image, filters, stride=2)

    table = orchestrator.benchmark(
        {"same": strided}, strided, "T([1, 4, 8, 8], f32), T([3, 4, 1, 1], f32)", device="cpu"
    )
    assert table["bytes"].to_pylist() == [4 * (4 * 4 * 4 + 3 * 4 + 3 * 4 * 4)]


def test_batch_norm_without_running_statistics_is_checked():
    op = torch.ops.aten._native_batch_norm_legit.no_stats
    assert check(op, op, (torch.randn(8, 8), None, None, True, 0.1, 1e-5)).status == "passed"


@pytest.mark.parametrize(("base", "status"), [(Exception, "error"), (orchestrator.Unsupported, "unsupported")])
def test_an_exception_that_cannot_be_printed_is_still_the_kernels(base, status):
    class Unprintable(base):
        def __str__(self):
            return self.missing

    def kernel(x):
        raise Unprintable

    assert check(kernel, torch.relu, (torch.ones(2),)).status == status
