import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from harness.helpers import ONE_CPU, kernels, rows, run, suite, vectors
from harness.lakes import Synthetic, cases
from orchestrator import Lake
from orchestrator.records import METHOD_VERSION

HOSTILE = "<img src=x>|\\|`[a](b)` @team [red]\x1b[2J\x00'; DROP TABLE m; --\n# title"


@pytest.fixture
def lake(tmp_path):
    return Synthetic(tmp_path / "lake")


@pytest.fixture
def compared(lake, in_process):
    def compare(base="previous", new="latest"):
        code, out, _ = in_process("compare", base, new, "--json", lake.uri)
        return code, json.loads(out)

    return compare


def slowed(op, factor=1.1, sides=("candidate_us",)):
    return lambda row: {
        side: row[side] * factor for side in sides if op in (row["op"], row["case_id"], row["gpu_uuid"])
    }


def test_noise_over_thousands_of_cases_raises_no_alarm(lake, compared):
    lake.add(cases(6000), noise=0.015), lake.add(cases(6000), noise=0.015)
    code, found = compared()
    assert (code, found["counts"]["slower"], found["counts"]["faster"]) == (0, 0, 0)
    assert found["counts"]["inconclusive"] > 0  # which a flat threshold would have called regressions


def test_a_slower_operator_is_named_alone_beside_what_changed(lake, compared, in_process):
    lake.add(cases(2000), tags={"commit": "a"})
    lake.add(cases(2000), slowed("aten.mm.default"), tags={"commit": "b"}, backend_digest="d2")
    code, found = compared()
    assert code == 6
    assert (
        [row["op"] for row in found["operators"] if row["slower"]]
        == [found["operators"][0]["op"]]
        == ["aten.mm.default"]
    )
    assert {c["verdict"] for c in found["cases"] if c["op"] == "aten.mm.default" and c["base_us"] > 20} == {"slower"}
    assert sum(row["slower"] for row in found["models"]) == found["counts"]["slower"]
    assert set(found["changes"]) == {"kernel digest", "tags.commit"}
    assert "tags.commit: a -> b" in in_process("compare", "previous", "latest", lake.uri)[1]
    code, reverse = compared("latest", "previous")
    assert (code, reverse["counts"]["faster"] > 300) == (0, True)


@pytest.mark.parametrize(
    ("sides", "side"), [(["reference_us"], "reference"), (["reference_us", "candidate_us"], "both")]
)
def test_a_slower_reference_is_found_though_the_speedup_hides_it(lake, compared, sides, side):
    lake.add(cases(400)), lake.add(cases(400), slowed("aten.relu.default", 1.2, sides), versions={"torch": "2.12.0"})
    code, found = compared()
    assert (code, found["cases"][0]["side"], found["changes"]["torch"]["new"]) == (6, side, "2.12.0")


def test_slow_cases_on_one_gpu_point_at_it(lake, compared):
    lake.add(cases(400)), lake.add(cases(400), slowed("GPU-2", 1.3, ["reference_us", "candidate_us"]))
    code, found = compared()
    assert (code, ["GPU-2 on node" in note for note in found["notes"]]) == (0, [True])


def test_history_quiets_a_case_that_always_wanders_but_not_one_that_once_stepped(lake, compared):
    plan = [row for row in cases(400) if row["candidate_us"] > 50]
    wanders, stepped = plan[0]["case_id"], plan[1]["case_id"]
    for night in range(8):
        factors = {wanders: 1.15 ** (night % 2), stepped: 1.15 ** ((night > 2) + (night > 6))}
        lake.add(
            plan, lambda row, factors=factors: {"candidate_us": row["candidate_us"] * factors.get(row["case_id"], 1)}
        )
    verdicts = {case["case_id"]: case["verdict"] for case in compared()[1]["cases"]}
    assert (verdicts[wanders], verdicts[stepped]) == ("inconclusive", "slower")


