"""Watches the two parts of Ray that a driver cannot outlive: the head's GCS, and the raylet of its own node.

Ray's own calls cannot tell. Without the GCS they block for a minute, and then Ray ends the process.
"""

import contextlib
import socket
import sys
import threading
from collections import Counter

import psutil

SILENT_PROBES = 6  # They come a second apart. Counting them, and not the time, forgives a driver that was suspended.
_TICK_S, _PROBE_S = 0.2, 1.0
GCS, RAYLET = "head (GCS)", "raylet on this machine"
_PROGRAMS = {"gcs_server": GCS, "raylet": RAYLET}
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

Address = tuple[str, int]


class RayHealth:
    """Make one before Ray starts, so that it can tell an embedded Ray's processes from earlier children."""

    def __init__(self) -> None:
        self.trouble: str | None = None
        self.unnoticed_s = 0.0  # How long the trouble may have lasted before it was reported.
        self._earlier = set(psutil.Process().children())
        self._servers: dict[psutil.Process, str] = {}  # Those of an embedded Ray.
        self.starting = True
        self._stopped = threading.Event()
        for watch in (self._watch_processes, self._watch_ports):
            threading.Thread(target=watch, name="ray-health", daemon=True).start()

    @property
    def embedded(self) -> bool:
        return bool(self._servers)

    def started(self) -> None:
        self.starting = False
        self._find_processes()

    def stop(self) -> None:
        self._stopped.set()

    def _find_processes(self) -> None:
        if len(self._servers) == len(_PROGRAMS):
            return
        for child in set(psutil.Process().children()) - self._earlier:
            with contextlib.suppress(psutil.Error):
                if part := _PROGRAMS.get(child.name()):
                    self._servers[child] = part

    def _watch_processes(self) -> None:
        while not self._stopped.wait(_TICK_S):
            if self.starting:
                self._find_processes()
            for process, part in list(self._servers.items()):
                if _has_ended(process):
                    self._report(f"Ray's {part} has died")

    def _watch_ports(self) -> None:
        addresses: dict[str, Address] = {}
        misses: Counter[str] = Counter()
        pause_s = _PROBE_S
        while not self._stopped.wait(pause_s):
            addresses = addresses or _addresses()
            pause_s = _PROBE_S
            for part, address in addresses.items():
                try:
                    _probe(address)
                    misses[part] = 0
                except OSError as error:
                    misses[part] += 1
                    if part == RAYLET and isinstance(error, ConnectionRefusedError):  # Only a GCS can come back.
                        self._report(f"Ray's {part} has died")
                    elif misses[part] >= SILENT_PROBES:
                        silent_s = SILENT_PROBES * _PROBE_S
                        self._report(f"Ray's {part} has not answered for {silent_s:g} s", silent_s + _PROBE_S)
                    if isinstance(error, TimeoutError):
                        pause_s = 0
                    break

    def _report(self, trouble: str, unnoticed_s: float = 0.0) -> None:
        if not (self._stopped.is_set() or self.trouble):
            self.unnoticed_s, self.trouble = unnoticed_s, trouble


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _addresses() -> dict[str, Address]:
    """Nothing, until this process has joined a cluster."""
    try:
        ray = sys.modules["ray"]
        if not ray.is_initialized():
            return {}
        context = ray.runtime_context.get_runtime_context()  # Its namesake in `ray` would start Ray if it had stopped.
        host, _, port = context.gcs_address.rpartition(":")
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    except Exception:  # Another thread is importing, starting or stopping Ray.
        return {}
    return {GCS: (host.strip("[]"), int(port)), RAYLET: (node["NodeManagerAddress"], node["NodeManagerPort"])}


def _probe(address: Address) -> None:
    """The system accepts connections for a frozen server, but only a live one answers or hangs up."""
    with socket.create_connection(address, timeout=_PROBE_S) as connection, contextlib.suppress(ConnectionResetError):
        connection.sendall(_HTTP2_GREETING)
        connection.recv(1024)
