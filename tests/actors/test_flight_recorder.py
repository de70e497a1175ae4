"""What a worker's files say of a case that ran out of time."""

import subprocess
from pathlib import Path

import pytest

from harness import warm
from harness.helpers import ROOT
from orchestrator.actors.flight_recorder import examine

WORKER = """
import os, sys, time
from pathlib import Path
from orchestrator.actors import flight_recorder
from orchestrator.records import Side

def starve():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    enough, parent = flight_recorder._queued_s(os.getpid()) + 0.15, os.getpid()
    if not os.fork():
        while os.getppid() == parent and flight_recorder._queued_s(parent) < enough:
            pass
        os.kill(os.getpid(), 9)
    while flight_recorder._queued_s(parent) < enough:
        pass

folder = Path(sys.argv[1])
record = flight_recorder.FlightRecorder(folder)
record.begin("case")
record.enter(Side.CANDIDATE)
time.sleep(0.05)
{}
print(flush=True)
time.sleep(60)
"""
SLOW_DEATH = "(folder / 'trace').write_text('Fatal Python error: Segmentation fault')"


@pytest.mark.parametrize(
    ("body", "timeout_s", "status", "said", "blamed"),
    [
        ("starve()", 0.2, "timeout", "waited for a core for most of that time", False),
        ("starve()", 1000, "timeout", "measure.timeout_s=1000", True),
        (SLOW_DEATH, 1000, "crashed", "SIGSEGV (Segmentation fault)", True),
    ],
)
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="The system does not count waits for a core")
def test_an_overrun_is_told_from_a_busy_machine_and_from_a_slow_death(tmp_path, body, timeout_s, status, said, blamed):
    arguments = [warm.python(), "-c", WORKER.format(body), tmp_path]
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline()
        fault = examine(str(tmp_path), timeout_s, None)
    assert (fault.case_id, fault.status, fault.explained, fault.outside) == ("case", status, blamed, not blamed)
    assert fault.detail.endswith(said)
