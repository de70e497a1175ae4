"""Follows a reference's inputs through one call, to see what it does with the integers among them.

Each index is checked before its operator runs, since on a GPU one that is out of range would end the process. So the
same call also tries out new values safely.
"""

import math
import operator
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.dataflow import StorageTable, by_name, name_of
from orchestrator.engine.inputs.floats.domains import MASKED
from orchestrator.engine.inputs.index_check import checked_indices
from orchestrator.engine.inputs.integers.conditions import ConditionMonitor, Site, uncompiled
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.families import ALLOCATORS
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload

_COPIES = {"_to_copy", "clone", "_unsafe_view", "repeat"}
# The first result of these holds values of their first argument.
_SELECTIONS = {"index", "index_select", "gather", "masked_select", "masked_fill", "clamp", "clamp_min", "clamp_max"}
_SELECTIONS |= {"sort", "_unique2", "unique_consecutive", "flip", "constant_pad_nd"}
_PARTITIONS = {"cumsum", "repeat_interleave", "searchsorted", "bucketize"}
_SCATTERS = ("scatter", "index_put", "_index_put", "index_add", "index_copy", "index_reduce")
_INDEX_ARGUMENTS = re.compile("index|indices|target|offs|length|seq_[qk]|seqlen|seqused|sorter|batch_sizes")
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FINITE_MASKED_ROW = ("a row of stand-ins for -inf",)
_EMPTY_SOFTMAX = ("softmax of nothing",)
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


@dataclass
class IntegerUse:
    """What the reference did with one input."""

    is_integer: bool = False  # And not bool.
    is_read: bool = False
    is_written: bool = False
    on_host: bool = False  # Its values became Python numbers.
    is_index: bool = False  # It, or arithmetic on it, picks elements.
    is_length: bool = False  # It is compared with a range of positions.
    partitions: bool = False  # It is summed up, searched, or gives repeats.
    size: int | None = None  # Of the smallest dimension that it indexes as it is.
    limit: int | None = None  # The largest value that fits, where it indexes after some arithmetic.
    are_tokens: bool = False  # It is looked up in a vocabulary, so that any value may repeat.
    picks_columns: bool = False  # It indexes a last dimension, as it would that of logits.
    capacity: int | None = None  # The largest length that those positions allow.
    equals: set[int] = field(default_factory=set)  # The constants that it is tested to equal.
    thresholds: set[int] = field(default_factory=set)  # Each t for which a test tells t - 1 from t.
    indexed: set[int] = field(default_factory=set)  # The inputs that it picks elements of.
    writes: bool = False  # Whether it says where an input is written.
    is_split: bool = False  # It is taken modulo a number, as a slot is by the size of a page.

    @property
    def tests_for_nothing(self) -> bool:
        """Whether it is tested for -1 or 0."""
        return bool(self.equals & {-1, 0} or self.thresholds & {0, 1})


@dataclass
class ReferenceTrace:
    """Inputs go by their places among the call's tensors."""

    uses: defaultdict[int, IntegerUse] = field(default_factory=lambda: defaultdict(IntegerUse))
    stops: dict[int, int] = field(default_factory=dict)  # Where slices end, each with the least size that it cut.
    starts: set[int] = field(default_factory=set)  # Where they begin.
    subscripts: set[int] = field(default_factory=set)  # The Python integers that picked an element.
    # What eager accepts, and a kernel need not agree on: an index that wraps round, a softmax of nothing, a NaN.
    hazards: set[tuple[Any, ...]] = field(default_factory=set)
    masked_rows: int = 0  # Those of its softmaxes that have only -inf, or a stand-in for it.
    has_softmax: bool = False
    updates: bool = False  # Whether it writes an input or a copy of one, or scatters by an input.
    is_opaque: bool = False  # Whether integers went to code whose indices cannot be checked.
    work: int = 0  # Counts the calls of PyTorch, and the elements that they returned.
    constant_conditions: dict[Site, bool] = field(default_factory=dict)
    result: Any = None


