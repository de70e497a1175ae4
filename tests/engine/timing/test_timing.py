"""What is timed and when sampling stops. How exact the times are is for benchmarks/timing/sweep_times.py to say."""

import ctypes
import itertools
import math
import random
import time
from unittest.mock import Mock

import pytest
import torch

from harness.helpers import Only, case, measure
from orchestrator.config import MeasureConfig
from orchestrator.engine import pipeline
from orchestrator.engine.runner import CaseRunner
from orchestrator.engine.timing import bursts, methods, statistics
from orchestrator.engine.timing.cold import Tracer, device_time_us
from orchestrator.engine.timing.cupti import Activity, CuptiError
from orchestrator.engine.timing.sampling import sample
from orchestrator.platform import cuda_driver

X = "T([64, 33], f16)"
L2 = 50 << 20


def test_the_centre_ignores_a_quarter_of_outliers():
    assert statistics.centre([10, 12, 11, 13, 900, 0.1, 11, 12]) == 11.5


def test_the_interval_holds_the_truth_95_times_in_100():
    draw = random.Random(0)
    held = 0
    for _ in range(2000):
        first, second = ([draw.gauss(mean, mean / 50) for _ in range(12)] for mean in (30, 10))
        error = math.log(statistics.centre(first) / statistics.centre(second) / 3)
        held += abs(error) <= statistics.half_width(first, second)
    assert 0.93 < held / 2000 < 0.97


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([], None),
        ([(100, 110)], 10),
        ([(100, 110), (113, 120)], 19.5),  # the gap counts, less what tracing added to it
        ([(100, 130), (105, 110), (120, 140)], 40),  # streams that overlap count once
        ([(20, 50), (100, 110)], 40.5),  # a side stream that ran early is charged, and its wait for the lead-in is not
    ],
)
def test_device_time(spans, expected):
    records = [Activity(order, start * 1000, end * 1000, 0) for order, (start, end) in enumerate(spans)]
    assert device_time_us(records, lead_in_end_ns=99_000, tracing_us=0.5) == expected


@pytest.mark.parametrize("megabytes", [0.001, 1, 10, 30, 100, 400, 1000])
def test_a_steady_burst_pays_for_write_back_at_every_size_that_can_be_copied(megabytes):
    moved = int(megabytes * 2**20)
    shape = bursts.steady_shape(moved, moved, None, L2)
    assert shape.lead >= 1 and shape.calls <= 36
    assert shape.lead * moved >= L2 or shape.lead == 4
    assert shape.calls * moved > 2 * L2 or shape.calls == 36


def test_a_case_too_large_to_copy_is_one_call_and_a_warm_burst_fits_in_l2():
    assert bursts.steady_shape(3 << 30, 3 << 30, None, L2) == bursts.SINGLE_CALL
    assert all(bursts.warm_shape(size, L2).calls * size < L2 / 2 for size in (1000, 2 << 20, 10 << 20))


@pytest.mark.parametrize(
    ("times", "settings", "reason", "samples"),
    [
        ([5.0], {}, "precise", 8),
        ([3.0, 9.0, 5.0], {"max_samples": 20}, "max_samples", 20),
        ([5.0, 5.5, 5.2], {"budget_ms": 1e-6}, "budget", 3),
        ([5.0, 5.0, 500.0, 5.1, 5.2, 5.3, 5.0, 5.4], {"budget_ms": 1e-6}, "budget", 4),  # Too wide after three.
        ([None], {}, "no_kernel", 0),
    ],
)
def test_sampling_says_why_it_stopped(monkeypatch, times, settings, reason, samples):
    script, collect = itertools.cycle(times), bursts.WallTimer.collect
    monkeypatch.setattr(methods.WallTimer, "collect", lambda self: [next(script) for _ in collect(self)])
    row = measure("neg", X, timing=True, **{"budget_ms": 1e6} | settings)
    assert (row.status, row.stop_reason, len(row.candidate_samples_us or [])) == ("passed", reason, samples)
    if samples:
        assert row.speedup_low <= row.speedup <= row.speedup_high
    else:
        assert (row.speedup, row.candidate_us, row.flags) == (None, None, ["no_kernel"])


