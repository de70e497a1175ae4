"""Starts a launch through ctypes. Its parameters are laid out once, and a call only fills in the addresses.

Triton's own launcher parses every argument and encodes every tensor map each time, and needs a C build for each
signature.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from ctypes import POINTER, c_int, c_uint, c_uint32, c_uint64, c_void_p
from functools import partial

from orchestrator.backends.triton.launch.driver_launch import DriverLaunch, TensorMap
from orchestrator.platform import cuda_driver

_MAP_BYTES = 128  # Its alignment too.
_PROMOTE_TO_128_BYTES, _BIT_TO_REPAIR = 2, 1 << 21
_ANY_ADDRESS = 1 << 32
_OVERLAP = (c_int * 18)(6, 0, 1)  # A CUlaunchAttribute that allows programmatic stream serialisation.


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(c_int)),
        ("attribute_count", c_uint),
    )


def launcher(launch: DriverLaunch) -> Callable[..., None]:
    """Gives `start(stream, *addresses)`, with an address for each pointer and tensor map in turn."""
    parameters, calls = launch.parameters, list[Callable[[], int]]()
    order = sorted(range(len(parameters)), key=lambda at: isinstance(parameters[at], int))
    slots, table = (c_uint64 * len(parameters))(), (c_void_p * len(parameters))()
    for slot, at in enumerate(order):
        parameter, table[at] = parameters[at], ctypes.addressof(slots) + 8 * slot
        if isinstance(parameter, int):
            slots[slot] = parameter
        elif isinstance(parameter, TensorMap):
            encoded, address = _encoded(parameter), c_void_p.from_buffer(slots, 8 * slot)
            table[at] = ctypes.addressof(encoded)
            calls.append(partial(cuda_driver.entry_point("cuTensorMapReplaceAddress"), encoded, address))
    config = _Config(launch.grid, (launch.threads, 1, 1), launch.shared_bytes, None, _OVERLAP, launch.overlaps)
    arguments = ctypes.byref(config), c_void_p(launch.function), table, None
    if all(launch.grid):
        calls.append(partial(cuda_driver.entry_point("cuLaunchKernelEx"), *arguments))
    fill = struct.Struct(f"{sum(not isinstance(one, int) for one in parameters)}Q").pack_into
    lock = threading.Lock()

    def start(stream: int, *addresses: int) -> None:
        with lock:
            fill(slots, 0, *addresses)
            config.stream = stream
            for call in calls:
                if call():
                    _call_with_context(call, launch.device_index)

    return start


def _call_with_context(call: Callable[[], int], device_index: int) -> None:
    cuda_driver.require_context(device_index)
    if code := call():
        raise cuda_driver.DriverError(f"a kernel failed to launch, with CUDA error {code}")


def _encoded(tensor_map: TensorMap) -> ctypes.Array[c_uint64]:
    room, rank = ctypes.create_string_buffer(2 * _MAP_BYTES), len(tensor_map.shape)
    words = (c_uint64 * (_MAP_BYTES // 8)).from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)
    sizes = (c_uint64 * rank)(*tensor_map.shape), (c_uint64 * rank)(*tensor_map.strides)
    box, steps = (c_uint32 * rank)(*tensor_map.box), (c_uint32 * rank)(*[1] * rank)
    cuda_driver.call(
        "cuTensorMapEncodeTiled", words, tensor_map.dtype, rank, c_void_p(_ANY_ADDRESS), *sizes, box, steps, 0,
        tensor_map.swizzle, _PROMOTE_TO_128_BYTES, 0,
    )  # fmt: skip
    if tensor_map.needs_repair:
        words[1] &= ~_BIT_TO_REPAIR
    return words
