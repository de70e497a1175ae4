"""A lake whose earlier runs have an older method version."""

import pytest

from harness.helpers import case
from orchestrator.lake import lookup, schema
from orchestrator.records import METHOD_VERSION
from orchestrator.workflows import sweep
from tests.dispatch.runs import Runs, X, first

CAUSE = f"method version {METHOD_VERSION - 1} against {METHOD_VERSION}"


@pytest.mark.parametrize("baseline", ["baseline=latest", "baseline=accepted"])
def test_the_first_sweep_exits_4_with_the_cause_and_is_the_baseline_of_a_new_series(scripted, baseline):
    with pytest.MonkeyPatch.context() as patch:
        for module in (lookup, schema, sweep):
            patch.setattr(module, "METHOD_VERSION", METHOD_VERSION - 1)
        assert [scripted.sweep(baseline)[0] for _ in range(2)] == [4, 0]
    scripted.write(neg=2.0)
    code, out, _ = scripted.sweep(baseline)
    assert (code, CAUSE in out, scripted.sweep(baseline)[0]) == (4, True, 0)
    assert scripted.command("history")[1].count("0 steps in 2 runs") == 2
    scripted.write(neg=4.0)
    assert scripted.sweep(baseline)[0] == 6


def test_apply_still_takes_an_older_run(tmp_path):
    runs = Runs(tmp_path, "cpu")
    runs.add([case("relu", X)], method_version=METHOD_VERSION - 1)
    with runs.apply():
        assert first(runs.ones().relu()) == 7
