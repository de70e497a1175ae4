"""On a worker's node: how many engine processes its share of the cores and of the memory can carry."""

import math

import psutil
import ray

from orchestrator.platform import checks, gpus
from orchestrator.platform.cores import usable_cores
from orchestrator.platform.findings import SetupFinding, Severity

MAX_ENGINES = 16
SUBMISSION_ENGINES = 8  # They build no extensions, and more of them would leave large problems no GPU memory.
# For each process. Its contexts and its memory for timing take half of its part of the GPU.
_GPU_BYTES, _HOST_BYTES = 55 * 10**8, 3 * 10**9


def engines(workers: int, device: str) -> int:
    """`workers` is the size of the whole pool. A CPU worker is a core, and so has one."""
    found = gpus.visible_gpus() if device == "cuda" else []
    if len(found) != 1 or not gpus.allows_several_processes(found[0]):
        return 1
    here = _workers_here(workers)
    by_cores = (usable_cores() - 1) // here  # Ray and the driver need one.
    by_host_memory = psutil.virtual_memory().available // here // _HOST_BYTES
    return max(1, min(by_cores, by_host_memory, gpus.free_bytes(found[0]) // _GPU_BYTES, MAX_ENGINES))


def builders(workers: int, device: str) -> int:
    """How many processes may run a compiler at once. Each takes as much of the host's memory as an engine process."""
    here = _workers_here(workers)
    by_host_memory = psutil.virtual_memory().available // here // _HOST_BYTES - SUBMISSION_ENGINES
    return max(1, min((usable_cores() - 2) // here, by_host_memory, MAX_ENGINES)) if device == "cuda" else 1


def short_of_cores(workers: int, device: str) -> bool:
    return cores(workers, device).level is not Severity.OK


def cores(workers: int, device: str) -> SetupFinding:
    return checks.check_cores(_workers_here(workers), device)


def _workers_here(workers: int) -> int:
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if ray.get_gpu_ids():
        return min(workers, int(nodes.get(ray.get_runtime_context().get_node_id(), {}).get("GPU", 1)))
    return math.ceil(workers / max(len(nodes), 1))
