"""Times a user's step with and without `apply`."""

import contextlib
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import torch

from orchestrator.analysis.forecast.routing import MeasuredStep

_WARM_UPS = 3
_GRAPH_ROUNDS, _PYTHON_ROUNDS = 5, 15  # The host's pace varies far more than the GPU's.
_ROUND_S = 0.1  # Steps run back to back for about this long, as a training loop's do.


@dataclass(frozen=True, repr=False)
class StepTimes:
    eager_ms: float
    applied_ms: float
    graph: bool
    forecast: float | None
    why_no_forecast: str | None

    @property
    def speedup(self) -> float:
        return self.eager_ms / self.applied_ms

    def __repr__(self) -> str:
        how = "In a CUDA graph" if self.graph else "From Python"
        times = f"a step takes {self.eager_ms:.3g} ms in eager and {self.applied_ms:.3g} ms with the kernels"
        forecast = f"The forecast is {self.forecast:.2f}x." if self.forecast else f"No forecast: {self.why_no_forecast}"
        return f"{how}, {times}: {self.speedup:.2f}x. {forecast}"


def time_both(step: Callable[[], Any], applied: AbstractContextManager[Any], graph: bool) -> list[MeasuredStep]:
    """Eager's times and the kernels': medians over rounds in which the two take turns to go first."""
    sides: list[AbstractContextManager[Any]] = [contextlib.nullcontext(), applied]
    runners = []
    for side in sides:
        with side:
            runners.append(_captured(step) if graph else _warmed(step))
    steps = math.ceil(_ROUND_S * 1e6 / _timed(runners[0], 1).whole_us)
    rounds: list[list[MeasuredStep]] = [[], []]
    for round in range(_GRAPH_ROUNDS if graph else _PYTHON_ROUNDS):
        for at in (round % 2, 1 - round % 2):
            with sides[at]:
                rounds[at].append(_timed(runners[at], steps))
    return [MeasuredStep(median(one.whole_us for one in side), median(one.host_us for one in side)) for side in rounds]


def _warmed(step: Callable[[], Any]) -> Callable[[], Any]:
    for _ in range(_WARM_UPS):
        step()
    return step


def _captured(step: Callable[[], Any]) -> Callable[[], Any]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _warmed(step)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return _warmed(graph.replay)


def _timed(step: Callable[[], Any], steps: int) -> MeasuredStep:
    """The host's time is that of the quickest step, since the others may have waited for the GPU's queue."""
    _wait_for_gpu()
    marks = [time.perf_counter()]
    for _ in range(steps):
        step()
        marks.append(time.perf_counter())
    _wait_for_gpu()
    whole_s = (time.perf_counter() - marks[0]) / steps
    return MeasuredStep(whole_s * 1e6, min(end - start for start, end in pairwise(marks)) * 1e6)


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
