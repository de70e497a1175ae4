"""The tests that use forks rely on them to behave as new processes do."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness import warm
from harness.helpers import wait_until

DESCRIBE = """
import os, sys
print(sys.argv, sys.path[0], "/elsewhere" in sys.path, os.getcwd(), os.environ["GIVEN"], __name__, input())
print(any(name.startswith(("orchestrator", "tests", "triton", "torch._dynamo")) for name in sys.modules))
print("to stderr", file=sys.stderr)
"""
SLEEP = "import subprocess; print(subprocess.Popen(['sleep', '20']).pid, flush=True); input()"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.stdout.flush(); os.kill(os.getpid(), 15)"])
@pytest.mark.parametrize("form", ["-m mine", "-c", "-u mine.py", "-S mine.py"])
def test_a_fork_sees_and_leaves_what_a_new_process_does(tmp_path, form, ending):
    (tmp_path / "mine.py").write_text(DESCRIBE + ending)
    arguments = [form, DESCRIBE + ending] if form == "-c" else form.split()
    options = {"cwd": tmp_path, "env": {"GIVEN": "yes", "PYTHONPATH": "/elsewhere"}, "input": b"typed\n"}
    new, fork = (
        subprocess.run([python, *arguments, "a b"], capture_output=True, **options)
        for python in (sys.executable, warm.python())
    )
    assert b"typed" in new.stdout
    assert (fork.returncode, fork.stdout, fork.stderr) == (new.returncode, new.stdout, new.stderr)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_fork_and_its_children_are_in_the_callers_tree_and_it_gets_the_callers_signals(number):
    with subprocess.Popen([warm.python(), "-c", SLEEP], **PIPES) as launcher:
        sleeper = psutil.Process(int(launcher.stdout.readline()))
        fork = sleeper.parent()
        assert fork in psutil.Process().children()
        launcher.send_signal(number)
        assert launcher.wait() == -number
        wait_until(lambda: not fork.is_running(), timeout=10)
        sleeper.kill()


def test_a_started_command_has_its_own_pid():
    started = warm.Started(["-c", "import os; print(os.getpid(), flush=True); input()"], **PIPES)
    assert int(started.stdout.readline()) == started.pid != os.getpid()
    started.kill()
    started.communicate()
    assert started.returncode == -signal.SIGKILL
