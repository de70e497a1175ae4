"""One strided, broadcasting kernel for any function of elements. The function is a compile-time argument."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.common import (
    FLOATS,
    INTERPRETED,
    Ints,
    aligned,
    alignment,
    block_of,
    cdiv,
    collapse,
    implements,
    needs_wide_offsets,
    offsets,
    power_of_two,
    require,
    warps_for,
)
from orchestrator.notation import contiguous_strides


@triton.jit
def _flat(
    out: tl.tensor, inputs: tl.tuple, count: tl.tensor, sizes: tl.tuple, strides: tl.tuple, FUNCTION: tl.constexpr,
    NUMBERS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`inputs` holds tensors, and numbers where NUMBERS has a bit. `strides` has the output's, then each input's."""
    index = block_of(tl.program_id(0), BLOCK, WIDE)
    inside = index < aligned(count, ALIGN)
    values = ()
    for at in tl.static_range(len(inputs)):
        if (NUMBERS >> at) & 1:
            values += (inputs[at],)  # type: ignore[assignment]
        else:
            pointers = inputs[at] + offsets(index, sizes, strides[at + 1], 1)
            # A dense input is read once, so it should not push the output, which the next kernel wants, out of L2.
            value = tl.load(pointers, inside, eviction_policy="evict_first" if len(strides[at + 1]) == 1 else "")
            values += (value.to(tl.float32),)  # type: ignore[assignment]
    tl.store(out + offsets(index, sizes, strides[0], 1), FUNCTION(*values), inside)


@triton.jit
def _place(
    pointer: tl.tensor, rows: tl.tensor, columns: tl.tensor, plane: tl.tensor, sizes: tl.tuple, steps: tl.tuple,
    strides: tl.tuple,
) -> tl.tensor:  # fmt: skip
    return pointer + offsets(plane, sizes, strides, 1) + rows * steps[1] + columns * steps[0]


@triton.jit
def _tiled(
    out: tl.tensor, inputs: tl.tuple, width: tl.tensor, height: tl.tensor, sizes: tl.tuple, steps: tl.tuple,
    strides: tl.tuple, FUNCTION: tl.constexpr, NUMBERS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """For operands that run along different dimensions: a tile over both lets each be read along its own."""
    program, across, down = tl.program_id(0), tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    columns = block_of(program % across, COLUMNS, WIDE)[None, :]
    rows = block_of(program // across % down, ROWS, WIDE)[:, None]
    plane = (program // across // down).to(rows.dtype)
    inside = (rows < height) & (columns < width)
    values = ()
    for at in tl.static_range(len(inputs)):
        if (NUMBERS >> at) & 1:
            values += (inputs[at],)  # type: ignore[assignment]
        else:
            pointers = _place(inputs[at], rows, columns, plane, sizes, steps[at + 1], strides[at + 1])
            values += (tl.load(pointers, inside).to(tl.float32),)  # type: ignore[assignment]
    tl.store(_place(out, rows, columns, plane, sizes, steps[0], strides[0]), FUNCTION(*values), inside)


def apply(function: Any, *inputs: Any, out: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Computes in f32. Inputs are float tensors, masks and real numbers."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    require(all(t.dtype in FLOATS or t.dtype is torch.bool for t in tensors), "integer, f64 or complex tensors")
    require(all(isinstance(value, Tensor | int | float) for value in inputs), "complex scalars")
    require(len({tensor.device for tensor in tensors}) == 1, "tensors on several devices")
    out = _allocate(tensors, dtype) if out is None else out
    require(out.dtype in FLOATS or dtype is torch.bool, f"{out.dtype} results")
    if not out.numel():
        return out
    order = sorted(range(out.dim()), key=out.stride().__getitem__, reverse=True)
    given = [(tensor if tensor.shape == out.shape else tensor.expand(out.shape)).stride() for tensor in (out, *tensors)]
    sizes, strides = collapse([out.shape[dim] for dim in order], [[found[dim] for dim in order] for found in given])
    operands = tuple(value if isinstance(value, Tensor) else float(value) for value in inputs)
    numbers = sum(1 << at for at, value in enumerate(inputs) if not isinstance(value, Tensor))
    wide = needs_wide_offsets(out, *tensors)

    def for_operands(found: Sequence[Any]) -> tuple[Any, ...]:
        remaining = iter(found)
        return tuple(next(remaining) if isinstance(value, Tensor) else (0,) for value in (out, *inputs))

    crossing = next((found.index(1) for found in strides if found[0] > 1 and 1 in found), None)
    if crossing:
        rest = [dim for dim in range(1, len(sizes)) if dim != crossing]
        columns = min(power_of_two(sizes[0]), 64 if sizes[crossing] > 16 else 256)
        rows = min(power_of_two(sizes[crossing]), 2048 // columns)
        planes = out.numel() // (sizes[0] * sizes[crossing])
        steps = for_operands([(found[0], found[crossing]) for found in strides])
        others = for_operands([tuple(found[dim] for dim in rest) or (0,) for found in strides])
        shape = sizes[0], sizes[crossing], tuple(sizes[dim] for dim in rest) or (1,)
        grid = (cdiv(sizes[0], columns) * cdiv(sizes[crossing], rows) * planes,)
        _tiled[grid](
            out,
            operands,
            *shape,
            steps,
            others,
            function,
            numbers,
            rows,
            columns,
            wide,
            num_warps=warps_for(rows * columns, 16),
        )
        return out
    strides_seen = for_operands([_simplified(sizes, found) for found in strides])
    # A small tensor's time is latency, which more programs hide.
    block = 32768 if INTERPRETED else 1024 if out.numel() > 2**16 else 256
    constants = function, numbers, block, alignment(out.numel()) if out.numel() > 2**16 else 1, wide
    _flat[(cdiv(out.numel(), block),)](out, operands, out.numel(), sizes, strides_seen, *constants)
    return out


def _simplified(sizes: Ints, strides: Ints) -> Ints:
    """A dense operand needs no division, and so keeps its 16-byte accesses beside one that is broadcast."""
    if strides[::-1] == contiguous_strides(sizes[::-1]):
        return (1,)
    return strides if any(strides) else (0,)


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


Plan = Callable[..., tuple[Any, ...]]


def elementwise(*ops: str, dtype: torch.dtype | None = None) -> Callable[[Plan], Plan]:
    """Implements operators, and their in-place forms, from a plan: aten's arguments in, `apply`'s arguments out."""

    def register(plan: Plan) -> Plan:
        @functools.wraps(plan)
        def kernel(*args: Any, **kwargs: Any) -> Tensor:
            return apply(*plan(*args, **kwargs), dtype=dtype)

        def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return apply(*plan(self, *args, **kwargs), out=self)

        for op in ops:
            name, dot, overload = op.partition(".")
            implements(op)(kernel)
            if dtype is None and hasattr(getattr(torch.ops.aten, f"{name}_", None), overload or "default"):
                implements(f"{name}_{dot}{overload}")(in_place)
        return plan

    return register


def simple(*ops: str, dtype: torch.dtype | None = None) -> Callable[[Any], Any]:
    """For a Triton function that takes aten's arguments as they are."""

    def register(function: Any) -> Any:
        elementwise(*ops, dtype=dtype)(lambda *args, **kwargs: (function, *args, *kwargs.values()))
        return function

    return register
