"""A kernel for each problem in `operators/problems/llm.py`, a file for each.

Each file has the same three layers: Triton kernels, wrappers that allocate and launch, and an autograd function that
joins the two passes. None of them changes its inputs.
"""

from collections.abc import Callable
from typing import Any

from orchestrator.backends.triton.kernels.fused import add_rms_norm, cross_entropy, rope, swiglu

PROBLEM_KERNELS: dict[str, Callable[..., Any]] = {
    "add_rms_norm": add_rms_norm.add_rms_norm,
    "cross_entropy": cross_entropy.cross_entropy,
    "rope": rope.rope,
    "swiglu": swiglu.swiglu,
}