@pytest.mark.parametrize(("times", "pairs"), [([50.0], 4), ([9.0, 14.0, 11.0, 20.0, 7.0], 8)])
def test_calls_from_python_are_sampled_longer_where_the_host_is_noisy(times, pairs):
    script, taken = itertools.cycle(times), []
    timer = Mock(time=lambda side: taken.append(next(script)), expected=lambda: list(taken))
    timer.collect = lambda: [taken.pop(0) for _ in range(len(taken))]
    samples, _ = sample(
        Mock(batch_pairs=3), timer, methods.rule_for_calls(MeasureConfig(budget_ms=1e6), bursts.BurstShape(4, 12)), 0
    )
    assert len(samples.candidate) == pairs


@pytest.mark.parametrize(
    ("op", "args", "moved", "flops"),
    [
        ("add_.Tensor", "T([10, 10], f16), T([10, 10], f16, stride=(0, 1))", 420, None),
        ("addmm", "T([4], f32), T([2, 3], f32), T([3, 4], f32)", 120, 48),
        ("convolution", "T([1, 4, 5, 5], f32), T([6, 2, 3, 3], f32), None, [1], [0], [1], False, [0], 2", 1048, 1944),
        ("mm", "T([5, 3], f32, stride=(0, 0)), T([3, 4], f32)", 132, 24),
        ("convolution", "T([1, 1, 8, 8], f32), T([1, 1, 1, 1], f32), None, [2], [0], [1], False, [0], 1", 132, 32),
        ("avg_pool2d", "T([1, 8, 8], f32), [1, 1], [2, 2]", 128, None),
        ("avg_pool2d", "T([1, 8, 8], f32), [1], [2]", 128, None),
        ("constant_pad_nd", "T([100], f32), [0, -90]", 80, None),
        ("upsample_nearest2d.vec", "T([1, 1, 8, 8], f32), [2, 2], None", 32, None),
        ("index_add_", "T([1000, 8], f32), 0, T([2], i64), T([2, 8], f32)", 208, None),
        ("embedding", "T([1000, 8], f16), T([2], i64)", 80, None),
        ("new_zeros", "T([1000], f16), [4]", 8, None),
        ("split.Tensor", "T([1000], f16), 10", 0, None),
    ],
)
def test_bytes_and_flops(op, args, moved, flops):
    row = measure(op, args)
    assert (row.bytes, row.flops) == (moved, flops)


def test_an_error_of_the_reference_while_it_is_timed_is_not_the_candidates():
    from orchestrator import benchmark

    def failing_late(error, calls):
        def reference(x):
            if next(calls) > 12:
                raise error
            return x * 2 + 1

        return reference

    for error, status in [(torch.OutOfMemoryError("full"), "skipped"), (RuntimeError("no"), "reference_failed")]:
        table = benchmark({"v1": lambda x: x * 2 + 1}, failing_late(error, itertools.count()), X, device="cpu")
        assert table["status"].to_pylist() == [status]


def test_on_a_cpu_the_two_speedups_are_one():
    row = measure("neg", X, timing=True)
    assert (row.call_speedup, row.candidate_call_us, row.call_speedup_high) == (
        row.speedup,
        row.candidate_us,
        row.speedup_high,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("cache", "timer"), [("steady", "burst"), ("warm", "burst"), ("cold", "cupti")])
def test_time_on_the_host_counts_in_the_call_and_not_on_the_device(cache, timer):
    row = measure("neg", X, lambda x: (time.sleep(0.001), -x)[1], "cuda", timing=True, cache=cache)
    assert (row.status, row.timer, row.capturable, row.sm_clock_mhz > 0) == ("passed", timer, True, True)
    assert row.candidate_call_us > 1000 > row.candidate_us
    assert row.call_speedup_low <= row.call_speedup <= row.call_speedup_high


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"timer": "cupti"}, {"timer": "events"}], ids=str)
def test_a_side_stream_is_timed_and_must_be_waited_for(settings):
    side = torch.cuda.Stream()

    def kernel(x, waits):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(4_000_000)  # over a millisecond at any clock
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        return -x

    joined, left = (
        measure("neg", X, lambda x, waits=waits: kernel(x, waits), "cuda", timing=True, **settings)
        for waits in (True, False)
    )
    assert (joined.status, joined.timer) == ("passed", settings.get("timer", "burst"))
    assert min(joined.candidate_us, joined.candidate_call_us) > 1000
    assert left.status == "incorrect" and "never waits" in left.reason


