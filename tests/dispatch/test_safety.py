"""Inside `apply`, a program gives eager's results or eager's error.

A hazardous call always follows a harmless one with the same shapes, so that a cache with too loose a key would show.
"""

import contextlib
import hashlib
import json
import os
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

from harness.helpers import case
from orchestrator import UserError, check
from orchestrator.analysis.forecast.routing import read_offers
from orchestrator.dispatch.eligibility import Eligibility, Miss
from orchestrator.operators.aten import find_operator
from orchestrator.platform import torch_compat
from tests.dispatch.runs import Runs, X, first

aten = torch.ops.aten
Z, SQUARE = "T([4, 6], c64)", "T([4, 4], f32)"
COPIES = {"copy_": "return store(args[0], raw(args[1]))", "clone": "return raw(args[0]).clone(**kwargs)"}
TWO_ADDS = {
    "add_": "for _ in range(kwargs.get('alpha', 1)): store(args[0], raw(args[0]) + raw(args[1]))\n    return args[0]"
}
LINEAR = {"linear": "return raw(args[0]) @ raw(args[1]).t()"}


def test_conjugate_and_negated_views_keep_their_values_and_gradients(runs):
    every_other = "T([4, 6], f32, stride=(12, 2), offset=1)"
    cases = [
        case("copy_", f"{Z}, {Z}"),
        case("clone", Z),
        case("clone", every_other),
        case("copy_", f"{X}, {every_other}"),
    ]
    runs.add(cases, COPIES)

    def program():
        z, x = runs.ones() * (1 + 2j), runs.ones(4, 6, 2, requires_grad=True)
        harmless = [z.clone(), torch.empty_like(z).copy_(z), z.imag.clone()]
        torch.view_as_real(torch.view_as_complex(x) * z).sum().backward()
        return harmless, z.conj() * z, z.conj().imag.clone(), torch.empty_like(z).conj().copy_(z).clone(), x.grad

    with runs.apply() as applied:
        got = program()
    assert_close(got, program())
    assert first(got[1]) == 5 and applied.hits >= 3 and "with a conjugate or negated view" in repr(applied)


def test_an_input_that_overlaps_a_written_one_gives_eagers_error_or_result(runs):
    transposed = "T([4, 4], f32, stride=(1, 4))"
    runs.add(
        [case("add_.Tensor", f"{SQUARE}, {transposed}"), case("add_.Tensor", f"(({X}, {X}), {{'alpha': 2}})")], TWO_ADDS
    )
    x, y, rows = runs.ones(4, 4), runs.ones(), runs.ones(8, 6)
    with runs.apply() as applied:
        runs.ones(4, 4).add_(x.t()), runs.ones().add_(y, alpha=2), rows[:4].add_(rows[4:], alpha=2)
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            x.add_(x.t())
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            rows[:4].add_(rows[2:6], alpha=2)
        assert first(y.add_(y, alpha=2)) == 3
    assert (applied.hits, applied.misses) == (3, 3)


def test_inputs_that_are_only_read_may_share_memory(runs):
    runs.add([case("mul.Tensor", f"{X}, {X}")])
    x = runs.ones()
    with runs.apply():
        assert first(x * x) == 7


def test_running_statistics_count_as_written_although_the_schema_does_not_say_so(runs):
    vector = "T([6], f32)"
    runs.add(
        [case("native_batch_norm", f"{X}, None, None, {vector}, {vector}, True, 0.5, 0.001")],
        {"native_batch_norm": "return torch.native_batch_norm(*args)"},
    )
    mean, variance = runs.ones(6) * 3, runs.ones(6)
    with runs.apply() as applied:
        torch.native_batch_norm(runs.ones(), None, None, mean, variance, True, 0.5, 0.001)
        assert first(mean) == 2  # Updated once, although eager also runs on a first call.
        torch.native_batch_norm(runs.ones(), None, None, mean, mean, True, 0.5, 0.001)
    assert (applied.hits, applied.misses) == (1, 1)


