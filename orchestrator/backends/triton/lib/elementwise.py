"""One strided, broadcasting kernel for any function of elements. The function is a compile-time argument."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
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
from orchestrator.backends.triton.lib.allocating import empty_for_elementwise, outermost_first
from orchestrator.backends.triton.lib.bits import joined_integer, require_fits, split_integer
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    cdiv,
    interpreter_block,
    power_of_two,
    require,
    warps_for,
)
from orchestrator.backends.triton.lib.promotion import Operand, any_type

_FEW = 2**16  # elements whose time is latency, which more threads hide

TRITON_TYPES = {
    torch.bool: tl.int1,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


@triton.jit
def same(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def _converted(value: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """To TYPE, and on to one that has arithmetic: halves to f32, and bools to bytes."""
    if TYPE.is_fp16() or TYPE.is_bf16():
        return value.to(tl.float32).to(TYPE).to(tl.float32)
    elif TYPE.is_bool():
        return value.to(TYPE).to(tl.int8)
    else:
        return value.to(TYPE)


@triton.jit
def _number(given: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return _converted(tl.cast(given, tl.float32) if TYPE.is_floating() else joined_integer(given), TYPE)


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return _converted(tl.load(pointers, inside, 0), TYPE)


@triton.jit
def _write(pointers: tl.tensor, value: tl.tensor, inside: tl.tensor) -> None:
    """Left to `tl.store`, a bool would be cast as a byte is, and True + True would be stored as 2."""
    tl.store(pointers, value.to(pointers.dtype.element_ty), inside)


@triton.jit
def _compute(
    out: tl.tensor, inputs: tl.tuple, index: tl.tensor, end: tl.tensor, walks: tl.tuple, FUNCTION: tl.constexpr,
    TYPE: tl.constexpr, NUMBERS: tl.constexpr, SPREAD: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    inside = index < end
    values = ()
    for at in tl.static_range(len(inputs)):
        if (NUMBERS >> at) & 1:
            values += (_number(inputs[at], TYPE),)  # type: ignore[assignment]
        elif (SPREAD >> at) & 1:
            run = block_of(tl.program_id(0), index.shape[0] // 8, WIDE)
            value = _read(inputs[at] + offsets_in_runs(run, run, walks[at + 1]), run * 8 < end, TYPE)
            values += (value[:, None].broadcast_to([run.shape[0], 8]).reshape(index.shape),)  # type: ignore[assignment]
        else:
            value = _read(inputs[at] + offsets(index, walks[at + 1]), inside, TYPE)
            values += (value,)  # type: ignore[assignment]
    _write(out + offsets(index, walks[0]), FUNCTION(*values), inside)


@triton.jit(do_not_specialize=["count"])
def _flat(
    out: tl.tensor, inputs: tl.tuple, count: tl.tensor, walks: tl.tuple, FUNCTION: tl.constexpr, TYPE: tl.constexpr,
    NUMBERS: tl.constexpr, SPREAD: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, TAIL: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`walks` has the output's, then each input's. Two masks have a bit for each input: NUMBERS for what is no
    tensor, and SPREAD where each element stands for 8 in a row.
    """
    body = aligned(count, ALIGN)
    _compute(out, inputs, block_of(tl.program_id(0), BLOCK, WIDE), body, walks, FUNCTION, TYPE, NUMBERS, SPREAD, WIDE)
    if TAIL:  # noqa: SIM102
        if tl.program_id(0) == 0:  # the few past a multiple of ALIGN, which would deny all the others wide accesses
            _compute(out, inputs, body + tl.arange(0, ALIGN), count, walks, FUNCTION, TYPE, NUMBERS, 0, WIDE)


@triton.jit
def _place(rows: tl.tensor, columns: tl.tensor, plane: tl.tensor, walks: tl.tuple) -> tl.tensor:
    return offsets(plane, walks[2]) + offsets(rows, walks[1])[:, None] + offsets(columns, walks[0])[None, :]


