"""A few of the histories in harness/histories.py. benchmarks/nightly/histories.py plays thousands."""

import pytest

from harness.histories import History, tables_in_memory


@pytest.mark.parametrize("seed", range(2))
def test_the_rule_holds_on_a_lake_of_parquet_files(tmp_path, seed):
    assert History(tmp_path, seed).play()["verdicts that had to be False"]


def test_a_failure_or_a_slowdown_alarms_until_it_is_fixed_or_accepted(tmp_path):
    alarms = 0
    for seed in range(20):
        with tables_in_memory():
            alarms += History(tmp_path / str(seed), seed).play()["verdicts that had to be True"]
    assert alarms > 20
