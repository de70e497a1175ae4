import csv
import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from harness.helpers import ROOT
from harness.lakes import Synthetic, cases, config_of
from orchestrator import Lake, UserError
from orchestrator.analysis.export import junit
from orchestrator.errors import Exit


@pytest.fixture
def lake(tmp_path):
    return Synthetic(tmp_path / "lake")


def row(number, op, model, reference_us, candidate_us, status="passed", calls=1):
    times = {"reference_us": reference_us, "candidate_us": candidate_us, "bytes": 3_000_000, "flops": None}
    return cases(number + 1, [f"aten.{op}.default"])[-1] | times | {"models": [model], "status": status, "calls": calls}


PLAN = [
    row(0, "relu", "a", 8, 2, calls=10),
    row(1, "relu", "b", 2, 2),
    row(2, "neg", "b", 10, 20),
    row(3, "neg", "b", 10, 1, "incorrect"),
    row(4, "mm", "a", 20, 20, "unsupported"),
]


def test_the_figures_of_a_report(lake, in_process):
    lake.add(PLAN, lambda found: {"status": "passed"}, noise=0, backend="eager")
    lake.add(PLAN, noise=0, config=config_of("file"))
    code, out, _ = in_process("report", "--json", lake.uri)
    report = json.loads(out)
    total = {name: report["total"][name] for name in ("coverage", "pass_rate", "speedup", "roofline")}
    assert (code, total) == (
        0,
        pytest.approx({"coverage": 0.8, "pass_rate": 0.75, "speedup": 2 ** (1 / 3), "roofline": 3 / 24}),
    )
    scores = report["scores"]
    assert (scores["correctness"], scores["performance"], scores["perf_at"]["1.5"]) == pytest.approx((0.5, 2, 0.5))
    a, b = report["models"]
    assert (a["eager_ms"], a["covered"], a["speedup"]) == pytest.approx((0.1, 0.8, 2.5))
    assert (b["failed"], b["speedup"]) == (1, None)
    assert [kernel["op"] for kernel in report["next_kernels"]] == ["aten.mm.default", "aten.neg.default"]
    assert "Coverage 80.0%, pass rate 75.0%" in in_process("report", lake.uri)[1]


def test_side_by_side_the_best_backend_is_fastest_on_shared_cases_and_right(lake, in_process):
    ours = lake.add(PLAN, noise=0)
    theirs = lake.add(PLAN[1:], lambda found: {"status": "passed", "candidate_us": 1.6}, noise=0, backend="inductor")
    found = json.loads(in_process("report", ours, theirs, "--json", lake.uri)[1])["operators"]
    assert [(one["op"][5:8], one["cases"], one["best"]) for one in found] == [
        ("mm.", 1, "inductor"),
        ("neg", 1, "inductor"),
        ("rel", 1, "inductor"),
    ]
    assert found[2]["speedup"] == pytest.approx({"triton": 1, "inductor": 1.25})
    assert "triton 1 0.50x 1 failing" in " ".join(in_process("report", ours, theirs, lake.uri)[1].split())


def test_query_and_the_api_return_the_three_tables(lake, in_process):
    first = lake.add(cases(10), tags={"night": "1"})
    lake.add(cases(6))
    sql = "SELECT date, count(*) AS n, 'nan'::DOUBLE AS odd "
    sql += "FROM measurements JOIN cases USING (date, case_id) GROUP BY 1 ORDER BY 1"
    assert json.loads(in_process("query", sql, "--json", lake.uri)[1]) == [
        {"date": "2026-01-01", "n": 10, "odd": None},
        {"date": "2026-01-02", "n": 6, "odd": None},
    ]
    assert first in in_process("query", "SELECT * FROM runs WHERE tags['night']='1'", lake.uri)[1]
    api = Lake(lake.path)
    assert (api.runs()["done"].to_pylist(), api.measurements("previous").num_rows) == ([10, 6], 10)
    with pytest.raises(UserError, match="spedup"):
        api.query("SELECT spedup FROM measurements")


VERBS = [["runs"], ["report"], ["compare", "latest", "latest"], ["query", "SELECT max(args) FROM measurements"]]


@pytest.mark.parametrize("verb", VERBS, ids=lambda verb: verb[0])
def test_an_empty_lake_is_named(lake, in_process, verb):
    assert in_process(*verb, lake.uri) == (
        4,
        "",
        f"error: The lake at {lake.path} has no runs. Run a sweep, or set lake.uri.\n",
    )


@pytest.mark.parametrize("verb", VERBS[1:], ids=lambda verb: verb[0])
@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:900] + bytes(6000) + data[6900:]])
def test_a_corrupt_part_is_named(lake, in_process, verb, damage):
    lake.add(cases(500))
    (part,) = lake.path.glob("measurements/*/*")
    part.write_bytes(damage(part.read_bytes()))
    code, _, message = in_process(*verb, lake.uri)
    assert (code, f"{part.name} in {lake.path} is corrupt" in message) == (2, True)


def test_unknown_ambiguous_and_unfinished_runs_are_named(lake, in_process):
    lake.add(cases(10))
    assert in_process("compare", "previous", "latest", lake.uri)[0] == 4
    killed = lake.add(cases(10), written=4)
    for argv, code, message in [
        (["report", "r1999"], 2, "has no run 'r1999'"),
        (["report", "lastest"], 2, "Did you mean latest?"),
        (["report", "r2026"], 2, "fits 2 runs"),
        (["baseline=r1999"], 2, "has no run 'r1999'"),
        (["runs", "lake.url=x"], 2, "Its only one is lake.uri"),
        (["compare", "latest"], 2, "expected BASE NEW"),
        (
            ["report"],
            3,
            f"is unfinished (killed): it has 4 of 10 cases. To finish it: python -m orchestrator resume={killed}",
        ),
        (["compare", "previous", "latest"], 3, f"Run {killed} is unfinished (killed)"),
        (["runs"], 0, "4/10"),
    ]:
        found, *printed = in_process(*argv, lake.uri)
        assert (found, message in "".join(printed)) == (code, True), printed


def test_reading_imports_neither_torch_nor_ray(lake):
    lake.add(cases(10))
    script = f"""
import sys, orchestrator
from orchestrator.cli import main
assert [main([*verb, {lake.uri!r}]) for verb in {VERBS!r}] == [0] * 4
orchestrator.Lake({str(lake.path)!r}).runs()
assert not {{"torch", "ray", "triton"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_csv_has_a_row_for_each_operator(lake, in_process):
    lake.add(PLAN, noise=0)
    rows = list(csv.DictReader(io.StringIO(in_process("report", "--csv", lake.uri)[1])))
    assert [(one["op"], one["failed"], one["speedup"]) for one in rows] == [
        ("aten.mm.default", "0", ""),
        ("aten.neg.default", "1", "0.5"),
        ("aten.relu.default", "0", "2.0"),
    ]


def test_junit_has_each_reason_as_text_where_gitlab_reads_it(lake, in_process):
    lake.add(PLAN, lambda found: {"status": "passed"}, noise=0)
    lake.add(PLAN, lambda found: {"reason": "3 < 4 differ"}, noise=0)
    compared = in_process("compare", "previous", "latest", "--junit", "-", lake.uri)[1]
    results = lake.reader().results([lake.reader().find("latest")])
    for document in (compared, junit.document([junit.of_sweep("run", Exit.FAILED, [], results)])):
        assert any("3 < 4 differ" in one.text for one in ElementTree.fromstring(document).iter("failure"))
