"""The plain data that passes between the driver, the workers and the lake."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

# Goes up when inputs or timing change enough to move results. Times are compared only within one version.
METHOD_VERSION = 1


class Status(StrEnum):
    PASSED = "passed"
    INCORRECT = "incorrect"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    UNSUPPORTED = "unsupported"
    SKIPPED = "skipped"
    REFERENCE_FAILED = "reference_failed"
    CHECK_FAILED = "check_failed"  # The checker itself raised.


FAILURES = (Status.INCORRECT, Status.ERROR, Status.CRASHED, Status.TIMEOUT)
VERDICTS = (Status.PASSED, *FAILURES)  # the statuses that say something about the candidate


class Flag(StrEnum):
    ADAPTED = "adapted"
    BELOW_FLOOR = "below_floor"
    BOOST_CLOCKS = "boost_clocks"
    BOUNDS_UNCHECKED = "bounds_unchecked"
    CALLS_REFERENCE = "calls_reference"
    FEW_CORES = "few_cores"
    INTERMITTENT = "intermittent"
    INTERPRETED = "interpreted"
    NOISY = "noisy"
    NOT_SANITIZED = "not_sanitized"
    NO_GRAPH = "no_graph"
    NO_KERNEL = "no_kernel"
    OVERCOUNTED = "overcounted"
    SHARED = "shared"
    SIMULATED = "simulated"
    THROTTLED = "throttled"
    TOLERATED = "tolerated"
    USES_TORCH = "uses_torch"
    WEAK = "weak"


# A speedup is `noisy` if the top of its interval is more than this many times the bottom. Of 28,525 speedups on the
# device of an H100, 99% are within 1.15, and the widest is 1.68.
NOISY_RATIO = 2.0

# What to do about rows that are flagged `weak`.
WEAK_ADVICE = (
    "Their inputs could not tell a wrong kernel from a right one, so give each operator an @orchestrator.recipe that "
    "draws its integers over their whole range and makes its result vary (docs/checking.md#custom-operators). "
    "A fused problem gives such values with inputs= (docs/fused-kernels.md#settings)."
)


class CacheMode(StrEnum):
    """The state of a GPU's L2 cache while calls are timed. Times compare only within one mode."""

    STEADY = "steady"
    COLD = "cold"
    WARM = "warm"


class Side(StrEnum):
    """Whose code is running. Making inputs and comparing outputs count as the reference's."""

    REFERENCE = "reference"
    CANDIDATE = "candidate"


@dataclass(frozen=True, slots=True)
class Row:
    """One line of a suite, with the id of its case."""

    case_id: str
    op: str
    args: str
    model: str | None
    calls: int | None


@dataclass(frozen=True, slots=True)
class Case:
    """A distinct operator and arguments, and every row that asked for it."""

    id: str
    op: str
    args: str
    family: str
    models: tuple[str, ...] = ()
    calls: int | None = 1


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a worker process cannot go on, and what it was doing."""

    case_id: str
    side: Side
    status: Status  # CRASHED or TIMEOUT
    detail: str
    explained: bool = True  # false if the process just vanished
    traceback: str | None = None
    printed: str | None = None
    outside: bool = False  # A signal from elsewhere ended or froze the process.
    raised: bool = False  # The worker's own code raised, outside both sides' calls.


@dataclass(frozen=True, slots=True)
class Environment:
    """What a worker found when it started."""

    host: str
    device: str  # "cuda" or "cpu"
    backend_digest: str
    versions: dict[str, str | None]  # must be equal on every worker of a run
    torch_flags: dict[str, str]
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    gpu_memory_bytes: int | None = None
    copy_gb_per_s: float | None = None
    matmul_tflops: float | None = None
    cache: str | None = None  # The CacheMode, if it times on a GPU.
    plans_launches: bool = False  # As the backend declares it.


@dataclass(frozen=True, slots=True)
class Measurement:
    """The outcome of one case. lake/schema.py says what each field means."""

    case: Case
    status: Status = Status.PASSED
    reason: str | None = None
    traceback: str | None = None
    printed: str | None = None
    findings: list[str] | None = None
    loaded_files: list[str] | None = None
    flags: list[str] = field(default_factory=list)
    adaptation: str | None = None
    attempts: int = 1
    check: str | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    capturable: bool | None = None
    repeatable: bool | None = None
    reference_us: float | None = None
    candidate_us: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    reference_call_us: float | None = None
    candidate_call_us: float | None = None
    call_speedup: float | None = None
    call_speedup_low: float | None = None
    call_speedup_high: float | None = None
    reference_samples_us: list[float] | None = None
    candidate_samples_us: list[float] | None = None
    reference_host_us: float | None = None
    candidate_host_us: float | None = None
    reference_first_call_us: float | None = None
    candidate_first_call_us: float | None = None
    timer: str | None = None
    stop_reason: str | None = None
    bytes: int | None = None
    flops: int | None = None
    peak_memory_bytes: int | None = None
    worker_rss_bytes: int | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    reference_kernels: list[str] | None = None
    wall_s: float | None = None
    measured_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def as_incorrect(self, reason: str) -> "Measurement":
        """For a fault that is found after the row has been made. Only a row that passed has a speedup."""
        speedups: dict[str, Any] = {name: None for name in self.__slots__ if "speedup" in name}
        return replace(self, status=Status.INCORRECT, reason=reason, **speedups)
