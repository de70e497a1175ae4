"""A `python` that starts at once, because each process is a fork of one that has imported PyTorch, Ray and Arrow.

Those imports take seconds, and the tests start hundreds of commands and Ray workers. Each is still a process of its
own, with its own arguments, folder, environment, streams, signals and exit status, and it imports this package itself.
What is fixed is whatever those libraries read as they are imported, such as the settings that keep Ray on loopback. A
test of that, or of what gets imported, uses `sys.executable` or `helpers.start(cold=True)`.

The process that a caller starts is only a launcher (launcher.py), and the fork is the child of a server (server.py).
"""

import atexit
import compileall
import contextlib
import functools
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from unittest import mock

import psutil

from orchestrator.backends.loading.after_import import after_import

ROOT = Path(__file__).resolve().parents[2]
REAL_PYTHON = getattr(sys, "real_executable", sys.executable)  # A fork's own `sys.executable` makes forks.
# Otherwise Ray's agents find that the raylet is not their parent, and exit.
AGENTS_WATCH_A_PIPE = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
_folder = None  # Holds the program, the server's socket, and a link from each launcher's pid to its fork's.
_server_environment = {}


def is_possible():
    """Before 2.61, Ray reads a worker's job and its settings for tokens as it is imported, too early for a fork."""
    return sys.platform == "linux" and tuple(map(int, metadata.version("ray").split(".")[:2])) >= (2, 61)


def enable(shared_folder=None):
    """Without this, as in benchmarks, `python()` is the usual one. With it, Ray's workers and agents are forks too.

    Returns the folder that lets other processes share this one's server.
    """
    global _folder
    _folder = Path(shared_folder or tempfile.mkdtemp(prefix="forks-", dir="/tmp"))  # A socket's path must be short.
    if not shared_folder:
        atexit.register(shutil.rmtree, _folder, ignore_errors=True)
        _server_environment.update(os.environ)
    after_import("ray._private.services", lambda services: fork_rays_processes(services, python))
    psutil.Process.children = _following_launchers(psutil.Process.children)
    return str(_folder)


def python():
    """The program to use in place of `sys.executable`. It takes `-m`, `-c` or a script."""
    if not _folder:
        return sys.executable
    if not (_folder / "python").exists():
        _start_server()
    _wait_for_server()
    return str(_folder / "python")


@functools.cache
def _wait_for_server():
    """On a busy machine its imports take longer than Ray waits for a node's agents."""
    subprocess.run([_folder / "python", "-c", ""], stdin=subprocess.DEVNULL, check=True)


class Started:
    """Like a `Popen` of `python()`, but with the fork's pid. The fork leads a process group."""

    def __init__(self, arguments, **options):
        self._launcher = subprocess.Popen([python(), *arguments], **options)

    def __getattr__(self, name):
        return getattr(self._launcher, name)

    @functools.cached_property
    def pid(self):
        while _folder and self.poll() is None:
            if fork := _fork_of(self._launcher.pid):
                return fork
            time.sleep(0.01)
        return self._launcher.pid

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self.pid and self.poll() is None:
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def fork_rays_processes(services, find_python):
    """Makes the raylets that this process starts use another program for their workers and agents."""
    start_raylet = services.start_raylet

    @functools.wraps(start_raylet)
    def start(*args, **kwargs):
        with mock.patch.object(sys, "executable", find_python()), mock.patch.dict(os.environ, AGENTS_WATCH_A_PIPE):
            return start_raylet(*args, **kwargs)

    services.start_raylet = start


def _start_server():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(_folder / "socket"))
        listener.listen(128)  # Launchers wait here while the server imports.
        server = subprocess.Popen(
            [sys.executable, "-m", "harness.warm.server", _folder, str(listener.fileno())],
            cwd=ROOT,
            env=_server_environment | AGENTS_WATCH_A_PIPE,
            stdin=subprocess.PIPE,  # It ends, and ends its forks, when this closes.
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            process_group=0,
        )
    atexit.register(server.communicate)
    # Each fork imports these for itself, so it needs bytecode even under PYTHONDONTWRITEBYTECODE.
    for package in ("orchestrator", "benchmarks", "harness", "tests"):
        compileall.compile_dir(ROOT / package, quiet=2, rx=re.compile(r"/test_\w+\.py$"))
    launcher = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("launcher.py")), str(_folder)])
    (_folder / "python").write_text(f'#!/bin/sh\nexec {launcher} "$@"\n')
    (_folder / "python").chmod(0o755)


def _fork_of(launcher_pid):
    with contextlib.suppress(FileNotFoundError):
        return int((_folder / str(launcher_pid)).readlink().name)


def _following_launchers(children):
    """Puts each fork in its launcher's place in the tree of processes, for tests that kill, freeze or count them."""

    def followed(process, recursive=False):
        found = []
        for child in children(process, recursive):
            if (fork := _fork_of(child.pid)) in (None, child.pid):
                found.append(child)
                continue
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(fork))
                found += followed(found[-1], recursive) if recursive else []
        return found

    return followed
