"""Wrong kernels that were written from public bug reports fail, and their fixed twins pass."""

import os

import pytest

from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Its Triton kernels run in the interpreter.")
def test_every_reported_bug_but_the_known_misses_is_caught_and_no_twin_is_rejected():
    pytest.importorskip("triton")
    from harness.reported_bugs.catalog import BUGS, KNOWN_MISSES
    from harness.reported_bugs.outcomes import outcomes

    speed_up_interpreter()
    missed, rejected = outcomes(BUGS)
    assert rejected == {}
    assert set(missed) == KNOWN_MISSES
