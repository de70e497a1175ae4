"""Imports the large libraries once, and then forks for each launcher. A fork is killed if its launcher is."""

import contextlib
import gc
import importlib
import logging
import marshal
import os
import select
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from harness import warm
from harness.warm.fork import Request, become
from orchestrator.actors.cluster import import_offline_ray

# Not Triton, which reads TRITON_INTERPRET as it is imported, and not Dynamo, which changes how kernels are observed.
LIBRARIES = ["torch", "numpy.random", "pyarrow.dataset", "pyarrow.parquet", "duckdb", "hydra", "rich.progress"]
LIBRARIES += ["pandas", "pyarrow.compute"]  # Arrow imports pandas whenever it is installed.
LIBRARIES += ["torch.fx.experimental.symbolic_shapes"]  # With SymPy, it is a third of what importing Dynamo costs.


class Fork(NamedTuple):
    pid: int
    ended: int  # A descriptor that becomes readable when it has.
    launcher: socket.socket
    link: Path


def import_libraries(folder):
    gc.disable()
    import_offline_ray()
    warm.fork_rays_processes(sys.modules["ray._private.services"], lambda: f"{folder}/python")
    for name in LIBRARIES:
        importlib.import_module(name)
    import_what_rays_agents_do()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("orchestrator", "tests")]:
        del sys.modules[name]
    gc.freeze()
    gc.enable()


def import_what_rays_agents_do():
    """Each node has two agents, whose imports take a second more than Ray's own."""
    from ray.dashboard.utils import DashboardAgentModule, get_all_modules

    logging.disable(logging.INFO)
    get_all_modules(DashboardAgentModule)
    logging.disable(logging.NOTSET)
    with mock.patch.object(sys, "path", list(sys.path)):  # It puts Ray's own copy of aiohttp there.
        importlib.import_module("ray._private.runtime_env.agent.main")


def serve(folder, listener):
    """Returns only in a fork, with what that is to run."""
    forks = []
    while True:
        watched = [source for fork in forks for source in (fork.ended, fork.launcher)]
        ready = select.select([sys.stdin, listener, *watched], [], [])[0]
        for fork in [fork for fork in forks if sys.stdin in ready or fork.ended in ready or fork.launcher in ready]:
            forks.remove(fork)
            end(fork)
        if sys.stdin in ready:
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(0)
        if listener in ready and (request := accept(folder, listener.accept()[0], forks)):
            return request


def accept(folder, launcher, forks):
    """Adds a fork to `forks`, or tells the launcher to start a real interpreter. Returns the request in the fork."""
    size, received, *_ = socket.recv_fds(launcher, 4, 250)
    with contextlib.suppress(EOFError, ConnectionError):  # The launcher was killed as it asked.
        request = Request(*marshal.loads(launcher.recv(int.from_bytes(size), socket.MSG_WAITALL)), received)
        pid = os.fork() if can_fork(request) else None
        if pid == 0:
            for fork in forks:
                fork.launcher.close()
                os.close(fork.ended)
            launcher.close()
            return request
        link = folder / str(request.launcher_pid)
        link.unlink(missing_ok=True)
        link.symlink_to(str(pid or request.launcher_pid))
        if pid:
            forks.append(Fork(pid, os.pidfd_open(pid), launcher, link))
        launcher.sendall((pid or 0).to_bytes(4))
    for number in received:
        os.close(number)
    return None


def can_fork(request):
    """A fork takes no option of the interpreter's but -u, and cannot enter the launcher's namespaces."""
    first = next((word for word in request.arguments if word != "-u"), "-")
    try:
        at_home = all(
            Path(f"/proc/{request.launcher_pid}/ns/{kind}").readlink() == Path(f"/proc/self/ns/{kind}").readlink()
            for kind in ("mnt", "net", "user", "uts")
        )
    except OSError:
        return False
    return at_home and (first in ("-m", "-c") or not first.startswith("-"))


def end(fork):
    os.kill(fork.pid, signal.SIGKILL)  # If it has ended by itself, this leaves its status as it is.
    code = os.waitstatus_to_exitcode(os.waitpid(fork.pid, 0)[1])
    fork.link.unlink(missing_ok=True)
    os.close(fork.ended)
    with contextlib.suppress(ConnectionError), fork.launcher:
        fork.launcher.sendall(code.to_bytes(4, signed=True))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    # The standard library's archive comes first after this process's own folder and PYTHONPATH.
    own_path = sys.path[: [entry.endswith(".zip") for entry in sys.path].index(True)]
    import_libraries(folder)
    with socket.socket(fileno=int(sys.argv[2])) as listener:
        request = serve(folder, listener)
    for entry in own_path:
        sys.path.remove(entry)
    sys.real_executable, sys.executable = sys.executable, str(folder / "python")
    become(request)