@pytest.mark.parametrize("target", ["cuda:1", "cpu", "meta"])
def test_a_copy_to_another_device_is_not_taken_for_a_local_one(device, target):
    x = torch.ones(2, device=device)
    eligibility = Eligibility(find_operator("aten._to_copy.default"), x.device, [])
    assert eligibility.why_not((x,), {"device": x.device}) is None
    assert eligibility.why_not((x,), {"device": torch.device(target)}) == (
        None if target == device else Miss.OTHER_DEVICE
    )


@pytest.mark.gpu
def test_copies_to_and_from_the_host_stay_eager(tmp_path, path):
    runs = Runs(tmp_path, "cuda")
    runs.add([case("copy_", f"{X}, {X}")], {"copy_": "return args[0].fill_(MARK)"})
    on_gpu, on_host = runs.ones(), torch.ones(4, 6)
    with runs.apply():
        copies = [runs.ones().copy_(on_gpu), runs.ones().copy_(on_host), on_host.clone().copy_(on_gpu)]
    assert [first(one) for one in copies] == [7, 1, 1]


@pytest.mark.parametrize("number", [2**63, 2**64 - 1, -(2**63), 1e308, 2j])
def test_any_number_that_eager_takes_is_taken(runs, number):
    runs.add([case("mul.Tensor", f"{X}, 2.0"), case("mul.Scalar", f"{X}, 2.0")], {"mul": "return args[0] * args[1]"})
    x = runs.ones()
    with runs.apply():
        got = [x * number, x * number, aten.mul.Scalar(x, number)]
    assert_close(got, [x * number] * 3, equal_nan=True)


def test_a_kernel_that_declines_leaves_the_call_to_eager(runs):
    declining = (
        "if args[0].flatten()[0] < 0: raise orchestrator.Unsupported('no')\n    return torch.full_like(args[0], MARK)"
    )
    runs.add([case("abs", X), case("abs", "T([2], f32)")], {"abs": declining})
    for verify in (False, True):
        with runs.apply(verify=verify) as applied:
            assert [first((-runs.ones(2)).abs()) for _ in range(2)] == [1, 1]
            assert [first((runs.ones() * number).abs()) for number in (7, -2, 7)] == [7, 2, 7]
        assert "2 routed, 3 that the kernel declined" in repr(applied)


def test_verifying_gives_eagers_error_for_an_index_that_the_kernel_would_take(tmp_path, path):
    runs = Runs(tmp_path, "cpu")
    runs.add([case("gather", "T([4], f32), 0, T([2], i64)")], {"gather": "return args[0][args[2] % 4]"})
    with runs.apply(verify=True):
        runs.ones(4).gather(0, torch.tensor([0, 1]))
        with pytest.raises(RuntimeError, match="index 9 is out of bounds"):
            runs.ones(4).gather(0, torch.tensor([0, 9]))


def test_a_call_with_its_own_generator_stays_eager(runs):
    runs.add([case("bernoulli", X)], {"bernoulli": "return torch.full_like(args[0], MARK)"})
    with runs.apply():
        assert first(torch.bernoulli(runs.ones(), generator=torch.Generator(runs.device))) == 1


@pytest.mark.parametrize("verify", [False, True])
def test_a_composite_operator_keeps_its_gradients(runs, verify):
    image, filters = "T([1, 2, 4, 4], f16)", "T([3, 2, 1, 1], f16)"
    kernels = LINEAR | {"conv2d": "return torch.conv2d(raw(args[0]), raw(args[1]))"}
    runs.add([case("linear", f"{X}, {X}"), case("conv2d", f"{image}, {filters}")], kernels)

    def program():
        found = []
        for op, x, weight in [
            (F.linear, runs.ones(), runs.ones()),
            (F.conv2d, runs.ones(1, 2, 4, 4).half(), runs.ones(3, 2, 1, 1).half()),
        ]:
            found.append(op(x, weight))
            op(x, weight.requires_grad_()).sum().backward()
            with torch.no_grad():
                found += [weight.grad, op(x, weight)]
            with torch.inference_mode():
                found.append(op(x, weight))
        return found

    with runs.apply(verify=verify) as applied:
        got = program()
    assert_close(got, program())
    assert (applied.hits, applied.misses) == (6, 2)


