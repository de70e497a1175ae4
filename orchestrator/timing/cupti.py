"""The start and end of everything that runs on the GPU, from CUPTI's activity records.

This calls the CUPTI library that PyTorch ships with. `torch.profiler` reaches the same records, but it hands them over
only when a session ends, and a session costs more than all the samples of a typical case.
"""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import TimerFailed

_MEMCPY, _MEMSET, _KERNEL = 1, 2, 10  # CUpti_ActivityKind
_FORCED = 1
_BUFFER_BYTES = 1 << 20  # about 4,800 kernels
# These fields have kept their places in every version of the records: kind, start, end, correlation id, and name.
_KERNEL_FIELDS = struct.Struct("=I12xQQ60xI8xQ")
_MEMORY_FIELDS = struct.Struct("=I12xQQ12xI")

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


class Cupti:
    def __init__(self) -> None:
        loaded = [
            line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libcupti.so" in line
        ]
        if not loaded:
            raise CuptiError("this build of PyTorch does not load CUPTI")
        self._library = ctypes.CDLL(loaded[0])
        self._buffers: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self._spare: list[int] = []
        self._records: list[Activity] = []
        self._callbacks = _Request(self._lend_buffer), _Complete(self._read_buffer)

    def start(self) -> None:
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)  # again each time: a profiler may have run
        for kind in (_KERNEL, _MEMCPY, _MEMSET):
            self._call("cuptiActivityEnable", kind)

    def stop(self) -> None:
        for kind in (_KERNEL, _MEMCPY, _MEMSET):
            self._call("cuptiActivityDisable", kind)

    def take(self) -> list[Activity]:
        """What ran since the last call, in launch order. The device must be idle."""
        self._call("cuptiActivityFlushAll", 0)
        if len(self._spare) < len(self._buffers):  # CUPTI kept one back; forcing costs half a millisecond more
            self._call("cuptiActivityFlushAll", _FORCED)
        records, self._records = self._records, []
        return sorted(records)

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
