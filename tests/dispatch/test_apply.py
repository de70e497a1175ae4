"""`apply`, on runs whose times are made up, so that which kernel wins is known."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch

from harness.helpers import case
from orchestrator import UserError, capture, dispatch
from orchestrator.backends.triton import TritonBackend
from orchestrator.dispatch import router, step_timing
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.platform import torch_compat
from tests.backends.folders import write
from tests.backends.kernel_cases import CASES
from tests.backends.kernel_cases.matmul import LARGE_CASES
from tests.dispatch.runs import HONEST, Runs, X, cases_in, first


def test_only_the_very_case_is_routed(runs):
    runs.add([case("relu", X), case("mul.Tensor", f"{X}, 2.0")])
    others = [runs.ones(6, 4), runs.ones(6, 4).t(), runs.ones(25)[1:].view(4, 6), runs.ones(dtype=torch.float16)]
    with runs.apply() as applied:
        assert [first(runs.ones().relu()) for _ in range(3)] == [7] * 3
        assert [first(other.relu()) for other in others] == [1] * 4
        assert [first(runs.ones() * number) for number in (2.0, 2, 3.0, True)] == [7, 2, 3, 1]
    assert (applied.hits, applied.misses) == (4, 7)
    assert "aten.relu.default: 3 routed, 4 not in the runs" in repr(applied)


@pytest.mark.parametrize(
    "row",
    [
        {"status": "incorrect"},
        {"candidate_us": 199.0},
        {"candidate_us": 300.0},
        {"flags": ["weak"]},
        {"flags": ["adapted"]},
        {"flags": ["bounds_unchecked"]},
        {"flags": ["noisy"]},
        {"check": "random"},
    ],
    ids=str,
)
def test_an_operator_with_nothing_to_gain_is_not_touched(runs, row):
    runs.add([case("relu", X)], change=lambda _: row)
    before = set(torch_compat.python_kernels())
    with runs.apply() as applied:
        assert (first(runs.ones().relu()), torch_compat.python_kernels()) == (1, before)
    assert (applied.operators, applied.hits, applied.misses) == ([], 0, 0)


def test_an_operator_whose_misses_cost_more_than_its_hits_gain_is_not_touched(runs):
    often = case("relu", "T([2], f32)")
    runs.add(
        [case("relu", X), often],
        change=lambda row: row["case_id"] == often.id and {"candidate_us": 300.0, "calls": 500},
    )
    with runs.apply() as applied:
        assert applied.operators == []


def test_the_best_run_wins_each_case(runs):
    cases = [case("relu", X), case("relu", "T([2], f32)")]
    names = [
        runs.add(cases, mark=mark, change=lambda row, best=best: row["case_id"] == best.id and {"candidate_us": 50.0})
        for mark, best in zip((7, 8), cases, strict=True)
    ]
    with runs.apply(*names):
        assert [first(runs.ones().relu()), first(runs.ones(2).relu())] == [7, 8]


def test_a_run_of_another_gpu_model_is_not_used(runs, log):
    runs.add([case("relu", X)], gpu_name="NVIDIA Z1")
    with runs.apply():
        assert first(runs.ones().relu()) == 1
    assert "it was measured on NVIDIA Z1" in log.text


def test_changed_kernels_are_refused_and_moved_ones_can_be_named(runs):
    runs.add([case("relu", X)])
    moved = (runs.folder / "kernels0").rename(runs.folder / "moved")
    with pytest.raises(UserError, match="give kernels="):
        runs.apply()
    with runs.apply(kernels=moved):
        assert first(runs.ones().relu()) == 7
    write(moved, {"relu/helper.py": "x = 1"})
    with pytest.raises(UserError, match="The kernels have changed since run"):
        runs.apply(kernels=moved)


def test_pytorch_is_restored_after_an_exception(runs):
    runs.add([case("relu", X)], {"relu": "if args[0].sum() < 0: raise KeyError('kernel')\n    return args[0] + MARK"})
    applied, before = runs.apply(), torch._C._dispatch_dump("aten::relu")
    with pytest.raises(KeyError, match="kernel"), applied:
        runs.ones().relu(), (-runs.ones()).relu()
    assert (first(runs.ones().relu()), torch._C._dispatch_dump("aten::relu")) == (1, before)
    with applied, pytest.raises(UserError, match="Another apply is active"), runs.apply():
        pass


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.bool])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_miss_with_a_number_promotes_and_rounds_as_eager_does(runs, dtype, shape):
    runs.add([case("mul.Tensor", f"{X}, 2.0")])
    x, numbers = torch.full(shape, 0.01, device=runs.device).to(dtype), (70000.0, 3, True, 1j if shape else 0.1)
    numbers = numbers[:3] if dtype is torch.float16 else numbers
    with runs.apply() as applied, torch.inference_mode():
        got = [x * number for number in numbers * 2]
    assert applied.misses == len(got)
    torch.testing.assert_close(got, [x * number for number in numbers * 2], rtol=0, atol=0)


def test_a_kernel_with_other_strides_than_eager_breaks_no_view(runs):
    runs.add([case("relu", X)], {"relu": "return args[0].t().contiguous().t().clamp_min(0)"})
    with runs.apply() as applied:
        assert [first(runs.ones().relu().view(-1)) for _ in range(2)] == [1, 1]
    assert "2 with another layout than eager's" in repr(applied)


def test_changing_scalars_cannot_fill_the_memory(runs, monkeypatch):
    monkeypatch.setattr(router, "MAX_LAYOUTS", 5)
    runs.add([case("mul.Tensor", f"{X}, 2.0")])
    with runs.apply() as applied:
        assert [first(runs.ones() * float(n)) for n in range(2, 30)] == [7, *range(3, 30)]
    assert applied.write_misses(runs.folder / "misses.csv") == 4


def test_other_threads_are_routed_too(runs):
    runs.add([case("relu", X)])
    seen = []
    with runs.apply():
        thread = threading.Thread(target=lambda: seen.append(first(runs.ones().relu())))
        thread.start(), thread.join()
    assert seen == [7]


def test_the_misses_are_a_suite_that_turns_them_into_hits(runs):
    runs.add([case("relu", X)])
    with runs.apply() as applied:
        runs.ones(3, 5).t().relu(), runs.ones(3, 5).t().relu()
    applied.write_misses(runs.folder / "misses.csv")
    (missed,) = cases_in(runs.folder / "misses.csv")
    assert missed.calls == 2
    with runs.apply(runs.add([missed])):
        assert first(runs.ones(3, 5).t().relu()) == 7


class Training:
    def __init__(self, runs, kernels=HONEST, autocast=False):
        torch.manual_seed(0)
        layers = torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
        self.model, self.x = torch.nn.Sequential(*layers).to(runs.device), torch.randn(4, 6, device=runs.device)
        self.autocast = torch.autocast(runs.device, torch.bfloat16, enabled=autocast, cache_enabled=False)
        with capture(runs.folder / "step.csv"):
            self.step()
        cases = cases_in(runs.folder / "step.csv")
        runs.add([one for one in cases if one.op.split(".")[1] in kernels], kernels)

    def step(self, model=None):
        self.model.zero_grad()
        with self.autocast:
            loss = (model or self.model)(self.x).float().square().mean()
        loss.backward()
        return loss.detach(), [parameter.grad for parameter in self.model.parameters()]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_captured_step_is_routed_forward_and_backward(runs, autocast):
    training = Training(runs, {name: HONEST[name] for name in HONEST if name != "addmm" or not autocast}, autocast)
    wanted = copy.deepcopy(training.step())
    with runs.apply(verify=True) as applied:
        torch.testing.assert_close(training.step(), wanted)
    assert (applied.hits, applied.misses) == (5 if autocast else 7, 0)


def test_verifying_names_the_first_call_that_differs(runs):
    training = Training(runs, HONEST | {"threshold_backward": "return args[0].clone()"})
    with runs.apply(verify=True), pytest.raises(AssertionError, match=r"eager in aten.threshold_backward.default\(\(T"):
        training.step()


def test_torch_compile_works_inside_and_compiles_none_of_the_routing(runs):
    training, graphs = Training(runs), []
    wanted = copy.deepcopy(training.step())

    def with_a_break(x):
        x = training.model[0](x)
        torch._dynamo.graph_break()
        return torch._dynamo.disable(training.model[2], recursive=False)(training.model[1](x))

    compiled = torch.compile(with_a_break, backend=lambda graph, inputs: graphs.append(graph) or graph)
    with runs.apply() as applied:
        torch.testing.assert_close(training.step(compiled), wanted)
    assert applied.hits == 7
    assert not any("clamp_min" in graph.code or "matmul" in graph.code for graph in graphs)


def test_deterministic_mode_keeps_out_a_kernel_that_does_not_repeat_or_that_writes_by_index(runs):
    cases = [case("relu", X), case("neg", X), case("scatter_add", f"{X}, 0, T([4, 6], i64), {X}")]
    kernels = dict.fromkeys(("relu", "neg", "scatter_add"), "return args[0]")
    runs.add(cases, kernels, change=lambda row: {"repeatable": "relu" not in row["op"]})
    with runs.apply() as applied:
        assert len(applied.operators) == 3
    torch.use_deterministic_algorithms(True)
    try:
        with runs.apply() as applied:
            assert applied.operators == ["aten.neg.default"]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_a_kernel_that_is_slow_to_launch_serves_only_in_a_graph(tmp_path):
    runs = Runs(tmp_path, "cuda")
    runs.add([case("relu", X)], change=lambda _: {"candidate_host_us": 300.0})
    x, graph = runs.ones(), torch.cuda.CUDAGraph()
    with runs.apply():
        assert first(x.relu()) == 1
    with runs.apply(graph=True) as applied:
        with torch.cuda.graph(unwarmed := torch.cuda.CUDAGraph()):
            eager = x.relu()
        x.relu()
        with torch.cuda.graph(graph):
            y = x.relu()
    graph.replay(), unwarmed.replay()
    assert (first(y), first(eager)) == (7, 1)
    assert "1 first seen inside a graph capture" in repr(applied)


def test_a_step_is_timed_with_and_without_the_kernels_beside_the_forecast(runs, monkeypatch):
    runs.add([case("relu", X)], change=lambda _: {"reference_us": 50_000.0, "candidate_us": 25_000.0})
    queued, done, x = [], [], runs.ones()
    monkeypatch.setattr(step_timing, "time", SimpleNamespace(perf_counter=lambda: sum(done)))
    monkeypatch.setattr(step_timing, "_wait_for_gpu", lambda: (done.extend(queued), queued.clear()))
    times = runs.apply().time_step(lambda: queued.append(0.025 if first(x.relu()) == 7 else 0.05))
    assert (times.eager_ms, times.applied_ms) == pytest.approx((50, 25))
    assert times.forecast == pytest.approx(2, rel=0.06)
    assert "50 ms in eager and 25 ms with the kernels: 2.00x. The forecast is" in repr(times)

    busy_host = runs.apply().time_step(lambda: done.append(0.5))
    assert (busy_host.speedup, busy_host.forecast) == pytest.approx((1, 1), rel=0.06)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("compiler", [True, False], ids=["with the fast path", "without a compiler"])
def test_the_triton_backend_serves_every_layout_on_any_stream_and_in_a_graph(tmp_path, monkeypatch, compiler):
    """The same plan gives the same bits, whether Python or the fast path starts it."""
    if not compiler:
        monkeypatch.setattr(dispatch, "fast_path_library", lambda device_type: None)
    runs, device, backend = Runs(tmp_path, "cuda"), torch.device("cuda", 0), TritonBackend()
    cases = [one for one in CASES if compiler or one.family == "norm"] + LARGE_CASES
    runs.add(cases, backend=backend, change=lambda _: {"reference_us": 2000.0})
    applied, stream, routed = runs.apply(), torch.cuda.Stream(), 0
    for one in cases:
        operands = Operands.allocate(prepare(one, device), device)
        operands.fill(first_round(0, one.id))
        direct, *calls = (operands.clone().bind() for _ in range(4))
        wanted, graph, before = direct.run(backend.kernel(direct.op)), torch.cuda.CUDAGraph(), applied.hits
        torch.cuda.synchronize()
        with applied, torch.cuda.stream(stream):
            got = [call.run(call.op) for call in calls[:2]]
            graph.capture_begin()
            got.append(calls[2].run(direct.op))
            graph.capture_end()
            graph.replay()
        torch.cuda.synchronize()
        if applied.hits - before >= 3:
            routed += 1
            atomic = any(part in one.op for part in ("index_put", "_add", "embedding_bag_", "embedding_dense"))
            exactly = {} if atomic else {"rtol": 0, "atol": 0}  # Atomic sums differ in their last bits.
            torch.testing.assert_close(got, [wanted] * 3, **exactly, equal_nan=True, msg=f"{one.op}{one.args}")
    assert routed > 0.8 * len(cases), repr(applied)
    assert compiler == any(route.cached and route.cached.calls() for route in applied._routes() if route.winner)
