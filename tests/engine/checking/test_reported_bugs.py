"""Wrong kernels that were written from public bug reports fail, and their mended twins pass."""

import os

import pytest

from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Its Triton kernels run in the interpreter.")
@pytest.mark.parametrize("which", ["first", "second", "third", "fourth"])
def test_every_reported_bug_but_the_known_misses_is_caught_and_no_twin_is_rejected(which):
    pytest.importorskip("triton")
    from benchmarks.reported_bugs.__main__ import outcomes
    from benchmarks.reported_bugs.catalog import KNOWN_MISSES, SETS

    speed_up_interpreter()
    missed, rejected = outcomes(SETS[which])
    assert rejected == {}
    assert set(missed) == KNOWN_MISSES & {bug.name for bug in SETS[which]}
