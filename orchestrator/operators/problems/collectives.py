"""The communication of a tensor-parallel transformer layer, each with the operator that kernels fuse it with.

They are what `suite=collectives` runs. The sizes are those of Llama 3 at 70B.
"""

import torch
import torch.distributed as dist
from torch import Tensor

import orchestrator

GRID = {"ranks": [2, 4, 8], "tokens": [128, 8192], "hidden": 8192, "dtype": "bf16"}
MLP_GRID = GRID | {"intermediate": 28672}


@orchestrator.problem(grid=GRID, args="T([tokens, hidden], dtype), T([hidden], dtype)", replicated=["weight"])
def all_reduce_rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    total = x.clone()
    dist.all_reduce(total)
    wide = total.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


@orchestrator.problem(
    grid=MLP_GRID, args="T([tokens // ranks, hidden], dtype), T([hidden, intermediate // ranks], dtype)"
)
def all_gather_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Each rank has some of the tokens, and some of the weight's columns."""
    gathered = x.new_empty(dist.get_world_size() * len(x), x.shape[1])
    dist.all_gather_into_tensor(gathered, x)
    return gathered @ weight


@orchestrator.problem(
    grid=MLP_GRID, args="T([tokens, intermediate // ranks], dtype), T([intermediate // ranks, hidden], dtype)"
)
def matmul_reduce_scatter(x: Tensor, weight: Tensor) -> Tensor:
    """Each rank has some of the weight's rows, and ends with the whole sum for some of the tokens."""
    own = x.new_empty(len(x) // dist.get_world_size(), weight.shape[1])
    dist.reduce_scatter_tensor(own, x @ weight)
    return own
