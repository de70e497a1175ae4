"""Typed schemas of the Hydra groups in conf/.

A `Config` is frozen, and validates itself as it is built. A command builds one in `cli.composition.settle`. A derived
run (a variant, a second measurement, a commit under bisect) builds its own with `dataclasses.replace`.
"""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.errors import UserError, suggestion
from orchestrator.platform.sandbox import Sandbox
from orchestrator.records import CacheMode
from orchestrator.tolerance import Tolerance

DIRECTORY_BACKEND = "orchestrator.backends.directory.DirectoryBackend"
EAGER_BACKEND = "orchestrator.backends.eager.EagerBackend"
INDUCTOR_BACKEND = "orchestrator.backends.inductor.InductorBackend"
TRITON_BACKEND = "orchestrator.backends.triton.TritonBackend"
# All of their kernels are this package's or PyTorch's.
SELF_CONTAINED_BACKENDS = (TRITON_BACKEND, EAGER_BACKEND, INDUCTOR_BACKEND)
BUILT_IN_BACKENDS = (*SELF_CONTAINED_BACKENDS, DIRECTORY_BACKEND, "orchestrator.backends.flag_gems.FlagGemsBackend")


@dataclass(frozen=True)
class ClusterConfig:
    device: str = "auto"  # gpu, cpu, or auto: GPUs, unless Ray is embedded and the machine has none
    gpus: int | None = None  # how many the run must have; null takes every free one
    gpu_type: str | None = None  # Ray's name for the model, such as A100; null takes any one model
    cpu_workers: int | None = None  # workers when there is no GPU; null is one a core, up to 8
    address: str | None = None  # a Ray cluster to attach to; null reads RAY_ADDRESS, else Ray starts embedded
    simulate: bool = False  # run the pool as logical GPUs on CPU, with no timing
    wait_s: float = 30.0  # how long a run waits for its pool, or with no worker left, for one to return
    gpu_memory_gb: int | None = None  # the GPU's size as it is sold, such as 80; null takes any one size
    # Let embedded Ray take GPUs that other programs are using.
    share_gpus: bool = field(default_factory=lambda: os.environ.get("ORCHESTRATOR_SHARE_GPUS") in ("1", "true"))
    engines: int | None = None  # engine processes on each GPU; null suits its cores, its memory and the sweep's size


@dataclass(frozen=True)
class SuiteConfig:
    name: str = "sample"
    path: str | None = None  # a file, folder or glob of rows; for edge, the rows or problems to derive from
    synthetic: bool = False  # keep the rows marked is_synthetic, which no model calls
    precision: str = "fp32"  # or fp16 or bf16: what KernelBench's models and inputs are cast to


@dataclass(frozen=True)
class OperatorsConfig:
    family: str | None = None  # one family; null is all
    include: list[str] = field(default_factory=list)  # globs of operators; empty is all
    exclude: list[str] = field(default_factory=list)  # globs of operators
    models: list[str] = field(default_factory=list)  # globs of models; empty is all
    top: int | None = None  # keep the N largest cases of each operator
    cases: list[str] = field(default_factory=list)  # case ids; empty is all
    changed_since: str | None = None  # a run; leaves out the cases whose results in it still hold


@dataclass(frozen=True)
class MeasureConfig:
    timing: bool = True  # false checks without timing
    timeout_s: float = 120.0  # for one case, apart from its builds
    build_timeout_s: float | None = None  # for the builds of one case; null is five times timeout_s
    tolerance: str = "strict"  # or tf32, or a multiple of the bound such as 4x
    sanitize: int = 0  # how many cases of each operator also run under compute-sanitizer
    cache: str = "auto"  # on a GPU: steady, cold, warm, or auto (the baseline's mode, else steady)
    timer: str = "auto"  # for cache=cold: cupti, events, or auto (CUPTI where it works)
    precision_pct: float = 1.0  # sampling stops once the speedup's 95% interval is within this
    min_samples: int = 8  # a side
    max_samples: int = 64  # a side
    budget_ms: float = 8.0  # past min_samples, sampling stops after this much wall time

    @property
    def build_limit_s(self) -> float:
        return self.build_timeout_s or 5 * self.timeout_s

    @property
    def cache_mode(self) -> CacheMode:
        if self.cache == "auto":  # A timer can be chosen only for single calls, so naming one asks for those.
            return CacheMode.STEADY if self.timer == "auto" else CacheMode.COLD
        return CacheMode(self.cache)


@dataclass(frozen=True)
class LakeConfig:
    uri: str = "results"  # a folder, or s3://bucket/prefix


