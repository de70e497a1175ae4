"""Which calls of a model `apply` gives to a kernel, and what the model's step then gains. It needs no torch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from orchestrator.analysis.forecast.known_failures import KnownFailures, known_failures
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.operators.families import family
from orchestrator.records import Flag

# Host time that a sweep does not see, in microseconds for each call. These were fitted to the first eight models of
# benchmarks.models.training_steps, on one H100's host.
FRAMEWORK_US = 23.0  # Modules and autograd, around any call of a model.
VIEWS_US = 38.0  # The reshapes and transposes around a matrix product, which a capture leaves out.
# Those two times are multiplied by the host's pace, which differs between models and from one hour to the next.
SLOW_HOST, USUAL_HOST, QUICK_HOST = 1.3, 0.85, 0.45
PYTHON_US = 30.0  # From PyTorch's dispatcher into Python and back, with the cold caches of a real step.
FAST_PATH_US = 1.0  # A call that dispatch/fast_path.cpp knows, and so keeps out of Python.
_LEFT_BY_FAST_PATH = 0.5  # Of a planned kernel's time on the host. The rest is Python, which the fast path skips.

_MAX_SAVED_BY_L2 = 0.1  # In a step, a call may find the last one's output in L2. In a sweep it never does.
_MIN_GAIN = 0.02  # One case's time differs by about this much between two runs.
_HARMLESS = 0.02  # A step that the host holds back may lose this share, since that is only an estimate.
# A check that proves too little, a case that is not the call that the model makes, and a time that shows no gain.
_UNTRUSTED = {Flag.WEAK, Flag.BOUNDS_UNCHECKED, Flag.ADAPTED, Flag.NOISY}
# A kernel cannot draw eager's random numbers, which a seed or a checkpoint relies on, and a view has no work to save.
_UNROUTED_CHECKS = ("random", "view")
_UNCHECKED_OUTPUT = "aten._cudnn_rnn.default"  # Eager's backward reads its reserve, which is in cuDNN's own format.
# Their kernels usually race or use atomics, and can still repeat in a sweep, whose indices may not collide.
_WRITES_BY_INDEX = re.compile("scatter|index_(put|add|copy|reduce)|embedding.*backward")
_COLUMNS = ["case_id", "op", "args", "family", "calls", "flags", "check", "capturable", "repeatable", "speedup"]
_COLUMNS += ["measured_at"]
_COLUMNS += ["reference_us", "candidate_us", "reference_host_us", "candidate_host_us", "reference_call_us", "gpu_name"]


@dataclass(frozen=True)
class CallTimes:
    """Of one call. Without a GPU, all of its time is the host's."""

    device_us: float
    host_us: float | None  # None if the run did not time launches.


@dataclass(frozen=True)
class Offer:
    """A run's kernel for a case that it passed."""

    run_id: str
    case_id: str
    op: str
    args: str
    family: str
    eager: CallTimes
    kernel: CallTimes
    capturable: bool | None
    repeatable: bool | None
    planned: bool = False

    @property
    def is_deterministic(self) -> bool:
        return bool(self.repeatable) and not _WRITES_BY_INDEX.search(self.op)

    def changes(self, graph: bool, fast_path: bool) -> CallTimes:
        """What each routed call adds to the device's time and to the host's."""
        device_us, eager_us = self.kernel.device_us - self.eager.device_us, self.eager.host_us
        if graph or eager_us is None or self.kernel.host_us is None:
            return CallTimes(device_us, 0.0)
        if self.planned and fast_path:  # It then costs no more than eager.
            return CallTimes(device_us, min(_LEFT_BY_FAST_PATH * self.kernel.host_us - eager_us, 0.0))
        return CallTimes(device_us, self.kernel.host_us + PYTHON_US - eager_us)

    def saving_us(self, graph: bool, fast_path: bool) -> float:
        """The time saved by each of many calls, paced by the slower of host and device. Zero unless clear.

        A kernel that is only cheaper to launch saves nothing, since it would slow a busy GPU down.
        """
        host_us, change = 0.0 if graph else self.eager.host_us, self.changes(graph, fast_path)
        if host_us is None or change.device_us > 0 or (graph and self.capturable is False):
            return 0.0
        eager_us = max(self.eager.device_us, host_us)
        kernel_us = max(self.kernel.device_us, host_us + (change.host_us or 0.0))
        return eager_us - kernel_us if kernel_us < (1 - _MIN_GAIN) * eager_us else 0.0


@dataclass(frozen=True)
class CaseUsage:
    """How often a case is called, and what a call takes in eager, if that is known."""

    case_id: str
    op: str
    calls: int
    eager: CallTimes | None = None


@dataclass(frozen=True)
class MeasuredStep:
    """Of a real step in eager."""

    whole_us: float
    host_us: float  # Until it has launched its last kernel.


@dataclass(frozen=True)
class Routing:
    graph: bool
    fast_path: bool
    winners: Mapping[str, Offer]  # By case.

    @cached_property
    def operators(self) -> set[str]:
        return {offer.op for offer in self.winners.values()}

    @property
    def miss_us(self) -> float:
        """What a call of a routed operator pays on its way back to eager."""
        return 0.0 if self.graph else FAST_PATH_US if self.fast_path else PYTHON_US


def times_of(row: Mapping[str, Any], side: str) -> CallTimes:
    """From a row of `measurements`, for `reference` or `candidate`. A call that launches nothing takes 0 there."""
    if not row["gpu_name"]:
        return CallTimes(0.0, row[f"{side}_us"] or 0.0)
    return CallTimes(row[f"{side}_us"] or 0.0, row[f"{side}_host_us"])


def read_offers(
    reader: Reader, runs: Sequence[Run], failures: Mapping[str, KnownFailures] | None = None
) -> tuple[list[Offer], list[CaseUsage]]:
    """The kernels that earned a speedup and are safe to route to, and every case that the runs' suites call.

    `failures` is by run. Without it, only the failures of these runs themselves count.
    """
    offers, usages = [], dict[str, CaseUsage]()
    for run in runs:
        known = failures[run.id] if failures else known_failures(reader, run, runs)
        planned = run.traits.plans_launches
        for row in reader.read("measurements", [run.id], _COLUMNS).to_pylist():
            case_id, op, flags = row["case_id"], row["op"], frozenset(row["flags"] or ())
            eager = times_of(row, "reference") if row["reference_us"] or row["reference_call_us"] else None
            if eager or case_id not in usages:
                usages[case_id] = CaseUsage(case_id, op, row["calls"] or 1, eager)
            trusted = not (flags & _UNTRUSTED or row["check"] in _UNROUTED_CHECKS or op == _UNCHECKED_OUTPUT)
            if eager and row["speedup"] and trusted and not known.rule_out(op, case_id, row["measured_at"]):
                case, kernel = (case_id, op, row["args"], row["family"]), times_of(row, "candidate")
                facts = row["capturable"], row["repeatable"], planned
                offers.append(Offer(run.id, *case, eager, kernel, *facts))
    return offers, list(usages.values())


def choose(offers: Iterable[Offer], usages: Sequence[CaseUsage], graph: bool, fast_path: bool = True) -> Routing:
    """The best kernel for each case, as far as the whole step gains by it. Without a GPU there is no fast path."""
    best: dict[str, Offer] = {}
    for offer in offers:
        fast_path = fast_path and bool(offer.eager.device_us)
        rival = best.get(offer.case_id)
        if offer.saving_us(graph, fast_path) and not (
            rival and _merit(rival, graph, fast_path) >= _merit(offer, graph, fast_path)
        ):
            best[offer.case_id] = offer
    routing = _without_losing_operators(Routing(graph, fast_path, best), usages)
    if graph:
        return routing
    routing = _without_losing_operators(_within_the_hosts_slack(routing, usages), usages)
    return routing if (forecast(usages, routing) or 1.0) > 1 - _HARMLESS else replace(routing, winners={})


