"""Whether this machine, the pool and the lake can run a sweep. Each fault is found once, and nothing is measured."""

import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.actors import cluster
from orchestrator.actors.placement import ResourceRequest
from orchestrator.analysis.formatting import counted
from orchestrator.analysis.regression import gpus
from orchestrator.backends.loading.source_bundle import SourceBundle, collect_sources
from orchestrator.config import Config
from orchestrator.errors import UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from orchestrator.platform import checks
from orchestrator.platform.findings import SetupFinding, Severity
from orchestrator.platform.gpus import visible_gpus
from orchestrator.platform.ray_version import check_ray

if TYPE_CHECKING:
    from orchestrator.actors.doctor_probe import Examination


def diagnose(config: Config) -> list[SetupFinding]:
    embedded = not cluster.address_of(config.cluster)
    code, found = None, [check_lake(config.lake.uri)]
    if found[0].level is not Severity.FAULT:
        found += check_gpus_in_lake(config.lake.uri)
    try:
        code = collect_sources(config.backend, config.plugins, config.suite)
    except UserError as error:
        found.append(SetupFinding.of("backend", error))
    before_ray = [check_ray(embedded), *(_this_machine(config) if embedded else [])]
    if all(finding.level is not Severity.FAULT for finding in before_ray):
        try:
            return [*found, before_ray[0], *_on_the_pool(config, code)]
        except UserError as error:
            before_ray.append(SetupFinding.of("pool", error))
    return [*found, *before_ray, *(_without_a_pool(config) if embedded else [])]


def check_lake(uri: str) -> SetupFinding:
    """Does all that a sweep does, on one small file. A local lake that does not exist yet is not made."""
    cure = "Set lake.uri"
    try:
        store = Store(uri)
    except UserError as error:
        return SetupFinding.of("lake", error, cure)
    shown, is_new = store.shown, store.local and not os.path.lexists(store.root)
    try:
        if is_new:
            parent = next(folder for folder in Path(store.root).parents if os.path.lexists(folder))
            checks.write_a_byte(parent)
        else:
            store.write(path := f".leases/doctor-{secrets.token_hex(4)}", b"\0")
            store.read(path)
            store.files(".leases")
            store.delete(path)
    except OSError as error:
        try:
            store.require_bucket()
        except UserError as missing:
            return SetupFinding.of("lake", missing)
        cure += "" if store.local else ", or check the credentials"
        return SetupFinding.of("lake", f"The lake at {shown} cannot be used: {error.strerror or error}", cure)
    if store.local and "/working_dir_files/" in store.root:
        return SetupFinding(
            "lake", Severity.WARNING, f"{shown} is in a Ray job's folder, which goes when the job ends", cure
        )
    return SetupFinding("lake", Severity.OK, f"{shown} can be {'made' if is_new else 'written and read'}")


def check_gpus_in_lake(uri: str) -> list[SetupFinding]:
    """Names the GPUs that the lake's latest sweeps show to be slow."""
    try:
        slow = gpus.slow_gpus(Reader(Store(uri)))
    except UserError as error:
        return [SetupFinding.of("lake", error).tolerated()]
    return [SetupFinding("GPU", Severity.WARNING, gpu.warning, gpus.CURE) for gpu in slow]


def _this_machine(config: Config) -> list[SetupFinding]:
    """What embedded Ray needs before it starts."""
    found = [checks.check_temporary_space()]
    try:
        if config.cluster.device != "cpu" and not config.cluster.simulate and visible_gpus():
            found.append(checks.check_driver())
    except UserError as error:
        found.append(SetupFinding.of("driver", error))
    return found


def _without_a_pool(config: Config) -> list[SetupFinding]:
    """What workers would have found, as far as it can be told from here."""
    workers = config.cluster.gpus or config.cluster.cpu_workers or 1
    cores = checks.check_cores(workers, "cuda" if config.cluster.gpus else "cpu")
    return [checks.check_compiler().tolerated(), cores]


def _on_the_pool(config: Config, code: SourceBundle | None) -> list[SetupFinding]:
    with cluster.connect(config.cluster) as request:
        from orchestrator.actors.doctor_probe import examine  # It imports Ray, which `cluster` must set up first.

        examinations = examine(request, code, config.worker_measure, config.cluster.wait_s)
    return [_pool(config, request), *merged(examinations), *differing_versions(examinations)]


def _pool(config: Config, request: ResourceRequest) -> SetupFinding:
    if request.gpus:
        kind = (
            f"simulated {request.gpu_type or 'GPU'}"
            if request.simulated
            else request.model or request.gpu_type or "GPU"
        )
        return SetupFinding("pool", Severity.OK, f"{request.workers} x {kind}")
    workers = counted(request.workers, "CPU worker")
    if config.cluster.device == "cpu":
        return SetupFinding("pool", Severity.OK, workers)
    found = f"No GPU is visible, so a sweep gets {workers}. There, Triton kernels are checked and not timed"
    return SetupFinding("pool", Severity.WARNING, found, "If there is a GPU, see nvidia-smi and CUDA_VISIBLE_DEVICES")


def merged(examinations: list["Examination"]) -> list[SetupFinding]:
    """Each finding once. On a pool of several hosts, it names those that it holds for."""
    hosts: dict[SetupFinding, set[str]] = {}
    for examination in examinations:
        for finding in examination.findings:
            hosts.setdefault(finding, set()).update([examination.host] if examination.host else [])
    several = len({examination.host for examination in examinations} - {None}) > 1
    return [
        replace(finding, found=f"On {', '.join(sorted(where))}: {finding.found}") if several and where else finding
        for finding, where in hosts.items()
    ]


def differing_versions(examinations: list["Examination"]) -> list[SetupFinding]:
    reported = [examination for examination in examinations if examination.versions]
    found = []
    for name in reported[0].versions if reported else ():
        if len(seen := {one.versions[name]: one.host for one in reported}) > 1:
            each = ", ".join(f"{version} on {host}" for version, host in seen.items())
            found.append(SetupFinding.of("pool", f"The nodes differ in {name}: {each}", "Install the same on all"))
    return found
