"""A lake in an S3 server, on loopback. s3_requests.py and upkeep_kills.py in benchmarks/lake/ use a real one."""

import json

import pytest

from harness.helpers import ONE_CPU, kernels, suite, vectors
from harness.kills import SECRET, InParts, contents
from harness.lakes import cases
from orchestrator.errors import UserError
from orchestrator.lake import schema
from orchestrator.lake.compaction import compact
from orchestrator.lake.event_index import INDEX, read_index
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from orchestrator.lake.writer import Writer, new_run_id, serialise

pytestmark = pytest.mark.xdist_group("s3")


def test_two_writers_share_a_lake_and_one_is_resumed(server):
    store = Store(server[0].format("shared"))
    first, other = (Writer(store, new_run_id(), resuming=False) for _ in range(2))
    with pytest.raises(UserError, match="still being written"):
        Writer(store, first.run_id, resuming=True)

    def finish(writer, case_id):
        writer.add(schema.build("measurements", [{"run_id": writer.run_id, "case_id": case_id}]))
        writer.close()

    finish(first, "a"), finish(other, "a")
    finish(Writer(store, first.run_id, resuming=True), "b")
    found = [Reader(store).read("measurements", [writer.run_id])["case_id"].to_pylist() for writer in (first, other)]
    assert (sorted(found[0]), found[1], store.files(".leases")) == (["a", "b"], ["a"], [])


def test_a_real_sweep_is_stored_and_resumed_in_s3_without_its_secrets(server, sweep, tmp_path):
    uri, url = server[0].format("swept"), f"https://ci:{SECRET}@git.example/x.git"
    backend = kernels(
        tmp_path, neg=f"print('{url}')\nraise OSError('cannot clone {url}')", relu="return x.clamp(min=0)"
    )
    plan = suite(tmp_path, vectors("neg", [100]) + vectors("relu", [100]))
    first = sweep(*backend, *plan, *ONE_CPU, "measure=check", f"tags.repo={url}", f"lake.uri={uri}")
    store = Store(uri)
    for path in (store.files("measurements")[-1], store.files("runs")[-1]):  # as if it had been killed
        store.delete(path)
    resumed = sweep("resume=latest", f"lake.uri={uri}", "--junit", "-")
    assert (first.returncode, resumed.returncode, Reader(store).read("measurements").num_rows) == (5, 5, 2)
    stored = str(contents(uri))
    assert "cannot clone https://***@git.example/x.git" in stored
    assert SECRET not in stored + first.stdout + first.stderr + resumed.stdout + resumed.stderr
    assert not (tmp_path / "results").exists()


def test_compacted_runs_are_listed_without_a_request_each_and_every_verb_keeps_the_secret(server, in_process):
    lake, requests = InParts(server[0].format("nights"), parts=2), server[1]
    ids = [lake.add(cases(4), tags={"branch": branch}) for branch in ("main", "pr-1", "main")]
    before = contents(lake.path, without=ids[1:2])
    compact(lake.store)

    def run(*verb):
        requests.clear()
        code, out, err = in_process(*verb, "--json", lake.uri)
        assert (code, err, SECRET in out) == (0, "", False)
        return json.loads(out), [request for request in requests if request.endswith(".parquet")]

    listed, fetched = run("runs")
    assert (len(listed), len(fetched)) == (3, 0)
    rows, fetched = run("query", f"SELECT op, tags FROM results WHERE run_id = '{ids[1]}'")
    assert (len(rows), [ids[1] in request for request in fetched]) == (4, [True] * 4)
    assert run("compare", "previous", "latest")[0]["counts"]["same"] == 4
    run("lake", "prune", "@branch:pr-1", "--delete")
    assert contents(lake.path) == before
    assert not any(ids[1] in path for table in schema.SCHEMAS for path in lake.store.files(table))
    assert [part.run_id for part in read_index(lake.store)] == [ids[0], ids[2]]


def test_the_index_never_hides_a_change_and_is_never_needed(server):
    lake = InParts(server[0].format("edited"), parts=1)
    for _ in range(2):
        lake.add(cases(1))
    compact(lake.store)
    events = [event | {"suite": "another name"} for event in lake.reader().find("latest").events]
    lake.store.write(lake.store.files("runs")[1], serialise(schema.build("runs", events)))
    assert [run.suite for run in lake.reader().runs.values()] == ["sample", "another name"]
    lake.store.write(INDEX, b"damaged")
    assert [run.suite for run in lake.reader().runs.values()] == ["sample", "another name"]


@pytest.mark.parametrize("verb", [["runs"], ["query", "SELECT 1"], ["lake", "compact"], ["resume=latest"]])
def test_a_mistyped_bucket_is_not_an_empty_lake(server, in_process, verb):
    code, _, err = in_process(*verb, f"lake.uri={server[0].format('lake').replace('bucket/', 'absent/')}")
    assert (code, "The bucket absent does not exist" in err, SECRET in err) == (2, True, False)


def test_a_sweep_cannot_begin_in_a_mistyped_bucket(server):
    with pytest.raises(UserError, match="Cannot write to the lake at s3://absent/lake") as refusal:
        Writer(Store(server[0].format("lake").replace("bucket/", "absent/")), new_run_id(), resuming=False)
    assert SECRET not in str(refusal.value)
