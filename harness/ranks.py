"""Problems with ranks, and honest and faulty kernels for them, on gloo, NCCL or memory that the ranks share."""

import ast
import shutil
import textwrap
from pathlib import Path

from harness.helpers import ROOT
from orchestrator.operators.problems.files import COLLECTIVES

HEAD = """
import ctypes, functools, os, time
import torch
import torch.distributed as dist
import orchestrator
from torch import Tensor
"""
ALL_REDUCE = """
@orchestrator.problem(name="{name}", ranks={ranks}, args="T([64, 256], {dtype})")
def all_reduce(x):
    total = x.clone()
    dist.all_reduce(total)
    return total
"""
# The problems that ship, at a small size.
SHIPPED = {
    "all_reduce_rms_norm": 'args="T([64, 256], {dtype}), T([256], {dtype})", replicated=["weight"]',
    "all_gather_matmul": 'args="T([64 // ranks, 256], {dtype}), T([256, 128 // ranks], {dtype})"',
    "matmul_reduce_scatter": 'args="T([64, 512 // ranks], {dtype}), T([512 // ranks, 128], {dtype})"',
}
# On a CPU, files that every rank maps stand in for symmetric memory.
HELPERS = '''
def gathered(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return parts


@functools.cache
def shared(name, shape, dtype, device):
    """A barrier, every rank's buffer of zeros, and what keeps those alive."""
    ranks = range(dist.get_world_size())
    if device.type == "cuda":
        import torch.distributed._symmetric_memory as symmetric_memory

        own = symmetric_memory.empty(shape, dtype=dtype, device=device).zero_()
        handle = symmetric_memory.rendezvous(own, dist.group.WORLD)
        handle.barrier()
        return handle.barrier, [handle.get_buffer(rank, shape, dtype) for rank in ranks], own
    path = "{folder}/%s-%d" % (name, gathered(torch.tensor([os.getpid()]))[0])
    whole = torch.from_file(path, True, len(ranks) * torch.Size(shape).numel(), dtype=dtype)
    return dist.barrier, list(whole.view(len(ranks), *shape)), whole


def summed(parts):
    return sum(part.float() for part in parts).to(parts[0].dtype)
'''
_ONE_SHOT = """
barrier, buffers, _ = shared("data", tuple(x.shape), x.dtype, x.device)
buffers[rank].copy_(x)
barrier()
total = summed(buffers[::-1])
"""
# Each is the problem that it solves, or None for a plain all-reduce, and the body of its function.
HONEST = {
    "all_reduce_rms_norm": (
        "all_reduce_rms_norm",
        "total = sum(part.float() for part in gathered(x))\n"
        "return (args[0].float() * total * torch.rsqrt(total.square().mean(-1, keepdim=True) + args[1])).to(x.dtype)",
    ),
    "all_gather_matmul": ("all_gather_matmul", "return torch.cat([part @ args[0] for part in gathered(x)])"),
    "matmul_reduce_scatter": (
        "matmul_reduce_scatter",
        "total = x.float() @ args[0].float()\ndist.all_reduce(total)\n"
        "return total.chunk(dist.get_world_size())[rank].to(x.dtype)",
    ),
    "ring_order": (  # Each rank starts from its own, and rounds at every step.
        "matmul_reduce_scatter",
        "parts = [part.chunk(dist.get_world_size())[rank] for part in gathered(x @ args[0])]\n"
        "return functools.reduce(torch.add, parts[rank:] + parts[:rank])",
    ),
    "one_shot": (None, _ONE_SHOT + "barrier()\nreturn total"),
}
_SUM = "total = x.clone()\ndist.all_reduce(total)\n"
FAULTY = {
    "missing_reduction": (None, "return x.clone()"),
    "wrong_shard_order": ("all_gather_matmul", "return torch.cat(gathered(x)[::-1]) @ args[0]"),
    "wrong_on_one_rank": (None, _SUM + "return total * 1.05 if rank == 1 else total"),
    "missing_barrier": (None, _ONE_SHOT + "return total"),
    "missing_wait": (None, "total = x.clone()\ndist.all_reduce(total, async_op=True)\ntime.sleep(0.003)\nreturn total"),
    "stale_flag": (  # The flags are never cleared.
        None,
        """
barrier, buffers, _ = shared("data", tuple(x.shape), x.dtype, x.device)
flags = shared("flags", (4,), torch.int32, x.device)[1]
buffers[rank].copy_(x)
flags[rank].fill_(1)
while not all(flag[0].item() for flag in flags):
    time.sleep(0.001)
total = summed(buffers)
barrier()
return total
""",
    ),
    "hangs": (None, "if rank == 1:\n    time.sleep(1000)\n" + _SUM + "return total"),
    "segfaults": (None, "if rank == 1:\n    ctypes.string_at(0)\n" + _SUM + "return total"),
    "raises": (None, "if rank == 1:\n    raise ValueError('no luck')\n" + _SUM + "return total"),
}


def _source_of(problem):
    """Importing the file that ships would declare its problems too, at their full sizes."""
    text = COLLECTIVES.read_text()
    return next(
        ast.get_source_segment(text, one) for one in ast.parse(text).body if getattr(one, "name", "") == problem
    )


def write(folder, solutions, ranks=2, dtype="bf16", example=False):
    """Writes a problem and a kernel for each of `solutions`, and returns the overrides that select them.

    With `example`, the kernel of `all_reduce_rms_norm` is the one in examples/.
    """
    folder, problems = Path(folder), [HEAD]
    for name, (problem, body) in solutions.items():
        if problem:
            settings = f"name='{name}', ranks={ranks}, {SHIPPED[problem].format(dtype=dtype)}"
            problems.append(f"@orchestrator.problem({settings})\n{_source_of(problem)}\n")
        else:
            problems.append(ALL_REDUCE.format(name=name, ranks=ranks, dtype=dtype))
        (home := folder / "kernels" / name).mkdir(parents=True, exist_ok=True)
        function = (
            f"\n\ndef {name}_kernel_impl(x, *args):\n    rank = dist.get_rank()\n{textwrap.indent(body, '    ')}\n"
        )
        (home / f"{name}_implementation_v1.py").write_text(HEAD + HELPERS.format(folder=folder) + function)
    if example:
        shutil.copytree(ROOT / "examples/collectives", folder / "kernels", dirs_exist_ok=True)
    (folder / "problems.py").write_text("".join(problems))
    return "suite=problems", "suite.path=problems.py", "backend=directory", "backend.path=kernels"
