"""Operators that take indices. One index out of range would end the CUDA context."""

import math

import torch
from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round, overlaps
from orchestrator.operators.recipes.pointwise import plant_nan, signed, truth_values
from orchestrator.operators.rules import IGNORING, MOVES, NAN, RANGE, Check, always, define
from orchestrator.platform.torch_compat import raw_indices_and_values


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
    if draw.round is Round.IRRELEVANT:
        padding = draw["indices"] == draw["padding_idx"]
        draw.spoil("grad_output", padding.reshape(*draw["grad_output"].shape[:-1], 1))


def _with_padding(call: Call) -> list[Round]:
    return [*RANGE, *([Round.IRRELEVANT] if call["padding_idx"] >= 0 else [])]


def _bags(draw: Draw) -> None:
    _embedding(draw)
    offsets, count = draw["offsets"], draw["indices"].numel()
    draw.integers(offsets, 0, count + 1)
    draw.assign(offsets, offsets.sort().values)
    draw.put(offsets, {0: 0, -1: count} if draw.call.get("include_last_offset") else {0: 0})
    _empty_bags(draw)
    draw.normal(draw.call.get("per_sample_weights"))
    if "offset2bag" in draw.call:
        draw.normal("weight")
        draw.assign("offset2bag", _bag_of_each_index(draw.call))
    if draw.round is Round.IRRELEVANT:  # The rows that no index names, and the padding's.
        signed(draw)
        table, indices = draw["weight"], draw["indices"].long().flatten()
        unused = torch.ones(len(table), dtype=torch.bool, device=table.device).index_fill_(0, indices, False)
        if (padding := draw["padding_idx"]) is not None and 0 <= padding < len(table):
            unused[padding] = True
        draw.spoil(table, unused[:, None])


def _empty_bags(draw: Draw) -> None:
    """The first bag is empty in one round. In another the last one is, and the first holds nothing but padding."""
    offsets, indices, padding = draw["offsets"], draw["indices"], draw.call.get("padding_idx")
    last = -2 if draw.call.get("include_last_offset") else -1
    if offsets.numel() + last < 2 or not offsets.stride(0):
        return
    if draw.round is Round.LARGE:
        draw.put(offsets, {1: 0})
    elif draw.round is Round.SMALL:
        draw.put(offsets, {last: indices.numel()})
        if padding is not None and 0 <= padding < len(draw["weight"]):
            in_first = torch.arange(indices.numel(), device=indices.device).view(indices.shape) < offsets[1]
            draw.assign(indices, indices.masked_fill(in_first, padding))


def _bag_of_each_index(call: Call) -> Tensor:
    offsets = call["offsets"].contiguous()
    return torch.searchsorted(offsets, torch.arange(call["indices"].numel(), device=offsets.device), right=True) - 1


def _bags_backward(draw: Draw) -> None:
    """The bookkeeping is that of a real forward pass, over a table of its own."""
    grad, indices, mode = draw["grad"], draw["indices"], draw["mode"]
    _table_indices(draw, draw["num_weights"])
    draw.signal(grad, terms=indices.numel())
    draw.normal(draw["per_sample_weights"])
    how = {"generator": draw.generator, "device": grad.device}
    starts = torch.randint(indices.numel() + 1, grad.shape[:1], **how).sort().values
    starts[:1] = 0
    # Its table has only the rows that are named, and the padding's. The real one may be far larger.
    named, places = torch.cat([indices.long(), starts.new_full([1], draw["padding_idx"])]).unique(return_inverse=True)
    table, padding = torch.randn(len(named), grad.shape[1], **how), int(places[-1])
    _, bags, sizes, maxima = torch.ops.aten._embedding_bag(table, places[:-1], starts, mode=2, padding_idx=padding)
    if draw["offset2bag"].numel():
        draw.assign("offset2bag", bags)
    # With a last offset, these two have one more element.
    draw.assign("bag_size", torch.cat([sizes, sizes.new_zeros(1)])[: draw["bag_size"].numel()])
    if "offsets" in draw.call:
        draw.assign("offsets", torch.cat([starts, starts.new_full([1], len(indices))])[: len(draw["offsets"])])
    if mode == 2:
        draw.assign("maximum_indices", named[maxima].masked_fill(sizes[:, None] == 0, -1))
    else:
        draw.integers(draw["maximum_indices"], 0, 1)


def _unused_by_backward(call: Call) -> list[int]:
    """The backward pass of a sum reads offset2bag, a mean's bag_size too, and a maximum's bag_size and max_indices."""
    if not (call["weight"].numel() and call["offsets"].numel() > call["include_last_offset"]):
        return [1, 2, 3]  # With no output element to compute, CUDA writes none of them.
    return [[2, 3], [3], [1]][call["mode"]]


