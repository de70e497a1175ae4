"""What the card is, what it can do, and what state it is in. NVML is only ever read."""

import time
from collections.abc import Callable
from typing import Any

import pynvml
import torch

from orchestrator.records import Flag, Measurement
from orchestrator.timing.timers import elapsed_us

# Power cap, hardware slowdown, thermal limits and the power brake. Idling and user-set clocks are not throttling.
_THROTTLES = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
_POLL_S = 0.1  # NVML's own readings change about this often, and asking costs more than a short case
# The floor is halved, so that a better copy or matrix product than the measured one is never mistaken for a cheat.
_FLOOR_MARGIN = 0.5


class Gpu:
    def __init__(self, device: torch.device, *, timing: bool) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.name, self.uuid = properties.name, f"GPU-{properties.uuid}"
        self.memory_bytes, self._l2_bytes = properties.total_memory, properties.L2_cache_size
        self._handle = _ask(lambda: pynvml.nvmlInit() or pynvml.nvmlDeviceGetHandleByUUID(self.uuid))
        self.driver = _ask(pynvml.nvmlSystemGetDriverVersion)
        self.copy_gb_per_s: float | None = None
        self.matmul_tflops: float | None = None
        if timing:
            self.copy_gb_per_s, self.matmul_tflops = _rates(device)
        self._polled = 0.0
        self._state: tuple[Any, ...] = ()

    def annotate(self, row: Measurement) -> None:
        """Add the card's state to a row that has just been timed, and take away a speedup that cannot be real."""
        if self._handle and time.monotonic() - self._polled > _POLL_S:
            self._state = (
                _ask(lambda: pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)),
                _ask(lambda: pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_MEM)),
                _ask(lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle) & _THROTTLES),
                _ask(lambda: len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) > 1),
            )
            self._polled = time.monotonic()
        if self._state:
            row.sm_clock_mhz, row.memory_clock_mhz, throttled, shared = self._state
            row.flags += [flag for flag, raised in ((Flag.THROTTLED, throttled), (Flag.SHARED, shared)) if raised]
        if row.reference_us and row.candidate_us and self.copy_gb_per_s and self.matmul_tflops:
            # Up to a cache's worth of the output may still be in L2 when the kernel ends.
            memory_us = ((row.bytes or 0) - self._l2_bytes) / self.copy_gb_per_s / 1e3
            floor_us = _FLOOR_MARGIN * max(memory_us, (row.flops or 0) / self.matmul_tflops / 1e6)
            if row.candidate_us < floor_us <= row.reference_us:  # if eager is under it too, the count is at fault
                row.flags.append(Flag.BELOW_FLOOR)
                row.speedup = row.speedup_low = row.speedup_high = None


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
