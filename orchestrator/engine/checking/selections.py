"""Runs a reference with other choices among tied scores, so that a kernel may break ties in its own way."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.checking.error_bound import EAGER_MULTIPLE
from orchestrator.engine.checking.reruns import Reruns, Results
from orchestrator.operators.aten import aten_operator
from orchestrator.operators.call import Call
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, base_name

SELECTIONS = {"topk", "sort", "max", "min", "argmax", "argmin"}
_F32_NOISE = 64 * 2.0**-23  # Of a row's largest score: how far apart two ways of computing it in f32 may lie.
_MANY_RESULTS, _DISTINCT = 4, 1e-3  # The second is a share of the most that other choices have changed a row.
_RANDOM_CHOICES = 36  # A tie among three is then missed in one row of a million.
_MAX_TURNS = 512  # More than a router has experts. Each takes a run of the reference.
_SHUFFLES = (0.0, 0.5, 0.15)  # How far random choices move the scores, in turn, as shares of a tie's width.


@dataclass(frozen=True)
class Selection:
    """One selection that the reference made. In both tensors, the dimension that it selects along is the last."""

    place: int  # Among the reference's selections.
    scores: Tensor
    indices: Tensor
    largest: bool
    is_ordered: bool  # Whether the indices must come in the order of their scores.

    def corresponding(self, others: Sequence["Selection"]) -> "Selection | None":
        """The same selection in another run. Shapes that depend on an earlier choice may leave none."""
        other = others[self.place] if self.place < len(others) else None
        is_alike = other and (other.scores.shape, other.indices.shape) == (self.scores.shape, self.indices.shape)
        return other if is_alike else None


Chooser = Callable[[Selection], Tensor]  # It gives the indices to use.


class Ties:
    """For one set of inputs. The kernel's integer outputs, in `actual`, may say what it chose."""

    def __init__(self, reruns: Reruns, actual: Results) -> None:
        self._reruns, self._indices = reruns, [one for one in actual.values() if not one.is_floating_point()]
        self._widths: dict[int, Tensor] = {}

    @cached_property
    def _eager(self) -> list[Selection]:
        return self._choices(lambda selection: selection.indices, Reruns.again)

    def as_eager(self, compute: Callable[[Call], Any], call: Call) -> Any:
        """Makes a call with eager's choices, so that the two differ by their rounding alone."""
        return _Choosing(partial(_as_before, self._eager)).run(compute, call)

    def usual_results(self, dtype: torch.dtype) -> Iterator[Results]:
        """Wide results where the lowest or the highest index wins, among exact scores and among eager's."""
        for wide in self._choices(partial(_as_before, self._eager), lambda reruns: reruns.wide(dtype)):
            if (eager := wide.corresponding(self._eager)) and wide.scores.is_floating_point():
                error, largest = (_largest_finite(one) for one in (wide.scores - eager.scores, wide.scores))
                self._widths[wide.place] = EAGER_MULTIPLE * error + _F32_NOISE * largest
        for lowest_wins in (True, False):
            choose = partial(_by_position, lowest_wins)
            yield self._result(choose, dtype)
            yield self._result(partial(_as_before, self._choices(choose, Reruns.again)), dtype)

    def random_results(self, dtype: torch.dtype) -> Iterator[Results]:
        """Call it after `usual_results`."""
        for seed, share in zip(range(_RANDOM_CHOICES), itertools.cycle(_SHUFFLES)):
            yield self._result(partial(self._at_random, seed, share), dtype)

    def extreme_results(self, dtype: torch.dtype) -> Iterator[Results]:
        """Each index in turn wins all its ties, and the one before it loses all. That gives the least and the most of
        a count for any index, or any run of indices. Call it after `usual_results`.
        """
        count = min(max((selection.scores.shape[-1] for selection in self._eager), default=0), _MAX_TURNS)
        for turn in range(count):
            yield self._result(partial(self._in_turn, turn, count), dtype)

    def may_be_counts(self, eager: Tensor) -> bool:
        """Whether one of eager's outputs has integers for each candidate at most, and is no selection's own indices."""
        if eager.is_floating_point() or any(eager.flatten().long().equal(one.indices.flatten()) for one in self._eager):
            return False
        candidates = (one.scores.shape[-1] for one in self._eager if one.scores.is_floating_point())
        return torch.atleast_1d(eager).shape[-1] <= max(candidates, default=0) + 1  # Offsets have one more.

    def _choices(self, choose: Chooser, run: Callable[[Reruns], Results]) -> list[Selection]:
        run(self._reruns.within((choosing := _Choosing(choose)).run))
        return choosing.made

    def _result(self, choose: Chooser, dtype: torch.dtype) -> Results:
        def as_the_kernel(selection: Selection) -> Tensor:
            chosen = choose(selection)
            for output in self._indices:
                if output.numel() == chosen.numel():
                    theirs = output.reshape(chosen.shape).long()
                    chosen = theirs.where(_is_right_choice(selection, theirs, self._width(selection)), chosen)
            return chosen

        return self._reruns.within(_Choosing(as_the_kernel).run).wide(dtype)

    def _width(self, selection: Selection) -> Tensor | float:
        """For each row, how near two scores must be to count as tied."""
        return self._widths.get(selection.place, 0.0) if selection.corresponding(self._eager) else 0.0

    def _at_random(self, seed: int, share: float, selection: Selection) -> Tensor:
        """For an odd seed, each row ranks equal scores in an order of its own."""
        scores = selection.scores
        generator = torch.Generator(scores.device).manual_seed(seed << 16 | selection.place)
        draw = partial(torch.rand, generator=generator, device=scores.device)
        order = draw(scores.shape if seed % 2 else scores.shape[-1:]).argsort()
        return _best(selection, self._moved(selection, (2 * draw(scores.shape) - 1) * share), order)

    def _in_turn(self, turn: int, turns: int, selection: Selection) -> Tensor:
        length = selection.scores.shape[-1]
        order = torch.arange(length, device=selection.scores.device).roll(-(turn * length // turns))
        favour = (order.argsort() == 0).float() - (order.argsort() == length - 1).float()
        return _best(selection, self._moved(selection, favour if selection.largest else -favour), order)

    def _moved(self, selection: Selection, shares: Tensor) -> Tensor:
        """The scores, each moved by its share of a tie's width."""
        scores = selection.scores
        return scores + shares * self._width(selection) if scores.is_floating_point() else scores


class _Choosing(OperatorObserver):
    """Each `topk`, `sort`, `argmax` and the like takes its indices from `choose`, except a stable sort of integers."""

    def __init__(self, choose: Chooser) -> None:
        super().__init__()
        self._choose, self.made = choose, list[Selection]()

    def run(self, compute: Callable[[Call], Any], call: Call) -> Any:
        with self:
            return compute(call)

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name = op(*args, **kwargs), base_name(op)
        if name not in SELECTIONS:
            return result
        call = Call(aten_operator(op), list(args), dict(kwargs))
        scores, dim = call["self"], call.get("dim")
        groups_in_order = call.get("stable") and not scores.is_floating_point()
        if dim is None or groups_in_order or not (scores.dim() and scores.numel()):
            return result
        values, indices = (None, result) if name.startswith("arg") else result
        indices = indices if indices.dim() == scores.dim() else indices.unsqueeze(dim)
        largest = bool(name.endswith("max") or call.get("largest") or call.get("descending"))
        rows = scores.movedim(dim, -1).clone(), indices.movedim(dim, -1)
        found = Selection(len(self.made), *rows, largest, is_ordered=call.get("sorted") is not False)
        self.made.append(replace(found, indices=self._choose(found).clone()))
        found.indices.copy_(self.made[-1].indices)
        if values is not None:
            values.copy_(scores.gather(dim, indices).view_as(values))
        return result


def _as_before(earlier: Sequence[Selection], selection: Selection) -> Tensor:
    return (selection.corresponding(earlier) or selection).indices


def _by_position(lowest_wins: bool, selection: Selection) -> Tensor:
    order = torch.arange(selection.scores.shape[-1], device=selection.scores.device)
    return _best(selection, selection.scores, order if lowest_wins else order.flip(0))


def _best(selection: Selection, scores: Tensor, order: Tensor) -> Tensor:
    """Among equal scores, the one that comes first in `order` wins."""
    order = order.expand(scores.shape)
    ranked = scores.gather(-1, order).argsort(stable=True, dim=-1, descending=selection.largest)
    return order.gather(-1, ranked[..., : selection.indices.shape[-1]])


def _is_right_choice(selection: Selection, indices: Tensor, width: Tensor | float) -> Tensor:
    """For each row: whether the indices are distinct, in range, and point at scores as good as the selection's own."""
    inside = indices.clamp(0, selection.scores.shape[-1] - 1)
    got, best = (selection.scores.gather(-1, one).double() for one in (inside, selection.indices))
    if not selection.is_ordered:
        got, best = got.sort().values, best.sort().values
    is_as_good = (got == best) | ((got - best).abs() <= width) | (got.isnan() & best.isnan())
    is_distinct = (inside.sort().values.diff() > 0).all(-1, keepdim=True)
    return (is_as_good & (inside == indices)).all(-1, keepdim=True) & is_distinct


def _largest_finite(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0.0, 0.0).amax(-1, keepdim=True)


class NearestRows:
    """Puts together the result that an output is held to: each row comes from the choices that give the nearest one.

    A row runs along the last dimension. The rows of a vector are its elements, unless it holds counts.
    """

    def __init__(self, got: Tensor, as_eager: Tensor, holds_counts: bool) -> None:
        self._shape, self._length = got.shape, got.shape[-1] if got.dim() > (0 if holds_counts else 1) else 1
        self._got, self._first = self._rows(got), self._rows(as_eager)
        self._nearest, self._farthest = self._first, _distance(self._first, self._first)
        self._fingerprints: list[Tensor] = []
        self._counts = _CountRange(self._first) if holds_counts else None

    def add(self, result: Tensor) -> Tensor:
        rows = self._rows(result)
        self._nearest = rows.where(_distance(self._got, rows) < _distance(self._got, self._nearest), self._nearest)
        self._farthest = self._farthest.maximum(_distance(rows, self._first))
        # A row that hangs on many ties has too many results to try. It has only to lie among those that were.
        if self._counts:
            self._counts.add(rows)
            among = self._counts.fitting(self._got, self._nearest)
        elif rows.is_floating_point():
            among = self._got.to(rows.dtype).where(_distance(self._got, self._nearest) <= self._farthest, self._nearest)
        else:
            return self._nearest.view(self._shape)
        weights = torch.linspace(1, 2, self._length, dtype=torch.float64, device=rows.device)
        self._fingerprints.append(rows.double().nan_to_num(0.0, 0.0, 0.0) @ weights)
        steps = torch.stack(self._fingerprints, 1).sort().values.diff()
        has_many = (steps > (0 if self._counts else _DISTINCT * self._farthest)).sum(1, keepdim=True) >= _MANY_RESULTS
        return among.where(has_many, self._nearest).view(self._shape)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, self._length)


class _CountRange:
    """What rows of integers have had in common under all the choices so far."""

    def __init__(self, first: Tensor) -> None:
        self._first = self._low = self._high = first.long()
        self._step = torch.zeros_like(self._first)  # Such as the size of the blocks that a count is padded to.
        self._keeps_total = torch.ones_like(self._first[:, :1], dtype=torch.bool)

    def add(self, rows: Tensor) -> None:
        change = rows.long() - self._first
        self._low, self._high = self._low.minimum(rows.long()), self._high.maximum(rows.long())
        self._step = self._step.gcd(change)
        self._keeps_total &= change.sum(1, keepdim=True) == 0

    def fitting(self, got: Tensor, otherwise: Tensor) -> Tensor:
        """`got` where it has all that too. A row whose only fault is its total is replaced as a whole."""
        change = got.long() - self._first
        margin = (self._high - self._low) // 2  # After a choice among groups, the extremes may not have been tried.
        fits = (self._low - margin <= got) & (got <= self._high + margin) & (change % self._step.clamp(min=1) == 0)
        has_other_total = self._keeps_total & (change.sum(1, keepdim=True) != 0)
        return got.where(fits & ~(has_other_total & fits.all(1, keepdim=True)), otherwise)


def _distance(first: Tensor, second: Tensor) -> Tensor:
    gaps = (first.double() - second.double()).abs_().nan_to_num_(1e300, 1e300)
    return gaps.masked_fill_((first == second) | (first.isnan() & second.isnan()), 0).sum(1, keepdim=True)
