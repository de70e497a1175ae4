"""Which calls of a model `apply` gives to a kernel, and what the model's step then gains. It needs no torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.records import Flag

# Host time that a sweep does not see, in microseconds for each call. docs/faster-model.md says how each was found.
HIT_US = 4.0  # From PyTorch's dispatcher into a Python kernel.
MISS_US = 6.0  # Into Python and back to eager, for another case of an operator that is routed.
FRAMEWORK_US = 20.0  # Modules, autograd and views, around any call of a model.

_LEAST_GAIN = 0.02  # One case's time differs by about this much between two runs.
# A weak check proves too little, and an adapted case is not the call that the model makes.
_UNTRUSTED = {Flag.WEAK, Flag.ADAPTED}
_COLUMNS = ["case_id", "op", "args", "family", "calls", "flags", "capturable", "repeatable", "speedup"]
_COLUMNS += ["reference_us", "candidate_us", "reference_host_us", "candidate_host_us", "reference_call_us", "gpu_name"]


@dataclass(frozen=True)
class Times:
    """Of one call. Without a GPU, all of its time is the host's."""

    device_us: float
    host_us: float | None  # A run from before calls were timed from Python has none.


@dataclass(frozen=True)
class Offer:
    """A run's kernel for a case that it passed."""

    run_id: str
    case_id: str
    op: str
    args: str
    family: str
    eager: Times
    kernel: Times
    flags: frozenset[str]
    capturable: bool | None
    repeatable: bool | None

    def costs_us(self, graph: bool) -> tuple[float, float] | None:
        """What the call adds to a step, in eager and with the kernel. The slower of host and device sets the pace."""
        if graph:
            return None if self.capturable is False else (self.eager.device_us, self.kernel.device_us)
        if self.eager.host_us is None or self.kernel.host_us is None:
            return None
        return (
            max(self.eager.device_us, self.eager.host_us + FRAMEWORK_US),
            max(self.kernel.device_us, self.kernel.host_us + FRAMEWORK_US + HIT_US),
        )

    def saving_us(self, graph: bool) -> float:
        """Zero unless the kernel is clearly faster. One that is only cheaper to launch would slow a busy GPU down."""
        costs = self.costs_us(graph)
        if not costs or self.kernel.device_us > self.eager.device_us:
            return 0.0
        eager_us, kernel_us = costs
        return eager_us - kernel_us if kernel_us < (1 - _LEAST_GAIN) * eager_us else 0.0


@dataclass(frozen=True)
class Demand:
    """How often a case is called, and what a call takes in eager, if that is known."""

    case_id: str
    op: str
    calls: int
    eager: Times | None = None


@dataclass(frozen=True)
class Routing:
    graph: bool
    winners: Mapping[str, Offer]  # By case.

    @property
    def operators(self) -> set[str]:
        return {offer.op for offer in self.winners.values()}


def times_of(row: Mapping[str, Any], side: str) -> Times:
    """From a row of `measurements`, for `reference` or `candidate`. A call that launches nothing takes 0 there."""
    if not row["gpu_name"]:
        return Times(0.0, row[f"{side}_us"] or 0.0)
    # Older runs took the host's time while CUPTI was tracing, which doubled it.
    return Times(row[f"{side}_us"] or 0.0, row[f"{side}_host_us"] if row["reference_call_us"] else None)


def read_offers(reader: Reader, runs: Sequence[Run]) -> tuple[list[Offer], list[Demand]]:
    """The kernels that earned a speedup, and every case that the runs' suites call."""
    offers, demands = [], dict[str, Demand]()
    for run in runs:
        for row in reader.read("measurements", [run.id], _COLUMNS).to_pylist():
            case_id, op, flags = row["case_id"], row["op"], frozenset(row["flags"] or ())
            eager = times_of(row, "reference") if row["reference_us"] or row["reference_call_us"] else None
            if eager or case_id not in demands:
                demands[case_id] = Demand(case_id, op, row["calls"] or 1, eager)
            if eager and row["speedup"] and not flags & _UNTRUSTED:
                case, kernel = (case_id, op, row["args"], row["family"]), times_of(row, "candidate")
                offers.append(Offer(run.id, *case, eager, kernel, flags, row["capturable"], row["repeatable"]))
    return offers, list(demands.values())


def choose(offers: Iterable[Offer], demands: Iterable[Demand], graph: bool) -> Routing:
    """The best kernel for each case, in the operators that gain more on those cases than they lose on the others."""
    best: dict[str, Offer] = {}
    for offer in offers:
        rival = best.get(offer.case_id)
        if offer.saving_us(graph) and (not rival or _speedups(offer, graph) > _speedups(rival, graph)):
            best[offer.case_id] = offer
    balance_us: dict[str, float] = defaultdict(float)
    for demand in demands:
        winner = best.get(demand.case_id)
        balance_us[demand.op] += demand.calls * (winner.saving_us(graph) if winner else 0.0 if graph else -MISS_US)
    return Routing(graph, {case_id: offer for case_id, offer in best.items() if balance_us[offer.op] > 0})


def _speedups(offer: Offer, graph: bool) -> tuple[float, float]:
    """Each is against the offer's own run, which timed both sides in turn. The device's breaks a tie."""
    eager_us, kernel_us = offer.costs_us(graph) or (1.0, 1.0)
    return eager_us / kernel_us, offer.eager.device_us - offer.kernel.device_us


def forecast(step: Iterable[Demand], routing: Routing) -> float | None:
    """The speedup of a step that makes these calls. Calls whose time is unknown are left out, so ask only if few are.

    The host runs ahead of the GPU, so from Python a step takes as long as the slower of the two needs for all of it.
    """
    operators = routing.operators
    device_us, host_us, device_change_us, host_change_us = 0.0, 0.0, 0.0, 0.0
    for demand in step:
        if demand.eager is None:
            continue
        if demand.eager.host_us is None and not routing.graph:
            return None
        device_us += demand.calls * demand.eager.device_us
        host_us += demand.calls * ((demand.eager.host_us or 0.0) + FRAMEWORK_US)
        if winner := routing.winners.get(demand.case_id):
            device_change_us += demand.calls * (winner.kernel.device_us - winner.eager.device_us)
            host_change_us += demand.calls * ((winner.kernel.host_us or 0.0) + HIT_US - (winner.eager.host_us or 0.0))
        elif demand.op in operators:
            host_change_us += demand.calls * MISS_US
    if routing.graph:
        return device_us / (device_us + device_change_us) if device_us else None
    return max(device_us, host_us) / max(device_us + device_change_us, host_us + host_change_us) if host_us else None
