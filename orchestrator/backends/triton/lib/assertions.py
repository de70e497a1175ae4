"""Stops a kernel on an index out of range, with a device-side assert as in eager.

An assert on a tile ends in a barrier, and values that outlive it take more registers. So a kernel masks its accesses
with `is_in_range`, and asserts last. Where even that slows it, as in a loop, it launches a few more programs that only
check the indices.
"""

import triton
import triton.language as tl

from orchestrator.backends.triton.lib.common import INTERPRETED


@triton.jit
def is_in_range(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= index < size` in one comparison: without its sign, a negative index is larger than any size."""
    return index.to(tl.int64).to(tl.uint64) < size


if INTERPRETED:  # It skips `tl.device_assert`.

    def assert_in_range(valid: tl.tensor) -> None:
        if not valid.handle.data.all():
            raise IndexError("index out of range")

else:

    @triton.jit
    def assert_in_range(valid: tl.tensor) -> None:
        tl.device_assert(valid, "index out of range")
