"""Wrong kernels that were written from public bug reports fail, and their mended twins pass."""

import os

import pytest


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Its Triton kernels run in the interpreter.")
def test_every_reported_bug_is_caught_and_no_twin_is_rejected():
    pytest.importorskip("triton")
    from benchmarks.reported_bugs.__main__ import BUGS, outcomes

    assert outcomes(BUGS) == ({}, {})
