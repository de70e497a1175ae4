"""How a result becomes a row. `as_row` matches fields to columns by name, so a renamed field must fail here."""

from orchestrator.engine.checking.verdict import Verdict
from orchestrator.engine.pipeline import Result
from orchestrator.engine.runner import as_row
from orchestrator.engine.timing.gpu import GpuState
from orchestrator.engine.timing.methods import Timing
from orchestrator.engine.timing.sampling import Samples
from orchestrator.records import Case, Flag, Status


def test_fields_of_the_verdict_the_timing_and_the_gpu_state_fill_their_columns():
    checked = {"status": Status.INCORRECT, "reason": "why", "max_abs_error": 1, "max_rel_error": 2, "repeatable": True}
    timed = {"timer": "burst", "stop_reason": "precise", "reference_kernels": ["relu"]}
    state = {"sm_clock_mhz": 1980, "memory_clock_mhz": 2619, "power_w": 310.0, "power_limit_w": 700.0}
    samples = Samples((2.0,) * 8, (1.0,) * 8)
    timing, gpu = Timing(device=samples, call=samples, **timed), GpuState(throttled=True, shared=False, **state)
    row = as_row(
        Case("c0", "aten.relu.default", "", "pointwise"), Result(Verdict(**checked), None, None, timing, True, gpu)
    )
    expected = checked | timed | state | {"flags": [Flag.THROTTLED], "capturable": True}
    assert {name: getattr(row, name) for name in expected} == expected
