"""The lease under which several engine processes use one GPU: checks share it, and a timed sample has it alone.

It is a readers-writer lock made of two file locks, so the system takes it back from a process that dies. A process
that wants the GPU alone closes a turnstile, and the others stop at their next `checkpoint`.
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


class Access(Enum):
    NONE = fcntl.LOCK_UN
    SHARED = fcntl.LOCK_SH
    EXCLUSIVE = fcntl.LOCK_EX


class _Lock:
    def __init__(self, folder: Path, name: str) -> None:
        files = folder / f"{name}.turnstile", folder / f"{name}.lock"
        self._turnstile, self._lock = (os.open(file, os.O_RDWR | os.O_CREAT, 0o600) for file in files)

    def acquire(self, access: Access, queue: bool) -> None:
        if queue:
            fcntl.flock(self._turnstile, access.value)
        fcntl.flock(self._lock, access.value)
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)

    def release(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def is_wanted_alone(self) -> bool:
        try:
            fcntl.flock(self._turnstile, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        os.close(self._turnstile)
        os.close(self._lock)


class GpuLease:
    """It does nothing until `join` is called, as in a process that has the GPU to itself."""

    def __init__(self) -> None:
        self.access = Access.NONE
        self._folder: Path | None = None
        self._owner: tuple[int, int] | None = None  # A kernel's own threads and child processes never move the lease.
        self._waited_s = 0.0
        self._at_checkpoint: Access | None = None  # What to go back to, after `until_checkpoint`.

    def join(self, folder: Path, drain: Callable[[], None], report: Callable[[Access | None], None]) -> None:
        """Takes part in the lease whose files are in `folder`.

        `drain` waits for this process's work on the GPU. `report` hears what is held, and None during a wait.
        """
        self._folder, self._drain, self._report = folder, drain, report
        self._lock, self._owner = _Lock(folder, "gpu"), (os.getpid(), threading.get_ident())

    def clock(self) -> float:
        """Seconds, from a clock that stands still while this process waits for the lease."""
        return time.perf_counter() - self._waited_s

    @contextlib.contextmanager
    def hold(self, access: Access) -> Iterator[None]:
        """Holds that much inside the block. `Access.NONE` is for long work on the host, such as compiling.

        It comes back from that without queueing: the caller may hold a lock of its own that a sharer waits for.
        """
        if not self._is_owner():
            yield
            return
        before, pending, self._at_checkpoint = self.access, self._at_checkpoint, None
        self._take(access)
        try:
            yield
        finally:
            self._take(before, queue=access is not Access.NONE or before is Access.EXCLUSIVE)
            self._at_checkpoint = pending

    def until_checkpoint(self, access: Access) -> None:
        if self._is_owner() and access is not self.access:
            self._at_checkpoint = self.access
            self._take(access)

    def checkpoint(self) -> None:
        """Lets a process that is waiting to have the GPU alone go first."""
        if self._at_checkpoint:
            self._take(self._at_checkpoint)
            self._at_checkpoint = None
        elif self.access is Access.SHARED and self._lock.is_wanted_alone():
            self._take(Access.NONE)
            self._take(Access.SHARED)

    def _is_owner(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _take(self, access: Access, queue: bool = True) -> None:
        if access is self.access:
            return
        if self.access is not Access.NONE:
            self._drain()
            self._lock.release()
        if access is not Access.NONE:
            started = time.perf_counter()
            self._report(None)
            self._lock.acquire(access, queue)
            self._waited_s += time.perf_counter() - started
        self.access = access
        self._report(access)

    def calibrated(self, name: str, measure: Callable[[], Any]) -> Any:
        """A figure of the GPU's. The first process to ask measures it with the GPU alone, and the others read it."""
        if not self._folder:
            return measure()
        file = self._folder / f"{name}.json"
        if not file.exists():
            with self.hold(Access.EXCLUSIVE):
                if not file.exists():
                    file.with_suffix(".new").write_text(json.dumps(measure()))
                    file.with_suffix(".new").replace(file)
        return json.loads(file.read_text())

    def processes(self) -> int:
        """How many processes of the pool may have a context on the GPU: each has a folder beside the lease's files."""
        return sum(entry.is_dir() for entry in os.scandir(self._folder)) if self._folder else 1


LEASE = GpuLease()


@contextlib.contextmanager
def holding(folder: Path, name: str, access: Access, queue: bool = True) -> Iterator[None]:
    """Holds a lock of this kind for one block, from any thread. That of the lease is named `gpu`."""
    with contextlib.closing(_Lock(folder, name)) as lock:
        lock.acquire(access, queue)
        yield
