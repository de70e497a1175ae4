"""One strided, broadcasting kernel for any function of elements. The function is a compile-time argument."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.addressing import (
    Ints,
    Walk,
    aligned,
    alignment,
    block_of,
    blocks_in,
    collapse,
    divisor,
    needs_wide_offsets,
    offsets,
    offsets_in_runs,
    quotient,
    run_of,
    walk,
)
from orchestrator.backends.triton.common import (
    FLOATS,
    INTERPRETED,
    cdiv,
    implements,
    load,
    power_of_two,
    require,
    warps_for,
)
from orchestrator.backends.triton.plan import enqueue

_FEW = 2**16  # elements whose time is latency, which more threads hide


@triton.jit
def _compute(
    out: tl.tensor, inputs: tl.tuple, index: tl.tensor, end: tl.tensor, walks: tl.tuple, FUNCTION: tl.constexpr,
    NUMBERS: tl.constexpr, SPREAD: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    inside = index < end
    values = ()
    for at in tl.static_range(len(inputs)):
        if (NUMBERS >> at) & 1:
            values += (inputs[at],)  # type: ignore[assignment]
        elif (SPREAD >> at) & 1:
            run = block_of(tl.program_id(0), index.shape[0] // 8, WIDE)
            value = load(inputs[at] + offsets_in_runs(run, run, walks[at + 1]), run * 8 < end)
            values += (value[:, None].broadcast_to([run.shape[0], 8]).reshape(index.shape),)  # type: ignore[assignment]
        else:
            value = load(inputs[at] + offsets(index, walks[at + 1]), inside)
            values += (value,)  # type: ignore[assignment]
    tl.store(out + offsets(index, walks[0]), FUNCTION(*values), inside)


@triton.jit(do_not_specialize=["count"])
def _flat(
    out: tl.tensor, inputs: tl.tuple, count: tl.tensor, walks: tl.tuple, FUNCTION: tl.constexpr, NUMBERS: tl.constexpr,
    SPREAD: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, TAIL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`walks` has the output's, then each input's. Two masks have a bit for each input: NUMBERS for what is no
    tensor, and SPREAD where each element stands for 8 in a row.
    """
    body = aligned(count, ALIGN)
    _compute(out, inputs, block_of(tl.program_id(0), BLOCK, WIDE), body, walks, FUNCTION, NUMBERS, SPREAD, WIDE)
    if TAIL:  # noqa: SIM102
        if tl.program_id(0) == 0:  # the few past a multiple of ALIGN, which would deny all the others wide accesses
            _compute(out, inputs, body + tl.arange(0, ALIGN), count, walks, FUNCTION, NUMBERS, 0, WIDE)


@triton.jit
def _place(rows: tl.tensor, columns: tl.tensor, plane: tl.tensor, walks: tl.tuple) -> tl.tensor:
    return offsets(plane, walks[2]) + offsets(rows, walks[1])[:, None] + offsets(columns, walks[0])[None, :]


