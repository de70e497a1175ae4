"""A worker's flight recorder: files on its node that say, after its death, what it was doing and what killed it.

Ray reports only that an actor died. A write here is a store to shared memory, cheap enough for every timed call.
"""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import re
import shutil
import signal
import struct
import sys
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from orchestrator.actors.descendants import kill_descendants
from orchestrator.records import Fault, Side, Status
from orchestrator.redaction import shorten

_STATE = struct.Struct("32s?dddd")  # The fields of `_State`.
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
# What operators, batch systems and terminals send. No fault of a kernel raises any of these.
_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_PRINTED_CHARACTERS = 4000
_TAIL_BYTES = 1 << 16  # This leaves room for the notice that Ray prints after a fatal signal.
_WORKERS_FOLDER = re.compile(r'(?<=File ").*/(?:kernels|modules)/')
_ENGINES_FRAMES = re.compile(r'(?m)^  File ".*/orchestrator/(?!backends/)|^\nExtension modules')
_RAYS_NOTICE = re.compile(r"\*\*\* SIG\w+ received at time=")
_LIBC = ctypes.CDLL(None)
MARK = "ORCHESTRATOR_WORKER"  # in the environment of a worker, and so of every process that it starts


class _State(NamedTuple):
    case_id: bytes
    in_candidate: bool
    since: float  # When that side took over.
    reference_s: float  # What each side had used of the case by then.
    candidate_s: float
    queued_before_s: float  # The process's `_queued_s` as the case began.


class LiveWorker(NamedTuple):
    frozen: bool
    queued_s: float


class FlightRecorder:
    def __init__(self, folder: Path) -> None:
        os.environ[MARK] = str(folder)
        (folder / "state").write_bytes(bytes(_STATE.size))
        with (folder / "state").open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), _STATE.size)
        self._trace = (folder / "trace").open("w")
        faulthandler.enable(self._trace, all_threads=False)
        self._printed_file = folder / "printed"
        self._printed = os.open(self._printed_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        (folder / "process").write_text(f"{os.getpid()} {psutil.Process().create_time()}")
        self._record_signals(folder / "signalled")
        self._record_exit(folder / "not-exited")
        self.begin("")

    def _record_signals(self, file: Path) -> None:
        """They end the process at once. Ray's handler would raise SystemExit, inside whatever kernel was running."""
        self._signalled = file.open("w")
        for number in _FROM_OUTSIDE:
            signal.signal(number, signal.SIG_DFL)
            faulthandler.register(number, self._signalled, chain=True)
        os.register_at_fork(after_in_child=_stop_recording_signals)

    def _record_exit(self, file: Path) -> None:
        """C's `exit` and `os._exit` remove the file, which tells them from SIGKILL."""
        file.touch()
        path, exit_at_once = ctypes.create_string_buffer(bytes(file)), os._exit
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(path))  # C reads it after Python has shut down.
        getattr(_LIBC, "__cxa_atexit")(_LIBC.unlink, path, None)
        os.register_at_fork(after_in_child=lambda: setattr(path, "value", b""))

        def recorded_exit(status: int) -> NoReturn:
            _LIBC.unlink(path)
            exit_at_once(status)

        os._exit = recorded_exit

    def capture_output(self) -> None:
        """From now on, all that this process prints goes to a file, from C and from a GPU as well as from Python."""
        for descriptor in (1, 2):
            os.dup2(self._printed, descriptor)
        sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115

    def printed(self) -> str | None:
        """The end of what has been printed since the case began."""
        _flush_output()
        return _tail(self._printed_file)

    def begin(self, case_id: str) -> None:
        _flush_output()
        os.ftruncate(self._printed, 0)
        self._case, self._since = case_id.encode(), time.monotonic()
        self.side, self._spent = Side.REFERENCE, dict.fromkeys(Side, 0.0)
        self._queued_before_s = _queued_s(os.getpid())
        self.enter(Side.REFERENCE)

    def enter(self, side: Side) -> None:
        now = time.monotonic()
        self._spent[self.side] += now - self._since
        self.side, self._since = side, now
        times = now, *self._spent.values(), self._queued_before_s
        _STATE.pack_into(self._memory, 0, self._case, side is Side.CANDIDATE, *times)


