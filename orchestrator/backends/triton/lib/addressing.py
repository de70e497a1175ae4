"""From an element's position to its address, through any strides.

A GPU takes some twenty instructions to divide by a number that it did not know when compiling, which is more than a
memory-bound kernel has for an element. So the host turns each divisor into a multiplier and a shift.

Triton builds a kernel anew for each kind of integer in a tuple: 1, a multiple of 16, or any other. Divisors and strides
are therefore packed into 64-bit words that are almost always of the last kind.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.lib.common import cdiv
from orchestrator.operators.draw import span

MAX_NARROW = 2**31 - 2**20  # elements that 32-bit offsets serve, with room for a block past the end

Ints = tuple[int, ...]
# Whether offsets need 64 bits; how many positions make a run; the unit that strides are counted in; the innermost
# stride as 0, 1, or 2 for any other; that stride itself; then a divisor and a jump for each outer dimension.
Walk = tuple[Any, ...]


class Extent(NamedTuple):
    divisor: Any
    size: Any


def needs_wide_offsets(*tensors: Tensor | None) -> bool:
    """32-bit offsets are faster. Either way, a count under 2^31 reaches a kernel in 32 bits: see `blocks_in`."""
    return any(max(tensor.numel(), span(tensor)) > MAX_NARROW for tensor in tensors if tensor is not None)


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


def alignment(*counts: int) -> int:
    """How many elements, up to 8, one access can take from rows of these lengths and strides."""
    return math.gcd(8, *counts)


def divisor(value: int, wide: bool) -> int:
    """What `quotient` takes."""
    if wide:
        return packed(value, wide)
    shift = 31 + (value - 1).bit_length()
    return cdiv(1 << shift, value) << 32 | shift  # Granlund and Montgomery: exact below 2^31


def extent(size: int, wide: bool) -> Extent:
    """What `divided` takes."""
    return Extent(divisor(max(size, 1), wide), packed(size, wide))


@lru_cache(maxsize=1024)
def walk(shape: Ints, strides: Ints, wide: bool, align: int = 1) -> Walk:
    """What `offsets` takes. It lets the compiler see as much of an alignment of `align` as holds."""
    sizes, (steps,) = collapse([max(size, 1) for size in shape], [strides])
    if steps[0] == 1:
        run = unit = math.gcd(align, sizes[0], *steps[1:])
    else:
        run, unit = 1 if steps[0] else math.gcd(align, sizes[0]), math.gcd(align, *steps)
    spacing = min(steps[0], 2)
    sizes = (sizes[0] // run, *sizes[1:])
    steps = (1 if spacing == 1 else steps[0] // unit, *(step // unit for step in steps[1:]))
    levels = []
    for dim in range(1, len(sizes)):
        # How far the address jumps, beyond an even stride, each time this dimension moves on.
        jump = steps[dim] - sizes[dim - 1] * steps[dim - 1]
        levels += [divisor(math.prod(sizes[:dim]), wide), packed(jump, wide)]
    return *map(tl.constexpr, (wide, run, unit, spacing)), packed(steps[0] or 1, wide), *levels


def packed(step: int, wide: bool) -> int:
    """An odd number that needs 64 bits, whatever the step's size and sign."""
    if wide:
        return 2**62 + 2 * step + 1
    high = ctypes.c_int32(step).value
    return high << 32 | (1 if high else 2**31 + 1)


def with_levels(found: Walk, levels: int) -> Walk:
    """The same walk with at least so many outer dimensions, so that tensors of different ranks can share a build."""
    wide = found[0].value
    return found + (divisor(3, wide), packed(0, wide)) * (levels - (len(found) - 5) // 2)


def run_of(found: Walk) -> int:
    return found[1].value


def walk_along(tensor: Tensor, dims: Sequence[int], wide: bool, align: int = 1) -> Walk:
    shape, strides = tensor.shape, tensor.stride()
    return walk(tuple(shape[dim] for dim in dims), tuple(strides[dim] for dim in dims), wide, align)


@triton.jit
def unpacked(word: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    return (word - 2**62) >> 1 if WIDE else (word.to(tl.uint64) >> 32).to(tl.int32)


@triton.jit
def quotient(index: tl.tensor, divisor: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    if WIDE:
        return index // unpacked(divisor, WIDE)
    else:
        product = index.to(tl.uint32).to(tl.uint64) * (divisor >> 32)
        return (product >> divisor.to(tl.uint32)).to(tl.int32)


@triton.jit
def divided(index: tl.tensor, extent: tl.tuple, WIDE: tl.constexpr) -> tl.tuple:
    """The quotient and the remainder."""
    outer = quotient(index, extent.divisor, WIDE)
    return outer, index - outer * unpacked(extent.size, WIDE)


@triton.jit
def _times(count: tl.tensor, step: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    return tl.mul(count, unpacked(step, WIDE), sanitize_overflow=False)


@triton.jit
def offsets(index: tl.tensor, walk: tl.tuple) -> tl.tensor:
    """Where the elements at these row-major positions lie."""
    if walk[3] == 1 and len(walk) == 5:
        return index.to(tl.int64) if walk[0] else index
    else:
        return offsets_in_runs(index // walk[1], index % walk[1], walk)


@triton.jit
def offsets_in_runs(run: tl.tensor, place: tl.tensor, walk: tl.tuple) -> tl.tensor:
    """The same, given an element's run and its place there. The terms may wrap around; their sum does not."""
    run = run.to(tl.int64 if walk[0] else tl.int32)
    at = _times(run, walk[4], walk[0]) if walk[3] == 2 else run * walk[3]
    for level in tl.static_range(5, len(walk), 2):
        at = tl.add(at, _times(quotient(run, walk[level], walk[0]), walk[level + 1], walk[0]), sanitize_overflow=False)
    at *= walk[2]
    if walk[3] == 1 and walk[1] > 1:
        at += place.to(run.dtype)
    return at


@triton.jit
def aligned(value: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """A multiple of ALIGN, in a form that shows the compiler so. By itself it notices only multiples of 16."""
    tl.assume(value >= 0)
    return value // ALIGN * ALIGN


@triton.jit
def blocks_in(count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """At least 1. `tl.cdiv` overflows for a count just under 2^31."""
    return (count - 1) // BLOCK + 1


@triton.jit
def block_of(program: tl.tensor, BLOCK: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """The positions in a program's block."""
    if WIDE:
        program = program.to(tl.int64)
    start = program * BLOCK
    tl.assume(start >= 0)  # which makes a division by a constant a shift
    return start + tl.arange(0, BLOCK)


@triton.jit
def runs_in_block(block: tl.tensor, RUNS: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """As `block_of`, but that they are consecutive is hidden, so that neighbours go to neighbouring threads."""
    start = block.to(tl.int64 if WIDE else tl.int32) * RUNS
    return tl.max_contiguous(tl.multiple_of(start + tl.arange(0, RUNS), 1), 1)
