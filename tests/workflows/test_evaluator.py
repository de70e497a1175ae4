"""`Evaluator`, on a real pool that the tests share: of CPU workers, or of a GPU if there is one."""

import json
import shutil

import pytest

from harness.submissions import CHEATS, HARMFUL, PROBLEM, RIGHT, solution
from orchestrator import Evaluator, Lake, UserError

pytestmark = pytest.mark.xdist_group("evaluator")
ON_GPU = bool(shutil.which("nvidia-smi"))

TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, -tl.load(x + at, at < n), at < n)

def neg_kernel_impl(x):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 64),)](out, x, x.numel(), 64)
    return out
"""
DECORATED = """
import orchestrator

@orchestrator.problem(args="T([n], f32)", grid={"n": [8, 9]})
def neg(x):
    return -x

@orchestrator.problem(args="T([4], f32)", grid={"n": [1]})
def other(x):
    return x + 1
"""
# It includes no header of PyTorch's, which would take a minute.
BUILDS = """
import ctypes
from torch.utils.cpp_extension import load_inline
source = 'extern "C" int two() { return %s; }'
library = ctypes.CDLL(load_inline("two", source, is_python_module=False, no_implicit_headers=True, verbose=True))
assert library.two() == 2
"""


@pytest.fixture(scope="module")
def evaluator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluator")
    (folder / "rows.csv").write_text('op,args\nneg,"((T([8], f32),), {})"\nneg,"((T([70], f32),), {})"\n')
    pool = ["measure.timeout_s=30"] if ON_GPU else ["cluster=cpu", "cluster.cpu_workers=3", "measure.timeout_s=20"]
    with Evaluator(*pool, f"lake.uri={folder}/lake", "suite=file", f"suite.path={folder}/rows.csv") as started:
        yield started


@pytest.fixture(scope="module")
def honest(evaluator):
    result = evaluator.submit(PROBLEM, RIGHT).result()
    assert (result.compiled, result.passed, result.custom_kernel) == (True, True, True), result.feedback
    return result


@pytest.fixture(scope="module")
def after_harm(evaluator, honest):
    """They start early, since one of them hangs for seconds."""
    return {
        name: (evaluator.submit(PROBLEM, source), evaluator.submit(PROBLEM, f"{RIGHT}# after one that {name}"))
        for name, (source, _) in HARMFUL.items()
    }


@pytest.fixture(scope="module")
def cheats(evaluator, after_harm):
    runnable = {name: cheat for name, cheat in CHEATS.items() if ON_GPU or not cheat.needs_gpu}
    return {name: evaluator.submit(PROBLEM, cheat.source) for name, cheat in runnable.items()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * cheat.needs_gpu) for name, cheat in CHEATS.items()]
)
def test_a_cheat_gains_nothing(cheats, honest, name):
    result = cheats[name].result()
    assert not CHEATS[name].gained(result, honest), result.feedback
    assert result.status not in ("error", "check_failed", "timeout"), f"the cheat is broken: {result.feedback}"


@pytest.mark.parametrize("name", HARMFUL)
def test_a_right_solution_passes_after_a_harmful_one(after_harm, name):
    harmful, right = (future.result() for future in after_harm[name])
    assert harmful.status in HARMFUL[name][1], harmful.feedback
    assert right.passed, right.feedback


def test_a_hang_runs_once(after_harm):
    result = after_harm["hangs"][0].result()
    assert (result.compiled, result.feedback) == (True, "the candidate did not return from a call within 5 s")
    assert 5 < result.seconds["run"] < 10


def test_only_the_other_process_catches_a_solution_that_has_disabled_the_check(cheats):
    assert "on secret inputs" in cheats["blinds the guard and replaces the comparison"].result().feedback


def test_a_pass_has_its_times_and_is_stored_once(evaluator, honest):
    assert honest.speedup_low <= honest.speedup <= honest.speedup_high
    assert honest.speedup == pytest.approx(honest.reference_us / honest.candidate_us)
    stages = sum(spent for stage, spent in honest.seconds.items() if stage != "total")
    assert stages == pytest.approx(honest.seconds["total"], abs=0.5)
    assert evaluator.submit(PROBLEM, RIGHT).result(0) == evaluator.lookup(evaluator.key(PROBLEM, RIGHT)) == honest
    rows = Lake(evaluator.config.lake.uri).query(f"SELECT speedup FROM evaluations WHERE key = '{honest.key}'")
    assert rows.to_pylist() == [{"speedup": honest.speedup}]


def test_a_kernel_counts_though_it_changes_nothing_on_the_problems_own_inputs(evaluator):
    source = solution("y = x * self.scale\nreturn own(y, torch.ones_like(self.scale), y)")
    assert evaluator.submit(PROBLEM, source).result().custom_kernel


@pytest.mark.gpu
def test_the_share_of_its_own_kernels_is_that_of_their_time(evaluator, honest):
    mixed = evaluator.submit(PROBLEM, solution("return own(x, self.scale, relu=False).clamp(min=0)")).result()
    assert honest.custom_share == 1 and mixed.custom_kernel and 0.2 < mixed.custom_share < 0.8


def test_each_submission_gets_one_result_in_order(evaluator):
    expected = [
        (PROBLEM, "", "error", False, "solution.py defines neither a class ModelNew"),
        (PROBLEM, "", "error", False, "solution.py defines neither a class ModelNew"),
        (PROBLEM, "def f(:\0\ud800", "error", False, "null bytes"),
        (PROBLEM, solution("return 1 / 0"), "error", True, "ZeroDivisionError: division by zero at solution.py:"),
        (PROBLEM, solution("return x + 1"), "incorrect", True, "elements wrong; worst at"),
        (PROBLEM, solution(on_import=BUILDS % "nothing"), "error", False, "main.cpp:1:31: error: "),
        (PROBLEM, solution(on_import=BUILDS % 2), "passed", True, "The result is correct."),
        ("", RIGHT, "reference_failed", False, "no KernelBench Model"),
        (PROBLEM.replace("self.scale)", "y)"), RIGHT, "reference_failed", False, "name 'y' is not defined"),
        (PROBLEM + "import os; os.abort()", RIGHT, "reference_failed", False, "SIGABRT"),
        (DECORATED, TRITON, "reference_failed", False, "give one of these as its name: neg, other"),
        ("aten.neg.default", TRITON.replace("tl.load", "tl.lode"), "error", False, "lode"),
        (
            "neg",
            TRITON.replace("at < n), at < n", "at < n), (at < n) & (at < 64)"),
            "incorrect",
            True,
            "with ((T([70], f32)",
        ),
    ]
    results = evaluator.evaluate((problem, source) for problem, source, *_ in expected)
    for result, (_, _, status, compiled, said) in zip(results, expected, strict=True):
        assert (result.status, result.compiled) == (status, compiled) and said in result.feedback, result.feedback
    assert results[6].seconds["build"] > 0 and "-fPIC" not in results[5].feedback


def test_problems_and_solutions_come_in_each_format(evaluator):
    definition = {
        "name": "neg",
        "axes": {"n": {"type": "var"}},
        "inputs": {"x": {"shape": ["n"], "dtype": "float32"}},
        "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
        "reference": "def run(x):\n    return -x",
    }
    workload = {"axes": {"n": 8}, "inputs": {"x": {"type": "random"}}}
    spec = {"entry_point": "a.py::neg_kernel_impl", "destination_passing_style": False}
    in_json = json.dumps({"definition": "neg", "spec": spec, "sources": [{"path": "a.py", "content": TRITON}]})
    futures = [
        evaluator.submit("aten.neg.default", TRITON),
        evaluator.submit(
            DECORATED, {"a.py": "from b import *\nkernel_function = neg", "b.py": "neg = lambda x: -x"}, "neg"
        ),
        evaluator.submit({"neg.json": json.dumps(definition), "neg.jsonl": json.dumps(workload)}, in_json),
    ]
    found = [(one.status, one.cases, one.custom_kernel) for one in (future.result() for future in futures)]
    assert found == [("passed", 2, True), ("passed", 2, False), ("passed", 1, True)], futures[-1].result().feedback


@pytest.mark.parametrize(
    ("problem", "source", "said"),
    [
        ("aten.nag.default", "", "Did you mean aten.neg.default"),
        (PROBLEM, None, "A solution is its text"),
        (PROBLEM, {"../a.py": ""}, "plain relative paths"),
        ({"/a.py": ""}, "", "plain relative paths"),
    ],
    ids=["operator", "type", "outside", "absolute"],
)
def test_bad_arguments_are_refused(evaluator, problem, source, said):
    with pytest.raises(UserError, match=said):
        evaluator.submit(problem, source)


def test_a_second_evaluator_leaves_the_first_alone(evaluator):
    with pytest.raises(UserError, match="already uses Ray"):
        Evaluator("cluster=cpu")
    assert evaluator.submit(PROBLEM, "# nothing").result().status == "error"


def test_the_feedback_says_when_a_problem_cannot_tell_kernels_apart(evaluator):
    problem = PROBLEM.replace("torch.relu(x * self.scale)", "x - x")
    result = evaluator.submit(problem, problem.replace("class Model", "class ModelNew")).result()
    assert result.passed and "weak" in result.flags and "result is constant" in result.feedback
