"""Matrix products, accumulated in f32. f32 inputs are multiplied in full, never as TF32."""

from orchestrator.backends.triton.kernels.matmul.operators import addmm, baddbmm, bmm, mm

__all__ = ["addmm", "baddbmm", "bmm", "mm"]
