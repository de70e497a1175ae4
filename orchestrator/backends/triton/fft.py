"""The complex Fourier transform, as a matrix product along each dimension in turn. Any length, at quadratic cost."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.addressing import block_of, offsets, walk_along
from orchestrator.backends.triton.common import INTERPRETED, cdiv, implements, load, require
from orchestrator.backends.triton.plan import enqueue

_LONGEST = 8192


@triton.jit
def _transform(
    out: tl.tensor, source: tl.tensor, rows: tl.tensor, length: tl.tensor, turn: tl.tensor, scale: tl.tensor,
    walks: tl.tuple, steps: tl.tuple, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Both tensors are real, with each imaginary part after its real one."""
    row = block_of(tl.program_id(0), ROWS, True)[:, None]
    frequency = block_of(tl.program_id(1), BLOCK, False)[None, :]
    source += offsets(row, walks[1])
    real, imaginary = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    block = tl.program_id(0) * 0
    while block * BLOCK < length:
        time = block_of(block, BLOCK, False)
        at, inside = source + time[None, :].to(tl.int64) * steps[1], (row < rows) & (time[None, :] < length)
        x, y = load(at, inside), load(at + 1, inside)
        angle = (time[:, None] * frequency % length) * turn  # reduced as an integer, so that it stays exact
        cos, sin = tl.cos(angle), tl.sin(angle)
        real += tl.dot(x, cos, input_precision="ieee") - tl.dot(y, sin, input_precision="ieee")
        imaginary += tl.dot(x, sin, input_precision="ieee") + tl.dot(y, cos, input_precision="ieee")
        block += 1
    at = out + offsets(row, walks[0]) + frequency.to(tl.int64) * steps[0]
    inside = (row < rows) & (frequency < length)
    tl.store(at, real * scale, inside)
    tl.store(at + 1, imaginary * scale, inside)


@implements("_fft_c2c")
def fft(self: Tensor, dim: list[int], normalization: int, forward: bool) -> Tensor:
    require(self.dtype in (torch.complex32, torch.complex64) and not self.is_conj(), "c128 or conjugate views")
    require(dim and all(self.shape[at] <= _LONGEST for at in dim), f"no dimension, or lengths past {_LONGEST}")
    source = self
    for done, at in enumerate(dim, 1):
        out = self.new_empty(self.shape, dtype=self.dtype if done == len(dim) else torch.complex64)
        if not out.numel():
            return self.new_empty(self.shape)
        length, pair = self.shape[at], [torch.view_as_real(tensor) for tensor in (out, source)]
        others = [other for other in range(self.dim()) if other != at % self.dim()]
        walks = tuple(walk_along(tensor, others, wide=True) for tensor in pair)
        steps = tuple(tensor.stride(at % self.dim()) for tensor in pair)
        turn, scale = (-2 if forward else 2) * math.pi / length, length ** (-normalization / 2)
        rows, tile = out.numel() // length, (256, 256) if INTERPRETED else (64, 32)
        enqueue(_transform, (cdiv(rows, tile[0]), cdiv(length, tile[1])))(
            *pair, rows, length, turn, scale, walks, steps, *tile, num_warps=8
        )
        source = out
    return source
