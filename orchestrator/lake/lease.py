"""One writer for each run. A lease is a small file that its holder keeps renewing, which works on object stores too."""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any

import psutil

from orchestrator.errors import Exit, UserError
from orchestrator.lake.store import Store

EXPIRY_S = 60.0  # many renewals, and more than the clocks of a cluster should differ by
_SETTLE_S = 0.5  # of two that claim a run at once, the last to write wins; this lets the other see it


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self._run_id, self._path = store, run_id, f".leases/{run_id}.json"
        self._token = secrets.token_hex(8)

    def holder(self) -> str | None:
        """Who is writing the run now, in words."""
        held = self._read()
        if not held or time.time() - held["renewed"] > EXPIRY_S:
            return None
        if held["machine"] == _machine() and not _is_running(held["pid"]):
            return None
        return f"process {held['pid']} on {held['host']}"

    def claim(self) -> None:
        """Take the lease of a run that nobody else can know of yet."""
        held = {"token": self._token, "host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        self._store.write(self._path, json.dumps(held | {"renewed": time.time()}).encode())

    def take_over(self) -> None:
        if not self.holder():
            self.claim()
            time.sleep(_SETTLE_S)
        if not self._is_ours():
            raise UserError(
                f"Run {self._run_id} is still being written, by {self.holder()}. "
                f"If that machine is gone, try again in {EXPIRY_S:.0f} s."
            )

    def renew(self) -> None:
        if not self._is_ours():
            raise LeaseLost(f"another process has taken over run {self._run_id}")
        self.claim()

    def release(self) -> None:
        with contextlib.suppress(OSError):  # it expires by itself
            if self._is_ours():
                self._store.delete(self._path)

    def discard(self) -> None:
        """For a run that is gone, whose killed writer may have left its lease."""
        self._store.delete(self._path)

    def _is_ours(self) -> bool:
        return self._read().get("token") == self._token

    def _read(self) -> dict[str, Any]:
        try:
            return json.loads(self._store.read(self._path).to_pybytes())
        except (FileNotFoundError, ValueError):
            return {}


@contextlib.contextmanager
def upkeep_lease(store: Store) -> Iterator[Lease]:
    """One `compact` or `prune` at a time, or a merged part could bring back a run that has just been removed."""
    lease, lake = Lease(store, "upkeep"), f"the lake at {store.shown}"
    try:
        try:
            lease.take_over()
        except UserError:
            raise UserError(
                f"Another compact or prune is at work on {lake}: {lease.holder()}. "
                f"If that machine is gone, try again in {EXPIRY_S:.0f} s."
            ) from None
        yield lease
    except LeaseLost:
        raise UserError(f"Another compact or prune has taken over {lake}.", Exit.INCOMPLETE) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        message = f"Cannot change {lake}: {store.explain(error)}. It is still whole, and the same command carries on."
        raise UserError(message, Exit.INCOMPLETE) from None
    finally:
        lease.release()


def _machine() -> str:
    """Equal only where process ids mean the same: containers can share a host name."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.readlink('/proc/self/ns/pid')}"  # noqa: PTH115
    return socket.gethostname()


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
