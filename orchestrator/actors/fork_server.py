"""Makes fresh engine processes quickly, as forks of a process that has imported PyTorch and never touched CUDA.

Each connection gets a supervisor, which forks the engine process, reports how it ended, and ends whatever it started.
The supervisor kills it when the connection closes, so nothing outlives a worker.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

import psutil

ENGINE = "orchestrator.actors.engine_process"  # The module whose `preload` and `serve` are called.
SHARED_SERVER = "ORCHESTRATOR_FORK_SERVER"  # Names the folder of a server that an embedded Ray's workers share.
_SET_CHILD_SUBREAPER = 36  # prctl: orphans become this process's children.
_MAX_SOCKET_PATH = 100


class ForkServer:
    """It starts in the background, and a fork waits for that. It ends with this process, and removes `folder`."""

    def __init__(self, device: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="orchestrator-worker-"))
        with socket.socket(socket.AF_UNIX) as listener, _address(self.folder) as address:
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            environment = {"OMP_NUM_THREADS": "1"} | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, ENGINE, device, self.folder, str(listener.fileno())],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # An import that fails here fails again in the fork, which reports it.
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


def fork(folder: Path) -> tuple[Connection, Connection]:
    """Connections to a new supervisor, which sends a pid and then an exit code, and to its engine process."""
    ours, theirs = socket.socketpair()
    with socket.socket(socket.AF_UNIX) as control, ours, theirs, _address(folder) as address:
        control.connect(address)
        socket.send_fds(control, [b"."], [theirs.fileno()])
        return Connection(control.detach()), Connection(ours.detach())


@contextlib.contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A socket's path has to be short, and TMPDIR may not be."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"{folder if len(bytes(folder)) < _MAX_SOCKET_PATH else f'/proc/self/fd/{descriptor}'}/forks"
    finally:
        os.close(descriptor)


def _serve(engine: str, device: str, folder: str, descriptor: str) -> None:
    gc.disable()  # PyTorch's import leaves little garbage, and looking for it takes most of a second.
    with contextlib.suppress(Exception):
        importlib.import_module(engine).preload(device)
    gc.freeze()  # Each full collection in a fork would otherwise walk, and so copy, all of PyTorch's modules.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for a supervisor.
    with socket.socket(fileno=int(descriptor)) as listener:
        while wait([0, listener]) == [listener]:
            with listener.accept()[0] as control:
                if not os.fork():
                    listener.close()
                    _supervise(engine, control)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _supervise(engine: str, client: socket.socket) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if psutil.LINUX:
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        (channel,) = socket.recv_fds(client, 1, 1)[1]
        control = Connection(client.detach())
        if not (pid := os.fork()):
            control.close()
            os.setsid()
            os.set_inheritable(channel, False)
            importlib.import_module(engine).serve(Connection(channel))
            os._exit(0)
        os.close(channel)
        threading.Thread(target=_kill_on_hang_up, args=(control, pid), daemon=True).start()
        with contextlib.suppress(OSError):
            control.send(pid)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        _end_orphans()
        control.send(code)
    finally:
        os._exit(1)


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
