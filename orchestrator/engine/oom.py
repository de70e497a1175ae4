"""Recognises an out-of-memory error, and tells whether other processes caused it, which is no fault of a kernel."""

import re
from dataclasses import dataclass

import torch

from orchestrator.errors import message_of

OWN_CONTEXT_BYTES = 2 << 30  # A process's CUDA context and libraries lie outside PyTorch's allocator, and under this.
# The CUDA runtime, cuBLAS, cuDNN and Triton's launcher raise a plain RuntimeError, which only their words identify.
_CUDA_ALLOCATION_FAILED = re.compile(r"(?:(?i:cuda).*|^|: )out of memory|_ALLOC_FAILED|cudaErrorMemoryAllocation")
_REQUEST = re.compile(r"Tried to allocate (?:more than )?(\d+(?:\.\d+)?) ?([KMGTPE]?)")


@dataclass(frozen=True)
class OutOfMemory:
    """The cause of a failure in which an allocation was refused."""

    requested_bytes: float = 0  # Zero if it is not known.


def classify(error: BaseException) -> OutOfMemory | None:
    """The cause, if `error` is an allocation that failed. Call this once, where the error is caught."""
    message = message_of(error)
    by_type = isinstance(error, torch.OutOfMemoryError) or type(error).__name__ == "OutOfMemoryError"  # CuPy's too.
    from_cuda = isinstance(error, RuntimeError | MemoryError) and _CUDA_ALLOCATION_FAILED.search(message)
    if not (by_type or from_cuda):
        return None
    if not (request := _REQUEST.search(message)):
        return OutOfMemory()
    number, unit = request.groups()
    return OutOfMemory(float(number) * 1024 ** " KMGTPE".index(unit or " "))


@dataclass(frozen=True)
class GpuMemoryUse:
    total: int
    free: int
    reserved: int  # By this process's PyTorch.

    @property
    def foreign(self) -> int:
        """The least that is held by others, or by a kernel that calls `cudaMalloc` itself."""
        return max(0, self.total - self.free - self.reserved - OWN_CONTEXT_BYTES)


def held_by_others(now: GpuMemoryUse, at_start: GpuMemoryUse, shared: bool) -> int:
    """The bytes that other processes hold, at least.

    `shared` says that NVML sees another process. It cannot from a container, so what was held at the start counts too.
    """
    return now.foreign if shared else min(now.foreign, at_start.foreign)


def could_fit_alone(cause: OutOfMemory, input_bytes: int, memory: GpuMemoryUse) -> bool:
    """Whether an empty GPU could hold both sides' inputs, and grant the allocation that failed."""
    return 2 * input_bytes <= memory.total and cause.requested_bytes <= memory.total
