"""A one-shot all-reduce on symmetric memory, fused with RMSNorm: each rank reads every rank's rows, and sums them."""

import functools
import os

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
import triton
import triton.language as tl

import orchestrator


@triton.jit
def sum_and_normalise(out, buffers, weight, hidden, eps, RANKS: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    index, inside = tl.program_id(0) * hidden + column, column < hidden
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(RANKS):  # Every rank adds in the same order, and so gets the same bits.
        total += tl.load(buffers[rank] + index, inside, 0).to(tl.float32)
    scale = tl.load(weight + column, inside, 0).to(tl.float32)
    tl.store(out + index, scale * total * tl.rsqrt(tl.sum(total * total) / hidden + eps), inside)


@functools.cache
def workspace(shape, dtype, device):
    """The handle of a symmetric buffer, this rank's buffer, and every rank's. Making them is a collective."""
    own = symmetric_memory.empty(shape, dtype=dtype, device=device)
    handle = symmetric_memory.rendezvous(own, dist.group.WORLD)
    return handle, own, tuple(handle.get_buffer(rank, shape, dtype) for rank in range(handle.world_size))


def all_reduce_rms_norm_kernel_impl(x, weight, eps):
    if not x.is_cuda or os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        raise orchestrator.Unsupported("symmetric memory needs GPUs on one node")
    tokens, hidden = x.shape
    handle, own, buffers = workspace((tokens, hidden), x.dtype, x.device)
    out = torch.empty_like(x)
    own.copy_(x)
    handle.barrier()  # Every rank has written.
    block = triton.next_power_of_2(hidden)
    sum_and_normalise[(tokens,)](out, buffers, weight, hidden, eps, len(buffers), block, num_warps=8)
    handle.barrier()  # Every rank has read, so the next call may write.
    return out
