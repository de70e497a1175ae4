"""A kernel in BackendBench's layout: `python -m orchestrator backend=directory backend.path=examples/kernels`."""

import torch
import triton
import triton.language as tl

from orchestrator import Unsupported

BLOCK = 4096


@triton.jit
def kernel(out, grad, x, threshold, count, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    blocked = tl.load(x + index, inside).to(tl.float32) <= threshold  # not `x > threshold`, which differs on NaN
    tl.store(out + index, tl.where(blocked, 0.0, tl.load(grad + index, inside).to(tl.float32)), inside)


def threshold_backward__default_kernel_impl(grad_output, self, threshold):
    if not (grad_output.shape == self.shape and grad_output.is_contiguous() and self.is_contiguous()):
        raise Unsupported("only contiguous tensors of one shape")
    out = torch.empty_like(self)
    kernel[(triton.cdiv(out.numel(), BLOCK),)](out, grad_output, self, float(threshold), out.numel(), BLOCK)
    return out
