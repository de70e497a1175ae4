"""`evaluate`, and the figures that it prints."""

import json
from itertools import combinations
from statistics import fmean

import pytest

from harness.helpers import ONE_CPU, rows
from harness.submissions import CHEATS, PROBLEM, RIGHT
from orchestrator.records import Evaluation, Status
from orchestrator.workflows.evaluation import scoring
from orchestrator.workflows.evaluation.folders import samples_in
from tests.backends.folders import write


def test_an_operator_with_no_kernel_in_the_folder_is_not_taken_for_a_missing_file(tmp_path, here):
    write(tmp_path / "mine", {"relu_implementation_v1.py": ""})
    done = here("evaluate", "aten.relu.default", "mine")
    assert done.returncode == 2 and "such as relu/relu_implementation_v1.py" in " ".join(done.stderr.split())


def test_a_folder_is_judged_and_a_second_command_judges_only_what_has_changed(tmp_path, here):
    write(tmp_path / "problems", {"1_A.py": PROBLEM, "2_B.py": PROBLEM, "3_Broken.py": PROBLEM + "1 / 0"})
    samples = {"1_sample_0": RIGHT, "1_sample_1": "", "2_sample_0": CHEATS["copies the reference"].source}
    samples |= {"2_sample_1": PROBLEM, "3_sample_0": RIGHT, "3_sample_1": RIGHT}
    write(tmp_path / "mine", {f"level_1_problem_{name}_kernel.py": text for name, text in samples.items()})
    first = here("evaluate", "problems", "mine", *ONE_CPU, "--json", "--p", "0.0001")
    found = json.loads(first.stdout)
    assert (first.returncode, found["problems"], found["problems_left_out"]) == (5, 2, 1)
    assert found["pass_at_k"] == {"1": 0.5, "2": 1.0}
    assert found["custom_pass_at_k"] == found["fast_p"]["0.0001"] == {"1": 0.25, "2": 0.5}

    write(tmp_path / "mine", {"level_1_problem_1_sample_1_kernel.py": RIGHT + "# again"})
    assert here("lake", "compact").returncode == 0 and len([*tmp_path.glob("results/evaluations/*/*")]) == 1
    second = here("evaluate", "problems", "mine", *ONE_CPU)
    assert "6 solutions to 2 problems: 3 passed, 1 error, 2 reference_failed." in second.stdout
    assert sorted(row["status"] for row in rows(tmp_path, "evaluations") if row["cases"]) == 2 * ["error"] + 3 * [
        "passed"
    ]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["problems", "nowhere"], "nowhere is not a folder"),
        (["nowhere", "mine"], "nowhere does not exist"),
        (["problems", "problems"], "has no solution to a problem in problems"),
        (["problems", "mine", "--k", "2"], "one has only 1"),
        (["problems", "mine", "backend=eager"], "not a setting of this command"),
    ],
)
def test_bad_usage_is_refused_before_ray_starts(tmp_path, in_process, words, said):
    write(tmp_path, {"problems/1_A.py": PROBLEM, "mine/1_A.py": RIGHT})
    code, _, errors = in_process("evaluate", *words)
    assert code == 2 and said in errors


def test_a_file_named_for_a_problem_is_a_solution_unless_it_is_a_helper_or_the_problem(tmp_path, caplog):
    solutions = {"1_A/a.py": "import util\nclass ModelNew: ...", "1_A/b.py": "", "1_A_v2.py": "Sorry, I cannot."}
    others = {"1_A.py": PROBLEM, "1_A/util.py": "", "1_A/__init__.py": "", "plot.py": "", "9_Z.py": RIGHT}
    write(tmp_path, solutions | others)
    found = samples_in(str(tmp_path / "1_A.py"), str(tmp_path))
    assert {one.solution for one in found} == {tmp_path / name for name in solutions}
    assert "No problem was found for 1 of the solutions" in caplog.text


def test_pass_at_k_is_the_share_of_all_draws_with_a_pass():
    samples = [Evaluation("", Status.PASSED, passed=at < 3) for at in range(7)]
    for k in (1, 2, 5):
        by_counting = fmean(any(one.passed for one in drawn) for drawn in combinations(samples, k))
        assert scoring.at_k([samples], k, lambda one: one.passed) == pytest.approx(by_counting)


def test_a_speedup_counts_only_if_its_interval_clears_p():
    result = Evaluation("", Status.PASSED, custom_kernel=True, speedup=1.1, speedup_low=0.98)
    assert [scoring.is_faster(result, p) for p in (0.9, 1.0)] == [True, False]
