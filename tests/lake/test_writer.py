import errno
import os
import threading
import time

import pyarrow as pa
import pytest

from harness.helpers import ONE_CPU, kernels, suite, vectors
from orchestrator import Lake
from orchestrator.errors import UserError
from orchestrator.lake import lease, schema, writer
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from orchestrator.lake.writer import Writer, new_run_id


def batch(run_id, *case_ids):
    return schema.build("measurements", [{"run_id": run_id, "case_id": case_id} for case_id in case_ids])


def stored(store, run_id):
    return sorted(Reader(store).read("measurements", [run_id])["case_id"].to_pylist())


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "RETRY_DELAYS_S", (0, 0, 0))
    return Store(str(tmp_path))


@pytest.mark.parametrize(("failures", "rows"), [(2, ["a", "b"]), (99, [])])
def test_a_full_disk_shows_no_partial_file_and_doubles_no_row(store, tmp_path, monkeypatch, failures, rows):
    remaining = iter(range(failures))

    def full(descriptor):
        if os.fstat(descriptor).st_size > 1000 and next(remaining, None) is not None:
            raise OSError(errno.ENOSPC, "No space left on device")

    run = Writer(store, new_run_id(), resuming=False)
    monkeypatch.setattr(os, "fsync", full)
    run.add(batch(run.run_id, "a", "b"))
    run.close()
    assert stored(store, run.run_id) == rows
    assert (run.failure is None) if rows else ("No space left" in run.failure)
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == (1 if rows else 0)


def test_a_writer_that_was_given_up_for_dead_writes_no_more(store, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0)
    first = Writer(store, new_run_id(), resuming=False)
    with pytest.raises(UserError, match=f"still being written, by process {os.getpid()} on "):
        Writer(store, first.run_id, resuming=True)
    (file,) = tmp_path.glob(".leases/*")
    os.utime(file, (0, time.time() - lease.EXPIRY_S - 1))
    second = Writer(store, first.run_id, resuming=True)
    for run in (first, second):
        run.add(batch(run.run_id, "a"))
        run.close()
    assert "taken over" in first.failure
    assert stored(store, first.run_id) == ["a"]


def test_a_lake_in_a_ray_jobs_folder_is_refused(tmp_path, monkeypatch):
    (folder := tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_0123").mkdir(parents=True)
    monkeypatch.chdir(folder)
    with pytest.raises(UserError, match="Ray deletes"):
        Writer(Store("results"), new_run_id(), resuming=False)
    assert not any(folder.iterdir())


def fail_once(monkeypatch, error):
    """The next measurements that are serialised raise the error. Returns an event that is set when they have."""
    raised, serialise = threading.Event(), writer.serialise

    def failing(rows):
        if "status" in rows.column_names and not raised.is_set():
            raised.set()
            raise error
        return serialise(rows)

    monkeypatch.setattr(writer, "serialise", failing)
    return raised


@pytest.mark.parametrize("error", [MemoryError, pa.ArrowInvalid, SystemExit, KeyboardInterrupt])
def test_whatever_its_thread_raises_fails_the_writer_and_no_finish_is_written(store, monkeypatch, error):
    monkeypatch.setattr(writer, "FLUSH_S", 0.01)
    raised, run = fail_once(monkeypatch, error), Writer(store, new_run_id(), resuming=False)
    run.add(batch(run.run_id, "a"))
    assert raised.wait(30)
    run.event("finish", {"run_id": run.run_id, "outcome": "complete"})
    run.close()
    assert (error.__name__ in run.failure, store.files("runs"), store.files(".leases")) == (True, [], [])


@pytest.mark.parametrize("flush_s", [0.01, 3600], ids=["in its thread", "in the last flush"])
def test_a_sweep_whose_writer_runs_out_of_memory_exits_3_and_is_resumed(sweep, tmp_path, monkeypatch, flush_s):
    monkeypatch.setattr(writer, "FLUSH_S", flush_s)
    fail_once(monkeypatch, MemoryError)
    plan = suite(tmp_path, vectors("neg", [100, 200]))
    failed = sweep(*kernels(tmp_path, neg="return -x"), *plan, *ONE_CPU, "measure=check")
    assert (failed.returncode, "the lake's writer failed (MemoryError)" in failed.stderr) == (3, True)
    assert sweep("resume=latest").returncode == 0
    assert Lake(tmp_path / "results").measurements().num_rows == 2
