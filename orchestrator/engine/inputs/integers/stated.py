"""Checks the types that a user gives in `integers=`, and draws ordinary values of them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from orchestrator.engine.inputs.integers.roles import FORMS, IndexRole, LengthsRole, Role
from orchestrator.engine.inputs.integers.uses import is_integer
from orchestrator.engine.inputs.integers.values import Edges, new_indices, random_lengths
from orchestrator.errors import UserError, suggestion
from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.problems.integers import Counts, Indices, IntegerTypes, Offsets


def stated_role(stated: Offsets | Counts | Indices | None, value: Tensor) -> Role | None:
    if stated is None:
        return None
    if isinstance(stated, Indices):
        return IndexRole(0, stated.size - 1, stated.distinct, () if stated.sentinel is None else (stated.sentinel,))
    form, lengths = ("offsets", value.diff()) if isinstance(stated, Offsets) else ("lengths", value.flatten())
    return LengthsRole(form, lengths, stated.total is not None, stated.min, _longest(stated), stated.multiple_of)


def _longest(stated: Offsets | Counts) -> int:
    return min(limit for limit in (stated.max, stated.total) if limit is not None)


def fill_typed(types: IntegerTypes, draw: Draw) -> None:
    """Draws ordinary values for the typed inputs that the user has given none for."""
    unfilled = set(map(id, draw.unfilled()))
    for name, tensor in draw.call.leaves(Tensor):
        if (stated := types.get(name)) is None or id(tensor) not in unfilled or not tensor.numel():
            continue
        if isinstance(stated, Indices):
            role = IndexRole(0, stated.size - 1, stated.distinct)
            blank = torch.zeros(tensor.shape, dtype=torch.long)
            draw.assign(tensor, new_indices(role, blank, Round.ORDINARY, Edges(), draw.random.getrandbits(48)))
            continue
        step, is_offsets = stated.multiple_of, isinstance(stated, Offsets)
        total = None if stated.total is None else stated.total // step
        low, high = -(-stated.min // step), _longest(stated) // step
        lengths = torch.tensor(random_lengths(tensor.numel() - is_offsets, total, low, high, draw.random)) * step
        draw.assign(tensor, FORMS["offsets" if is_offsets else "lengths"](lengths))


def require_fitting_types(types: IntegerTypes, call: Call) -> None:
    if not isinstance(types, Mapping):
        raise UserError('integers maps arguments to types, as in {"cu_seqlens": orchestrator.Offsets(128)}.')
    for name, stated in types.items():
        if name not in call:
            hint = suggestion(name, call.operator.parameters)
            raise UserError(f"integers names '{name}', which is not an argument.{hint}")
        if stated is not None and (why := _misfit(stated, call[name])):
            raise UserError(f"integers gives '{name}' as {stated!r}, but {why}.")


def _misfit(stated: object, tensor: object) -> str | None:
    if not isinstance(stated, Offsets | Counts | Indices):
        return "that is not Offsets, Counts, Indices or None"
    if not (isinstance(tensor, Tensor) and is_integer(tensor)):
        return "it is not a tensor of integers"
    limits = torch.iinfo(tensor.dtype)
    if isinstance(stated, Indices):
        if stated.size - 1 > limits.max or not limits.min <= (stated.sentinel or 0) <= limits.max:
            return f"{tensor.dtype} cannot hold such values"
        width = math.prod(tensor.shape[-1:]) if stated.distinct == "rows" else tensor.numel() * stated.distinct
        return f"{width} values cannot be distinct" if width > stated.size else None
    if stated.total is None and (stated.max is None or isinstance(stated, Offsets)):
        return "it needs a total" if isinstance(stated, Offsets) else "it needs a total or a max"
    if isinstance(stated, Offsets) and (tensor.dim() != 1 or len(tensor) < 2):
        return "offsets are a vector of at least two elements"
    if (stated.total or _longest(stated)) > limits.max:
        return f"{tensor.dtype} cannot hold such values"
    count, step = tensor.numel() - isinstance(stated, Offsets), stated.multiple_of
    low, high = -(-stated.min // step) * step, _longest(stated) // step * step
    has_sum = stated.total is None or (count * low <= stated.total <= count * high and not stated.total % step)
    return None if low <= high and has_sum else f"no {count} lengths fit that"
