"""A sweep with a baseline, as CI sees it: the exit code, the headline and the exports must agree."""

import json
from xml.etree import ElementTree

import pytest

from tests.workflows.scripted import CASES

EXPORTS = "--json", "--markdown", "out/a.md", "--junit", "out/a.xml"


def judged(scripted, *argv):
    code, out, err = scripted.sweep(*argv, *EXPORTS)
    data, folder = json.loads(out), scripted.folder / "out"
    xml = ElementTree.parse(folder / "a.xml")
    assert data["exit_code"] == code
    assert bool(xml.findall(".//failure") + xml.findall(".//error")) == bool(code)
    assert (folder / "a.md").read_text().startswith(f"### {data['headline']}")
    assert data["headline"].startswith(("No regression", "Passed")) == (code == 0)
    return code, data, err


@pytest.mark.parametrize("name", ["latest", "accepted"])
def test_the_first_night_is_stored_and_exits_4_and_the_same_line_then_works(scripted, name):
    code, first, err = judged(scripted, f"baseline={name}")
    assert (code, first["total"]["passed"], "No baseline yet" in err) == (4, 4, True)
    scripted.write(neg=2.0)
    code, second, err = judged(scripted, f"baseline={name}")
    assert (code, second["base"], second["counts"]["slower"]) == (6, first["run_id"], 2)
    assert first["run_id"] in err
    assert scripted.runs()[1].config["baseline"] == (first["run_id"] if name == "latest" else "accepted")


def test_lost_cases_and_a_crash_on_the_second_measurement_exit_5(scripted):
    base = f"baseline={judged(scripted)[1]['run_id']}"
    scripted.write(neg="unsupported", abs="reference_failed")
    code, data, _ = judged(scripted, base)
    assert (code, data["lost"], "4 cases passed before" in data["headline"]) == (5, 4, True)
    scripted.write(neg=[2.0, "crashed"], abs=["skipped", 1.0])
    code, data, err = judged(scripted, base)
    assert (code, data["counts"]["newly_failing"], data["counts"]["inconclusive"]) == (5, 2, 2)
    assert f"debug: python -m orchestrator debug {CASES[0].id}\n" in err
    assert judged(scripted, base, "operators.include=abs")[0] == 0  # neg is left out on purpose


def test_a_failure_that_persists_is_in_the_headline_and_every_export(scripted):
    scripted.write(abs="incorrect off by one")
    code, _, err = judged(scripted, "baseline=")
    assert (code, "warning: baseline= is empty" in err) == (5, True)
    assert f"debug: python -m orchestrator debug {CASES[2].id}\n" in err
    code, data, err = judged(scripted, "baseline=latest", "--html", "out/a.html")
    assert (code, data["still_failing"]) == (0, 2)
    assert data["headline"] == "No regression: 4 same. 2 cases still failing."
    for text in (err, *(file.read_text() for file in (scripted.folder / "out").iterdir())):
        assert "still failing" in text.replace("_", " ")
        assert "off by one" in text


def test_each_job_of_a_multirun_is_judged_against_its_own_backend(scripted):
    first = json.loads(scripted.sweep("--multirun", "backend.name=a,b", "--json")[1])
    scripted.write(neg=2.0)
    code, out, _ = scripted.sweep("--multirun", "backend.name=a,b,a", "baseline=latest", *EXPORTS)
    assert code == 6
    assert [job["base"] for job in json.loads(out)] == [first[at]["run_id"] for at in (0, 1, 0)]
    assert len(ElementTree.parse(scripted.folder / "out/a.xml").findall(".//failure")) == 6
    assert (scripted.folder / "out/a.md").read_text().count("### Regression") == 3


def test_an_interrupted_night_is_resumed_and_judged_after_anothers_run_has_finished(scripted):
    base = judged(scripted)[1]["run_id"]
    scripted.write(neg="interrupt", abs="interrupt")
    code, stopped, _ = judged(scripted, "baseline=latest")
    assert (code, stopped["headline"].startswith("Unfinished")) == (130, True)
    scripted.write(neg=[2.0, "interrupt"])
    scripted.sweep()
    code, out, _ = scripted.command("resume=latest", "--json")
    assert (code, json.loads(out)["run_id"], json.loads(out)["exit_code"]) == (130, stopped["run_id"], 130)
    scripted.write(neg=2.0)  # only the second measurement is left
    code, out, _ = scripted.command("resume=latest", "--json")
    assert (code, json.loads(out)["run_id"], json.loads(out)["base"]) == (6, stopped["run_id"], base)


def test_a_damaged_baseline_is_an_error_that_keeps_the_new_run(scripted):
    scripted.sweep()
    next((scripted.folder / "results/measurements").rglob("*.parquet")).write_bytes(b"damaged")
    code, data, err = judged(scripted, "baseline=latest")
    assert (code, data["run_id"], "is corrupt" in err) == (2, scripted.runs()[1].id, True)


def test_a_sweep_that_is_refused_still_leaves_exports_that_say_so(scripted):
    (scripted.folder / "a-file").touch()
    code, data, _ = judged(scripted, "lake.uri=a-file/lake", "--html", "out/a.html")
    assert (code, data["run_id"]) == (2, None)
    assert "Cannot write to the lake" in (scripted.folder / "out/a.html").read_text()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--json --junit -", "Only one output"),
        ("--junit a --html a", "one file"),
        ("--junit .", "it is a folder"),
        ("--markdown rows.csv/a.md", "Cannot write rows.csv/a.md"),
        ("baseline=latest@main", "latest@KEY:VALUE"),
    ],
)
def test_a_mistake_is_refused_before_the_sweep(scripted, argv, message):
    code, _, err = scripted.sweep(*argv.split())
    assert (code, message in err, scripted.runs()) == (2, True, [])
