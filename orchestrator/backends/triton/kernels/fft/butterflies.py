"""Small Fourier transforms within a thread's registers.

A complex tensor is a pair of f32 tensors, and a sequence is a tuple of those. Lengths and indices are known when
compiling, so the loops and the recursion here become straight code with constant factors.
"""

import math
from typing import TypeAlias

import triton
import triton.language as tl

# The real and imaginary parts. It has no field names, since Triton 3.6 loses those of a tuple inside another.
Complex: TypeAlias = tl.tuple


@triton.constexpr_function
def _cosine(part: int, whole: int) -> float:
    return math.cos(2 * math.pi * part / whole)


@triton.constexpr_function
def _sine(part: int, whole: int) -> float:
    return math.sin(2 * math.pi * part / whole)


@triton.constexpr_function
def _smallest_factor(count: int) -> int:
    return next(factor for factor in range(2, count + 1) if count % factor == 0)


@triton.constexpr_function
def _bits(count: int) -> int:
    """How many an index below `count` needs."""
    return (count - 1).bit_length()


@triton.jit
def times(a: Complex, b: Complex) -> Complex:
    a_real, a_imag = a
    b_real, b_imag = b
    return a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real


@triton.jit
def root_of_unity(part: tl.tensor, whole: tl.tensor) -> Complex:
    """exp(-2 pi i part / whole), for a part from 0 to the whole. The smaller the angle, the less it is rounded."""
    nearest = tl.where(part > whole // 2, part - whole, part)
    angle = nearest.to(tl.float32) * tl.div_rn(-6.283185307179586, tl.cast(whole, tl.float32))
    return tl.cos(angle), tl.sin(angle)


@triton.jit
def twiddled(values: tl.tuple, first: Complex, step: tl.tensor, whole: tl.tensor) -> tl.tuple:
    """Each value times `first`, and times the root of unity of its index times `step`, which is under `whole`.

    Only the powers of two take a sine and a cosine. The others are products of a few of those.
    """
    roots, turned = (first,), ()
    for bit in tl.static_range(_bits(len(values))):
        power = root_of_unity(step << bit, whole)
        for at in tl.static_range(min(1 << bit, len(values) - (1 << bit))):
            roots += (times(roots[at], power),)  # type: ignore[assignment]
    for at in tl.static_range(len(values)):
        turned += (times(values[at], roots[at]),)  # type: ignore[assignment]
    return turned


@triton.jit
def _plus_turned(total: Complex, value: Complex, PART: tl.constexpr, WHOLE: tl.constexpr) -> Complex:
    """total + value * exp(-2 pi i PART / WHOLE). Quarter turns need no multiplication."""
    real, imag = total
    x, y = value
    if PART == 0:
        return real + x, imag + y
    elif 4 * PART == WHOLE:
        return real + y, imag - x
    elif 2 * PART == WHOLE:
        return real - x, imag - y
    elif 4 * PART == 3 * WHOLE:
        return real - y, imag + x
    else:
        COS: tl.constexpr = _cosine(PART, WHOLE)
        SIN: tl.constexpr = _sine(PART, WHOLE)
        return real + x * COS + y * SIN, imag + y * COS - x * SIN


@triton.jit
def transformed(values: tl.tuple) -> tl.tuple:
    """By Cooley and Tukey: the transform of every FACTOR-th value, from each start, and then sums of those."""
    COUNT: tl.constexpr = len(values)
    if COUNT == 1:
        return values
    else:
        FACTOR: tl.constexpr = _smallest_factor(COUNT)
        parts = ()
        for start in tl.static_range(FACTOR):
            parts += (transformed(values[start::FACTOR]),)  # type: ignore[assignment]
        sums = ()
        for frequency in tl.static_range(COUNT):
            total = parts[0][frequency % (COUNT // FACTOR)]  # type: ignore[misc]
            for start in tl.static_range(1, FACTOR):
                total = _plus_turned(
                    total, parts[start][frequency % (COUNT // FACTOR)], start * frequency % COUNT, COUNT
                )
            sums += (total,)  # type: ignore[assignment]
        return sums


@triton.jit
def _stacked(values: tl.tuple, PART: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """One part of the values, along new last dimensions of 2 each. COUNT is a power of two; the excess is filler."""
    if COUNT == 1:
        return values[0][PART]
    else:
        evens = _stacked(values[0::2], PART, COUNT // 2)
        return tl.join(evens, _stacked(values[1::2], PART, COUNT // 2) if len(values) > 1 else evens)


@triton.jit
def _unstacked(stack: tl.tensor) -> tl.tuple:
    """The columns of a matrix."""
    HALF: tl.constexpr = stack.shape[1] // 2
    if HALF == 0:
        return (stack.reshape(stack.shape[0]),)
    else:
        evens, odds = tl.split(stack.reshape(stack.shape[0], HALF, 2))
        even_columns, odd_columns, columns = _unstacked(evens), _unstacked(odds), ()
        for at in tl.static_range(HALF):
            columns += (even_columns[at], odd_columns[at])  # type: ignore[assignment]
        return columns


@triton.jit
def as_sequence(flat: Complex, COUNT: tl.constexpr) -> tl.tuple:
    """The first COUNT rows of a flattened matrix. Each thread holds a column, so nothing moves."""
    ROWS: tl.constexpr = 1 << _bits(COUNT)
    THREADS: tl.constexpr = flat[0].shape[0] // ROWS
    reals, imags = _unstacked(flat[0].reshape(ROWS, THREADS).T), _unstacked(flat[1].reshape(ROWS, THREADS).T)
    values = ()
    for at in tl.static_range(COUNT):
        values += ((reals[at], imags[at]),)  # type: ignore[assignment]
    return values


@triton.jit
def as_matrix(values: tl.tuple) -> Complex:
    """The reverse of `as_sequence`, with filler rows up to a power of two."""
    ROWS: tl.constexpr = 1 << _bits(len(values))
    THREADS: tl.constexpr = values[0][0].shape[0]
    reals, imags = _stacked(values, 0, ROWS).reshape(THREADS, ROWS), _stacked(values, 1, ROWS).reshape(THREADS, ROWS)
    return reals.T.reshape(ROWS * THREADS), imags.T.reshape(ROWS * THREADS)
