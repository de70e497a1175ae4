"""Whether the check rejects fused kernels that are known to be right. It exits 1 if it does.

    python -m benchmarks.checking.honest_kernels [--seeds N] [--jobs N] [--groups GROUP ...]

Each kernel is checked forward and backward, in bf16 and f16, against its reference in that type and in f32. It needs
a GPU, and the `liger` group needs liger-kernel.
"""

import argparse
import multiprocessing
import random
import sys
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import orchestrator

QKV = ["T([2, 8, 128, 64], D)," * 3, "T([2, 8, 1024, 128], D)," * 3]
ROWS, VECTOR, SQUARE = "T([256, 512], D),", "T([512], D),", "T([512, 512], D),"
# A seeded problem is a chain of these. Each takes the result so far, another of its shape, a vector and a matrix.
STEPS = {
    "linear": lambda x, y, v, w: F.linear(x, w, v) / 16,
    "gate": lambda x, y, v, w: F.silu(x) * y,
    "gelu": lambda x, y, v, w: F.gelu(x + v),
    "residual": lambda x, y, v, w: x + y,
    "tanh": lambda x, y, v, w: 5 * (x / 5).tanh(),
    "softmax": lambda x, y, v, w: x.softmax(-1),
    "layer_norm": lambda x, y, v, w: F.layer_norm(x, v.shape, v),
    "rms_norm": lambda x, y, v, w: F.rms_norm(x, v.shape, v, 1e-6),
}


def causal_attention(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v


def builtin_attention(backend, q, k, v):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention():
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        for size, args in zip(("short", "long"), QKV, strict=True):
            yield f"{backend.name.lower()}, {size}", partial(builtin_attention, backend), causal_attention, args, ()


def flex():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 1024, 1024)
    yield "flex_attention", partial(torch.compile(flex_attention), block_mask=mask), causal_attention, QKV[1], ()


def chain(names, x, y, v, w):
    for name in names:
        x = STEPS[name](x, y, v, w)
    return x


def inductor():
    """As with `backend=inductor`, the kernel is the reference, compiled."""
    for seed in range(30):
        names = random.Random(seed).sample(list(STEPS), 3)
        yield " > ".join(names), None, partial(chain, names), ROWS * 2 + VECTOR + SQUARE, ()


def liger():
    from liger_kernel import ops

    def rms_norm(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    def layer_norm(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    both = ("a", "b")
    yield "rms_norm", lambda x, w: ops.LigerRMSNormFunction.apply(x, w, 1e-6), rms_norm, ROWS + VECTOR, ()
    yield "layer_norm", lambda *a: ops.LigerLayerNormFunction.apply(*a, 1e-5), layer_norm, ROWS + VECTOR * 2, ()
    yield "swiglu", ops.LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, ROWS * 2, both
    yield "geglu", ops.LigerGELUMulFunction.apply, lambda a, b: F.gelu(a, approximate="tanh") * b, ROWS * 2, both
    yield "softmax", ops.LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), ROWS, ()


GROUPS = {group.__name__: group for group in (attention, flex, liger, inductor)}
SIZES = {"attention": 6, "flex": 1, "liger": 5, "inductor": 30}


def in_f32(reference):
    def wide(*args):
        return reference(*(one.float() for one in args)).to(args[0].dtype)

    wide.__wrapped__ = reference  # It keeps the names of the arguments.
    return wide


def judge(seeds, task):
    group, at, dtype = task
    torch.compiler.reset()
    name, kernel, reference, args, overwrites = list(GROUPS[group]())[at]
    found = Counter()
    for precision, function in ((dtype, reference), ("f32", in_f32(reference))):
        candidate = kernel or torch.compile(function, dynamic=False)
        results = [
            orchestrator.check(
                candidate, function, args.replace("D", dtype), seed=seed, backward=True, overwrites=overwrites
            )
            for seed in range(seeds)
        ]
        found.update((group, "f32" if precision == "f32" else "half", result.status) for result in results)
        if reasons := [result.reason for result in results if not result]:
            print(f"{name}, {dtype} against {precision}, {len(reasons)} of {seeds}: {reasons[0]}", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    args = parser.parse_args()
    tasks = [(group, at, dtype) for group in args.groups for at in range(SIZES[group]) for dtype in ("bf16", "f16")]
    total = Counter()
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        try:
            for found in pool.imap_unordered(partial(judge, args.seeds), tasks):
                total += found
        finally:  # An interrupted run reports what it has.
            for (group, precision, status), count in sorted(total.items()):
                print(f"{group} against {precision}: {count} {status}", flush=True)
    return any(status != "passed" for _, _, status in total)


if __name__ == "__main__":
    sys.exit(main())
