"""What the GPU does just before a timed call: it sets the state of L2, and waits for the host."""

import itertools
import time
from collections.abc import Callable

import torch

from orchestrator.platform import cuda_driver, torch_compat
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.platform.torch_compat import spin

# Reading memory usually takes 1.03 times its least time on an H100, and 1.16 times while the driver clears some.
_QUIET = 1.08
_IDLE_LAUNCH_S = 0.0007  # A launch and its wait take 15 µs on an idle GPU, and 2 ms during another's time slice.
_MAX_WAIT_S = 0.3


class LeadIn:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        properties = torch.cuda.get_device_properties(device)
        # Reading leaves clean lines. Writing would leave dirty ones, and bill their eviction to the call.
        self._buffer = torch.ones(2 * properties.L2_cache_size // 4096, 1024, device=device)
        self._sums = self._buffer.sum(1)
        self._set_aside_bytes = cuda_driver.persisting_l2_bytes()
        self._marks = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        self._cycles_per_us, self.flush_us, self._quiet_us = LEASE.calibrated("lead_in", self._calibrate)

    def _calibrate(self) -> tuple[float, float, float]:
        self._cycles_per_us = cycles_per_us = 1e6 / min(elapsed_us(lambda: spin(1_000_000)) for _ in range(3))
        return cycles_per_us, min(elapsed_us(self.flush) for _ in range(3)), min(self._probe_us() for _ in range(32))

    def probe(self) -> None:
        """Queues a measurement of the rate at which memory can be read.

        The driver clears what any process has freed, in the background, and that slows kernels by up to a sixth.
        """
        self.flush()  # It writes back what is in L2.
        self.hold(15)
        self._marks[0].record()
        for mark in self._marks[1:]:
            self.flush()
            mark.record()

    def was_quiet(self) -> bool:
        """Whether the last probe read memory at its full rate."""
        return self._probed_us() <= _QUIET * self._quiet_us

    def was_alone(self) -> bool:
        """Call this after a wait, with the lease still held. It says whether no neighbour has had time slices.

        A stream that waits for one behind a gate, as cuDNN's side streams can, spins through its process's time slices.
        It does so until that process gets the lease, so if it has begun it is still there.
        """
        if not LEASE.has_gate:
            return True
        started = time.perf_counter()
        spin(1)
        torch_compat.wait_for_gpu()
        return time.perf_counter() - started < _IDLE_LAUNCH_S

    def _probed_us(self) -> float:
        """The faster of two reads, since the GPU's scheduler can delay one."""
        self._marks[-1].synchronize()
        return min(start.elapsed_time(end) for start, end in itertools.pairwise(self._marks)) * 1e3

    def _probe_us(self) -> float:
        self.probe()
        return self._probed_us()

    def wait_until_quiet(self) -> None:
        LEASE.acquire()
        deadline, best_us = time.perf_counter() + _MAX_WAIT_S, self._probe_us()
        while best_us > _QUIET * self._quiet_us and time.perf_counter() < deadline:
            best_us = min(best_us, self._probe_us())
        if not self._quiet_us / _QUIET < best_us <= self._quiet_us * _QUIET:  # The full rate is another by now.
            self._quiet_us = best_us

    def unpin(self) -> None:
        """A flush does not evict the lines that a kernel has asked L2 to keep. That takes room set aside."""
        if self._set_aside_bytes or cuda_driver.persisting_l2_bytes():
            torch_compat.wait_for_gpu()
            cuda_driver.release_persisting_l2(torch_compat.current_stream_handle(self.device), self._set_aside_bytes)

    def flush(self) -> None:
        torch.sum(self._buffer, 1, out=self._sums)

    def hold(self, microseconds: float) -> None:
        """Keeps the GPU busy, so that what follows is all queued before any of it starts."""
        spin(int(max(microseconds, 2.0) * self._cycles_per_us))


def elapsed_us(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    spin(2_000_000)  # So that the launch is not timed.
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
