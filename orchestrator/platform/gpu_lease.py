"""The lease under which several engine processes take turns on one GPU.

Whatever runs on the GPU holds it, and work for the host alone is done outside it. Checks do not run side by side,
since each wait for a shared GPU costs a context switch, and that takes as long as the check's own work on the host.
It is a file lock, so the system takes it back from a process that dies.
"""

import contextlib
import fcntl
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any

_FILE = "lease"


class Access(Enum):
    NONE = fcntl.LOCK_UN
    SHARED = fcntl.LOCK_SH  # For starting and ending a process, which measures nothing and must disturb nothing.
    EXCLUSIVE = fcntl.LOCK_EX


class GpuLease:
    """It does nothing until `join` is called, as in a process that has the GPU to itself."""

    def __init__(self) -> None:
        self.waited_s = 0.0
        self._access = Access.NONE
        self._folder: Path | None = None
        self._owner: tuple[int, int] | None = None  # A kernel's own threads and child processes never move the lease.

    def join(self, folder: Path, drain: Callable[[], None], report: Callable[[Access | None], None]) -> None:
        """Takes part in the lease whose files are in `folder`.

        `drain` waits for this process's work on the GPU. `report` hears what is held, and None during a wait.
        """
        self._folder, self._drain, self._report = folder, drain, report
        self._file, self._owner = (folder / _FILE).open("a"), (os.getpid(), threading.get_ident())

    def clock(self) -> float:
        """Seconds, from a clock that stands still while this process waits for the lease."""
        return time.perf_counter() - self.waited_s

    def acquire(self) -> None:
        if self._access is Access.NONE:
            self._take(Access.EXCLUSIVE)

    def release(self) -> None:
        if self._access is Access.EXCLUSIVE:
            self._take(Access.NONE)

    @contextlib.contextmanager
    def hold(self, access: Access) -> Iterator[None]:
        """Holds that much inside the block, and afterwards what was held before."""
        before = self._access
        self._take(access)
        try:
            yield
        finally:
            self._take(before)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """For work on the host alone, such as compiling."""
        with self.hold(Access.SHARED if self._access is Access.SHARED else Access.NONE):
            yield

    def calibrated(self, name: str, measure: Callable[[], Any]) -> Any:
        """A figure of the GPU's. The first process to ask measures it with the GPU alone, and the others read it."""
        if not self._folder:
            return measure()
        file = self._folder / f"{name}.json"
        if not file.exists():
            with self.hold(Access.EXCLUSIVE):
                if not file.exists():
                    figure = measure()
                    with contextlib.suppress(PermissionError):  # A sandboxed process keeps its figure to itself.
                        file.with_suffix(".new").write_text(json.dumps(figure))
                        file.with_suffix(".new").replace(file)
                    return figure
        return json.loads(file.read_text())

    def processes(self) -> int:
        """How many processes of the pool may have a context on the GPU: each has a folder beside the lease's file."""
        return sum(entry.is_dir() for entry in os.scandir(self._folder)) if self._folder else 1

    def _take(self, access: Access) -> None:
        if access is self._access or self._owner != (os.getpid(), threading.get_ident()):
            return
        if self._access is not Access.NONE:
            self._drain()
        started = time.perf_counter()
        self._report(None)
        fcntl.flock(self._file, access.value)
        self._report(access)
        self._access, self.waited_s = access, self.waited_s + time.perf_counter() - started


LEASE = GpuLease()


def lease_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """What a sandboxed process needs of the lease's folder: the files that it reads, and those that it locks."""
    (folder / _FILE).touch()
    return list(folder.glob("*.json")), [folder / _FILE]


@contextlib.contextmanager
def nothing_measured(folder: Path) -> Iterator[None]:
    """For a process outside the lease: no engine process has the GPU during the block."""
    with (folder / _FILE).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield
