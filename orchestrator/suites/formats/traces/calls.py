"""Counts the calls of a trace at the level that a capture sees: the outermost operators that have a kernel."""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.notation import DTYPES, TensorSpec
from orchestrator.operators.permitted import refusal
from orchestrator.suites.formats.columns import FormatError
from orchestrator.suites.formats.traces.arguments import Speller
from orchestrator.suites.formats.traces.events import CallTree, Event, GpuWork
from orchestrator.suites.formats.traces.overloads import Overload, Role, overload_of
from orchestrator.suites.recorder import RecordedCall

log = logging.getLogger(__name__)

_STEP = "ProfilerStep#"
_BACKWARD = "autograd::engine::evaluate_function"
_CAT_ITEM_SIZES = {GpuWork.CAT_1_BYTE: 1, GpuWork.CAT_2_BYTES: 2, GpuWork.CAT_4_BYTES: 4, GpuWork.CAT_8_BYTES: 8}
_ON_HOST = "they ran on the CPU, copied from it or only allocated, and the GPU's calls are kept"
_UNKNOWN = (
    "the trace has no schema for them, and none of this PyTorch fits; the operators that they call are kept. "
    "An execution trace has the schemas of custom operators"
)


class _Traced(NamedTuple):
    """Nodes that are equal in all of this are the same call."""

    event: int
    work: int
    list_dtypes: tuple[str, ...]
    caller: str


def counted(tree: CallTree, file: Path) -> Counter[RecordedCall]:
    """The calls, for one step if all steps are alike. It logs what was left out and what was assumed."""
    _require_shapes(tree)
    walk = _Walk(tree)
    calls: Counter[RecordedCall] = Counter()
    left_out: dict[str, Counter[str]] = defaultdict(Counter, {_UNKNOWN: walk.unknown} if walk.unknown else {})
    assumed: dict[str, Counter[str]] = defaultdict(Counter)
    kept_ns = 0
    for traced, count in walk.counts.items():
        overload, event, work = walk.overloads[traced.event], tree.events[traced.event], GpuWork(traced.work)
        speller = Speller(overload, event, work, traced.list_dtypes, tree.rounds_floats, traced.caller)
        try:
            if why := refusal(overload.name) or (walk.uses_gpu and not _ran_on_gpu(overload, work) and _ON_HOST):
                raise ValueError(why)
            calls[RecordedCall(_name_in_a_capture(overload.name, traced.caller), speller.spelled())] += count
        except ValueError as error:
            left_out[str(error)][overload.name] += count
            continue
        kept_ns += walk.gpu_ns[traced]
        for assumption in speller.assumed:
            assumed[assumption][overload.name] += count
    missing = [f"left out {_calls_of(ops)}: {why}" for why, ops in left_out.items()]
    if not calls:
        raise FormatError("; ".join(["the trace has no call that a row can hold", *missing]))
    for note in (*missing, *(f"in {_calls_of(ops)}, {what}" for what, ops in assumed.items())):
        log.warning("%s: %s", file, note)
    _tell_gpu_time(tree, file, kept_ns)
    return _per_step(calls, walk.steps(), file)


def _require_shapes(tree: CallTree) -> None:
    operators = [event for event in tree.events if event.name.count("::") == 1]
    if not operators:
        raise FormatError(
            "the trace has no operator calls. Profile with ProfilerActivity.CPU among the activities, during a "
            "schedule's active steps, and without CUDA graphs"
        )
    if not any(event.inputs for event in operators):
        raise FormatError("the trace has no shapes. Record it with torch.profiler.profile(record_shapes=True)")


