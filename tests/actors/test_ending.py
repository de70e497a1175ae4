"""A command that has to stop ends in time, and leaves no process behind."""

import os
import subprocess

import psutil
import pytest

from harness import chaos, warm
from harness.helpers import ROOT, wait_until
from orchestrator.actors.descendants import kill_descendants

STUCK = """
import os, signal, sys
from types import SimpleNamespace as Fake
from orchestrator.actors.ray_thread import RayThread
from orchestrator.workflows import session, stopping

def command():
    display = Fake(tell=lambda message: os.write(2, message.encode()))
    with session.Session.open(display, lambda run_id, store: f"Resume {run_id}.") as opened:
        opened._latest = Fake(complete=False, writer=Fake(run_id="r1"), request=Fake(store=None))
        opened._latest.begun = sys.argv[2] == "begun"
        if sys.argv[1] == "signal":
            os.kill(os.getpid(), signal.SIGHUP)
        else:
            opened._ray = RayThread(lambda: None)
            opened._ray.health.trouble = "Ray's head has died"
        print("x" * 1_000_000)

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup it is inherited as ignored, and a command leaves it so.
stopping.LIMIT_S = stopping._LAST_ACTS_S = 0.5
stopping.run_as_process(command)
"""


@pytest.mark.parametrize(("cause", "run", "code"), [("signal", "begun", 130), ("Ray", "begun", 3), ("Ray", "no", 2)])
def test_a_command_whose_reader_has_stalled_still_ends_on_a_signal_or_the_loss_of_ray(cause, run, code):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    said = b"The command did not stop in time. Resume r1." if run == "begun" else b""
    with subprocess.Popen([warm.python(), "-c", STUCK, cause, run], cwd=ROOT, **pipes) as process:
        assert (process.wait(50), process.stderr.read()) == (code, said)


def orphan(mark):
    script = "sleep 60 >/dev/null & echo $!"
    process = psutil.Process(int(subprocess.check_output(["sh", "-c", script], env=os.environ | {"MARK": mark})))
    wait_until(lambda: process.name() == "sleep" and process.environ())
    return process


def test_a_marked_process_is_killed_after_its_parent_has_gone_and_no_other_is(tmp_path):
    ours, other = orphan(str(tmp_path)), orphan(f"{tmp_path}/other")
    kill_descendants("MARK", [str(tmp_path)])
    wait_until(lambda: not chaos.alive([ours]), timeout=10)
    assert chaos.alive([other])
    other.kill()


def test_so_is_one_that_starts_just_after_the_processes_were_listed(tmp_path, monkeypatch):
    marked, list_pids = [orphan(str(tmp_path))], psutil.pids

    def list_and_then_start_one():
        listed = list_pids()
        if len(marked) == 1:
            marked.append(orphan(str(tmp_path)))
        return listed

    monkeypatch.setattr(psutil, "pids", list_and_then_start_one)
    kill_descendants("MARK", [str(tmp_path)])
    assert len(marked) == 2
    wait_until(lambda: not chaos.alive(marked), timeout=10)
