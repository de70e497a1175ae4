"""A plan repeats what its wrapper does, on other tensors of the same layout."""

import ctypes
import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from harness import helpers
from orchestrator.backends.call_key import call_guard, call_key
from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter
from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.launch import cache, launcher
from orchestrator.backends.triton.launch.driver_launch import TensorMap, _parameters
from orchestrator.backends.triton.launch.plan import Buffer, Descriptor, NoPlan, Pointer, make_plan
from orchestrator.backends.triton.launch.replay import Runtime, replay_of
from orchestrator.backends.triton.lib import common
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.operators.call import flatten
from orchestrator.operators.draw import span
from orchestrator.platform import cuda_driver, torch_compat
from tests.backends.kernel_cases import CASES
from tests.backends.kernel_cases.matmul import LARGE_CASES
from tests.backends.test_triton import compiled

aten = torch.ops.aten
# One case of each operator but the many elementwise ones, and those whose wrappers use views, scratch or two launches.
PLANNED = list({case.op: case for case in CASES if case.family not in ("pointwise", "activation")}.values())
PLANNED += [case for case in CASES if case.family in ("index", "matmul") or case.op[5:9] in ("add.", "mul_", "wher")]


def interpreted(launch):
    """In the place of a compiled kernel: it turns addresses back into tensors, for Triton's interpreter."""

    def tensors(like, addresses):
        if isinstance(like, torch.Tensor):
            storage = torch_compat.storage_at(next(addresses), span(like) * like.itemsize, like.device)
            return torch.empty(0, dtype=like.dtype).set_(storage)
        if isinstance(like, TensorDescriptor):
            return TensorDescriptor(**vars(like) | {"base": tensors(like.base, addresses)})
        if isinstance(like, tuple):
            return getattr(like, "_make", tuple)([tensors(item, addresses) for item in like])
        return like

    return lambda stream, *addresses: launch.kernel[launch.grid](*tensors(launch.all_arguments(), iter(addresses)))


def for_layout(op, device, *args, **kwargs):
    kernel = TritonBackend().kernel(op)
    if device == "cuda":
        found = kernel.for_layout(*args, **kwargs)
        assert found.__name__ == "replay"
        return found
    speed_up_interpreter()
    runtime = Runtime(lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]), int, bool, None)
    return replay_of(make_plan(kernel, args, kwargs, interpreted), lambda launch: launch.build, 0, runtime)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", PLANNED, ids=lambda case: f"{case.op[5:]}{case.args[1:40]}")
def test_a_plan_made_on_some_tensors_serves_others(case, triton_device):
    device = torch.device(triton_device, 0) if triton_device == "cuda" else torch.device("cpu")
    example = Operands.allocate(prepare(case, device), device)
    operands = example.clone()
    operands.fill(first_round(0, case.id))
    usual, planned, before = operands.clone().bind(), operands.bind(), example.clone()
    replay = for_layout(usual.op, triton_device, *example.bind().args, **example.bind().kwargs)
    assert torch.equal(example.writable, before.writable)
    kernel = TritonBackend().kernel(usual.op)
    wanted, got = usual.run(kernel.__wrapped__ if triton_device == "cuda" else kernel), planned.run(replay)
    torch.testing.assert_close((got, planned.args[0]), (wanted, usual.args[0]), check_stride=True, equal_nan=True)
    assert (flatten(got)[0] is planned.args[0]) == (flatten(wanted)[0] is usual.args[0])


def test_a_plan_made_where_two_arguments_are_one_tensor_tells_them_apart(triton_device):
    x, y = torch.rand(2, 64, device=triton_device)
    assert torch.equal(for_layout(aten.sub.Tensor, triton_device, x, x)(x, y), x - y)


@pytest.mark.parametrize("wrapper", [lambda x: x[1:], lambda x: torch.empty(4)[1:], lambda x: (y := x.clone(), y[:1])])
def test_a_wrapper_that_returns_a_view_has_no_plan(wrapper):
    with pytest.raises(NoPlan):
        make_plan(wrapper, (torch.ones(4),), {}, interpreted)


def test_the_key_holds_all_that_a_plan_rests_on():
    x = torch.ones(4, 4)
    tensors = [x, x.t(), x[:2], x.half(), torch.ones(17)[1:].view(4, 4), x.cfloat(), x.cfloat().conj()]
    others = [1, 1.0, True, 0.0, -0.0, None, [1], [1, 1], [[1], 1], [x], [x.t()], "1", torch.float16, torch.float32]
    keys = [call_key((value,)) for value in tensors + others]
    keys += [call_key((), {"alpha": 1}), call_key((), {"beta": 1}), call_key((), {"alpha": 2})]
    assert len(set(keys)) == len(keys)
    calls = [((value,), {}) for value in [*tensors, *others, x._neg_view(), [x, x], []]]
    calls += [((x, value), {}) for value in tensors + others] + [((x,), {"alpha": 1}), ((x,), {"alpha": 1.0}), ((), {})]
    passes = {(a, b) for a, one in enumerate(calls) for b, other in enumerate(calls) if call_guard(*one)(*other)}
    assert all(a == b for a, b in passes) and len(passes) > len(calls) / 2
    assert call_key((x, float("nan"), [2])) == call_key((torch.zeros(4, 4), float("nan"), (2,)))


