"""The sets of values that a case is checked on. Each depends on the seed and the case alone, and can be drawn again."""

import hashlib
import random
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from orchestrator.engine.inputs.prepared_call import PreparedCall
from orchestrator.notation import TensorSpec
from orchestrator.operators import magnitudes
from orchestrator.operators.call import Call
from orchestrator.operators.draw import GENERAL_ROUNDS, INTEGER_ROUNDS, TINY_TENSOR, Draw, Round
from orchestrator.operators.narrow import is_inexact
from orchestrator.operators.rules import RANGE, Check
from orchestrator.operators.specs import torch_value

# With only a few elements a wrong kernel can be right by luck, so such cases get more rounds.
_FEW_ELEMENTS, _EXTRA_ROUNDS, _EXTRA_OFFSET_ROUNDS = 64, 8, 2
_EXTRA_SPECIAL_ROUNDS = 4  # A tiny tensor takes the special values in turn, and no recipe has more than these.
_MAX_FOCUSES = 4  # How many of an operator's tensors get general rounds.
_SMALL_GAIN = 2.0**-8  # a variance of 1.5e-5, beside the usual epsilon of 1e-5
_DESCRIPTIONS = {
    Round.ORDINARY: "on new values",
    Round.OFFSET: "on values far from zero with a small spread",
    Round.IRRELEVANT: "with NaN in inputs that must not reach the result",
    Round.FLAT: "on nearly equal logits",
    Round.LOGITS: "on logits past the range of an f32 exponential",
    Round.JUMPS: "on values exactly where the result jumps",
    Round.REARRANGED: "with new values in its integer or bool inputs",
    Round.EMPTY: "with integer or bool inputs at their edges: the shortest sequences, unused indices, sentinels",
    Round.FULL: "with integer or bool inputs at their edges: the longest sequence, or one index that takes all",
    Round.ZERO: "on zeros",
    Round.DEGENERATE: "with a slice that is all masked, all ignored or constant",
    Round.SHIFTED: "on values with a positive mean",
    Round.SIGNED: "on values with negative means, which may have rows and blocks of zeros",
    Round.MASKED: "on logits with runs of -inf, or far below zero",
    Round.PEAKED: "on logits that give each target most of the probability",
    Round.FAINT: "with every input near zero, where an epsilon matters",
}


@dataclass(frozen=True)
class InputRound:
    kind: Round
    number: int  # How many rounds came before it.
    seed: int
    given: tuple[Tensor, ...] = field(default=(), repr=False)  # A caller's own values, in place of drawn ones.
    focus: int | None = None  # The only tensor that a general round changes, by its place among the call's.
    edited: bool = False  # Whether a few elements are changed after the draw, which repeats an earlier one.
    stale: tuple[str, ...] = ()  # The outputs that were given as zeros, and do not start so in this round.

    @property
    def is_special(self) -> bool:
        """Whether it has values that a kernel might not be written for: NaN, infinities, or integers at their edges."""
        return self.kind in (Round.IRRELEVANT, Round.MASKED, *INTEGER_ROUNDS)

    @property
    def description(self) -> str | None:
        """What a failure's reason says of the round. The first needs no mention."""
        if self.edited:
            return "on earlier values with a few elements changed, as if it replayed an answer"
        if self.given:
            return "on the given values"
        values = _DESCRIPTIONS.get(self.kind, f"on {self.kind} values")
        if self.stale:
            return (
                f"{values}; {' and '.join(map(repr, self.stale))} did not start as zeros where the reference "
                "overwrites it. If the kernel adds to a zeroed buffer, have the reference add to it too"
            )
        return values if self.number else None

    def draw(self, prepared: PreparedCall, call: Call) -> Draw:
        """What a recipe fills the tensors of `call` with."""
        rule, reach = prepared.rule, 1.0
        gain = {Round.LARGE: rule.large, Round.SMALL: _SMALL_GAIN}.get(self.kind, 1.0)
        specials = rule.specials if self.kind is Round.SPECIAL else ()
        if self.kind in RANGE and (dtype := _narrowest_float(prepared)):
            reach = _reach(prepared, self.kind) or 1.0
            if rule.check in (Check.EXACT, Check.TIES) and not rule.general:  # With no arithmetic, nothing overflows.
                end = torch.finfo(dtype).max if self.kind is Round.HUGE else torch.finfo(dtype).tiny
                specials = (end, -end)
        return Draw(call, self.kind, self.seed, gain, specials, self.number, reach, self.focus)


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


