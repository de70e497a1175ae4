"""`baseline=accepted`, night after night."""

import json
import shutil

import pytest

from harness.helpers import ROOT
from orchestrator import Lake
from orchestrator.analysis.regression import accepted
from orchestrator.lake.levels import read_levels
from orchestrator.lake.reader import Reader
from tests.workflows.nights import MM, ONE, OTHER, PLAN, accept_latest, fates


def test_a_regression_and_a_failure_alarm_every_night_until_each_is_accepted(lake, night):
    bad = {MM: 1.5, ONE: "incorrect"}
    assert [night(), night(bad), night(bad)] == [4, 5, 5]
    accept_latest(lake, cases=[ONE])
    assert (night(bad), len(night.found.still_failing)) == (6, 1)
    accept_latest(lake, include=["mm"])
    assert [night(bad), night({MM: 1.5}), night(bad)] == [0, 0, 5]  # once fixed, it must stay so


def test_slow_drift_adds_up(night):
    codes = [night({MM: 1.01**at}) for at in range(7)]
    assert (codes[:3], codes[-2:]) == ([4, 0, 0], [6, 6])


def test_a_confirmed_gain_raises_the_level_and_luck_does_not(night):
    assert [night(), night({ONE: 0.7}, again={}), night()] == [4, 0, 0]
    assert [night({row["op"]: (0.8, 0.8) for row in PLAN}), night()] == [0, 0]  # the machine had a good night
    assert [night({ONE: 0.7, MM: 0.96}), night()] == [0, 6]
    assert {case.op for case in night.found.alarms} == {PLAN[0]["op"], MM}


def test_a_first_night_that_was_lucky_in_one_case_does_not_alarm_for_ever(night):
    assert night({ONE: 0.88, OTHER: (1.14, 1)}) == 4  # eager shows that such luck happens here
    assert [night(), night(), night(), night({ONE: 1.12})] == [0, 0, 0, 6]


def test_an_acceptance_with_an_end_gives_way_to_the_old_level(lake, night):
    assert [night(), night({MM: 1.5})] == [4, 6]
    accept_latest(lake, days=2)  # the second measurement has taken one of this lake's days
    assert (night({MM: 1.5}), "Accepted until" in night.found.notes[0]) == (0, True)
    assert (night({MM: 1.5}), "ended" in night.found.notes[0], night()) == (6, True, 0)


@pytest.mark.parametrize(
    ("night", "trunk"),
    [("stored", "main"), ("replayed", "master"), ("stored", None), ("replayed", None)],
    indirect=["night"],
)
def test_a_pull_request_is_held_to_the_trunk_and_never_moves_it(lake, night, trunk):
    assert [night(branch=trunk), night({MM: 0.5}, branch="fast"), night(branch=trunk)] == [4, 0, 0]
    assert [night({MM: 2}, branch="slow"), night({MM: 2}, branch="slow")] == [6, 6]
    accept_latest(lake)
    assert [night({MM: 2}, branch="slow"), night({MM: 2}, branch=trunk)] == [0, 6]


def test_a_branch_that_is_named_keeps_levels_of_its_own(night):
    own = {"branch": "v2", "name": "accepted@branch:v2"}
    assert [night(), night({MM: 2}, **own), night({MM: 2}, **own), night({MM: 3}, **own)] == [4, 4, 0, 6]
    assert night({MM: 2}, branch="fix", name="accepted@branch:v2") == 0


def test_a_trunk_carries_on_from_runs_that_had_no_branch(night):
    assert [night(branch=None), night({MM: 2}), night({MM: 0.5}, branch=None), night()] == [4, 6, 0, 0]


def test_reruns_new_cases_and_other_series_leave_the_levels_right(lake, night):
    lake.add(PLAN, fates({MM: 0.5}), written=30, tags={"branch": "main"})
    assert [night(plan=PLAN[:30]), night({MM: 0.5}, backend="eager"), night({MM: 0.5}, gpu_name="B200")] == [4, 4, 4]
    assert (night(plan=PLAN[:1]), night.found.headline) == (0, "No regression: 1 same.")
    new = {PLAN[-1]["case_id"]: "error"}
    assert [night(new), night(new), night({PLAN[-2]["case_id"]: 2})] == [5, 5, 6]


