"""The tables. A released schema only ever gains nullable columns, so every old part stays readable."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from orchestrator.lake.results import TIME_COLUMNS
from orchestrator.records import METHOD_VERSION, Environment, Flag, Measurement

SCHEMA_VERSION = 3

_TEXT, _INT, _FLOAT, _TIME = pa.string(), pa.int64(), pa.float64(), pa.timestamp("us", "UTC")
_TEXTS, _SAMPLES = pa.list_(_TEXT), pa.list_(pa.float32())

# Name: type and meaning. results/README.md shows these to analysts, and a test keeps the two equal.
_EVERY_TABLE = {
    "schema_version": (_INT, "Version of the lake's format"),
    "run_id": (_TEXT, "The run, as `r<UTC date>-<time>-<random>`"),
}
_CASE = {
    "case_id": (_TEXT, "Hash of the operator and arguments; the same in every run"),
    "op": (_TEXT, "Operator, as recorded"),
    "args": (_TEXT, "Arguments, as recorded"),
}
_SOFTWARE = {
    "backend": (_TEXT, "Where the candidates came from"),
    "backend_digest": (_TEXT, "Hash of the backend's code"),
    "gpu_name": (_TEXT, "GPU model; null on CPU and in simulation"),
    "torch_version": (_TEXT, "PyTorch version"),
    "triton_version": (_TEXT, "Triton version"),
    "driver_version": (_TEXT, "NVIDIA driver version"),
    "method_version": (_INT, "Version of the inputs and timing; times compare only within one"),
    "cache": (_TEXT, "`steady`, `cold` or `warm`; null without timing on a GPU, and in version 1, which is `cold`"),
}
COLUMNS: dict[str, dict[str, tuple[pa.DataType, str]]] = {
    "measurements": {
        **_EVERY_TABLE,
        **_CASE,
        "family": (_TEXT, "Operator family"),
        "models": (_TEXTS, "Models that make this call"),
        "calls": (_INT, "How often they make it, in all"),
        "status": (_TEXT, "The verdict"),
        "reason": (_TEXT, "Why, for every status but `passed`"),
        "traceback": (_TEXT, "The Python traceback of a failure that raised or crashed"),
        "printed": (_TEXT, "The end of what a failing candidate printed"),
        "flags": (_TEXTS, "Caveats"),
        "adaptation": (_TEXT, "What was changed, where the case cannot run as recorded"),
        "attempts": (_INT, "Times the case was started, counting those that killed a worker"),
        "check": (_TEXT, "The kind of check applied"),
        "max_abs_error": (_FLOAT, "Largest difference from eager, on ordinary inputs"),
        "max_rel_error": (_FLOAT, "Largest difference relative to eager's element, or to its output's RMS if larger"),
        "capturable": (pa.bool_(), "Whether the candidate can be captured in a CUDA graph, and replays rightly"),
        "repeatable": (pa.bool_(), "Whether two calls gave the same bits; null if they did not, and nor did eager's"),
        "findings": (_TEXTS, "What compute-sanitizer found; null if the case did not run under it"),
        "loaded_files": (
            _TEXTS,
            "What the worker's candidates had loaded beyond the digest, each as `HASH NAME`. Null if there was "
            "nothing, or an earlier row of this operator lists it all",
        ),
        "reference_us": (_FLOAT, "Eager's time on the device, µs: the mean of the middle half of the samples"),
        "candidate_us": (_FLOAT, "The candidate's time, µs, likewise"),
        "speedup": (_FLOAT, "`reference_us / candidate_us`; only on `passed` rows that earned one"),
        "speedup_low": (_FLOAT, "Lower end of the speedup's 95% interval"),
        "speedup_high": (_FLOAT, "Upper end of that interval"),
        "reference_call_us": (_FLOAT, "Eager's time for each call made back to back from Python, µs, launch included"),
        "candidate_call_us": (_FLOAT, "The candidate's, likewise"),
        "call_speedup": (_FLOAT, "`reference_call_us / candidate_call_us`; only on `passed` rows that earned one"),
        "call_speedup_low": (_FLOAT, "Lower end of its 95% interval"),
        "call_speedup_high": (_FLOAT, "Upper end of that interval"),
        "reference_samples_us": (_SAMPLES, "Eager's samples, µs, in the order taken"),
        "candidate_samples_us": (_SAMPLES, "The candidate's samples, µs, in the order taken"),
        "reference_host_us": (_FLOAT, "Median host time to launch eager, µs"),
        "candidate_host_us": (_FLOAT, "Median host time to launch the candidate, µs"),
        "reference_first_call_us": (_FLOAT, "Wall time of eager's first call, µs, planning included"),
        "candidate_first_call_us": (_FLOAT, "Wall time of the candidate's first call, µs, compilation included"),
        "timer": (_TEXT, "`burst`, `cupti`, `events` or `wall`"),
        "stop_reason": (_TEXT, "Why sampling stopped: `precise`, `budget`, `max_samples` or `no_kernel`"),
        "bytes": (
            _INT,
            "Bytes that the operator must read and write. What a stride, a crop or an index passes over is left out",
        ),
        "flops": (_INT, "Floating-point operations, for matrix products, convolutions and attention"),
        "peak_memory_bytes": (_INT, "Peak GPU memory allocated while checking and timing the case, bytes"),
        "worker_rss_bytes": (_INT, "The worker's resident host memory after the case, bytes"),
        "sm_clock_mhz": (_INT, "SM clock after timing, MHz"),
        "memory_clock_mhz": (_INT, "Memory clock after timing, MHz"),
        "power_w": (_FLOAT, "The GPU's power draw after timing, W; an H100 averages it over the last second"),
        "power_limit_w": (_FLOAT, "The power limit in force on the GPU, W"),
        "reference_kernels": (
            _TEXTS,
            "The CUDA kernels that eager launched, sorted; null unless timed in a graph",
        ),
        "wall_s": (_FLOAT, "Wall time that the worker spent on the case, s"),
        "measured_at": (_TIME, "When the case started"),
        "worker": (_INT, "The worker's slot in the pool"),
        "host": (_TEXT, "The worker's machine"),
        "gpu_uuid": (_TEXT, "The worker's GPU"),
        **_SOFTWARE,
    },
    "cases": {
        **_EVERY_TABLE,
        **_CASE,
        "model": (_TEXT, "The model that makes the call"),
        "calls": (_INT, "How often: 1 if the suite has no counts; null if it has only a total, in a row with no model"),
    },
    "runs": {
        **_EVERY_TABLE,
        "event": (_TEXT, "`start`, `resume` or `finish`; a killed run has no `finish`"),
        "occurred_at": (_TIME, "When it happened"),
        "parent_run_id": (_TEXT, "The run whose suspected regressions this run measured again"),
        "suite": (_TEXT, "Where the rows came from"),
        "cases": (_INT, "Cases planned"),
        "workers": (_INT, "Workers at the start"),
        "tags": (pa.map_(_TEXT, _TEXT), "The user's tags"),
        "command": (_TEXTS, "The command line's arguments"),
        "config": (_TEXT, "The resolved config, as JSON"),
        "environment": (_TEXT, "The first worker's device, versions and PyTorch flags, as JSON"),
        "copy_gb_per_s": (_FLOAT, "Measured copy rate, GB/s, counting reads and writes"),
        "matmul_tflops": (_FLOAT, "Measured f16 matrix product rate, TFLOP/s"),
        **_SOFTWARE,
        "outcome": (_TEXT, "On `finish`: `complete`, `incomplete` or `interrupted`"),
        "statuses": (pa.map_(_TEXT, _INT), "On `finish`: the run's rows by status"),
        "wall_s": (_FLOAT, "On `finish`: wall time since the last `start` or `resume`, s"),
        "notes": (_TEXTS, "On `finish`: lost nodes, retired GPUs, and why an incomplete run stopped"),
    },
}
COLUMNS["acceptances"] = {
    **_EVERY_TABLE,
    "accepted_at": (_TIME, "When `accept` made this run's results the accepted levels"),
    "reason": (_TEXT, "Why, in the user's words"),
    "until": (pa.date32(), "The last day, in UTC, on which it holds; null is for good"),
    "case_ids": (_TEXTS, "The cases accepted; null is the whole run"),
    "seen_run_ids": (_TEXTS, "The runs that the lake had then. Only other runs can move the accepted levels again"),
}
COLUMNS["levels"] = {
    **_EVERY_TABLE,
    "case_id": _CASE["case_id"],
    "source_run_id": (_TEXT, "The run that made this measurement, one of the few that the case's level rests on"),
    **{name: COLUMNS["measurements"][name] for name in ("status", "timer", "flags", "gpu_uuid")},
    **{name: (pa.float32(), COLUMNS["measurements"][name][1]) for name in TIME_COLUMNS},
    "accepted_at": (_TIME, "When `accept` last moved the level"),
    "until": (pa.date32(), "The last day of a temporary level, which till then hides the case's other level"),
    "faster_runs": (_INT, "Runs in a row that were faster than the level, and not confirmed"),
    "settled": (pa.bool_(), "Whether the level's first row is the median of three runs, from `source_run_id` on"),
    "recovery_speedup": (_FLOAT, "Set while the case is slower: the speedup that ends the alarm in a new series"),
    "based_on": (_TEXTS, "On the first row: the runs, and acceptances by `accepted_at`, that the levels account for"),
}
SCHEMAS = {
    table: pa.schema([(name, kind) for name, (kind, _) in columns.items()]) for table, columns in COLUMNS.items()
}


@dataclass(frozen=True)
class Stamp:
    """What every row of a run has in common."""

    run_id: str
    backend: str
    simulated: bool

    def columns(self, environment: Environment) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "backend": self.backend,
            "backend_digest": environment.backend_digest,
            "gpu_name": environment.gpu_name,
            "method_version": METHOD_VERSION,
            "cache": environment.cache,
            **{f"{name}_version": environment.versions[name] for name in ("torch", "triton", "driver")},
        }


def build(table: str, rows: list[dict[str, Any]]) -> pa.Table:
    return pa.Table.from_pylist([{"schema_version": SCHEMA_VERSION, **row} for row in rows], SCHEMAS[table])


def measurement_table(found: list[Measurement], stamp: Stamp, environment: Environment, worker: int | None) -> pa.Table:
    shared = stamp.columns(environment)
    if worker is not None:
        shared |= {"worker": worker, "host": environment.host, "gpu_uuid": environment.gpu_uuid}
    rows = []
    for measurement in found:
        case = measurement.case
        row = {name: getattr(measurement, name) for name in Measurement.__slots__} | shared
        row |= {"case_id": case.id, "op": case.op, "args": case.args, "family": case.family}
        row |= {"models": case.models, "calls": case.calls}
        row["flags"] = sorted({*measurement.flags, *([Flag.SIMULATED] if stamp.simulated else [])})
        rows.append(row)
    return build("measurements", rows)