def forecast(
    step: Sequence[CaseUsage], routing: Routing, pace: float = SLOW_HOST, whole_us: float = 0.0
) -> float | None:
    """The speedup of a step that makes these calls. Calls whose time is unknown are left out, so ask only if few are.

    In a graph, a step may be known to take `whole_us` in eager. What differs from its calls' sum holds for both sides.
    """
    if not routing.graph and any(usage.eager and usage.eager.host_us is None for usage in step):
        return None
    before, after = (_totals(step, chosen, pace) for chosen in (replace(routing, winners={}), routing))
    if routing.graph:
        rest_us = max(whole_us - before[0], -_MAX_SAVED_BY_L2 * after[0]) if whole_us else 0.0
        return (before[0] + rest_us) / (after[0] + rest_us) if before[0] else None
    return _overlapped(*before) / _overlapped(*after) if max(before) else None


def _overlapped(device_us: float, host_us: float) -> float:
    """The host runs ahead of the GPU, so a step takes as long as the slower of the two needs for all of it.

    Where they are level, each waits for the other in some part of the step, which then takes 9% longer.
    """
    return (device_us**8 + host_us**8) ** (1 / 8)


def pace_of(step: Sequence[CaseUsage], measured: MeasuredStep) -> float:
    """The pace for `forecast` that gives an eager step its measured time on the host.

    A host that has to wait for the GPU, at a full queue or for a value, looks slower than it is. So it is believed to
    be slower than the slow host only where the step takes clearly longer than its kernels do.
    """
    eager = Routing(graph=False, fast_path=False, winners={})
    (device_us, launches_us), (_, host_us) = _totals(step, eager, 0.0), _totals(step, eager, 1.0)
    pace = max(measured.host_us - launches_us, 0.0) / (host_us - launches_us)
    return pace if measured.whole_us > 1.1 * device_us else min(pace, SLOW_HOST)


def _merit(offer: Offer, graph: bool, fast_path: bool) -> float:
    """The share of eager's time that it saves, in its own run, which timed both sides in turn."""
    return offer.saving_us(graph, fast_path) / max(offer.eager.device_us, 0.0 if graph else offer.eager.host_us or 0.0)


def _totals(step: Sequence[CaseUsage], routing: Routing, pace: float = SLOW_HOST) -> tuple[float, float]:
    """The device's time for a step, and the host's."""
    operators, device_us, host_us = routing.operators, 0.0, 0.0
    for usage in step:
        eager, winner = usage.eager or CallTimes(0.0, 0.0), routing.winners.get(usage.case_id)
        missed = CallTimes(0.0, routing.miss_us if usage.op in operators else 0.0)
        change = winner.changes(routing.graph, routing.fast_path) if winner else missed
        device_us += usage.calls * (eager.device_us + change.device_us)
        around_us = pace * (FRAMEWORK_US + (VIEWS_US if family(usage.op) == "matmul" else 0.0))
        host_us += usage.calls * ((eager.host_us or 0.0) + around_us + (change.host_us or 0.0))
    return device_us, host_us


def _without_losing_operators(routing: Routing, usages: Sequence[CaseUsage]) -> Routing:
    """Drops each operator that gains less on its winning cases than its other cases pay."""
    balance_us: dict[str, float] = defaultdict(float)
    for usage in usages:
        winner = routing.winners.get(usage.case_id)
        gain_us = winner.saving_us(routing.graph, routing.fast_path) if winner else -routing.miss_us
        balance_us[usage.op] += usage.calls * gain_us
    return replace(routing, winners={key: one for key, one in routing.winners.items() if balance_us[one.op] > 0})


def _within_the_hosts_slack(routing: Routing, usages: Sequence[CaseUsage]) -> Routing:
    """Drops kernels that are slower to launch, for as long as the host sets the step's pace.

    Those that save least for their cost are dropped first.
    """
    (device_us, host_us), winners = _totals(usages, routing), dict(routing.winners)
    calls = {usage.case_id: usage.calls for usage in usages}
    changes = {key: one.changes(routing.graph, routing.fast_path) for key, one in winners.items()}
    extra_us = {key: extra for key, one in changes.items() if (extra := (one.host_us or 0.0) - routing.miss_us) > 0}
    for key in sorted(extra_us, key=lambda key: -changes[key].device_us / extra_us[key]):
        without = device_us - calls[key] * changes[key].device_us, host_us - calls[key] * extra_us[key]
        if max(without) < max(device_us, host_us):
            device_us, host_us = without
            del winners[key]
    return replace(routing, winners=winners)