def test_a_composite_operator_works_under_every_transform(runs):
    runs.add([case("linear", f"{X}, {X}")], LINEAR)
    x, weight = runs.ones(), runs.ones() * 2

    def program():
        found = [F.linear(x, weight), torch.vmap(F.linear, (0, None))(runs.ones(3, 4, 6), weight)]
        found.append(torch.func.grad(lambda w: (F.linear(x, weight) * F.linear(x, w)).sum())(weight))
        with forward_ad.dual_level():
            found.append(forward_ad.unpack_dual(F.linear(x, forward_ad.make_dual(weight, x))).tangent)
        with torch.autocast(runs.device, torch.bfloat16):
            found.append(F.linear(x, weight))
        with torch.device(runs.device), torch_compat.without_torch_function():
            found.append(F.linear(x, weight))
        found.append(torch.fx.experimental.proxy_tensor.make_fx(lambda a: F.linear(a, weight))(x)(x * 3))
        return [*found, torch.compile(lambda a, b: F.linear(a, b), backend="aot_eager", dynamic=True)(x, weight)]

    torch._dynamo.reset()
    with runs.apply():
        got = program()
    assert_close(got, program())


def test_a_composite_write_still_tells_autograd_that_a_saved_tensor_changed(runs):
    runs.add([case("square_", X)], {"square_": "return store(args[0], raw(args[0]) ** 2)"})
    saved = runs.ones() * 2
    loss = (runs.ones(requires_grad=True) * saved).sum()
    with runs.apply():
        saved.square_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("verify", [False, True])
def test_so_does_a_write_that_only_eagers_kernel_counts(runs, verify):
    runs.add(
        [case("_foreach_add_.List", f"[{X}], [{X}]")], {"_foreach_add___List": "store(args[0][0], raw(args[1][0]))"}
    )
    with runs.apply(verify=verify) as applied:
        for _ in range(2):
            saved = runs.ones() * 0
            loss = (runs.ones(requires_grad=True) * saved).sum()
            torch._foreach_add_([saved], [runs.ones()])
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert applied.hits == 2


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_an_operator_without_a_derivative_keeps_the_gradient_of_its_parts(runs):
    with torch.library._scoped_library("underived", "FRAGMENT") as library:
        library.define(f"{(name := f'scale_{runs.folder.name[-8:]}')}(Tensor x) -> Tensor")
        library.impl(name, lambda x: x * 7, "CompositeExplicitAutograd")
        row = replace(case("relu", X), op=f"underived.{name}.default")
        runs.add([row], {f"underived__{name}__default": "return args[0] * 7"})
        scale, x = getattr(torch.ops.underived, name), runs.ones(requires_grad=True)
        with runs.apply() as applied:
            scale(runs.ones())
            (scale(x) + x).sum().backward()
    assert first(x.grad) == 8 and applied.hits == bool(applied.operators)


UNLIKE_EAGER = {
    "an inference tensor": "with torch.inference_mode(): return args[0].clone()",
    "a lazy conjugate": "return args[0].conj().resolve_conj().conj()",
    "a storage offset": "return torch.cat([args[0] * 0, args[0]])[4:]",
    "an error": "with torch.enable_grad(): torch.ones(1, requires_grad=True).sum().backward()",
}


@pytest.mark.parametrize("body", UNLIKE_EAGER.values(), ids=UNLIKE_EAGER)
def test_a_kernel_that_gives_what_only_a_program_minds_stays_eager(runs, body):
    runs.add([case("sqrt", Z)], {"sqrt": body})
    z = runs.ones(dtype=torch.complex64, requires_grad=True)
    with runs.apply() as applied:
        with torch.inference_mode():
            z.detach().sqrt()
        for _ in range(2):
            root = z.sqrt()
            root.real.sum().backward()
            assert first(torch.view_as_real(root.as_strided((1,), (1,), 0))) == 1
    assert first(z.grad) == 1 and applied.misses >= 2


