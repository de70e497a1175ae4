"""Turns a fork of the server into the process that a launcher asked for."""

import atexit
import ctypes
import fcntl
import io
import os
import runpy
import signal
import sys
import tempfile
import threading
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy


class Request(NamedTuple):
    launcher_pid: int
    arguments: list[str]
    environment: dict[str, str]
    descriptors: list[int]  # The numbers that the launcher's open files have there.
    blocked_signals: set[int]
    received: list[int]  # The numbers that they have here.


def become(request):
    os.setpgid(0, 0)
    os.chdir(f"/proc/{request.launcher_pid}/cwd")
    os.sched_setaffinity(0, os.sched_getaffinity(request.launcher_pid))
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None
    numpy.random.seed()
    _take_files(request)
    has_u = request.arguments[0] == "-u"
    _open_streams(unbuffered=has_u or bool(os.environ.get("PYTHONUNBUFFERED")))
    sys.path[:0] = [str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
    try:
        _run(*request.arguments[has_u:])
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            _exit_quickly(ending.code or 0)
        raise
    _exit_quickly(0)


def _exit_quickly(code):
    """Python's own exit, without the 0.7 s that it takes to tear PyTorch down."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(code)


def _take_files(request):
    above_all = max(request.descriptors + request.received) + 1
    aside = [fcntl.fcntl(number, fcntl.F_DUPFD, above_all) for number in request.received]
    for number in request.received:
        os.close(number)
    for number, wanted in zip(aside, request.descriptors, strict=True):
        os.dup2(number, wanted)
        os.close(number)


def _open_streams(unbuffered):
    def output(number, **options):
        file = open(number, "wb", buffering=0 if unbuffered else -1, closefd=False)  # noqa: SIM115
        return io.TextIOWrapper(file, write_through=unbuffered, **options)

    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = output(1, line_buffering=os.isatty(1))
    sys.stderr = sys.__stderr__ = output(2, line_buffering=True, errors="backslashreplace")


def _run(first, *rest):
    main = sys.modules["__main__"] = ModuleType("__main__")
    if first == "-m":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, "")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).resolve().parent))
        main.__file__ = str(Path(first).absolute())
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))