def test_plans_are_bounded_and_shared_by_threads(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 8)
    made, wrong = [], []
    kernel = cache.with_plans(abs, lambda wrapper, args, kwargs: made.append(args) or (lambda _: args[0]))
    assert [kernel(n) for n in (*range(9), 8, 1, 0)] == [*range(9), 8, 1, 0]
    assert made == [(n,) for n in (*range(9), 0)]
    threads = [
        threading.Thread(target=lambda: wrong.append([n for n in range(3000) if kernel(n % 20) != n % 20]))
        for _ in range(4)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert wrong == [[]] * 4


def test_the_backend_says_whether_it_makes_plans(triton_device):
    backend = TritonBackend()
    assert backend.plans_launches is (triton_device == "cuda")
    assert backend.plans_launches is hasattr(backend.kernel(aten.relu.default), "for_layout")


def test_every_way_to_launch_gives_the_driver_the_same_bytes(triton_device):
    """With the Triton that is installed. Run it with a new one before pyproject.toml allows that."""
    if triton_device == "cuda":
        pytest.skip("the real driver is loaded")
    cases = [
        helpers.case("add.Tensor", "((T([5, 7], f16), T([7], f16)), {'alpha': 0.5})"),
        helpers.case("index_put", "T([900, 4], f16), [T([300], i64)], T([300, 4], f16), True"),
        LARGE_CASES[2],
    ]
    kinds = compiled("launch_on_stub_driver.py", 90, given=json.dumps([(one.op, one.args) for one in cases]))
    assert kinds == ["Pointer", "TensorMap", "int"]


@pytest.mark.parametrize(("driver", "repaired"), [((13, 1), True), ((13, 2), False)])
def test_the_map_of_a_small_tensor_is_repaired_where_the_driver_needs_it(monkeypatch, driver, repaired):
    monkeypatch.setattr(cuda_driver, "version", lambda: driver)

    def parameters(rows):
        descriptor = Descriptor(Pointer(Buffer(0), 0, torch.float16), {"shape": [rows, 64], "strides": [64, 1]})
        return list(_parameters("tensordesc", descriptor, iter([([64, 64], 3)])))

    assert [parameters(rows)[0].needs_repair for rows in (1023, 1025)] == [repaired, False]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [64, 4096])
def test_a_map_that_is_given_an_address_is_the_one_encoded_with_it(monkeypatch, rows):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no tensor maps")
    address = torch.empty(rows + 1, 64, dtype=torch.float16, device="cuda").data_ptr() + 16
    tensor_map = TensorMap(Pointer(Buffer(0), 0, torch.float16), 6, 3, (64, rows), (128,), (64, 64))
    cuda_driver.call("cuTensorMapReplaceAddress", moved := launcher._encoded(tensor_map), ctypes.c_void_p(address))
    monkeypatch.setattr(launcher, "_ANY_ADDRESS", address)
    assert list(moved) == list(launcher._encoded(tensor_map))


@pytest.mark.gpu
def test_threads_that_have_not_used_cuda_share_a_plan():
    mm, a = TritonBackend().kernel(aten.mm.default), torch.eye(2048, device="cuda", dtype=torch.float16)
    factors = [torch.randn_like(a) for _ in range(32)]
    [mm(a, b) for b in factors]  # The allocator then needs no call of CUDA's.
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(lambda b: mm(a, b), factors), factors))


@pytest.mark.gpu
def test_a_profilers_hook_sees_a_launch_that_has_a_plan():
    relu, x, seen = TritonBackend().kernel(aten.relu.default), torch.randn(99, device="cuda"), []
    relu(x)
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        assert torch.equal(relu(x), x.relu())
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    relu(x)
    assert len(seen) == 1


def test_no_kernel_starts_before_the_last_call_has_ended(monkeypatch):
    """Such a start would gain in a burst of calls, and not behind one of eager's kernels."""
    monkeypatch.setattr(common, "architecture", lambda device: 90)
    first, later = set(), set()
    for case in CASES:
        call = Operands.allocate(prepare(case, torch.device("cpu")), torch.device("cpu")).bind()
        plan = make_plan(inspect.unwrap(TritonBackend().kernel(call.op)), call.args, call.kwargs, id)
        for at, launch in enumerate(plan.launches):
            if launch.overlaps:
                (later if at else first).add(case.family)
    assert not first and {"norm", "index", "matmul", "convolution"} <= later
