"""Seeded values for a case's tensors. This is what a recipe works with."""

import copy
import itertools
import math
import random
from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import Any

import torch
from torch import Tensor

from orchestrator.notation import index_at, span_of
from orchestrator.operators import narrow
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.magnitudes import far_from_zero

Target = str | Tensor | None  # a parameter's name, or one of the call's tensors

# A sum of this size, or five times it, is far from f16's limit of 65,504.
_SAFE_SUM = 1000.0
TINY_TENSOR = 8  # With fewer elements than this, one round has no room for every special value.
_CROWDED = 64  # With fewer, values that are planted at random may overwrite each other.
_ROOMY = 256  # With this many, NaN is planted twice for each sign, since a recipe may overwrite one.


class Round(StrEnum):
    """Each case is checked on several sets of values, at the same addresses."""

    ORDINARY = "ordinary"
    LARGE = "large"  # overflows a naive exponential, or a half-precision accumulator
    SMALL = "small"  # makes an epsilon matter
    SPECIAL = "special"  # holds NaN and infinities
    HUGE = "huge"  # within the dtype's range, and past that of the next narrower type
    TINY = "tiny"  # likewise, towards zero
    OFFSET = "offset"  # far from zero with a small spread, which cancels in a careless variance
    IRRELEVANT = "irrelevant"  # holds NaN wherever the operator must not look
    INFINITE = "infinite"  # holds infinities of one sign, and no NaN to hide what becomes of them
    ZERO = "zero"  # shows an epsilon that should not be there
    FLAT = "flat"  # nearly equal logits, beside which a tiny probability shows
    LOGITS = "logits"  # attention scores that overflow and underflow an f32 exponential
    TIED = "tied"  # a few distinct values, each many times
    JUMPS = "jumps"  # exactly where a discontinuous operator jumps: whole quotients, the edges of bins
    DEGENERATE = "degenerate"  # a slice with nothing to go by: all masked, all ignored, or all zero
    SHIFTED = "shifted"  # every input has a positive mean, so a term that would average out to nothing shows
    SIGNED = "signed"  # rows with means of both signs, and rows and blocks of zeros
    MASKED = "masked"  # logits with runs and rows of -inf
    PEAKED = "peaked"  # each row's target has most of the probability
    FAINT = "faint"  # every input is nearly zero, so an epsilon decides the result
    EMPTY = "empty"  # integer inputs give empty sequences and experts, and hold their sentinels
    FULL = "full"  # one sequence or expert takes all that it can
    REARRANGED = "rearranged"  # other offsets, lengths and indices at the same addresses


# The rounds that an operator with no recipe of its own gets as a guess, on one of its tensors at a time.
GENERAL_ROUNDS = (Round.HUGE, Round.TINY, Round.OFFSET)
INTEGER_ROUNDS = (Round.REARRANGED, Round.EMPTY, Round.FULL)


class Origin(Enum):
    """How a tensor was filled, which says how its values can be varied and stay valid."""

    NOISE = auto()  # Any other noise of about that size would do.
    RANGE = auto()  # Each element may take any other's place.
    DERIVED = auto()  # Its values have an order, or follow from another tensor's.


