"""The least time in which a GPU could do a case's work, by the rates that a run measured on it."""

from dataclasses import dataclass
from functools import cached_property

from orchestrator.analysis.tensors import tensors_of
from orchestrator.lake.runs import Run

# The measured rates are no hard limits: a kernel that only reads beats the copy by about a tenth.
HIGHEST_SHARE = 1.15
_LATENCY_US = 2.0  # What a kernel with next to no work takes.
_FEW_LAUNCHES_US = 10.0
_F32_SLOWDOWN = 16  # Of a product outside the tensor cores, on an A100 or an H100. Other GPUs lose less.


@dataclass(frozen=True)
class CaseCost:
    args: str
    bytes: int | None
    flops: int | None

    @cached_property
    def product_dtype(self) -> str | None:
        """What its FLOPs are done in, if it has any."""
        if not self.flops:
            return None
        floats = (one.dtype for one in tensors_of(self.args) if one.dtype not in ("b8", "i32", "i64"))
        return next(floats, "unknown")


@dataclass(frozen=True)
class Roofline:
    copy_gb_per_s: float
    matmul_tflops: float

    @classmethod
    def of(cls, run: Run) -> "Roofline | None":
        copy, matmul = run.start["copy_gb_per_s"], run.start["matmul_tflops"]
        return cls(copy, matmul) if copy and matmul else None

    def least_us(self, work: CaseCost) -> float | None:
        """The rate of a product is measured only in f16, so one in another type has no roofline."""
        return self._needed_us(work) if work.product_dtype in (None, "f16", "bf16") else None

    def saving_us(self, work: CaseCost, time_us: float) -> float | None:
        """How much less than `time_us` a perfect kernel would take. That is nothing for a case bound by latency."""
        needed_us = self._needed_us(work, _F32_SLOWDOWN) if work.product_dtype == "f32" else self.least_us(work)
        if needed_us is None:
            return None
        if needed_us < _LATENCY_US and time_us < _FEW_LAUNCHES_US:
            return 0.0
        return max(0.0, time_us - needed_us - _LATENCY_US)

    def _needed_us(self, work: CaseCost, slowdown: float = 1) -> float | None:
        if work.bytes is None:
            return None
        return max(work.bytes / self.copy_gb_per_s / 1e3, slowdown * (work.flops or 0) / self.matmul_tflops / 1e6)


def rates(moved_bytes: int | None, flops: int | None, time_us: float | None) -> dict[str, float | None]:
    return {
        "gb_per_s": moved_bytes / time_us / 1e3 if moved_bytes and time_us else None,
        "tflop_per_s": flops / time_us / 1e6 if flops and time_us else None,
    }
