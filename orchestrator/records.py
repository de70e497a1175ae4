"""The plain data that passes between the driver, the workers and the lake."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import IntEnum, StrEnum
from typing import Annotated, Any

# Goes up when inputs or timing change enough to move results. Times are compared only within one version.
METHOD_VERSION = 3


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
    RANKS_SHARE_GPU = "ranks_share_gpu"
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
class SuiteRow:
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
    in_build: bool = False  # A compiler was running.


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
    """The outcome of one case. Each field after `case` is a column of the lake's table `measurements`.

    To add a column, declare it here with its meaning and a default of None, and run `python -m harness.reference`.
    A field of the same name in the engine's `Verdict`, `Timing` or `GpuState` fills it. Any other source needs a line
    in `as_row`.
    """

    case: Case
    status: Annotated[Status, "The verdict"] = Status.PASSED
    reason: Annotated[str | None, "Why, for every status but `passed`"] = None
    traceback: Annotated[str | None, "The Python traceback of a failure that raised or crashed"] = None
    printed: Annotated[str | None, "The end of what a failing candidate printed"] = None
    flags: Annotated[list[str], "Caveats"] = field(default_factory=list)
    adaptation: Annotated[str | None, "What was changed, where the case cannot run as recorded"] = None
    attempts: Annotated[int, "Times the case was started, counting those that killed a worker"] = 1
    check: Annotated[str | None, "The kind of check applied"] = None
    max_abs_error: Annotated[float | None, "Largest difference from eager, on ordinary inputs"] = None
    max_rel_error: Annotated[
        float | None, "Largest difference relative to eager's element, or to its output's RMS if larger"
    ] = None
    capturable: Annotated[bool | None, "Whether the candidate can be captured in a CUDA graph, and replays rightly"] = (
        None
    )
    repeatable: Annotated[
        bool | None, "Whether two calls gave the same bits; null if they did not, and nor did eager's"
    ] = None
    custom_kernel: Annotated[
        bool | None, "Whether a solution's own kernels make its result; only on `passed` rows of a problem"
    ] = None
    findings: Annotated[list[str] | None, "What compute-sanitizer found; null if the case did not run under it"] = None
    loaded_files: Annotated[
        list[str] | None,
        "What the worker's candidates had loaded beyond the digest, each as `HASH NAME`. Null if there was nothing, "
        "or an earlier row of this operator lists it all",
    ] = None
    reference_us: Annotated[
        float | None, "Eager's time on the device, µs: the mean of the middle half of the samples"
    ] = None
    candidate_us: Annotated[float | None, "The candidate's time, µs, likewise"] = None
    speedup: Annotated[float | None, "`reference_us / candidate_us`; only on `passed` rows that earned one"] = None
    speedup_low: Annotated[float | None, "Lower end of the speedup's 95% interval"] = None
    speedup_high: Annotated[float | None, "Upper end of that interval"] = None
    reference_call_us: Annotated[
        float | None, "Eager's time for each call made back to back from Python, µs, launch included"
    ] = None
    candidate_call_us: Annotated[float | None, "The candidate's, likewise"] = None
    call_speedup: Annotated[
        float | None, "`reference_call_us / candidate_call_us`; only on `passed` rows that earned one"
    ] = None
    call_speedup_low: Annotated[float | None, "Lower end of its 95% interval"] = None
    call_speedup_high: Annotated[float | None, "Upper end of that interval"] = None
    reference_samples_us: Annotated[list[float] | None, "Eager's samples, µs, in the order taken"] = None
    candidate_samples_us: Annotated[list[float] | None, "The candidate's samples, µs, in the order taken"] = None
    reference_host_us: Annotated[float | None, "Median host time to launch eager, µs"] = None
    candidate_host_us: Annotated[float | None, "Median host time to launch the candidate, µs"] = None
    reference_first_call_us: Annotated[float | None, "Wall time of eager's first call, µs, planning included"] = None
    candidate_first_call_us: Annotated[
        float | None, "Wall time of the candidate's first call, µs, compilation included"
    ] = None
    timer: Annotated[
        str | None, "`burst`, `cupti`, `events` or `wall`; with ranks on GPUs, `burst over INTERCONNECT`"
    ] = None
    stop_reason: Annotated[str | None, "Why sampling stopped: `precise`, `budget`, `max_samples` or `no_kernel`"] = None
    bytes: Annotated[
        int | None,
        "Bytes that the operator must read and write. What a stride, a crop or an index skips is left out",
    ] = None
    flops: Annotated[int | None, "Floating-point operations, for matrix products, convolutions and attention"] = None
    peak_memory_bytes: Annotated[int | None, "Peak GPU memory allocated while checking and timing the case, bytes"] = (
        None
    )
    worker_rss_bytes: Annotated[int | None, "The worker's resident host memory after the case, bytes"] = None
    sm_clock_mhz: Annotated[int | None, "SM clock after timing, MHz"] = None
    memory_clock_mhz: Annotated[int | None, "Memory clock after timing, MHz"] = None
    power_w: Annotated[
        float | None, "The GPU's power draw after timing, W; an H100 averages it over the last second"
    ] = None
    power_limit_w: Annotated[float | None, "The power limit in force on the GPU, W"] = None
    reference_kernels: Annotated[
        list[str] | None, "The CUDA kernels that eager launched, sorted; null unless timed in a graph"
    ] = None
    ranks: Annotated[int | None, "How many ranks the case has; null if it does not use `torch.distributed`"] = None
    interconnect: Annotated[str | None, "What joins its ranks, such as `NVLink`, `PCIe`, `shared GPU` or `gloo`"] = None
    rank_us: Annotated[list[float] | None, "The candidate's time on each rank, µs"] = None
    bus_gb_per_s: Annotated[float | None, "The candidate's bus bandwidth, GB/s, as nccl-tests defines it"] = None
    wall_s: Annotated[float | None, "Wall time that the worker spent on the case, s"] = None
    measured_at: Annotated[datetime, "When the case started"] = field(default_factory=lambda: datetime.now(UTC))

    def as_incorrect(self, reason: str) -> "Measurement":
        """For a fault that is found after the row has been made. Only a row that passed has a speedup."""
        speedups: dict[str, Any] = {name: None for name in self.__slots__ if "speedup" in name}
        return replace(self, status=Status.INCORRECT, reason=reason, **speedups)


@dataclass(frozen=True, slots=True)
class Seat:
    """Where one rank runs."""

    node: str
    gpu: str | None  # As CUDA_VISIBLE_DEVICES names it.
    address: str  # The one by which the cluster knows the node.
    port: int  # It is kept for the group's store, should this be rank 0 of several nodes.


@dataclass(frozen=True, slots=True)
class Rank:
    """One of the processes of a case that spans GPUs."""

    number: int
    seats: tuple[Seat, ...]  # Of all the ranks. Those on one node are together.
    store_file: str  # Where the ranks meet if they are all on one node.

    @property
    def here(self) -> Seat:
        return self.seats[self.number]

    @property
    def on_this_node(self) -> list[Seat]:
        return [seat for seat in self.seats if seat.node == self.here.node]

    @property
    def first_on_node(self) -> int:
        return self.seats.index(self.on_this_node[0])

    @property
    def nodes(self) -> int:
        return len({seat.node for seat in self.seats})

    @property
    def shares_gpus(self) -> bool:
        return len(set(self.seats)) < len(self.seats)


class Waits(IntEnum):
    """What a rank that did not finish was waiting for. The lower it is, the likelier that it held up the others."""

    NOTHING = 0
    COLLECTIVE = 1  # Or its GPU.
    RANKS = 2  # It had made its call.


@dataclass(frozen=True, slots=True)
class RankResult:
    """It has a row or a fault. A rank that was halted because another had failed has the fault of a timeout."""

    rank: int
    row: Measurement | None = None
    fault: Fault | None = None
    waits: Waits = Waits.NOTHING


@dataclass(frozen=True, slots=True)
class Evaluation:
    """The result of one submission. Each field is a column of the lake's table `evaluations`."""

    key: Annotated[str, "Hash of the problem, the solution, the settings, the GPU model and the software"]
    status: Annotated[Status, "That of the first case that did not pass, or `passed`"]
    compiled: Annotated[bool, "Whether the solution was imported, and all of its kernels built"] = False
    passed: Annotated[bool, "Whether every case passed, and another process confirmed that"] = False
    custom_kernel: Annotated[bool, "Whether it passed, and its own kernels make its result"] = False
    custom_share: Annotated[float | None, "The share of its time on a GPU that its own kernels take"] = None
    speedup: Annotated[float | None, "On the device; for several cases, the geometric mean. Only if it passed"] = None
    speedup_low: Annotated[float | None, "Lower end of the speedup's 95% interval"] = None
    speedup_high: Annotated[float | None, "Upper end of that interval"] = None
    call_speedup: Annotated[float | None, "The same for calls from Python, launch included"] = None
    reference_us: Annotated[float | None, "The reference's time on the device, µs, summed over the cases"] = None
    candidate_us: Annotated[float | None, "The solution's, likewise"] = None
    feedback: Annotated[str, "What is wrong, or how it did, in a few lines"] = ""
    flags: Annotated[tuple[str, ...], "Those of its cases"] = ()
    seconds: Annotated[dict[str, float], "Where the wall time went, by stage, with a `total`"] = field(
        default_factory=dict
    )
    problem: Annotated[str | None, "The problem's name, or the operator"] = None
    cases: Annotated[int, "How many cases it had to pass"] = 0
    evaluated_at: Annotated[datetime, "When it was judged"] = field(default_factory=lambda: datetime.now(UTC))


Setting = dict[str, Any]  # A value for each of a kernel's launch parameters.


class Stage(StrEnum):
    """What a trial of `tune` does."""

    LIST = "list"  # It finds out which settings the case has.
    SCREEN = "screen"  # It times a few calls, and checks nothing.
    CHECK = "check"  # It checks and times the case, as a sweep does.
    CONFIRM = "confirm"  # The same again, for the winner.


@dataclass(frozen=True, slots=True)
class Trial:
    stage: Stage
    setting: Setting  # To list the settings: the values of each keyword.
    cutoff_us: float = float("inf")  # Screening ends early for a setting that is slower.


@dataclass(frozen=True, slots=True)
class SearchSpace:
    """A case's settings. Each joins one option from every axis."""

    axes: list[list[Setting]]
    default: Setting | None  # What the kernel does if it is left alone, where that is known.
    arguments: tuple[Any, ...]  # Of the case's call, as a table of tuned settings describes them.


StoredTrials = dict[str, dict[tuple[Stage, str], Measurement]]  # By case id, and then by stage and setting as JSON.
