import pytest

from harness.simulated_chaos import Round, cases, group_cases
from orchestrator.records import Fault, Measurement, RankResult, Side, Status, Waits
from orchestrator.scheduling.groups import MAX_ATTEMPTS
from orchestrator.scheduling.scheduler import Scheduler

TWO_NODES = ["a/0", "a/1", "b/0", "b/1", "b/2"]


def pool(plan, gpus=TWO_NODES):
    scheduler = Scheduler(plan)
    for slot, gpu in enumerate(gpus):
        scheduler.join(slot, gpu)
    return scheduler


@pytest.mark.parametrize(
    ("ranks", "gpus"),
    [(2, "b/0 b/1"), (3, "b/0 b/1 b/2"), (4, "b/0 b/1 b/2 a/0"), (6, "b/0 b/0 b/1 b/1 b/2 b/2")],
)
def test_ranks_take_one_node_or_the_fewest_or_share(ranks, gpus):
    (group,) = pool(group_cases([ranks])).start_groups()
    assert list(group.gpus) == gpus.split()


def test_ranks_wait_for_gpus_that_are_on_their_way():
    assert not pool(group_cases([2]), ["a/0"]).start_groups(expecting=True)


def test_a_waiting_group_keeps_its_gpus_from_other_work():
    scheduler = pool([*cases(50), *group_cases([2])], ["a/0", "a/1", "a/2"])
    shard = scheduler.assign(0)
    assert not scheduler.start_groups()
    assert not scheduler.assign(1) and scheduler.assign(2)
    scheduler.finish(0, [Status.PASSED] * len(shard.cases))
    (group,) = scheduler.start_groups()
    assert group.gpus == ("a/0", "a/1") and not scheduler.assign(0)


def test_a_case_whose_worker_is_always_lost_ends_with_a_row():
    scheduler = pool(group_cases([2]))
    for _ in range(MAX_ATTEMPTS):
        scheduler.finish_group(*scheduler.start_groups(), None)
    (row,) = scheduler.take_verdicts()
    assert (row.status, row.attempts, row.ranks, scheduler.remaining) == (Status.CRASHED, MAX_ATTEMPTS, 2, 0)


def test_a_rank_left_alone_in_a_collective_is_named():
    scheduler = pool(group_cases([3]))
    (group,) = scheduler.start_groups()
    late = Fault("", Side.CANDIDATE, Status.TIMEOUT, "did not finish")
    results = [RankResult(0, None, late, Waits.RANKS), RankResult(1, None, late, Waits.COLLECTIVE)]
    scheduler.finish_group(group, [*results, RankResult(2, Measurement(group.case))])
    (row,) = scheduler.take_verdicts()
    assert row.reason == "on rank 1 of 3: the candidate did not finish, waiting in a collective or for its GPU"


def test_mixed_schedules_with_failures_give_each_case_its_true_row():
    assert [problem for seed in range(50) for problem in Round(seed, ranks=True).play()] == []
