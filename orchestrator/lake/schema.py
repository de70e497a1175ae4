"""The tables. A released schema only ever gains nullable columns, so every old part stays readable."""

from dataclasses import dataclass, fields
from datetime import datetime
from types import NoneType, UnionType
from typing import Any, get_args

import pyarrow as pa

from orchestrator.lake.results import TIME_COLUMNS
from orchestrator.records import METHOD_VERSION, Environment, Evaluation, Flag, Measurement, Status

SCHEMA_VERSION = 3
TRIAL_RESULTS = ["status", "reason", "flags", "candidate_us", "candidate_samples_us", "reference_us", "speedup"]
TRIAL_RESULTS += ["wall_s", "measured_at"]

_TEXT, _INT, _FLOAT, _TIME = pa.string(), pa.int64(), pa.float64(), pa.timestamp("us", "UTC")
_TEXTS = pa.list_(_TEXT)
_ARROW_TYPES: dict[Any, pa.DataType] = {
    str: _TEXT,
    Status: _TEXT,
    int: _INT,
    float: _FLOAT,
    bool: pa.bool_(),
    datetime: _TIME,
    list[str]: _TEXTS,
    tuple[str, ...]: _TEXTS,
    dict[str, float]: pa.map_(_TEXT, _FLOAT),
    list[float]: pa.list_(pa.float32()),
}


def _columns_of(record: type) -> dict[str, tuple[pa.DataType, str]]:
    """The Arrow type and the meaning of each column that a dataclass declares."""
    columns = {}
    for field in fields(record):
        if field.name == "case":
            continue
        kind, meaning = get_args(field.type)
        if isinstance(kind, UnionType):
            (kind,) = set(get_args(kind)) - {NoneType}
        assert kind in _ARROW_TYPES, f"the column {field.name} is {kind}, which _ARROW_TYPES lacks"
        columns[field.name] = (_ARROW_TYPES[kind], meaning)
    return columns


# Name: type and meaning. `python -m harness.reference` copies these into results/README.md.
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
        **_columns_of(Measurement),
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
        "operator_digest": (_TEXT, "Hash of the operator's kernel and all that it may use; null in older runs"),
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
COLUMNS["evaluations"] = {
    **_EVERY_TABLE,
    **_columns_of(Evaluation),
    **{name: _SOFTWARE[name] for name in _SOFTWARE if not name.startswith("backend")},
}
COLUMNS["trials"] = {
    **_EVERY_TABLE,
    **_CASE,
    "key": (_TEXT, "Hash of the code, the measuring settings, the GPU model and the software"),
    "stage": (_TEXT, "`screen`, which checks nothing; `check`; or `confirm`, the winner's second measurement"),
    "setting": (_TEXT, "The parameters, as JSON. Each also has a column of its own, `param_NAME`"),
    **{name: COLUMNS["measurements"][name] for name in TRIAL_RESULTS},
    **_SOFTWARE,
}
WITHOUT_EVENTS = ("evaluations", "trials")  # The commands that write these make no run.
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
