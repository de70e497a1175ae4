"""What is timed and when sampling stops. How exact the times are is for benchmarks/timing.py to say."""

import itertools
import math
import random

import pytest
import torch

from orchestrator import engine
from orchestrator.timing import statistics
from orchestrator.timing.cupti import Activity, CuptiError
from orchestrator.timing.timers import WallTimer, device_time_us
from tests.helpers import measure

X = "T([64, 33], f16)"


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


class Scripted(WallTimer):
    def __init__(self, times):
        super().__init__()
        self.times = itertools.cycle(times)

    def end(self):
        self._samples.append(next(self.times))


@pytest.mark.parametrize(
    ("times", "settings", "reason", "samples"),
    [
        ([5.0], {}, "precise", 8),
        ([3.0, 9.0, 5.0], {"max_samples": 20}, "max_samples", 20),
        ([3.0, 9.0, 5.0], {"budget_ms": 1e-6}, "budget", 3),
        ([None], {}, "no_kernel", 0),
    ],
)
def test_sampling_says_why_it_stopped(monkeypatch, times, settings, reason, samples):
    monkeypatch.setattr(engine, "make_timer", lambda *_: Scripted(times))
    row = measure("neg", X, timing=True, **{"budget_ms": 1e6} | settings)
    assert (row.status, row.stop_reason, len(row.candidate_samples_us or [])) == ("passed", reason, samples)
    if samples:
        assert row.speedup_low <= row.speedup <= row.speedup_high
    else:
        assert (row.speedup, row.candidate_us, row.flags) == (None, None, ["no_kernel"])


def test_a_timer_that_fails_is_not_the_candidates_fault(monkeypatch):
    class Broken(WallTimer):
        def collect(self):
            raise CuptiError("lost records")

    monkeypatch.setattr(engine, "make_timer", lambda _, choice: WallTimer() if choice == "events" else Broken())
    row = measure("neg_", X, timing=True)
    assert (row.status, row.timer) == ("passed", "wall")


def test_every_timed_call_gets_the_same_inputs_even_in_place(device):
    seen = []
    kernel = lambda x, factor: (seen.append(x.clone()), x.mul_(factor))[1]  # noqa: E731
    row = measure("mul_.Tensor", f"{X}, 2.0", kernel, device, timing=True, budget_ms=1e6, max_samples=8)
    assert row.status == "passed"
    assert all(torch.equal(seen[0], other) for other in seen[:10])


@pytest.mark.parametrize(
    ("op", "args", "moved", "flops"),
    [
        ("add_.Tensor", "T([10, 10], f16), T([10, 10], f16, stride=(0, 1))", 420, None),
        ("addmm", "T([4], f32), T([2, 3], f32), T([3, 4], f32)", 120, 48),
        ("convolution", "T([1, 4, 5, 5], f32), T([6, 2, 3, 3], f32), None, [1], [0], [1], False, [0], 2", 1048, 1944),
        ("embedding", "T([1000, 8], f16), T([2], i64)", 80, None),
        ("new_zeros", "T([1000], f16), [4]", 8, None),
        ("split.Tensor", "T([1000], f16), 10", 0, None),
    ],
)
def test_bytes_and_flops(op, args, moved, flops):
    row = measure(op, args)
    assert (row.bytes, row.flops) == (moved, flops)


@pytest.mark.gpu
@pytest.mark.parametrize("timer", ["cupti", "events"])
def test_a_side_stream_is_timed(timer):
    side = torch.cuda.Stream()

    def kernel(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(4_000_000)  # over a millisecond at any clock
        return -x

    row = measure("neg", X, kernel, "cuda", timing=True, timer=timer)
    assert (row.timer, row.sm_clock_mhz > 0) == (timer, True)
    assert row.candidate_us > 1000


@pytest.mark.gpu
def test_a_view_launches_nothing_and_earns_no_speedup():
    row = measure("_unsafe_view", f"{X}, [33, 64]", device="cuda", timing=True)
    assert (row.status, row.speedup, row.reference_us, "no_kernel" in row.flags) == ("passed", None, None, True)


@pytest.mark.gpu
def test_a_time_under_the_physical_floor_earns_no_speedup():
    def fingerprinting(x, dim, cache={}):  # noqa: B006
        key = tuple(x[0, :16].tolist())
        if key not in cache:
            cache[key] = x.sum(dim)
        return cache[key].clone()

    row = measure("sum.dim_IntList", "T([65536, 16384], f16), [1]", fingerprinting, "cuda", timing=True)
    assert (row.speedup, "below_floor" in row.flags) == (None, True)