@pytest.mark.parametrize(
    ("before", "after", "verdict", "code"),
    [
        ({}, {"status": "crashed"}, "newly_failing", 5),
        ({"status": "unsupported"}, {"status": "incorrect"}, "newly_failing", 5),
        ({"status": "error"}, {}, "fixed", 0),
        ({"status": "error"}, {"status": "incorrect"}, "same", 0),
        ({"status": "unsupported"}, {}, "new", 0),
        ({}, {"status": "skipped"}, "missing", 5),
        ({"status": "unsupported"}, {"status": "unsupported"}, "not_comparable", 0),
        ({}, {"timer": "events"}, "not_comparable", 0),
        ({"candidate_us": 2.0}, {"candidate_us": 2.6}, "same", 0),
        ({}, {"flags": ["throttled"], "reference_us": 9e3, "candidate_us": 7.2e3}, "inconclusive", 0),
    ],
)
def test_each_change_of_a_case_has_its_verdict(lake, compared, before, after, verdict, code):
    first = cases(1)[0]["case_id"]
    for change in (before, after):
        lake.add(cases(10), lambda row, change=change: change if row["case_id"] == first else None)
    assert compared()[0] == code
    assert {row["case_id"]: row["verdict"] for row in Lake(lake.path).compare().to_pylist()}[first] == verdict


@pytest.mark.parametrize("other", [{"gpu_name": "A100"}, {"method_version": METHOD_VERSION + 1}])
def test_another_gpu_or_method_cannot_be_compared(lake, compared, in_process, other):
    lake.add(cases(40)), lake.add(cases(40), slowed("aten.mm.default", 2), **other)
    code, found = compared()
    assert (code, found["counts"]["not_comparable"]) == (4, 40)
    assert "<error" in in_process("compare", "previous", "latest", "--junit", "-", lake.uri)[1]


def test_a_second_measurement_settles_the_suspects(lake, compared):
    plan = [row for row in cases(400) if row["candidate_us"] > 50]
    real, fluke, flaky = (row["case_id"] for row in plan[:3])
    lake.add(plan)
    new = lake.add(
        plan, lambda row: {"status": "timeout"} if row["case_id"] == flaky else slowed(real)(row) or slowed(fluke)(row)
    )
    assert compared()[0] == 5
    lake.add(plan[:3], slowed(real), parent_run_id=new)
    code, found = compared()
    verdicts = {case["case_id"]: case["verdict"] for case in found["cases"] if case["remeasured"]}
    assert (code, found["new"], verdicts) == (6, new, {real: "slower", fluke: "same", flaky: "inconclusive"})


@pytest.mark.parametrize(("factor", "code"), [(1.03, 6), (1.01, 0)])
def test_a_slowdown_too_small_for_one_case_alarms_when_its_operator_shares_it(lake, compared, factor, code):
    plan = cases(200)
    lake.add(plan, noise=0.007)
    new = lake.add(plan, slowed("aten.mm.default", factor), noise=0.007)
    found = compared()
    assert (found[0], [row["op"] for row in found[1]["operators"] if row["slower"]]) == (
        code,
        ["aten.mm.default"][:code],
    )
    lake.add([row for row in plan if row["op"] == "aten.mm.default"], noise=0.007, parent_run_id=new)
    assert compared()[0] == 0  # it was gone when measured again


@pytest.mark.parametrize(
    ("base", "new", "other"),
    [
        ({"timer": "events"}, {}, {}),
        ({}, {}, {"gpu_name": "A100"}),
        ({"status": "unsupported"}, {}, {}),
        ({}, {"flags": ["shared"], "reference_us": 9e4, "candidate_us": 7.2e4}, {}),
    ],
)
def test_two_fixed_cases_do_not_make_up_for_378_that_cannot_be_compared(lake, compared, base, new, other):
    plan = cases(380)
    fixed = {row["case_id"] for row in plan[:2]}
    lake.add(plan, lambda row: {"status": "error"} if row["case_id"] in fixed else base)
    lake.add(plan, lambda row: new, noise=0, **other)
    code, found = compared()
    assert (code, found["counts"]["fixed"], found["headline"].startswith("Too little")) == (4, 2, True)


