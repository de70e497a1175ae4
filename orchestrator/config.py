"""Typed schemas of the Hydra groups in conf/.

A `Config` is frozen, and validates itself as it is built. A command builds one in `cli.composition.settle`. A derived
run (a variant, a second measurement, a commit under bisect) builds its own with `dataclasses.replace`.

Each field's comment, beside it or on the line above, is its entry in docs/reference.md.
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
    device: str = "auto"  # gpu or cpu. auto means gpu, unless the command starts Ray on a machine with none
    gpus: int | None = None  # How many GPUs the run must have. null takes every free one
    gpu_type: str | None = None  # Ray's name for the GPU model, such as A100
    cpu_workers: int | None = None  # Workers when there is no GPU. null means one per core, up to 8
    address: str | None = None  # A Ray head's HOST:PORT, or auto. null uses RAY_ADDRESS, or else starts Ray
    simulate: bool = False  # Run the pool on the CPU, with no timing
    wait_s: float = 30.0  # How long to wait for the pool, or for a new worker after all are lost
    gpu_memory_gb: int | None = None  # The GPU's memory as it is sold, such as 80
    # Also use this machine's GPUs that other programs are using. ORCHESTRATOR_SHARE_GPUS=1 changes the default
    share_gpus: bool = field(default_factory=lambda: os.environ.get("ORCHESTRATOR_SHARE_GPUS") in ("1", "true"))
    engines: int | None = None  # Engine processes per GPU. null chooses by cores, memory and the number of cases


@dataclass(frozen=True)
class SuiteConfig:
    name: str = "sample"  # Set by suite=
    path: str | None = None  # A file, folder or glob, for the suites file, problems and edge
    synthetic: bool = False  # Keep the rows marked is_synthetic, which no model calls
    precision: str = "fp32"  # Cast KernelBench's models and inputs to fp32, fp16 or bf16


@dataclass(frozen=True)
class OperatorsConfig:
    family: str | None = None  # Set by operators=
    include: list[str] = field(default_factory=list)  # Keep these operators: `relu`, `add*`, `aten.add.Tensor`
    exclude: list[str] = field(default_factory=list)  # Leave out these operators
    models: list[str] = field(default_factory=list)  # Keep the cases of these models: `resnet*`, `TIMM/*`
    top: int | None = None  # Keep the N cases of each operator that have the largest inputs
    cases: list[str] = field(default_factory=list)  # Keep the cases with these ids
    changed_since: str | None = None  # Keep only the cases that may have changed since this run


@dataclass(frozen=True)
class MeasureConfig:
    timing: bool = True  # false checks the kernels without timing them
    timeout_s: float = 120.0  # The time limit for one case, not counting compilation
    build_timeout_s: float | None = None  # The time limit for compiling one case. null means five times timeout_s
    tolerance: str = "strict"  # strict, tf32, or a multiple of the error bound such as 4x
    sanitize: int = 0  # How many cases of each operator also run under compute-sanitizer
    cache: str = "auto"  # The state of L2: steady, warm or cold. auto follows the baseline, or else is steady
    timer: str = "auto"  # For cache=cold: cupti or events. auto uses CUPTI where it works
    precision_pct: float = 1.0  # Sampling stops when the speedup's 95% interval is within this
    min_samples: int = 8  # The fewest samples of each side. A GPU may take half as many
    max_samples: int = 64  # The most samples of each side
    budget_ms: float = 8.0  # After min_samples, sampling stops at this much wall time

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
    uri: str = "results"  # A folder, or s3://bucket/prefix


@dataclass(frozen=True)
class TuneConfig:
    """Only `tune` takes these, so they are no part of a `Config`."""

    space: dict[str, list[Any]] = field(default_factory=dict)  # tune.space.NAME=1,2,4 or range(2,6): values to try
    trials: int = 1000  # The most settings to screen on one case
    budget_s: float | None = None  # Screening stops after this long. Every case gets 16 trials before any gets more
    within_pct: float = 3.0  # How much slower than its best a case may be, so that it can share a config
    reuse: bool = True  # Reuse stored trials. Turn it off after editing code outside the kernel folder

    def __post_init__(self) -> None:
        for name, value in {"trials": self.trials, "budget_s": self.budget_s}.items():
            if value is not None and not value > 0:
                raise UserError(f"tune.{name} must be above 0, not {value}.")
        if not self.within_pct >= 0:
            raise UserError(f"tune.within_pct cannot be {self.within_pct}.")


@dataclass(frozen=True)
class Config:
    backend: dict[str, Any] = field(default_factory=dict)  # [Its class, name and arguments](backends.md#settings)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    suite: SuiteConfig = field(default_factory=SuiteConfig)
    operators: OperatorsConfig = field(default_factory=OperatorsConfig)
    measure: MeasureConfig = field(default_factory=MeasureConfig)
    lake: LakeConfig = field(default_factory=LakeConfig)
    sandbox: Sandbox = field(default_factory=Sandbox)  # for submissions; a sweep runs your own code, and has none
    plugins: list[str] = field(default_factory=list)  # Modules or .py files that define custom operators and recipes
    seed: int = 0  # The inputs depend only on this and the case id
    resume: str | None = None  # A run to finish
    baseline: str | None = None  # A run to compare this one with, or accepted
    tags: dict[str, str] = field(default_factory=dict)  # Labels to store with the run, such as tags.branch=main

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