@triton.jit(do_not_specialize=["width", "height"])
def _tiled(
    out: tl.tensor, inputs: tl.tuple, width: tl.tensor, height: tl.tensor, across: tl.tensor, down: tl.tensor,
    walks: tl.tuple, FUNCTION: tl.constexpr, TYPE: tl.constexpr, NUMBERS: tl.constexpr, ROWS: tl.constexpr,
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
            values += (_number(inputs[at], TYPE),)  # type: ignore[assignment]
        else:
            value = _read(inputs[at] + _place(rows, columns, plane, walks[at + 1]), inside, TYPE)
            values += (value,)  # type: ignore[assignment]
    _write(out + _place(rows, columns, plane, walks[0]), FUNCTION(*values), inside)


def apply(
    function: Any,
    *inputs: Operand,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    read_as: torch.dtype | None = None,
) -> Tensor:
    """Inputs are tensors and real numbers. Unless told otherwise, it promotes them as eager does.

    `dtype` is that of a new result. Every input is converted to `read_as`, and floats are computed in f32.
    """
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    read_as = read_as or any_type(inputs).operands
    out = empty_for_elementwise(tensors, dtype or any_type(inputs).result) if out is None else out
    require(all(tensor.device == out.device for tensor in tensors), "tensors on several devices")
    for tensor in (out, *tensors):
        require(tensor.dtype in TRITON_TYPES, f"{tensor.dtype} tensors")
    if not (count := out.numel()):
        return out
    order = outermost_first(out)
    given = [_strides(value, out) for value in (out, *inputs)]
    sizes, strides = collapse([out.shape[dim] for dim in order], [[found[dim] for dim in order] for found in given])
    operands = tuple(_argument(value, read_as) for value in inputs)
    formula = function, TRITON_TYPES[read_as], _mask(not isinstance(value, Tensor) for value in inputs)
    wide = needs_wide_offsets(out, *tensors)
    crossing = next((found.index(1) for found in strides if found[0] > 1 and 1 in found), None)
    if crossing and sizes[0] * sizes[crossing] >= 64:  # smaller planes lie within a cache line or two
        width, height = sizes[0], sizes[crossing]
        rows, columns, warps = _tile(width, height, count)
        across, down = cdiv(width, columns), cdiv(height, rows)
        shape = width, height, divisor(across, False), divisor(down, False)
        walks = tuple(_crossed_walks(sizes, found, crossing, wide) for found in strides)
        constants = *formula, rows, columns, alignment(width), alignment(height), wide
        grid = (across * down * count // (width * height),)
        enqueue(_tiled, grid)(out, operands, *shape, walks, *constants, num_warps=warps)
        return out
    block, warps = _block(count, read_as.itemsize, streams=sum(0 not in found for found in strides[1:]))
    align = min(8 if count > _FEW else alignment(count), block // (32 * warps))
    aligns = [align if found[0] < 2 and any(found) else 1 for found in strides]  # no more builds where it is no use
    walks = tuple(walk(sizes[::-1], found[::-1], wide, own) for found, own in zip(strides, aligns, strict=True))
    # Only where a thread's 8 elements lie together, as halves do, can it spread one without an exchange.
    spread = _mask(out.itemsize == 2 and run_of(walks[at]) == 8 and not strides[at][0] for at in range(1, len(walks)))
    launch = *formula, spread, block, align, count % align > 0, wide
    enqueue(_flat, (cdiv(count, block),))(out, operands, count, walks, *launch, num_warps=warps)
    return out


def _argument(value: Operand, read_as: torch.dtype) -> Tensor | float | tuple[int, int]:
    if isinstance(value, Tensor):
        return value
    if read_as.is_floating_point:
        require_fits(value, torch.float32)
        return float(value)
    return split_integer(bool(value) if read_as is torch.bool else int(value))


def _mask(bits: Iterable[bool]) -> int:
    return sum(bit << at for at, bit in enumerate(bits))


def _strides(value: Any, out: Tensor) -> Ints:
    if not isinstance(value, Tensor):
        return (0,) * out.dim()
    return (value if value.shape == out.shape else value.expand(out.shape)).stride()


def _block(count: int, itemsize: int, streams: int) -> tuple[int, int]:
    """Elements and warps, given how many inputs are as large as the output."""
    if INTERPRETED:
        return interpreter_block(count), 1
    if itemsize == 8:  # Two elements fill a thread's widest access, and their arithmetic is slow.
        return 256 if count <= _FEW else 512, 8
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
