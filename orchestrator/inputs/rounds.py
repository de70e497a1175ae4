"""The sets of values that a case is checked on. Each depends on the seed and the case alone, and can be drawn again."""

import hashlib
from dataclasses import dataclass, field, replace

from torch import Tensor

from orchestrator.inputs.prepare import PreparedCall
from orchestrator.operators.draw import Round

# With only a few elements a wrong kernel can be right by luck, so such cases get more rounds.
_FEW_ELEMENTS, _EXTRA_ROUNDS = 64, 8


@dataclass(frozen=True)
class InputRound:
    kind: Round
    number: int  # How many rounds came before it.
    seed: int
    given: tuple[Tensor, ...] = field(default=(), repr=False)  # A caller's own values, in place of drawn ones.

    @property
    def description(self) -> str | None:
        """What a failure's reason says of the round. The first needs no mention."""
        if self.given:
            return "on the given values"
        return f"on {'new' if self.kind is Round.ORDINARY else self.kind} values" if self.number else None


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


def first_round(seed: int, case_id: str, given: tuple[Tensor, ...] = ()) -> InputRound:
    return InputRound(Round.ORDINARY, 0, seed_of(Round.ORDINARY.value, seed, case_id), given)


def later_rounds(
    prepared: PreparedCall, output_elements: int, seed: int, case_id: str, first: InputRound
) -> list[InputRound]:
    """After a first round of given values comes the usual first one."""
    kinds = [Round.LARGE, Round.SMALL, *([Round.SPECIAL] if prepared.rule.specials else [])]
    if prepared.rule.more_rounds or (0 < output_elements < _FEW_ELEMENTS and prepared.elements < 2**16):
        kinds += [Round.ORDINARY] * _EXTRA_ROUNDS
    if prepared.has_values:
        kinds = [Round.ORDINARY]
    later = [InputRound(kind, at + 1, seed_of(kind.value, seed, case_id, at)) for at, kind in enumerate(kinds)]
    return [replace(first, given=()), *later] if first.given else later
