"""Bursts captured in CUDA graphs, so that the host plays no part in their times."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.cuda import CUDAGraph

from orchestrator.engine import oom
from orchestrator.engine.timing.bursts import DirectTimer, TimedPair
from orchestrator.engine.timing.events import Stopwatch
from orchestrator.engine.timing.lead_in import LeadIn
from orchestrator.engine.timing.statistics import centre
from orchestrator.errors import describe, message_of
from orchestrator.operators.call import Call
from orchestrator.platform import cuda_driver, torch_compat
from orchestrator.records import Side

_HOLD_US = 50.0  # With the flush before it, this outlasts the launch of two graphs.
_MIN_US = 0.5  # No kernel in a graph takes less.
_MAX_NAME = 240  # Templates make a kernel's name run to thousands of characters.


class NotCapturable(Exception):
    """A capture failed with `error`. That is not kept, since its traceback holds the case's tensors."""

    def __init__(self, error: Exception) -> None:
        super().__init__(describe(error))
        self.cause = oom.classify(error)
        self.unjoined = "unjoined work" in message_of(error)  # CUDA's words for a stream that was never waited for.


class GraphRecorder:
    """Captures on one stream, into one pool of memory that is kept from case to case."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream, lead_in: LeadIn) -> None:
        self._device, self._stream, self.lead_in = device, stream, lead_in
        self._scrap = torch.zeros(1, device=device)
        self.renew_pool()
        self.overhead_us = self._overhead_of_a_replay()

    def renew_pool(self) -> None:
        """Lets the memory of earlier graphs be freed. A pool lasts as long as a graph in it does, so one is kept."""
        self._pool = torch.cuda.graph_pool_handle()
        self._keeper = self.capture(self._scrap.zero_)

    def capture(self, work: Callable[[], object]) -> CUDAGraph | None:
        """Captures the work in a graph. It gives None if the work launches nothing."""
        graph, nodes = CUDAGraph(keep_graph=True), 0
        # The one that is raised leaves the list. In a variable it would make a cycle with this frame.
        problems: list[NotCapturable] = []
        with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):  # Empty graphs are warned of.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
                nodes = cuda_driver.captured_nodes(self._stream.cuda_stream)
            except Exception as error:
                problems.append(NotCapturable(error))
            finally:
                ended = self._end(graph, problems)
        if not ended:
            self.renew_pool()  # A capture that ends well also takes PyTorch's generators out of their capturing state.
        if problems:
            raise problems.pop(0)
        return graph if nodes else None

    def instantiate_anew(self, *graphs: CUDAGraph | None) -> None:
        """Each instance of a graph is a little faster or slower than the next, however often it is replayed.

        With a new one for each sample, that is noise which averages out, and not a bias.
        """
        for graph in filter(None, graphs):
            graph.instantiate()
            cuda_driver.upload_graph(graph.raw_cuda_graph_exec(), torch_compat.current_stream_handle(self._device))

    def replay_us(self, lead: CUDAGraph | None, counted: CUDAGraph, stopwatch: Stopwatch) -> float:
        self.lead_in.hold(_HOLD_US)
        if lead:
            lead.replay()
        stopwatch.start()
        counted.replay()
        stopwatch.stop()
        return stopwatch.read_us()

    def _end(self, graph: CUDAGraph, problems: list[NotCapturable]) -> bool:
        """Ends a capture, and says whether that went well. If not, it adds the error to `problems`."""
        try:
            graph.capture_end()
        except RuntimeError as error:
            with contextlib.suppress(RuntimeError):  # Some versions have done it already.
                torch_compat.stop_allocating_from(self._device, self._pool)
            problems.append(NotCapturable(error))
            return False
        try:
            graph.instantiate()
        except RuntimeError as error:
            problems.append(NotCapturable(error))
            return False
        return True

    def _overhead_of_a_replay(self) -> float:
        """What the events and the start of a graph add, found as the time that a graph of no kernels would take."""

        def spin_often(kernels: int) -> None:
            for _ in range(kernels):
                torch_compat.spin(2000)

        def one_sample(graph: CUDAGraph | None) -> float:
            assert graph
            self.instantiate_anew(self._keeper, graph)
            return self.replay_us(self._keeper, graph, stopwatch)

        stopwatch, graphs = Stopwatch(), [self.capture(partial(spin_often, kernels)) for kernels in (2, 12)]
        times = [centre([one_sample(graph) for _ in range(128)]) for graph in graphs]
        return max(times[0] - 2 * (times[1] - times[0]) / 10, 0.0)


@dataclass(frozen=True)
class _CapturedBurst:
    lead: CUDAGraph | None
    counted: CUDAGraph | None
    keep: CUDAGraph | None  # It hands the results to the check.


class GraphTimer(DirectTimer):
    """Both sides' outputs take the same memory in turn, since where data lies moves a short kernel's time."""

    def __init__(self, pair: TimedPair, recorder: GraphRecorder, set_cache: Callable[[], None]) -> None:
        super().__init__(pair)
        self._recorder, self._set_cache, self._stopwatch = recorder, set_cache, Stopwatch()
        self._bursts: dict[Side, _CapturedBurst] = {}
        self.left_work_behind = False  # Whether the candidate forked another stream off, and never waited for it.

    def capture(self, side: Side) -> bool | None:
        """Says whether the side's calls can be captured. That is not known if the graph's memory ran out."""
        pair, results = self._pair, list[Any]()

        def run(calls: list[Call]) -> None:
            results.extend(call.run(pair.kernels[side]) for call in calls)

        calls = pair.rotation.calls()
        with pair.running(side):
            try:
                lead = self._recorder.capture(partial(run, calls[: pair.shape.lead])) if pair.shape.lead else None
                counted = self._recorder.capture(partial(run, calls[pair.shape.lead :]))
                keep = self._recorder.capture(partial(pair.outputs.keep, side, results))
            except NotCapturable as error:
                self.left_work_behind = side is Side.CANDIDATE and error.unjoined
                return None if isinstance(error.cause, oom.OutOfMemory) else False
        self._bursts[side] = _CapturedBurst(lead, counted, keep)
        return True

    def kernel_names(self, side: Side) -> list[str] | None:
        """The distinct kernels of a captured side. They show when cuDNN or cuBLAS has made another choice."""
        graph = self._bursts[side].lead or self._bursts[side].counted
        names = cuda_driver.kernel_names(graph.raw_cuda_graph()) if graph else []
        return names and sorted(set(map(_readable, names)))

    def time(self, side: Side) -> None:
        burst, recorder = self._bursts[side], self._recorder
        recorder.instantiate_anew(burst.lead, burst.counted)
        torch_compat.wait_for_gpu()
        self._pair.announce(side)
        recorder.lead_in.unpin()
        self._set_cache()
        if burst.counted:
            total_us = recorder.replay_us(burst.lead, burst.counted, self._stopwatch) - recorder.overhead_us
            self._samples.append(max(total_us / self._pair.shape.counted, _MIN_US))
        else:
            self._samples.append(None)
            if burst.lead:
                burst.lead.replay()
        self._pair.announce(Side.REFERENCE)
        if burst.keep:
            burst.keep.replay()


@cache
def _readable(mangled: str) -> str:
    return torch_compat.demangle(mangled).removeprefix("void ")[:_MAX_NAME]
