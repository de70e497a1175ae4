"""Values that `check(edge=True)` puts in place of the given ones. They are too bold for an input set of every check."""

import math
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from orchestrator.engine.inputs.floats.domains import MASKED, Domain
from orchestrator.engine.inputs.floats.drawing import takes_zeros
from orchestrator.engine.inputs.floats.usage import Consumers
from orchestrator.engine.inputs.integers.roles import MaskRole, mask_role, padding_multiple
from orchestrator.engine.inputs.integers.uses import IntegerUse, is_integer
from orchestrator.engine.inputs.reference_probe import Trial
from orchestrator.engine.inputs.trials import WIDER, Change, Neighbour, Trials
from orchestrator.operators import scalars

_MAX_TENSORS = 6
_APART = 6.0  # Queries and keys with means this far from zero have scores below -100.
_OUTLIER = 1024.0  # Its square overflows f16, even after the scale of a head of 256.
_LEAST_FOR_A_HOLE = 8
_FAR_BELOW = 2.0**17  # Below the -1e4 or -5e4 that a running maximum may start from.
# Scores so large are themselves coarse. These multiples of the bound allow an error of a few percent.
_COARSE = {torch.float32: 4096, torch.float16: 64, torch.bfloat16: 8}
_FINITE_ONLY = 2**20  # A gradient may cancel so far that nothing but a NaN or an infinity is sure to be wrong.
# Past the range of an exponential in f16, and in f32. A factor of a product needs far less for that.
_SHIFTS, _FACTOR_SHIFTS = (24, -24, 120, -120), (6, -6)
LATE_POSITION = 2049  # Neither bf16 nor f16 holds every integer from here on.
_REGIONS = {  # Where each starts and ends, as shares of a dimension. None is empty.
    "": (0, 1),
    " at the start of dimension {}": (0, 0),
    " at the end of dimension {}": (1, 1),
    " in the first 3/4 of dimension {}": (0, 0.75),
    " in the last half of dimension {}": (0.5, 1),
}
_UNPACKING = re.compile("shift|bitwise_and|__and__")


def other_values(trials: Trials, own: Trial) -> Iterator[Neighbour]:
    uses, coarse = trials.consumers(), _coarse(own)
    floats = [at for at, domain in enumerate(trials.domains) if domain and not domain.is_structured]
    found: list[tuple[str, dict[int, Change], int]] = []
    for at in floats[:_MAX_TENSORS]:
        name, domain = trials.names[at], trials.domains[at] or Domain()
        if takes_zeros(uses, bool(trials.arguments.backward)):
            if domain.sign <= 0 or re.search("weight$|gamma", name):
                found.append((f"{name} all 0", {at: torch.zeros_like}, WIDER))
            elif domain.is_bounded:
                found.append((f"{name} all 1", {at: torch.ones_like}, WIDER))
        if "bias" in name:
            found.append((f"{name} all negative", {at: lambda one: one - one.max() - 2}, WIDER))
        elif domain.is_free and uses.are_logits(at) and not any(one and one.fixed for one in trials.domains):
            found.append((f"{name} far below zero", {at: _lowered}, coarse))
    has_scores = own.trace.has_softmax or any("attention" in name for name in uses.operators)
    if has_scores:
        found += _opposed(trials, uses, floats, _FINITE_ONLY if trials.arguments.backward else coarse)
    if any(_UNPACKING.search(str(op)) for op, _, _ in own.calls):
        kinds = (torch.uint8, torch.int32)
        packed = [at for at, one in enumerate(trials.values) if one.dtype in kinds and at not in trials.integers]
        found += [("every pattern of packed bits", dict.fromkeys(packed, _random_bits), 1)] if packed else []
    if quantised := [at for at, one in enumerate(trials.values) if _is_mild_int8(one)]:
        found.append(("int8 values from -127 to 127", dict.fromkeys(quantised, _full_range), 1))
    for at in _positions(trials, own):
        found.append((f"{trials.names[at]} {LATE_POSITION:,} later", {at: lambda one: one + LATE_POSITION}, WIDER))
    if offsets := _aligned_offsets(trials):
        found.append(("sequences of unaligned lengths", dict.fromkeys(offsets, _unaligned), 1))
    for what, changes, slack in found:
        neighbour = trials.described(trials.specs, values=((what, changes),), slack=slack, is_brief=True)
        if trials.tried(neighbour):
            yield replace(neighbour, is_guess=True)
    yield from _masks_with_holes(trials, own)
    yield from _document_masks(trials) if has_scores else ()
    yield from _padded_tail(trials, own)


