"""What the kernels share: the table of operators, and addressing through any strides."""

from collections.abc import Callable, Sequence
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


@triton.jit
def offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where the elements at these row-major positions lie. A single stride spans all the sizes."""
    offset = index * 0
    for dim in tl.static_range(len(strides) - 1):
        offset += index % sizes[dim] * strides[dim]
        index = index // sizes[dim]
    return offset + index * strides[len(strides) - 1]


@triton.jit
def block_of(program: tl.tensor, BLOCK: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """The positions in a program's block."""
    if WIDE:
        program = program.to(tl.int64)
    return program * BLOCK + tl.arange(0, BLOCK)