class Draw:
    """Fills a call's tensors in place. Whatever a recipe leaves unfilled gets `default`.

    A target is a parameter's name or a tensor. One that is None, or is not a tensor, is skipped.
    """

    def __init__(
        self,
        call: Call,
        round: Round,
        seed: int,
        gain: float,
        specials: Sequence[float],
        number: int,
        reach: float = 1.0,
        focus: int | None = None,
    ) -> None:
        """`focus` is the place, among the call's tensors, of the only one that a general round changes."""
        self.call, self.round, self.gain = call, round, gain
        self.reach = reach  # A power of two in the huge and tiny rounds, else 1. Unlike `gain`, it ignores f16.
        self.guessed_integers = False  # Whether `default` had to fill integers, whose valid range it cannot know.
        self.number = number  # of rounds before this one
        self.random = random.Random(seed)
        self.nan_signs: Sequence[int] = (1, -1)  # Planted NaNs take these in turn. A recipe may leave one out.
        self._specials = specials
        self._tensors: list[Tensor] = [tensor for _, tensor in call.leaves(Tensor)]
        self._focus = None if focus is None else self._tensors[focus]
        self._origins: dict[int, Origin] = {}  # Of the tensors that have been filled, by their ids.
        self.generator = torch.Generator(self._tensors[0].device if self._tensors else "cpu").manual_seed(seed)

    def __getitem__(self, name: str) -> Any:
        """An argument, by its name in the operator's schema."""
        return self.call[name]

    def for_call(self, call: Call) -> "Draw":
        """The same draw, with its tensors under the names of another call."""
        other = copy.copy(self)
        other.call = call
        return other

    def normal(self, target: Target, std: float = 1.0, mean: float = 0.0) -> None:
        for _, storage in self._claim(target, Origin.NOISE):
            if narrow.is_narrow(storage.dtype):
                self._narrowed(storage, self._scratch(storage).normal_(mean, std, generator=self.generator))
            elif storage.is_floating_point():
                storage.normal_(mean, std, generator=self.generator)
            else:
                storage.random_(0 if storage.dtype in _UNSIGNED else -8, _top(storage, 9), generator=self.generator)

    def uniform(self, target: Target, low: float, high: float) -> None:
        for _, storage in self._claim(target):
            if narrow.is_narrow(storage.dtype):
                self._narrowed(storage, self._scratch(storage).uniform_(low, high, generator=self.generator))
            elif storage.is_floating_point():
                storage.uniform_(low, high, generator=self.generator)
            else:
                self._whole(storage, math.ceil(low), math.floor(high) + 1)

    def integers(self, target: Target, low: int, high: int) -> None:
        """Whole numbers in [low, high), whatever the dtype."""
        for _, storage in self._claim(target):
            self._whole(storage, low, high)

    def indices(self, target: Target, size: int, low: int = 0) -> None:
        """Indices into `size` slots, with both ends among them."""
        self.integers(target, low, size)
        self.plant(target, [low, max(size - 1, low)])

    def signal(self, target: Target, std: float = 1.0, terms: int = 1) -> None:
        """Signed values that follow the round: scaled by its gain, and with NaN and infinities in the special one.

        `terms` is how many of them the operator adds up; they are kept small enough for that sum to fit f16.
        """
        for tensor in self._resolve(target):
            if tensor.is_floating_point() or tensor.is_complex():
                self._float_signal(tensor, self.safe_std(tensor, std * self.gain, terms))
            elif self.round is Round.LARGE and tensor.dtype is not torch.bool:
                reach = 2 ** (tensor.element_size() * 5)  # 64-bit values pass 2^32, and their sums still fit
                self.integers(tensor, -reach, reach)
            else:
                self.integers(tensor, -8, 9)

    def _float_signal(self, tensor: Tensor, std: float) -> None:
        if narrow.is_narrow(tensor.dtype):
            self.normal(tensor, std)
        elif self._focus is not None and tensor is not self._focus:
            self.normal(tensor, std / 8 if self.round is Round.OFFSET else std)  # It may be added to the offset one.
        elif self.round is Round.OFFSET and tensor.is_floating_point():
            self.normal(tensor)
            self.assign(tensor, far_from_zero(tensor))
        else:
            self.normal(tensor, std * self.reach)
            self.plant(tensor, self._specials)

    def spoil(self, target: Target, where: Tensor | None = None) -> None:
        """In the irrelevant round, overwrite a filled tensor with NaN: all of it, or where a mask is true."""
        for tensor in self._resolve(target) if self.round is Round.IRRELEVANT else ():
            if not tensor.is_floating_point() or narrow.is_narrow(tensor.dtype):
                continue
            if where is None:
                _storage(tensor).fill_(math.nan)
            elif not overlaps(tensor):  # Elements that share memory may not all be irrelevant.
                tensor.masked_fill_(where, math.nan)

    def safe_std(self, tensor: Tensor, std: float, terms: int) -> float:
        if terms <= 1:
            return std
        # Copies of one element, from a stride of 0, add up instead of cancelling.
        repeats = math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if not step)
        return min(std, _SAFE_SUM / math.sqrt(terms * max(1, min(repeats, terms))))

    def assign(self, target: Target, values: Tensor) -> None:
        """Copy values in, keeping the tensor's strides. Where elements share memory, the first one's value stays."""
        for tensor in self._resolve(target):
            if id(tensor) not in self._origins and span(tensor) != tensor.numel():
                self.integers(tensor, 0, 2)  # the gaps
            self._origins[id(tensor)] = Origin.DERIVED
            if tensor.numel():
                first = tuple(slice(None if step else 1) for step in tensor.stride())
                source = values.reshape(tensor.shape) if values.numel() == tensor.numel() else values
                if narrow.is_narrow(tensor.dtype):
                    tensor, source = narrow.as_bytes(tensor), _in_bytes(source, tensor.dtype)
                tensor[first].copy_(source.expand(tensor.shape)[first])

    def plant(self, target: Target, values: Sequence[float]) -> None:
        """Overwrite random elements of a filled tensor, at most half of them. Values it cannot hold are left out."""
        for tensor in self._resolve(target) if values else ():
            fitting = [value for value in values if _fits(value, tensor.dtype)]
            count = tensor.numel()
            if self.number and fitting and self._takes_turns(count):
                planted = self._in_turn(tensor, fitting)
            else:
                kinds = fitting + [value for value in fitting if math.isnan(value) and count >= _ROOMY]
                chosen = self.random.sample(kinds * 2, min(2 * len(kinds), count // 2))
                if count == 1 and fitting and self.number % 2:  # a lone element takes them in every other round
                    chosen = [fitting[self.number // 2 % len(fitting)]]
                planted = {self.random.randrange(count): value for value in chosen}
            self.put(tensor, self._with_nan_signs(planted))

    def _with_nan_signs(self, values: dict[int, float]) -> dict[int, float]:
        signs = itertools.islice(itertools.cycle(self.nan_signs), self.number + 1, None)
        return values | {at: math.copysign(value, next(signs)) for at, value in values.items() if math.isnan(value)}

    def _takes_turns(self, count: int) -> bool:
        if count == 1:  # Beside a larger tensor, it would decide every element of the result.
            return self.round is Round.SPECIAL and all(tensor.numel() < TINY_TENSOR for tensor in self._tensors)
        return 1 < count < _CROWDED

    def _in_turn(self, tensor: Tensor, values: list[float]) -> dict[int, float]:
        """Each round goes on where the last one stopped, so that all of the values appear in a few rounds."""
        room = min(2 * len(values), max(tensor.numel() // 2, 1))
        start = self.number * room + next((at for at, one in enumerate(self._tensors) if one is tensor), 0)
        positions = self.random.sample(range(tensor.numel()), room)
        return {position: values[at % len(values)] for at, position in enumerate(positions, start)}

    def put(self, target: Target, values: dict[int, float]) -> None:
        """Overwrite elements of a filled tensor, by their positions in row-major order."""
        for tensor in self._resolve(target) if values else ():
            if tensor.numel():
                at = {_offset(tensor, position % tensor.numel()): value for position, value in values.items()}
                kind = tensor.dtype if not tensor.is_complex() else torch.float32
                source = _on_host(list(at.values()), kind).to(tensor.device, non_blocking=True)
                offsets = torch.tensor(list(at)).to(tensor.device, non_blocking=True)
                storage = _storage(tensor)
                storage[offsets * (2 if tensor.is_complex() else 1)] = source.to(storage.dtype)

    def default(self, target: Target) -> None:
        """Floats get `signal`. Integers may be indices, so they stay under every dimension of the other tensors."""
        for tensor in self._resolve(target):
            if tensor.is_floating_point() or tensor.is_complex():
                self.signal(tensor)
            else:
                self.guessed_integers |= tensor.dtype is not torch.bool and tensor.numel() > 0
                sizes = [size for other in self._tensors if other.is_floating_point() for size in other.shape]
                self.integers(tensor, 0, 2 if tensor.dtype is torch.bool else min(100, *sizes, 100))

    def unfilled(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors if id(tensor) not in self._origins]

    def origins(self) -> list[Origin | None]:
        return [self._origins.get(id(tensor)) for tensor in self._tensors]

    def _resolve(self, target: Target) -> list[Tensor]:
        found = self.call[target] if isinstance(target, str) else target
        return [leaf for leaf in flatten(found) if isinstance(leaf, Tensor)]

    def _claim(self, target: Target, origin: Origin = Origin.RANGE) -> list[tuple[Tensor, Tensor]]:
        tensors = self._resolve(target)
        self._origins.update(dict.fromkeys(map(id, tensors), origin))
        return [(tensor, _storage(tensor)) for tensor in tensors]

    def _scratch(self, storage: Tensor) -> Tensor:
        return torch.empty_like(storage, dtype=torch.float32)

    def _narrowed(self, storage: Tensor, values: Tensor) -> None:
        narrow.as_bytes(storage).copy_(narrow.encoded(values, storage.dtype, self.generator))

    def _whole(self, storage: Tensor, low: int, high: int) -> None:
        if narrow.is_narrow(storage.dtype):
            self._whole(values := self._scratch(storage), low, high)
            self._narrowed(storage, values)
        elif storage.is_floating_point():
            storage.uniform_(low, high, generator=self.generator).floor_().clamp_(max=high - 1)
        else:
            low = max(low, 0 if storage.dtype is torch.bool else torch.iinfo(storage.dtype).min)
            storage.random_(low, max(low + 1, _top(storage, high)), generator=self.generator)


_UNSIGNED = (torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def _top(tensor: Tensor, high: int) -> int:
    return min(high, 2 if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max + 1)


def _on_host(values: list[float], dtype: torch.dtype) -> Tensor:
    tensor = torch.tensor(values, dtype=dtype)
    if dtype is torch.bfloat16 and any(map(math.isnan, values)):  # The conversion drops the sign of a NaN.
        tensor.copysign_(torch.tensor([math.copysign(1, value) for value in values], dtype=dtype))
    return tensor


def _in_bytes(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes are taken as they are, since that is how packed values are usually made."""
    if dtype is torch.float4_e2m1fn_x2 and values.dtype not in (dtype, torch.uint8):
        raise TypeError(f"packed float4 takes its values as bytes, and not as {values.dtype}")
    return values if values.dtype is torch.uint8 else narrow.as_bytes(values.to(dtype))


def _fits(value: float, dtype: torch.dtype) -> bool:
    if narrow.is_narrow(dtype):
        return False
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def overlaps(tensor: Tensor) -> bool:
    """Whether two of its elements may share memory."""
    dims = [(step, size) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    reach = 1
    for step, size in sorted(dims):
        if step < reach:
            return True
        reach += step * (size - 1)
    return False


def span(tensor: Tensor) -> int:
    """Counts the elements of storage from a tensor's first to its last, gaps included."""
    return tensor.numel() if tensor.is_contiguous() else span_of(tensor.shape, tensor.stride())


def _storage(tensor: Tensor) -> Tensor:
    """All that lies between a tensor's first and last elements, as a vector of real numbers."""
    flat = tensor.as_strided((span(tensor),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _offset(tensor: Tensor, position: int) -> int:
    if tensor.is_contiguous():
        return position
    return sum(index * step for index, step in zip(index_at(position, tensor.shape), tensor.stride(), strict=True))