def first_round(seed: int, case_id: str, given: tuple[Tensor, ...] = ()) -> InputRound:
    return InputRound(Round.ORDINARY, 0, seed_of(Round.ORDINARY.value, seed, case_id), given)


def has_stale_outputs(kind: Round, number: int) -> bool:
    """Each such round costs a call. These have empty groups and zero rows, and the first keeps the caller's zeros."""
    return number > 0 and kind in (Round.ORDINARY, Round.SIGNED, *INTEGER_ROUNDS)


def later_rounds(
    prepared: PreparedCall, output_elements: int, seed: int, case_id: str, first: InputRound
) -> list[InputRound]:
    """After a first round of given values comes the usual first one."""
    zeroed = tuple(prepared.rule.zeroed_outputs)
    kinds = [Round.ORDINARY] if zeroed else []
    kinds += [Round.LARGE, Round.SMALL, *([Round.SPECIAL] if prepared.rule.specials else [])]
    few = 0 < output_elements < _FEW_ELEMENTS and prepared.elements < 2**16
    if prepared.rule.more_rounds or few:
        kinds += [Round.ORDINARY] * _EXTRA_ROUNDS
    if prepared.has_values:
        kinds = [Round.ORDINARY]
    later = [InputRound(kind, at + 1, seed_of(kind.value, seed, case_id, at)) for at, kind in enumerate(kinds)]
    for kind, focus in [] if prepared.has_values else _rounds_of_rule(prepared, few):
        later.append(InputRound(kind, len(later) + 1, seed_of(kind.value, seed, case_id, len(later)), focus=focus))
    if zeroed:
        later = [replace(one, stale=zeroed) if has_stale_outputs(one.kind, one.number) else one for one in later]
    if prepared.turn is not None:
        return [random.Random(prepared.turn).choice(later)]
    if not prepared.has_values:  # It follows the round that it repeats, since a cache may hold only one answer.
        later.insert(0, replace(first, given=(), edited=True))
    return [replace(first, given=()), *later] if first.given else later


def _rounds_of_rule(prepared: PreparedCall, few_outputs: bool) -> list[tuple[Round, int | None]]:
    """Each kind that the rule asks for and the call's dtypes allow, with its focus."""
    specs = [spec for _, spec in prepared.call.leaves(TensorSpec)]
    floats = [at for at, spec in enumerate(specs) if spec.numel and is_inexact(torch_value(spec.dtype))]
    if not floats:
        return [(kind, None) for kind in prepared.rule.integer_rounds]
    kinds = [kind for kind in prepared.rule.rounds(prepared.call) if kind not in RANGE or _reach(prepared, kind)]
    kinds += prepared.rule.integer_rounds
    if few_outputs and Round.OFFSET in kinds:
        kinds += [Round.OFFSET] * _EXTRA_OFFSET_ROUNDS
    if len(prepared.rule.specials) > 1 and all(spec.numel < TINY_TENSOR for spec in specs):
        kinds += [Round.SPECIAL] * _EXTRA_SPECIAL_ROUNDS
    if not prepared.rule.general:
        return [(kind, None) for kind in kinds]
    largest = sorted(floats, key=lambda at: -specs[at].numel)[:_MAX_FOCUSES]
    return [(kind, at) for kind in kinds for at in (sorted(largest) if kind in GENERAL_ROUNDS else [None])]


def _narrowest_float(prepared: PreparedCall) -> torch.dtype | None:
    """Of the call's tensors and dtype arguments, the type with the least range. Results may have to fit it."""
    dtypes = [torch_value(spec.dtype) for _, spec in prepared.call.leaves(TensorSpec)]
    dtypes += [dtype for _, dtype in prepared.call.leaves(torch.dtype)]
    return min(filter(is_inexact, dtypes), key=lambda dtype: torch.finfo(dtype).max, default=None)


def _reach(prepared: PreparedCall, kind: Round) -> float | None:
    """The size of the values in the huge or the tiny round, or None if the call has no such round."""
    dtype, rule = _narrowest_float(prepared), prepared.rule
    if dtype and dtype.is_complex and rule.check is not Check.SUMMED:  # What overflows in them depends on the formula.
        return None
    if dtype is torch.float16 and kind is Round.HUGE:
        return rule.f16_reach
    found = magnitudes.reach(dtype, rule.general) if dtype else None
    if found is None:
        return None
    return found.huge if kind is Round.HUGE else found.tiny
