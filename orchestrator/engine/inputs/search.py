"""A seeded random search that follows the single changes of `check(edge=True)`.

A bug often needs several things at once, such as a small batch, a flag, and a width that is a multiple of 64 and not of
128. The changes that passed show what both the reference and the kernel take: which axes there are, how far each goes
and in what steps, and which scalars and layouts. Each sample draws from all of those together, so few are declined.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from orchestrator.engine.inputs.neighbours import Neighbourhood
from orchestrator.engine.inputs.other_values import value_patterns
from orchestrator.engine.inputs.trials import WIDER, Axis, Neighbour
from orchestrator.operators import scalars

_SAMPLES = 112
_WORK_RATIO = 2  # The reference's work on all samples, over its work on the single changes. Samples have fewer rounds.
_TILES = (1, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_FAR = 4  # An axis that passed at this multiple of its size may grow on to the kernel's own constants.


class Search:
    def __init__(self, around: Neighbourhood, passed: list[Neighbour], constants: Collection[int], seed: int) -> None:
        self._around, self._passed, self._chance = around, passed, random.Random(seed)
        self._constants = sorted(constants)
        self._axes: dict[Axis, list[Neighbour]] = defaultdict(list)
        self._kinds: dict[Any, list[Neighbour]] = defaultdict(list)  # Changes of one kind exclude each other.
        ranks = [len(spec.shape) for spec in around.specs]
        for one in passed:
            if one.is_longest or [len(spec.shape) for spec in one.specs] != ranks:
                continue
            if one.axis:
                self._axes[one.axis].append(one)
            elif not one.stretch and (one.values or one.slack <= WIDER):
                fields = one.values, one.layout, one.gradient_layout, one.frozen
                self._kinds[tuple(one.scalars), *map(bool, fields)].append(one)

    def samples(self, with_values: bool, is_interpreted: bool) -> Iterator[Neighbour]:
        """The first has every axis at its least, which may leave a single element."""
        around, chance = self._around, self._chance
        least = [min(ones, key=lambda one: one.elements) for ones in self._axes.values()]
        yield from filter(None, [self._merged([one for one in least if one.elements < around.own.elements], None)])
        patterns = value_patterns(around, chance) if with_values else iter(())
        works = [around.work(one) for one in (around.own, *self._passed) if not one.is_longest]
        budget, largest = _WORK_RATIO * sum(works), max(works)
        for turn in range(_SAMPLES // 8 if is_interpreted else _SAMPLES):
            parts = [*itertools.islice(patterns, turn % 2), *self._other_changes(), *self._sizes()]
            if (sample := self._merged(parts, turn)) and (work := around.work(sample)) <= largest:
                yield sample
                if (budget := budget - work) < 0:
                    return

    def simpler(self, failed: Neighbour) -> Iterator[Neighbour]:
        """The sample without each of its changes, except those that make it smaller."""
        for part in failed.parts if len(failed.parts) > 1 else ():
            if not part.axis or part.elements > self._around.own.elements:
                found = self._merged([one for one in failed.parts if one is not part], failed.turn)
                yield from [found] if found else ()

    def _merged(self, parts: list[Neighbour], turn: int | None) -> Neighbour | None:
        """As many of the changes as the reference takes together. The last ones go first."""
        around = self._around
        while parts:
            mix, kept = around.own, []
            for part in sorted(parts, key=lambda one: bool(one.stretch)):  # Stretched offsets pass for valid.
                both = around.combined(mix, part)
                if both and (not part.axis or around.keeps_integers_valid(both)):
                    mix, kept = both, [*kept, part]
            if kept and around.keeps_integers_valid(mix) and around.tried(mix):
                return replace(mix, parts=tuple(kept), turn=turn)
            parts = parts[:-1]
        return None

    def _other_changes(self) -> Iterator[Neighbour]:
        around, chance = self._around, self._chance
        for ones in chance.sample(list(self._kinds.values()), len(self._kinds)):
            one = chance.choice(ones)
            if chance.random() > (0.4 if one.scalars or one.values else 0.2):
                continue
            name = next(iter(one.scalars)) if len(one.scalars) == 1 else ""
            numbers = [each.scalars.get(name) for each in ones] + [value for key, value in around.ints if key == name]
            counts = {number for number in numbers if type(number) is int and number > 0}
            if (
                len(counts) > 1
                and (scalars.WINDOW.search(name) or scalars.TOP_K.search(name))
                and chance.random() < 0.7
            ):
                one = replace(one, scalars={name: self._between(counts, max(counts))})
            yield one

    def _sizes(self) -> Iterator[Neighbour]:
        """Most axes change. Those that grow share one limit, which those that shrink raise."""
        around, chance = self._around, self._chance
        room = max(one.elements for one in (around.own, *itertools.chain(*self._axes.values()))) / around.own.elements
        changed = frozenset[tuple[int, int]]()
        for axis, ones in chance.sample(list(self._axes.items()), len(self._axes)):
            if axis & changed or chance.random() < 0.35:
                continue
            old = around.size_of(axis)
            sizes = {old, *(around.size_of(axis, one.specs) for one in ones)}
            size = self._between(sizes, old * room if max(sizes) >= _FAR * old else max(sizes), old * room)
            if size >= 2 * old and any(one.stretch for one in ones):
                size -= size % old
            if size != old:
                room, changed = room * old / size, changed | axis
                yield replace(around.at_size(axis, size, ones), is_guess=any(one.is_guess for one in ones))

    def _between(self, passed: set[int], reach: float, limit: float = math.inf) -> int:
        """A number in the range of those that passed, and as round as they all are. A constant may be up to `reach`."""
        chance, low, step = self._chance, min(passed), math.gcd(*passed)
        high = max(low, min(max(passed), limit))
        constants = [one for one in self._constants if low <= one <= reach]
        if constants and chance.random() < 0.4:  # A tile's size, a threshold, or the size of a fast path.
            high = min(reach, limit)
            size = chance.choice(constants) * chance.choice((1, 1, 1, 2, 3, 5)) + step * chance.choice((-1, 0, 0, 1))
        else:
            size = round(math.exp(chance.uniform(math.log(max(low, high / 64)), math.log(high))))
            size = chance.randint(low, size) if chance.random() < 0.25 else size
            size -= size % chance.choice([tile for tile in _TILES if tile <= size])
        size = max(low, int(min(size, high)) // step * step)
        return 1 << (size.bit_length() - 1) if len(passed) > 3 and all(one.bit_count() == 1 for one in passed) else size
