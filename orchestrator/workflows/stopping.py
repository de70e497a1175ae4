"""Signals that stop a command, and the end of a process that cannot wait for Ray, a reader or the lake."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orchestrator.errors import Exit

LIMIT_S = 11.0  # From a signal, or from Ray's last answer, to the end of the process, whatever is left undone.
_LAST_ACTS_S = 1.0
_TICK_S = 0.1
# Besides Ctrl-C and SIGTERM: a terminal that closes, Ctrl-\, and the warnings that batch systems send before a kill.
_ALWAYS = (signal.SIGINT, signal.SIGTERM)
_UNLESS_TAKEN = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


@dataclass
class _Process:
    is_ours: bool = False  # It exists to run one command, and so may be ended from here.
    has_lost_ray: bool = False


PROCESS = _Process()


@dataclass(frozen=True)
class Stop:
    """A reason for the command to end soon."""

    code: Exit
    unnoticed_s: float = 0.0  # How much of the limit had passed before the reason was known.


def run_as_process(command: Callable[[], int]) -> int:
    PROCESS.is_ours = True
    code = command()
    if PROCESS.has_lost_ray:  # An orderly exit would wait for Ray's threads, which wait for a Ray that is gone.
        os._exit(code)
    return code


def enforce_limit(current_stop: Callable[[], Stop | None], *last_acts: Callable[[], None]) -> None:
    """From now on, a process that has had a reason to stop for too long is ended, after a try at `last_acts`."""

    def watch() -> None:
        stop, due = None, math.inf
        while not stop or time.monotonic() < due:
            time.sleep(_TICK_S)
            stop = current_stop()
            due = min(due, time.monotonic() + LIMIT_S - stop.unnoticed_s) if stop else math.inf
        _try_briefly(*last_acts, sys.stdout.flush)
        os._exit(stop.code)

    if PROCESS.is_ours:
        threading.Thread(target=watch, name="stop-limit", daemon=True).start()


def _try_briefly(*acts: Callable[[], None]) -> None:
    """Each has a thread, since any of them may block, as the command has."""
    due = time.monotonic() + _LAST_ACTS_S
    threads = [threading.Thread(target=act, daemon=True) for act in acts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(due - time.monotonic())


class Interrupt:
    """Notes when a signal came. The command then stops by itself, at its next chance."""

    def __init__(self) -> None:
        self.at: float | None = None
        self._is_catching = False
        free = [number for number in _UNLESS_TAKEN if signal.getsignal(number) is signal.SIG_DFL]  # Not under nohup.
        self._before = {number: signal.getsignal(number) for number in (*_ALWAYS, *free)}

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        self._is_catching = True
        self.listen()
        try:
            yield
        finally:
            if not (PROCESS.is_ours and self.at):  # A second signal must not cut the ending short.
                for number, handler in self._before.items():
                    signal.signal(number, handler)

    def listen(self) -> None:
        """Call this again after Ray has started, since it puts in a handler of its own."""
        for number in self._before if self._is_catching else ():
            signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self.at = self.at or time.monotonic()