def value_patterns(trials: Trials, chance: random.Random) -> Iterator[Neighbour]:
    """Each tensor with each shift and factor that its domain allows, again and again, in a random region."""
    own, uses, backward = trials.tried(trials.own), trials.consumers(), bool(trials.arguments.backward)
    slack, choices = _FINITE_ONLY if backward or not own else WIDER * _coarse(own), []
    for at, values in enumerate(trials.values):
        domain = trials.domains[at] and Domain.of(values, is_scalar_like=True)  # A few scales keep their sign.
        if domain and not domain.is_structured and values.dim() and (at not in trials.written or values.any()):
            least = 2**-4 if values.dtype is torch.float16 else 2**-10
            factors = [least, *([] if domain.is_bounded else [16])]
            factors += [0] if domain.is_free and takes_zeros(uses, backward) else []
            shifts = (_FACTOR_SHIFTS if uses.is_factor(at) else _SHIFTS) if domain.is_free else ()
            choices += [(at, factor, 0) for factor in factors] + [(at, 1, shift) for shift in shifts]
    while choices:
        for at, factor, shift in chance.sample(choices, len(choices)):
            dim = chance.randrange(len(trials.specs[at].shape))
            where, (start, end) = chance.choice(list(_REGIONS.items()))
            what = f"plus {shift}" if shift > 0 else f"minus {-shift}" if shift else f"times {factor:.3g}"
            what = f"{trials.names[at]} {what}{where.format(dim)}"
            changes = {at: partial(_in_region, dim, start, end, factor, shift)}
            yield trials.described(trials.specs, values=((what, changes),), slack=slack, is_guess=True)


def _in_region(dim: int, start: float, end: float, factor: float, shift: float, values: Tensor) -> Tensor:
    changed, size = values.clone(), values.size(dim)
    first = min(int(start * size), size - 1)
    changed.narrow(dim, first, max(math.ceil(end * size) - first, 1)).mul_(factor).add_(shift)
    return changed


def _coarse(own: Trial) -> int:
    return max([WIDER, *(_COARSE.get(dtype, 1) for dtype in own.dtypes)])


def _document_masks(trials: Trials) -> Iterator[Neighbour]:
    """Late queries lose their first tiles of keys. A kernel that takes the mask for causal fails on one key too."""
    for at, mask in enumerate(trials.values):
        is_mask = mask.dtype is torch.bool or (trials.domains[at] and mask.min() <= MASKED * 0.99)
        if is_mask and mask.dim() > 1 and min(mask.shape[-2:]) >= _LEAST_FOR_A_HOLE:
            corner, last = mask[..., 0, -1], mask[..., -1, -1]
            if (corner == corner.min()).all() and (corner != last).all():
                yield from _unless_easier_fails(
                    trials, at, ("of two documents", _restarted), ("without a key", _without_a_key)
                )


def _unless_easier_fails(trials: Trials, at: int, *changes: tuple[str, Change]) -> Iterator[Neighbour]:
    """A case with the first change. A kernel that fails with the second too was not written for it."""
    values = (((f"{trials.names[at]} {what}", {at: change}),) for what, change in changes)
    hard, easy = (trials.described(trials.specs, values=one, slack=WIDER, is_brief=True) for one in values)
    if trials.tried(hard) and trials.tried(easy):
        yield replace(hard, is_guess=True, easier=easy)


