import json

import pytest
import torch

from harness.helpers import measure
from orchestrator import suites
from orchestrator.config import OperatorsConfig, SuiteConfig
from orchestrator.errors import UserError
from orchestrator.operators.problems import files
from orchestrator.operators.problems.naming import axes_of
from orchestrator.suites import problems
from tests.operators.problems.driving import HEAD, cases, measured, problem_file, statuses, write

SCALED = """
FACTOR = 2
def helper(x):
    return x + 1

@orchestrator.problem(grid={"rows": [2, 3], "dtype": ["bf16", torch.float32]}, args="T([rows, 2 * rows], dtype)")
def scaled(x, shift=0.5):
    return FACTOR * helper(x) + shift
"""


def ids(folder, source):
    return {case.id for case in cases(problem_file(folder, source))}


def test_each_point_is_a_case_whose_axes_can_be_read_from_its_row(tmp_path):
    found = cases(problem_file(tmp_path, SCALED))
    assert [axes_of(case.op, case.args) for case in found] == [
        {"rows": rows, "dtype": dtype} for rows in (2, 3) for dtype in ("bf16", "f32")
    ]
    assert (found[0].op, found[0].args[:24]) == ("problem.scaled.forward", "((T([2, 4], bf16), 0.5),")


@pytest.mark.parametrize(("old", "new"), [("= 2", "= 3"), ("x + 1", "x - 1"), ("0.5", "0.25"), ("+ shift", "- shift")])
def test_ids_change_with_all_that_the_reference_uses(tmp_path, old, new):
    assert not ids(tmp_path, SCALED) & ids(tmp_path, SCALED.replace(old, new))


def test_ids_outlast_comments_other_code_a_larger_grid_and_a_move(tmp_path):
    edited = "UNUSED = 1\n" + SCALED.replace("[2, 3]", "[2, 3, 4]").replace(
        "    return F", '    "Doc."  # Why.\n    return F'
    )
    assert ids(tmp_path / "here", SCALED) < ids(tmp_path / "there", edited)


def test_a_helper_module_travels_with_its_problem_and_counts_in_its_ids(tmp_path):
    source = "from parts import f\n@orchestrator.problem(args='T([8], f32)')\ndef outer(x):\n    return f(x)"
    before = ids(write(tmp_path, {"parts.py": "def f(x): return x + 1"}), source)
    assert before != ids(write(tmp_path, {"parts.py": "def f(x): return x + 2"}), source)
    assert statuses(measured(tmp_path / "problems.py", lambda x: x + 2)) == ["passed"]


def test_planning_makes_no_tensor(tmp_path):
    source = """
    TABLE = torch.ones(2**38)
    @orchestrator.problem(inputs=lambda: (torch.randn(2**19, 2**19, device="cuda").t(), torch.zeros(2**38).cuda()))
    def vast(x, y):
        return x
    """
    (case,) = cases(problem_file(tmp_path, source))
    assert case.args.startswith("((T([524288, 524288], f32, stride=(1, 524288)), T([274877906944], f32))")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("args='T([rows], f32)'", "name 'rows' is not defined"),
        ("args='T([-1], f32)'", "none negative"),
        ("args='T([2], f32), 1'", "do not fit wrong(x)"),
        ("args='T([2], f32)', overwrites=['y']", "overwrites names 'y'"),
        ("args='T([2], f32)', tolerance=0.1", "its tolerance is 0.1"),
        ("args='T([2], f32)', grid={'rows': []}", "from 1 to"),
        ("args='T([2], i64)', backward=True", "none of its outputs has a gradient"),
        ("args='T([2], f32)', inputs=lambda: {'x': torch.ones(3)}", "of shape [3], and the case has shape [2]"),
        ("", "it has no arguments"),
    ],
)
def test_a_mistake_in_one_problem_spares_its_neighbour(tmp_path, settings, complaint):
    source = f"@orchestrator.problem({settings})\ndef wrong(x):\n    return -x\n"
    source += "@orchestrator.problem(args='T([2], f32)')\ndef right(x):\n    return -x"
    *_, wrong, right = measured(problem_file(tmp_path, source))
    assert statuses([wrong, right]) == ["reference_failed", "passed"]
    assert complaint in wrong.reason


def test_a_file_that_raises_dies_or_hangs_costs_only_its_own_case(tmp_path, monkeypatch, caplog):
    ends = {"dies": "import os; os._exit(0)", "hangs": "import time; time.sleep(99)", "raises": "print(1); 1 / 0"}
    write(tmp_path, {f"{name}.py": f"{HEAD}{end}  # problem(" for name, end in ends.items()})
    problem_file(tmp_path, SCALED)
    monkeypatch.setattr(problems, "LOAD_TIMEOUT_S", 3)
    plan = suites.load(SuiteConfig("problems", str(tmp_path)), OperatorsConfig(exclude=["scaled.forward"]))
    rows = [measure(case.op, case.args) for case in plan.cases]
    assert statuses(rows) == ["reference_failed"] * 3
    for row, said in zip(rows, ["killed the process", "within 3 s", "by zero at raises.py:3"], strict=True):
        assert said in row.reason and said in caplog.text


def test_a_file_of_rows_runs_no_problem(tmp_path):
    marker = tmp_path / "ran"
    write(tmp_path, {"mine.py": f"{HEAD}open({str(marker)!r}, 'w')  # problem(", "rows.csv": "operator name,args\n"})
    with (tmp_path / "rows.csv").open("a") as rows:
        rows.write('problem.mine.forward,"((), {})"\n')
    (case,) = suites.load(SuiteConfig("file", str(tmp_path / "rows.csv")), OperatorsConfig()).cases
    assert "needs suite=problems" in measure(case.op, case.args).reason
    assert not marker.exists()


def test_a_path_with_no_problem_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no problem"):
        files.under(str(write(tmp_path, {"notes.json": json.dumps([1]), "other.py": "import torch"})))
    with pytest.raises(UserError, match="does not exist"):
        files.under(str(tmp_path / "missing"))


def test_ours_are_four_in_bf16_forward_and_backward():
    found = cases(files.SHIPPED)
    names = ("add_rms_norm", "swiglu", "rope", "cross_entropy")
    assert {case.op for case in found} == {f"problem.{name}.{way}" for name in names for way in ("forward", "backward")}
    assert {axes_of(case.op, case.args)["dtype"] for case in found} == {"bf16"}
    assert torch.get_default_device().type == "cpu"


@pytest.mark.parametrize(
    "start",
    [
        "import orchestrator\nP = orchestrator.problem",
        "from orchestrator import problem as P",
        "import functools, orchestrator as o\nP = functools.partial(o.problem, backward=False)",
        "from common import P",
        "from common import *",
        "from passed_on import Q as P",
        "import common\nP = common.P",
        "import common\ndef P(**settings):\n    return common.P(**settings)",
    ],
)
def test_the_decorator_may_have_any_name(tmp_path, start):
    contents = {
        "common.py": "import orchestrator\nP = orchestrator.problem",
        "passed_on.py": "from common import P as Q",
        "mine.py": f"{start}\n@P(args='T([4], f32)')\ndef doubled(x):\n    return 2 * x",
        "script.py": "from mine import doubled\n@staticmethod\ndef f(): doubled()\nraise SystemExit",
    }
    write(tmp_path, contents)
    assert [case.op for case in cases(tmp_path)] == ["problem.doubled.forward"]
    assert statuses(measured(tmp_path / "mine.py", lambda x: x + x)) == ["passed"]
