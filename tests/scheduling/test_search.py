"""The search of `tune`, on simulated kernels."""

import itertools
import json
import math
import random
from collections import Counter, deque

import pytest

from orchestrator.config import TuneConfig
from orchestrator.records import Case, Measurement, SearchSpace, Stage, Status
from orchestrator.scheduling.search import Search, key_of

SIZES = [2**power for power in range(4, 10)]


def bowl(size, setting):
    """The best `a` grows with the size. The best of the others is 2."""
    ideal = dict.fromkeys(setting, 2) | {"a": math.log2(size) - 4}
    return 10 * math.prod(1 + 0.02 * (value - ideal[name]) ** 2 for name, value in setting.items())


def simulate(
    names="abc",
    outcome=lambda size, setting, stage: None,
    noise=0.0,
    stop_after=math.inf,
    stored=None,
    is_listed=False,
    **kw,
):
    """Eight processes answer in turn. `outcome` may give a time or a status in place of the bowl's."""
    search = Search([Case(str(size), "op", "", "") for size in SIZES], TuneConfig(**kw))
    search.stored, axes = stored or {}, [[{name: value} for value in range(6)] for name in names]
    if is_listed:  # As an autotuner's configs are.
        axes = [[{name: one[name] for one in options for name in one} for options in itertools.product(*axes)]]
    running, log, rng = deque(), [], random.Random(1)
    while not search.is_done:
        while len(running) < 8 and (found := search.assign()):
            running.append(found)
        if not running:
            continue
        one, trial = running.popleft()
        size = int(one.case.id)
        if trial.stage is Stage.LIST:
            search.finish(one, trial, Measurement(one.case), SearchSpace(axes, None, (("x", (size,), ""),)))
            continue
        result = outcome(size, trial.setting, trial.stage) or bowl(size, trial.setting) * rng.gauss(1, noise)
        row = Measurement(one.case, **{"status" if isinstance(result, Status) else "candidate_us": result})
        search.finish(one, trial, row)
        log.append((size, trial, row))
        if len(log) == stop_after:
            search.stop_screening()
    return search, log


def regrets(search, attribute="best"):
    return [bowl(int(one.case.id), json.loads(getattr(one, attribute))) / 10 for one in search.cases]


def test_a_small_space_is_screened_whole_and_no_trial_is_made_twice():
    search, log = simulate()
    assert regrets(search) == [1] * 6
    assert Counter(size for size, trial, _ in log if trial.stage is Stage.SCREEN) == dict.fromkeys(SIZES, 216)
    assert len({(size, trial.stage, key_of(trial.setting)) for size, trial, _ in log}) == len(log)
    dropped = [row.candidate_us > trial.cutoff_us for _, trial, row in log if trial.stage is Stage.SCREEN]
    assert 0.3 < sum(dropped) / len(dropped) < 1


def test_a_large_space_is_searched_with_few_builds():
    search, log = simulate("abcdefg", noise=0.003, trials=250)
    assert max(regrets(search)) <= 1.021
    assert len({key_of(trial.setting) for _, trial, _ in log}) < 4 * 250  # Of 279,936, for six cases.


def test_a_long_list_of_configs_is_searched_by_their_parameters():
    assert max(regrets(simulate("abcd", is_listed=True, trials=100)[0])) <= 1.021


def test_each_case_has_passed_the_check_with_a_config_that_others_share():
    search, _ = simulate()
    assert len({one.shipped for one in search.cases}) == 2 and max(regrets(search, "shipped")) <= 1.03
    assert all(one.rows[Stage.CHECK][one.shipped].status is Status.PASSED for one in search.cases)
    assert len({one.shipped for one in simulate(within_pct=0)[0].cases}) == 6


@pytest.mark.parametrize(("names", "trials"), [("abc", 1000), ("abcde", 300)])
def test_wrong_settings_neither_win_nor_lead_the_search_astray(names, trials):
    def outcome(size, setting, stage):
        if setting["b"] == 5:
            return 1.0 if stage is Stage.SCREEN else Status.INCORRECT
        return None

    assert max(regrets(simulate(names, outcome, trials=trials)[0])) <= 1.021


def test_a_winner_that_fails_when_measured_again_gives_way():
    def outcome(size, setting, stage):
        return Status.INCORRECT if stage is Stage.CONFIRM and bowl(size, setting) == 10 else None

    search, _ = simulate(outcome=outcome)
    assert regrets(search) == pytest.approx([1.02] * 6) and min(regrets(search, "shipped")) > 1


def test_the_reported_time_is_not_the_luckiest():
    rng = random.Random(0)
    search, _ = simulate(outcome=lambda *_: rng.gauss(10, 0.2))
    chosen, reported = ([one.time_us(stage, one.best) for one in search.cases] for stage in list(Stage)[2:])
    assert sum(chosen) / 6 < 9.85 < sum(reported) / 6


def test_a_setting_that_only_ever_hangs_is_given_up():
    search, log = simulate(outcome=lambda _, setting, __: Status.TIMEOUT if set(setting.values()) == {5} else None)
    assert 2 <= sum(row.status is Status.TIMEOUT for *_, row in log) <= 3 and regrets(search) == [1] * 6


def test_with_no_setting_that_passes_there_is_no_winner():
    search, _ = simulate("a", lambda _, __, stage: None if stage is Stage.SCREEN else Status.INCORRECT)
    assert {(one.best, one.shipped) for one in search.cases} == {(None, None)}


def test_a_budget_leaves_every_case_a_winner_and_a_later_search_goes_on_from_there():
    search, first = simulate(stop_after=120)
    assert all(one.shipped and 16 <= len(one.rows[Stage.SCREEN]) < 30 for one in search.cases)
    stored = {one.case.id: {} for one in search.cases}
    for size, trial, row in first:
        stored[str(size)][trial.stage, key_of(trial.setting)] = row
    search, second = simulate(stored=stored)
    assert regrets(search) == [1] * 6
    assert sum(trial.stage is Stage.SCREEN for _, trial, _ in first + second) == 6 * 216
