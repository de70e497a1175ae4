from collections import Counter

from orchestrator import notation, suites
from orchestrator.backends.eager import EagerBackend
from orchestrator.config import MeasureConfig, OperatorsConfig, SuiteConfig
from orchestrator.engine.runner import CaseRunner
from orchestrator.suites.selection import input_bytes


def edge(**filters):
    return suites.load(SuiteConfig("edge"), OperatorsConfig(**filters)).cases


def test_each_kind_of_edge_is_derived():
    first = {case.models[0]: notation.parse(case.args)[0][0] for case in edge(include=["threshold_backward"])}
    assert (first["edge/bf16"].dtype, first["edge/f32"].dtype, first["edge/unaligned"].offset) == ("bf16", "f32", 1)
    assert all(size % 2 for size in first["edge/odd"].shape)
    assert first["edge/tiny"].numel < 200
    assert first["edge/transposed"].stride[0] == 1
    assert first["edge/gaps"].span > 2 * first["edge/gaps"].numel
    assert first["edge/huge"].numel > 2**31


def test_an_edge_case_keeps_its_id_whatever_else_is_selected():
    (one, *_) = edge(include=["_softmax"])
    assert edge(cases=[one.id]) == [one]


def test_eager_can_run_them():
    runner = CaseRunner(EagerBackend, "cpu", MeasureConfig(timing=False))
    small = [case for case in edge() if input_bytes(case.args) < 2**20 and case.models != ("edge/huge",)]
    assert Counter(runner.measure(case).status for case in small) == {"passed": len(small)}
    assert len(small) > 50
