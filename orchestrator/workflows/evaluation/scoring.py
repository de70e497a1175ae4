"""From the rows of a submission's cases to its result, and from results to pass@k and fast_p."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, geometric_mean
from typing import Any

from orchestrator.actors.messages import TaskResult
from orchestrator.records import Evaluation, Flag, Measurement, Status
from orchestrator.redaction import shorten

# How many times slower than in the judge the reference may be beside a solution: on a GPU, and by the host's clock.
_DEVICE_MARGIN, _HOST_MARGIN = 1.05, 1.25
_NOT_CUSTOM = (
    "PyTorch computes the result: no kernel of the solution's own is launched, or what it writes is not needed."
)


def failure_feedback(reason: str, printed: str | None) -> str:
    tail = f"\nIt printed:\n{shorten(printed.strip(), tail=400)}" if printed and printed.strip() else ""
    return shorten(reason, head=1200, tail=300) + tail


def of_pass(key: str, cases: list[tuple[TaskResult, Measurement]], left_out: int) -> Evaluation:
    """Each case has what the solution's process reports, and the judge's row of the reference alone."""
    rows = [(result.row, alone) for result, alone in cases if result.row]
    flags = {flag for row, _ in rows for flag in row.flags if flag in list(Flag)}
    verdicts = [row.custom_kernel for row, _ in rows if row.custom_kernel is not None]
    is_custom = bool(verdicts) and all(verdicts)
    shares = [result.custom_share for result, _ in cases if result.custom_share and 0 < result.custom_share <= 1]
    share = (fmean(shares) if shares else None) if is_custom else 0.0
    times: dict[str, Any] = _times([(row, alone) for row, alone in rows if alone.speedup])
    feedback = ["The result is correct.", *([] if is_custom else [_NOT_CUSTOM])]
    if Flag.WEAK in flags:
        feedback.append("The problem says little about a kernel, as when its result is constant.")
    if times:
        feedback.append(
            "It takes {candidate_us:,.1f} us, and the reference {reference_us:,.1f}: {speedup:.2f}x.".format(**times)
        )
    if share:
        feedback.append(f"Its own kernels take {share:.0%} of that time.")
    if left_out:
        feedback.append(f"The reference cannot run {left_out} more of the cases here.")
    return Evaluation(
        key, Status.PASSED, True, True, is_custom, share, **times, feedback=" ".join(feedback), flags=(*sorted(flags),)
    )


def _times(rows: list[tuple[Measurement, Measurement]]) -> dict[str, float]:
    """There are none unless every case that can be timed was."""
    cases = [_times_of_case(row, alone) for row, alone in rows]
    if not (cases and all(cases)):
        return {}
    return {name: (sum if name.endswith("_us") else geometric_mean)([one[name] for one in cases]) for name in cases[0]}


def _times_of_case(row: Measurement, alone: Measurement) -> dict[str, float]:
    """Where the reference was slower beside the solution than alone, the time alone counts."""
    reported = row.reference_us, row.candidate_us, row.reference_call_us, row.candidate_call_us
    found = [one for one in (*reported, row.speedup, row.speedup_low, row.speedup_high) if one and 1e-6 < one < 1e12]
    if len(found) < 7 or not (alone.reference_us and alone.reference_call_us):
        return {}
    reference_us, candidate_us, reference_call_us, candidate_call_us, speedup, low, high = found
    if reference_us > alone.reference_us * (_HOST_MARGIN if alone.timer == "wall" else _DEVICE_MARGIN):
        reference_us = alone.reference_us
    if reference_call_us > alone.reference_call_us * _HOST_MARGIN:
        reference_call_us = alone.reference_call_us
    checked = reference_us / candidate_us
    return {
        "reference_us": reference_us,
        "candidate_us": candidate_us,
        "speedup": checked,
        "speedup_low": checked * min(low / speedup, 1),
        "speedup_high": checked * max(high / speedup, 1),
        "call_speedup": reference_call_us / candidate_call_us,
    }


def is_faster(result: Evaluation, p: float) -> bool:
    """Whether it passed with kernels of its own, and the whole interval of its speedup is above `p`."""
    return result.custom_kernel and (result.speedup_low or 0) > p


def at_k(problems: Sequence[Sequence[Evaluation]], k: int, counts: Callable[[Evaluation], bool]) -> float:
    """The chance that one of `k` samples counts, averaged over problems. It is Chen et al.'s unbiased estimate."""

    def chance(samples: Sequence[Evaluation]) -> float:
        return 1 - math.comb(len(samples) - sum(map(counts, samples)), k) / math.comb(len(samples), k)

    return fmean(map(chance, problems))
