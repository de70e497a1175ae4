"""When a kernel kills or hangs this very process: show where, and exit as a sweep would."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
from collections.abc import Callable, Iterator

_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_STDERR = 2


@contextlib.contextmanager
def on_death(report: Callable[[signal.Signals], int], timeout_s: float | None) -> Iterator[None]:
    """After a fatal signal, or SIGALRM at the timeout, prints the stack and exits with the code that `report` gives.

    Python's own handlers run only once C code has returned, which it never does here. So the handler is set from C.
    """

    def handle(number: int) -> None:
        code = 1
        try:
            sys.stdout.flush()
            faulthandler.dump_traceback(_STDERR, all_threads=False)
            code = report(signal.Signals(number))
            sys.stdout.flush()
        finally:
            os._exit(code)

    set_handler = ctypes.CDLL(None).signal
    set_handler.restype, set_handler.argtypes = ctypes.c_void_p, [ctypes.c_int, ctypes.c_void_p]
    handler = _Handler(handle)
    numbers = [*_FATAL, *([signal.SIGALRM] if timeout_s else [])]
    before = {number: set_handler(number, ctypes.cast(handler, ctypes.c_void_p)) for number in numbers}
    timer = signal.setitimer(signal.ITIMER_REAL, timeout_s) if timeout_s else None
    try:
        yield
    finally:
        if timer:
            signal.setitimer(signal.ITIMER_REAL, *timer)
        for number, previous in before.items():
            set_handler(number, previous)
