"""`--profile`: the kernels that each side launches, and what Nsight Compute says of them."""

import csv
import json
import logging
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.debugging import alone
from orchestrator.engine.checking import settings
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.operators.operator import Kernel
from orchestrator.records import Case, Side
from orchestrator.redaction import shorten

log = logging.getLogger(__name__)

_METRICS = {
    "memory_pct": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "compute_pct": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "occupancy_pct": "sm__warps_active.avg.pct_of_peak_sustained_active",
}


@dataclass(frozen=True)
class ProfiledKernel:
    """A kernel, or a copy or a fill, which has no grid. The shares are of what the GPU can do."""

    side: Side
    name: str
    microseconds: float
    grid: list[int] | None
    block: list[int] | None
    registers: int | None
    shared_bytes: int | None
    memory_pct: float | None = None
    compute_pct: float | None = None
    occupancy_pct: float | None = None


def profile(code: SourceBundle, case: Case, candidate: Kernel, seed: int) -> list[ProfiledKernel]:
    device = torch.device("cuda", 0)
    with settings.pinned():
        operands = Operands.allocate(prepare(case, device).completed(), device)
        operands.fill(first_round(seed, case.id))
        operator = operands.prepared.call.operator
        kernels = {Side.REFERENCE: operator.reference, Side.CANDIDATE: operator.adopt(candidate)}
        launches = [launch for side, kernel in kernels.items() for launch in _traced(side, kernel, operands.clone())]
    return _with_counters(launches, code, case, seed)


def _traced(side: Side, kernel: Kernel, operands: Operands) -> list[ProfiledKernel]:
    call = operands.bind()
    torch.cuda.synchronize()
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
            call.run(kernel)
            torch.cuda.synchronize()
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    on_gpu = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    details = "grid", "block", "registers per thread", "shared memory"
    return [
        ProfiledKernel(side, event["name"], event["dur"], *map(event["args"].get, details))
        for event in sorted(on_gpu, key=lambda event: event["args"]["correlation"])
    ]


def _with_counters(launches: list[ProfiledKernel], code: SourceBundle, case: Case, seed: int) -> list[ProfiledKernel]:
    if not (ncu := alone.find_tool("ncu")):
        log.warning("ncu is not on PATH or in CUDA_HOME/bin, so throughput and occupancy are left out.")
        return launches
    options = "--csv --page raw --clock-control none --profile-from-start off --metrics"
    with alone.command(code, [case], seed, in_place=True, profile=True) as command:
        output = alone.output_of([ncu, *options.split(), ",".join(_METRICS.values()), *command], None)
    table = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    rows = [row for row in table if row["ID"]]  # The first row has the units.
    if len(rows) != sum(launch.grid is not None for launch in launches):
        said = " ".join(shorten(output, tail=300).split())
        log.warning(
            "Nsight Compute did not measure the same kernels, so throughput and occupancy are left out: %s", said
        )
        return launches
    counters = ({name: float(row[metric].replace(",", "")) for name, metric in _METRICS.items()} for row in rows)
    return [replace(launch, **next(counters)) if launch.grid else launch for launch in launches]  # type: ignore[arg-type]
