"""Marks the time that compilers take. It has a limit of its own, and is spent without the GPU lease."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator

from orchestrator.errors import message_of
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.redaction import redact, shorten

_MARK = "raised_by_a_build"
# As gcc, clang, nvcc, ptxas and the linker word an error.
_ERROR_LINE = re.compile(r"(?m)^.*(?:\b(?:error|fatal)(?: #[\w-]+)? *: |undefined reference to |ld: cannot find ).*")
_SUMMARIES = ("collect2:", "ninja:")
_MAX_LINES = 3


class BuildClock:
    def __init__(self) -> None:
        self.spent_s = 0.0
        self.report: Callable[[bool], None] = lambda is_building: None
        self._under_way = threading.Lock()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Goes around a compiler. One may call another."""
        with LEASE.released(), contextlib.ExitStack() as stack:
            if self._under_way.acquire(blocking=False):
                stack.callback(self._end, LEASE.clock())
                self.report(True)
            try:
                yield
            except Exception as error:
                vars(error)[_MARK] = True
                raise

    def _end(self, started: float) -> None:
        self.spent_s += LEASE.clock() - started
        self.report(False)
        self._under_way.release()


BUILDS = BuildClock()


def is_build_error(error: BaseException) -> bool:
    return _MARK in vars(error)


def compiler_errors(error: BaseException) -> str | None:
    """The first errors in the output of a C++ or CUDA build, without its commands and its folders."""
    lines = _ERROR_LINE.findall(redact(message_of(error))) if is_build_error(error) else []
    lines = [re.sub(r"^\S*/", "", line.strip()) for line in lines if not line.startswith(_SUMMARIES)]
    return "; ".join(shorten(line, head=300) for line in list(dict.fromkeys(lines))[:_MAX_LINES]) or None