def _restarted(mask: Tensor) -> Tensor:
    changed, late = mask.clone(), max(min(mask.shape[-2:]) // 4, 1)
    changed[..., -late:, :-late] = mask[..., :1, -1:]
    return changed


def _without_a_key(mask: Tensor) -> Tensor:
    changed = mask.clone()
    changed[..., -1, -2] = mask[..., 0, -1]
    return changed


def _padded_tail(trials: Trials, own: Trial) -> Iterator[Neighbour]:
    """Offsets or counts that end before their tensors do, as in a batch that is padded for a CUDA graph."""
    rows = {size for spec in trials.specs if len(spec.shape) > 1 for size in spec.shape[:-1]}
    rows -= {number for _, number in trials.ints}  # Such a number may state the total.
    changes: dict[int, Change] = {}
    for at in trials.integers:
        given = trials.values[at]
        if given.dim() != 1 or own.trace.uses[at].size or trials.names[at] in trials.arguments.integers:
            return
        are_ends = int(given[-1]) in rows and bool((given.diff() >= 0).all())
        lengths = (given.diff(prepend=given.new_zeros(1)) if are_ends else given).tolist()
        step = padding_multiple(lengths)
        if sum(lengths) not in rows or len(lengths) < 2 or min(lengths) < 0 or lengths[-1] <= 1:
            return
        changes[at] = partial(_with_last_lowered, max(step, lengths[-1] // 2 // step * step))
    names = tuple(trials.names[at] for at in changes)
    values = ((f"{' and '.join(names)} ending before the last rows", changes),)
    neighbour = trials.described(trials.specs, values=values, kept=names, slack=WIDER, is_brief=True, is_guess=True)
    # The same result would mean that the reference takes the end from a shape. Rows that it leaves unwritten are NaN.
    if changes and (trial := trials.tried(neighbour)) and trial.outputs == own.outputs and trial.norms != own.norms:
        yield neighbour


def _with_last_lowered(by: int, values: Tensor) -> Tensor:
    return torch.cat([values[:-1], values[-1:] - by])


def _masks_with_holes(trials: Trials, own: Trial) -> Iterator[Neighbour]:
    """A kernel may reduce a padding mask to lengths. One that takes padding on either side does not, and gets holes."""
    others = {at for at in trials.integers if not own.trace.uses[at].are_tokens}  # They may repeat what the mask says.
    for at, mask in enumerate(trials.values):
        is_wide = mask.dim() > 1 and mask.numel() and mask.shape[-1] >= _LEAST_FOR_A_HOLE
        if not (is_wide and (mask.dtype is torch.bool or is_integer(mask))) or others - {at}:
            continue
        role = mask_role(mask.long()) if mask.min() >= 0 and mask.max() == 1 else None
        if isinstance(role, MaskRole) and role.padding and not own.trace.uses[at].is_index:
            holed = "with a hole", partial(_with_a_hole, role.kept)
            yield from _unless_easier_fails(trials, at, holed, ("reversed", lambda mask: mask.flip(-1)))


def _with_a_hole(kept: int, mask: Tensor) -> Tensor:
    holed, width = mask.clone(), mask.shape[-1]
    holed[..., width // 4 : width // 2] = 1 - kept
    return holed


def _opposed(
    trials: Trials, uses: Consumers, floats: list[int], slack: int
) -> list[tuple[str, dict[int, Change], int]]:
    """Queries and keys that point apart, so that scores are far below zero. In f16, also a score past its range."""
    factors = [at for at in floats if uses.is_factor(at) and (trials.domains[at] or Domain()).is_free]
    alike = [at for at in factors if trials.specs[at].shape[-1:] == trials.specs[factors[0]].shape[-1:]]
    if len(alike) < 2:
        return []
    q, k = alike[:2]
    what = f"{trials.names[q]} and {trials.names[k]}"
    first_keys = partial(_in_region, _token_dim(trials.values[k]), 0, 0.5, 1, -_APART)
    found: list[tuple[str, dict[int, Change], int]] = [
        (f"{what} of opposite signs{where}", {q: lambda one: one + _APART, k: lowered}, slack)
        for where, lowered in (("", lambda one: one - _APART), (" in the first keys", first_keys))
    ]
    if trials.values[q].dtype is trials.values[k].dtype is torch.float16 and trials.values[k].dim() > 1:
        found.append((f"{what} with an outlier channel", {q: _with_outlier_channel, k: _with_a_sink}, slack))
    return found


def _with_outlier_channel(queries: Tensor) -> Tensor:
    changed = queries.clone()
    changed[..., 0] = _OUTLIER
    return changed


def _with_a_sink(keys: Tensor) -> Tensor:
    """Only the first key has the outlier, so that no rounding decides which key wins."""
    changed = keys.clone()
    changed[..., 0] = 0
    changed.select(_token_dim(keys), 0)[..., 0] = _OUTLIER
    return changed


def _token_dim(keys: Tensor) -> int:
    return max(range(keys.dim() - 1), key=keys.size, default=0)


def _positions(trials: Trials, own: Trial) -> list[int]:
    """Early positions that the reference only computes with. They index no table or cache, and make no mask."""
    named = (at for at in trials.integers if re.search("^pos(ition|$|_)", trials.names[at]))
    free = (at for at in named if own.trace.uses[at] == IntegerUse(is_integer=True, is_read=True))
    return [at for at in free if trials.values[at].max() < LATE_POSITION]


def _aligned_offsets(trials: Trials) -> list[int]:
    """Groups of experts may be padded to a tile. Sequences are so only by chance, unless a number says how long."""
    found = [at for at in trials.integers if "seq" in trials.names[at] and trials.is_offsets(at)]
    is_alone = found == trials.integers and all(scalars.WINDOW.search(name) for name, _ in trials.ints)
    return found if is_alone and not any((trials.values[at] % 8).any() for at in found) else []


def _unaligned(offsets: Tensor) -> Tensor:
    return offsets - 3 * ((offsets > 0) & (offsets < offsets[-1])).to(offsets.dtype)


def _lowered(logits: Tensor) -> Tensor:
    return logits - min(_FAR_BELOW, 0.9 * torch.finfo(logits.dtype).max)


def _is_mild_int8(values: Tensor) -> bool:
    """Whether they are quantised to 8 bits, and not to 6 or fewer, and yet reach neither end."""
    if values.dtype is not torch.int8 or not values.numel():
        return False
    return -127 < int(values.min()) < -32 and 32 < int(values.max()) < 127


def _full_range(quantised: Tensor) -> Tensor:
    return _random_bits(quantised).clamp_(min=-127)


def _random_bits(packed: Tensor) -> Tensor:
    info, generator = torch.iinfo(packed.dtype), torch.Generator().manual_seed(packed.numel())
    return torch.randint(info.min, info.max + 1, packed.shape, generator=generator, device="cpu").to(packed)
