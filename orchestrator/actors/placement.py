"""What a run asks of Ray, and keeping its workers on the GPUs that it chose."""

import logging
from dataclasses import dataclass, field
from typing import Any

from orchestrator.actors.gpu_nodes import GpuChoice, GpuNode, Survey
from orchestrator.platform.gpu_models import GpuModel
from orchestrator.records import Environment

log = logging.getLogger(__name__)

_ANSWER_S = 3.0  # A node that has just started a worker has long been asked for its GPUs, or answers quickly.


@dataclass(frozen=True)
class ResourceRequest:
    """What each worker asks of Ray, and how many there are."""

    workers: int
    gpus: bool  # each holds one of Ray's GPUs
    gpu_type: str | None
    simulated: bool
    grows: bool  # takes on GPUs that become free
    memory_gb: int | None = None
    model: GpuModel | None = None  # as NVML describes it, where the nodes could tell
    survey: Survey = field(default_factory=lambda: Survey(asks=False), compare=False)

    @property
    def device(self) -> str:
        return "cuda" if self.gpus and not self.simulated else "cpu"


class Placement:
    """Ray picks a worker's GPU, and knows no sizes. So nodes are ruled out beforehand, and GPUs checked afterwards."""

    def __init__(self, demand: ResourceRequest) -> None:
        self._demand = demand
        self._choice = GpuChoice(demand.gpu_type, demand.memory_gb, demand.model)
        self._nodes = demand.survey.nodes() if demand.gpus else []
        self._first: GpuModel | None = None
        self._skipped: set[str] = set()

    def options(self) -> dict[str, Any]:
        """For the next worker's actor."""
        if not self._demand.gpus:
            return {"num_cpus": 0, "num_gpus": 0, "scheduling_strategy": "SPREAD"}
        wanted = {"accelerator_type": self._demand.gpu_type, "label_selector": self._choice.node_selector(self._nodes)}
        return {"num_cpus": 0, "num_gpus": 1} | {name: value for name, value in wanted.items() if value}

    def free_gpus(self) -> int:
        self._nodes = self._demand.survey.nodes()
        return self._choice.free_among(self._nodes)

    def admits(self, node_id: str, found: Environment) -> bool:
        """Whether a worker that has started is on one of the run's GPUs. It says so, once, where it is not."""
        if not self._demand.gpus:
            return True
        if not self._node(node_id):
            self._nodes = self._demand.survey.nodes(_ANSWER_S)
        gpu = GpuModel(found.gpu_name, found.gpu_memory_bytes or 0) if found.gpu_name else None
        if not self.avoids(node_id) and (gpu is None or self._fits(gpu, self._node(node_id))):
            self._first = self._first or gpu
            return True
        if (what := f"{gpu or 'the GPUs'} of {found.host}") not in self._skipped:
            self._skipped.add(what)
            log.info("Skipped %s, since the run is on %s.", what, self._first or self._choice.model or "others")
        return False

    def avoids(self, node_id: str) -> bool:
        """Whether `options` keeps later workers off a node. If not, an unwanted GPU has to be held to be skipped."""
        node = self._node(node_id)
        return bool(node and self._choice.has_type(node) and not self._choice.count_on(node))

    def _fits(self, gpu: GpuModel, node: GpuNode | None) -> bool:
        if self._first:
            return self._first.same_as(gpu)
        # Where NVML's word is enough it is taken, since CUDA may have another name for the same GPU.
        return bool(node and node.models and all(map(self._choice.fits, node.models))) or self._choice.fits(gpu)

    def _node(self, node_id: str) -> GpuNode | None:
        return next((node for node in self._nodes if node.id == node_id), None)
