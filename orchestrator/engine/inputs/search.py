"""A seeded random search that follows the single changes of `check(edge=True)`.

A bug often needs several things at once, such as a small batch, a flag, and a width that is a multiple of 64 and not of
128. The changes that passed show what both the reference and the kernel take: which axes there are, how far each goes
and in what steps, and which scalars and layouts. Each sample draws from all of those together, so few are declined.
"""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from orchestrator.engine.inputs.neighbours import Neighbourhood
from orchestrator.engine.inputs.other_values import value_patterns
from orchestrator.engine.inputs.trials import WIDER, Axis, Neighbour
from orchestrator.operators import scalars

# The most samples for each single change, since each may be compiled, and the most work. They have few input sets.
_SAMPLE_RATIO, _WORK_RATIO = 2.0, 3
_TILES = (1, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_FAR = 4  # An axis that passed at this multiple of its size may grow on to the kernel's own constants.


class Search:
    def __init__(self, around: Neighbourhood, passed: list[Neighbour], constants: Collection[int], seed: int) -> None:
        self._around, self._constants, self._chance = around, sorted(constants), random.Random(seed)
        self._passed = [one for one in passed if not one.is_longest]
        self._axes: dict[Axis, list[Neighbour]] = defaultdict(list)
        self._kinds: dict[Any, list[Neighbour]] = defaultdict(list)  # Changes of one kind exclude each other.
        for one in self._passed:
            keeps_ranks = all(
                len(new.shape) == len(old.shape) for new, old in zip(one.specs, around.specs, strict=True)
            )
            if one.axis:
                self._axes[one.axis].append(one)
            elif keeps_ranks and not one.stretch and (one.values or one.slack <= WIDER):
                fields = one.values, one.layout, one.gradient_layout, one.frozen
                self._kinds[tuple(one.scalars), *map(bool, fields)].append(one)

    def samples(self, with_values: bool, is_interpreted: bool) -> Iterator[Neighbour]:
        """The first has every axis at its least, which may leave a single element."""
        around = self._around
        least = [min(ones, key=lambda one: one.elements) for ones in self._axes.values()]
        yield from self._merged([one for one in least if one.elements < around.own.elements], None)
        patterns = value_patterns(around, self._chance) if with_values else iter(())
        works = list(map(around.work, (around.own, *self._passed)))
        budget = _WORK_RATIO * sum(works)
        for turn in range(int(_SAMPLE_RATIO * len(self._passed) / (8 if is_interpreted else 1))):
            for sample in self._merged([*islice(patterns, turn % 2), *self._other_changes(), *self._sizes()], turn):
                if (work := around.work(sample)) <= min(max(works), budget):
                    budget -= work
                    yield sample

    def simpler(self, failed: Neighbour) -> Iterator[Neighbour]:
        """The sample without each of its changes, except those that make it smaller."""
        for part in failed.parts:
            if not part.axis or part.elements > self._around.own.elements:
                yield from self._merged([one for one in failed.parts if one is not part], failed.turn)

    def _merged(self, parts: list[Neighbour], turn: int | None) -> list[Neighbour]:
        """One case with as many of the changes as the reference takes together, if any. The last are dropped first."""
        around, mix, kept = self._around, self._around.own, list[Neighbour]()
        for part in sorted(parts, key=lambda one: bool(one.stretch)):  # Stretched offsets always pass for valid.
            if (both := around.combined(mix, part)) and around.keeps_integers_valid(both):
                mix, kept = both, [*kept, part]
        if kept and not around.tried(mix):
            return self._merged(parts[:-1], turn)
        return [replace(mix, parts=tuple(kept), turn=turn)] if kept else []

    def _other_changes(self) -> Iterator[Neighbour]:
        for ones in self._chance.sample(list(self._kinds.values()), len(self._kinds)):
            one = self._chance.choice(ones)
            if self._chance.random() < (0.4 if one.scalars or one.values else 0.2):
                is_redrawn = len(one.scalars) == 1 and self._chance.random() < 0.5
                yield self._redrawn(one, ones) if is_redrawn else one

    def _redrawn(self, one: Neighbour, alike: list[Neighbour]) -> Neighbour:
        """A window or a k lies between those that passed. A float gets smaller, and only a factor near 1 larger."""
        [(name, value)] = one.scalars.items()
        numbers = [each.scalars[name] for each in alike] + [given for key, given in self._around.ints if key == name]
        if type(value) is int and value > 0 and (scalars.WINDOW.search(name) or scalars.TOP_K.search(name)):
            counts = {number for number in numbers if type(number) is int and number > 0}
            return replace(one, scalars={name: self._between(counts, max(counts), max(counts))})
        if type(value) is float and 0 < value < _FAR:
            value *= 2 ** self._chance.uniform(-4, 2 if value > 1 or "scale" in name or "temperature" in name else 0)
            return replace(one, scalars={name: float(f"{value:.2g}")}, slack=WIDER**2)
        return one

    def _sizes(self) -> Iterator[Neighbour]:
        """Most axes change. Those that grow share one limit, which those that shrink raise."""
        around, chance = self._around, self._chance
        largest = max(one.elements for one in (around.own, *chain(*self._axes.values())))
        room = max((largest / max(around.own.elements, 1)) ** chance.random(), 2)
        for axis, ones in chance.sample(list(self._axes.items()), len(self._axes)):
            old = around.size_of(axis)
            sizes = {old, *(around.size_of(axis, one.specs) for one in ones)}
            size = self._between(sizes, math.inf if max(sizes) >= _FAR * old else max(sizes), old * room)
            size -= size % old if size >= 2 * old and any(one.stretch for one in ones) else 0
            if chance.random() < 0.65 and (taken := around.taken(axis, size)):
                room *= old / size
                yield replace(taken, is_guess=any(one.is_guess for one in ones))

    def _between(self, passed: set[int], reach: float, limit: float) -> int:
        """A number in the range of those that passed, and as round as they all are. A constant may be up to `reach`."""
        chance, low, step = self._chance, min(passed), math.gcd(*passed)
        high = max(low, min(max(passed), limit))
        constants = [one for one in self._constants if low <= one <= min(reach, limit)]
        if constants and chance.random() < 0.4:  # A tile's size, a threshold, or the size of a fast path.
            high = min(reach, limit)
            size = chance.choice(constants) * chance.choice((1, 1, 1, 2, 3, 5)) + step * chance.choice((-1, 0, 0, 1))
        else:
            size = round(low * (high / low) ** math.sqrt(chance.random()))
            size -= size % chance.choice([tile for tile in _TILES if tile <= size])
        size = max(low, int(min(size, high)) // step * step)
        return 1 << (size.bit_length() - 1) if len(passed) > 3 and all(one.bit_count() == 1 for one in passed) else size
