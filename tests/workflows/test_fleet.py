"""The overall change of a run, and GPUs that are slower than the rest."""

import json
import random
import re

import pytest

from harness.helpers import suite, vectors
from harness.lakes import cases
from orchestrator import Lake
from orchestrator.workflows.doctor import check_gpus_in_lake
from tests.workflows.nights import MM, PLAN, accept_latest

OPS = [f"aten.op{number}.default" for number in range(40)]
FLEET = cases(480, OPS)


def add(lake, slow=None, eager=1.0, candidate=1.0, spread="case", gpus=range(8), **start):
    """`slow` has factors for GPUs, or for eager in operators. `spread` is how cases are dealt to the GPUs."""
    slow, draw = slow or {}, random.Random(lake.count)
    of_op = {op: draw.choice(gpus) for op in OPS}

    def change(row):
        fixed = gpus[int(row["case_id"][1:], 16) // len(OPS) % len(gpus)]
        gpu = {"case": draw.choice(gpus), "operator": of_op[row["op"]], "fixed": fixed}[spread]
        times = {"reference_us": eager * slow.get(row["op"], 1), "candidate_us": candidate}
        return {side: row[side] * factor * slow.get(gpu, 1) for side, factor in times.items()} | {
            "gpu_uuid": f"GPU-{gpu}"
        }

    return lake.add(FLEET, change, **start)


@pytest.fixture
def compared(lake, in_process):
    def compare(base="accepted"):
        code, out, _ = in_process("compare", base, "latest", "--json", lake.uri)
        found = json.loads(out)
        return code, [gpu["uuid"] for gpu in found["gpus"] if gpu["slow"]], found

    return compare


@pytest.mark.parametrize(
    ("eager", "candidate", "code"), [(1.06, 1, 6), (1.03, 1.03, 6), (1.02, 1.02, 0), (0.9, 0.9, 0)]
)
@pytest.mark.parametrize("gpus", [range(1), range(8)])
def test_an_overall_slowdown_of_3_percent_alarms_with_its_figure(lake, compared, eager, candidate, code, gpus):
    add(lake, gpus=gpus), add(lake, eager=eager, candidate=candidate, gpus=gpus, versions={"torch": "2.12.0"})
    found = compared("previous")
    assert found[:2] == (code, [])
    assert found[2]["overall"] == pytest.approx({"reference": eager, "candidate": candidate}, abs=0.002)


def test_every_output_opens_with_the_overall_change_and_shows_both_sides(lake, in_process, tmp_path):
    add(lake, noise=0), add(lake, eager=1.2, noise=0)
    _, out, _ = in_process("compare", "previous", "latest", "--markdown", "a.md", "--html", "a.html", lake.uri)
    for text in (out, (tmp_path / "a.md").read_text(), (tmp_path / "a.html").read_text()):
        assert "Overall, across 480 cases: eager time +20.0%, candidate time +0.0%." in text
        assert text.count("eager time") > 2
    assert out.splitlines()[1].startswith("Overall")
    assert re.search(r"(?m)^op\d+ .* \+20\.0% +\+0\.0%", out)


def test_an_overall_change_on_other_gpus_is_shown_and_no_alarm(lake, compared):
    add(lake), add(lake, eager=1.04, candidate=1.04, gpus=range(8, 16))
    code, _, found = compared()
    assert (code, round(found["overall"]["reference"], 2)) == (0, 1.04)


def test_an_overall_slowdown_is_confirmed_and_alarms_until_it_is_accepted(lake, night):
    upgraded = {row["op"]: (1.04, 1) for row in PLAN}
    assert [night(), night(upgraded, again={})] == [4, 0]
    assert [night(upgraded) for _ in range(4)] == [6, 6, 6, 6]
    assert not night.found.unconfirmed
    assert night.found.judgement.overall.ratios["reference"] == pytest.approx(1.04, abs=0.003)
    accept_latest(lake)
    assert night(upgraded) == 0


def test_an_operator_gets_one_figure(lake, in_process):
    def slower(row):
        return row["op"] == MM and {"candidate_us": row["candidate_us"] * (2 if row["calls"] > 1 else 8)}

    lake.add(PLAN), lake.add(PLAN, slower)
    found = json.loads(in_process("compare", "previous", "latest", "--json", lake.uri)[1])
    assert found["operators"][0]["change"] == pytest.approx(2 ** (16 / 10) - 1, rel=0.01)
    assert found["notes"] == ["mm is slower as a whole, over 10 cases."]


@pytest.mark.parametrize("spread", ["case", "operator", "fixed"])
@pytest.mark.parametrize(("factor", "named"), [(1.02, []), (1.04, ["GPU-3"]), (1.5, ["GPU-3"])])
def test_a_gpu_that_slows_down_is_named_and_blames_no_kernel(lake, compared, spread, factor, named):
    add(lake, spread=spread), add(lake, {3: factor}, spread=spread)
    code, slow, found = compared()
    assert (code, slow, found["counts"]["slower"]) == (0, named, 0)
    assert found["overall"]["reference"] == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("gpus", [range(2), range(8)])
def test_a_gpu_that_was_always_slow_is_named_against_its_pool(lake, compared, gpus):
    add(lake, {1: 1.05}, gpus=gpus), add(lake, {1: 1.05}, gpus=gpus)
    code, slow, found = compared()
    assert (code, slow, found["gpus"][0]["against_pool"]) == (0, ["GPU-1"], pytest.approx(1.05, abs=0.005))


def test_a_gpu_that_loses_its_lead_is_named_against_its_past(lake, compared):
    add(lake, {3: 0.97}), add(lake, {3: 1.015})
    assert compared()[:2] == (0, ["GPU-3"])


def test_the_only_gpu_is_named_and_its_slowdown_still_alarms(lake, compared):
    add(lake, gpus=[0]), add(lake, {0: 1.06}, gpus=[0])
    assert compared()[:2] == (6, ["GPU-0"])


def test_a_gpu_is_not_named_for_an_operator_or_for_its_neighbours_recovery(lake, compared):
    add(lake, spread="operator"), add(lake, dict.fromkeys(OPS[:2], 3), spread="operator")
    assert compared()[:2] == (6, [])
    add(lake, {0: 1.1}, spread="fixed", gpus=[0, 1]), add(lake, spread="fixed", gpus=[0, 1])
    assert compared("previous")[1] == []


def test_a_slow_gpu_moves_no_level_and_hides_no_slower_kernel(lake, compared):
    add(lake, spread="fixed")
    for _ in range(4):
        add(lake, {3: 1.2}, spread="fixed")
    assert compared()[:2] == (0, ["GPU-3"])
    add(lake, {3: 1.2}, candidate=1.15, spread="fixed")
    assert compared()[2]["counts"]["slower"] == len(FLEET)
    add(lake, spread="fixed")
    assert max(abs(case["reference_change"]) for case in compared()[2]["cases"]) < 0.04


def test_report_compare_and_doctor_name_a_slow_gpu(lake, in_process, tmp_path):
    assert check_gpus_in_lake(str(lake.path)) == []
    add(lake, noise=0), add(lake, {5: 1.06}, noise=0)
    said = "GPU-5 on node is 6.0% slower than"
    for command in (["report"], ["compare", "previous", "latest"]):
        assert said in in_process(*command, "--html", "a.html", lake.uri)[1]
        assert (said in (page := (tmp_path / "a.html").read_text()), "By GPU" in page) == (True, True)
        gpus = json.loads(in_process(*command, "--json", lake.uri)[1])["gpus"]
        assert {gpu["uuid"]: gpu["slow"] for gpu in gpus} == {f"GPU-{at}": at == 5 for at in range(8)}
    assert [(found.level, said in found.found) for found in check_gpus_in_lake(str(lake.path))] == [("warning", True)]
    add(lake)
    assert check_gpus_in_lake(str(lake.path)) == []


def test_the_second_measurement_keeps_off_a_slow_gpu(scripted):
    suite(scripted.folder, vectors("neg", range(100, 160)) + vectors("abs", range(100, 160)))
    scripted.write(gpus=[1.0, 1.0, 1.0])
    scripted.sweep("baseline=accepted")
    scripted.write(gpus=[1.3, 1.0, 1.0])
    code, out, _ = scripted.sweep("baseline=accepted")
    assert (code, "GPU-0 on node is 30.0% slower" in out) == (0, True)
    again = Lake(scripted.folder / "results").measurements(scripted.runs()[-1].id)
    assert set(again["gpu_uuid"].to_pylist()) == {"GPU-1", "GPU-2"}


def test_a_slower_eager_that_launches_other_kernels_says_which(lake, compared):
    def launching(kernel, factor):
        def change(row):
            is_mm = row["op"] == MM
            slower = {"reference_us": row["reference_us"] * factor} if is_mm else {}
            return slower | {"reference_kernels": ["copy", kernel if is_mm else "same"]}

        return change

    lake.add(PLAN, launching("gemm_128x256", 1)), lake.add(PLAN, launching("gemm_64x64", 1.3))
    code, _, found = compared()
    (note,) = [note for note in found["notes"] if "other kernels" in note]
    assert code == 6 and "in 10 slower cases" in note and "gemm_64x64 took the place of gemm_128x256" in note
