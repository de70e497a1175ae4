"""The GPUs that this process may use, as NVML lists them. Reading them makes no CUDA context."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from orchestrator.platform import cuda_driver, nvml
from orchestrator.platform.gpu_models import GpuModel

_IDLE_BYTES = 1 << 30  # The driver keeps less than this for itself.


@dataclass(frozen=True)
class GpuInfo:
    """A GPU, or a MIG slice of one."""

    number: int  # As nvidia-smi shows it. CUDA may number it otherwise, so only its UUID is safe to select it by.
    uuid: str
    model: GpuModel


def visible_gpus() -> list[GpuInfo]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [] if hides_every_gpu() else _narrowed(all_gpus(), visible)


def hides_every_gpu() -> bool:
    """Whether CUDA_VISIBLE_DEVICES is one of the usual ways to ask for none. Then not even a broken driver matters."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def all_gpus() -> list[GpuInfo]:
    """In the order of nvidia-smi. A GPU that does not answer is left out."""
    if not nvml.start():
        return []
    count = nvml.ask(pynvml.nvmlDeviceGetCount) or 0
    return [gpu for index in range(count) for gpu in _gpus_at(index)]


def label_of(selector: str) -> str:
    """How a message names the GPU that a word of CUDA_VISIBLE_DEVICES selects."""
    return f"GPU {selector}" if selector.isdecimal() else selector


def other_user(gpu: GpuInfo) -> str | None:
    """Who else is computing on a GPU. This process and those that started it, such as a notebook, are only waiting."""
    if not (handle := nvml.handle_of(gpu.uuid)):
        return None
    if processes := nvml.computing(handle):
        ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
        return next((f"process {pid}" for pid in processes if pid not in ours), None)
    if nvml.ask(lambda: pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)):
        return None  # The memory in use is a desktop's.
    used = nvml.ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used)
    used = used or nvml.ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used) or 0
    return f"a hidden process that holds {used / 2**30:.0f} GiB" if used > _IDLE_BYTES else None


def allows_several_processes(gpu: GpuInfo) -> bool:
    """Clusters often set a GPU's compute mode to allow only one."""
    handle = nvml.whole_gpu(nvml.handle_of(gpu.uuid))
    return not nvml.ask(lambda: pynvml.nvmlDeviceGetComputeMode(handle))


def free_bytes(gpu: GpuInfo) -> int:
    """It is 0 where NVML cannot tell."""
    return nvml.ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(nvml.handle_of(gpu.uuid)).free) or 0


def _gpus_at(index: int) -> Iterator[GpuInfo]:
    whole = nvml.ask(lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
    handles = [whole]
    if whole and nvml.ask(lambda: pynvml.nvmlDeviceGetMigMode(whole)[0]):
        places = nvml.ask(lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(whole)) or 0
        handles = [_slice(whole, place) for place in range(places)]
    yield from filter(None, (_gpu(index, handle) for handle in handles if handle))


def _slice(whole: Any, index: int) -> Any:
    return nvml.ask(lambda: pynvml.nvmlDeviceGetMigDeviceHandleByIndex(whole, index))


def _gpu(number: int, handle: Any) -> GpuInfo | None:
    uuid = nvml.ask(lambda: pynvml.nvmlDeviceGetUUID(handle))
    name = nvml.ask(lambda: pynvml.nvmlDeviceGetName(handle))
    # A GPU that shares the host's memory reports none of its own.
    memory = nvml.ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total) or psutil.virtual_memory().total
    return GpuInfo(number, uuid, GpuModel(name, memory)) if uuid and name else None


def _narrowed(gpus: list[GpuInfo], visible: str | None) -> list[GpuInfo]:
    """As CUDA reads the variable: numbers, or the starts of UUIDs, up to the first that names nothing."""
    if visible is None:
        return gpus
    found: list[GpuInfo] = []
    for position, word in enumerate(word.strip() for word in visible.split(",")):
        if not word.isdecimal():
            named = [gpu for gpu in gpus if len(word) > 4 and gpu.uuid.startswith(word)]
        elif uuid := gpus and cuda_driver.uuid_of(position):  # Only CUDA knows how it numbers them.
            named = [gpu for gpu in gpus if gpu.uuid.endswith(uuid)]
        else:  # If CUDA cannot start, a worker will say why.
            named = [gpu for gpu in gpus if gpu.number == int(word)]
        if len(named) != 1 or named[0] in found:
            break
        found += named
    return found
