"""What the GPU is, what it can do, and what state it is in. NVML is only ever read."""

import os
import time
from dataclasses import dataclass

import pynvml
import torch

from orchestrator.engine.timing.lead_in import elapsed_us
from orchestrator.platform import cuda_driver, nvml
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.records import CacheMode

_POLL_S = 0.1  # NVML's own readings change about this often, and asking costs more than a short case
# A floor from a measured rate is halved, so that a kernel that beats that rate is never mistaken for a cheat.
_FLOOR_MARGIN = 0.5
# Sustained on an H100, products at 79% of its measured rate or more reached its power limit, and took 6 to 22% longer
# than in bursts. One at 57% did not slow down.
_SUSTAINABLE_SHARE = 2 / 3


@dataclass(frozen=True)
class GpuState:
    sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    power_w: float | None
    power_limit_w: float | None
    throttled: bool
    shared: bool  # A process from outside the pool is on the GPU.


class GpuMonitor:
    def __init__(self, uuid: str) -> None:
        self._handle = nvml.handle_of(uuid)
        self._whole_gpu = self._handle and nvml.whole_gpu(self._handle)
        self._polled = float("-inf")
        self._state: GpuState | None = None

    def state(self) -> GpuState | None:
        """As it was at most a moment ago, or None without NVML."""
        if self._handle and time.monotonic() - self._polled > _POLL_S:
            ours = LEASE.processes()  # One may end or start while NVML is asked, so they are counted twice.
            self._state = GpuState(
                nvml.ask(lambda: pynvml.nvmlDeviceGetClockInfo(self._whole_gpu, pynvml.NVML_CLOCK_SM)),
                nvml.ask(lambda: pynvml.nvmlDeviceGetClockInfo(self._whole_gpu, pynvml.NVML_CLOCK_MEM)),
                nvml.ask(lambda: pynvml.nvmlDeviceGetPowerUsage(self._whole_gpu) / 1e3),
                nvml.ask(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(self._whole_gpu) / 1e3),
                nvml.throttled(self._whole_gpu),
                len(set(nvml.computing(self._handle))) > max(ours, LEASE.processes()),
            )
            self._polled = time.monotonic()
        return self._state


class Gpu:
    def __init__(self, device: torch.device, *, timing: bool) -> None:
        self._device = device
        properties = torch.cuda.get_device_properties(device)
        self.name, self.uuid = properties.name, nvml_uuid(device.index, properties.name, str(properties.uuid))
        self.memory_bytes, self.l2_bytes = properties.total_memory, properties.L2_cache_size
        self._monitor = GpuMonitor(self.uuid)
        self.driver = nvml.ask(pynvml.nvmlSystemGetDriverVersion)
        self.copy_gb_per_s: float | None = None
        self.matmul_tflops: float | None = None
        if timing:
            self.copy_gb_per_s, self.matmul_tflops = LEASE.calibrated("rates", lambda: _rates(device))
            # A driver that tells nothing of the bus, or too little, must not make honest times look impossible.
            self._peak_gb_per_s = max(cuda_driver.peak_gb_per_s(device.index), 1.05 * self.copy_gb_per_s)

    def state(self) -> GpuState | None:
        return self._monitor.state()

    def floor_us(self, bytes_moved: int, flops: int | None, cache: CacheMode) -> float:
        """The least time in which this GPU could do a case's work."""
        assert self.copy_gb_per_s and self.matmul_tflops
        if cache is CacheMode.STEADY:
            memory_us = bytes_moved / self._peak_gb_per_s / 1e3
        else:  # A cache's worth of the output may still be in L2 when the kernel ends, and when warm, of the input too.
            uncounted = self.l2_bytes * (2 if cache is CacheMode.WARM else 1)
            memory_us = _FLOOR_MARGIN * (bytes_moved - uncounted) / self.copy_gb_per_s / 1e3
        return max(memory_us, _FLOOR_MARGIN * (flops or 0) / self.matmul_tflops / 1e6)

    def least_sustained_us(self, flops: int | None) -> float:
        """A case that takes less than this in a burst relies on clocks that the power limit would not let it keep."""
        assert self.matmul_tflops
        return (flops or 0) / (_SUSTAINABLE_SHARE * self.matmul_tflops) / 1e6

    def cached_bytes(self) -> int:
        """What the allocator holds and nobody uses."""
        statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
        return statistics["reserved_bytes"]["all"]["current"] - statistics["allocated_bytes"]["all"]["current"]

    def free_bytes(self) -> int:
        """What no process holds."""
        return torch.cuda.mem_get_info(self._device)[0]

    def refused_allocations(self) -> int:
        """So far, including those that a library recovered from, as cuDNN does by taking a slower algorithm."""
        return torch.cuda.memory_stats_as_nested_dict(self._device)["num_ooms"]

    def allocated_bytes(self) -> int:
        return self._allocated("current")

    def peak_memory_bytes(self) -> int:
        return self._allocated("peak")

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def _allocated(self, statistic: str) -> int:
        """`torch.cuda.memory_allocated` flattens and sorts every statistic to return this one."""
        return torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"][statistic]


def nvml_uuid(index: int | None, name: str, uuid: str) -> str:
    """What NVML calls a device. For a MIG slice, `uuid` from PyTorch may be that of the whole GPU."""
    if " MIG " not in name:
        return f"GPU-{uuid}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if len(visible) == 1 and visible[0].startswith("MIG-") and nvml.handle_of(visible[0]):
        return visible[0]
    return f"MIG-{cuda_driver.uuid_of(index or 0) or uuid}"


def _rates(device: torch.device) -> tuple[float, float]:
    source = torch.empty(2**28, dtype=torch.float16, device=device).normal_()
    target = torch.empty_like(source)
    copy_us = min(elapsed_us(lambda: target.copy_(source)) for _ in range(5))
    side = 8192
    left, right, product = (part[: side * side].view(side, side) for part in (source, source[side * side :], target))
    matmul_us = min(elapsed_us(lambda: torch.mm(left, right, out=product)) for _ in range(4))
    return 2 * source.nbytes / copy_us / 1e3, 2 * side**3 / matmul_us / 1e6
