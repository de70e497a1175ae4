"""The input sets that take a problem's integer and bool inputs to their edges.

Each starts from ordinary values, and changes those that have a role. New values count only if they keep the relations
between inputs, and if the reference, tried on them safely, has an answer that a kernel can be held to.
"""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from orchestrator.engine.inputs.integer_roles import (
    FORMS,
    DerivedRole,
    IndexRole,
    LengthsRole,
    MaskRole,
    Role,
    RowsRole,
    Values,
    infer_roles,
    relations,
)
from orchestrator.engine.inputs.integer_types import stated_role
from orchestrator.engine.inputs.integer_uses import ReferenceTrace, is_integer, trace
from orchestrator.engine.inputs.integer_values import Edges, new_indices, new_lengths, new_mask
from orchestrator.engine.inputs.operands import Operands
from orchestrator.operators.call import Call
from orchestrator.operators.draw import INTEGER_ROUNDS, Draw, Origin, Round, overlaps
from orchestrator.operators.operator import Operator
from orchestrator.operators.problems.integers import IntegerTypes
from orchestrator.operators.rules import Rule

_MAX_ELEMENTS = 2**22  # Larger inputs hold packed weights or whole masks, and would be slow to vary on the host.
_BOLDEST_FIRST = (Edges(), Edges(empty=False), Edges(beyond=False), Edges(False, False, False))
_ATTEMPTS = 4  # At values that keep the relations between inputs.


@dataclass(frozen=True)
class IntegerEdges:
    """What one traced call of the forward pass has shown."""

    forward: Operator
    arguments: int  # How many positional arguments it takes. A backward case has gradients after them.
    places: list[int]  # Of the inputs that may change, among the call's tensors.
    types: IntegerTypes
    seen: ReferenceTrace
    backward: bool
    rounds: tuple[Round, ...] = ()

    @classmethod
    def of(cls, operands: Operands, types: IntegerTypes, backward: bool) -> "IntegerEdges":
        """`operands` hold valid values, and are left so."""
        call = operands.bind()
        places = [
            at
            for at, ((_, tensor), origin) in enumerate(zip(call.leaves(Tensor), operands.origins, strict=True))
            if tensor.dtype is torch.bool or (is_integer(tensor) and origin in (None, Origin.DERIVED))
            if 0 < tensor.numel() <= _MAX_ELEMENTS
        ]
        seen = trace(call.map(Tensor, Tensor.clone), conditions=True) or ReferenceTrace(is_opaque=True)
        edges = cls(call.operator, len(call.args), places, types, seen, backward)
        roles = edges._roles(call, edges._values(call))
        for at, role in roles.items():
            if seen.uses[at].on_host and isinstance(role, IndexRole | RowsRole) and edges._skips_negative(call, at):
                seen.uses[at].equals.add(-1)
                roles[at] = IndexRole(0, 0, False)
        has_edges = any(not isinstance(role, RowsRole) for role in roles.values())
        return replace(edges, rounds=INTEGER_ROUNDS if has_edges else (Round.REARRANGED,) if roles else ())

    def added_to(self, rule: Rule) -> Rule:
        fill = rule.fill
        assert fill

        def fill_and_vary(draw: Draw) -> None:
            if draw.round not in INTEGER_ROUNDS:
                return fill(draw)
            round, draw.round = draw.round, Round.ORDINARY
            fill(draw)
            for tensor in draw.unfilled():
                draw.default(tensor)
            draw.round = round
            return self._vary(draw)

        conditions = self.seen.constant_conditions
        return replace(rule, fill=fill_and_vary, integer_rounds=self.rounds, constant_conditions=conditions)

    def _values(self, call: Call) -> Values:
        tensors = [tensor for _, tensor in call.leaves(Tensor)]
        return {at: tensors[at].to("cpu", torch.long, copy=True).contiguous() for at in self.places}

    def _roles(self, call: Call, values: Values) -> dict[int, Role]:
        leaves = list(call.leaves(Tensor))
        stated = {
            at: stated_role(self.types[name], values[at]) for at in values if (name := leaves[at][0]) in self.types
        }
        stated |= {at: None for at in values if overlaps(leaves[at][1])}
        return infer_roles(call, values, self.seen, stated)

    def _trace(self, call: Call, changed: Values) -> ReferenceTrace | None:
        copy = Call(self.forward, call.args[: self.arguments], call.kwargs).map(Tensor, Tensor.clone)
        for at, (_, tensor) in enumerate(copy.leaves(Tensor)):
            if at in changed:
                tensor.copy_(changed[at])
        return trace(copy)

    def _has_answer(self, found: ReferenceTrace | None) -> bool:
        if not found or found.hazards - self.seen.hazards or found.is_opaque > self.seen.is_opaque:
            return False
        # An input that goes unused has no gradient, where a kernel would give zeros.
        return not self.backward or all(found.uses[at].is_read >= use.is_read for at, use in self.seen.uses.items())

    def _skips_negative(self, call: Call, at: int) -> bool:
        """A test in Python leaves no operator to see. It shows in that -1 takes another path than 0 does."""
        negative, zero = self._values(call)[at], self._values(call)[at]
        negative.view(-1)[0], zero.view(-1)[0] = -1, 0
        if self.seen.is_opaque or not self._has_answer(skipped := self._trace(call, {at: negative})):
            return False
        taken = self._trace(call, {at: zero})
        return bool(skipped and taken and skipped.calls < taken.calls)

    def _vary(self, draw: Draw) -> None:
        call, seed, tried = draw.call, draw.random.getrandbits(48), list[Values]()
        tensors, values = [tensor for _, tensor in call.leaves(Tensor)], self._values(call)
        roles = self._roles(call, values)
        for edges in _BOLDEST_FIRST:
            new = _proposal(call, values, roles, draw.round, edges, seed)
            new = {at: value for at, value in new.items() if _fits(value, tensors[at].dtype)}
            if any(
                all(torch.equal(new.get(at, old), one.get(at, old)) for at, old in values.items())
                for one in [{}, *tried]
            ):
                continue
            tried.append(new)
            if self._has_answer(self._trace(call, new)):
                for at, value in new.items():
                    draw.assign(tensors[at], value)
                return


