"""Operators that take indices. One index out of range would end the CUDA context."""

import math

import torch
from torch import Tensor

from orchestrator.compat import raw_indices_and_values
from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.pointwise import signed
from orchestrator.operators.rules import NON_FINITE, Check, define


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() else 1


def _table_indices(draw: Draw, rows: int) -> None:
    draw.indices("indices", rows)
    if (padding := draw.call.get("padding_idx")) is not None and 0 <= padding < rows:
        draw.plant("indices", [padding])


def _embedding(draw: Draw) -> None:
    _table_indices(draw, draw["weight"].shape[0])


def _embedding_backward(draw: Draw) -> None:
    _table_indices(draw, draw["num_weights"])
    draw.signal("grad_output", terms=draw["indices"].numel())


def _bags(draw: Draw) -> None:
    _embedding(draw)
    offsets, count = draw["offsets"], draw["indices"].numel()
    draw.integers(offsets, 0, count + 1)
    draw.assign(offsets, offsets.sort().values)
    draw.put(offsets, {0: 0, -1: count} if draw.call.get("include_last_offset") else {0: 0})
    draw.normal(draw.call.get("per_sample_weights"))
    if "offset2bag" in draw.call:
        draw.normal("weight")
        positions = torch.arange(count, device=offsets.device)
        draw.assign("offset2bag", torch.searchsorted(offsets.contiguous(), positions, right=True) - 1)


def _along_dim(draw: Draw) -> None:
    draw.indices("index", _size(draw["self"], draw["dim"]))
    signed(draw)


def _distinct(draw: Draw, shape: torch.Size, dim: int, size: int) -> Tensor:
    """Indices into `size` slots that do not repeat along a dimension, as far as the slots allow."""
    device = draw.generator.device
    starts = torch.randint(
        size, [1 if at == dim else n for at, n in enumerate(shape)], generator=draw.generator, device=device
    )
    order = torch.randperm(size, generator=draw.generator, device=device).repeat(math.ceil(shape[dim] / size))
    return (starts + order[: shape[dim]].view([-1 if at == dim else 1 for at in range(len(shape))])) % size


def _overwriting(draw: Draw) -> None:
    """With repeated targets the winner would be left open."""
    index = draw["index"]
    if index.numel() > 1:
        dim = draw["dim"] % index.dim() if index.dim() > 1 else 0
        draw.assign(index, _distinct(draw, index.shape, dim, _size(draw["self"], draw["dim"])))
        signed(draw)
    else:
        _along_dim(draw)


def _advanced(draw: Draw) -> None:
    """`indices` has an entry for each dimension in turn: None skips one, and a mask takes as many as it has."""
    indexed, dim = [], 0
    for index in draw["indices"]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            _mask(draw, index)
            dim += index.dim()
            continue
        if index is not None:
            size = draw["self"].shape[dim]
            draw.indices(index, size, low=-size)
            indexed.append((index, size))
        dim += 1
    if draw.call.get("accumulate") is False and indexed and indexed[0][0].numel():
        _without_repeats(draw, indexed)
    signed(draw)


def _mask(draw: Draw, mask: Tensor) -> None:
    draw.integers(mask, 0, 2)
    values = draw.call.get("values")
    if values is not None and values.dim() and values.shape[0] > 1:  # it has to select as many as there are values
        order = torch.randperm(mask.numel(), generator=draw.generator, device=mask.device)
        draw.assign(mask, order < values.shape[0])


def _without_repeats(draw: Draw, indexed: list[tuple[Tensor, int]]) -> None:
    if len({index.shape for index, _ in indexed}) > 1:  # broadcast against each other: each must be distinct
        for index, size in indexed:
            draw.assign(index, _distinct(draw, torch.Size([index.numel()]), 0, size))
        return
    slots = _distinct(draw, torch.Size([indexed[0][0].numel()]), 0, math.prod(size for _, size in indexed))
    for index, size in indexed:
        draw.assign(index, slots % size - size * (draw.round is Round.LARGE))  # one round counts from the end
        slots = slots // size


def _sparse(draw: Draw) -> None:
    indices = draw["indices"]
    draw.integers(indices, 0, 2**31 - 1)
    draw.assign(indices, indices % torch.tensor(draw["size"][: indices.shape[0]], device=indices.device)[:, None])


def _densified(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    """Order and repeats of the entries are free, so what counts is the tensor that they add up to."""
    sparse = outputs[0]
    indices, values = raw_indices_and_values(sparse)
    limits = torch.tensor(sparse.shape[: indices.shape[0]], device=indices.device)[:, None]
    inside = indices % limits.clamp(min=1)
    wide = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else values.dtype
    dense = torch.zeros(sparse.shape, dtype=wide, device=values.device)
    dense.index_put_(tuple(inside), values.to(wide), accumulate=True)
    return {
        "whether all indices are in range": (inside == indices).all(),
        "output 0, made dense": dense.to(values.dtype),
    }


def _some_zeros(draw: Draw) -> None:
    draw.integers("self", -1, 2)


_MOVES = {"large": 4096.0, "specials": NON_FINITE}
define("embedding", Check.EXACT, _embedding, gathered=["weight"], **_MOVES)
define("embedding_dense_backward", Check.SUMMED, _embedding_backward)
# The other three outputs are bookkeeping, whose sizes differ from device to device.
define("_embedding_bag _embedding_bag_forward_only", Check.SUMMED, _bags, ignored=lambda call: [1, 2, 3])
define("_embedding_bag_per_sample_weights_backward", Check.SUMMED, _bags, unread=["offsets"])
define("gather index_select", Check.EXACT, _along_dim, gathered=["self"], **_MOVES)
define("index", Check.EXACT, _advanced, gathered=["self"], **_MOVES)
define("scatter_add index_add scatter_reduce scatter.reduce scatter.value_reduce", Check.SUMMED, _along_dim)
define("scatter index_copy index_fill", Check.EXACT, _overwriting, **_MOVES)
define("index_put _index_put_impl _unsafe_index_put", Check.SUMMED, _advanced)
define("nonzero", Check.EXACT, _some_zeros)
define(
    "_sparse_coo_tensor_with_dims_and_tensors", Check.SPARSE, _sparse, observe=_densified, unread=["indices", "values"]
)
