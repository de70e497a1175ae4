"""What each integer or bool input is, judged by the user's values and by what the reference did with them.

A role keeps every regularity of those values that a kernel might rely on. Where inputs may depend on each other in a
way that cannot be kept, they get no role, and so keep their values.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, Literal

import torch
from torch import Tensor

from orchestrator.engine.inputs.integer_uses import IntegerUse, ReferenceTrace
from orchestrator.operators.call import Call

Values = Mapping[int, Tensor]  # On the host, as int64, by their places among the call's tensors.

_MIN_ALIGNMENT, _MAX_ALIGNMENT = 8, 256  # Of groups that are padded to a tile.
_FEW = 5  # Fewer values than this may be in order by chance.
_PAGE_SIZES = [2**power for power in range(1, 11)]


def _running_sum(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _sequence_ids(lengths: Tensor) -> Tensor:
    return torch.repeat_interleave(lengths)


# The ways to write down a list of lengths.
FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "lengths": lambda lengths: lengths,
    "offsets": _running_sum,
    "ends": lambda lengths: lengths.cumsum(0),
    "starts": lambda lengths: _running_sum(lengths)[:-1],
    "longest": lambda lengths: lengths.max()[None],
    "ids": _sequence_ids,
    "positions": lambda lengths: torch.arange(int(lengths.sum())) - _running_sum(lengths)[_sequence_ids(lengths)],
}
_PER_TOKEN = ("ids", "positions")


@dataclass(frozen=True)
class LengthsRole:
    form: str
    lengths: Tensor
    keeps_sum: bool
    low: int
    high: int
    step: int = 1
    only_shrinks: bool = False  # A table beside it is valid only as far as the user's lengths go.


@dataclass(frozen=True)
class IndexRole:
    low: int
    high: int  # Inclusive.
    distinct: bool | Literal["rows"]
    tested: tuple[int, ...] = ()  # Values that the reference treats apart, such as -1.
    is_sorted: bool = False
    only_relabels: bool = False  # Its padding and repeats have to stay where they are.


@dataclass(frozen=True)
class MaskRole:
    padding: Literal["right", "left"] | None  # None is a mask with no structure.
    kept: int = 1  # The value of what is not padding.


@dataclass(frozen=True)
class RowsRole:
    """Nothing is known of it, so its rows only change places, as do those of others with as many."""


@dataclass(frozen=True)
class DerivedRole:
    source: int
    form: str


Role = LengthsRole | IndexRole | MaskRole | RowsRole | DerivedRole


def infer_roles(call: Call, values: Values, seen: ReferenceTrace, stated: Mapping[int, Role | None]) -> dict[int, Role]:
    shapes = [tensor.shape for _, tensor in call.leaves(Tensor)]
    roles = {at: role for at, role in stated.items() if role}
    for at in values.keys() - stated.keys():
        dims = {size for other, shape in enumerate(shapes) if other != at for size in shape}
        if seen.uses[at].is_read and (role := _role(values[at], seen.uses[at], seen, dims)):
            roles[at] = role
    for at in sorted(roles, key=lambda at: (at not in stated, not _keeps_sum(roles[at]), values[at].numel())):
        if isinstance(source := roles[at], LengthsRole):
            for other in values.keys() - stated.keys() - {at}:
                if form := _form_of(values[other], source):
                    roles[other] = DerivedRole(at, form)
    if seen.is_opaque or _has_hidden_dependence(call, values, seen, roles, stated):
        return {at: role for at, role in roles.items() if at in stated or getattr(role, "source", None) in stated}
    limited = {at: role if at in stated else _beside_others(at, roles, values, seen) for at, role in roles.items()}
    return {at: role for at, role in limited.items() if role}


def _keeps_sum(role: Role | None) -> bool:
    return isinstance(role, LengthsRole) and role.keeps_sum


def _form_of(value: Tensor, source: LengthsRole) -> str | None:
    for name, form in FORMS.items():
        may_fit = name not in _PER_TOKEN or (source.keeps_sum and value.numel() == source.lengths.sum())
        if may_fit and torch.equal(value.flatten(), form(source.lengths)):
            return name
    return None


def _role(value: Tensor, use: IntegerUse, seen: ReferenceTrace, dims: set[int]) -> Role | None:
    flat, low, high = value.flatten(), int(value.min()), int(value.max())
    is_label = bool(use.equals - {0}) or (use.size or 0) > high
    if low >= 0 and high <= 1 and not (use.is_index or use.on_host or use.is_length):
        return _mask_role(value) if value.dim() else None
    is_vector = low >= 0 and len(flat) == max(value.shape, default=1)
    is_rising = is_vector and len(flat) > 1 and _is_sorted(flat)

    def end_slices(ends: Tensor) -> bool:
        return use.on_host and set(ends.tolist()) - {0} <= seen.stops.keys()

    if is_rising and not is_label and not low and (high in dims or use.partitions or end_slices(flat)):
        return _partition("offsets", flat.diff())
    if is_vector and not is_label:
        is_length = use.is_length or end_slices(flat)
        follows_another = end_slices(flat) and not seen.stops.get(high)  # Its slice does not start at 0.
        if is_rising and high in dims and (follows_another or (use.partitions and int(flat.sum()) not in dims)):
            return _partition("ends", flat.diff(prepend=flat.new_zeros(1)))
        is_split = len(flat) > 1 and (use.partitions or end_slices(flat.cumsum(0)))
        sizes = [seen.stops.get(one) for one in flat.tolist()] if use.on_host else []
        capacity = use.capacity or (min(filter(None, sizes), default=0) if all(sizes) else 0)
        if is_split and (int(flat.sum()) in dims or not is_length):
            return _partition("lengths", flat, max(capacity, high) if capacity else None)
        if is_length:
            return None if _counts_up(flat) else LengthsRole("lengths", flat, False, 0, max(capacity, high))
    if is_rising and len(flat) >= _FEW and len(flat.unique()) * 2 <= len(flat):
        if use.is_index or use.equals or use.on_host or (low == 0 and flat.diff().max() <= 1):
            return _partition("ids", flat.bincount())
        return None
    is_subscript = use.on_host and set(flat[flat >= 0].tolist()) <= seen.subscripts
    if use.is_index or use.equals or use.thresholds or is_subscript:
        return None if use.is_length and _counts_up(flat) else _index_role(value, use)
    return RowsRole() if value.dim() and len(value) > 1 and not (use.is_length or _is_sorted(flat)) else None


def _partition(form: str, lengths: Tensor, high: int | None = None) -> Role | None:
    if len(lengths) < 2 or lengths.max() <= 1:  # One token each is decoding, which a kernel may count on.
        return None
    step = math.gcd(_MAX_ALIGNMENT, *lengths.tolist())
    return LengthsRole(form, lengths, True, 0, high or int(lengths.sum()), step if step >= _MIN_ALIGNMENT else 1)


def _index_role(value: Tensor, use: IntegerUse) -> Role | None:
    labels = set(range(next(at for at in range(len(use.equals) + 1) if at not in use.equals)))
    labels = labels if len(labels) > 1 else set()  # A loop over experts tests for each of 0, 1, 2 and so on.
    tested = (use.equals - labels) | {one for limit in use.thresholds for one in (limit - 1, limit)}
    size = use.size or len(labels) or None
    is_live = (value >= 0) & (value < (size or math.inf))
    for sentinel in use.equals - labels:
        is_live &= value != sentinel
    if not (live := value[is_live]).numel():
        return None
    tested |= set(value[~is_live].unique().tolist()[:2])
    low, high = (0, size - 1) if size else (int(live.min()), int(live.max()))
    apart = torch.where(is_live, value, high + 1 + torch.arange(value.numel()).view(value.shape))
    distinct: bool | Literal["rows"] = len(live.unique()) == len(live)
    if not distinct and value.dim() > 1 and value.shape[-1] > 1 and apart.sort().values.diff().all():
        distinct = "rows"
    is_sorted = value.dim() > 0 and _is_sorted(apart) and value.numel() >= _FEW and not _counts_up(value)
    # A table whose rows repeat nothing but a last value is padded with it.
    is_padded = value.dim() > 1 and not distinct and _is_padded(value)
    is_mixed = value.dim() > 1 and not size and 1 < value.shape[-1] <= 4 and not distinct  # Columns may be fields.
    if is_mixed and not use.equals:
        return RowsRole()
    return IndexRole(low, high, distinct, tuple(sorted(tested)), is_sorted and value.shape[-1] > 1, is_padded)


def _is_padded(table: Tensor) -> bool:
    rest = table[table != table[..., -1].flatten().mode().values]
    return table.shape[-1] > 1 and len(rest) > 2 and len(rest.unique()) == len(rest)


def _mask_role(mask: Tensor) -> Role | None:
    rows = mask.reshape(-1, mask.shape[-1])
    changes = (rows.diff() != 0).sum(-1)
    if mask.dim() > 1 and min(mask.shape[-2:]) > 2 and changes.any():
        above = torch.ones(mask.shape[-2:], dtype=torch.bool).triu(1 + max(0, mask.shape[-1] - mask.shape[-2]))
        corner, diagonal = mask[..., above], mask.diagonal(0, -2, -1)
        is_square = mask.shape[-1] == mask.shape[-2]
        is_staircase = changes.max() <= 2 and (mask.diff(dim=-2) != 0).sum(-1).max() <= 2
        if is_staircase or (is_square and (corner.min() == corner.max() or diagonal.min() == diagonal.max())):
            return None
    if changes.max() <= 1 and rows.shape[1] > 1:
        if mask.dim() > 2 and not changes.any() and min(mask.shape[-2:]) > 1:
            return None
        for padding, column in (("right", rows[:, 0]), ("left", rows[:, -1])):
            kept = column[changes > 0] if changes.any() else column
            if kept.min() == kept.max() and (mask.dim() < 3 or mask.shape[-2] == 1):
                return MaskRole("right" if padding == "right" else "left", int(kept[0]))
        return None
    share, flat = mask.double().mean(), mask.flatten()
    lines = [flat.diff(), *([mask.diff(dim=-2)] if mask.dim() > 1 and mask.shape[-2] > 1 else [])]
    is_noise = all((line != 0).double().mean() >= 1.2 * share * (1 - share) for line in lines)  # Chance gives 2.
    has_quota = len(rows) > 2 and rows.shape[1] > 1 and len(rows.sum(-1).unique()) == 1
    return MaskRole(None) if is_noise and not has_quota else RowsRole() if has_quota else None


def _is_sorted(value: Tensor) -> bool:
    return bool((value.diff() >= 0).all())


def _counts_up(value: Tensor) -> bool:
    """Whether it is mostly runs of consecutive numbers, as positions are."""
    return value.numel() > 2 and bool((value.flatten().diff() == 1).double().mean() > 0.5)


def _has_hidden_dependence(
    call: Call, values: Values, seen: ReferenceTrace, roles: Mapping[int, Role], stated: Mapping[int, Role | None]
) -> bool:
    free = [at for at in values if at not in stated and not isinstance(roles.get(at), DerivedRole)]
    # What only the kernel reads, such as a schedule of tiles, was computed from the other inputs.
    if any(not seen.uses[at].is_read for at in free):
        return True
    lists = [list(one) for one in (*call.args, *call.kwargs.values()) if isinstance(one, list | tuple)]
    for role in roles.values():
        copies = (
            [FORMS[form](role.lengths).tolist() for form in FORMS if form not in _PER_TOKEN]
            if (isinstance(role, LengthsRole))
            else []
        )
        if any(all(type(item) is int for item in one) and one in copies for one in lists):
            return True
    for one, other in permutations(free, 2):
        use, value = seen.uses[one], values[one].flatten()
        if use.writes and use.indexed & seen.uses[other].indexed:  # They must agree, or must not meet.
            return True
        is_order = use.is_index and len(value) > 2 and torch.equal(value.sort().values, torch.arange(len(value)))
        if is_order and values[one].dim() == 1 and _is_order_of(value, values[other], roles.get(other)):
            return True
    return False


def _is_order_of(order: Tensor, other: Tensor, role: Role | None) -> bool:
    """Whether a permutation, or its inverse, sorts the other input."""
    keys = role.lengths if isinstance(role, LengthsRole) and role.form != "ids" else other.flatten()
    if len(keys) != len(order):
        return False
    return any(_is_sorted(sign * keys[one]) for one in (order, order.argsort()) for sign in (1, -1))


def _beside_others(at: int, roles: Mapping[int, Role], values: Values, seen: ReferenceTrace) -> Role | None:
    """Narrows a role by the other inputs that have an entry for each of the same sequences or tokens."""
    role, value = roles[at], values[at]
    if isinstance(role, DerivedRole):
        return role
    others = {other: roles.get(other) for other in values if other != at}
    others = {other: one for other, one in others.items() if not isinstance(one, DerivedRole)}
    rows = {other: _rows(values[other], roles.get(other)) for other in (at, *others)}
    peers = [other for other in others if rows[other] == rows[at]]
    unknown = [one for one in (at, *peers) if seen.uses[one].on_host and isinstance(roles.get(one), RowsRole | None)]
    if unknown and peers:
        can_move = all(one in roles and not _keeps_sum(roles[one]) for one in (at, *peers)) and value.dim()
        return RowsRole() if can_move else None
    if _keeps_sum(role) and isinstance(role, LengthsRole):
        tokens = [values[other] for other in others if values[other].numel() == role.lengths.sum()]
        if any(_restarts(one, role.lengths) for one in tokens):
            return None
    elif any(
        isinstance(one, LengthsRole) and one.keeps_sum and _restarts(value, one.lengths) for one in others.values()
    ):
        return None
    lengths = [other for other in peers if isinstance(others[other], LengthsRole)]
    if isinstance(role, IndexRole) and value.dim() > 1 and lengths:  # A block table: no sentinel may be in use.
        return replace(role, tested=(), only_relabels=role.distinct is not True or bool((value < 0).any()))
    if isinstance(role, LengthsRole):
        tables = [values[other] for other in peers if values[other].dim() > 1 and seen.uses[other].is_index]
        is_padded = any(table.min() < 0 or len(table.unique()) < table.numel() for table in tables)
        is_query = role.keeps_sum and any(not _keeps_sum(others[other]) for other in lengths)
        low = min(1, int(role.lengths.min())) if lengths and not role.keeps_sum else role.low
        high = int(role.lengths.max()) if (tables and role.keeps_sum) or (lengths and not role.keeps_sum) else role.high
        return replace(role, low=low, high=high, only_shrinks=is_padded and not is_query)
    return role


def _rows(value: Tensor, role: Role | None) -> int:
    return len(role.lengths) if isinstance(role, LengthsRole) else len(value) if value.dim() else 1


def _restarts(value: Tensor, lengths: Tensor) -> bool:
    """Whether it has an entry for each token, and steps evenly within sequences and otherwise between them."""
    if value.numel() != lengths.sum() or value.numel() < 2:
        return False
    steps, is_within = value.flatten().diff(), _sequence_ids(lengths).diff() == 0
    return any(bool((steps[is_within] == step).double().mean() > 0.75 and (steps != step).any()) for step in (0, 1))


def relations(call: Call, values: Values, lengths: Values) -> set[tuple[Any, ...]]:
    """What holds between inputs. New values have to keep all of it. `lengths` has those of each `LengthsRole`."""
    found: set[tuple[Any, ...]] = set()
    vectors = {at: lengths.get(at, value.flatten()) for at, value in values.items()}
    for (one, a), (other, b) in permutations(vectors.items(), 2):
        if a.shape == b.shape:
            holds = {"differ by": len((a - b).unique()) == 1 and int((a - b)[0]) + 0.5}
            if one in lengths and other in lengths:
                holds["at most"] = bool((a <= b).all())
                holds |= {f"pages of {page}": torch.equal(-(-a // page), b) for page in _PAGE_SIZES}
                holds |= {f"sum is {at}": torch.equal(a + b, total) for at, total in vectors.items()}
            found |= {(one, other, name, value) for name, value in holds.items() if value}
        if one in lengths and other not in lengths and b.max() < len(a):
            found |= {(one, other, "counts")} if torch.equal(b[b >= 0].bincount(minlength=len(a)), a) else set()
    for _, scalar in call.leaves(int):
        for at, vector in vectors.items():
            if at in lengths:
                holds = {"bounds": bool(vector.max() <= scalar), "is longest": bool(vector.max() == scalar)}
            else:
                holds = {
                    "bounds": bool(vector.max() < scalar),
                    "counts live": bool((vector >= 0).sum() == scalar < len(vector)),
                }
            found |= {(at, scalar, name) for name, value in holds.items() if value}
    return found
