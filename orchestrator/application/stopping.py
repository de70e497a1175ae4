"""Signals that stop a command, and the end of a process that cannot wait for Ray, a reader or the lake."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orchestrator.errors import Exit

LIMIT_S = 12.0  # From a signal to the end of the process, whatever is left undone.
_LAST_ACT_S = 1.0
# Besides Ctrl-C and SIGTERM: a terminal that closes, Ctrl-\, and the warnings that batch systems send before a kill.
_ALWAYS = (signal.SIGINT, signal.SIGTERM)
_UNLESS_TAKEN = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


@dataclass
class _Process:
    is_ours: bool = False  # It exists to run one command, and so may be ended from here.
    has_lost_ray: bool = False


PROCESS = _Process()


def run_as_process(command: Callable[[], int]) -> int:
    PROCESS.is_ours = True
    code = command()
    if PROCESS.has_lost_ray:  # An orderly exit would wait for Ray's threads, which wait for a Ray that is gone.
        os._exit(code)
    return code


class Interrupt:
    """Notes when a signal came. The command then stops by itself, at its next chance."""

    def __init__(self) -> None:
        self.at: float | None = None
        free = [number for number in _UNLESS_TAKEN if signal.getsignal(number) is signal.SIG_DFL]  # Not under nohup.
        self._before = {number: signal.getsignal(number) for number in (*_ALWAYS, *free)}

    @contextlib.contextmanager
    def caught(self, *last_acts: Callable[[], None]) -> Iterator[None]:
        """`last_acts` are tried if the process has to be ended at the limit."""
        self.listen()
        if PROCESS.is_ours:
            threading.Thread(target=self._enforce_limit, args=last_acts, name="stop-limit", daemon=True).start()
        try:
            yield
        finally:
            if not (PROCESS.is_ours and self.at):  # A second signal must not cut the ending short.
                for number, handler in self._before.items():
                    signal.signal(number, handler)

    def listen(self) -> None:
        """Call this again after Ray has started, since it puts in a handler of its own."""
        for number in self._before:
            signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self.at = self.at or time.monotonic()

    def _enforce_limit(self, *last_acts: Callable[[], None]) -> None:
        while not (self.at and time.monotonic() > self.at + LIMIT_S):
            time.sleep(0.25)
        for act in (*last_acts, sys.stdout.flush):  # Any of them may block, as the command has.
            threading.Thread(target=act, daemon=True).start()
        time.sleep(_LAST_ACT_S)
        os._exit(Exit.INTERRUPTED)