def trace(
    call: Call, is_first: bool = False, may_be_opaque: bool = False, spoils_masked_rows: bool = False
) -> ReferenceTrace | None:
    """Runs the reference, which may write the call's tensors. Gives None if it raises or an index is out of range.

    The first call has the user's own values, which may go to code whose indices cannot be checked.
    `spoils_masked_rows` changes a softmax's result in rows that are all masked, to show whether they matter.
    """
    flow = _DataFlow([tensor for _, tensor in call.leaves(Tensor)], is_first or may_be_opaque, spoils_masked_rows)
    monitor = ConditionMonitor({}, (lambda mask: bool(flow.lineages[mask].inputs)) if is_first else None)
    try:
        with uncompiled(), flow, _PythonUses(flow), monitor:
            result = call.run(call.op)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None
    results = [*(tensor for _, tensor in call.leaves(Tensor)), *flatten(result)]
    for at, one in enumerate(results):
        if (_is_float(one) and not (one < math.inf).all()) or (isinstance(one, float) and not one < math.inf):
            flow.found.hazards.add(("not finite", at))
    # Eager gives zeros for no keys by accident. Beside a log-sum-exp of -inf, they are the state that merges expect.
    if _EMPTY_SOFTMAX in flow.found.hazards:
        is_returned = any(one.isneginf().any() for one in filter(_is_float, flatten(result)))
        if is_returned or flow.empty_softmaxes >= {"_softmax", "logsumexp"}:
            flow.found.hazards.remove(_EMPTY_SOFTMAX)
    flow.found.constant_conditions, flow.found.result = monitor.constant, result
    return flow.found


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.dtype in _FLOATS


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@dataclass(frozen=True)
class _Lineage:
    inputs: frozenset[int] = frozenset()  # All that a tensor depends on.
    integers: frozenset[int] = frozenset()  # Those that reach it by integer arithmetic alone.
    same: int | None = None  # The input whose own values it holds.
    copied: int | None = None  # The float input that it is a copy of.


