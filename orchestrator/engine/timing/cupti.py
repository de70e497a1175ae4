"""The start and end of everything that runs on the GPU, from CUPTI's activity records.

This calls the CUPTI library that PyTorch ships with. `torch.profiler` reaches the same records, but it hands them over
only when a session ends, and a session costs more than all the samples of a typical case.
"""

import ctypes
import struct
import time
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import TimerFailed

_MEMCPY, _MEMSET, _KERNEL = 1, 2, 10  # CUpti_ActivityKind
_FORCED = 1
_BUFFER_BYTES = 1 << 20  # about 4,800 kernels
# These fields have kept their places in every version of the records: kind, start, end, correlation id, and name.
_KERNEL_FIELDS = struct.Struct("=I12xQQ60xI8xQ")
_MEMORY_FIELDS = struct.Struct("=I12xQQ12xI")
_SAME_CLOCK_NS = 10**10  # Far more than CUPTI's clock drifts from the host's, and far less than any other differs.

_size_p, _void_pp = ctypes.POINTER(ctypes.c_size_t), ctypes.POINTER(ctypes.c_void_p)
_Request = ctypes.CFUNCTYPE(None, _void_pp, _size_p, _size_p)
_Complete = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)


class CuptiError(TimerFailed):
    pass


class Activity(NamedTuple):
    order: int  # of launch, on the host
    start_ns: int
    end_ns: int
    name: int  # the address of a kernel's name, which is the same for each launch; 0 for a copy or a fill


class _Reading(NamedTuple):
    """CUPTI's clock, and the host's at the same moment."""

    ticks: int
    monotonic_ns: int


def loaded_library(maps: Path = Path("/proc/self/maps")) -> str:
    """The file that PyTorch has loaded. Its path is the sixth field of a line, and may hold spaces."""
    for line in maps.read_text(errors="surrogateescape").splitlines():
        path = Path(line.split(maxsplit=5)[-1].removesuffix(" (deleted)"))
        if path.name.startswith("libcupti") and ".so" in path.name:
            return str(path)
    raise CuptiError("this build of PyTorch does not load CUPTI")


class Cupti:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(loaded_library())
        self._buffers: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self._spare: list[int] = []
        self._records: list[Activity] = []
        self._callbacks = _Request(self._lend_buffer), _Complete(self._read_buffer)

    def start(self) -> None:
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)  # again each time: a profiler may have run
        for kind in (_KERNEL, _MEMCPY, _MEMSET):
            self._call("cuptiActivityEnable", kind)
        self._started = self._read_clock()

    def stop(self) -> None:
        for kind in (_KERNEL, _MEMCPY, _MEMSET):
            self._call("cuptiActivityDisable", kind)

    def take(self) -> list[Activity]:
        """What ran since the last call, in launch order. The device must be idle."""
        self._call("cuptiActivityFlushAll", 0)
        if len(self._spare) < len(self._buffers):  # CUPTI kept one back; forcing costs half a millisecond more
            self._call("cuptiActivityFlushAll", _FORCED)
        records, self._records = self._records, []
        return self._in_nanoseconds(sorted(records))

    def _in_nanoseconds(self, records: list[Activity]) -> list[Activity]:
        """`torch.profiler` swaps CUPTI's clock for the CPU's cycle counter, and there is no way to swap it back."""
        started, now = self._started, self._read_clock()
        earliest, latest = started.ticks - _SAME_CLOCK_NS, now.ticks + _SAME_CLOCK_NS
        swapped = not 0 < now.ticks - started.ticks < 10 * (now.monotonic_ns - started.monotonic_ns) + _SAME_CLOCK_NS
        if swapped or not all(earliest < record.start_ns <= record.end_ns < latest for record in records):
            raise CuptiError("CUPTI's clock changed while it was timing")
        if abs(now.ticks - time.time_ns()) < _SAME_CLOCK_NS:
            return records
        ns_per_tick = (now.monotonic_ns - started.monotonic_ns) / (now.ticks - started.ticks)

        def ns(ticks: int) -> int:
            return round((ticks - started.ticks) * ns_per_tick)

        return [record._replace(start_ns=ns(record.start_ns), end_ns=ns(record.end_ns)) for record in records]

    def _read_clock(self) -> _Reading:
        """The quickest of a few tries, since the process may be made to wait between reading the two clocks."""
        ticks, tries = ctypes.c_uint64(), []
        for _ in range(3):
            before = time.monotonic_ns()
            self._call("cuptiGetTimestamp", ctypes.byref(ticks))
            after = time.monotonic_ns()
            tries.append((after - before, _Reading(ticks.value, (before + after) // 2)))
        return min(tries)[1]

    def _call(self, function: str, *args: object) -> None:
        if code := getattr(self._library, function)(*args):
            raise CuptiError(f"{function} failed with CUPTI error {code}")

    def _lend_buffer(self, address: _void_pp, size: _size_p, max_records: _size_p) -> None:  # type: ignore[valid-type]
        if not self._spare:
            buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
            self._buffers[ctypes.addressof(buffer)] = buffer
            self._spare.append(ctypes.addressof(buffer))
        address[0], size[0], max_records[0] = self._spare.pop(), _BUFFER_BYTES, 0  # type: ignore[index]

    def _read_buffer(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        buffer, cursor = self._buffers[address], ctypes.c_void_p()
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(used), ctypes.byref(cursor)
        while used and not self._library.cuptiActivityGetNextRecord(*arguments):
            offset = (cursor.value or 0) - address
            kind, start, end, order = _MEMORY_FIELDS.unpack_from(buffer, offset)
            if kind == _KERNEL:
                _, start, end, order, name = _KERNEL_FIELDS.unpack_from(buffer, offset)
                self._records.append(Activity(order, start, end, name))
            elif kind in (_MEMCPY, _MEMSET):
                self._records.append(Activity(order, start, end, 0))
        self._spare.append(address)
