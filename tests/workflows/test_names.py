"""Which run a name means: to a reader, as a baseline, and to resume."""

import csv
import json

import pytest

from harness.lakes import cases, config
from orchestrator import Lake, UserError
from orchestrator.lake.lease import Lease
from orchestrator.lake.lookup import Needs, baseline_for, to_resume
from orchestrator.lake.names import RunName
from orchestrator.lake.runs import Conditions
from orchestrator.records import METHOD_VERSION

PLAN = cases(12)


def baseline(lake, name="latest", plan=PLAN):
    needs = Needs("triton", frozenset(row["case_id"] for row in plan), True, Conditions("H100", METHOD_VERSION))
    found = baseline_for(lake.reader(), RunName.parse(name), needs)
    return found and found.id


@pytest.mark.parametrize(
    ("plan", "unlike"),
    [
        pytest.param(PLAN[:1], {}, id="a one-case rerun"),
        pytest.param(PLAN, {"written": 5}, id="interrupted"),
        pytest.param(PLAN, {"backend": "eager"}, id="another backend"),
        pytest.param(PLAN, {"gpu_name": "A100"}, id="another GPU"),
        pytest.param(cases(40)[12:], {"suite": "modern"}, id="another suite"),
        pytest.param(PLAN, {"config": config(timing=False)}, id="checked only"),
        pytest.param(PLAN, {"method_version": METHOD_VERSION + 1}, id="another method"),
    ],
)
def test_the_latest_baseline_passes_over_a_run_that_cannot_serve(lake, plan, unlike):
    older, right, newest = lake.add(PLAN), lake.add(PLAN), lake.add(plan, **unlike)
    assert (baseline(lake), baseline(lake, "previous")) == (right, older)
    assert (lake.reader().find("latest").id, lake.reader().find("previous").id) == (newest, right)


def test_a_suite_that_has_grown_takes_the_run_that_has_most_of_it(lake):
    assert baseline(lake) is None
    lake.add(PLAN[:10])
    right = lake.add(PLAN[:10])
    for _ in range(20):
        lake.add(PLAN[11:])
    assert (baseline(lake), baseline(lake, plan=cases(40)[12:])) == (right, None)


def test_filters_pick_by_tag_backend_gpu_and_suite(lake, in_process):
    main = lake.add(PLAN, tags={"branch": "main"})
    eager = lake.add(PLAN, tags={"branch": "main"}, backend="eager", gpu_name="NVIDIA A100-SXM4", suite="/a/b.csv")
    request = lake.add(PLAN, tags={"branch": "me@work/x", "=cmd": "1"})
    names = {
        "latest@branch:main": eager,
        "previous@branch:main": main,
        "latest@branch:main@backend:triton": main,
        "latest@gpu:a100": eager,
        "latest@suite:b.csv": eager,
        "latest@branch:me@work/x": request,
    }
    assert {name: Lake(lake.path).measurements(name)["run_id"][0].as_py() for name in names} == names
    assert (baseline(lake, "latest@branch:main"), baseline(lake, "latest@backend:eager@gpu:A100")) == (main, eager)

    def listed(*argv):
        return [run["run_id"] for run in json.loads(in_process("runs", *argv, "--json", lake.uri)[1])]

    assert listed("@branch:main") == listed("latest@branch:main") == [main, eager]
    assert listed("branch:main", "--limit", "1") == [eager]
    assert [row["run_id"] for row in csv.DictReader(in_process("runs", "--csv", lake.uri)[1].splitlines())] == listed()
    assert in_process("runs", "@gpu:A10", lake.uri)[0] == in_process("report", "latest@gpu:A10", lake.uri)[0] == 4
    for wrong in ("latest@main", "latest@branch:", "lastest@branch:main", "latest@a:1@a:2", "accepted"):
        assert in_process("report", wrong, lake.uri)[0] == 2
    assert in_process("runs", "--limit", "0", lake.uri)[0] == 2


def test_resume_takes_the_one_unfinished_run_or_names_the_choices(lake):
    first = lake.add(PLAN, written=3)
    lake.add(PLAN)
    Lease(lake.store, lake.add(PLAN, written=3)).claim()  # somebody is still writing this one
    assert to_resume(lake.reader(), "latest").id == first
    second = lake.add(PLAN, written=3, backend="eager")
    assert to_resume(lake.reader(), "latest").id == second
    lake.add(PLAN)
    with pytest.raises(UserError, match=f"resume={second} .eager.*resume={first}"):
        to_resume(lake.reader(), "latest")
    assert to_resume(lake.reader(), "latest@backend:triton").id == first
