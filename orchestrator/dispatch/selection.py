"""From the names of runs to the kernels that this process may use."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator import notation
from orchestrator.analysis.forecast.known_failures import known_failures
from orchestrator.analysis.forecast.models import figures_of
from orchestrator.analysis.forecast.routing import MeasuredStep, Offer, Routing, choose, read_offers
from orchestrator.config import EAGER_BACKEND
from orchestrator.dispatch.eligibility import Settings
from orchestrator.dispatch.run_kernels import RunKernels
from orchestrator.errors import UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store
from orchestrator.operators.aten import find_operator
from orchestrator.operators.migration import current_name
from orchestrator.operators.operator import Kernel, NoSuchOperator
from orchestrator.operators.problems import files as problem_files

log = logging.getLogger(__name__)

_UNSAFE = "it crashed or failed intermittently in run"


@dataclass(frozen=True)
class Winner:
    offer: Offer
    kernel: Kernel
    tolerance: str  # What its run allowed.
    gains_through_python: bool  # Whether it is still worth routing to if the fast path cannot launch it.
    import_hooks: Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class _EntrySettings:
    """A sweep compares with eager in full f32, and free to be nondeterministic. A program may have asked otherwise."""

    deterministic: bool
    tf32_families: frozenset[str]

    @classmethod
    def now(cls, device: torch.device) -> "_EntrySettings":
        switches: dict[str, Any] = {"matmul": torch.backends.cuda.matmul, "convolution": torch.backends.cudnn.conv}  # type: ignore[attr-defined]
        tf32 = frozenset(family for family, switch in switches.items() if switch.fp32_precision == "tf32")
        return cls(Settings.now(device).deterministic, tf32)

    def suit(self, offer: Offer) -> bool:
        if self.deterministic and not offer.is_deterministic:
            return False
        if offer.family not in self.tf32_families or not offer.eager.device_us:
            return True
        return all(spec.dtype != "f32" for spec in notation.tensors_in(notation.parse(offer.args)))


class Selection:
    def __init__(self, names: Sequence[str], lake: str, graph: bool, load: Callable[[Reader, Run], RunKernels]) -> None:
        if not all(isinstance(name, str) for name in names):
            raise UserError('Name each run in an argument of its own, as in apply("latest", "previous").')
        self.graph, self._reader = graph, Reader(Store(lake))
        named = list({run.id: run for run in map(self._reader.find, names)}.values())
        for run in named:
            _require_operators(run)
        self.device, self._runs = _on_this_device(named)
        if graph and self._runs and self.device.type != "cuda":
            raise UserError(f"graph=True needs a run that was measured on a GPU, and {self._runs[0].id} was not.")
        with_kernels = [run for run in self._runs if run.config["backend"]["_target_"] != EAGER_BACKEND]
        self._loaded = {run.id: load(self._reader, run) for run in with_kernels}
        self._tolerances = {run.id: run.traits.tolerance for run in self._runs}
        failures = {run.id: known_failures(self._reader, run, list(self._reader.runs.values())) for run in self._runs}
        offers, self._usages = read_offers(self._reader, self._runs, failures)
        self._offers = [offer for offer in offers if offer.run_id in self._loaded]
        self.has_offers = bool(self._offers)
        self.measured = frozenset(usage.case_id for usage in self._usages)
        self._kernels: dict[tuple[str, str], Kernel | None] = {}
        self._routings: dict[tuple[_EntrySettings, bool], Routing] = {}
        for run in self._runs:
            if not run.timed:
                log.warning("Run %s timed nothing, so none of its kernels is known to be faster.", run.id)
            for op, crashed_in in sorted(failures[run.id].crashes.items()):
                log.warning("Run %s's kernel for %s is not used: %s %s.", run.id, op, _UNSAFE, crashed_in)
        if not graph and self._offers and all(offer.kernel.host_us is None for offer in self._offers):
            log.warning("These runs did not time calls from Python, so all stay eager. Sweep again, or use a graph.")

    def import_hooks(self) -> list[AbstractContextManager[None]]:
        """What the kernels need in place to import their helpers."""
        return [kernels.import_hooks() for kernels in self._loaded.values()]

    def offers_for(self, op: str) -> list[Offer]:
        return [offer for offer in self._offers if current_name(offer.op) == op]

    def routing(self, fast_path: bool) -> Routing:
        """Under PyTorch's settings as they are now."""
        key = _EntrySettings.now(self.device), fast_path
        if key not in self._routings:
            self._routings[key] = choose(filter(key[0].suit, self._offers), self._usages, self.graph, fast_path)
        return self._routings[key]

    def winners(self, routing: Routing) -> dict[str, list[Winner]]:
        """By operator."""
        found, through_python = defaultdict(list), self.routing(fast_path=False).winners
        for offer in routing.winners.values():
            if kernel := self._kernel(offer.run_id, name := current_name(offer.op)):
                gains = not offer.planned or offer.case_id in through_python
                tolerance, hooks = self._tolerances[offer.run_id], self._loaded[offer.run_id].import_hooks
                found[name].append(Winner(offer, kernel, tolerance, gains, hooks))
        return found

    def forecast(self, model: str | None, measured: MeasuredStep | None = None) -> tuple[float | None, str | None]:
        """The speedup that `report` gives the model, allowing for a measured eager step, or why it gives none."""
        if not self._runs:
            return None, "No run was measured on this device."
        try:
            figures = figures_of(self._reader, self._runs, model, measured)
        except UserError as error:
            if model is not None:
                raise
            return None, str(error)
        if speedup := figures.in_graph if self.graph else figures.from_python:
            return speedup, None
        return None, f"{figures.reason}{f' To supply it: {figures.command}' if figures.command else ''}"

    def _kernel(self, run_id: str, name: str) -> Kernel | None:
        if (run_id, name) not in self._kernels:
            try:
                overload = find_operator(name).overload
            except NoSuchOperator:  # The run had another version of PyTorch.
                return None
            self._kernels[run_id, name] = self._loaded[run_id].kernel(overload)
        return self._kernels[run_id, name]


def _require_operators(run: Run) -> None:
    suite = run.config["suite"]
    if suite["name"] == "problems" or problem_files.of_suite(suite["name"], suite.get("path")):
        raise UserError(
            f"Run {run.id} checked fused problems. Those are functions, and apply routes only PyTorch's operators. "
            "Call such a kernel from your model's own code."
        )


def _on_this_device(runs: list[Run]) -> tuple[torch.device, list[Run]]:
    """The current GPU if any of the runs was measured on its model, or else the CPU."""
    here = torch.cuda.get_device_name() if any(run.gpu_name for run in runs) and torch.cuda.is_available() else None
    model = here if any(run.gpu_name == here for run in runs) else None
    for run in runs:
        if run.gpu_name != model:
            places = run.gpu_name or "a CPU", here or "a CPU"
            log.warning("Run %s is not used: it was measured on %s, and this is %s.", run.id, *places)
    device = torch.device("cuda", torch.cuda.current_device()) if model else torch.device("cpu")
    return device, [run for run in runs if run.gpu_name == model]