@pytest.mark.gpu
def test_a_timer_that_fails_is_not_the_candidates_fault(monkeypatch):
    def collect(self):
        raise CuptiError("lost records")

    monkeypatch.setattr(Tracer, "_cost_of_tracing", lambda self: 0.2)
    monkeypatch.setattr(Tracer, "collect", collect)
    row = measure("neg_", X, device="cuda", timing=True, cache="cold")
    assert (row.status, row.timer) == ("passed", "events")


@pytest.mark.gpu
@pytest.mark.parametrize("timing", [True, False])
def test_a_kernel_that_cannot_be_captured_says_so_and_is_timed_all_the_same(timing):
    def waiting(x):
        return x.neg_() if x.sum().item() != 0.123 else x

    row = measure("neg_", X, waiting, "cuda", timing=timing)
    assert (row.status, row.capturable, "no_graph" in row.flags, bool(row.speedup)) == ("passed", False, timing, timing)
    after = measure("bernoulli_.float", "T([4096], f16), 0.5", device="cuda", timing=timing)
    assert (after.status, after.capturable) == ("passed", True)


@pytest.mark.gpu
def test_a_capture_that_runs_out_of_memory_says_nothing_of_the_kernel():
    def crowded_out(x):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x.neg_()

    row = measure("neg_", X, crowded_out, "cuda", timing=False)
    assert (row.status, row.capturable) == ("passed", None)


@pytest.mark.gpu
def test_a_case_too_large_to_copy_is_timed_in_place():
    row = measure("neg_", "T([1024, 1048576], f16)", device="cuda", timing=True)
    assert (row.status, row.capturable, bool(row.speedup), bool(row.call_speedup)) == ("passed", True, True, True)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["steady", "cold"])
def test_a_view_launches_nothing_and_earns_no_speedup_on_the_device(cache):
    row = measure("_unsafe_view", f"{X}, [33, 64]", device="cuda", timing=True, cache=cache)
    assert (row.status, row.speedup, row.reference_us, "no_kernel" in row.flags) == ("passed", None, None, True)


@pytest.mark.gpu
def test_a_time_that_the_gpu_cannot_reach_is_a_failure(monkeypatch):
    """Eager is slowed to stay above a floor that is raised, since no right kernel is under the real one."""
    from orchestrator import benchmark
    from orchestrator.engine.timing.gpu import Gpu

    monkeypatch.setattr(Gpu, "floor_us", lambda *_: 200.0)
    slow = lambda x: (torch.cuda._sleep(2_000_000), -x)[1]  # noqa: E731
    flagged, miscounted = (benchmark({"v1": torch.neg}, reference, X).to_pylist()[0] for reference in (slow, "neg"))
    assert ("below_floor" in flagged["flags"], flagged["speedup"], flagged["call_speedup"]) == (True, None, None)
    assert (flagged["status"], "needs at least 200.0 us" in flagged["reason"]) == ("incorrect", True)
    assert ("overcounted" in miscounted["flags"], bool(miscounted["speedup"])) == (True, True)


@pytest.mark.gpu
def test_what_a_kernel_sets_aside_in_l2_is_taken_back():
    before = (torch.ones(1, device="cuda"), cuda_driver.persisting_l2_bytes())[1]
    seen = []

    def pinning(x):
        seen.append(cuda_driver.persisting_l2_bytes())
        if not torch.cuda.is_current_stream_capturing():
            cuda_driver.call("cuCtxSetLimit", 6, ctypes.c_size_t(20 << 20))
        return -x

    assert measure("neg", X, pinning, "cuda", timing=True).status == "passed"
    assert max(seen) > before == cuda_driver.persisting_l2_bytes()


@pytest.mark.gpu
def test_a_row_names_eagers_kernels_and_the_gpus_power():
    row = measure("neg", X, lambda x: x * -1, "cuda", timing=True)
    assert ["neg_kernel" in name for name in row.reference_kernels] == [True]
    assert 0 < row.power_w < 2 * row.power_limit_w