@pytest.mark.parametrize("state", ["meta", "bfloat16", "inference", "autocast"])
def test_kernels_are_imported_as_in_a_sweep_whatever_the_program_has_on(runs, state):
    constants = "import torch\nTHIRD = torch.ones(1, 1) @ torch.ones(1, 1) / 3"
    body = "return args[0] * THIRD.mul_(1).item()\nfrom constants import THIRD"
    runs.add([case("relu", X)], {"relu": body}, files={"constants.py": constants})
    during = {
        "meta": lambda: torch.device("meta"),
        "bfloat16": lambda: changed(torch.set_default_dtype, torch.bfloat16, torch.float32),
        "inference": torch.inference_mode,
        "autocast": lambda: torch.autocast("cpu"),
    }
    with during[state](), runs.apply() as applied:
        pass
    with applied:
        assert first(runs.ones().relu()) == pytest.approx(1 / 3) and applied.hits


def test_a_kernel_that_seeds_as_it_is_imported_leaves_the_programs_numbers_alone(runs):
    seeds = "import random, numpy\ntorch.manual_seed(0), random.seed(0), numpy.random.seed(0)"
    runs.add([case("relu", X)], {"relu": f"return args[0]\n{seeds}"})

    def drawn(block):
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
        with block():
            return torch.rand(1, device=runs.device).item(), random.random(), np.random.random()

    assert drawn(runs.apply) == drawn(contextlib.nullcontext)


def test_a_check_inside_the_block_does_not_take_the_kernel_for_eager(runs):
    runs.add([case("relu", X)])
    with runs.apply(), pytest.raises(UserError, match="outside the apply block"):
        check(torch.relu, aten.relu.default, (runs.ones(),))


def test_the_result_has_the_dtype_that_autocast_gives_eagers(runs):
    half = "T([4, 6], bf16)"
    runs.add([case("inner", f"{X}, {X}"), case("inner", f"{half}, {half}")], {"inner": "return args[0] @ args[1].t()"})
    x = runs.ones()

    def program():
        found = [torch.inner(x, x)]
        for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
            with torch.autocast(runs.device, dtype), contextlib.suppress(RuntimeError):  # A GPU refuses the mixture.
                found += [torch.inner(x, x), torch.inner(x.bfloat16(), x.bfloat16())]
        return found

    with runs.apply():
        got = program()
    assert_close(got, program())


