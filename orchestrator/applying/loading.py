"""From the names of runs to the kernels that this process may use."""

import contextlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from orchestrator import notation
from orchestrator.analysis.models import figures_of
from orchestrator.analysis.routing import MeasuredStep, Offer, Routing, choose, read_offers
from orchestrator.backends import Backend
from orchestrator.backends.code import gather
from orchestrator.checking import settings
from orchestrator.errors import UserError, describe
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import require_secrets
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store
from orchestrator.operators.migration import current_name
from orchestrator.operators.operator import Kernel, NoSuchOperator, find_operator

log = logging.getLogger(__name__)

_EAGER = "orchestrator.backends.eager.EagerBackend"
_INDUCTOR = "orchestrator.backends.inductor.InductorBackend"
# Their kernels usually race or use atomics, and can still repeat in a sweep, whose indices may not collide.
_WRITES_BY_INDEX = re.compile("scatter|index_(put|add|copy|reduce)|embedding.*backward")


@dataclass(frozen=True)
class Winner:
    offer: Offer
    kernel: Kernel
    tolerance: str  # What its run allowed.


@dataclass(frozen=True)
class _Settings:
    """A sweep compares with eager in full f32, and free to be nondeterministic. A program may have asked otherwise."""

    deterministic: bool
    tf32_families: frozenset[str]

    @classmethod
    def now(cls) -> "_Settings":
        precisions = settings.read()
        tf32 = {"matmul": precisions["matmul.fp32_precision"], "convolution": precisions["cudnn.conv.fp32_precision"]}
        return cls(
            torch.are_deterministic_algorithms_enabled(), frozenset(name for name in tf32 if tf32[name] == "tf32")
        )

    def suit(self, offer: Offer) -> bool:
        if self.deterministic and (not offer.repeatable or _WRITES_BY_INDEX.search(offer.op)):
            return False
        if offer.family not in self.tf32_families or not offer.eager.device_us:
            return True
        return all(spec.dtype != "f32" for spec in notation.tensors_in(notation.parse(offer.args)))


class Selection:
    def __init__(self, names: Sequence[str], lake: str, graph: bool, kernels: str | os.PathLike[str] | None) -> None:
        if not all(isinstance(name, str) for name in names):
            raise UserError('Name each run in an argument of its own, as in apply("latest", "previous").')
        self.graph, self._reader = graph, Reader(Store(lake))
        named = list({run.id: run for run in map(self._reader.find, names)}.values())
        self.device, self._runs = _on_this_device(named)
        if graph and self._runs and self.device.type != "cuda":
            raise UserError(f"graph=True needs a run that was measured on a GPU, and {self._runs[0].id} was not.")
        self._backends = {
            run.id: _backend_of(run, kernels) for run in self._runs if run.config["backend"]["_target_"] != _EAGER
        }
        self._tolerances = {run.id: run.config["measure"].get("tolerance", "strict") for run in self._runs}
        offers, self._demands = read_offers(self._reader, self._runs)
        self._offers = [offer for offer in offers if offer.run_id in self._backends]
        self.measured = frozenset(demand.case_id for demand in self._demands)
        self._kernels: dict[tuple[str, str], Kernel | None] = {}
        self._routings: dict[tuple[_Settings, bool], Routing] = {}
        for run in self._runs:
            if not run.timed:
                log.warning("Run %s timed nothing, so none of its kernels is known to be faster.", run.id)
        if not graph and self._offers and all(offer.kernel.host_us is None for offer in self._offers):
            log.warning("These runs did not time calls from Python, so all stay eager. Sweep again, or use a graph.")

    def routing(self, fast_path: bool) -> Routing:
        """Under PyTorch's settings as they are now."""
        key = _Settings.now(), fast_path
        if key not in self._routings:
            self._routings[key] = choose(filter(key[0].suit, self._offers), self._demands, self.graph, fast_path)
        return self._routings[key]

    def winners(self, routing: Routing) -> dict[str, list[Winner]]:
        """By operator."""
        found = defaultdict(list)
        for offer in routing.winners.values():
            if kernel := self._kernel(offer.run_id, name := current_name(offer.op)):
                found[name].append(Winner(offer, kernel, self._tolerances[offer.run_id]))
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
            except NoSuchOperator:  # A fused problem is no operator, so the dispatcher never sees its calls.
                return None
            with _importing(run_id):
                self._kernels[run_id, name] = self._backends[run_id].kernel(overload)
        return self._kernels[run_id, name]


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


def _backend_of(run: Run, moved_to: str | os.PathLike[str] | None) -> Backend:
    config = dict(run.config["backend"])
    if config["_target_"] == _INDUCTOR:
        raise UserError(f"Run {run.id} compiled each operator alone. To use Inductor in a model, call torch.compile.")
    if moved_to is not None and "path" in config:
        config["path"] = os.fspath(moved_to)
    require_secrets(run.id, config, "So its backend cannot be built again from the lake.")
    try:
        code = gather(config, run.config["plugins"])
    except UserError as error:
        raise UserError(f"The kernels of run {run.id} cannot be found. {error} If they moved, give kernels=.") from None
    with _importing(run.id):
        backend = code.load_in_place()
        digest = f"{backend.digest()}{code.module_digest}"
    if digest != run.backend_digest:
        changed = f"their digest is {digest}, and was {run.backend_digest}"
        raise UserError(f"The kernels have changed since run {run.id} checked them: {changed}. Sweep them again.")
    return backend


@contextlib.contextmanager
def _importing(run_id: str) -> Iterator[None]:
    """A sweep puts back the settings that an import changes, so the kernels were checked without them."""
    before = settings.read()
    try:
        yield
    except Exception as error:
        raise UserError(f"The kernels of run {run_id} would not import: {describe(error)}") from error
    finally:
        settings.write(before)