def _queued_s(pid: int) -> float:
    """How long a process's main thread has waited for a core, in all. It is zero where the system does not say."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


def _stop_recording_signals() -> None:
    for number in _FROM_OUTSIDE:
        faulthandler.unregister(number)


def examine(folder: str, timeout_s: float | None, cause: str | None) -> Fault | None:
    """Runs on the dead worker's node. `timeout_s` is set if it was killed for overrunning; `cause` is Ray's, if any."""
    try:
        found = kill_worker(folder)
        state = _State(*_STATE.unpack(Path(folder, "state").read_bytes()))
        trace = Path(folder, "trace").read_text(errors="replace")
        printed = _tail(Path(folder, "printed"))
        signalled, exited = Path(folder, "signalled").stat().st_size > 0, not Path(folder, "not-exited").exists()
    except (OSError, struct.error):
        return None
    finally:
        clean_up(folder)
    if not (case_id := state.case_id.rstrip(b"\0").decode()):
        return None
    side = Side.CANDIDATE if state.in_candidate else Side.REFERENCE
    fatal = re.search(r"Fatal Python error: (.*)", trace)
    if timeout_s is not None and not fatal:  # A process that has crashed can take long to die, as when it dumps core.
        excuse = _excuse_for_overrunning(found, state, timeout_s)
        detail = f"did not finish within measure.timeout_s={timeout_s:g}" + (f", as {excuse}" if excuse else "")
        side = _slower_side(state)
        return Fault(case_id, side, Status.TIMEOUT, detail, not excuse, printed=printed, outside=bool(excuse))
    if signalled:
        detail = "ended the worker with a signal such as SIGTERM"
        return Fault(case_id, side, Status.CRASHED, detail, explained=False, printed=printed, outside=True)
    if fatal:
        name = next((name for text, name in _SIGNALS.items() if fatal[1].startswith(text)), "a signal")
        frames = re.findall(r'File ".*/(?:kernels|modules)/(.*)", line (\d+)', trace)
        cause = f"killed the worker with {name} ({fatal[1]})" + (" at {}:{}".format(*frames[0]) if frames else "")
    cause = cause or "ended the worker: it exited" + ("" if exited else ", or was killed with SIGKILL")
    return Fault(case_id, side, Status.CRASHED, cause, bool(fatal) or exited, _candidates_frames(trace), printed)


def _slower_side(state: _State) -> Side:
    """The one that used the time, which need not be the one that was running at the end."""
    running_s = time.monotonic() - state.since
    lead_s = state.candidate_s - state.reference_s + (running_s if state.in_candidate else -running_s)
    return Side.CANDIDATE if lead_s >= 0 else Side.REFERENCE


def _excuse_for_overrunning(found: LiveWorker | None, state: _State, timeout_s: float) -> str | None:
    if found and found.frozen:
        return "its process was stopped"
    if found and found.queued_s - state.queued_before_s > timeout_s / 2:
        return "its process waited for a core for most of that time"
    return None


def kill_worker(folder: str) -> LiveWorker | None:
    """Says how its process was doing, if there still was one."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        pid, created = Path(folder, "process").read_text().split()
        process = psutil.Process(int(pid))
        if abs(process.create_time() - float(created)) < 2:  # The id is not another's by now. Clocks are adjusted.
            frozen = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            found = LiveWorker(frozen, _queued_s(process.pid))
            process.kill()
            return found
    return None


def _flush_output() -> None:
    with contextlib.suppress(ValueError, OSError, AttributeError):  # A kernel may have closed or replaced the stream.
        sys.stdout.flush()
    _LIBC.fflush(None)


def _tail(file: Path) -> str | None:
    with file.open("rb") as source:
        start = source.seek(max(0, file.stat().st_size - _TAIL_BYTES))
        text = _RAYS_NOTICE.split(source.read(_TAIL_BYTES).decode(errors="replace"))[0]
    if start:  # What was read may begin inside a secret, where nothing shows that it is one.
        text = "..." + re.sub(r"\A\S+(?=\s)", "", text)
    return shorten(text, tail=_PRINTED_CHARACTERS) or None


def _candidates_frames(trace: str) -> str | None:
    """The stack at a fatal signal, innermost first, as far as the first frame of the engine."""
    return _WORKERS_FOLDER.sub("", _ENGINES_FRAMES.split(trace)[0]) or None


def clean_up(*folders: str) -> None:
    """End the processes that these workers started, even those that left their group, and remove the workers' files."""
    kill_descendants(MARK, folders)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
