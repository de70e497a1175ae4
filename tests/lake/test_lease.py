"""A lease has one holder, on a disk and in S3."""

import itertools
import os
import time

import pytest

from orchestrator.errors import UserError
from orchestrator.lake import lease, schema
from orchestrator.lake.lease import Lease, LeaseLost, held_leases
from orchestrator.lake.store import Store
from orchestrator.lake.writer import Writer, new_run_id

pytestmark = pytest.mark.xdist_group("s3")


def test_a_lease_that_is_renewed_between_any_two_requests_is_held(server, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0)
    store, requests = Store(server[0].format("renewed")), server[1]
    held = Lease(store, run_id := new_run_id())
    held.claim()

    def renew_first(request):
        requests.before = None  # The renewal makes requests too.
        held.renew()
        requests.before = renew_first

    requests.before = renew_first
    try:
        assert held_leases(store) == {run_id}
        with pytest.raises(UserError, match="still being written"):
            Writer(store, run_id, resuming=True)
    finally:
        requests.before = None
    held.renew()


def test_a_remote_lease_changes_at_most_once_a_second(server, monkeypatch):
    monkeypatch.setattr(lease, "_REMOTE_WRITE_GAP_S", 1.0)
    store, changes = Store(server[0].format("throttled")), []

    def timed(real):
        def change(path, *data):
            if path.startswith(".leases/"):
                changes.append(time.time())
            real(path, *data)

        return change

    store.write, store.delete = timed(store.write), timed(store.delete)
    run = Writer(store, new_run_id(), resuming=True)
    for case_id in "abc":
        run.add(schema.build("measurements", [{"run_id": run.run_id, "case_id": case_id}]))
        run.flush()
    run.close()
    assert min(later - earlier for earlier, later in itertools.pairwise(changes)) >= 1
    assert (len(store.files("measurements")), store.files(".leases")) == (3, [])


def test_a_claimant_whose_clock_is_ahead_does_not_take_a_live_lease(tmp_path, monkeypatch):
    store, now = Store(str(tmp_path)), time.time
    Lease(store, "run").claim()
    monkeypatch.setattr(time, "time", lambda: now() + 3600)
    with pytest.raises(LeaseLost):
        Lease(store, "run").take_over()


def test_a_holder_that_wakes_while_its_lease_is_being_taken_gives_way(tmp_path, monkeypatch):
    store, now = Store(str(tmp_path)), time.time
    (sleeper := Lease(store, "run")).claim()
    Lease(store, "run").claim()  # It has found the first expired, and has yet to delete it.
    monkeypatch.setattr(time, "time", lambda: now() + lease.EXPIRY_S)
    with pytest.raises(LeaseLost):
        sleeper.renew()


def test_a_lease_of_the_first_release_holds_until_it_expires(tmp_path):
    store = Store(str(tmp_path))
    store.write(".leases/run.json", b"{}")
    with pytest.raises(LeaseLost):
        Lease(store, "run").take_over()
    os.utime(tmp_path / ".leases/run.json", (0, time.time() - lease.EXPIRY_S - 1))
    Lease(store, "run").take_over()
    assert (held_leases(store), len(store.files(".leases"))) == ({"run"}, 1)
