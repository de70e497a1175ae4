"""The rule that `apply` and the forecast share."""

import pytest

from orchestrator.analysis.forecast.routing import (
    FRAMEWORK_US,
    SLOW_HOST,
    CallTimes,
    CaseUsage,
    MeasuredStep,
    Offer,
    choose,
    forecast,
    pace_of,
)

OP = "aten.relu.default"


def offer(name, eager, kernel, planned=False, capturable=True):
    return Offer("run", name, OP, "", "activation", CallTimes(*eager), CallTimes(*kernel), capturable, True, planned)


def step(*offers, others=0):
    idle = CaseUsage("other", "aten.add.Tensor", others, CallTimes(2, 10))
    return [*(CaseUsage(one.case_id, OP, 10, one.eager) for one in offers), idle]


def test_a_kernel_that_is_slow_to_launch_wins_only_in_a_graph():
    slow = offer("a", (40, 10), (10, 50))
    routings = [choose([slow], step(slow), graph) for graph in (False, True)]
    assert [forecast(step(slow), routing) for routing in routings] == [1, 4]


def test_a_kernel_that_cannot_be_captured_wins_only_from_python():
    one = offer("a", (400, 10), (100, 10), capturable=False)
    assert [bool(choose([one], step(one), graph).winners) for graph in (False, True)] == [True, False]


def test_a_kernel_that_is_only_cheaper_to_launch_is_not_used():
    one = offer("a", (5, 100), (8, 10), planned=True)
    assert not choose([one], step(one), graph=False).winners


@pytest.mark.parametrize(("others", "winners"), [(0, {"large", "small"}), (90, {"large"}), (1000, set())])
def test_kernels_that_cost_the_host_more_are_used_only_while_it_has_slack(others, winners):
    offers = offer("large", (1000, 10), (200, 20)), offer("small", (100, 10), (80, 20))
    routing = choose(offers, step(*offers, others=others), graph=False)
    assert set(routing.winners) == winners
    assert forecast(step(*offers, others=others), routing) >= 1


def test_a_step_that_the_host_holds_back_gains_nothing_and_loses_nothing():
    one = offer("a", (100, 10), (20, 24), planned=True)
    assert 1000 * (10 + FRAMEWORK_US) > 10 * 100
    routing = choose([one], step(one, others=1000), graph=False)
    assert forecast(step(one, others=1000), routing) == pytest.approx(1)
    assert routing.winners
    assert not choose([one], step(one, others=1000), graph=False, fast_path=False).winners


@pytest.mark.parametrize(
    ("whole_us", "host_us", "speedup"),
    [
        (1000, 100, 5),
        (1000, 200, 5 / 1.09),
        (1000, 400, 2.5),
        (3000, 3000, 1),
        (1000, 1000, 1000 / (10 * (10 + SLOW_HOST * FRAMEWORK_US))),
    ],
    ids=["the GPU sets the pace", "both will", "the host will", "the host does", "the host only waits for the GPU"],
)
def test_a_forecast_follows_the_measured_time_of_the_host(whole_us, host_us, speedup):
    one = offer("a", (100, 10), (20, 20), planned=True)
    pace = pace_of(step(one), MeasuredStep(whole_us, host_us))
    assert forecast(step(one), choose([one], step(one), graph=False), pace) == pytest.approx(speedup, rel=0.005)


def test_the_fast_path_spares_a_busy_host_half_of_a_kernels_launch():
    one = offer("a", (4, 100), (3, 100), planned=True)
    assert forecast(step(one), choose([one], step(one), graph=False), pace=0) == pytest.approx(2)


def test_what_a_graphs_calls_do_not_explain_of_its_time_holds_for_both_sides():
    one = offer("a", (100, 10), (20, 10))
    routing = choose([one], step(one), graph=True)
    found = [forecast(step(one), routing, whole_us=whole_us) for whole_us in (100, 990, 1000, 1600)]
    assert found == pytest.approx([980 / 180, 990 / 190, 5, 2])