@pytest.mark.parametrize(("other", "code"), [({}, 5), ({"backend": "inductor"}, 0), ({"gpu_name": None}, 4)])
def test_only_the_same_backend_on_the_same_gpu_can_lose_a_case(lake, compared, other, code):
    lake.add(cases(40))
    lake.add(cases(40), lambda row: {"status": "unsupported"} if row["op"] == "aten.mm.default" else None, **other)
    assert compared()[0] == code


@pytest.mark.parametrize(("factor", "code"), [(1.06, 0), (1.5, 6)])
def test_on_a_cpu_the_noise_of_a_short_reference_neither_hides_nor_makes_a_slowdown(lake, compared, factor, code):
    plan = [row | {"timer": "wall", "reference_us": 40.0} for row in cases(24)]
    lake.add(plan, lambda row: {"candidate_us": 2e4}, noise=0.4)
    lake.add(plan, lambda row: {"candidate_us": 2e4 * factor}, noise=0.4)
    found = compared()
    assert (found[0], found[1]["counts"]["slower"]) == (code, 24 if code else 0)


def test_users_text_stays_text_in_every_output(lake, in_process, tmp_path):
    plan = [row | {"models": [HOSTILE]} for row in cases(8, ops=[f"x.{HOSTILE}.default"])]
    lake.add(plan), lake.add(plan, lambda row: {"status": "error", "reason": HOSTILE}, tags={HOSTILE: HOSTILE})
    code, out, _ = in_process("compare", "previous", "latest", "--markdown", "a.md", "--junit", "a.xml", lake.uri)
    assert code == 5
    for text in (out, in_process("report", lake.uri)[1], in_process("runs", lake.uri)[1]):
        assert ("[red]\\x1b[2J\\x00" in text, "\x1b" in text) == (True, False)
    page = MarkdownIt("commonmark").enable("table").render((tmp_path / "a.md").read_text())
    assert not any(tag in page for tag in ("<img", "<a ", "<h1"))
    assert page.count("`[a](b)` @team") == page.count("&lt;img src=x&gt;") > 8
    failures = ElementTree.parse(tmp_path / "a.xml").findall("testsuite/testcase/failure")
    assert len(failures) == 8
    assert "<img src=x>" in failures[0].get("message")


def test_a_nightly_job_confirms_its_suspects_on_fresh_workers(tmp_path, in_process):
    """The kernel `abs` gets slower for good. `neg` raises only in the first worker that meets it."""
    pause = f"time.sleep(0.002 + 0.03 * os.path.exists('{tmp_path}/slow'))"
    flake = f"os.path.exists('{tmp_path}/flaky') and not os.remove('{tmp_path}/flaky')"
    backend = kernels(tmp_path, abs=f"{pause}\nreturn x.abs()", neg=f"return 1 / 0 if {flake} else -x")
    job = *backend, *suite(tmp_path, vectors("abs", [100, 101]) + vectors("neg", [100])), *ONE_CPU
    assert run(tmp_path, *job).returncode == 0
    (tmp_path / "slow").touch(), (tmp_path / "flaky").touch()
    result = run(tmp_path, *job, "baseline=latest")
    assert result.returncode == 6, result.stdout + result.stderr
    base, new, again = Lake(tmp_path / "results").runs().to_pylist()
    assert (again["parent_run_id"], again["cases"], len(rows(tmp_path))) == (new["run_id"], 3, 9)
    code, out, _ = in_process("compare", base["run_id"], new["run_id"])
    assert (code, "2 slower, 1 inconclusive" in out) == (6, True)
    assert out in result.stdout
