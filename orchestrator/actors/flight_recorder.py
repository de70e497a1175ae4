"""An engine process's flight recorder: files that tell its worker what it is doing, and what killed it.

A write here is a store to shared memory, cheap enough for every timed call.
"""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import re
import signal
import sys
import weakref
from pathlib import Path

from orchestrator.platform.gpu_lease import Access
from orchestrator.records import Fault, Side, Status, Waits
from orchestrator.redaction import shorten

_SIDE, _LEASE, _BUILD, _STEP = range(4)  # The bytes of the state.
_STATE_BYTES = 4
_LEASE_STATES = (Access.NONE, Access.SHARED, Access.EXCLUSIVE, None)  # The last stands for waiting.
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
# What operators, batch systems and terminals send. No fault of a kernel raises any of these.
_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
STACK_SIGNAL = signal.SIGURG  # A process that has no handler for it yet ignores it.
_PRINTED_CHARACTERS = 4000
_TAIL_BYTES = 1 << 16
_WORKERS_FOLDER = re.compile(r'(?<=File ").*/(?:kernels|modules)/')
_ENGINES_FRAMES = re.compile(r'(?m)^  File ".*/orchestrator/(?!backends/)|^\nExtension modules')
_IN_COLLECTIVE = re.compile(r'File "[^"]*/(torch/(distributed|cuda|_ops)|orchestrator/(?!backends/))')
_LIBC = ctypes.CDLL(None)


class FlightRecord:
    """The worker's side. It is made before the process, which may do anything to the files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (folder / "state").write_bytes(bytes(_STATE_BYTES))
        for name in ("trace", "printed"):
            (folder / name).touch(0o600)
        self._file = (folder / "state").open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    @property
    def _state(self) -> bytes:
        return os.pread(self._file.fileno(), _STATE_BYTES, 0).ljust(_STATE_BYTES, b"\0")

    @property
    def is_building(self) -> bool:
        return bool(self._state[_BUILD])

    @property
    def step(self) -> int:
        """It changes whenever a side is entered."""
        return self._state[_STEP]

    @property
    def side(self) -> Side:
        return Side.CANDIDATE if self._state[_SIDE] else Side.REFERENCE

    @property
    def access(self) -> Access | None:
        """What the process holds of the GPU's lease, or None while it waits for that."""
        return _LEASE_STATES[self._state[_LEASE] % len(_LEASE_STATES)]

    def printed(self) -> str | None:
        return _tail(self._folder / "printed")

    def has_crashed(self) -> bool:
        """A process that has can take long to die, as when it dumps core."""
        return "Fatal Python error" in self._trace()

    def death(self, case_id: str, exit_code: int | None) -> Fault:
        """Why the process died. `exit_code` is negative for a signal, and None if it is not known."""
        trace, explained, outside = self._trace(), True, False
        if fatal := re.search(r"Fatal Python error: (.*)", trace):
            name = next((name for text, name in _SIGNALS.items() if fatal[1].startswith(text)), "a signal")
            frames = re.findall(r'File ".*/(?:kernels|modules)/(.*)", line (\d+)', trace)
            cause = f"killed the worker with {name} ({fatal[1]})" + (" at {}:{}".format(*frames[0]) if frames else "")
        elif exit_code is not None and exit_code >= 0:
            cause = "ended the worker: it exited"
        elif exit_code and -exit_code in _FROM_OUTSIDE:
            cause, explained, outside = "ended the worker with a signal such as SIGTERM", False, True
        else:
            cause, explained = "ended the worker: it was killed, as by SIGKILL", False
        traceback = _frames_of_candidate(trace)
        return Fault(case_id, self.side, Status.CRASHED, cause, explained, traceback, self.printed(), outside)

    def whereabouts(self) -> tuple[str | None, Waits]:
        """After a rank has been sent `STACK_SIGNAL`: its candidate's frames, and what they show it to wait for."""
        stack = self._trace()
        innermost = next(iter(re.findall(r"File .*", stack)), "")
        waits = Waits.COLLECTIVE if _IN_COLLECTIVE.match(innermost) else Waits.NOTHING
        return _frames_of_candidate(stack), Waits.RANKS if self.access is None else waits

    def _trace(self) -> str:
        return _read(self._folder / "trace").decode(errors="replace")


class FlightRecorder:
    """The engine process's side. From now on, all that it prints goes to a file: from Python, from C and from a GPU."""

    def __init__(self, folder: Path) -> None:
        self._state, self._printed_file = _mapped(folder / "state"), folder / "printed"
        self._trace = (folder / "trace").open("w")
        faulthandler.enable(self._trace, all_threads=False)
        for number in _FROM_OUTSIDE:  # They end the process at once, and raise nothing inside a kernel.
            signal.signal(number, signal.SIG_DFL)
        self._printed = os.open(self._printed_file, os.O_WRONLY | os.O_APPEND)
        for descriptor in (1, 2):
            os.dup2(self._printed, descriptor)
        sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        self.enter(Side.REFERENCE)

    def printed(self) -> str | None:
        """The end of what has been printed since the case began."""
        _flush_output()
        return _tail(self._printed_file)

    def begin(self) -> None:
        _flush_output()
        os.ftruncate(self._printed, 0)
        self.enter(Side.REFERENCE)

    def enter(self, side: Side) -> None:
        self.side, self._state[_SIDE] = side, side is Side.CANDIDATE
        self._state[_STEP] = (self._state[_STEP] + 1) % 256

    def build(self, is_building: bool) -> None:
        self._state[_BUILD] = is_building

    def hold(self, access: Access | None) -> None:
        self._state[_LEASE] = _LEASE_STATES.index(access)

    def wait_for_ranks(self, is_waiting: bool) -> None:
        """Like a wait for the lease, it is no part of this process's time."""
        self.hold(None if is_waiting else Access.NONE)

    def show_stack_on_request(self) -> None:
        faulthandler.register(STACK_SIGNAL, self._trace, all_threads=False)


def _frames_of_candidate(trace: str) -> str | None:
    return _WORKERS_FOLDER.sub("", _ENGINES_FRAMES.split(trace)[0]) or None


def _mapped(file: Path) -> mmap.mmap:
    with file.open("r+b") as opened:
        return mmap.mmap(opened.fileno(), 0)


def _flush_output() -> None:
    with contextlib.suppress(ValueError, OSError, AttributeError):  # A kernel may have closed or replaced the stream.
        sys.stdout.flush()
    _LIBC.fflush(None)


def _read(file: Path) -> bytes:
    """Its end. A kernel, or whatever cleans the temporary folder, may have removed it."""
    # A link or a pipe in its place must not have the worker read another file, or wait.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), os.fdopen(os.open(file, flags), "rb") as source:
        source.seek(max(0, file.stat().st_size - _TAIL_BYTES))
        return source.read(_TAIL_BYTES)
    return b""


def _tail(file: Path) -> str | None:
    end = _read(file)
    text = end.decode(errors="replace")
    if len(end) == _TAIL_BYTES:  # What was read may begin inside a secret, where nothing shows that it is one.
        text = "..." + re.sub(r"\A\S+(?=\s)", "", text)
    return shorten(text, tail=_PRINTED_CHARACTERS) or None
