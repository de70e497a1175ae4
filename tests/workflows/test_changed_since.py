"""`operators.changed_since`, on real sweeps."""

import json
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest

from harness import lakes
from harness.helpers import ONE_CPU, kernels, rows, suite, vectors
from orchestrator.actors import cluster
from orchestrator.lake.lookup import Needs, baseline_for
from orchestrator.lake.names import RunName
from orchestrator.platform import gpus
from orchestrator.platform.gpu_models import GpuModel
from orchestrator.workflows import changed_since

SINCE = "operators.changed_since=latest"
EVERY = {"neg", "abs", "clone"}


@pytest.fixture
def job(tmp_path):
    """Two kernels, and an operator that has none."""
    cases = [case for op in sorted(EVERY) for case in vectors(op, [3, 4])]
    backend = kernels(tmp_path, neg="return -x", abs="return x.abs()")
    return *backend, *suite(tmp_path, cases), *ONE_CPU, "measure=check"


@pytest.fixture
def swept(sweep, job):
    def run(*argv, code=0, light=True):
        result = sweep(*job, *argv, "--json", light=light)
        assert result.returncode == code, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def planned(here, job):
    def run(*argv):
        result = here("plan", *job, SINCE, *argv, "--json")
        assert result.returncode == 0, result.stderr
        return {case["op"].split(".")[1] for case in json.loads(result.stdout)["cases"]}

    return run


def ops_of(folder, outcome):
    return {row["op"].split(".")[1] for row in rows(folder) if row["run_id"] == outcome["run_id"]}


def test_with_nothing_changed_no_ray_starts(tmp_path, swept, planned, here, job, monkeypatch):
    first = swept(SINCE, light=False)  # An empty lake keeps every case.
    assert (ops_of(tmp_path, first), first["changed_since"], first["unchanged"]) == (EVERY, None, 0)
    monkeypatch.setattr(cluster, "connect", lambda *_, **__: pytest.fail("Ray was started"))
    result = here(*job, SINCE, "baseline=accepted", "--json", "--junit", "j.xml", "--markdown", "m.md", "--html", "p")
    outcome = json.loads(result.stdout)
    assert (result.returncode, outcome["run_id"], outcome["headline"]) == (0, None, "Nothing has changed.")
    assert (outcome["changed_since"], outcome["unchanged"]) == (first["run_id"], 6)
    assert [case[0].tag for case in ElementTree.parse(tmp_path / "j.xml").iter("testcase")] == ["skipped"]
    assert "6 of 6 cases" in (tmp_path / "m.md").read_text()
    assert len({row["run_id"] for row in rows(tmp_path, "runs")}) == 1

    assert planned() == set()
    for setting in ("seed=1", "measure.tolerance=4x", "measure.timing=true", "measure.sanitize=1"):
        assert planned(setting) == EVERY, setting
    assert planned("operators.include=clone") == {"clone"}  # Nothing of it has ever been measured.
    with monkeypatch.context() as patch:
        patch.setattr(gpus, "visible_gpus", lambda: [gpus.GpuInfo(0, "GPU-0", GpuModel("NVIDIA H100", 80 << 30))])
        assert planned("cluster.device=auto", f"operators.changed_since={first['run_id']}") == EVERY
    monkeypatch.setattr(changed_since, "engine_digest", lambda: "another")
    assert planned() == EVERY


def test_chains_failures_and_baselines(tmp_path, swept, planned, here):
    night = swept()
    kernels(tmp_path, neg="return 0 - x")
    second = swept(SINCE, "baseline=latest")
    assert (ops_of(tmp_path, second), second["base"], second["unchanged"]) == ({"neg"}, night["run_id"], 4)
    assert "missing" not in second["headline"]
    assert planned() == set()
    assert planned("operators.changed_since=previous") == {"neg"}
    assert here(f"resume={second['run_id']}", SINCE).returncode == 0

    kernels(tmp_path, neg="return x")
    third = swept(SINCE, "baseline=latest", code=5)
    assert (third["base"], third["changed_since"]) == (night["run_id"], second["run_id"])
    assert ops_of(tmp_path, swept(SINCE, code=5)) == {"neg"}  # A failure does not go away by being unchanged.

    kernels(tmp_path, neg="return -x")
    assert planned(f"operators.changed_since={night['run_id']}") == set()
    kernels(tmp_path, clone="return x")
    added = swept(f"operators.changed_since={night['run_id']}", "baseline=latest")
    assert (ops_of(tmp_path, added), added["headline"]) == ({"clone"}, "No regression: 2 new.")

    (tmp_path / "kernels/abs__default/abs__default_implementation_v1.py").unlink()
    assert swept(SINCE, f"baseline={night['run_id']}", code=5)["headline"].startswith("Lost cases: 2 missing.")
    assert planned() == {"abs"}  # They were suspects, as slower cases are.


