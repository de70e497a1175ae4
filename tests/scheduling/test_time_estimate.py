"""The time left that a sweep shows, on a made-up clock."""

from collections import Counter

import pytest

from harness.helpers import vectors
from orchestrator.cli.progress import Display
from orchestrator.scheduling.time_estimate import TimeLeft

SLOW, QUICK = vectors("convolution", range(1, 21)), vectors("neg", range(1, 101))


def after(cases, seconds_each, clock_s=1000.0):
    left = TimeLeft(SLOW + QUICK, clock_s)
    for case in cases:
        clock_s += seconds_each[case.family]
        left.finish([case.id], clock_s)
    return left.seconds()


def test_the_pace_of_convolutions_is_not_taken_for_that_of_the_rest():
    assert after(SLOW[:10], {"convolution": 5}) == pytest.approx(10 * 5 + 100 * 1)


@pytest.mark.parametrize("convolution_s", [0, 0.5, 5, 60])
def test_once_the_rest_has_begun_its_own_pace_counts(convolution_s):
    assert after(SLOW + QUICK[:10], {"convolution": convolution_s, "pointwise": 2}) == pytest.approx(90 * 2)


def test_one_slow_first_call_does_not_set_the_pace_of_the_rest():
    truth_s = 99 * 1
    assert truth_s < after(SLOW + QUICK[:1], {"convolution": 5, "pointwise": 5}) < 2 * truth_s


def test_workers_that_answer_at_once_share_the_time():
    left = TimeLeft(QUICK, 0)
    for start in range(0, 40, 10):
        left.finish([case.id for case in QUICK[start : start + 10]], 4)
    assert left.seconds() == pytest.approx(6)


def test_a_second_row_for_a_case_changes_nothing():
    left = TimeLeft(QUICK, 0)
    left.finish([QUICK[0].id], 1)
    left.finish([QUICK[0].id], 1.5)
    left.finish([QUICK[1].id], 2)
    assert left.seconds() == pytest.approx(98)


@pytest.mark.parametrize("done", [[], SLOW + QUICK])
def test_there_is_no_estimate_before_the_first_case_or_after_the_last(done):
    assert after(done, {"convolution": 5, "pointwise": 1}) is None


def test_the_line_of_progress_gives_the_estimate(capsys, monkeypatch):
    monkeypatch.setattr("orchestrator.cli.progress._LINE_EVERY_S", -1)
    display = Display()
    display.start("r1", 120, Counter(passed=20), "1 x CPU worker")
    display.update(Counter(passed=20), None)
    display.update(Counter(passed=29, incorrect=1), 150.4)
    assert capsys.readouterr().err.splitlines() == [
        "Run r1: 100 of 120 cases on 1 x CPU worker",
        "20/120 done, 0 failed",
        "30/120 done, 1 failed, about 0:02:30 left",
    ]
