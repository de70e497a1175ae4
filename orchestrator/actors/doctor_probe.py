"""`doctor`'s actors. Each takes a worker's place, and tries what a worker needs: its node, its GPU, and the backend."""

import socket
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from orchestrator.actors import capacity, readiness
from orchestrator.actors.placement import Placement, ResourceRequest
from orchestrator.backends.loading.source_bundle import SourceBundle, backend_name
from orchestrator.config import MeasureConfig
from orchestrator.errors import TimerFailed, UserError, describe
from orchestrator.platform import checks
from orchestrator.platform.environment import set_environment
from orchestrator.platform.findings import SetupFinding, Severity
from orchestrator.platform.gpus import label_of

_STEP_S = 300.0  # Importing PyTorch from a cold network disk can take minutes.
# What it means when a step kills its process, or never ends.
_LOST = {
    "node": SetupFinding(
        "pool",
        Severity.FAULT,
        "A worker cannot start",
        "Every node needs this package, and room in its temporary folder",
    ),
    "gpu": SetupFinding("GPU", Severity.FAULT, "A GPU kills or hangs PyTorch eager", "See nvidia-smi and dmesg there"),
    "backend": SetupFinding(
        "backend", Severity.FAULT, "Loading the backend kills or hangs a worker", "Import it by hand"
    ),
}


@dataclass(frozen=True)
class Examination:
    host: str | None = None
    findings: list[SetupFinding] = field(default_factory=list)
    goes_on: bool = True  # False if the later steps would only repeat a fault.
    versions: dict[str, str | None] = field(default_factory=dict)


class DoctorProbe:
    def __init__(self, code: SourceBundle | None, measure: MeasureConfig, device: str, workers: int) -> None:
        self._code, self._measure, self._device, self._workers = code, measure, device, workers
        self._host = socket.gethostname()

    def node(self) -> Examination:
        try:
            set_environment(self._device)
        except UserError as error:
            return Examination(self._host, [SetupFinding.of("space", error)], goes_on=False)
        found = [*readiness.space(), capacity.cores(self._workers, self._device)]
        if self._device == "cuda":
            found.append(checks.check_driver())
        return Examination(self._host, found, goes_on=all(finding.level is not Severity.FAULT for finding in found))

    def gpu(self) -> Examination:
        if self._device != "cuda":
            return Examination(self._host)
        import torch

        which = label_of(str(ray.get_gpu_ids()[0]))
        if problem := readiness.self_test("cuda"):
            cure = "A sweep would retire it. See nvidia-smi and dmesg, or leave it out of CUDA_VISIBLE_DEVICES"
            broken = SetupFinding("GPU", Severity.FAULT, f"{which} fails with PyTorch eager ({problem})", cure)
            return Examination(self._host, [checks.explain_cuda_error(problem) or broken], goes_on=False)
        works = SetupFinding("GPU", Severity.OK, f"{which}, {torch.cuda.get_device_name()}, runs PyTorch eager")
        return Examination(self._host, [works, *_gpu_state(which), _cupti(self._measure)])

    def backend(self) -> Examination:
        from orchestrator.engine.runner import CaseRunner

        compiler = checks.check_compiler().tolerated()
        if not (code := self._code):
            return Examination(self._host, [compiler])
        with tempfile.TemporaryDirectory(prefix="orchestrator-doctor-") as folder:
            try:
                runner = CaseRunner(lambda: code.load(Path(folder)), self._device, replace(self._measure, timing=False))
            except UserError as error:
                refused = SetupFinding.of("backend", code.with_user_paths(str(error)))
                return Examination(self._host, [compiler, refused])
        if readiness.needs_compiler(code, runner.backend, self._device):
            compiler = readiness.compiler(self._device)
        loads = SetupFinding("backend", Severity.OK, f"{backend_name(code.backend)} loads")
        return Examination(self._host, [compiler, loads], versions=runner.environment().versions)


def examine(
    demand: ResourceRequest, code: SourceBundle | None, measure: MeasureConfig, wait_s: float
) -> list[Examination]:
    """Every GPU of the pool is tried. Of CPU workers, one for each node is enough."""
    nodes = sum(node["Alive"] for node in ray.nodes())
    count = demand.workers if demand.device == "cuda" else min(demand.workers, nodes)
    actor_class: Any = ray.remote(DoctorProbe).options(**Placement(demand).options())
    actors = [actor_class.remote(code, measure, demand.device, demand.workers) for _ in range(count)]
    hosts: dict[Any, str | None] = dict.fromkeys(actors)  # Of those that are still going.
    found = []
    try:
        for step, lost in _LOST.items():
            deadline = time.monotonic() + _STEP_S + (wait_s if step == "node" else 0)
            for actor, call in [(actor, getattr(actor, step).remote()) for actor in hosts]:
                try:
                    answer = ray.get(call, timeout=max(deadline - time.monotonic(), 0))
                except (RayError, GetTimeoutError) as error:
                    why = f" ({describe(error)})" if step == "node" else ""
                    answer = Examination(hosts[actor], [replace(lost, found=lost.found + why)], goes_on=False)
                found.append(answer)
                hosts[actor] = answer.host
                if not answer.goes_on:
                    del hosts[actor]
    finally:
        for actor in actors:
            ray.kill(actor)
    return found


def _gpu_state(which: str) -> list[SetupFinding]:
    import torch

    from orchestrator.engine.timing.gpu import Gpu

    state = Gpu(torch.device("cuda", 0), timing=False).state()
    if state is None:
        blind = f"NVML cannot read {which}, so rows cannot be flagged throttled or shared"
        return [
            SetupFinding("GPU", Severity.WARNING, blind, "In a container, add utility to NVIDIA_DRIVER_CAPABILITIES")
        ]
    if state.shared:
        return [
            SetupFinding(
                "GPU", Severity.WARNING, f"Another process is on {which}", "End it, or its work will be timed too"
            )
        ]
    return []


def _cupti(measure: MeasureConfig) -> SetupFinding:
    import torch

    from orchestrator.engine.timing.cold import Tracer
    from orchestrator.engine.timing.lead_in import LeadIn

    device = torch.device("cuda", 0)
    try:
        Tracer(device, LeadIn(device))
    except (TimerFailed, OSError) as error:
        level = Severity.FAULT if measure.timer == "cupti" else Severity.WARNING
        found = f"CUPTI cannot be used ({error}), so measure.cache=cold has only the weaker events timer"
        return SetupFinding("CUPTI", level, found, "Use a PyTorch that ships CUPTI, and run under no other profiler")
    return SetupFinding("CUPTI", Severity.OK, "It records kernels")