@triton.jit(do_not_specialize=["width", "height"])
def _tiled(
    out: tl.tensor, inputs: tl.tuple, width: tl.tensor, height: tl.tensor, across: tl.tensor, down: tl.tensor,
    walks: tl.tuple, FUNCTION: tl.constexpr, NUMBERS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, ALIGN: tl.constexpr, ROW_ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """For operands that run along different dimensions: a tile over both lets each be read along its own.

    `across` and `down` are the divisors by the number of tiles each way.
    """
    line = quotient(tl.program_id(0), across, False)
    plane = quotient(line, down, False)
    columns = block_of(tl.program_id(0) - line * blocks_in(width, COLUMNS), COLUMNS, WIDE)
    rows = block_of(line - plane * blocks_in(height, ROWS), ROWS, WIDE)
    inside = (rows < aligned(height, ROW_ALIGN))[:, None] & (columns < aligned(width, ALIGN))[None, :]
    values = ()
    for at in tl.static_range(len(inputs)):
        if (NUMBERS >> at) & 1:
            values += (inputs[at],)  # type: ignore[assignment]
        else:
            value = load(inputs[at] + _place(rows, columns, plane, walks[at + 1]), inside)
            values += (value,)  # type: ignore[assignment]
    tl.store(out + _place(rows, columns, plane, walks[0]), FUNCTION(*values), inside)


def apply(function: Any, *inputs: Any, out: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Computes in f32. Inputs are float tensors, masks and real numbers."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    require(all(t.dtype in FLOATS or t.dtype is torch.bool for t in tensors), "integer, f64 or complex tensors")
    require(all(isinstance(value, Tensor | int | float) for value in inputs), "complex scalars")
    require(len({tensor.device for tensor in tensors}) == 1, "tensors on several devices")
    out = _allocate(tensors, dtype) if out is None else out
    require(out.dtype in FLOATS or dtype is torch.bool, f"{out.dtype} results")
    if not (count := out.numel()):
        return out
    order = sorted(range(out.dim()), key=out.stride().__getitem__, reverse=True)
    given = [_strides(value, out) for value in (out, *inputs)]
    sizes, strides = collapse([out.shape[dim] for dim in order], [[found[dim] for dim in order] for found in given])
    operands = tuple(value if isinstance(value, Tensor) else float(value) for value in inputs)
    numbers = _mask(not isinstance(value, Tensor) for value in inputs)
    wide = needs_wide_offsets(out, *tensors)
    crossing = next((found.index(1) for found in strides if found[0] > 1 and 1 in found), None)
    if crossing and sizes[0] * sizes[crossing] >= 64:  # smaller planes lie within a cache line or two
        width, height = sizes[0], sizes[crossing]
        rows, columns, warps = _tile(width, height, count)
        across, down = cdiv(width, columns), cdiv(height, rows)
        shape = width, height, divisor(across, False), divisor(down, False)
        walks = tuple(_crossed_walks(sizes, found, crossing, wide) for found in strides)
        constants = function, numbers, rows, columns, alignment(width), alignment(height), wide
        grid = (across * down * count // (width * height),)
        enqueue(_tiled, grid)(out, operands, *shape, walks, *constants, num_warps=warps)
        return out
    block, warps = _block(count, streams=sum(0 not in found for found in strides[1:]))
    align = min(8 if count > _FEW else alignment(count), block // (32 * warps))
    aligns = [align if found[0] < 2 and any(found) else 1 for found in strides]  # no more builds where it is no use
    walks = tuple(walk(sizes[::-1], found[::-1], wide, own) for found, own in zip(strides, aligns, strict=True))
    # Only where a thread's 8 elements lie together, as halves do, can it spread one without an exchange.
    spread = _mask(out.itemsize == 2 and run_of(walks[at]) == 8 and not strides[at][0] for at in range(1, len(walks)))
    launch = function, numbers, spread, block, align, count % align > 0, wide
    enqueue(_flat, (cdiv(count, block),))(out, operands, count, walks, *launch, num_warps=warps)
    return out


def _mask(bits: Iterable[bool]) -> int:
    return sum(bit << at for at, bit in enumerate(bits))


def _strides(value: Any, out: Tensor) -> Ints:
    if not isinstance(value, Tensor):
        return (0,) * out.dim()
    return (value if value.shape == out.shape else value.expand(out.shape)).stride()


def _block(count: int, streams: int) -> tuple[int, int]:
    """Elements and warps, given how many inputs are as large as the output."""
    if INTERPRETED:
        return 32768, 1
    if count <= _FEW:
        return 512, 8
    if streams > 1:
        return 1024, 8 if 2**20 < count <= 2**23 else 4
    # With nothing to read, it is the rate at which programs start that limits.
    return 2048 if count > 2**19 and not streams else 1024, 4


def _tile(width: int, height: int, count: int) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    columns = min(power_of_two(width), 64 if height > 16 else 256)
    rows = min(power_of_two(height), (4096 if count > 2**22 else 2048) // columns)
    return rows, columns, warps_for(rows * columns, 16 if alignment(width) > 1 else 8)


def _crossed_walks(sizes: Ints, strides: Ints, crossing: int, wide: bool) -> tuple[Walk, ...]:
    """Along a tile's columns, along its rows, and from plane to plane."""
    rest = [dim for dim in reversed(range(1, len(sizes))) if dim != crossing]
    unit = next((dim for dim in (0, crossing) if strides[dim] == 1), None)
    align = 1 if unit is None else alignment(sizes[unit], *strides[:unit], *strides[unit + 1 :])
    return tuple(
        walk(tuple(sizes[dim] for dim in dims), tuple(strides[dim] for dim in dims), wide, align)
        for dims in ([0], [crossing], rest)
    )


def _allocate(tensors: list[Tensor], dtype: torch.dtype | None) -> Tensor:
    """In the layout of the first input that fills the result, so that the two are walked together."""
    floats = [tensor for tensor in tensors if tensor.dtype in FLOATS]
    require(floats, "masks alone")
    deciding = [tensor.dtype for tensor in floats if tensor.dim()] or [tensor.dtype for tensor in floats]
    dtype = dtype or (deciding[0] if len(set(deciding)) == 1 else torch.float32)
    shape = tensors[0].shape
    if any(tensor.shape != shape for tensor in tensors):
        shape = torch.broadcast_tensors(*tensors)[0].shape
    for tensor in tensors:
        if tensor.shape == shape and 0 not in tensor.stride():
            return torch.empty_like(tensor, dtype=dtype)
    return tensors[0].new_empty(shape, dtype=dtype)


Translator = Callable[..., tuple[Any, ...]]


def elementwise(*ops: str, dtype: torch.dtype | None = None) -> Callable[[Translator], Translator]:
    """Implements operators, and their in-place forms, from a function of aten's arguments that gives `apply`'s."""

    def register(translate: Translator) -> Translator:
        @functools.wraps(translate)
        def kernel(*args: Any, **kwargs: Any) -> Tensor:
            return apply(*translate(*args, **kwargs), dtype=dtype)

        def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return apply(*translate(self, *args, **kwargs), out=self)

        for op in ops:
            name, dot, overload = op.partition(".")
            implements(op)(kernel)
            if dtype is None and hasattr(getattr(torch.ops.aten, f"{name}_", None), overload or "default"):
                implements(f"{name}_{dot}{overload}")(in_place)
        return translate

    return register


def simple(*ops: str, dtype: torch.dtype | None = None) -> Callable[[Any], Any]:
    """For a Triton function that takes aten's arguments as they are."""

    def register(function: Any) -> Any:
        elementwise(*ops, dtype=dtype)(lambda *args, **kwargs: (function, *args, *kwargs.values()))
        return function

    return register