@pytest.mark.parametrize("before", [PLAN[1:], [PLAN[0] | {"status": "unsupported"}, *PLAN[1:]]], ids=["case", "kernel"])
def test_a_rerun_does_not_excuse_the_failure_of_something_new(lake, night, before):
    assert [night(plan=before), night({ONE: "error"})] == [4, 5]
    lake.add(PLAN[:1], fates({ONE: "error"}), tags={"branch": "main"})
    assert night({ONE: "error"}) == 5


def test_accepting_a_run_that_only_checked_keeps_the_times(lake, night):
    night()
    untimed = {"timer": None, "reference_us": None, "candidate_us": None}
    lake.add(PLAN, lambda row: {"status": "error"} if row["case_id"] == ONE else untimed, tags={"branch": "main"})
    accept_latest(lake)
    assert night({ONE: "error", MM: 2}) == 6


def test_a_night_reads_no_run_from_before_the_recent_ones(lake, night, monkeypatch):
    monkeypatch.setattr(accepted, "_MAX_REPLAYED_ROWS", 20_000)
    night(), night(), night()
    stored = (lake.path / "levels").exists()
    for _ in range(30):
        lake.add(PLAN[:20], noise=0.002, tags={"branch": "main"})
    read, real = set(), Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda self, *args, **kw: read.update(args[1:2] and args[1]) or real(self, *args, **kw)
    )
    assert (night(), len(read) < 24) == (0, True)
    if stored:
        assert read_levels(lake.reader(), lake.reader().find("latest")).run_ids == {next(iter(lake.reader().runs))}


def test_a_released_lake_serves_and_is_left_as_it_was(in_process):
    lake = ROOT / "examples/lake"
    files = sorted(lake.rglob("*"))
    code, out, _ = in_process("compare", "accepted", "latest", f"lake.uri={lake}")
    assert (code, "3 faster, 244 new, 133 same" in out, sorted(lake.rglob("*"))) == (0, True, files)
    assert Lake(lake).compare("accepted", "latest").num_rows == 380
    assert in_process("compare", "accepted", "previous", f"lake.uri={lake}")[0] == 4


def test_accept_stores_its_reason_and_refuses_what_makes_no_sense(lake, in_process):
    lake.add(PLAN)
    new, unfinished = lake.add(PLAN, fates({MM: 2})), lake.add(PLAN, written=3)
    for *argv, message in [
        (new, "required: --reason"),
        (new, "--reason", " ", "is empty"),
        (new, "--reason", "x", "--until", "soon", "not a date"),
        (new, "--reason", "x", "--until", "2020-01-01", "already passed"),
        (new, "--reason", "x", "operators.include=mmm", "Did you mean mm?"),
        (new, "--reason", "x", "tags.branch=main", "not a setting of this command"),
        (unfinished, "--reason", "x", "is unfinished"),
    ]:
        code, _, err = in_process("accept", *argv, lake.uri)
        assert (code, message in err, (lake.path / "acceptances").exists()) == (2, True, False)
    assert in_process("compare", "accepted", new, lake.uri)[0] == 6
    code, out, _ = in_process("accept", new, "operators=matmul", "--reason", "safer", "--until", "2999-01-01", lake.uri)
    assert (code, "Accepted 10 cases" in out, in_process("compare", "accepted", new, lake.uri)[0]) == (0, True, 0)
    stored = in_process("query", "SELECT reason, len(case_ids) AS n FROM acceptances", "--json", lake.uri)[1]
    assert json.loads(stored) == [{"reason": "safer", "n": 10}]
    shutil.rmtree(lake.path / ".staging"), (lake.path / ".staging").touch()  # even root cannot write under it now
    code, _, err = in_process("accept", new, "--reason", "x", lake.uri)
    assert (code, "Cannot write to the lake" in err) == (2, True)
