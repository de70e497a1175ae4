"""What analysts are promised, and the real runs that every later version must still read."""

import json
import re
import shutil
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest

from harness.helpers import ROOT
from harness.lakes import Synthetic, cases
from orchestrator import Lake
from orchestrator.lake.levels import read_acceptances, read_based_on
from orchestrator.lake.reader import Reader
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store

PAGE = (ROOT / "results/README.md").read_text()
FIXTURE = ROOT / "examples/lake"
# Two real nights of baseline=accepted on a CPU, and an acceptance between them. Like the example, never rewrite it.
FORMAT_2 = ROOT / "tests/lake/format_2"
FORMAT_3 = ROOT / "tests/lake/format_3"  # Likewise.


@pytest.mark.parametrize(
    "recipe", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=["duckdb", "pandas", "polars", "pyarrow"]
)
@pytest.mark.parametrize("mixed", [False, True])
def test_each_recipe_runs(recipe, mixed, tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path / "results")
    if mixed:
        later = Synthetic(tmp_path / "results")
        later.first_day = datetime(2027, 1, 1, tzinfo=UTC)
        later.add(cases(8))
        recipe = recipe.replace('"candidate_us"', '"call_speedup"').replace("ln(speedup)", "ln(call_speedup)")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(recipe, names)
    assert len(names["table"]) > 3


@pytest.mark.parametrize(
    "folder", sorted([*FIXTURE.iterdir(), *FORMAT_2.iterdir(), *FORMAT_3.iterdir()]), ids=lambda folder: folder.name
)
def test_no_released_column_is_lost_retyped_or_moved(folder):
    table, released = folder.name, pq.read_schema(next(folder.rglob("*.parquet")))
    assert [field for field in SCHEMAS[table] if field.name in released.names] == list(released)


def test_a_lake_of_version_1_opens_whole(in_process):
    lake, uri = Lake(FIXTURE), f"lake.uri={FIXTURE}"
    assert lake.runs()["passed"].to_pylist() == [136, 380, 380]
    counts = lake.query("SELECT (FROM measurements SELECT count(*)) AS m, (FROM cases SELECT count(*)) AS c")
    assert counts.to_pylist() == [{"m": 1140, "c": 1500}]
    assert json.loads(in_process("report", "--json", uri)[1])["total"]["speedup"] == pytest.approx(2.04, abs=0.005)
    assert "No regression: 3 faster, 244 new, 133 same." in in_process("compare", "r20261225-054", "latest", uri)[1]


@pytest.mark.parametrize(("fixture", "levels"), [(FORMAT_2, 11), (FORMAT_3, 12)], ids=["2", "3"])
def test_a_lake_of_a_later_version_opens_whole(fixture, levels):
    lake = Lake(fixture)
    assert lake.runs()["passed"].to_pylist() == [4, 4]
    rows = {"measurements": 8, "cases": 8, "events": 4, "runs": 2, "acceptances": 1, "levels": levels}
    assert {table: lake.query(f"FROM {table}").num_rows for table in rows} == rows
    assert lake.compare("accepted", "latest")["verdict"].to_pylist() == ["same"] * 4


@pytest.mark.parametrize("base", ["accepted", "previous"])
@pytest.mark.parametrize("fixture", [FORMAT_2, FORMAT_3], ids=["2", "3"])
def test_a_lake_of_a_later_version_serves_as_a_baseline(base, fixture, tmp_path):
    shutil.copytree(fixture, tmp_path / "lake")
    later, rows = Synthetic(tmp_path / "lake"), Lake(fixture).measurements().to_pylist()
    later.first_day = datetime(2027, 2, 1, tzinfo=UTC)

    def slow_product(row):
        return {"candidate_us": row["candidate_us"] + 5000 * (row["op"] == "aten.mm.default")}

    later.add(rows, slow_product, backend="eager", gpu_name=None, method_version=1, tags={"branch": "main"})
    verdicts = Lake(later.path).compare(base, "latest").to_pylist()
    assert [(case["op"], case["verdict"]) for case in verdicts if case["verdict"] != "same"] == [
        ("aten.mm.default", "slower")
    ]


def test_a_run_of_version_1_is_upgraded_for_the_analysis_and_shown_as_stored():
    reader = Reader(Store(str(FIXTURE)))
    run = reader.find("latest")
    assert (run.start["cache"], run.conditions.cache, run.traits.tolerance) == (None, "cold", "strict")
    assert (run.traits.times_calls, run.traits.accepts_first_failures) == (False, True)
    upgraded = reader.read("measurements", [run.id], ["candidate_host_us"])
    assert upgraded.to_pydict() == {"candidate_host_us": [None] * 380}
    for shown in (Lake(FIXTURE).measurements(), Lake(FIXTURE).query("FROM measurements")):
        assert any(shown["candidate_host_us"].to_pylist())


@pytest.mark.parametrize("fixture", [FORMAT_2, FORMAT_3], ids=["2", "3"])
def test_levels_and_acceptances_of_every_version_say_which_runs_they_saw(fixture):
    reader = Reader(Store(str(fixture)))
    (first, second), (acceptance,) = reader.runs.values(), read_acceptances(reader)
    assert (acceptance.supersedes(first), acceptance.supersedes(second)) == (True, False)
    assert read_based_on(reader, first, [acceptance]) == {first.id}
    assert read_based_on(reader, second, [acceptance]) == {first.id, second.id, acceptance.key}


def test_a_column_that_an_old_part_lacks_reads_as_null(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "lake")
    part = sorted((tmp_path / "lake/measurements").rglob("*.parquet"))[0]
    old = pq.ParquetFile(part).read()
    pq.write_table(old.drop_columns("wall_s"), part)
    assert Lake(tmp_path / "lake").query("SELECT wall_s FROM measurements")["wall_s"].null_count == old.num_rows
