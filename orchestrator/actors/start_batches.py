"""Has a worker's fresh processes start together.

While one starts, nothing else runs on its GPU. On an H100 one alone takes 1.1 s, and four together 2.3 s.
"""

import contextlib
import threading
from collections.abc import Iterator

_WAITING_FOR_EACH_BUSY = 2


class StartBatches:
    def __init__(self, patience_s: float = 4.0) -> None:
        self._patience_s, self._changed = patience_s, threading.Condition()
        self._busy = self._waiting = self._batch = 0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """A process has a task during the block."""
        with self._changed:
            self._busy += 1
        try:
            yield
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def wait_for_others(self) -> None:
        """Returns once the GPU is about to run out of work. All who are waiting then go."""
        with self._changed:
            batch, self._waiting = self._batch, self._waiting + 1
            self._changed.wait_for(
                lambda: self._batch != batch or self._waiting >= _WAITING_FOR_EACH_BUSY * self._busy, self._patience_s
            )
            if self._batch == batch:
                self._batch, self._waiting = batch + 1, 0
                self._changed.notify_all()
