"""Exit codes, and the exceptions that cross package boundaries."""

import difflib
from collections.abc import Iterable
from enum import IntEnum

from orchestrator.redaction import redact, shorten


class Exit(IntEnum):
    CLEAN = 0
    BUG = 1
    USAGE = 2
    INCOMPLETE = 3
    NOTHING = 4
    FAILED = 5
    REGRESSION = 6
    INTERRUPTED = 130


def combined(codes: Iterable[Exit]) -> Exit:
    """An interrupt wins; otherwise the lowest code that reports anything."""
    found = set(codes) - {Exit.CLEAN}
    return Exit.INTERRUPTED if Exit.INTERRUPTED in found else min(found, default=Exit.CLEAN)


class UserError(Exception):
    """Something the user can put right. The command line shows the message alone, with no traceback."""

    def __init__(self, message: str, code: Exit = Exit.USAGE) -> None:
        super().__init__(message)
        self.code = code


class Unsupported(Exception):
    """Raised by a kernel to decline a case. The message becomes the row's reason."""


class TimerFailed(RuntimeError):
    """The timer lost its samples, which is no fault of the kernel that was being timed."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error about a mistyped word, or nothing."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def message_of(error: BaseException) -> str:
    try:
        return str(error).encode(errors="replace").decode()
    except Exception:  # A kernel's own class of exception may do anything.
        return ""


def describe(error: BaseException) -> str:
    """An exception on one line of bounded length. Compilers put the cause last, so both ends are kept."""
    text = shorten(" ".join(redact(message_of(error)).split()), head=300, tail=300, gap=" ... ")
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
