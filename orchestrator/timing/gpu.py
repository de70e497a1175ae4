"""What the card is, what it can do, and what state it is in. NVML is only ever read."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml
import torch

from orchestrator import cuda_driver
from orchestrator.records import CacheMode
from orchestrator.timing.lead_in import elapsed_us

# Power cap, hardware slowdown, thermal limits and the power brake. Idling and user-set clocks are not throttling.
_THROTTLES = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
_POLL_S = 0.1  # NVML's own readings change about this often, and asking costs more than a short case
# A floor from a measured rate is halved, so that a kernel that beats that rate is never mistaken for a cheat.
_FLOOR_MARGIN = 0.5


@dataclass(frozen=True)
class CardState:
    sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    throttled: bool
    shared: bool  # Another process is on the card.


class Gpu:
    def __init__(self, device: torch.device, *, timing: bool) -> None:
        self._device = device
        properties = torch.cuda.get_device_properties(device)
        self.name, self.uuid = properties.name, f"GPU-{properties.uuid}"
        self.memory_bytes, self.l2_bytes = properties.total_memory, properties.L2_cache_size
        self._handle = _ask(lambda: pynvml.nvmlInit() or pynvml.nvmlDeviceGetHandleByUUID(self.uuid))
        self.driver = _ask(pynvml.nvmlSystemGetDriverVersion)
        self.copy_gb_per_s: float | None = None
        self.matmul_tflops: float | None = None
        if timing:
            self.copy_gb_per_s, self.matmul_tflops = _rates(device)
            # A driver that tells nothing of the bus, or too little, must not make honest times look impossible.
            self._peak_gb_per_s = max(cuda_driver.peak_gb_per_s(device.index), 1.05 * self.copy_gb_per_s)
        self._polled = 0.0
        self._state: CardState | None = None

    def state(self) -> CardState | None:
        """As it was at most a moment ago, or None without NVML."""
        if self._handle and time.monotonic() - self._polled > _POLL_S:
            self._state = CardState(
                _ask(lambda: pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)),
                _ask(lambda: pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_MEM)),
                bool(_ask(lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle) & _THROTTLES)),
                bool(_ask(lambda: len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) > 1)),
            )
            self._polled = time.monotonic()
        return self._state

    def floor_us(self, bytes_moved: int, flops: int | None, cache: CacheMode) -> float:
        """The least time in which this card could do a case's work."""
        assert self.copy_gb_per_s and self.matmul_tflops
        if cache is CacheMode.STEADY:
            memory_us = bytes_moved / self._peak_gb_per_s / 1e3
        else:  # A cache's worth of the output may still be in L2 when the kernel ends, and when warm, of the input too.
            uncounted = self.l2_bytes * (2 if cache is CacheMode.WARM else 1)
            memory_us = _FLOOR_MARGIN * (bytes_moved - uncounted) / self.copy_gb_per_s / 1e3
        return max(memory_us, _FLOOR_MARGIN * (flops or 0) / self.matmul_tflops / 1e6)

    def cached_bytes(self) -> int:
        """What the allocator holds and nobody uses."""
        statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
        return statistics["reserved_bytes"]["all"]["current"] - statistics["allocated_bytes"]["all"]["current"]

    def allocated_bytes(self) -> int:
        return self._allocated("current")

    def peak_memory_bytes(self) -> int:
        return self._allocated("peak")

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def _allocated(self, statistic: str) -> int:
        """`torch.cuda.memory_allocated` flattens and sorts every statistic to return this one."""
        return torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"][statistic]


def _ask(question: Callable[[], Any]) -> Any:
    try:
        return question()
    except pynvml.NVMLError:  # absent in some containers, and partly so under MIG
        return None


def _rates(device: torch.device) -> tuple[float, float]:
    source = torch.empty(2**28, dtype=torch.float16, device=device).normal_()
    target = torch.empty_like(source)
    copy_us = min(elapsed_us(lambda: target.copy_(source)) for _ in range(5))
    side = 8192
    left, right, product = (part[: side * side].view(side, side) for part in (source, source[side * side :], target))
    matmul_us = min(elapsed_us(lambda: torch.mm(left, right, out=product)) for _ in range(4))
    return 2 * source.nbytes / copy_us / 1e3, 2 * side**3 / matmul_us / 1e6
