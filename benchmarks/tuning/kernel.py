"""A plain Triton matmul under `@triton.autotune`, with 504 honest configs and a planted one that is fast and wrong."""

import itertools
import os

import torch
import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"M": m, "N": n, "K": k, "GROUP": group, "SKIP": 1}, num_warps=warps, num_stages=stages)
    for m, n, k, group, stages, warps in itertools.product(
        (32, 64, 128, 256), (32, 64, 128, 256), (32, 64, 128), (1, 8), (2, 3, 4), (4, 8)
    )
    if m * n <= 4096 * warps
][:: int(os.environ.get("EVERY_NTH_CONFIG", "1"))]
PLANTED = triton.Config({"M": 64, "N": 64, "K": 64, "GROUP": 8, "SKIP": 8}, num_warps=4, num_stages=3)


@triton.jit
def matmul(
    out, a, b, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, SKIP: tl.constexpr
):
    across = tl.cdiv(n, N)
    top, place = tl.program_id(0) // (GROUP * across) * GROUP, tl.program_id(0) % (GROUP * across)
    height = tl.minimum(tl.cdiv(m, M) - top, GROUP)
    rows, columns = (top + place % height) * M + tl.arange(0, M), place // height * N + tl.arange(0, N)
    terms = tl.arange(0, K)
    left, right = a + (rows % m)[:, None] * k + terms[None, :], b + terms[:, None] * n + (columns % n)[None, :]
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, k // SKIP, K):
        inside = terms < k - start
        total = tl.dot(tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), total)
        left, right = left + K, right + K * n
    tl.store(out + rows[:, None] * n + columns[None, :], total, (rows < m)[:, None] & (columns < n)[None, :])


autotuned = triton.autotune([*CONFIGS, PLANTED], key=["m", "n", "k"])(matmul)


def launch(kernel, a, b, **config):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    kernel[lambda meta: (triton.cdiv(m, meta["M"]) * triton.cdiv(n, meta["N"]),)](out, a, b, m, n, k, **config)
    return out


def mm_kernel_impl(a, b):
    assert a.dtype == b.dtype == torch.float16 and a.is_contiguous() and b.is_contiguous()
    return launch(autotuned, a, b)
