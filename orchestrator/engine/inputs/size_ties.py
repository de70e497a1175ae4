"""Whether a call's integers stay valid when its shapes change.

A reference seldom says so: a slice past the end, or a mask made from too great a length, raises nothing. So whatever
held between the integers and the sizes has to hold afterwards too, although it may have held by chance.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

_Change = tuple[int, int]  # A size, before and after.
_PACKED = 2**24


def integers_stay_valid(
    before: Any, after: Any, may_repeat: Collection[Tensor] = (), indices: Collection[tuple[Tensor, int]] = ()
) -> bool:
    """Each is a call's arguments, in nested lists, tuples and dicts. They differ only in shapes and numbers.

    The tensors of `before` that `may_repeat` have distinct rows only by chance. Each of its `indices` comes with
    the size that it indexes, and is less than other sizes only by chance.
    """
    pairs = list(zip(_leaves(before), _leaves(after), strict=True))
    sizes = Counter[_Change]()  # Each with the most times that it occurs in one tensor.
    for old, new in pairs:
        sizes |= _changes(old, new) if isinstance(old, Tensor) else Counter()
    for old, new in pairs:
        if not isinstance(old, Tensor):
            if not _numbers_fit(torch.tensor(old), torch.tensor(new), set(sizes)):
                return False
        elif may_be_metadata(old):
            kept_distinct = range(any(old is one for one in may_repeat), old.dim())
            indexed = next((size for one, size in indices if one is old), None)
            if not _tensor_fits(old.cpu().long(), new.cpu().long(), sizes, kept_distinct, indexed):
                return False
    return True


def _leaves(value: Any) -> Iterator[Any]:
    """Tensors, lists of Python ints, and lone ints as such lists."""
    if isinstance(value, Tensor):
        yield value
    elif _is_size_like(value):
        yield [value]
    elif isinstance(value, list | tuple) and value and all(map(_is_size_like, value)):
        yield list(value)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)


def _is_size_like(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**48


def may_be_metadata(tensor: Tensor) -> bool:
    """Integers of one byte hold quantised or packed values, and so does a matrix that uses all 32 bits."""
    if not tensor.numel() or tensor.itemsize == 1 or tensor.is_floating_point() or tensor.is_complex():
        return False
    return not (tensor.dtype is torch.int32 and tensor.dim() > 1 and tensor.float().abs().median() > _PACKED)


def _changes(old: Tensor, new: Tensor) -> Counter[_Change]:
    return Counter(zip(old.shape, new.shape, strict=True))


def _numbers_fit(old: Tensor, new: Tensor, sizes: set[_Change]) -> bool:
    """A number that equals a size may state it, and a lesser one may count a part of it."""
    for was, now in zip(old.tolist(), new.tolist(), strict=True):
        if any((1 < was == size and now != other) or (was == now <= size and now > other) for size, other in sizes):
            return False
    return _totals_fit(old, new, sizes)


def _tensor_fits(old: Tensor, new: Tensor, sizes: Counter[_Change], kept_distinct: range, indexed: int | None) -> bool:
    top, new_top = int(old.max()), int(new.max())
    # An axis that it is cut along bounds it only if it is a permutation of that axis.
    cut = Counter((size, other) for size, other in _changes(old, new) if other < size)
    permuted = [dim for dim, size in enumerate(old.shape) if top == size - 1 and _are_distinct(old, dim)]
    bounds = _with_products(sizes - cut) | {(old.shape[dim], new.shape[dim]) for dim in permuted}
    if any(top <= size and new_top + (top < size) > other for size, other in bounds if indexed in (None, size)):
        return False
    if any(new.shape[dim] > old.shape[dim] and _are_distinct(old, dim) for dim in (*kept_distinct, *permuted)):
        return False
    return _totals_fit(old, new, _with_products(sizes) if old.dim() == 1 else set(sizes))


def _totals_fit(old: Tensor, new: Tensor, sizes: set[_Change]) -> bool:
    """Counts add up to a size. Offsets end at one, and there is one more of them than there are sequences."""
    totals = [(old.sum(), new.sum())]
    if old.dim() == 1 and old[0] < old[-1] and (old.diff() >= 0).all():
        totals.append((old[-1], new[-1]))
        if old[0] == 0 and any(size == len(old) - 1 and other != len(new) - 1 for size, other in sizes):
            return False
    return not any(1 < size == was and other != now for was, now in totals for size, other in sizes)


def _with_products(sizes: Counter[_Change]) -> set[_Change]:
    """A slot or a length may run over two dimensions: the pages, and the tokens of a page."""
    pairs = combinations(sizes.elements(), 2)
    return {*sizes, *((first[0] * second[0], first[1] * second[1]) for first, second in pairs)}


def _are_distinct(values: Tensor, dim: int) -> bool:
    """Slots that are written, or a token's experts, must not be repeated. Negative ones are padding."""
    ordered = values.sort(dim).values.movedim(dim, 0)
    is_broadcast = len(ordered) == 1 and values.dim() > 1 and values.numel() > 1
    return not (is_broadcast or ((ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)).any())
