"""The cluster's nodes that have GPUs. Ray's name for a model leaves out its size, so each is asked for its GPUs."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.platform.gpu_models import GpuModel, size_in
from orchestrator.platform.gpus import all_gpus, visible_gpus

TYPE_PREFIX = "accelerator_type:"


@dataclass(frozen=True)
class GpuNode:
    id: str
    types: tuple[str, ...]  # Every name that Ray has for its GPUs, shortest first, such as A100 and A100-80G.
    gpus: int
    free: int
    models: tuple[GpuModel, ...] = ()  # Empty where the node was not asked, or cannot tell.


@dataclass(frozen=True)
class GpuChoice:
    """Which GPUs can serve a run. Whatever is None leaves the choice open."""

    gpu_type: str | None = None
    memory_gb: int | None = None
    model: GpuModel | None = None

    def fits(self, gpu: GpuModel) -> bool:
        return gpu.has_size(self.memory_gb) and (self.model is None or self.model.same_as(gpu))

    def has_type(self, node: GpuNode) -> bool:
        return self.gpu_type is None or self.gpu_type in node.types

    def count_on(self, node: GpuNode) -> int:
        if not self.has_type(node):
            return 0
        if node.models:
            fitting = sum(map(self.fits, node.models))
            return node.gpus if fitting == len(node.models) else min(fitting, node.gpus)
        sizes = set(map(size_in, node.types)) - {None}
        return 0 if self.memory_gb and sizes and self.memory_gb not in sizes else node.gpus

    def free_among(self, nodes: list[GpuNode]) -> int:
        return sum(min(self.count_on(node), node.free) for node in nodes)

    def node_selector(self, nodes: list[GpuNode]) -> dict[str, str]:
        """Keeps Ray off the nodes that have the right type and the wrong GPUs. It still allows nodes yet to join."""
        avoided = sorted(node.id for node in nodes if self.has_type(node) and not self.count_on(node))
        return {"ray.io/node-id": f"!in({','.join(avoided)})"} if avoided else {}


class Survey:
    """Remembers what each node said of its GPUs. With `asks` false, it knows only what Ray does."""

    def __init__(self, asks: bool) -> None:
        self._asks = asks
        self._models: dict[str, tuple[GpuModel, ...]] = {}
        self._unanswered: dict[str, Any] = {}

    def nodes(self, wait_s: float = 0.0) -> list[GpuNode]:
        """A node that has not answered within `wait_s` is left out until it does."""
        import ray
        from ray.exceptions import RayError

        nodes = _nodes_known_to_ray()
        if not self._asks:
            return nodes
        for node in nodes:
            if node.id not in self._models and node.id not in self._unanswered:
                self._unanswered[node.id] = _ask_for_models(node.id)
        calls = list(self._unanswered.values())
        ready = ray.wait(calls, num_returns=len(calls), timeout=wait_s)[0] if calls else []
        for node_id in [node_id for node_id, call in self._unanswered.items() if call in ready]:
            self._models[node_id] = ()
            with contextlib.suppress(RayError):  # A worker there will say what is wrong.
                self._models[node_id] = ray.get(self._unanswered.pop(node_id))
        return [replace(node, models=self._models[node.id]) for node in nodes if node.id in self._models]

    @property
    def complete(self) -> bool:
        return not self._unanswered


def _nodes_known_to_ray() -> list[GpuNode]:
    import ray
    from ray._private.state import available_resources_per_node  # Ray marks it as an API for developers.

    available, found = available_resources_per_node(), []
    for node in ray.nodes():
        if node["Alive"] and (count := int(node["Resources"].get("GPU", 0))):
            types = [key.removeprefix(TYPE_PREFIX) for key in node["Resources"] if key.startswith(TYPE_PREFIX)]
            free = int(available.get(node["NodeID"], {}).get("GPU", 0))
            found.append(GpuNode(node["NodeID"], tuple(sorted(types, key=lambda name: (len(name), name))), count, free))
    return found


def _ask_for_models(node_id: str) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(_models_here).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()


def _models_here() -> tuple[GpuModel, ...]:
    # Ray can be set to hide every GPU from a task that asked for none.
    return tuple(gpu.model for gpu in visible_gpus() or all_gpus())