def _fits(value: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(value.to(dtype).long(), value)


def _proposal(call: Call, values: Values, roles: Mapping[int, Role], round: Round, edges: Edges, seed: int) -> Values:
    """Changes all inputs together if that keeps their relations, and else as many as will."""
    roles = {at: _within_scalars(call, role) for at, role in roles.items()}
    free = {at: value for at, value in values.items() if not isinstance(roles.get(at), DerivedRole)}
    lengths = {at: role.lengths for at, role in roles.items() if isinstance(role, LengthsRole)}
    required, changed = relations(call, free, lengths), dict[int, Tensor]()
    for group in _groups({at: role for at, role in roles.items() if at in free}):
        for attempt in range(_ATTEMPTS if not changed.keys() & set(group) else 0):
            new = changed | {at: _new(roles[at], values[at], round, edges, seed + attempt, at) for at in group}
            if required <= relations(call, free | new, {at: new.get(at, old) for at, old in lengths.items()}):
                changed = new
                break
    written = dict(changed)
    for at, role in roles.items():
        source = role.source if isinstance(role, DerivedRole) else at
        if isinstance(role, DerivedRole | LengthsRole) and source in changed:
            written[at] = FORMS[role.form](changed[source])
    return {at: value.reshape(values[at].shape) for at, value in written.items()}


def _groups(roles: Mapping[int, Role]) -> Iterator[list[int]]:
    yield [at for at, role in roles.items() if isinstance(role, RowsRole)]
    yield [at for at, role in roles.items() if isinstance(role, LengthsRole)]
    yield from ([at] for at, role in roles.items() if not isinstance(role, RowsRole))


def _within_scalars(call: Call, role: Role) -> Role:
    """A number among the arguments that no length exceeds may be `max_seqlen`."""
    if not isinstance(role, LengthsRole):
        return role
    return replace(role, high=min([role.high, *(one for _, one in call.leaves(int) if one >= role.lengths.max())]))


def _new(role: Role, old: Tensor, round: Round, edges: Edges, seed: int, place: int) -> Tensor:
    if isinstance(role, LengthsRole):
        return new_lengths(role, round, edges, seed)
    if isinstance(role, IndexRole):
        return new_indices(role, old, round, edges, seed + _ATTEMPTS * place)
    if isinstance(role, MaskRole):
        return new_mask(role, old, round, edges, seed + _ATTEMPTS * place)
    return old.roll(random.Random(seed).randrange(1, max(2, len(old))), 0)
