"""Results with the strides that eager gives them on a GPU, which the next operator of a model may count on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orchestrator.backends.triton.lib.addressing import Ints
from orchestrator.backends.triton.lib.common import require

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def outermost_first(tensor: Tensor) -> list[int]:
    """Its dimensions, in the order in which they lie in memory."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def empty_for_elementwise(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Of the broadcast shape."""
    first = tensors[0]
    if all(tensor.shape == first.shape and tensor.stride() == first.stride() for tensor in tensors):
        return torch.empty_like(first, dtype=dtype)
    shape = torch.broadcast_tensors(*tensors)[0].shape
    strides = dense_strides_like(shape, [_broadcast_strides(tensor, shape) for tensor in tensors])
    return first.new_empty_strided(shape, strides, dtype=dtype)


def dense_strides_like(shape: Ints, all_strides: list[Ints]) -> list[int]:
    """Each pair of dimensions lies as in the first of `all_strides` that moves along both."""
    strides, step = [0] * len(shape), 1
    for dim in _innermost_first(shape, all_strides):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return strides


def _broadcast_strides(tensor: Tensor, shape: Ints) -> Ints:
    added = len(shape) - tensor.dim()
    own = zip(tensor.shape, tensor.stride(), shape[added:], strict=True)
    return (0,) * added + tuple(stride if size == wanted else 0 for size, stride, wanted in own)


def _innermost_first(shape: Ints, all_strides: list[Ints]) -> list[int]:
    """An insertion sort that skips pairs which no tensor orders. `sorted` would settle those differently."""

    def lies_outside(dim: int, other: int) -> bool | None:
        for strides in all_strides:
            if strides[dim] and strides[other] and (strides[dim] != strides[other] or shape[dim] > shape[other]):
                return strides[dim] >= strides[other]
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for before in reversed(range(start)):
            if outside := lies_outside(order[before], order[moving]):
                order[before], order[moving], moving = order[moving], order[before], before
            elif outside is not None:
                break
    return order


def suggested_format(tensor: Tensor) -> torch.memory_format:
    """Channels-last if the strides are in that order, gaps or not. Where sizes of 1 leave it open, contiguous."""
    if tensor.dim() not in _CHANNELS_LAST or not tensor.numel() or not tensor.stride(1):
        return torch.contiguous_format
    reach = 0
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.stride(dim) < reach or (dim == 0 and reach == tensor.stride(1)):
            return torch.contiguous_format
        reach = tensor.stride(dim) * tensor.shape[dim]
    return _CHANNELS_LAST[tensor.dim()]


def require_beside(
    tensor: Tensor,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    pin_memory: bool | None = None,
) -> None:
    """That a factory's options ask for an ordinary tensor on this one's device."""
    wanted = torch.device(device or tensor.device)
    require(wanted.type == tensor.device.type and wanted.index in (None, tensor.device.index), "another device")
    require(layout in (None, torch.strided) and not pin_memory, "sparse or pinned results")
