import pytest

from orchestrator import suites
from orchestrator.config import OperatorsConfig, SuiteConfig


def sample(**filters):
    return suites.load(SuiteConfig(), OperatorsConfig(**filters))


def test_the_sample_has_380_cases_that_remember_their_rows():
    plan = sample()
    assert (len(plan.rows), len(plan.cases), sum(case.calls for case in plan.cases)) == (500, 380, 500)
    busiest = max(plan.cases, key=lambda case: case.calls)
    assert set(busiest.models) == {row.model for row in plan.rows if row.case_id == busiest.id}
    assert len(busiest.models) > 1


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ({"family": "softmax"}, 50),
        ({"include": ["_softmax"]}, 6),
        ({"include": ["aten._softmax.default", "threshold*"]}, 92),
        ({"family": "softmax", "exclude": ["*backward*"]}, 14),
        ({"top": 2}, 18),
    ],
)
def test_filters_select(filters, count):
    assert len(sample(**filters).cases) == count


def test_top_keeps_the_largest():
    (largest,) = sample(include=["_log_softmax_backward_data"], top=1).cases
    assert "[8192, 50265]" in largest.args
    assert sample(cases=[largest.id]).cases == [largest]


def test_a_model_filter_counts_only_that_models_calls():
    plan = sample(models=["fambench_dlrm"])
    assert {model for case in plan.cases for model in case.models} == {"TorchBench/fambench_dlrm"}