def test_cases_without_a_verdict_and_files_outside_the_folder(tmp_path, swept, planned):
    (tmp_path / "table.txt").write_text("1")
    kernels(tmp_path, neg=f"open('{tmp_path}/table.txt').close()\nreturn -x")
    swept()
    assert planned() == set()
    (tmp_path / "table.txt").write_text("2")
    assert "neg" in planned()
    (tmp_path / "table.txt").write_text("1")
    suite(tmp_path, [*vectors("neg", [3]), *vectors("abs", [3, 5])])
    assert planned() == {"abs"}
    suite(tmp_path, [*vectors("neg", [3]), *vectors("abs", [3])])
    for part in tmp_path.glob("results/measurements/*/*.parquet"):
        table = pq.ParquetFile(part).read()
        found = [row | {"status": "skipped"} if "neg" in row["op"] else row for row in table.to_pylist()]
        pq.write_table(table.from_pylist(found, table.schema), part)
    assert planned() == {"neg"}


def test_each_variant_goes_by_its_own_run(tmp_path, swept):
    for first in sorted(tmp_path.glob("kernels/*/*_v1.py")):
        second = first.with_name(first.name.replace("v1", "v2"))
        second.write_text(first.read_text())
    swept("backend.variant=all")
    second.write_text(first.read_text() + "# a comment\n")
    assert [ops_of(tmp_path, one) for one in swept("backend.variant=all", SINCE)] == [set(), {"neg"}]


def test_a_run_without_operator_digests_goes_by_its_whole_digest(tmp_path, swept, planned):
    swept()
    (part,) = tmp_path.glob("results/cases/*/*.parquet")
    pq.write_table(pq.ParquetFile(part).read().drop_columns("operator_digest"), part)
    assert planned() == set()
    kernels(tmp_path, neg="return 0 - x")
    assert planned() == EVERY


def test_a_backend_class_goes_by_its_own_digest(tmp_path, sweep, here, job, monkeypatch):
    source = "class Mine:\n    def kernel(self, op): return lambda x: -x\n"
    (tmp_path / "mine.py").write_text(f"{source}    def digest(self): return __import__('os').getenv('BUILD', 'a')\n")
    monkeypatch.syspath_prepend(tmp_path)
    command = *job[2:], "operators.include=neg", "backend._target_=mine.Mine"
    assert sweep(*command, light=True).returncode == 0
    assert "Nothing has changed." in here(*command, SINCE).stdout
    monkeypatch.setenv("BUILD", "b")
    assert "2 cases" in here("plan", *command, SINCE).stdout


def test_the_latest_baseline_stays_the_whole_sweep(tmp_path):
    lake, every = lakes.Synthetic(tmp_path), lakes.cases(8)
    whole = lake.add(every)
    for _ in range(20):
        lake.add(every[:6], config=lakes.config_of("file", changed_since=whole))
    needs = Needs("triton", frozenset(row["case_id"] for row in every), timed=True)
    assert baseline_for(lake.reader(), RunName.parse("latest"), needs).id == whole


def test_where_it_cannot_be_used(in_process, job):
    for argv in (["history"], ["accept", "latest", "--reason", "why"], ["bisect", "a", "b"]):
        code, _, error = in_process(*argv, SINCE)
        assert (code, "operators.changed_since" in error) == (2, True)
    assert in_process(*job, "operators.changed_since=latest@branch")[0] == 2
