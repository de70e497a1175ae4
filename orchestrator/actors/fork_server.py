"""Makes fresh engine processes quickly, as forks of a process that has imported PyTorch and never touched CUDA.

Each connection gets a supervisor, which forks the engine process, reports how it ended, and ends whatever it started.
The supervisor kills it when the connection closes, so nothing outlives a worker. A `Janitor` ends the server.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

import psutil

from orchestrator.platform.sandbox import without_secrets

ENGINE = "orchestrator.actors.engine_process"  # The module whose `preload` and `serve` are called.
_SUBMISSIONS = "orchestrator.actors.submission_process"
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # prctl. With the second, orphans become a process's children.
_MAX_SOCKET_PATH = 90
_STUCK_S = 20  # Half-way through a message, as when the other process is frozen.


class ForkServer:
    """A server's address. Any process on the node can ask it for forks, once one has started it."""

    def __init__(self, folder: Path, device: str, takes_submissions: bool = False) -> None:
        self._folder, self._device, self._engine = folder, device, _SUBMISSIONS if takes_submissions else ENGINE
        self._name = f"{device}s" if takes_submissions else device
        self._pid_file = folder / f"{self._name}.pid"

    def start(self) -> subprocess.Popen[bytes]:
        """It imports in the background, and a fork waits for that."""
        environment = without_secrets(os.environ) if self._engine == _SUBMISSIONS else dict(os.environ)
        with socket.socket(socket.AF_UNIX) as listener, self._address() as address:
            Path(address).unlink(missing_ok=True)
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            return subprocess.Popen(
                [sys.executable, "-m", __name__, self._engine, self._device, self._pid_file, str(listener.fileno())],
                env={"OMP_NUM_THREADS": "1"} | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # An import that fails here fails again in the fork, which reports it.
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def fork(self) -> tuple[Connection, Connection]:
        """Connections to a new supervisor, which sends two pids and then an exit code, and to its engine process."""
        ours, theirs = socket.socketpair()
        with socket.socket(socket.AF_UNIX) as control, ours, theirs, self._address() as address:
            control.connect(address)
            socket.send_fds(control, [b"."], [theirs.fileno()])
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _STUCK_S, 0))
            return Connection(control.detach()), Connection(ours.detach())

    def thaw(self) -> None:
        """Lets the server and its supervisors go on, if something has stopped them."""
        with contextlib.suppress(OSError, ValueError):
            os.killpg(int(self._pid_file.read_text()), signal.SIGCONT)

    @contextlib.contextmanager
    def _address(self) -> Iterator[str]:
        """A socket's path has to be short, and TMPDIR may not be."""
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            is_short = len(bytes(self._folder)) < _MAX_SOCKET_PATH
            yield f"{self._folder if is_short else f'/proc/self/fd/{descriptor}'}/{self._name}.socket"
        finally:
            os.close(descriptor)


def _serve(engine: str, device: str, pid_file: str, descriptor: str) -> None:
    Path(pid_file).write_text(str(os.getpid()))
    gc.disable()  # PyTorch's import leaves little garbage, and looking for it takes most of a second.
    with contextlib.suppress(Exception):
        importlib.import_module(engine).preload(device)
    gc.freeze()  # Each full collection in a fork would otherwise walk, and so copy, all of PyTorch's modules.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for a supervisor.
    with socket.socket(fileno=int(descriptor)) as listener:
        while True:
            with listener.accept()[0] as control:
                if not os.fork():
                    listener.close()
                    _supervise(engine, control)


def _supervise(engine: str, client: socket.socket) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _prctl(_SET_CHILD_SUBREAPER, 1)
        (channel,) = socket.recv_fds(client, 1, 1)[1]
        control = Connection(client.detach())
        if not (pid := os.fork()):
            control.close()
            os.setsid()
            _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            os.set_inheritable(channel, False)
            importlib.import_module(engine).serve(Connection(channel))
            os._exit(0)
        os.close(channel)
        threading.Thread(target=_kill_on_hang_up, args=(control, pid), daemon=True).start()
        with contextlib.suppress(OSError):
            control.send((os.getpid(), pid))
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with contextlib.suppress(OSError):  # All at once, since they may be starting others.
            os.killpg(pid, signal.SIGKILL)
        _end_orphans()
        control.send(code)
    finally:
        os._exit(1)


def _prctl(option: int, value: int) -> None:
    if psutil.LINUX:
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


def _kill_on_hang_up(control: Connection, pid: int) -> None:
    wait([control])
    os.kill(pid, signal.SIGKILL)


def _end_orphans() -> None:
    with contextlib.suppress(ChildProcessError):  # There are no more.
        while True:
            os.waitpid(-1, os.WNOHANG)
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
