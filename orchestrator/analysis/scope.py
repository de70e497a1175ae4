"""What a run did and did not measure, in words."""

from typing import TYPE_CHECKING

from orchestrator.analysis.formatting import counted, short_args
from orchestrator.lake.results import SLOW_GPU
from orchestrator.records import FAILURES, Flag, Status

if TYPE_CHECKING:
    from orchestrator.analysis.regression.compare import Comparison
    from orchestrator.analysis.summary import Summary

_FLAG_MEANINGS: dict[str, str] = {
    Flag.ADAPTED: "The case could not run as recorded, and was changed.",
    Flag.BELOW_FLOOR: "The candidate was timed as faster than the GPU can be, so it gets no speedup.",
    Flag.BOOST_CLOCKS: "So near the GPU's peak FLOP rate that a sustained load would be slower, at the power limit.",
    Flag.BOUNDS_UNCHECKED: "The kernel could not be run with guard pages around all its tensors.",
    Flag.CALLS_REFERENCE: "The candidate called the PyTorch operator that it is meant to replace.",
    Flag.FEW_CORES: "The workers had too few cores, so waits for the CPU may be in the times.",
    Flag.INTERMITTENT: "The case passes alone, but its kernel kills a worker now and then, or fails after other cases.",
    Flag.INTERPRETED: "Checked in Triton's interpreter on a CPU, and not timed.",
    Flag.NOISY: "The interval of a speedup spans more than a factor of two, so summaries leave it out.",
    Flag.NOT_SANITIZED: "compute-sanitizer was asked for, and could not finish.",
    Flag.NO_GRAPH: "Timed without a CUDA graph, so the device's time holds the gaps between launches.",
    Flag.NO_KERNEL: "Eager or the candidate launched no kernel, as views do, so there is no speedup on the device.",
    Flag.OVERCOUNTED: "Eager was faster than the case's bytes or FLOPs allow, so those counts are too high.",
    Flag.RANKS_SHARE_GPU: "There were fewer GPUs than ranks, so the case was checked and not timed.",
    Flag.SHARED: "Another process was using the GPU, which may have slowed either side.",
    Flag.SIMULATED: "Run on a simulated pool, and not timed.",
    SLOW_GPU: "The GPU was slower than the others, so the case is judged by its speedup alone.",
    Flag.THROTTLED: "The GPU was at a power or thermal limit, which may have slowed either side.",
    Flag.TOLERATED: "It passed only thanks to measure.tolerance.",
    Flag.USES_TORCH: "The candidate used other PyTorch operators, beyond allocation and views.",
    Flag.WEAK: "It passed on inputs that could not tell a wrong kernel from a right one.",
}
_NOT_CHECKED: dict[str, str] = {
    Status.UNSUPPORTED: "unsupported",
    Status.SKIPPED: "skipped",
    Status.REFERENCE_FAILED: "that eager itself could not run",
    Status.CHECK_FAILED: "on which the checker itself raised",
}


def flag_meaning(flag: str) -> str:
    return _FLAG_MEANINGS.get(flag, "A flag from a later version.")


def what_was_compared(comparison: "Comparison", new: "Summary") -> str:
    cases = comparison.cases
    timed = sum(case.change is not None for case in cases)
    return (
        f"Of the {counted(len(cases), 'case')} on either side, {comparison.compared:,} could be compared, "
        f"and {timed:,} of those by time. {what_was_measured(new, 'The new run')}"
    )


def what_was_measured(summary: "Summary", subject: str = "This run") -> str:
    run, total = summary.run, summary.total
    checked = total["passed"] + total["failed"]
    failed = f" ({total['failed']:,} failed)" if total["failed"] else ""
    timed = f"{total['timed']:,} timed" if total["timed"] else "none timed"
    sentences = [
        f"{subject} has {checked:,} of its {counted(run.planned, 'case')} checked{failed} and {timed}, "
        f"on {run.gpu_name or 'a CPU'}.",
        _not_checked(summary),
        *_not_timed(summary),
    ]
    return " ".join(filter(None, sentences))


def _not_checked(summary: "Summary") -> str:
    parts = []
    for status, count in summary.statuses.items():
        if status not in (Status.PASSED, *FAILURES):
            sharing, reason = summary.main_reasons.get(status, (0, ""))
            some = "" if sharing == count else f"{sharing:,} of them: "
            why = f" ({some}{short_args(reason)})" if reason else ""
            parts.append(
                f"{count:,} {_NOT_CHECKED.get(status, f'with the status {status}, from a later version')}{why}"
            )
    if (missing := summary.run.planned - summary.total["cases"]) > 0:
        parts.append(f"{missing:,} with no result")
    return f"Not checked: {', '.join(parts)}." if parts else ""


def _not_timed(summary: "Summary") -> list[str]:
    run, total, untimed = summary.run, summary.total, summary.untimed
    if run.config["cluster"]["simulate"]:
        return ["Nothing was timed, since the GPUs were simulated."]
    if not run.timed:
        return ["Nothing was timed, since the run had measure.timing=false."]
    reasons = {
        Flag.INTERPRETED: "ran in Triton's interpreter, whose time means nothing, since there was no GPU",
        Flag.NO_KERNEL: "launched no kernel",
        Flag.BELOW_FLOOR: "ran faster than the GPU can",
        Flag.NOISY: "had times too noisy to use",
    }
    parts = [f"{untimed[flag]:,} {reason}" for flag, reason in reasons.items() if untimed.get(flag)]
    sentences = [f"Passed and not timed: {'; '.join(parts)}."] if parts else []
    if not run.gpu_name and total["timed"]:
        sentences.append("There was no GPU, and these times say nothing about one.")
    elif not run.gpu_name and not parts:
        sentences.append("There was no GPU.")
    elif total["timed"] and not summary.has_call_times:
        sentences.append("Times are the device's alone: launching from Python was not timed.")
    if not total["passed"] and total["cases"]:
        sentences.append("Only a case that passes is timed.")
    return sentences
