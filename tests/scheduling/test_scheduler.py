"""The scheduler and its shards, under any order of events."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.simulated_chaos import Round, Simulation, cases, crash
from orchestrator.records import Case, Fault, Side, Status
from orchestrator.scheduling.order_triage import EarlierFailure
from orchestrator.scheduling.scheduler import GIVE_UP_AFTER, RETIRE_AFTER, Restart, Scheduler
from orchestrator.sharding import MAX_SHARD, Backlog

POOLS = pytest.mark.parametrize("workers", [1, 2, 8])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 900), max_size=6), st.integers(1, 64), st.randoms(use_true_random=True))
def test_shards_hold_each_case_once_and_one_operator_each(counts, workers, random):
    backlog, taken = Backlog(cases(*counts)), []
    while left := len(backlog):
        shard = backlog.take(workers)
        assert 1 <= len(shard) <= min(MAX_SHARD, max(workers / 4, left / workers + 1), sum(counts) / workers + 1)
        assert len({case.op for case in shard}) == 1
        done = random.randint(1, len(shard))
        backlog.put_back(shard[done:])
        taken += shard[:done]
    assert Counter(taken) == Counter(cases(*counts))
    assert backlog.take(workers) == []


def test_slow_operators_go_first():
    slow = Case("c", "aten.convolution.default", "", "convolution")
    assert Backlog([*cases(50), slow]).take(1) == [slow]


def test_a_worker_keeps_to_its_operator_then_takes_one_that_nobody_is_on_then_helps_with_the_most_work():
    def taken(last_op, busy_ops):
        return Backlog(cases(0, 10, 30, 20)).take(4, last_op, busy_ops)[0].op

    everyone = {"op1", "op2", "op3"}
    assert [taken("op3", everyone), taken(None, set()), taken("op0", {"op1"})] == ["op3", "op1", "op3"]
    assert taken(None, everyone) == "op2"
    slow = Case("c", "aten._cudnn_rnn.default", "", "sequence")
    assert Backlog([*cases(30), slow]).take(4, None, {"op0", slow.op}) == [slow]


def test_gpus_share_an_operator_and_the_processes_of_one_gpu_do_not():
    scheduler = Scheduler(cases(40, 50))
    for slot in range(4):
        scheduler.join(slot, f"gpu{slot // 2}")
    assert [scheduler.assign(slot).cases[0].op for slot in range(4)] == ["op0", "op1"] * 2


def test_a_worker_is_replaced_before_it_gets_another_candidate_and_only_then():
    scheduler = Scheduler(cases(1, 1, 1), candidate_of={"op0": "a", "op1": "a", "op2": "b"}.get)
    scheduler.join(0, "gpu0")
    for op in ("op0", "op1"):
        assert scheduler.assign(0).cases[0].op == op
        scheduler.finish(0, [Status.PASSED])
    assert isinstance(scheduler.assign(0), Restart) and 0 not in scheduler
    scheduler.join(0, "gpu0")
    assert scheduler.assign(0).cases[0].op == "op2"


def test_the_hang_of_a_problems_solution_is_not_run_again():
    (case,) = cases(1)
    scheduler = Scheduler([case], candidate_of=lambda op: op)
    scheduler.join(0, "gpu0"), scheduler.assign(0)
    scheduler.finish(0, [], Fault(case.id, Side.CANDIDATE, Status.TIMEOUT, "hung"))
    assert [row.status for row in scheduler.take_verdicts()] == [Status.TIMEOUT] and not scheduler.remaining


def test_a_failure_is_replayed_after_its_own_candidates_cases_only():
    other, own, failed = cases(1, 1, 1)
    failure = EarlierFailure(failed, Status.INCORRECT, "wrong", [own, other, failed], 2)
    scheduler = Scheduler([failed], [failure], {"op0": "a", "op1": "b", "op2": "b"}.get)
    scheduler.join(0, "gpu0"), scheduler.assign(0), scheduler.finish(0, [Status.PASSED])
    scheduler.join(1, "gpu0")
    assert scheduler.assign(1).cases == [own, failed]


def plays(plan, workers, fault_of, **options):
    return (Simulation(plan, workers, random.Random(seed), fault_of, **options).run() for seed in range(8))


def failures(played):
    return [row for row in played.rows.values() if row.status not in (Status.PASSED, Status.SKIPPED)]


def test_each_case_ends_once_and_only_the_guilty_are_blamed():
    assert {seed: problems for seed in (*range(150), 3508, 3539, 4808, 6101) if (problems := Round(seed).play())} == {}


@POOLS
def test_signals_frozen_workers_and_lost_nodes_blame_nobody(workers):
    for played in plays(cases(200, 30), workers, lambda *_: None, upsets=4):
        assert ({row.status for row in played.rows.values()}, played.scheduler.bad_gpus) == ({Status.PASSED}, set())


@POOLS
@pytest.mark.parametrize(
    ("status", "explained"), [(Status.CRASHED, True), (Status.CRASHED, False), (Status.TIMEOUT, True)]
)
def test_a_kernel_that_kills_or_hangs_every_fifth_time_fails(workers, status, explained):
    def fault_of(case, process, with_candidate):
        fifth = with_candidate and case.op == "op1" and sum(one.op == "op1" for one in process.kernels) == 4
        return fifth and Fault(case.id, Side.CANDIDATE, status, "died", explained)

    for played in plays(cases(10, 80, 90), workers, fault_of):
        assert {(row.case.op, row.status, *row.flags) for row in failures(played)} == {("op1", status, "intermittent")}


@POOLS
@pytest.mark.parametrize("side", list(Side))
def test_damage_is_traced_to_its_kernel_among_many_and_retires_no_gpu(workers, side):
    def fault_of(case, process, _):
        return case.op == "op9" and any(one.op == "op3" for one in process.kernels) and crash(case, side)

    for played in plays(cases(*[3] * 9, 200), workers, fault_of):
        assert {(row.case.op, row.status) for row in failures(played)} == {("op3", Status.CRASHED)}
        assert all("the kernel of op3 damages its process" in row.reason for row in failures(played))
        assert not played.scheduler.bad_gpus


def test_damage_by_a_kernel_whose_rows_are_all_stored_is_told_by_its_victim():
    def fault_of(case, process, _):
        return case.id == "c1-399" and any(one.op == "op0" for one in process.kernels) and crash(case)

    for played in plays(cases(1, 400), 1, fault_of, ageing=1):
        (row,) = failures(played)
        assert (row.case.id, row.reason.startswith("the kernel of op0 damages")) == ("c1-399", True)


@POOLS
def test_a_candidate_that_kills_eager_within_its_own_case_is_blamed_and_not_eager(workers):
    def fault_of(case, _, with_candidate):
        return with_candidate and case.id == "c0-7" and crash(case, Side.REFERENCE)

    for played in plays(cases(20), workers, fault_of):
        assert [(row.case.id, row.status) for row in failures(played)] == [("c0-7", Status.CRASHED)]


@POOLS
def test_eager_that_dies_now_and_then_is_no_kernels_fault(workers):
    for played in plays(
        cases(80), workers, lambda case, process, _: process.count == 6 and crash(case, Side.REFERENCE)
    ):
        assert {row.status for row in failures(played)} <= {Status.REFERENCE_FAILED}
        assert not played.scheduler.bad_gpus


def test_a_first_compilation_that_overruns_once_is_forgiven():
    def fault_of(case, *_):
        first = case.id == "c0-3" and not cached and not cached.append(case)
        return first and Fault(case.id, Side.CANDIDATE, Status.TIMEOUT, "overran")

    cached = []
    played = next(plays(cases(20), 2, fault_of))
    assert (failures(played), "nobody is blamed" in played.scheduler.notes[0]) == ([], True)


@POOLS
@pytest.mark.parametrize(("explained", "outside", "each"), [(True, False, 2), (False, False, 3), (False, True, 5)])
def test_an_operator_that_always_crashes_costs_a_bounded_number_of_workers(workers, explained, outside, each):
    def fault_of(case, *_):
        return case.op == "op0" and replace(crash(case, explained=explained), outside=outside)

    for played in plays(cases(300, 30), workers, fault_of):
        assert played.deaths <= each * (GIVE_UP_AFTER + 2 * workers)
        assert Counter(row.status for row in played.rows.values())[Status.PASSED] == 30
        assert {row.attempts for row in failures(played)} == {each}


@pytest.mark.parametrize(("workers", "bad"), [(2, 1), (8, 1), (8, 3)])
def test_a_gpu_that_fails_with_eager_is_retired_and_no_case_is_blamed(workers, bad):
    for played in plays(cases(2000), workers, lambda case, on, _: on.gpu < bad and crash(case, Side.REFERENCE)):
        assert {row.status for row in played.rows.values()} == {Status.PASSED}
        assert played.scheduler.bad_gpus == set(played.gpus[:bad])
        assert bad > 1 or played.deaths == 2 * RETIRE_AFTER


@pytest.mark.parametrize(("explained", "rows"), [(True, [Status.CRASHED]), (False, [])])
def test_a_run_that_stops_during_a_triage_keeps_a_crash_and_leaves_a_doubt_to_its_resumption(explained, rows):
    scheduler = Scheduler(cases(9))
    scheduler.join(0, "gpu0")
    scheduler.finish(0, [], crash(scheduler.assign(0).cases[0], explained=explained))
    scheduler.stop()
    assert [row.status for row in scheduler.take_verdicts()] == rows
    assert (scheduler.remaining, len(scheduler.under_triage)) == (9 - len(rows), 1 - len(rows))