def _bag_results(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    """The bookkeeping, in a form that is the same on every device."""
    output = outputs[0]
    given = dict(zip((at for at in range(4) if at not in _unused_by_backward(call)), outputs, strict=True))
    found = {"output 0": output}
    if 1 in given:  # CPU may leave it empty, and then its backward pass works it out.
        bags = _bag_of_each_index(call)
        omitted = output.is_cpu and not given[1].numel()
        found["output 1 (offset2bag)"] = bags if omitted else _shaped(given[1], bags)
    if 2 in given:  # With a last offset, it may have one more element, which nothing reads.
        found["output 2 (bag_size)"] = sizes = _shaped(given[2].flatten()[: len(output)], output[:, 0])
    if 3 in given:  # Rows may tie, so what counts is the value in the row. An empty bag has none.
        rows, empty = _shaped(given[3], output), sizes[:, None] == 0
        inside = rows.clamp(0, len(call["weight"]) - 1)
        found["whether each of max_indices is in range"] = (inside == rows) | empty
        found["the values at max_indices"] = call["weight"].gather(0, inside).masked_fill(empty, 0)
    return found


def _shaped(indices: Tensor, like: Tensor) -> Tensor:
    """With any other shape, all of it is wrong."""
    if indices.shape == like.shape and indices.device == like.device:
        return indices.long()
    return torch.full_like(like, -1, dtype=torch.int64)


def _along_dim(draw: Draw) -> None:
    draw.indices("index", _size(draw["self"], draw["dim"]))
    signed(draw)
    draw.spoil("self")


def _accumulating(draw: Draw) -> None:
    _along_dim(draw)
    plant_nan(draw, draw.call.get("src" if "src" in draw.call else "source"))


def _reducing(draw: Draw) -> None:
    """A maximum meets values that are all negative, and infinities. A minimum meets their mirror image."""
    sign = {"amax": -1, "amin": 1}.get(draw["reduce"])
    source = draw["src" if "src" in draw.call else "source"]
    if sign and draw.round is Round.SMALL and source.dtype.is_signed:
        for tensor in (draw["self"], source):
            draw.uniform(tensor, *sorted([sign, 100 * sign]))
    _along_dim(draw)
    if sign and draw.round is Round.SPECIAL:
        draw.plant(source, [math.inf, -math.inf] * 4)


def _reducing_rounds(call: Call) -> list[Round]:
    """Whether a product of huge or tiny values overflows on the way depends on the order of the atomics."""
    return [kind for kind in _destination_rounds(call) if kind not in RANGE or call["reduce"] != "prod"]


def _take(draw: Draw) -> None:
    draw.indices("index", draw["self"].numel(), low=-draw["self"].numel())
    signed(draw)


def _take_along(draw: Draw) -> None:
    draw.indices("indices", draw["self"].numel() if draw["dim"] is None else _size(draw["self"], draw["dim"]))
    signed(draw)


def _masked_scatter(draw: Draw) -> None:
    """The mask, once broadcast, may select no more elements than the source has."""
    mask = draw["mask"]
    draw.integers(mask, 0, 2)
    copies = torch.broadcast_tensors(mask, draw["self"])[0].numel() // max(mask.numel(), 1)
    limit = draw["source"].numel() // max(copies, 1)
    if limit < mask.numel():
        draw.assign(mask, mask.flatten() & (mask.flatten().cumsum(0) <= (0 if overlaps(mask) else limit)))
    signed(draw)


def _destination_rounds(call: Call) -> list[Round]:
    """A destination full of NaN shows whether the elements that are to be replaced are read."""
    replaces = call.get("include_self") is False or call.get("accumulate") is False
    return [*RANGE, *([Round.IRRELEVANT] if replaces else [])]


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
        draw.spoil("self")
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
    draw.spoil("self")


def _putting(draw: Draw) -> None:
    _advanced(draw)
    plant_nan(draw, "values")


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
    truth_values(draw, draw["self"])


define("embedding", Check.EXACT, _embedding, gathered=["weight"], **MOVES)
define("embedding_dense_backward", Check.SUMMED, _embedding_backward, rounds=_with_padding)
define(
    "_embedding_bag",
    Check.SUMMED,
    _bags,
    rounds=IGNORING,
    ignored=_unused_by_backward,
    any_shape=lambda call: [1, 2, 3],
    observe=_bag_results,
)
define("_embedding_bag_forward_only", Check.SUMMED, _bags, rounds=IGNORING, ignored=lambda call: [1, 2, 3])
define("_embedding_bag_backward _embedding_bag_dense_backward", Check.SUMMED, _bags_backward)
define("_embedding_bag_per_sample_weights_backward", Check.SUMMED, _bags, rounds=IGNORING, unread=["offsets"])
define("gather index_select", Check.EXACT, _along_dim, gathered=["self"], **MOVES)
define("index", Check.EXACT, _advanced, gathered=["self"], **MOVES)
define(
    "scatter_add index_add scatter.reduce scatter.value_reduce", Check.SUMMED, _accumulating, rounds=_destination_rounds
)
define("scatter_reduce", Check.SUMMED, _reducing, specials=NAN, rounds=_destination_rounds)
define("index_reduce", Check.SUMMED, _reducing, specials=NAN, rounds=_reducing_rounds)
define("take", Check.EXACT, _take, gathered=["self"], **MOVES)
define("take_along_dim", Check.EXACT, _take_along, gathered=["self"], **MOVES)
define("masked_scatter", Check.EXACT, _masked_scatter, **MOVES)
define("masked_select", Check.EXACT, signed, **MOVES)
define("scatter index_copy index_fill", Check.EXACT, _overwriting, rounds=IGNORING, **MOVES)
define("index_put _index_put_impl _unsafe_index_put", Check.SUMMED, _putting, rounds=_destination_rounds)
define("nonzero", Check.EXACT, _some_zeros, rounds=always(Round.TINY))
define(
    "_sparse_coo_tensor_with_dims_and_tensors", Check.SPARSE, _sparse, observe=_densified, unread=["indices", "values"]
)
