"""A lake in a real S3 server, on loopback."""

import signal

import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from tests.helpers import ONE_CPU, finish, run, start, suite, vectors, wait_until
from tests.test_resume import slow_sweep

SECRET = "hunter2hunter2"


@pytest.fixture
def uri(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = f"s3://key:{SECRET}@bucket/lake?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
    fs.FileSystem.from_uri(f"{address}&allow_bucket_creation=true")[0].create_dir("bucket")
    yield address
    server.stop()


def test_two_sweeps_share_a_lake_in_s3_and_one_is_resumed(uri, tmp_path, in_process):
    store, lake = Store(uri), f"lake.uri={uri}"
    (tmp_path / "other").mkdir()
    slow = start(tmp_path, *slow_sweep(tmp_path), lake)
    wait_until(lambda: store.files("measurements") or slow.poll() is not None)
    (run_id,) = Reader(store).runs
    other = run(tmp_path / "other", "backend=eager", *suite(tmp_path / "other", vectors("neg", [100])), *ONE_CPU, lake)
    slow.send_signal(signal.SIGINT)
    stopped = finish(slow)
    (tmp_path / "slow").unlink()
    resumed = run(tmp_path, f"resume={run_id}", lake)
    assert [result.returncode for result in (other, stopped, resumed)] == [0, 130, 0]
    assert not (tmp_path / "results").exists()

    reader = Reader(store)
    assert [len(set(reader.read("measurements", [one])["case_id"].to_pylist())) for one in reader.runs] == [150, 1]
    assert reader.read("measurements").num_rows == 151
    outputs = [result.stdout + result.stderr for result in (other, stopped, resumed)]
    outputs += [str(reader.read(table).to_pylist()) for table in ("runs", "cases", "measurements")]
    for verb, shown in [
        (["runs"], run_id),
        (["report", run_id], "150 passed"),
        (["compare", run_id, run_id], "150 same"),
        (["query", "SELECT count(*) FROM measurements"], "151"),
    ]:
        code, *printed = in_process(*verb, lake)
        assert (code, shown in printed[0]) == (0, True)
        outputs += printed
    code, *printed = in_process(f"lake.uri={uri.replace('bucket/', 'absent/')}")
    assert (code, "Cannot write to the lake at s3://absent/lake" in printed[1]) == (2, True)
    assert SECRET not in "".join([*outputs, *printed])