class _DataFlow(torch_compat.OperatorObserver):
    def __init__(self, inputs: list[Tensor], may_be_opaque: bool, spoils_masked_rows: bool) -> None:
        super().__init__()
        self.found, self._may_be_opaque, self._spoils = ReferenceTrace(), may_be_opaque, spoils_masked_rows
        integers = {at: one for at, one in enumerate(inputs) if is_integer(one) and one.numel()}
        self._largest = {at: int(one.max()) for at, one in integers.items()}
        self._may_hold_nothing = {at for at, one in integers.items() if one.min() <= 0}
        self.lineages, self.empty_softmaxes = StorageTable(_Lineage()), set[str]()
        for at, tensor in enumerate(inputs):
            self.found.uses[at].is_integer = is_integer(tensor)
            self.lineages[tensor] = _Lineage(frozenset([at]), frozenset([at] if is_integer(tensor) else []), at)

    def uses(self, value: Any) -> list[IntegerUse]:
        return [self.found.uses[at] for at in self.lineages[value].integers]

    def note_unchecked(self, value: Any) -> None:
        if is_integer(value) and self.lineages[value].inputs:
            self.found.is_opaque = True
            if not self._may_be_opaque:
                raise IndexError("an index cannot be checked")

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.is_view:  # It shares its storage, and so its lineage.
            return op(*args, **kwargs)
        name = name_of(op)
        self._inspect(op, name, by_name(op, args, kwargs), torch_compat.schema_of(op).is_mutable)
        result = op(*args, **kwargs)
        if name in ("_softmax", "_log_softmax", "logsumexp"):
            self._note_softmax(args[0], flatten(args[1])[-1], result)
            self.empty_softmaxes |= set() if args[0].numel() else {name}
        if name in ALLOCATORS and result.dtype in _FLOATS:
            result.fill_(math.nan)  # So that a part of the result that is never written shows.
        if not (name.endswith("_like") or name.startswith("new_") or _tests_finiteness(name, args)):
            self._propagate(op, name, flatten([*args, *kwargs.values()]), flatten(result))
        return result

    def _propagate(self, op: OpOverload, name: str, operands: list[Any], results: list[Any]) -> None:
        lineages = [self.lineages[one] for one in operands]
        inputs = frozenset[int]().union(*(one.inputs for one in lineages))
        for at in inputs if name not in _COPIES else ():
            self.found.uses[at].is_read = True
        for at, result in enumerate(results if inputs else ()):
            lineage = _Lineage(inputs)
            if is_integer(result) and at == 0:
                if name in _COPIES or name in _SELECTIONS:
                    lineage = _Lineage(inputs, lineages[0].integers, lineages[0].same)
                elif torch.Tag.pointwise in op.tags or name in ("floor_divide", "cat", "stack", "copy"):
                    sources = [one for one in lineages if one.integers]
                    same = sources[0].same if name == "where" and len(sources) == 1 else None
                    lineage = _Lineage(inputs, frozenset[int]().union(*(one.integers for one in sources)), same)
            elif operands and result is operands[0]:  # An input that is written stays that input.
                lineage = _Lineage(inputs, same=lineages[0].same)
            elif name in _COPIES:
                lineage = _Lineage(inputs, copied=lineages[0].same)
            self.lineages[result] = lineage

    def _inspect(self, op: OpOverload, name: str, named: dict[str, Any], writes: bool) -> None:
        first = next(iter(named.values()), None)
        lookups = checked_indices(op, named)
        for index, size in lookups:
            ignored = named.get("ignore_index")
            self.note_index(index, size, first, writes, ignored)
            for use in self.uses(index):
                use.are_tokens |= name in ("embedding", "nll_loss_forward", "nll_loss2d_forward")
                use.picks_columns |= "dim" in named and named["dim"] in (-1, named["self"].dim() - 1)
                use.equals |= {ignored} if ignored is not None else set()
        if not lookups:
            risky = [value for key, value in named.items() if _INDEX_ARGUMENTS.search(key) or op.namespace != "aten"]
            for value in flatten(risky):
                self.note_unchecked(value)
        if writes and (written := self.lineages[named.get("out", first)].same) is not None:
            self.found.uses[written].is_written = True
        target = self.lineages[named.get("out", first)]
        self.found.updates |= writes and (target.same, target.copied) != (None, None)
        self.found.updates |= bool(lookups) and name.startswith(_SCATTERS)
        if lookups and _writes_twice(name, named, [index for index, _ in lookups]):
            self.found.hazards.add(("written twice", name))
        if name in COMPARISONS:
            self._note_comparison(name, named["self"], named["other"])
            self._note_comparison(_MIRRORED.get(name, name), named["other"], named["self"])
        for use in self.uses(named.get("offsets", named.get("boundaries", first))):
            use.partitions |= name in _PARTITIONS or "offsets" in named
            use.is_split |= name == "remainder" and self.lineages[first].same is not None
            use.on_host |= name == "_local_scalar_dense"
            use.is_index |= name in ("bincount", "sort", "_unique2")
            if name == "bincount" and named.get("minlength") and self.lineages[first].same is not None:
                use.size = min(use.size or named["minlength"], named["minlength"])

    def note_index(self, index: Tensor, size: int, source: Any, writes: bool, ignored: int | None = None) -> None:
        live = index if ignored is None else index[index != ignored]
        if live.numel():
            low, high = int(live.min()), int(live.max())
            if len(sources := self.lineages[index].integers) == 1:
                use, limit = self.found.uses[min(sources)], self._largest.get(min(sources), 0) + size - 1 - high
                use.limit = min(use.limit or limit, limit)
            sentinels = self.lineages[index].integers & self._may_hold_nothing
            if low < 0 and sentinels and not writes:
                self.found.hazards |= {("sentinel wraps", at) for at in sentinels}
            elif low < 0:
                self.found.hazards.add(("negative index", size))
        table = self.lineages[source]
        indexed = table.copied if table.same is None and not writes else table.same
        for use in self.uses(index):
            use.is_index = True
            use.indexed |= set() if indexed is None else {indexed}
            use.writes |= writes and indexed is not None
            if self.lineages[index].same is not None:
                use.size = min(use.size or size, size)

    def _note_comparison(self, name: str, value: Any, other: Any) -> None:
        is_unchanged = self.lineages[value].same is not None
        if self.lineages[other].inputs or not (is_integer(other) or type(other) is int):
            return
        for use in self.uses(value):
            constants = other.unique().tolist() if isinstance(other, Tensor) else [other]
            if name in ("eq", "ne"):
                use.equals |= set(constants if is_unchanged else ())
            elif len(constants) > 1:
                use.is_length = True
                if is_unchanged:
                    capacity = constants[-1] + (name in ("gt", "le"))
                    use.capacity = min(use.capacity or capacity, capacity)
            elif is_unchanged:
                use.thresholds |= {constant + (name in ("gt", "le")) for constant in constants}

    def _note_softmax(self, scores: Tensor, dim: int, result: Tensor) -> None:
        """A row of -inf needs no note: its NaN reaches the result, unless the reference says what it should be."""
        self.found.has_softmax = True
        if scores.numel():
            top = scores.amax(dim, keepdim=result.dim() == scores.dim())
            is_masked = top <= MASKED * 0.9
            self.found.masked_rows += int(is_masked.sum())
            if (is_masked & (top > -math.inf)).any():
                self.found.hazards.add(FINITE_MASKED_ROW)
                if self._spoils:
                    result += is_masked if is_masked.dim() == result.dim() else 1
        elif scores.shape.count(0) == 1 and not scores.shape[dim]:
            self.found.hazards.add(_EMPTY_SOFTMAX)


