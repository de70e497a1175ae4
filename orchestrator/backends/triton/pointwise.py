"""Pointwise operators: one strided, broadcasting kernel, and a small function for each operator."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.common import (
    INTERPRETED,
    block_of,
    cdiv,
    collapse,
    implements,
    needs_wide_offsets,
    offsets,
    require_floats,
)


@triton.jit
def _pointwise(
    out: tl.tensor, inputs: tl.tuple, scalars: tl.tuple, count: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    FN: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    index = block_of(tl.program_id(0), BLOCK, WIDE)
    inside = index < count
    values = ()
    for i in tl.static_range(len(inputs)):
        values = values + (tl.load(inputs[i] + offsets(index, sizes, strides[i + 1]), inside).to(tl.float32),)  # type: ignore[assignment]
    tl.store(out + offsets(index, sizes, strides[0]), FN(*values, *scalars), inside)


def _launch(function: Any, inputs: list[Tensor], scalars: tuple[float, ...]) -> Tensor:
    require_floats(*inputs)
    dtype = torch.result_type(*inputs)
    inputs = list(torch.broadcast_tensors(*inputs))
    out = torch.empty_like(inputs[0], dtype=dtype)
    order = sorted(range(out.dim()), key=out.stride().__getitem__, reverse=True)
    strides = [[tensor.stride(dim) for dim in order] for tensor in (out, *inputs)]
    sizes, steps = collapse([out.shape[dim] for dim in order], strides)
    block = 32768 if INTERPRETED else 1024
    if count := out.numel():
        wide = needs_wide_offsets(out, *inputs)
        _pointwise[(cdiv(count, block),)](out, tuple(inputs), scalars, count, sizes, steps, function, block, wide)
    return out


@triton.jit
def _threshold_backward(grad: tl.tensor, x: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(x <= threshold, 0.0, grad)


@implements("threshold_backward")
def threshold_backward(grad_output: Tensor, self: Tensor, threshold: float) -> Tensor:
    return _launch(_threshold_backward, [grad_output, self], (float(threshold),))
