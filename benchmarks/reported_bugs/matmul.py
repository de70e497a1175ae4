"""Bugs in matrix products."""

import math

import torch
import triton
import triton.language as tl

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, leave_stale_memory, normal

_BLOCK = 32


@triton.jit
def _product(a, b, out, m, n, k: tl.constexpr, beta, block: tl.constexpr, masks_k: tl.constexpr, blends: tl.constexpr):
    row = tl.program_id(0) * block + tl.arange(0, block)[:, None]
    column = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    total = tl.zeros([block, block], tl.float32)
    for start in range(0, k, block):
        inner = start + tl.arange(0, block)
        a_inside, b_inside = row < m, column < n
        if masks_k:
            a_inside, b_inside = a_inside & (inner[None, :] < k), b_inside & (inner[:, None] < k)
        left = tl.load(a + row * k + inner[None, :], mask=a_inside, other=0.0)
        right = tl.load(b + inner[:, None] * n + column, mask=b_inside, other=0.0)
        total += tl.dot(left, right, input_precision="ieee")
    inside = (row < m) & (column < n)
    if blends:
        total += beta * tl.load(out + row * n + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * n + column, total, mask=inside)


def _mm(*, masks_k=True, reads_output=False):
    def kernel(x, mat2):
        (m, k), n = x.shape, mat2.shape[1]
        out = torch.empty(m, n, dtype=x.dtype, device=x.device)
        grid = triton.cdiv(m, _BLOCK), triton.cdiv(n, _BLOCK)
        _product[grid](x.contiguous(), mat2.contiguous(), out, m, n, k, 0.0, _BLOCK, masks_k, reads_output)
        return out

    return kernel


def _ragged_witness():
    """Slice both operands from larger buffers, so that what lies behind them is known."""
    return call(normal(41, 50, dtype=torch.float16)[:40], normal(64, 48, dtype=torch.float16, seed=1)[:50])


def _stale_output_witness():
    arguments = call(normal(64, 32), normal(32, 64, seed=1))
    leave_stale_memory(64, 64)
    return arguments


def _addmm(faulty):
    def kernel(x, mat1, mat2, *, beta=1, alpha=1):
        product = alpha * (mat1.double() @ mat2.double())
        return (product + beta * x.double() if faulty or beta != 0 else product).to(x.dtype)

    return kernel


def _baddbmm(faulty):
    def kernel(x, batch1, batch2, *, beta=1, alpha=1):
        product = batch1.double() @ batch2.double()
        if faulty:
            return product.to(x.dtype)
        return (alpha * product + (beta * x.double() if beta != 0 else 0)).to(x.dtype)

    return kernel


BUGS = [
    Bug(
        "A matrix product does not mask the tail of the inner dimension",
        "triton-lang/triton#187",
        "aten.mm.default",
        "T([40, 50], f16), T([50, 48], f16)",
        _mm(masks_k=False),
        _mm(),
        _ragged_witness,
    ),
    Bug(
        "A matrix product adds zero times its uninitialised output",
        "flashinfer-ai/flashinfer#4724",
        "aten.mm.default",
        "T([64, 32], f32), T([32, 64], f32)",
        _mm(reads_output=True),
        _mm(),
        _stale_output_witness,
    ),
    Bug(
        "Addmm lets NaN through a zero beta",
        "pytorch/pytorch#196596",
        "aten.addmm.default",
        "((T([24], f32), T([8, 16], f32), T([16, 24], f32)), {'beta': 0})",
        _addmm(True),
        _addmm(False),
        lambda: call(torch.full((24,), math.nan), normal(8, 16), normal(16, 24, seed=1), beta=0),
    ),
    Bug(
        "A batched product drops alpha and beta",
        "replikativ/raster#65",
        "aten.baddbmm.default",
        "((T([3, 10, 12], f32), T([3, 10, 16], f32), T([3, 16, 12], f32)), {'beta': 1, 'alpha': 0.25})",
        _baddbmm(True),
        _baddbmm(False),
        lambda: call(normal(3, 10, 12), normal(3, 10, 16, seed=1), normal(3, 16, 12, seed=2), beta=1, alpha=0.25),
    ),
]
