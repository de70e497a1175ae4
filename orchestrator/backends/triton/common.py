"""What the kernels share: the table of operators, and addressing through any strides."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.errors import Unsupported

KERNELS: dict[str, Callable[..., Any]] = {}
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTERPRETED = bool(triton.knobs.runtime.interpret)

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = tuple[int, ...]


def implements(*ops: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        KERNELS.update({f"aten.{op}" if "." in op else f"aten.{op}.default": function for op in ops})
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


def needs_wide_offsets(*tensors: Tensor) -> bool:
    """32-bit offsets are faster, and must leave room for a block past the end."""
    limit = 2**31 - 2**20
    return any(t.numel() > limit or t.untyped_storage().nbytes() > limit * t.element_size() for t in tensors)


def collapse(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Ints, tuple[Ints, ...]]:
    """Merge the dimensions that every operand walks through evenly. Gives sizes and strides, innermost first."""
    sizes: list[int] = []
    steps: list[list[int]] = [[] for _ in strides]
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            continue
        if sizes and all(given[dim] == step[-1] * sizes[-1] for given, step in zip(strides, steps, strict=True)):
            sizes[-1] *= shape[dim]
            continue
        sizes.append(shape[dim])
        for given, step in zip(strides, steps, strict=True):
            step.append(given[dim])
    return tuple(sizes) or (1,), tuple(tuple(step) or (0,) for step in steps)


def alignment(length: int, *strides: int) -> int:
    """How many elements, up to 8, one access can take from rows of this length that start at these strides."""
    return math.gcd(8, length, *strides)


def programs_to_fill(device: torch.device) -> int:
    """A grid this large keeps a GPU's memory busy. A small one keeps the interpreter quick, and still splits."""
    return 4 * _multiprocessors(device) if device.type == "cuda" else 8


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def warps_for(elements: int, per_thread: int) -> int:
    return min(max(elements // (32 * per_thread), 1), 16)


@triton.jit
def aligned(value: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """A multiple of ALIGN, in a form that shows the compiler so. By itself it notices only multiples of 16."""
    return value // ALIGN * ALIGN


@triton.jit
def offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, ALIGN: tl.constexpr) -> tl.tensor:
    """Where the elements at these row-major positions lie. A single stride spans all the sizes.

    ALIGN divides the innermost size and all the other strides.
    """
    inner, outer = index, index * 0
    if len(strides) > 1:
        size = aligned(sizes[0], ALIGN)
        inner, index = index % size, index // size
        for dim in tl.static_range(1, len(strides)):
            outer += (index if dim == len(strides) - 1 else index % sizes[dim]) * strides[dim]
            index = index // sizes[dim]
        outer = aligned(outer, ALIGN)
    return outer + inner * strides[0]


@triton.jit
def block_of(program: tl.tensor, BLOCK: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """The positions in a program's block."""
    if WIDE:
        program = program.to(tl.int64)
    return program * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float32)
