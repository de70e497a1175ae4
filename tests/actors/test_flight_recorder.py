"""What an engine process's files and clock say of a case that ran out of time."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import warm
from harness.helpers import ONE_CPU, ROOT, kernels, rows, suite, vectors
from orchestrator.actors import engine_handle
from orchestrator.actors.flight_recorder import FlightRecord

STARVED = """
import os, sys
from orchestrator.actors.engine_handle import _queued_s

input()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
enough, parent = _queued_s(os.getpid()) + 0.15, os.getpid()
if not os.fork():
    while os.getppid() == parent and _queued_s(parent) < enough:
        pass
    os.kill(os.getpid(), 9)
while _queued_s(parent) < enough:
    pass
print(flush=True)
input()
"""


@pytest.mark.parametrize(
    ("timeout_s", "said", "blamed"),
    [(0.2, "waited for a core for most of that time", False), (1000, "measure.timeout_s=1000", True)],
)
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="The system does not count waits for a core")
def test_an_overrun_is_told_from_a_busy_machine(tmp_path, monkeypatch, timeout_s, said, blamed):
    monkeypatch.setattr(engine_handle, "_STALL_S", 2000)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = warm.Started(["-c", STARVED], cwd=ROOT, **pipes)
    process, clock = psutil.Process(started.pid), engine_handle._TaskClock(FlightRecord(tmp_path))
    assert not clock.tick(process, "case", engine_handle.TimeLimits(1000))
    os.write(started.stdin.fileno(), b"\n")
    assert started.stdout.readline()
    clock._last -= timeout_s
    fault = clock.tick(process, "case", engine_handle.TimeLimits(timeout_s))
    started.communicate(b"\n")
    assert (fault.case_id, fault.status, fault.explained, fault.outside) == ("case", "timeout", blamed, not blamed)
    assert fault.detail.endswith(said)


def test_a_build_counts_towards_its_own_limit_alone(tmp_path, sweep):
    head = "from orchestrator.platform.builds import BUILDS"
    job = kernels(tmp_path, head, neg="with BUILDS.building():\n    time.sleep(0.35 if x == -8 else 60)\nreturn -x")
    limits = "measure.timeout_s=1", "measure.build_timeout_s=2"
    sweep(*job, *suite(tmp_path, vectors("neg", [8, 9])), *ONE_CPU, *limits, light=True)
    found = sorted((row["status"], row["reason"]) for row in rows(tmp_path))
    assert found == [("passed", None), ("timeout", "the candidate did not build within measure.build_timeout_s=2")]


def test_a_slow_death_is_a_crash_and_not_a_timeout(tmp_path, sweep):
    dying = "(HERE.folder / 'trace').write_text('Fatal Python error: Segmentation fault')\ntime.sleep(60)"
    job = *kernels(tmp_path, "from harness.light_workers import HERE", neg=dying), *suite(tmp_path, vectors("neg", [8]))
    assert sweep(*job, *ONE_CPU, "measure.timeout_s=1", light=True).returncode == 5
    (row,) = rows(tmp_path)
    assert (row["status"], "SIGSEGV (Segmentation fault)" in row["reason"]) == ("crashed", True)
