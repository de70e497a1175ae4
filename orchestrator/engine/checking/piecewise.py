"""Cuts a problem that is too large to be run again whole, in a wider precision, into rows of its batch."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from orchestrator.engine.checking.error_bound import compare
from orchestrator.engine.checking.reruns import Reruns, Results
from orchestrator.engine.inputs.operands import Operands, OperandSlot
from orchestrator.operators.rules import Check

Pristine = Callable[[], Operands]

LARGE_BYTES = 2 << 30  # Of the inputs and the results together. Reruns in f64 hold about six times that.
_PIECES_OF_LARGE = 4
_SAME_BOUNDS = 2.0  # On fewer rows eager may sum in another order.


def is_large(expected: Results, pristine: Pristine) -> bool:
    return _bytes(expected, pristine) >= LARGE_BYTES


def pieces(expected: Results, pristine: Pristine) -> list[tuple[slice, Pristine]]:
    """Ranges of rows, each with the inputs that make it. There are none unless the reference treats its rows apart."""
    batch, *others = {tuple(one.shape[:1]) for one in expected.values()}
    if others or not batch or batch[0] < 2:
        return []
    step = max(1, batch[0] * LARGE_BYTES // (_PIECES_OF_LARGE * _bytes(expected, pristine)))
    ranges = [slice(start, min(start + step, batch[0])) for start in range(0, batch[0], step)]
    slots = [slot for slot in pristine().slots if slot.spec.shape[:1] == batch]
    for cut in (slots, slots[:1]):  # The second factor of a square product has as many rows, and is not to be cut.
        found: list[tuple[slice, Pristine]] = [(rows, partial(_Rows, pristine, cut, rows)) for rows in ranges]
        if all(_gives(rows_of(expected, rows), inputs) for rows, inputs in found):
            return found
    return []


def rows_of(results: Results, rows: slice) -> Results:
    return {label: one[rows] for label, one in results.items()}


def never_widened(pristine: Pristine) -> Operands:
    """For a problem that cannot be cut. Eager's own result then stands for the exact one."""
    operands = copy.copy(pristine())
    operands.prepared = replace(operands.prepared, rule=replace(operands.prepared.rule, widens=False))
    return operands


class _Rows(Operands):
    """Operands of which some inputs are cut to a range of their first dimension."""

    def __init__(self, pristine: Pristine, cut: list[OperandSlot], rows: slice) -> None:
        whole = pristine()
        super().__init__(whole.prepared, whole.slots, whole.frozen, whole.writable)
        self.round, self.origins, self._cut, self._rows = whole.round, whole.origins, cut, rows

    def tensor(self, slot: OperandSlot) -> Tensor:
        return super().tensor(slot)[self._rows] if slot in self._cut else super().tensor(slot)


def _bytes(expected: Results, pristine: Pristine) -> int:
    return pristine().prepared.input_bytes + sum(one.nbytes for one in expected.values())


def _gives(expected: Results, inputs: Pristine) -> bool:
    with contextlib.suppress(IndexError):
        found = Reruns(expected, inputs).again()
        differences = (compare(found[at], expected[at], Check.SUMMED, multiple=_SAME_BOUNDS) for at in found)
        return bool(found) and not any(difference.count for difference in differences)
    return False
