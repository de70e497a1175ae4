"""Finds the cases whose inputs could not tell a wrong kernel from a right one."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor

from orchestrator.engine.inputs.integers.conditions import ConditionMonitor, Site, uncompiled
from orchestrator.engine.inputs.operands import Operands


class WeaknessDetector:
    """Sees the reference's results, round after round, until one differs from another."""

    def __init__(self, constant_conditions: Mapping[Site, bool]) -> None:
        self._conditions = ConditionMonitor(constant_conditions)
        self._constants: dict[str, float] = {}  # The one value that each output has held so far, NaN aside.
        self._seen = self._varied = False
        self._first_was_vacuous = False

    @property
    def has_seen_enough(self) -> bool:
        return self._varied

    @contextlib.contextmanager
    def watching_reference(self) -> Iterator[None]:
        """Follows the reference's masks and branches, for as long as one of them has gone only one way."""
        with contextlib.ExitStack() as stack:
            if self._conditions.constant:
                stack.enter_context(uncompiled())
                stack.enter_context(self._conditions)
            yield

    def add(self, results: Mapping[str, Tensor], vacuous: Collection[str] = ()) -> None:
        """`vacuous` are the results that are mostly rounding error, so that nearly anything passes for them."""
        self._first_was_vacuous |= bool(vacuous) and not self._seen
        for label, result in results.items():
            if result.numel() and label not in vacuous and not self._varied:
                self._seen, self._varied = True, self._varies(label, result)

    def is_weak(self, operands: Operands) -> bool:
        prepared = operands.prepared
        if self._first_was_vacuous or self._conditions.constant:
            return True
        if prepared.has_values or not self._seen:
            return False
        # A fill reads no tensor, and a sum over nothing reads no element. Their constant is the whole truth.
        read = [slot for slot in operands.slots if slot.name not in prepared.rule.unread]
        depends_on_values = bool(read) and all(slot.spec.numel for slot in read)
        return operands.guessed_integers or (depends_on_values and not self._varied)

    def _varies(self, label: str, result: Tensor) -> bool:
        first = result[(0,) * result.dim()]
        if (value := first.item()) != value:
            return not result.isnan().all()
        return value != self._constants.setdefault(label, value) or bool((result != first).any())