def _writes_twice(name: str, named: dict[str, Any], indices: list[Tensor]) -> bool:
    """Which of two plain writes of different values to one place comes last is not defined."""
    if name == "scatter" and "src" in named and "reduce" not in named and indices[0].dim():
        dim, (places, order) = named["dim"], indices[0].sort(named["dim"])
        written = named["src"].gather(dim, order)
        return bool(((places.diff(dim=dim) == 0) & (written.diff(dim=dim) != 0)).any())
    if name not in ("index_put", "_index_put_impl", "index_copy") or named.get("accumulate"):
        return False
    if name != "index_copy" and not named["values"].dim():
        return False
    places = torch.stack([one.flatten().to(indices[0].device) for one in torch.broadcast_tensors(*indices)], 1)
    return len(places) > 1 and len(places.unique(dim=0)) < len(places)


def _tests_finiteness(name: str, args: Any) -> bool:
    """Such a test guards against values that may never arise, so it does not count as depending on the inputs."""
    if name in COMPARISONS:
        return args[0] is args[1] or (isinstance(args[1], float) and math.isinf(args[1]))
    return name in ("isnan", "isinf", "isposinf", "isneginf")


class _PythonUses(torch.overrides.TorchFunctionMode):
    """Sees what never reaches the dispatcher: `tolist`, and the numbers in a subscript as they were written."""

    def __init__(self, flow: _DataFlow) -> None:
        super().__init__()
        self._flow, self._found = flow, flow.found

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__getitem__", "__setitem__"):
            self._note_subscript(args[0], args[1] if isinstance(args[1], tuple) else (args[1],), name == "__setitem__")
        elif name in ("tolist", "numpy"):
            for at in self._flow.lineages[args[0]].inputs:
                self._found.uses[at].is_read = True
            for use in self._flow.uses(args[0]):
                use.on_host = True
        elif name == "data_ptr":  # It is on its way to a kernel that is not PyTorch's.
            self._flow.note_unchecked(args[0])
        elif name in ("split", "split_with_sizes") and isinstance(sizes := args[-1], list | tuple):
            self._note_stops(torch.tensor(sizes, device="cpu").cumsum(0).tolist(), 0)
        elif name == "arange" and len(args) == 1 and type(args[0]) is int:
            self._note_stops(args, 0)
        elif name == "scaled_dot_product_attention" and len(args) >= 2 and args[0].numel():
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            allowed = mask if mask is None or mask.dtype is torch.bool else mask > MASKED * 0.9
            if not args[1].numel() or (allowed is not None and not allowed.any(-1).all()):
                self._found.hazards.add(_EMPTY_SOFTMAX)
        result = function(*args, **kwargs)
        self._found.work += 1 + (result.numel() if isinstance(result, Tensor) else 0)
        return result

    def _note_stops(self, stops: Any, size: int) -> None:
        """A size of 0 is one that is not known."""
        for stop in stops:
            self._found.stops[stop] = min(filter(None, [size, self._found.stops.get(stop)]), default=0)

    def _note_subscript(self, source: Tensor, items: tuple[Any, ...], writes: bool) -> None:
        def width(item: Any) -> int:
            is_mask = isinstance(item, Tensor) and item.dtype is torch.bool
            return item.dim() if is_mask else int(not (item is None or item is ... or isinstance(item, bool)))

        dim = 0
        for item in items:
            if isinstance(item, slice):
                start, stop = (None if end is None else operator.index(end) for end in (item.start, item.stop))
                self._note_stops([] if stop is None else [stop], source.shape[dim])
                self._found.starts.add(start or 0)
                if min(start or 0, stop or 0) < 0 or (not start and (stop or 0) > source.shape[dim]):
                    self._found.hazards.add(("slice out of range", source.dim(), dim))
            elif type(item) is int:
                self._found.subscripts.add(item)
                if item < 0:
                    self._found.hazards.add(("negative index", source.dim(), dim))
            elif isinstance(item, list) and any(type(one) is int and one < 0 for one in item):
                self._found.hazards.add(("negative index", source.dim(), dim))
            elif is_integer(item) and not item.dim():
                self._flow.note_index(item, source.shape[dim], source, writes)
            dim += source.dim() - sum(map(width, items)) if item is ... else width(item)
