"""New values for an integer or bool input, within its role. They are made on the host, so any device gets the same."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.engine.inputs.integers.roles import IndexRole, LengthsRole, MaskRole
from orchestrator.operators.draw import Round

_MAX_SHUFFLED = 512  # From a larger range, picking values one by one is faster than shuffling it for each row.
_TILES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Edges:
    """Which edges to try. A reference may have no answer at some of them."""

    empty: bool = True  # Lengths of 0, and rows with nothing in them.
    beyond: bool = True  # Values above the user's largest. Without either, none is below the smallest.
    sentinels: bool = True


def new_lengths(role: LengthsRole, round: Round, edges: Edges, seed: int) -> Tensor:
    """Inputs with as many lengths make the same choices, so queries and keys lose the same sequence."""
    old = [length // role.step for length in role.lengths.tolist()]
    low = max(-(-role.low // role.step), 0 if edges.empty and round is not Round.REARRANGED else min(1, *old))
    low = low if edges.empty or edges.beyond else min(old)
    high = role.high // role.step if edges.beyond else max(old)
    highs = old if role.only_shrinks else [high] * len(old)
    chance = random.Random(seed)
    order, last = chance.sample(range(len(old)), len(old)), len(old) - 1
    inner = [at for at in order if 0 < at < last]
    new = list(old)
    if round is Round.REARRANGED:
        new = [old[at] for at in order]
        # A length on a tile's edge, and one just past it, where the last tile has one element.
        room = min(high, max(max(old) - 1, sum(old) // 2 * role.keeps_sum))
        tiles = [tile // role.step for tile in _TILES if low <= tile // role.step <= room]
        wanted = [max(tiles), min(tiles) + 1] if tiles else [max(low, max(old) - 1)]
        if tiles and not role.keeps_sum:  # A larger batch has room for both sides of every edge, and for any lengths.
            wanted += [tile + by for by in (1, -1, 0) for tile in reversed(tiles)]
            wanted += [chance.randint(low, high) for _ in old]
        fixed = dict(zip(order[: max(1, len(old) - role.keeps_sum)], wanted, strict=False))
        if role.keeps_sum and not inner and role.step == 1:  # Of two sequences, no other input set has one token.
            fixed = {last: low}
    elif round is Round.EMPTY:  # An empty one with others on both sides, one token after others, and an empty first.
        fixed = dict([(inner[0], low), (last, low + 1), (0, low)][:last]) if inner else {0: low}
    elif role.keeps_sum:
        order = [*inner, *sorted({0, last})]
        new, fixed = [low] * len(old), {}
    else:  # The longest beside the shortest leaves most of a split's parts with nothing.
        fixed = dict(zip(order, [high, max(low, 1)], strict=False))
    new = [min(max(fixed.get(at, length), low), highs[at]) for at, length in enumerate(new)]
    if role.keeps_sum:
        for at in sorted(order, key=lambda at: list(fixed)[::-1].index(at) if at in fixed else -1):
            new[at] = min(max(new[at] + sum(old) - sum(new), low if at in fixed else min(new[at], low + 1)), highs[at])
        new = new if sum(new) == sum(old) else old
    return torch.tensor(new) * role.step


def random_lengths(count: int, total: int | None, low: int, high: int, chance: random.Random) -> list[int]:
    """Uneven lengths, with none empty if that can be."""
    if not low and high and (total is None or total >= count):
        low = 1
    if total is None:
        return [chance.randint(low, high) for _ in range(count)]
    lengths = []
    for left in reversed(range(count)):
        share = chance.randint(0, 2 * total // (left + 1))
        lengths.append(min(max(share, low, total - left * high), high, total - left * low))
        total -= lengths[-1]
    return chance.sample(lengths, count)


def new_indices(role: IndexRole, old: Tensor, round: Round, edges: Edges, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    if role.only_relabels:
        found, counts = old.unique(return_counts=True)
        movable = ((counts == 1) & (found >= role.low) & (found <= role.high)).nonzero()[:, 0]
        labels = found.clone()
        labels[movable] = found[movable[torch.randperm(len(movable), generator=generator)]]
        return labels[torch.searchsorted(found, old.contiguous())]
    inside = old[(old >= role.low) & (old <= role.high)]
    low, high = (role.low, role.high) if edges.beyond or not len(inside) else (int(inside.min()), int(inside.max()))
    width = old.shape[-1] if role.distinct == "rows" else old.numel() if role.distinct else 1
    if width > high - low + 1:  # The user's own fit only thanks to their sentinels.
        return old.flatten()[torch.randperm(old.numel(), generator=generator)] if role.distinct is True else old
    is_sparse = role.distinct is True or high - low >= old.numel()  # As slots and tokens are, and experts are not.
    if round is Round.FULL and is_sparse and role.sentinels and edges.sentinels:
        return torch.full_like(old, role.sentinels[0])
    rows = _drawn_rows(old.numel() // width, width, high - low + 1, round, generator) + low
    new = rows.view(old.shape)
    new = new.sort().values if role.is_sorted else new
    if edges.sentinels and round in (Round.EMPTY, Round.REARRANGED):
        new = _with_tested(role, new, round, generator)
    return new


def _drawn_rows(rows: int, width: int, size: int, round: Round, generator: torch.Generator) -> Tensor:
    """Rows of distinct values in range(size)."""
    chance = random.Random(int(torch.randint(2**62, [], generator=generator)))
    if round is Round.FULL and rows > 1:  # The last expert, and as few others as can be, take everything.
        row = torch.tensor([size - 1, *chance.sample(range(size - 1), width - 1)])
        return row[torch.rand(rows, width, generator=generator).argsort()]
    # The first expert and one in the middle get nothing, and so does the last where there are enough.
    spare = size - width if round is Round.EMPTY and rows > 1 else 0
    unused = sorted(set([size // 2, 0, size - 1][: min(spare, max(1, size // 2 - 1))]))
    size -= len(unused)
    if width == 1:
        drawn = torch.randint(size, [rows, 1], generator=generator)
        if round is Round.REARRANGED:  # Repeats, side by side and far apart.
            drawn[: rows // 8 + 1] = drawn[-1].clone()
    elif size <= _MAX_SHUFFLED:
        drawn = torch.rand(rows, size, generator=generator).topk(width).indices
    else:
        drawn = torch.tensor([chance.sample(range(size), width) for _ in range(rows)])
    for place, end in zip(chance.sample(range(drawn.numel()), min(2, drawn.numel())), (size - 1, 0), strict=False):
        if end not in drawn[place // width]:
            drawn.view(-1)[place] = end
    for value in unused:
        drawn += drawn >= value
    return drawn


def _with_tested(role: IndexRole, new: Tensor, round: Round, generator: torch.Generator) -> Tensor:
    """Padding ends the rows of a table. In a vector it is scattered, and in the empty set it also ends it."""
    sentinels, flat = role.sentinels, new.flatten().clone()
    places = torch.randperm(len(flat), generator=generator).tolist()
    for value in role.boundaries if not role.is_sorted else ():
        count = 1 if role.distinct else max(1, len(flat) // (8 * len(role.boundaries)))
        if len(places) > count and not (role.distinct and value in flat):
            flat[places[:count]], places = value, places[count:]
    if not sentinels or len(flat) < 2:
        return flat.view(new.shape)
    if role.is_sorted or (role.distinct and new.dim() > 1 and new.shape[-1] > 1):
        width = new.shape[-1]
        kept = torch.randint(1, width + 1, [len(flat) // width, 1], generator=generator)
        kept[-1] = 0 if round is Round.EMPTY and len(kept) > 1 else max(1, width // 2)
        where = (torch.arange(width) >= kept).flatten()
    else:
        where = torch.zeros(len(flat), dtype=torch.bool)
        where[places[: max(len(sentinels), len(flat) // 8)]] = True
        if round is Round.EMPTY:
            where[-max(1, len(flat) // 4) :] = True
            where[0] = len(flat) > 3
    flat[where] = torch.tensor(sentinels)[torch.arange(int(where.sum())) % len(sentinels)]
    return flat.view(new.shape)


def new_mask(role: MaskRole, old: Tensor, round: Round, edges: Edges, seed: int) -> Tensor:
    rows, width = old.reshape(-1, old.shape[-1]), old.shape[-1]
    if role.padding:
        lengths = LengthsRole("lengths", (rows == role.kept).sum(-1), False, 0, width)
        is_kept = torch.arange(width) < new_lengths(lengths, round, edges, seed)[:, None]
        is_kept = is_kept if role.padding == "right" else is_kept.flip(-1)
        return (is_kept if role.kept else ~is_kept).to(old.dtype).view(old.shape)
    new = rows.flatten().roll(random.Random(seed).randrange(1, max(2, old.numel()))).view(rows.shape)
    if round is not Round.REARRANGED:  # Either value may be the one that masks, so each has an input set.
        value = int(round is Round.FULL)
        if edges.beyond:  # Whole tiles have one value, at the start of some rows and at the end of others.
            new[0::4, : width * 3 // 4] = value
            new[1::4, width // 4 :] = value
            new[0::4, -1] = new[1::4, 0] = 1 - value
        if edges.empty and len(new) > 1:
            new[-1] = value
    return new.view(old.shape)
