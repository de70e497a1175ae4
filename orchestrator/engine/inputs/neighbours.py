"""The shapes and layouts beside those that a caller gives to `check`.

Tensors have no named axes, so dimensions of equal size are taken for one axis. The reference is then called on other
shapes, to see which it takes, and whether such a group holds several axes that share their size by chance.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

import torch

from orchestrator.engine.inputs.dataflow import name_of
from orchestrator.engine.inputs.other_arguments import other_dtypes, other_scalars
from orchestrator.engine.inputs.other_values import other_values
from orchestrator.engine.inputs.reference_probe import Trial
from orchestrator.engine.inputs.trials import WIDER, Axis, Dim, Neighbour, Trials, least_unions
from orchestrator.notation import TensorSpec
from orchestrator.operators import edges, scalars
from orchestrator.operators.call import flatten
from orchestrator.operators.edges import Shape
from orchestrator.operators.families import family
from orchestrator.operators.operator import Kernel

_CHECKS_SHAPES = ("matmul", "pointwise")  # Other aten kernels may read past a tensor that does not match the rest.
_MAKERS = ("arange", "ones", "full", "new_ones", "new_full")
# An odd multiple of a size is as aligned as that size, and ends in a part of any larger tile. Widths take the last two.
_MULTIPLES = (3, 5, 9, 17, 33, 65)
_LONGEST = 2**16
_TILES = (256, 128, 64, 32, 16)
_CALL_COST = 2000  # A call of an operator takes as long as making this many elements.
_POWERS = [2**power for power in range(2, 13)]  # Kernels are specialised for such sizes, or for ranges up to them.
_OFFSET_BYTES = 256  # Pointers stay as aligned as any kernel needs them.
# An axis stops growing once the reference makes this many operator calls, or they return this many elements.
_MANY_CALLS, _MANY_ELEMENTS = 2000, {"cpu": 2**21, "cuda": 2**27}


class Neighbourhood(Trials):
    @property
    def is_fused(self) -> bool:
        return self.op.startswith("function.")

    @property
    def is_function(self) -> bool:
        """It may call a single operator. A kernel for it is still given more than sizes and layouts beside its own."""
        return self.is_fused or not self.is_operator

    @property
    def _checks_shapes(self) -> bool:
        return not self.op.startswith("aten.") or family(self.op) in _CHECKS_SHAPES

    def find(self, candidate: Kernel, is_interpreted: bool, is_strict: bool) -> list[list[Neighbour]]:
        """Lists of alternatives. Where a kernel declines one, the next takes its place."""
        own, is_fixed = self.tried(self.own), edges.has_fixed_layout(self.op)
        if own is None or (is_fixed and ("backward" in self.op or "_cudnn_rnn" in self.op)):
            return []  # Their saved buffers belong to one exact configuration.
        for group in self.groups() if self.is_fused else ():
            self._find_tile_counts(group)
        found = [sizes for group in self.groups() for sizes in self._other_sizes(group, own)]
        # A wrong stride shows on any values. A gradient that is one number may cancel, and leave only noise.
        brief = partial(self.described, slack=WIDER, is_brief=True)
        for at, kind, spec in () if is_fixed else edges.other_layouts(self.specs, self.written, self.is_fused):
            found.append([brief((*self.specs[:at], spec, *self.specs[at + 1 :]), layout=(at, kind))])
        for changed in edges.broadcasts(self.specs, self.written) if self._checks_shapes else ():
            spec = changed[min(changed)]
            names = " and ".join(f"{self.names[at]} {list(self.specs[at].shape)}" for at in changed)
            specs = tuple(changed.get(at, spec) for at, spec in enumerate(self.specs))
            neighbour = Neighbour(f"{names} broadcast to {list(spec.shape)} and strides {spec.strides}", specs)
            trial = self.tried(neighbour)
            if trial and trial.outputs == own.outputs and self.keeps_integers_valid(neighbour):
                found.append([neighbour])
        for name in edges.gradient_layouts(own.outputs) if self.arguments.backward else ():
            found.append([brief(self.specs, gradient_layout=name)])
        if self.is_function:
            linked = self._linked_axes()
            found += [sizes for axis in linked for sizes in self._beside(axis)]
            others = [*self._other_rank(own), *self._past_slices(own), *other_scalars(self, own, candidate)]
            others += [*self._longer_keys(), self._at_an_offset()]
            others += [brief(self.specs, frozen=name) for name in self.differentiated if len(self.differentiated) > 1]
            others += other_dtypes(self) if is_strict else ()
            others += other_values(self, own) if is_strict and self.is_fused else ()  # An operator has its recipe.
            if not is_interpreted:
                others += [one for axis in self.groups() for one in self._powers_of_two(axis)]
                others += self._longest(self.groups(), own)
            found += [[one] for one in others]
        return found

    def work(self, neighbour: Neighbour) -> int:
        """An estimate of its cost, from the reference's calls. Unlike a time, it is the same in each run."""
        calls = trial.calls if (trial := self.tried(neighbour)) else []
        return neighbour.elements + sum(_CALL_COST + count for _, _, count in calls)

    def _find_tile_counts(self, axis: Axis) -> None:
        """An axis that cannot grow alone may have a scale for each tile, of which the last may be partial."""
        size = self.size_of(axis)
        for tile in _TILES if size >= _TILES[-1] and not self.taken(axis, size + _TILES[0]) else ():
            count = -(-size // tile)
            dims = [
                (at, dim) for at, spec in enumerate(self.specs) for dim, one in enumerate(spec.shape) if one == count
            ]
            for chosen in (one for many in (1, 2, 3) for one in combinations(dims[-6:], many)):
                self.tiles[axis] = frozenset(chosen), tile
                if self.taken(axis, (count + 3) * tile + tile // 2):
                    return
                del self.tiles[axis]

    def _is_quick(self, trial: Trial | None, multiple: float = 1) -> bool:
        if not trial or len(trial.calls) > multiple * _MANY_CALLS:
            return False
        return sum(count for _, _, count in trial.calls) <= multiple * _MANY_ELEMENTS[self.arguments.device.type]

    def _linked_axes(self) -> list[Axis]:
        """Sizes that change only in proportion, as a width does with its packed words, its scales or its half."""
        sizes = {group: self.size_of(group) for group in self.groups()}
        stuck = [group for group, size in sizes.items() if not self.taken(group, size + 1)]
        found: list[Axis] = []
        for chosen in (one for count in (2, 3, 4) for one in combinations(stuck, count)):
            axis = frozenset().union(*chosen)
            if any(other & axis for other in found) or all(self.taken(one, 2 * sizes[one]) for one in chosen):
                continue
            if self.taken(axis, 2 * self.size_of(axis)):
                # A size that has to divide it follows too, so that a group of scales keeps its length.
                free = (one for one in stuck if self.taken(one, 2 * sizes[one]) and not self.taken(one, 7 * sizes[one]))
                found.append(axis.union(*(one for one in free if self.taken(axis | one, 7 * self.size_of(axis | one)))))
        return found

    def _past_slices(self, own: Trial) -> Iterator[Neighbour]:
        """A dimension that the reference slices to its very end grows past that, as a head past its rotary part."""
        for group in self.groups():
            size = self.size_of(group)
            # A number of that size may be the slice's end. One that the reference ignores is a promise to the kernel.
            halved = [self.described(self.specs, scalars={name: size // 2}) for name, one in self.ints if one == size]
            is_promised = any((trial := self.tried(one)) and trial.calls == own.calls for one in halved)
            if size < 2 or own.trace.stops.get(size) != size or len(halved) > 1 or is_promised:
                continue

            def passes_the_slice(axis: Axis, size: int = size) -> bool:
                trial = self.tried(longer := self.resized(axis, 2 * size))
                is_partial = trial and trial.trace.stops.get(size) == 2 * size and 2 * size not in trial.trace.stops
                return bool(is_partial) and self.keeps_integers_valid(longer, ints_too=False)

            axes = least_unions([frozenset([dim]) for dim in sorted(group)], passes_the_slice)
            for axis in axes or filter(passes_the_slice, [group]):
                yield replace(self.resized(axis, 2 * size), is_guess=True, axis=None)

    def _powers_of_two(self, axis: Axis) -> Iterator[Neighbour]:
        """Each that is quick to run, since a kernel may have a variant for each."""
        size = self.size_of(axis)
        powers = [one for one in _POWERS if one < _MULTIPLES[-2] * size]
        for other in powers if self.taken(axis, 2 * size) and not self._partitions(axis) else ():
            taken = self.taken(axis, other) if other < size or self._may_grow_far(axis) else None
            if taken and self.keeps_integers_valid(taken):
                yield replace(taken, slack=WIDER, is_brief=True)
            if other > size and not (taken and self._is_quick(self.tried(taken), 1 / 4)):
                return

    def _at_an_offset(self) -> Neighbour:
        """As the later parts of a split tensor are."""
        specs = tuple(replace(one, offset=one.offset + _OFFSET_BYTES // one.itemsize) for one in self.specs)
        return Neighbour("every tensor at an offset in its storage", specs, slack=WIDER, is_brief=True)

    def _longer_keys(self) -> Iterator[Neighbour]:
        """Two arguments with equal offsets are those of queries and keys, and the keys may be more."""
        if len(self.integers) == 2 and torch.equal(*(self.values[at].long() for at in self.integers)):
            for group in (one for one in self.groups() if len(one) > 1 and self._partitions(one)):
                keys = frozenset(dim for dim in group if dim[0] != min(group)[0] and dim[0] not in self.written)
                specs = self.resized(keys, 3 * self.size_of(group)).specs
                longer = self.described(specs, stretch=((self.integers[1], 3),), is_guess=True)
                yield from [longer] if keys and self.tried(longer) else ()

    def _longest(self, axes: list[Axis], own: Trial) -> Iterator[Neighbour]:
        """Each axis past the limit of a grid or of 16 bits, or as near as is quick, while the others are cut."""
        looped = {at for at in self.integers if own.trace.uses[at].on_host}
        for axis in (one for one in axes if self._may_grow_far(one) and not any(at in looped for at, _ in one)):
            small, last, size = self.own, None, self.size_of(axis)
            for other in axes:
                sizes = (one for one in (4, 8, 16, 32) if one < self.size_of(other) and other != axis)
                cuts = (self.taken(other, one, small) for one in sizes if one > 4 or not self._is_width(other))
                small = next((one for one in cuts if one and self.keeps_integers_valid(one)), small)
            for multiple in (2**power + 1 for power in range(3, 17) if size * 2 ** (power - 1) < _LONGEST):
                taken = self.taken(axis, size * multiple, small)
                if not (taken and self.keeps_integers_valid(taken)):
                    break
                last = taken if multiple > _MULTIPLES[-3] else None
                if not self._is_quick(self.tried(taken)):
                    break
            yield from [replace(last, slack=WIDER, is_brief=True, is_longest=True)] if last else ()

    def _may_grow_far(self, axis: Axis) -> bool:
        return self.is_function and not any((domain := self.domains[at]) and domain.fixed for at, _ in axis)

    def _is_width(self, axis: Axis) -> bool:
        return any(dim == len(self.specs[at].shape) - 1 > 0 for at, dim in axis)

    def _other_sizes(self, group: Axis, own: Trial) -> Iterator[list[Neighbour]]:
        yield from self._beside(group)
        can_split = self._checks_shapes and self.size_of(group) > 1 and len(group) > 1
        for axis, may_shrink in self._axes_within(group, own).items() if can_split else ():
            yield from ([replace(one, is_guess=True) for one in sizes] for sizes in self._beside(axis, may_shrink))

    def _axes_within(self, group: Axis, own: Trial) -> dict[Axis, bool]:
        """Each with whether it may shrink. A reference may take sizes that its author means to be equal, so a group is
        split only on evidence.
        """
        size = self.size_of(group)
        twice = {(at, dim) for at, dim in group if self.specs[at].shape.count(size) > 1}
        steps = [self.taken(group, size + by) for by in (1, -1)]
        is_stuck = not all(one and self.keeps_integers_valid(one) for one in steps)

        def shows_in_outputs(axis: Axis, only_if_twice: bool) -> bool:
            trial = self.tried(self.resized(axis, size + 1)) or own
            pairs = zip(own.outputs, trial.outputs, strict=False)
            return any(old != new and old.count(size) > only_if_twice for old, new in pairs)

        def is_written_for(axis: Axis) -> bool:
            """Whether the reference makes ranges or masks of both sizes, as for queries and keys."""
            for other in (size - 1, size + 1):
                calls = (self.tried(self.resized(axis, other)) or own).calls
                made = flatten([plain for op, plain, _ in calls if name_of(op) in _MAKERS])
                if other > 1 and size in made and other in made:
                    return True
            return False

        # Queries, keys and values stay alike at first.
        alike: dict[tuple[int, int], set[Dim]] = {}
        for at, dim in sorted(group):
            alike.setdefault((len(self.specs[at].shape), dim), set()).add((at, dim))
        is_free = partial(self._is_free, size=size)
        found = least_unions(list(map(frozenset, alike.values())), is_free)
        are_evident = all(axis & twice or shows_in_outputs(axis, True) for axis in found)
        if not (is_stuck or (are_evident and frozenset().union(*found) == group)):
            found = []
        are_square, axes = not found and len({at for at, _ in twice}) > 1, dict.fromkeys(found, True)
        for whole in found or [group]:
            singles = [frozenset([dim]) for dim in sorted(whole)]
            for axis in least_unions(singles, is_free):
                # A kernel that takes this size from the first tensor shows that by its result's shape, and reads
                # nothing out of bounds as long as the size only grows.
                if are_square or (min(whole) not in axis and shows_in_outputs(axis, False)):
                    axes[axis] = are_square
            axes |= dict.fromkeys(least_unions(singles, is_written_for), True)
            # Only on purpose does a reference take any multiple of a size and nothing between, as of heads under GQA.
            if self.taken(singles[0], 3 * size) and not self.taken(singles[0], 3 * size + 1):
                axes[singles[0]] = True
        return axes

    def _beside(self, axis: Axis, may_shrink: bool = True) -> Iterator[list[Neighbour]]:
        size = self.size_of(axis)
        least, below, above = edges.sizes_beside(size)
        # Any size broadcasts with 1, so the reference has to take the same step from the given size too.
        least = [step for step in least if self.taken(axis, size + step) or self.taken(axis, max(size - step, 2))]
        smaller = [least, [one for one in below if one > 1]] if may_shrink else []
        for sizes in (*smaller, above, far := self._far_above(axis, size)):
            taken = filter(None, (self.taken(axis, one) for one in sizes))
            if valid := list(filter(self.keeps_integers_valid, taken)):
                yield [replace(one, slack=WIDER) for one in valid] if sizes is far else valid

    def _far_above(self, axis: Axis, size: int) -> list[int]:
        """Many times the size, where a loop over tiles, splits or a group's heads has more than one turn."""
        if not (self._may_grow_far(axis) and self.taken(axis, 2 * size)):
            return []
        reached, last = 1, self.tried(self.own)
        for multiple in _MULTIPLES if self._is_width(axis) else _MULTIPLES[:-2]:
            if not self._is_quick(last):
                break
            taken = self.taken(axis, size * multiple)
            reached, last = (multiple, self.tried(taken)) if taken else (reached, None)
        if reached == 1:  # It may have to divide another size, as a number of groups does.
            return [4 * size] if last is None else []
        return [size * multiple for multiple in (reached, reached - 1, 2)]

    def _other_rank(self, own: Trial) -> list[Neighbour]:
        """[tokens, hidden] as [batch, sequence, hidden], or the reverse, if the reference gives the same numbers."""
        if not self.specs or len(first := self.specs[0].shape) not in (2, 3):
            return []
        old, rows = first[:-1], math.prod(first[:-1])
        batch = next((one for one in (2, 3, 5) if rows % one == 0 and one < rows), 1)
        new = (rows,) if len(old) > 1 else (batch, rows // batch)
        places = [at for at, spec in enumerate(self.specs) if spec.shape[: len(old)] == old]

        def reshaped(chosen: list[int], leading: Shape) -> Neighbour:
            specs = list(self.specs)
            for at in chosen:
                specs[at] = TensorSpec((*leading, *specs[at].shape[len(old) :]), specs[at].dtype)
            return self.described(tuple(specs))

        for chosen in (places, places[:1]):  # A weight may have as many rows by chance.
            trial = self.tried(neighbour := reshaped(chosen, new))
            shows_rank = trial and trial.outputs != own.outputs and len(trial.outputs) == len(own.outputs)
            if trial and shows_rank and all(map(_are_close, trial.norms, own.norms)):
                # Sequences of one token show whether the kernel takes the last dimension for the width at all.
                return [replace(neighbour, is_guess=True, easier=reshaped(chosen, (rows, 1)) if new[1:] else None)]
        return []

    def taken(self, axis: Axis, size: int, beside: Neighbour | None = None) -> Neighbour | None:
        """The call at this size, if the reference takes it. Python ints change with it only if they have to."""
        plain, old = self.resized(axis, size), self.size_of(axis)
        stated = {self.specs[at].shape[dim] for at, dim in axis} - {1}
        numbers = {one: one * size // old for _, one in self.ints if one in stated}
        has_odd_tile = any(
            scalars.TILE_NAME.search(name) and numbers.get(one, 1).bit_count() > 1 for name, one in self.ints
        )
        options = [plain]
        if self.is_fused and size >= 2 * old and (places := self._partitions(axis)):
            options = [] if beside else [replace(plain, stretch=tuple((at, size // old) for at in places))]
        elif numbers and not has_odd_tile:
            options.append(self.described(plain.specs, numbers=tuple(numbers.items()), axis=axis))
        found = (self.combined(beside, one) if beside else one for one in options if size != old)
        return next((one for one in found if one and self.tried(one)), None)

    def _partitions(self, axis: Axis) -> list[int]:
        """The offsets or counts that cover it, if there is no other integer that could follow from them."""
        if not all(scalars.WINDOW.search(name) for name, _ in self.ints):
            return []
        vectors = [at for at in self.integers if self.values[at].dim() == 1 and len(self.values[at]) > 1]
        totals = {at: int(self.values[at][-1] if self.is_offsets(at) else self.values[at].sum()) for at in vectors}
        found = [at for at in vectors if totals[at] == self.size_of(axis) and all(at != other for other, _ in axis)]
        return found if found == self.integers else []

    def _is_free(self, axis: Axis, size: int) -> bool:
        """It has to both grow and shrink, since a tensor that is too long often goes unnoticed."""
        return all(self.taken(axis, size + by) for by in (1, -1))


_are_close = partial(math.isclose, rel_tol=1e-3)
