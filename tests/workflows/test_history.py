import csv
import json

import pytest

from harness.helpers import ROOT
from harness.lakes import cases

pytestmark = pytest.mark.xdist_group("history")  # Finding steps imports SciPy, which takes seconds.
PLAN = cases(200)


def steps(in_process, *argv):
    code, out, err = in_process("history", *argv, "--json")
    assert code == 0, err
    return json.loads(out)


def test_each_step_is_named_with_its_night_and_what_changed(lake, in_process):
    long = max((row for row in PLAN[:100] if row["op"] == "aten.add.Tensor"), key=lambda row: row["candidate_us"])
    nights = []
    for night in range(16):

        def change(row, night=night):
            if row["op"] == "aten.relu.default" and night in (3, 4):
                return {"status": "incorrect"}
            factor = 1.03 if row["op"] == "aten.mm.default" and night >= 9 else 1
            factor *= 1.3 if row["case_id"] == long["case_id"] and night == 15 else 1
            return {"candidate_us": row["candidate_us"] * factor}

        about = {
            "tags": {"branch": "main", "commit": f"c{night}"},
            "versions": {"torch": "2.12" if night >= 9 else "2.11"},
        }
        nights.append(
            lake.add(PLAN if night > 5 else PLAN[:120], change, noise=0.007, **about)
        )  # new cases are no step
        if night == 7:
            lake.add(PLAN, lambda row: {"candidate_us": 1.0}, tags={"branch": "request"})
            lake.add(PLAN, lambda row: {"candidate_us": 1.0}, tags={"branch": "main"}, written=150)
            lake.add(PLAN[2:3], lambda row: {"candidate_us": 1e4}, tags={"branch": "main"})
    failing, fixed, slower = steps(in_process, lake.uri)
    assert [(step["kind"], step["after"]) for step in (failing, fixed)] == [
        ("failing", nights[3]),
        ("fixed", nights[5]),
    ]
    assert (slower["op"], slower["before"], slower["after"]) == ("aten.mm.default", nights[8], nights[9])
    assert 0.025 < slower["change"] < 0.035
    assert slower["changes"]["torch"] == {"before": "2.11", "after": "2.12"}
    assert (slower["before_tags"]["commit"], slower["after_tags"]["commit"]) == ("c8", "c9")
    (case,) = steps(in_process, "operators.include=add", "--cases", "@branch:main", lake.uri)
    assert (case["case_id"], case["after"]) == (long["case_id"], nights[15])
    assert "tags.commit: c8 -> c9" in in_process("history", "operators=matmul", lake.uri)[1]
    assert len(list(csv.DictReader(in_process("history", "--csv", "--limit", "9", lake.uri)[1].splitlines()))) == 1
    assert in_process("history", "backend=eager", lake.uri)[0] == 4
    assert in_process("history", "operators.include=nothing", lake.uri)[0] == 2


def test_two_runs_are_enough_and_a_fluke_that_did_not_repeat_is_no_step(lake, in_process):
    def doubled(row):
        return {"candidate_us": row["candidate_us"] * (2 if row["op"] in ("aten.mm.default", "aten.add.Tensor") else 1)}

    lake.add(PLAN)
    new = lake.add(PLAN, doubled)
    lake.add([row for row in PLAN if row["op"] == "aten.add.Tensor"], parent_run_id=new)
    assert [(step["op"], round(step["change"], 1)) for step in steps(in_process, lake.uri)] == [("aten.mm.default", 1)]


def test_drift_adds_up_to_steps(lake, in_process):
    for night in range(20):
        factor = 1.01 ** max(night - 11, 0)
        lake.add(PLAN, lambda row, factor=factor: {"candidate_us": row["candidate_us"] * factor}, noise=0.002)
    found = steps(in_process, "operators=matmul", lake.uri)
    assert 0.05 < sum(step["change"] for step in found) < 0.09


def test_a_released_lake_has_a_history(in_process):
    code, out, _ = in_process("history", f"lake.uri={ROOT / 'examples/lake'}")
    assert (code, "in 2 runs" in out) == (0, True)
