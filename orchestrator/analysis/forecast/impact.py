"""What a run means for whole models, and which kernel deserves work next, with what is not known about either."""

from collections import Counter
from dataclasses import dataclass

from orchestrator.analysis.commands import eager_command
from orchestrator.analysis.forecast.advice import Advice, NextKernel, SlowKernel
from orchestrator.analysis.forecast.eager_times import EagerTimes
from orchestrator.analysis.forecast.model_calls import MissingFigure
from orchestrator.analysis.forecast.models import ModelFigures, Models
from orchestrator.analysis.formatting import counted
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run

FORECAST = (
    "Each speedup is a forecast for one step of the model under orchestrator.apply, which uses a kernel only where it "
    "passed and beat eager. It assumes that the suite has all of the step's calls. From Python, launch overhead "
    "counts; in a CUDA graph, only GPU time does. apply(...).time_step measures the real step."
)
SAVING = (
    "Could save is an upper limit: the time above the roofline, summed over the suite's calls. Views, skipped cases "
    "and latency-bound cases are left out."
)
BY_EAGER_TIME = "They are ranked by eager's time, since there is no roofline to tell how much of it could be saved."


@dataclass(frozen=True)
class ModelImpact:
    models: list[ModelFigures]
    next_kernels: list[NextKernel]
    eager_runs: list[str]  # Those that lent a time for a case that this run did not time, the most generous first.
    furthest_from_roofline: list[SlowKernel]
    unranked: MissingFigure | None  # What `next_kernels` leaves out for lack of times.

    @property
    def forecasts(self) -> list[ModelFigures]:
        return [model for model in self.models if model.in_graph or model.from_python]

    @property
    def ranked_kernels(self) -> list[NextKernel]:
        return [kernel for kernel in self.next_kernels if kernel.eager_ms and kernel.saving_ms != 0]

    @property
    def model_gaps(self) -> list[MissingFigure]:
        """Each reason for a missing figure once, with the models that it holds for."""
        names: dict[tuple[str, str | None, bool], list[str]] = {}
        for one in self.models:
            if one.reason:
                names.setdefault((one.reason, one.command, bool(one.in_graph or one.from_python)), []).append(one.model)
        return [
            MissingFigure(reason if has_figure else f"No figure for {_some(models)}. {reason}", command)
            for (reason, command, has_figure), models in names.items()
        ]

    @property
    def credit(self) -> str | None:
        lenders = ", ".join(self.eager_runs)
        return f"Eager's times for the cases that this run did not time are from {lenders}." if lenders else None


def model_impact(reader: Reader, run: Run) -> ModelImpact:
    eager = EagerTimes(reader, [run])
    models, advice = Models(reader, [run], eager).ranked(), Advice(reader, run, eager)
    next_kernels = advice.next_kernels()
    lent = Counter(call.run_id for call in eager.calls.values() if call.run_id != run.id)
    lenders = [run_id for run_id, _ in lent.most_common()]
    unranked = _unranked(reader, run, next_kernels)
    return ModelImpact(models, next_kernels, lenders, advice.furthest_from_roofline(), unranked)


def _unranked(reader: Reader, run: Run, kernels: list[NextKernel]) -> MissingFigure | None:
    untimed = [kernel.untimed for kernel in kernels if kernel.untimed]
    if not untimed:
        return None
    what = f"{counted(sum(untimed), 'case')} with no passing kernel, in {counted(len(untimed), 'operator')}"
    is_partial = any(one.eager_ms for one in kernels)
    outcome = "The ranking is not whole" if is_partial else "The kernel to write next is not known"
    return MissingFigure(f"{outcome}: there is no time for {what}.", eager_command(run, reader.store))


def _some(models: list[str]) -> str:
    return " and ".join(models) if len(models) <= 2 else f"{len(models):,} models, such as {models[0]}"
