"""Reads by index."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.allocating import dense_strides_like
from orchestrator.backends.triton.lib.assertions import assert_in_range
from orchestrator.backends.triton.lib.common import FLOATS, implements, require
from orchestrator.backends.triton.lib.lookup import (
    WARPS,
    Lookup,
    at_least_vector,
    locate,
    of_elements,
    of_slices,
    of_subscript,
    runs_of,
)

MOVABLE = (*FLOATS, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_REGISTERS = 32  # The most that lets a multiprocessor fill with threads. The assert would take three more.


@triton.jit(do_not_specialize=["count"])
def _gather(out: tl.tensor, table: tl.tensor, count: tl.tensor, layout: tl.tuple) -> None:
    in_table, in_out, in_range, exists = locate(tl.program_id(0), count, *layout)
    tl.store(out + in_out, tl.load(table + in_table, exists & in_range), exists)
    assert_in_range(in_range)


def _gather_into(out: Tensor, table: Tensor, lookup: Lookup) -> Tensor:
    require(table.dtype in MOVABLE, f"{table.dtype} tensors")
    if out.numel():
        require(table.numel(), "indices into an empty tensor")
        runs = runs_of(lookup, table, out.view(lookup.shape) if out.shape != lookup.shape else out)
        enqueue(_gather, (runs.blocks,))(out, table, runs.count, runs.layout, num_warps=WARPS, maxnreg=_REGISTERS)
    return out


@implements("embedding")
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    require(weight.dim() == 2, "a table that is no matrix")
    lookup = of_slices(weight, 0, indices)
    return _gather_into(weight.new_empty(lookup.shape), weight, lookup)


@implements("index_select")
def index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
    require(index.dim() <= 1 and (self.dim() or index.numel() == 1), "an index of this shape")
    table = at_least_vector(self)
    lookup = of_slices(table, dim, at_least_vector(index))
    return _gather_into(self.new_empty(lookup.shape if self.dim() else ()), table, lookup)


@implements("gather")
def gather(self: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    table = at_least_vector(self)
    return _gather_into(self.new_empty(index.shape), table, of_elements(table, dim, index))


@implements("index.Tensor")
def subscript(self: Tensor, indices: list[Tensor | None]) -> Tensor:
    lookup = of_subscript(self, indices)
    return _gather_into(self.new_empty_strided(lookup.shape, _result_strides(self, lookup)), self, lookup)


def _result_strides(table: Tensor, lookup: Lookup) -> list[int]:
    """Eager orders two dimensions as the table does, or else as the indices do. On CUDA, indices that differ in their
    strides count as contiguous.
    """
    deciding = [lookup.table_strides(table)]
    of_indices = [index.stride() for index in lookup.indices.values()]
    if len(set(of_indices)) == 1 or table.is_cpu:
        deciding += of_indices
    return dense_strides_like(lookup.shape, deciding)
