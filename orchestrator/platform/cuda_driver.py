"""The few calls of the CUDA driver that PyTorch does not offer. Most act on the current context."""

import ctypes
import mmap
import uuid
from collections.abc import Set
from functools import cache
from typing import Any

_MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS = 36, 37  # CUdevice_attribute
_PERSISTING_L2_BYTES = 6  # CUlimit
_ACCESS_POLICY_WINDOW = 1  # CUstreamAttrID
_KERNEL_NODE = 0  # CUgraphNodeType
_PROGRAMMATIC_EDGE = 1  # CUgraphDependencyType, the third byte of CUgraphEdgeData
_INSTANCE_FLAGS = 1 | 8  # As PyTorch gives them: free a replay's allocations at the next, and heed priorities.
_DEVICE_MAPPED, _AT_LEAST, _UNTIMED = 2, 0, 2  # Flags for registered memory, a wait for a value, and an event.
_EMPTY_KERNEL = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n"
_NO_WINDOW = ctypes.create_string_buffer(64)  # A CUstreamAttrValue of zeros.
_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES, _PREFER_SHARED = 8, 1  # CUfunction_attribute and CUfunc_cache


class DriverError(RuntimeError):
    pass


class DriverOutOfMemory(DriverError):
    pass


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *args: object) -> None:
    if code := getattr(_library(), function)(*args):
        kind = DriverOutOfMemory if code == _OUT_OF_MEMORY else DriverError
        raise kind(f"{function} failed with CUDA error {code}")


def entry_point(function: str) -> Any:
    """For a caller that cannot spare the time that `call` takes. It returns the error's code."""
    return getattr(_library(), function)


def require_context(device_index: int) -> None:
    """A thread has none until it has called the CUDA runtime."""
    context = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device_index)
        call("cuCtxSetCurrent", context)


@cache
def load_kernel(cubin: bytes, name: str, shared_bytes: int, device_index: int) -> int:
    """Its CUfunction, which lasts as long as the process. That GPU must be the current one."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    require_context(device_index)
    call("cuModuleLoadData", ctypes.byref(module), cubin)
    call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    if shared_bytes > 48 << 10:
        call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function.value or 0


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


def forbid_persisting_l2() -> None:
    """Sets none of L2 aside, so that no kernel can keep lines there until it has asked the driver for room."""
    _library().cuCtxSetLimit(_PERSISTING_L2_BYTES, ctypes.c_size_t(0))


@cache
def device_address(address: int) -> ctypes.c_uint64:
    """Lets the GPU read the page of host memory that starts at `address`."""
    found = ctypes.c_uint64()
    call("cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), _DEVICE_MAPPED)
    call("cuMemHostGetDevicePointer_v2", ctypes.byref(found), ctypes.c_void_p(address), 0)
    return found


def hold_default_stream(address: int, value: int) -> None:
    """Later work waits until the 32-bit word at `address` has reached `value`. The GPU is free for others meanwhile."""
    call("cuStreamWaitValue32_v2", None, device_address(address), ctypes.c_uint32(value), _AT_LEAST)


class SecondContext:
    """Another context of this process on a GPU, with a kernel that does nothing. It lasts as long as the process."""

    def __init__(self, device_index: int) -> None:
        self._context, self._kernel, self._before, self._after, module = (ctypes.c_void_p() for _ in range(5))
        call("cuEventCreate", ctypes.byref(self._before), _UNTIMED)
        call("cuCtxCreate_v2", ctypes.byref(self._context), 0, device_index)
        try:
            call("cuEventCreate", ctypes.byref(self._after), _UNTIMED)
            call("cuModuleLoadData", ctypes.byref(module), _EMPTY_KERNEL)
            call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"nothing")
        finally:
            call("cuCtxPopCurrent_v2", None)

    def run(self, stream: int) -> None:
        """Makes the GPU switch to this context and back, at this point of a stream of the current one."""
        call("cuEventRecord", self._before, ctypes.c_void_p(stream))
        call("cuCtxPushCurrent_v2", self._context)
        try:
            call("cuStreamWaitEvent", None, self._before, 0)
            call("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
            call("cuEventRecord", self._after, None)
        finally:
            call("cuCtxPopCurrent_v2", None)
        call("cuStreamWaitEvent", ctypes.c_void_p(stream), self._after, 0)


def upload_graph(instance: int, stream: int) -> None:
    """Otherwise its first launch does that, and takes longer than the others."""
    call("cuGraphUpload", ctypes.c_void_p(instance), ctypes.c_void_p(stream))


class GraphInstance:
    """One of several executable forms of a graph. PyTorch keeps only one."""

    def __init__(self, graph: int, stream: int) -> None:
        self._handle, self._stream = ctypes.c_void_p(), ctypes.c_void_p(stream)
        flags = ctypes.c_uint64(_INSTANCE_FLAGS)
        call("cuGraphInstantiateWithFlags", ctypes.byref(self._handle), ctypes.c_void_p(graph), flags)
        self._is_uploaded = False

    def upload(self) -> None:
        if not self._is_uploaded:
            upload_graph(self._handle.value or 0, self._stream.value or 0)
        self._is_uploaded = True

    def launch(self) -> None:
        call("cuGraphLaunch", self._handle, self._stream)

    def __del__(self) -> None:
        if self._handle:
            _library().cuGraphExecDestroy(self._handle)


def _capture_of(stream: int) -> tuple[ctypes.c_void_p, list[int]]:
    status, graph, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    last = ctypes.POINTER(ctypes.c_void_p)()
    found = map(ctypes.byref, (graph, last, count))
    call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), ctypes.byref(status), None, *found)
    return graph, last[: count.value] if count.value else []


def captured_nodes(stream: int) -> int:
    """How many nodes the graph that a stream is capturing has so far."""
    count = ctypes.c_size_t()
    call("cuGraphGetNodes", _capture_of(stream)[0], None, ctypes.byref(count))
    return count.value


def last_captured_nodes(stream: int) -> list[int]:
    """The nodes that the next one captured on a stream will follow."""
    return _capture_of(stream)[1]


def _edges(graph: int) -> list[tuple[int, int, Any]]:
    """Each edge's source, its target, and its CUgraphEdgeData. A driver before CUDA 12.3 gives none."""
    handle, count = ctypes.c_void_p(graph), ctypes.c_size_t()
    if hasattr(_library(), "cuGraphGetEdges_v2"):
        call("cuGraphGetEdges_v2", handle, None, None, None, ctypes.byref(count))
    sources, targets = (ctypes.c_void_p * count.value)(), (ctypes.c_void_p * count.value)()
    kinds = (ctypes.c_uint8 * 8 * count.value)()
    if count.value:
        call("cuGraphGetEdges_v2", handle, sources, targets, kinds, ctypes.byref(count))
    return list(zip(sources, targets, kinds, strict=True))


def has_branches(graph: int) -> bool:
    edges = _edges(graph)
    return any(len({edge[end] for edge in edges}) < len(edges) for end in (0, 1))


def forbid_early_launches(graph: int, after: Set[int]) -> None:
    """Makes whatever follows these nodes wait for their end, even a programmatic dependent launch."""
    handle = ctypes.c_void_p(graph)
    for source, target, kind in _edges(graph):
        if kind[2] == _PROGRAMMATIC_EDGE and source in after:
            ends = [ctypes.byref(ctypes.c_void_p(node)) for node in (source, target)]
            call("cuGraphRemoveDependencies_v2", handle, *ends, kind, ctypes.c_size_t(1))
            call("cuGraphAddDependencies_v2", handle, *ends, None, ctypes.c_size_t(1))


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
