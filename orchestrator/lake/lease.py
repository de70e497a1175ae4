"""One writer for each run. A lease is a file in `.leases` that its holder keeps writing again.

The file's name says who holds it, and its modification time says since when. So one listing reads every lease, a
renewal cannot be seen half done, and a lease needs no room on a full disk.
"""

import contextlib
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import psutil

from orchestrator.errors import Exit, UserError
from orchestrator.lake.store import Store

EXPIRY_S = 60.0  # several renewals, and more than the clocks of a cluster should differ by
RENEW_S = 10.0
_REMOTE_WRITE_GAP_S = 1.0  # Google Cloud Storage throttles an object that changes more often.
_FOLDER = ".leases"
_HOLDER = re.compile(r"[^.]+\.[0-9a-f]+\.(?P<pid>\d+)\.(?P<machine>\d+\.(?P<host>.+))")


class LeaseLost(Exception):
    pass


class LeaseClaim(NamedTuple):
    """One file in the folder of leases."""

    path: str
    renewed: float

    @property
    def name(self) -> str:
        """What is claimed: a run's id, or `upkeep`."""
        return self.path.removeprefix(f"{_FOLDER}/").partition(".")[0]

    def holder(self, now: float) -> str | None:
        """Who holds it, in words. None if it has expired, or if its process has ended."""
        if now - self.renewed > EXPIRY_S:
            return None
        if not (held := _HOLDER.fullmatch(self.path.removeprefix(f"{_FOLDER}/"))):
            return "another process"
        if held["machine"] == _machine() and not _is_running(int(held["pid"])):
            return None
        return f"process {held['pid']} on {unquote(held['host'])}"


def claims(store: Store) -> list[LeaseClaim]:
    return [LeaseClaim(path, renewed) for path, renewed in store.modification_times(_FOLDER).items()]


def held_leases(store: Store) -> set[str]:
    """The ids of the runs that are being written now."""
    return {claim.name for claim in claims(store) if claim.holder(time.time())}


class Lease:
    def __init__(self, store: Store, name: str, content: bytes = b"\n") -> None:
        """Nothing reads `content`. One byte makes the claim fail on a full disk, before a sweep has started."""
        self._store, self._name, self._content = store, name, content
        self._path = f"{_FOLDER}/{name}.{secrets.token_hex(8)}.{os.getpid()}.{_machine()}"
        self._renewed = 0.0

    def claim(self) -> None:
        """Take the lease of a run that nobody else can know of yet."""
        self._store.write(self._path, self._content)
        self._renewed = time.time()

    def take_over(self) -> None:
        """Take a lease that others may want, or raise `LeaseLost` with who has it.

        Each claimant writes before it looks, so of two that claim at once, at least one sees the other and gives way.
        """
        self.claim()
        rivals = {claim.path: claim for claim in claims(self._store) if claim.name == self._name}
        if not (ours := rivals.pop(self._path, None)):
            raise LeaseLost("another process")
        for rival in rivals.values():
            if holder := rival.holder(now=ours.renewed):  # Both times are by the store's clock.
                self.release()
                raise LeaseLost(holder)
        for path in rivals:
            self._store.delete(path)

    def renew(self) -> None:
        """Call it before each change to the lake. It does nothing until a renewal is due."""
        if 0 <= time.time() - self._renewed < RENEW_S:
            return
        if not self._store.exists(self._path):
            raise LeaseLost("another process")
        if time.time() - self._renewed > EXPIRY_S / 2:  # Another process may be taking it over at this moment.
            self.take_over()
        else:
            self.claim()

    def release(self) -> None:
        if not self._store.local:
            time.sleep(max(0, _REMOTE_WRITE_GAP_S - abs(time.time() - self._renewed)))
        self._renewed = 0.0
        with contextlib.suppress(OSError):  # it expires by itself
            self._store.delete(self._path)


@contextlib.contextmanager
def upkeep_lease(store: Store) -> Iterator[Lease]:
    """One `compact` or `prune` at a time, or a merged part could bring back a run that has just been removed."""
    lease, lake = Lease(store, "upkeep", content=b""), f"the lake at {store.shown}"
    try:
        try:
            lease.take_over()
        except LeaseLost as holder:
            raise UserError(
                f"Another compact or prune is at work on {lake}: {holder}. "
                f"If that machine is gone, try again in {EXPIRY_S:.0f} s."
            ) from None
        yield lease
    except LeaseLost:
        raise UserError(f"Another compact or prune has taken over {lake}.", Exit.INCOMPLETE) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        message = f"Cannot change {lake}: {store.explain(error)}. No row is lost, and the same command carries on."
        raise UserError(message, Exit.INCOMPLETE) from None
    finally:
        lease.release()


def _machine() -> str:
    """Equal only where process ids mean the same: containers can share a host name."""
    namespace = 0
    with contextlib.suppress(OSError):
        namespace = Path("/proc/self/ns/pid").stat().st_ino
    return f"{namespace}.{quote(socket.gethostname(), safe='')}"


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
