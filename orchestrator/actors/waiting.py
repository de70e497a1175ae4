"""Chooses a run's GPUs, and waits for them: on this machine before Ray starts, or on an attached cluster."""

import contextlib
import logging
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orchestrator.actors.gpu_nodes import TYPE_PREFIX, GpuChoice, GpuNode, Survey
from orchestrator.actors.placement import ResourceRequest
from orchestrator.config import ClusterConfig
from orchestrator.errors import Exit, UserError
from orchestrator.platform.claims import GpuClaim, claim
from orchestrator.platform.gpu_models import GpuModel, distinct, listed
from orchestrator.platform.gpus import GpuInfo

log = logging.getLogger(__name__)

_POLL_S = 0.25
_SURVEY_S = 20.0  # A node that has not named its GPUs by then is frozen, and the run starts without it.
_OTHER_WAYS = "cluster.address=HOST:PORT for another cluster, or cluster.simulate=true to try the pool on CPU"


class Deadline:
    def __init__(self, wait_s: float, interrupted: Callable[[], bool]) -> None:
        self._wait_s, self._interrupted = wait_s, interrupted
        self._deadline: float | None = None

    def wait(self, why: str) -> bool:
        """Pauses, or returns False once the time is up. The first call says why."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._wait_s
            log.info("%s Waiting up to cluster.wait_s=%g.", why, self._wait_s)
        self.check()
        if (left_s := self._deadline - time.monotonic()) > 0:
            time.sleep(min(random.uniform(0.5, 1.5) * _POLL_S, left_s))  # Two commands must not try in step.
        return left_s > 0

    def check(self) -> None:
        if self._interrupted():
            raise UserError("The command was interrupted while it waited for its GPUs.", Exit.INTERRUPTED)


def claim_here(config: ClusterConfig, gpus: list[GpuInfo], deadline: Deadline, preferred: str | None) -> GpuClaim:
    """The GPUs of this machine that embedded Ray is given."""
    fitting = [gpu for gpu in gpus if gpu.model.is_type(config.gpu_type) and gpu.model.has_size(config.gpu_memory_gb)]
    models = [gpu.model for gpu in fitting]
    has = f"{_needs(config)} This machine has {listed([gpu.model for gpu in gpus])}"
    if max((sum(map(model.same_as, models)) for model in models), default=0) < (config.gpus or 1):
        one_model = ", and a run takes one model" if len(distinct(models)) > 1 else ""
        raise UserError(f"{has}{one_model}. Use cluster=local to run on what is there, {_OTHER_WAYS}.")
    while not (taken := claim(fitting, config.gpus, config.share_gpus, preferred)).gpus:
        if not deadline.wait(why := f"{has}, and others are using {taken.left_alone}."):
            fewer = "cluster=local takes those that are free. " if len(taken.busy) < len(fitting) else ""
            raise UserError(
                f"{why} {fewer}Raise cluster.wait_s to wait longer. cluster.share_gpus=true runs beside other "
                "programs, though never beside another sweep, and then the times are not to be trusted."
            )
    if taken.busy:
        log.info("Left alone, since others are using them: %s.", taken.left_alone)
    _tell_of_choice(taken.gpus[0].model, models)
    return taken


def wait_for_pool(config: ClusterConfig, deadline: Deadline, preferred: str | None) -> ResourceRequest:
    """On an attached cluster. `preferred` is the name of the model to take, if the cluster has it."""
    survey = Survey(asks=not config.simulate or bool(config.gpu_memory_gb))
    nodes, wanted, surveyed_by = survey.nodes(), config.gpus or 1, time.monotonic() + _SURVEY_S
    while not survey.complete and time.monotonic() < surveyed_by:
        deadline.check()
        nodes = survey.nodes(_POLL_S)
    with contextlib.closing(PoolRequest(wanted)) as request:
        while (choice := choose(config, nodes, preferred)).free_among(nodes) < wanted:
            request.make(choice, nodes)
            if not deadline.wait(why := _shortage(config, choice, nodes, "The cluster")):
                raise UserError(
                    f"{why} Use {_instead(choice, nodes)} to run on what is there, a cluster.wait_s above "
                    f"{config.wait_s:g} to wait longer, {_OTHER_WAYS}."
                )
            nodes = request.counted_as_free(survey.nodes())
    if choice.model:
        open_choice = replace(choice, model=None)
        _tell_of_choice(choice.model, _models_for(open_choice, nodes))
    return _demand(config, choice, nodes, survey)


def pool_in_embedded_ray(config: ClusterConfig) -> ResourceRequest | None:
    """The GPUs that Ray was started with, or None if the run is for the CPU. Nothing more will come."""
    survey = Survey(asks=False)
    nodes = survey.nodes()
    if config.device == "auto" and not (nodes or config.gpus or config.gpu_type or config.gpu_memory_gb):
        return None
    choice = choose(config, nodes, None)
    if choice.free_among(nodes) < (config.gpus or 1):
        why = _shortage(config, choice, nodes, "This machine")
        raise UserError(f"{why} Use cluster=local to run on what is there, {_OTHER_WAYS}.")
    return _demand(config, choice, nodes, survey)


def choose(config: ClusterConfig, nodes: list[GpuNode], preferred: str | None) -> GpuChoice:
    """Of the models that fit, the largest of which enough are free. Failing that, the one that there are most of."""
    choice = GpuChoice(config.gpu_type, config.gpu_memory_gb)
    if not config.gpu_type:
        choice = replace(choice, gpu_type=_common_type([node for node in nodes if choice.count_on(node)]))
    models = distinct(_models_for(choice, nodes))
    models = [model for model in models if model.name == preferred] or models
    choices = [replace(choice, model=model) for model in models] or [choice]
    enough = (one for one in choices if one.free_among(nodes) >= (config.gpus or 1))
    return next(enough, None) or max(choices, key=lambda one: sum(map(one.count_on, nodes)))


class PoolRequest:
    """Asks for the whole pool at once, as a placement group, which is demand that an autoscaler acts on.

    It holds nothing until all of it fits, so two waiting sweeps cannot starve each other. Unlike `request_resources`,
    it replaces no other job's request, and it ends with its driver, so a killed sweep keeps no nodes running.
    """

    def __init__(self, gpus: int) -> None:
        self._gpus = gpus
        self._group: Any = None
        self._asked: object = None

    def make(self, choice: GpuChoice, nodes: list[GpuNode]) -> None:
        from ray.util import placement_group

        bundle = {"GPU": 1.0} | ({TYPE_PREFIX + choice.gpu_type: 0.001} if choice.gpu_type else {})
        selector = choice.node_selector(nodes)
        if self._asked != (bundle, selector):
            self.close()
            self._asked = bundle, selector
            selectors = [selector] * self._gpus if selector else None
            self._group = placement_group([bundle] * self._gpus, bundle_label_selector=selectors)

    def counted_as_free(self, nodes: list[GpuNode]) -> list[GpuNode]:
        from ray.util import placement_group_table

        table = placement_group_table(self._group)
        held = Counter(table["bundles_to_node_id"].values() if table.get("state") == "CREATED" else ())
        return [replace(node, free=max(node.free, held[node.id])) for node in nodes]

    def close(self) -> None:
        from ray.util import remove_placement_group

        if self._group is not None:
            remove_placement_group(self._group)
            self._group = None


def _demand(config: ClusterConfig, choice: GpuChoice, nodes: list[GpuNode], survey: Survey) -> ResourceRequest:
    workers, grows = config.gpus or choice.free_among(nodes), not config.gpus
    return ResourceRequest(
        workers, True, choice.gpu_type, config.simulate, grows, choice.memory_gb, choice.model, survey
    )


def _models_for(choice: GpuChoice, nodes: list[GpuNode]) -> list[GpuModel]:
    return [gpu for node in nodes if choice.has_type(node) for gpu in node.models if choice.fits(gpu)]


def _common_type(nodes: list[GpuNode]) -> str | None:
    if not (named := [node for node in nodes if node.types]):
        return None
    if shared := [name for name in named[0].types if all(name in node.types for node in nodes)]:
        return shared[0]
    raise UserError(
        f"The cluster has {_inventory(nodes)}, and a run takes one model. Add cluster.gpu_type={named[0].types[0]}."
    )


def _tell_of_choice(chosen: GpuModel, models: list[GpuModel]) -> None:
    if others := [model for model in models if not chosen.same_as(model)]:
        advice = "cluster.gpu_memory_gb and cluster.gpu_type pick another"
        log.info("A run takes one model, so this one takes %s and skips %s. %s.", chosen, listed(others), advice)


def _needs(config: ClusterConfig, gpu_type: str | None = None) -> str:
    size = f" of {config.gpu_memory_gb} GB" if config.gpu_memory_gb else ""
    return f"The run needs {config.gpus or 1} x {config.gpu_type or gpu_type or 'GPU'}{size}."


def _inventory(nodes: list[GpuNode]) -> str:
    counts: Counter[str] = Counter()
    for node in nodes:
        sizes = "/".join(f"{model.memory_bytes / 2**30:.0f}" for model in distinct(list(node.models)))
        counts[("/".join(node.types) or "GPU") + (f" ({sizes} GiB)" if sizes else "")] += node.gpus
    return " and ".join(f"{count} x {kind}" for kind, count in counts.items()) or "no GPU"


def _shortage(config: ClusterConfig, choice: GpuChoice, nodes: list[GpuNode], where: str) -> str:
    busy = sum(map(choice.count_on, nodes)) - choice.free_among(nodes)
    in_use = f", and {busy} of them are in use by other jobs" if busy else ""
    return f"{_needs(config, choice.gpu_type)} {where} has {_inventory(nodes)}{in_use}."


def _instead(choice: GpuChoice, nodes: list[GpuNode]) -> str:
    """Overrides for a pool that is free now."""
    if free := choice.free_among(nodes):
        return f"cluster.gpus={free}" + (f" cluster.gpu_type={choice.gpu_type}" if choice.gpu_type else "")
    if not (node := max((node for node in nodes if node.free), key=lambda node: node.free, default=None)):
        return "cluster=cpu"
    gpu_type = node.types[0] if node.types else None
    other = choose(ClusterConfig(gpu_type=gpu_type), [one for one in nodes if one.types == node.types], None)
    any_size = " cluster.gpu_memory_gb=null" if choice.memory_gb else ""
    return f"cluster.gpus={other.free_among(nodes)} cluster.gpu_type={gpu_type or 'null'}{any_size}"