@dataclass(frozen=True)
class TuneConfig:
    """Only `tune` takes these, so they are no part of a `Config`."""

    space: dict[str, list[Any]] = field(default_factory=dict)  # the values to try for each keyword argument
    trials: int = 1000  # the most settings that are screened on one case
    budget_s: float | None = None  # screening stops after this much wall time
    within_pct: float = 3.0  # how much slower than its best a case may be, so as to share a config
    reuse: bool = True  # take the lake's trials of the same code, settings and GPU model

    def __post_init__(self) -> None:
        for name, value in {"trials": self.trials, "budget_s": self.budget_s}.items():
            if value is not None and not value > 0:
                raise UserError(f"tune.{name} must be above 0, not {value}.")
        if not self.within_pct >= 0:
            raise UserError(f"tune.within_pct cannot be {self.within_pct}.")


@dataclass(frozen=True)
class Config:
    backend: dict[str, Any] = field(default_factory=dict)  # _target_, an optional name, and the class's arguments
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    suite: SuiteConfig = field(default_factory=SuiteConfig)
    operators: OperatorsConfig = field(default_factory=OperatorsConfig)
    measure: MeasureConfig = field(default_factory=MeasureConfig)
    lake: LakeConfig = field(default_factory=LakeConfig)
    sandbox: Sandbox = field(default_factory=Sandbox)  # for submissions; a sweep runs your own code, and has none
    plugins: list[str] = field(default_factory=list)  # modules or .py files for workers to import: operators, recipes
    seed: int = 0  # inputs depend on this and the case id alone
    resume: str | None = None  # a run to finish
    baseline: str | None = None  # a run to judge this one against, or accepted
    tags: dict[str, str] = field(default_factory=dict)  # stored with the run

    def __post_init__(self) -> None:
        _validate(self)

    @property
    def worker_measure(self) -> MeasureConfig:
        """What the workers are told to measure. Simulated GPUs are never timed."""
        return replace(self.measure, timing=False) if self.cluster.simulate else self.measure


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in config.items():
        found |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return found


def holds_target(value: Any) -> bool:
    """Whether an argument of a backend names something for Hydra to call, at any depth."""
    if isinstance(value, dict):
        return "_target_" in value or any(map(holds_target, value.values()))
    return isinstance(value, list) and any(map(holds_target, value))


def _validate(config: Config) -> None:
    """Refuse values that have the right type and still make no sense."""
    cluster, measure = config.cluster, config.measure
    positive = {
        "cluster.gpus": cluster.gpus,
        "cluster.gpu_memory_gb": cluster.gpu_memory_gb,
        "cluster.cpu_workers": cluster.cpu_workers,
        "cluster.engines": cluster.engines,
        "cluster.wait_s": cluster.wait_s,
        "operators.top": config.operators.top,
        "measure.timeout_s": measure.timeout_s,
        "measure.build_timeout_s": measure.build_timeout_s,
        "measure.precision_pct": measure.precision_pct,
        "measure.budget_ms": measure.budget_ms,
        "sandbox.memory_gb": config.sandbox.memory_gb,
        "sandbox.disk_gb": config.sandbox.disk_gb,
        "sandbox.processes": config.sandbox.processes,
    }
    for key, value in positive.items():
        if value is not None and not value > 0:
            raise UserError(f"{key} must be above 0, not {value}.")
    require_choice("cluster.device", cluster.device, ["auto", "gpu", "cpu"])
    require_choice("suite.precision", config.suite.precision, ["fp32", "fp16", "bf16"])
    validate_measure(measure)
    if cluster.device == "cpu" and (cluster.gpus or cluster.gpu_type or cluster.gpu_memory_gb or cluster.simulate):
        raise UserError("cluster=cpu has no GPUs to count, pick or simulate. Its size is cluster.cpu_workers.")
    if cluster.simulate and not cluster.gpus:
        raise UserError("cluster.simulate=true needs a pool to simulate, such as cluster=8xA100 or cluster.gpus=4.")
    if not config.lake.uri:
        raise UserError("lake.uri is empty. Give a folder or s3://bucket/prefix.")


def validate_measure(measure: MeasureConfig) -> None:
    require_choice("measure.timer", measure.timer, ["auto", "cupti", "events"])
    require_choice("measure.cache", measure.cache, ["auto", *CacheMode])
    Tolerance.parse(measure.tolerance)
    if measure.timer != "auto" and measure.cache_mode is not CacheMode.COLD:
        raise UserError(f"measure.cache={measure.cache} has one timer. measure.timer={measure.timer} goes with cold.")
    if not 3 <= measure.min_samples <= measure.max_samples:
        raise UserError("measure.min_samples must be at least 3, and at most measure.max_samples.")
    if measure.sanitize < 0:
        raise UserError(f"measure.sanitize is a number of cases for each operator, and cannot be {measure.sanitize}.")


def require_choice(key: str, value: str, choices: list[str]) -> None:
    if value not in choices:
        raise UserError(f"{key} cannot be '{value}'. The options are {', '.join(choices)}.{suggestion(value, choices)}")