@contextlib.contextmanager
def changed(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


SETTINGS = {
    "deterministic algorithms": lambda: changed(torch.use_deterministic_algorithms, True, False),
    "deterministic cuDNN": lambda: changed(torch._C._set_cudnn_deterministic, True, False),
    "default dtype": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_a_setting_counts_whether_it_is_made_before_the_block_or_inside(runs, setting):
    runs.add([case("relu", X), case("relu", "T([2], f32)")], change=lambda _: {"repeatable": False})
    x = runs.ones()
    with setting(), runs.apply():
        assert first(x.relu()) == 1
    with runs.apply():
        before = x.relu()
        with setting():
            during = x.relu()
        assert [first(before), first(during), first(x.relu())] == [7, 1, 7]


@pytest.mark.gpu
def test_a_kernel_that_was_not_seen_to_replay_rightly_stays_out_of_a_graph(tmp_path):
    runs, graph = Runs(tmp_path, "cuda"), torch.cuda.CUDAGraph()
    runs.add([case("relu", X)], change=lambda _: {"capturable": None})
    x = runs.ones()
    with runs.apply():
        assert first(x.relu()) == 7
        with torch.cuda.graph(graph):
            y = x.relu()
    graph.replay()
    assert first(y) == 1


class TestWhatTheLakeKnows:
    CASES = (case("relu", X), case("relu", "T([2], f32)"), case("mul.Tensor", f"{X}, 2.0"))

    def add(self, runs, failure=None, **start):
        return runs.add(self.CASES, change=lambda row: row["case_id"] == self.CASES[0].id and failure, **start)

    def routed(self, runs, name):
        with runs.apply(name):
            return [first(value) == 7 for value in (runs.ones().relu(), runs.ones(2).relu(), runs.ones() * 2.0)]

    @pytest.mark.parametrize(
        "crash", [{"status": "crashed"}, {"status": "timeout", "flags": ["intermittent"]}], ids=str
    )
    def test_a_crash_rules_out_the_operators_kernel_in_every_run_of_that_code(self, runs, crash, log):
        older, crashed, newer = self.add(runs), self.add(runs, crash), self.add(runs)
        assert [self.routed(runs, name) for name in (older, crashed, newer)] == [[False, False, True]] * 3
        assert f"aten.relu.default is not used: it crashed or failed intermittently in run {crashed}" in log.text
        assert self.routed(runs, self.add(runs, kernels={"relu": "return args[0] + 6"})) == [True, True, False]

    @pytest.mark.parametrize("status", ["incorrect", "error", "timeout"])
    @pytest.mark.parametrize("written", [None, 1], ids=["finished", "killed"])
    def test_a_newer_failure_rules_out_its_case(self, runs, status, written):
        older = self.add(runs)
        failed = self.add(runs, {"status": status}, written=written)
        self.add(runs, parent_run_id=failed)  # It passes when it is measured again, alone.
        assert self.routed(runs, older) == [False, True, True]
        assert self.routed(runs, self.add(runs)) == [True, True, True]

    def test_a_crash_with_another_version_of_a_library_does_not(self, runs):
        library = runs.folder / "library.bin"
        library.write_bytes(b"fixed")
        now = hashlib.sha256(b"fixed").hexdigest()[:16]
        self.add(runs, {"status": "crashed", "loaded_files": [f"0123456789abcdef file:{library}"]})
        assert self.routed(runs, self.add(runs, {"loaded_files": [f"{now} file:{library}"]})) == [True, True, True]

    def test_a_failure_of_other_code_or_on_another_gpu_model_does_not(self, runs):
        older = self.add(runs)
        self.add(runs, {"status": "crashed"}, mark=8), self.add(runs, {"status": "incorrect"}, gpu_name="NVIDIA Z1")
        assert self.routed(runs, older) == [True, True, True]


def test_a_run_of_problems_is_refused_with_the_true_reason(runs):
    config = json.loads(runs.lake.reader().find(runs.add([case("relu", X)])).start["config"])
    config["suite"]["name"] = "problems"
    runs.lake.add([], config=json.dumps(config), gpu_name=runs.gpu_name)
    with pytest.raises(UserError, match="checked fused problems"):
        runs.apply()


def test_a_block_in_which_nothing_is_routed_says_why(runs, log):
    runs.add([case("relu", X)])
    torch._dynamo.reset()
    fused = torch.compile(lambda x: x.relu(), backend=lambda graph, inputs: lambda x: [x.clamp_min(0)])
    with runs.apply() as applied:
        fused(runs.ones())
    assert "Code under torch.compile runs the compiler's own kernels" in log.text
    assert "called none of the 1 routed operator" in repr(applied)

    with runs.apply(runs.add([case("relu", X)], change=lambda _: {"candidate_us": 300.0})):
        runs.ones().relu()
    assert "no kernel of these runs is both safe to use and faster" in log.text


def test_code_that_a_run_names_is_imported_only_once_the_user_names_it(runs, monkeypatch, tmp_path):
    runs.add([case("relu", X)])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(UserError, match="names code that you have not named"):
        runs.apply()
    with runs.apply(kernels=runs.folder / "kernels0"):
        assert first(runs.ones().relu()) == 7


def test_the_process_is_as_it_was_after_the_block(runs):
    def state():
        return list(sys.meta_path), list(sys.path), dict(os.environ), set(torch_compat.python_kernels() - private())

    def private():
        return {key for key in torch_compat.python_kernels() if key.startswith("_orchestrator")}

    runs.add([case("relu", X)], {"relu": "import late\n    return args[0] + late.SIX"}, files={"late.py": "SIX = 6"})
    before = state()
    with runs.apply():
        assert first(runs.ones().relu()) == 7
    assert state() == before


@pytest.mark.parametrize("declared", [True, False])
def test_a_run_has_plans_only_if_its_backend_declared_them(tmp_path, declared):
    runs = Runs(tmp_path, "cpu")
    environment = json.dumps({"plans_launches": declared})
    name = runs.add([case("relu", X)], backend=not declared, environment=environment)
    (offer,), _ = read_offers(runs.lake.reader(), [runs.lake.reader().find(name)])
    assert offer.planned is declared
