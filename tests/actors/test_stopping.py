"""Signals to the command, and parts of Ray that die or freeze."""

import contextlib
import os
import signal
import socket
import threading
import time

import psutil
import pytest

from harness import chaos
from harness.helpers import ONE_CPU, finish, kernels, rows, start, suite, vectors, wait_until
from harness.nodes import nodes
from orchestrator.actors import cluster, health, pool
from orchestrator.actors.ray_thread import RayLost, RayThread
from orchestrator.errors import UserError
from orchestrator.workflows.stopping import PROCESS


def child_named(process, name):
    with contextlib.suppress(psutil.Error):
        return next((child for child in psutil.Process(process.pid).children() if child.name() == name), None)


def test_chaos_that_ends_in_a_dead_gcs_leaves_one_true_row_a_case(tmp_path, monkeypatch):
    monkeypatch.setattr(chaos, "LIMIT_S", 50)  # The benchmark has the true limit. Ray by itself takes 60 s.
    upsets = "SIGKILL server", "SIGKILL holder", "SIGTERM holder", "SIGKILL actor"
    script = chaos.Script("dead GCS", attached=False, upsets=upsets, kernels="guilty", gpus=2, engines=2)
    assert chaos.Round(tmp_path, script, light=True).play() == []


def test_sigterm_to_the_whole_group_while_a_kernel_compiles(tmp_path):
    compiling = f"if x.numel() == 101:\n    open('{tmp_path}/began', 'w')\n    ctypes.PyDLL(None).sleep(600)\nreturn -x"
    job = *kernels(tmp_path, neg=compiling), *suite(tmp_path, vectors("neg", [100, 101])), *ONE_CPU
    process = start(tmp_path, *job, "--junit", "out.xml", light=True, start_new_session=True)
    wait_until(lambda: (tmp_path / "began").exists() or process.poll() is not None)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGTERM)
    result = finish(process, timeout=50)
    (row,) = rows(tmp_path)
    assert (result.returncode, row["status"], (tmp_path / "out.xml").exists()) == (130, "passed", True)
    assert result.stderr.count(f"To finish it: python -m orchestrator resume={row['run_id']}\n") == 1
    wait_until(lambda: not chaos.alive(family), timeout=10)


def test_a_raylet_that_dies_as_ray_starts_is_a_message(tmp_path):
    process = start(tmp_path, *ONE_CPU, light=True)
    while not (raylet := child_named(process, "raylet")) and process.poll() is None:
        time.sleep(0.02)
    raylet.kill()
    result = finish(process, timeout=50)
    assert (result.returncode, "no case was run" in result.stderr, rows(tmp_path, "runs")) == (2, True, [])


def test_a_start_that_times_out_is_a_message(in_process, monkeypatch):
    @contextlib.contextmanager
    def connect(*_):
        raise Exception("The current node timed out during startup.")
        yield

    monkeypatch.setattr(cluster, "connect", connect)
    monkeypatch.setattr(PROCESS, "has_lost_ray", False)
    code, _, said = in_process(*ONE_CPU)
    assert (code, "error: Ray did not start (Exception: The current node timed out" in said) == (2, True)


def test_a_refusal_that_shuts_ray_down_is_not_taken_for_its_death():
    def refuse():
        thread.health.trouble = "Ray's raylet has died"
        time.sleep(0.3)
        raise UserError("The run needs 8 x A100.")

    thread = RayThread(lambda: None)
    with pytest.raises(UserError, match="needs 8"):
        thread.call(refuse)
    assert not thread.lost
    thread.close()


@pytest.mark.parametrize(
    ("frozen", "part", "said"),
    [(True, health.GCS, "not answered"), (False, health.GCS, "not answered"), (False, health.RAYLET, "has died")],
)
def test_a_call_is_given_up_on_when_an_attached_ray_is_frozen_or_gone(monkeypatch, frozen, part, said):
    monkeypatch.setattr(health, "_PROBE_S", 0.02)
    never = threading.Event()
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if frozen:
            server.listen(64)
        monkeypatch.setattr(health, "_addresses", lambda: {part: server.getsockname()})
        thread = RayThread(lambda: None)
        thread.health.started()
        with pytest.raises(RayLost, match=said):
            thread.call(never.wait)
    never.set()
    thread.close()


def test_work_leaves_a_frozen_node_for_one_that_joins_and_with_none_left_the_run_exits_3(tmp_path, here, monkeypatch):
    note = f"open('{tmp_path}/on-' + HERE.place.node, 'w').close()"
    backend = kernels(tmp_path, "from harness.light_workers import HERE", neg=f"{note}\ntime.sleep(0.1)\nreturn -x")
    monkeypatch.setattr(pool, "SILENT_S", 4.0)
    with nodes() as members:
        first = members.add(1)

        def disturb():
            wait_until(lambda: rows(tmp_path))
            for process in members.processes(first):
                process.suspend()
            second = members.add(1)
            wait_until((tmp_path / f"on-{second.node_id}").exists)
            members.kill(second)

        threading.Thread(target=disturb, daemon=True).start()
        attached = f"cluster.address={members.address}", "cluster.gpus=1", "cluster.simulate=true", "cluster.wait_s=8"
        cases = suite(tmp_path, vectors("neg", range(100, 500)))
        result = here(*backend, *cases, *attached, "measure.timeout_s=2", light=True)
    assert result.returncode == 3
    assert result.stderr.count("its node died or froze") == 2
    assert "no worker is left" in result.stderr
    assert {(row["status"], row["attempts"]) for row in rows(tmp_path)} == {("passed", 1)}
