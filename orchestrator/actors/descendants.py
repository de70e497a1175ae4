"""Finds processes by a variable that they inherited, which holds even after their parent has died."""

import contextlib
import os
import signal
from collections.abc import Iterable

import psutil


def kill_descendants(variable: str, values: Iterable[str]) -> None:
    """Kills every other process that was started with `variable` set to one of `values`."""
    marks = {os.fsencode(f"{variable}={value}") for value in values}
    seen, killed = {os.getpid()}, bool(marks)
    while killed:  # One that was killed may have started another since the processes were listed.
        new = [pid for pid in psutil.pids() if pid not in seen]
        seen.update(new)
        killed = sum(_kill_if_marked(pid, marks) for pid in new) > 0


def _kill_if_marked(pid: int, marks: set[bytes]) -> bool:
    with contextlib.suppress(OSError, psutil.Error):
        if not marks.isdisjoint(_environment_of(pid)):
            os.kill(pid, signal.SIGKILL)
            return True
    return False


def _environment_of(pid: int) -> list[bytes]:
    if psutil.LINUX:  # psutil's parsing, and even pathlib, would add seconds to a command's stop on a busy host.
        with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read().split(b"\0")
    return [os.fsencode(f"{name}={value}") for name, value in psutil.Process(pid).environ().items()]
