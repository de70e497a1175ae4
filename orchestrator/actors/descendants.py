"""Ends the processes that another has started, and removes its folders, however that one ends.

They are found by a variable that they inherited, which holds even after their parent has died.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

MARK = "ORCHESTRATOR_FOLDER"
# It waits as an orphan, since Ray kills the children of an actor that ends. A line on its input lets it go.
_WAIT_THEN_RUN = 'trap "" HUP INT QUIT TERM USR1 USR2; exec 3<&0; (read -r line <&3 || exec "$@") &'


class Janitor:
    """It cleans up on `close`, or when this process dies. Its processes are those with `MARK` set to `folder`."""

    def __init__(self, folder: Path, *other_folders: Path) -> None:
        self._folders = folder, *other_folders
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT_THEN_RUN, "janitor", sys.executable, "-m", __name__, *self._folders],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._shell.wait()

    def close(self) -> None:
        _clean_up(*self._folders)
        with contextlib.suppress(ValueError):  # Another thread has closed it.
            self._shell.communicate(b"\n")


def _clean_up(*folders: Path) -> None:
    kill_descendants(str(folders[0]))
    for folder in folders:
        remove_folder(folder)


def remove_folder(folder: Path) -> None:
    """Also if a kernel has made folders in it that cannot be read, or that are too deep for Python."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            with contextlib.suppress(OSError):
                subprocess.run([*command, folder], stderr=subprocess.DEVNULL)


def kill_descendants(value: str) -> None:
    """Kills every other process that was started with `MARK` set to `value`."""
    mark, seen, killed = os.fsencode(f"{MARK}={value}"), {os.getpid()}, True
    while killed:  # One that was killed may have started another since the processes were listed.
        new = [pid for pid in psutil.pids() if pid not in seen]
        seen.update(new)
        killed = sum(_kill_if_marked(pid, mark) for pid in new) > 0


def _kill_if_marked(pid: int, mark: bytes) -> bool:
    with contextlib.suppress(OSError, psutil.Error):
        if mark in _environment_of(pid):
            os.kill(pid, signal.SIGKILL)
            return True
    return False


def _environment_of(pid: int) -> list[bytes]:
    if psutil.LINUX:  # psutil's parsing, and even pathlib, would add seconds to a command's stop on a busy host.
        with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read().split(b"\0")
    return [os.fsencode(f"{name}={value}") for name, value in psutil.Process(pid).environ().items()]


if __name__ == "__main__":
    _clean_up(*map(Path, sys.argv[1:]))
