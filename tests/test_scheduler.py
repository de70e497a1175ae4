"""The scheduler and its shards, under any order of events."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.records import Case, Fault, Side, Status
from orchestrator.scheduler import GIVE_UP_AFTER, RETIRE_AFTER, UNEXPLAINED_DEATHS, Restart, Scheduler
from orchestrator.sharding import MAX_SHARD, Backlog


def cases(*counts):
    return [Case(f"c{op}-{n}", f"op{op}", "", "pointwise") for op, count in enumerate(counts) for n in range(count)]


@settings(derandomize=True, deadline=None)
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


def play(plan, workers, random, fault_of, upsets=0.0):
    """Drives a scheduler to the end. `fault_of(case, gpu, earlier)` says what kills a worker that ran `earlier`."""
    scheduler, rows, deaths = Scheduler(plan), {}, 0
    running, history, away = {}, {}, set(range(workers))
    for _ in range(200_000):
        if not scheduler.remaining:
            assert sorted(rows) == sorted(case.id for case in plan)
            return rows, deaths, scheduler
        for slot in [slot for slot in sorted(away) if random.random() < 0.5]:
            away.remove(slot)
            if f"gpu{slot}" not in scheduler.bad_gpus:
                history[slot] = []
                scheduler.join(slot, f"gpu{slot}")
        for slot in scheduler.idle():
            if f"gpu{slot}" in scheduler.bad_gpus:
                scheduler.leave(slot)
            elif isinstance(shard := scheduler.assign(slot, expecting=bool(away)), Restart):
                away.add(slot)
            elif shard:
                running[slot] = shard.cases
        if running:
            slot = random.choice(sorted(running))
            shard, done, fault = running.pop(slot), [], None
            for case in shard[: random.randint(1, len(shard))]:
                if fault := fault_of(case, slot, history[slot]):
                    break
                done.append(case.id)
                history[slot].append(case.id)
            if random.random() < upsets:  # its node is lost
                scheduler.leave(slot)
                away.add(slot)
            else:
                done = [] if fault and random.random() < 0.5 else done  # a crash takes the finished rows with it
                scheduler.finish(slot, done, fault)
                assert not rows.keys() & done
                rows |= dict.fromkeys(done, Status.PASSED)
                if fault:
                    deaths += 1
                    away.add(slot)
        for verdict in scheduler.take_verdicts():
            assert verdict.case.id not in rows
            rows[verdict.case.id] = verdict.status
    raise AssertionError("the scheduler never finished")


def crash(case, side=Side.CANDIDATE, explained=True):
    return Fault(case.id, side, Status.CRASHED, "crashed", explained)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 8), st.randoms(use_true_random=True))
def test_each_case_ends_once_and_only_the_guilty_are_blamed(counts, workers, random):
    plan = cases(*counts)
    guilty = {case.id: random.choice(list(Side)) for case in plan if random.random() < 0.08}
    poisonous = {case.id for case in plan if random.random() < 0.05}  # passes, and kills whatever runs next

    def fault_of(case, gpu, earlier):
        if case.id in guilty:
            return crash(case, guilty[case.id], explained=len(case.id) % 2)
        return crash(case) if earlier and earlier[-1] in poisonous else None

    rows, _, scheduler = play(plan, workers, random, fault_of, upsets=0.1)
    assert not scheduler.bad_gpus
    for case in plan:
        truth = {None: Status.PASSED, Side.CANDIDATE: Status.CRASHED, Side.REFERENCE: Status.REFERENCE_FAILED}
        hopeless = sum(other.op == case.op and other.id in guilty for other in plan) >= GIVE_UP_AFTER
        assert rows[case.id] == truth[guilty.get(case.id)] or (hopeless and rows[case.id] == Status.SKIPPED)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 8), st.randoms(use_true_random=True))
def test_an_operator_that_always_crashes_costs_a_bounded_number_of_workers(workers, random):
    rows, deaths, _ = play(cases(2000, 30), workers, random, lambda case, *_: case.op == "op0" and crash(case))
    assert deaths <= UNEXPLAINED_DEATHS * (GIVE_UP_AFTER + workers)
    assert Counter(rows.values())[Status.PASSED] == 30


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(2, 8), st.randoms(use_true_random=True))
def test_a_gpu_that_fails_with_eager_is_retired_and_no_case_is_blamed(workers, random):
    rows, deaths, scheduler = play(
        cases(4000), workers, random, lambda case, gpu, _: not gpu and crash(case, Side.REFERENCE)
    )
    assert (set(rows.values()), scheduler.bad_gpus, deaths) == ({Status.PASSED}, {"gpu0"}, RETIRE_AFTER)