class _Walk:
    """Goes down the tree, and counts the first operator with a kernel on each path."""

    def __init__(self, tree: CallTree) -> None:
        self._tree = tree
        self.overloads = [overload_of(event) for event in tree.events]
        self.uses_gpu = tree.gpu_ns_of is not None or any(work & GpuWork.KERNEL for work in tree.work_of)
        self.counts: Counter[_Traced] = Counter()
        self.gpu_ns: Counter[_Traced] = Counter()
        self.unknown: Counter[str] = Counter()
        self._dtypes = _RecentDtypes(tree.events)
        self._work_of, self._gpu_ns_of = _with_descendants(tree)
        self._count_calls()

    def steps(self) -> int:
        """How many of the profiler's steps hold an operator. The last one is often empty."""
        events, event_of = self._tree.events, self._tree.event_of
        has_operator = bytearray(len(event_of) + 1)  # The extra one is the parent of the roots.
        for node in reversed(range(len(event_of))):
            if has_operator[node] or self.overloads[event_of[node]].role is not Role.SCOPE:
                has_operator[self._tree.parent_of[node]] = True
        holding = {event for event, has_one in zip(event_of, has_operator, strict=False) if has_one}
        return sum(events[event].name.startswith(_STEP) for event in holding)

    def _count_calls(self) -> None:
        tree, redispatched = self._tree, self._redispatched()
        is_closed = bytearray(len(tree.event_of) + 1)  # whether the node's children are no calls of the model's
        waiting = -1  # A call is counted after its children, which may tell the dtype of its lists.
        for node, (event, parent) in enumerate(zip(tree.event_of, tree.parent_of, strict=True)):
            if is_closed[parent]:
                is_closed[node] = True
                self._dtypes.see(event)
                continue
            if waiting >= 0:
                self._count(waiting)
            waiting, overload = -1, self.overloads[event]
            self._dtypes.see(event)
            if overload.role is Role.SCOPE or node in redispatched:
                continue
            if overload.role is Role.UNKNOWN:
                self.unknown[overload.name] += 1
            elif overload.role is Role.NO_WORK or tree.work_of[node] & GpuWork.NO_DATA:
                is_closed[node] = True
            elif overload.role is Role.KERNEL or self._has_gpu_kernel(node, overload):
                is_closed[node], waiting = True, node
        if waiting >= 0:
            self._count(waiting)

    def _has_gpu_kernel(self, node: int, overload: Overload) -> bool:
        """A build without CUDA takes an operator for a composite if its only kernel is CUDA's."""
        return bool(self._tree.gpu_ns_of is not None and self._tree.work_of[node] and overload.schema)

    def _count(self, node: int) -> None:
        event, work = self._tree.event_of[node], self._work_of[node]
        parent = self._tree.parent_of[node]
        caller = self.overloads[self._tree.event_of[parent]].name if parent >= 0 else ""
        caller = _BACKWARD if caller.startswith(_BACKWARD) else caller if caller.startswith("aten.") else ""
        traced = _Traced(event, work, self._dtypes.of_lists(event, work), caller)
        self.counts[traced] += 1
        self.gpu_ns[traced] += self._gpu_ns_of[node]

    def _redispatched(self) -> set[int]:
        """The nodes that only pass their call on: from autocast, after its casts, or from a tensor subclass."""
        tree = self._tree
        names = [overload.name for overload in self.overloads]
        is_cast = [name.startswith("aten.to.") or name == "aten.to" for name in names]
        does_more = bytearray(len(tree.event_of))
        repeated: set[int] = set()
        in_python: set[int] = set()
        for event, parent in zip(tree.event_of, tree.parent_of, strict=True):
            if parent < 0 or self.overloads[tree.event_of[parent]].role is not Role.KERNEL:
                continue
            if names[event] in ("PythonSubclass", "PythonDispatchMode"):
                in_python.add(parent)
            elif names[event] == names[tree.event_of[parent]] and parent not in repeated:
                repeated.add(parent)
            elif not is_cast[event]:
                does_more[parent] = True
        return in_python | {node for node in repeated if not does_more[node]}


def _with_descendants(tree: CallTree) -> tuple["array[int]", "array[int]"]:
    """Each node's work and GPU time, with those of the nodes below it."""
    work_of = array("i", tree.work_of)
    if tree.gpu_ns_of is None:  # An execution trace has the devices of each node itself.
        return work_of, array("b", bytes(len(work_of)))
    time_of = array("q", tree.gpu_ns_of)
    for node in reversed(range(len(work_of))):
        if work_of[node] and (parent := tree.parent_of[node]) >= 0:
            work_of[parent] |= work_of[node]
            time_of[parent] += time_of[node]
    return work_of, time_of


