"""The few calls of the CUDA driver that PyTorch does not offer. Most act on the current context."""

import ctypes
import uuid
from functools import cache

_MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS = 36, 37  # CUdevice_attribute
_PERSISTING_L2_BYTES = 6  # CUlimit
_ACCESS_POLICY_WINDOW = 1  # CUstreamAttrID
_KERNEL_NODE = 0  # CUgraphNodeType
_NO_WINDOW = ctypes.create_string_buffer(64)  # A CUstreamAttrValue of zeros.


class DriverError(RuntimeError):
    pass


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *args: object) -> None:
    if code := getattr(_library(), function)(*args):
        raise DriverError(f"{function} failed with CUDA error {code}")


def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None without a driver. It does not start CUDA."""
    number = ctypes.c_int()
    try:
        call("cuDriverGetVersion", ctypes.byref(number))
    except (OSError, DriverError):
        return None
    return number.value // 1000, number.value % 1000 // 10


def uuid_of(device_index: int) -> str | None:
    """Without NVML's prefix, GPU- or MIG-. It starts CUDA, but makes no context."""
    found = ctypes.create_string_buffer(16)
    try:
        call("cuInit", 0)
        call("cuDeviceGetUuid_v2", found, device_index)
    except (OSError, DriverError):
        return None
    return str(uuid.UUID(bytes=found.raw))


def peak_gb_per_s(device_index: int) -> float:
    """What the memory's bus can carry: its width, twice in each clock cycle."""
    clock, width = ctypes.c_int(), ctypes.c_int()
    call("cuDeviceGetAttribute", ctypes.byref(clock), _MEMORY_CLOCK_KHZ, device_index)
    call("cuDeviceGetAttribute", ctypes.byref(width), _MEMORY_BUS_BITS, device_index)
    return 2 * clock.value * width.value / 8 / 1e6


def persisting_l2_bytes() -> int:
    """How much of L2 is set aside for persisting lines. It is 0 on a GPU that has none."""
    size = ctypes.c_size_t()
    _library().cuCtxGetLimit(ctypes.byref(size), _PERSISTING_L2_BYTES)
    return size.value


def release_persisting_l2(stream: int, set_aside_bytes: int) -> None:
    """Undoes whatever pinned data in L2. Errors are skipped, since they mean that the GPU cannot pin any."""
    library = _library()
    library.cuStreamSetAttribute(ctypes.c_void_p(stream), _ACCESS_POLICY_WINDOW, _NO_WINDOW)
    library.cuCtxResetPersistingL2Cache()
    if persisting_l2_bytes() != set_aside_bytes:
        library.cuCtxSetLimit(_PERSISTING_L2_BYTES, ctypes.c_size_t(set_aside_bytes))


def upload_graph(instance: int, stream: int) -> None:
    """Otherwise its first launch does that, and takes longer than the others."""
    call("cuGraphUpload", ctypes.c_void_p(instance), ctypes.c_void_p(stream))


def captured_nodes(stream: int) -> int:
    """How many nodes the graph that a stream is capturing has so far."""
    status, graph, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    call(
        "cuStreamGetCaptureInfo_v2",
        ctypes.c_void_p(stream),
        ctypes.byref(status),
        None,
        ctypes.byref(graph),
        None,
        None,
    )
    call("cuGraphGetNodes", graph, None, ctypes.byref(count))
    return count.value


def kernel_names(graph: int) -> list[str] | None:
    """The mangled name of each kernel in a graph. None if the driver cannot tell."""
    count, kind, name, names = ctypes.c_size_t(), ctypes.c_int(), ctypes.c_char_p(), []
    call("cuGraphGetNodes", ctypes.c_void_p(graph), None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    call("cuGraphGetNodes", ctypes.c_void_p(graph), nodes, ctypes.byref(count))
    parameters = (ctypes.c_void_p * 16)()  # Room for a CUDA_KERNEL_NODE_PARAMS, which starts with the function.
    for node in map(ctypes.c_void_p, nodes):
        call("cuGraphNodeGetType", node, ctypes.byref(kind))
        if kind.value == _KERNEL_NODE:
            try:
                call("cuGraphKernelNodeGetParams_v2", node, parameters)
                call("cuFuncGetName", ctypes.byref(name), ctypes.c_void_p(parameters[0]))
            except (DriverError, AttributeError):  # Drivers before CUDA 12.3 lack the second.
                return None
            names.append((name.value or b"").decode(errors="replace"))
    return names
