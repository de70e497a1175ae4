"""Keeps a worker on the NUMA node of its GPU. From another node, each launch crosses the link between the sockets."""

import os

import pynvml

from orchestrator.platform import nvml
from orchestrator.platform.cores import pin_to
from orchestrator.platform.gpus import GpuInfo, all_gpus, visible_gpus

_MASK_WORDS = 64  # Of 64 cores each.


def stay_near_gpu(index: int | None = None) -> None:
    """Pins this process to the cores beside its one GPU, or the visible one with this index.

    Linux then gives it that node's memory too. It is left alone where the command may use too few of those cores for
    the GPUs that share them.
    """
    if len(gpus := visible_gpus() if index is None else visible_gpus()[index : index + 1]) != 1:
        return
    near, allowed = _cores_near(gpus[0]), os.sched_getaffinity(0)
    neighbours = sum(_cores_near(gpu) == near for gpu in all_gpus())
    if neighbours < len(near & allowed) < len(allowed):
        pin_to(near & allowed)


def _cores_near(gpu: GpuInfo) -> set[int]:
    handle = nvml.whole_gpu(nvml.handle_of(gpu.uuid))
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    mask = nvml.ask(lambda: pynvml.nvmlDeviceGetCpuAffinityWithinScope(handle, _MASK_WORDS, scope)) or ()
    return {64 * at + bit for at, word in enumerate(mask) if word for bit in range(64) if word >> bit & 1}
