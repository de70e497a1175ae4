import errno
import json
import os
import time

import pytest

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


def test_a_writer_that_was_given_up_for_dead_writes_no_more(store, tmp_path):
    first = Writer(store, new_run_id(), resuming=False)
    with pytest.raises(UserError, match="still being written"):
        Writer(store, first.run_id, resuming=True)
    file = tmp_path / f".leases/{first.run_id}.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"renewed": time.time() - lease.EXPIRY_S - 1}))
    second = Writer(store, first.run_id, resuming=True)
    for run in (first, second):
        run.add(batch(run.run_id, "a"))
        run.close()
    assert "taken over" in first.failure
    assert stored(store, first.run_id) == ["a"]