@pytest.mark.gpu
def test_only_a_product_near_the_peak_rate_is_flagged_for_its_clocks():
    rows = [measure("mm", f"T([{n}, {n}], f16), T([{n}, {n}], f16)", device="cuda", timing=True) for n in (256, 4096)]
    assert ["boost_clocks" in row.flags for row in rows] == [False, True]


@pytest.mark.parametrize(
    ("op", "args", "least"),
    [
        ("add.Tensor", "T([100], f32), T([100], f32)", 1200),
        ("relu_", "T([100], f32)", 400),  # It need not store what stays as it is.
        ("masked_fill.Scalar", "T([100], f32), T([100], b8), 0", 400),
        ("any", "T([100], f32)", 1),
        ("embedding", "T([1000, 8], f16), T([2], i64)", 32),
    ],
)
def test_the_floor_leaves_out_what_an_honest_kernel_can_skip(op, args, least):
    runner = CaseRunner(Only, "cpu", MeasureConfig(timing=False))
    assert runner.run(case(op, args)).facts.cost.least_bytes == least


@pytest.mark.parametrize("wrong_call", [0, 11, 26])
@pytest.mark.parametrize(("op", "args"), [("neg_", X), ("mm", "T([32, 64], f32), T([64, 32], f32)")])
def test_every_pair_of_a_batch_is_judged_on_its_own_values(monkeypatch, op, args, wrong_call):
    """A CPU checks after each pair, so here it is given a GPU's batches."""
    monkeypatch.setattr(pipeline, "TimedPair", lambda *fields: bursts.TimedPair(*fields[:-1], 8))
    reference, calls = getattr(torch.ops.aten, op).default, []

    def kernel(*tensors, wrong=None):
        calls.append(0)
        result = reference(*tensors) if op == "neg_" else torch.mm(*(one.double() for one in tensors)).float()
        return result.mul_(1.01) if len(calls) == wrong else result

    measure(op, args, kernel)
    wrong, few = len(calls) + 6 + wrong_call, {"timing": True, "min_samples": 8, "max_samples": 8}
    assert measure(op, args, kernel, **few).status == "passed"
    calls.clear()
    row = measure(op, args, lambda *tensors: kernel(*tensors, wrong=wrong), **few)
    assert (row.status, row.reason.endswith("(in a timed call)")) == ("incorrect", True)


@pytest.mark.gpu
def test_work_on_a_stream_that_nobody_waits_for_fails_whichever_stream_it_is():
    """Streams share the GPU's queues, so some happen to be in order with the check's own."""
    for side in [torch.cuda.Stream() for _ in range(16)]:

        def kernel(x, side=side):
            out = torch.empty_like(x)
            with torch.cuda.stream(side):
                return torch.cos(x, out=out)

        assert measure("cos", "T([1024, 1024], f32)", kernel, "cuda", timing=True).status == "incorrect"


@pytest.mark.gpu
def test_a_call_never_overlaps_the_one_before_and_its_own_kernels_may():
    from orchestrator.backends.triton import TritonBackend
    from orchestrator.engine.pipeline import Engine

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs programmatic dependent launches")
    recorder = Engine(torch.device("cuda", 0), MeasureConfig(timing=False))._gpu_timing.graphs
    x, mm = torch.ones(256, 256, dtype=torch.float16, device="cuda"), TritonBackend().kernel(torch.ops.aten.mm.default)
    mm(x, x)

    def early_launches(calls):
        graph, count = recorder.capture(calls), ctypes.c_size_t(16)
        ends, kinds = (ctypes.c_void_p * 16)(), (ctypes.c_uint8 * 8 * 16)()
        handle = ctypes.c_void_p(graph.raw_cuda_graph())
        cuda_driver.call("cuGraphGetEdges_v2", handle, ends, ends, kinds, ctypes.byref(count))
        return count.value, sum(kind[2] for kind in kinds[: count.value])

    assert early_launches([lambda: [mm(x, x) for _ in range(3)]]) == (2, 2)
    assert early_launches([lambda: mm(x, x)] * 3) == (2, 0)
