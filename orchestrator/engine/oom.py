"""Whether a GPU ran out of memory because other processes hold it, which is no fault of a kernel."""

import re
from dataclasses import dataclass

OWN_CONTEXT_BYTES = 2 << 30  # A process's CUDA context and libraries lie outside PyTorch's allocator, and under this.
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|_ALLOC_FAILED|cudaErrorMemoryAllocation")
_REQUEST = re.compile(r"Tried to allocate (?:more than )?([\d.]+) ?([KMGTPE]?)")


@dataclass(frozen=True)
class GpuMemoryUse:
    total: int
    free: int
    reserved: int  # By this process's PyTorch.

    @property
    def foreign(self) -> int:
        """The least that is held by others, or by a kernel that calls `cudaMalloc` itself."""
        return max(0, self.total - self.free - self.reserved - OWN_CONTEXT_BYTES)


def is_out_of_memory(reason: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(reason))


def held_by_others(now: GpuMemoryUse, at_start: GpuMemoryUse, shared: bool) -> int:
    """`shared` says that NVML sees another process. It cannot from a container, so what came first counts too."""
    return now.foreign if shared else min(now.foreign, at_start.foreign)


def could_fit_alone(reason: str, input_bytes: int, memory: GpuMemoryUse) -> bool:
    """Whether an empty card could hold both sides' inputs, and grant the allocation that failed."""
    if 2 * input_bytes > memory.total:
        return False
    request = _REQUEST.search(reason)
    return not request or float(request[1]) * 1024 ** " KMGTPE".index(request[2] or " ") <= memory.total
