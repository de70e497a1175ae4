"""Standard output and error that never raise, so that what a command does and concludes depends on no reader."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from orchestrator.redaction import redact_variables


class Stream:
    """Passes text on, without the values of secret variables, until that fails, and from then on drops it."""

    def __init__(self, target: TextIO) -> None:
        self._target = target
        self._error: OSError | None = None

    @property
    def failure(self) -> str | None:
        """Why output was lost. A reader that has left, as `head` does, has lost nothing that it wanted."""
        if self._error is None or isinstance(self._error, ConnectionError):
            return None
        return self._error.strerror or os.strerror(errno.EBADF)

    def write(self, text: str) -> int:
        shown = redact_variables(text) if isinstance(text, str) else text
        with self._noting_failure():
            try:
                self._target.write(shown)
            except UnicodeEncodeError as error:
                self._target.write(shown.encode(error.encoding, "backslashreplace").decode(error.encoding))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if not self._target.closed:
            with self._noting_failure():
                self._target.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error
            # Python flushes what is left in the buffer as it exits, and would exit 120 if that failed too.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._target.fileno())


@contextlib.contextmanager
def guarded() -> Iterator[Stream]:
    """Puts a `Stream` in the place of each, and gives the one for standard output."""
    before = sys.stdout, sys.stderr
    with contextlib.ExitStack() as stack:
        stdout, stderr = (Stream(stack.enter_context(_usable(stream))) for stream in before)
        sys.stdout, sys.stderr = stdout, stderr
        try:
            yield stdout
        finally:
            stdout.flush()
            stderr.flush()
            sys.stdout, sys.stderr = before


@contextlib.contextmanager
def _usable(stream: TextIO | None) -> Iterator[TextIO]:
    if stream is None:  # It was closed, as by `>&-`. This takes its number, and refuses every write.
        with open(os.devnull) as unwritable:  # noqa: PTH123
            yield unwritable
    elif _is_non_blocking(stream):  # Some CI runners make such pipes, which fail whenever their reader is slow.
        os.set_blocking(stream.fileno(), True)
        try:
            yield stream
        finally:
            os.set_blocking(stream.fileno(), False)
    else:
        yield stream


def _is_non_blocking(stream: TextIO) -> bool:
    try:
        return not os.get_blocking(stream.fileno())
    except (OSError, ValueError, AttributeError):
        return False
