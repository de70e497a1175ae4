"""A gate on a CUDA stream: work is queued behind it, and starts once the process has the GPU's lease.

The stream waits for a word in host memory. A child process takes the lease and sets that word. A thread could not,
since any call may wait for the GPU while it holds the GIL: to read a value, to load a kernel, or for room in the queue.
"""

import ctypes
import mmap
import os
import select
import time
from collections.abc import Callable
from typing import NoReturn

PATIENCE_S = 0.005  # A process that is silent for this long is taken to be waiting for the GPU.


class _State(ctypes.Structure):
    _fields_ = (("opened", ctypes.c_uint32), ("closed", ctypes.c_uint32), ("deadline", ctypes.c_double))


class StreamGate:
    """Make it before CUDA is started, since it forks."""

    def __init__(self, take_lease: Callable[[], None], hold_stream: Callable[[int, int], None]) -> None:
        """`hold_stream(address, value)` makes the stream wait until the word at that address has reached the value."""
        self._state, self._hold_stream = _State.from_buffer(mmap.mmap(-1, mmap.PAGESIZE)), hold_stream
        (wakes, self._wake), (self._answers, answer) = os.pipe(), os.pipe()
        if not os.fork():
            os.close(self._wake)
            self._keep(wakes, answer, take_lease)
        os.close(wakes)
        os.close(answer)

    @property
    def is_closed(self) -> bool:
        return bool(self._state.opened != self._state.closed)

    def close(self) -> None:
        """`wait_until_open` has to follow, once."""
        self._hold_stream(ctypes.addressof(self._state), self._state.closed + 1)
        self.keep_closed()
        self._state.closed += 1
        os.write(self._wake, b".")

    def keep_closed(self) -> None:
        self._state.deadline = time.monotonic() + PATIENCE_S

    def wait_until_open(self) -> None:
        self._state.deadline = 0.0
        os.write(self._wake, b".")
        if not os.read(self._answers, 1):
            raise ChildProcessError("the process that takes the GPU's lease has died")

    def _keep(self, wakes: int, answer: int, take_lease: Callable[[], None]) -> NoReturn:
        """The child's life. It ends with its parent's end of the pipe."""
        try:
            while True:
                left_s = self._state.deadline - time.monotonic() if self.is_closed else None
                if left_s is not None and left_s <= 0:
                    take_lease()
                    self._state.opened += 1
                    os.write(answer, b".")
                elif select.select([wakes], [], [], left_s)[0] and not os.read(wakes, 64):
                    break
        finally:
            os._exit(0)