class _RecentDtypes:
    """Kineto gives no dtype for the tensors of a list. They most likely have that of the last tensor of their shape."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._lacks_dtypes = [any(map(_untyped, event.inputs or ())) for event in events]
        self._entries = [dict(self._entries_of(event)) for event in events] if any(self._lacks_dtypes) else None
        self._latest: dict[tuple[tuple[int, ...] | None, int], str] = {}  # by shape and item size; None and 0 are any

    def see(self, event: int) -> None:
        if self._entries:
            self._latest.update(self._entries[event])

    def of_lists(self, event: int, work: int) -> tuple[str, ...]:
        """For each input: the dtype of its tensors if it is such a list, and otherwise nothing."""
        if not self._lacks_dtypes[event]:
            return ()
        size = next((size for flag, size in _CAT_ITEM_SIZES.items() if flag.value & work), 0)
        return tuple(self._of_list(_untyped(value), size) for value in self._events[event].inputs or ())

    def _of_list(self, tensors: list[TensorSpec], size: int) -> str:
        votes = Counter(self._latest[one.shape, size] for one in tensors if (one.shape, size) in self._latest)
        if votes:
            return votes.most_common(1)[0][0]
        return self._latest.get((None, size), "") if tensors else ""

    @staticmethod
    def _entries_of(event: Event) -> Iterator[tuple[tuple[tuple[int, ...] | None, int], str]]:
        for one in reversed(event.inputs or ()):  # The first input has the last word.
            if isinstance(one, TensorSpec):
                for size in (0, DTYPES[one.dtype][1]):
                    yield (one.shape, size), one.dtype
                    if one.shape:
                        yield (None, size), one.dtype


def _untyped(value: object) -> list[TensorSpec]:
    items = value if isinstance(value, tuple) else ()
    return [one for one in items if isinstance(one, TensorSpec) and not one.dtype]


def _name_in_a_capture(name: str, caller: str) -> str:
    """Autograd's sums of gradients and the bias of `linear` are added in place, unless a capture observes them."""
    return "aten.add.Tensor" if name == "aten.add_.Tensor" and caller in (_BACKWARD, "aten.linear.default") else name


def _ran_on_gpu(overload: Overload, work: GpuWork) -> bool:
    """As in a capture, an upload does not count, nor does a `copy_` to the CPU."""
    if overload.name in ("aten.copy_.default", "aten._to_copy.default") and work & (GpuWork.UPLOAD | GpuWork.DOWNLOAD):
        return GpuWork.UPLOAD not in work and overload.name == "aten._to_copy.default"
    return bool(work & (GpuWork.KERNEL | GpuWork.DOWNLOAD))


def _calls_of(ops: Counter[str]) -> str:
    names = [name for name, _ in ops.most_common(3)]
    noun = "call" if ops.total() == 1 else "calls"
    others = f" and {len(ops) - len(names)} more" if len(ops) > len(names) else ""
    return f"{ops.total():,} {noun} of {', '.join(names)}{others}"


def _tell_gpu_time(tree: CallTree, file: Path, kept_ns: int) -> None:
    if total_ns := tree.gpu_ns_by_kernel.total():
        share = kept_ns / total_ns
        rest = "The rest is what was left out, and kernels that no operator launched, as in compiled code or a graph"
        if share < 0.99:
            log.warning("%s: its cases hold %.1f%% of its GPU time. %s", file, 100 * share, rest)
        else:
            log.info("%s: its cases hold %.1f%% of its GPU time", file, 100 * share)


def _per_step(calls: Counter[RecordedCall], steps: int, file: Path) -> Counter[RecordedCall]:
    """Rounding would give a call of one step in a hundred the weight of one in every step, so it is never done."""
    if steps <= 1:
        return calls
    if any(count % steps for count in calls.values()):
        log.warning("%s: its %d steps differ, so the counts are their totals, and not those of one step", file, steps)
        return calls
    log.info("%s: the counts are those of one of its %d steps", file, steps)
    return Counter({call: count // steps for call, count in calls.items()})
