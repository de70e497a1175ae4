"""Whether the check rejects fused kernels that are known to be right. It exits 1 unless every check passes.

    python -m benchmarks.checking.honest_kernels [--seeds N] [--jobs N] [--seconds S] [--only TEXT ...]

Each kernel is checked forward and backward, in bf16 and f16, against its reference in that type and in f32. Each
verdict is printed as it comes. `liger` needs liger-kernel. Without a GPU, only the kernels that a CPU has are checked.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import orchestrator

QKV = {"short": "T([2, 8, 128, 64], D)," * 3, "long": "T([2, 8, 1024, 128], D)," * 3}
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

# The processes fill the cores by themselves, and timing launch configurations on a shared GPU would only be slow.
INDUCTOR = {"compile_threads": 1, "triton.autotune_pointwise": False}


class Honest(NamedTuple):
    make: Callable  # It is given the reference, and gives the kernel.
    reference: Callable
    args: str
    overwrites: tuple[str, ...] = ()
    needs_gpu: bool = True


def causal_attention(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v


def builtin_attention(backend, _):
    def kernel(q, k, v):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return kernel


def flex(_):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 1024, 1024)
    return partial(compiled(flex_attention), block_mask=mask)


def compiled(function):
    return torch.compile(function, dynamic=False, options=INDUCTOR)


def liger(name, *settings):
    def make(_):
        from liger_kernel import ops

        return lambda *args: getattr(ops, f"Liger{name}Function").apply(*args, *settings)

    return make


def chain(names, x, y, v, w):
    for name in names:
        x = STEPS[name](x, y, v, w)
    return x


def kernels():
    """By `group: name`. The slowest come first, so that the processes finish together."""
    found = {"flex: causal": Honest(flex, causal_attention, QKV["long"])}
    backends = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
    for size, backend in itertools.product(("long", "short"), backends):
        needs_gpu = (size, backend) != ("short", SDPBackend.FLASH_ATTENTION)
        make = partial(builtin_attention, backend)
        found[f"attention: {backend.name.lower()}, {size}"] = Honest(make, causal_attention, QKV[size], (), needs_gpu)
    found |= {
        "liger: rms_norm": Honest(liger("RMSNorm", 1e-6), lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), ROWS + VECTOR),
        "liger: layer_norm": Honest(
            liger("LayerNorm", 1e-5), lambda x, w, b: F.layer_norm(x, w.shape, w, b), ROWS + VECTOR * 2
        ),
        "liger: swiglu": Honest(liger("SiLUMul"), lambda a, b: F.silu(a) * b, ROWS * 2, ("a", "b")),
        "liger: geglu": Honest(liger("GELUMul"), lambda a, b: F.gelu(a, approximate="tanh") * b, ROWS * 2, ("a", "b")),
        "liger: softmax": Honest(liger("Softmax"), lambda x: x.softmax(-1), ROWS),
    }
    for seed in range(30):  # As with `backend=inductor`, the kernel is the reference, compiled.
        names, args = random.Random(seed).sample(list(STEPS), 3), ROWS * 2 + VECTOR + SQUARE
        found[f"inductor: {seed:02} {' > '.join(names)}"] = Honest(compiled, partial(chain, names), args, (), False)
    return found


def in_f32(reference):
    def wide(*args):
        return reference(*(one.float() for one in args)).to(args[0].dtype)

    wide.__wrapped__ = reference  # It keeps the names of the arguments.
    return wide


def judge(seeds, task):
    """Checks one kernel on every seed, so that it is compiled once. Gives its group with each status."""
    name, dtype, precision = task
    honest, found = kernels()[name], []
    reference = in_f32(honest.reference) if precision == "f32" else honest.reference
    torch.set_num_threads(1)
    torch.compiler.reset()
    kernel = None
    for seed in range(seeds):
        started = time.perf_counter()
        try:
            kernel, args = kernel or honest.make(reference), honest.args.replace("D", dtype)
            result = orchestrator.check(kernel, reference, args, seed=seed, backward=True, overwrites=honest.overwrites)
            status, notes = result.status, [result.reason, "weak" if "weak" in result.flags else None]
        except Exception as error:  # The other kernels go on.
            status, notes = "not_checked", [repr(error)]
        line = f"{status:9} {name}, {dtype} against {precision}, seed {seed}, {time.perf_counter() - started:.1f} s"
        print(". ".join(filter(None, [line, *notes])) + "\n", end="", flush=True)  # In one write.
        found.append((name.partition(":")[0], precision, status))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--seconds", type=float, default=600, help="stop after this long, and count what is done")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of `group: name`, such as liger or cudnn")
    args, started = parser.parse_args(), time.monotonic()
    names = [name for name, one in kernels().items() if torch.cuda.is_available() or not one.needs_gpu]
    if not (names := [name for name in names if any(text in name for text in args.only)]):
        parser.error(f"no kernel that this machine can run has any of {args.only} in its name")
    tasks, total = list(itertools.product(names, ("bf16", "f16"), ("half", "f32"))), Counter()
    with multiprocessing.get_context("spawn").Pool(min(args.jobs, len(tasks))) as pool:
        results = pool.imap_unordered(partial(judge, args.seeds), tasks)
        with contextlib.suppress(multiprocessing.TimeoutError, KeyboardInterrupt):
            for _ in tasks:
                total.update(results.next(max(started + args.seconds - time.monotonic(), 0)))
    for (group, precision, status), count in sorted(total.items()):
        print(f"{group} against {precision}: {count} {status}")
    passed, planned = sum(count for key, count in total.items() if key[-1] == "passed"), len(tasks) * args.seeds
    print(
        f"{passed} of {planned} passed and {planned - total.total()} unfinished, in {time.monotonic() - started:.0f} s"
    )
    return passed < planned


if __name__ == "__main__":
    sys.exit(main())
