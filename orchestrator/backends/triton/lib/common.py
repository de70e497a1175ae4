"""What the kernels share: the table of operators, what they decline, and the facts that launch settings rest on."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from orchestrator.backends.triton.launch.aliasing import Writes
from orchestrator.backends.triton.launch.cache import with_launch_cache
from orchestrator.errors import Unsupported
from orchestrator.platform import triton_compat

KERNELS: dict[str, Callable[..., Any]] = {}
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTERPRETED = triton_compat.is_interpreting()

# Left alone, the assembler aims at 32 registers a thread, and gets there by waiting for each load before the next.
REGISTER_CAP = 64

Function = TypeVar("Function", bound=Callable[..., Any])


def implements(*ops: str, writes: Writes | None = None) -> Callable[[Function], Function]:
    """Registers a wrapper for these operators. Without `writes`, one for an in-place operator writes `self`."""
    in_place = ops[0].partition(".")[0].endswith("_")

    def register(function: Function) -> Function:
        kernel = with_launch_cache(function, writes or Writes(("self",) if in_place else ()))
        KERNELS.update({f"aten.{op}" if "." in op else f"aten.{op}.default": kernel for op in ops})
        return function

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(f"the kernel does not take {what}")


def require_floats(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            require(tensor.dtype in FLOATS, f"{tensor.dtype} tensors")


def cdiv(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(count: int) -> int:
    """The smallest one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


_properties = cache(torch.cuda.get_device_properties)


def multiprocessors(device: torch.device) -> int:
    """Without a GPU, a number that keeps the interpreter quick, and still has work split."""
    return _properties(device).multi_processor_count if device.type == "cuda" else 2


def clamped(count: int, low: int, high: int) -> int:
    return min(max(count, low), high)


def interpreter_block(count: int, most: int = 32768) -> int:
    """The interpreter's time goes first by its programs, and then by their elements, masked or not."""
    return clamped(power_of_two(count), 256, most)


def warps_for(elements: int, per_thread: int) -> int:
    return clamped(elements // (32 * per_thread), 1, 16)


@cache
def architecture(device: torch.device) -> int:
    """90 for sm_90, and 0 in the interpreter. Triton builds for the current device, which is where the tensors are."""
    return 0 if INTERPRETED else triton_compat.target_architecture()


def can_overlap(device: torch.device) -> bool:
    """From sm_90 on, a kernel launched with `launch_pdl` starts while the one before it runs, and waits inside."""
    return architecture(device) >= 90


def shared_bytes(device: torch.device) -> int:
    """How much shared memory a program can count on."""
    return {80: 163, 90: 227}.get(architecture(device), 99) * 1024


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor, LAST: tl.constexpr = False) -> tl.tensor:
    """What is read for the LAST time should not push out of L2 what is wanted again, such as the output."""
    return tl.load(pointers, inside, 0.0, eviction_policy="evict_first" if LAST else "").to(tl.float32)


@triton.jit
def flatten_tile(tile: tl.tensor) -> tl.tensor:
    """For addresses of which the compiler cannot tell that they lie together. It would give neighbouring threads the
    first axis of a tile, and in a line they take the last.
    """
    return tile.reshape(tile.numel)
