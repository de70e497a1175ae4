"""Finds processes by a variable that they inherited, which holds even after their parent has died."""

import contextlib
import os
import signal
from collections.abc import Iterable
from pathlib import Path

import psutil


def kill_marked(variable: str, values: Iterable[str]) -> None:
    """Kills every other process that was started with `variable` set to one of `values`."""
    marks = {os.fsencode(f"{variable}={value}") for value in values}
    if not marks:
        return
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != os.getpid() and not marks.isdisjoint(_environment_of(pid)):
                os.kill(pid, signal.SIGKILL)


def _environment_of(pid: int) -> list[bytes]:
    if psutil.LINUX:  # psutil parses every variable, which on a busy host takes seconds from a command's stop.
        return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return [os.fsencode(f"{name}={value}") for name, value in psutil.Process(pid).environ().items()]
