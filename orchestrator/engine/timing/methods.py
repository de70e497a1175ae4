"""Which bursts and timers give a case its two times: the device's, and that of a call from Python."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import median

import torch

from orchestrator.config import MeasureConfig
from orchestrator.engine.timing import bursts
from orchestrator.engine.timing.bursts import BurstShape, TimedPair, WallTimer
from orchestrator.engine.timing.cold import TracedTimer, Tracer
from orchestrator.engine.timing.events import CallTimer, QueuedTimer
from orchestrator.engine.timing.graphs import GraphRecorder, GraphTimer
from orchestrator.engine.timing.lead_in import LeadIn
from orchestrator.engine.timing.sampling import Samples, StoppingRule, run_untimed_pairs, sample
from orchestrator.engine.timing.statistics import centre
from orchestrator.errors import TimerFailed, UserError
from orchestrator.records import CacheMode, Side

_MIN_BURSTS = 4  # The fewest of which the slowest and the fastest can be left out.
_HOST_NOISE = 8  # The time from Python may have an interval this many times as wide as the device's.
_PROBES = 2  # Pairs from Python that come before the graphs. With a single one, a stall would often mislead.
_DEVICE_BOUND = 0.5  # Under this share of the device's time, the host's does not set the pace.
_AGREEMENT = 1.25  # Calls from Python that always take this many times as long as their graph predicts do other work.
_CALL_BUDGETS = 3  # A pair of bursts from Python takes about this many times as long as one from graphs.


@dataclass(frozen=True)
class Timing:
    timer: str
    stop_reason: str
    device: Samples
    call: Samples
    cache: CacheMode | None = None  # A CPU has none.
    host_us: Mapping[Side, float] = field(default_factory=dict)  # The median time to launch a call on a GPU.
    capturable: bool | None = None  # Whether the candidate ran rightly in a CUDA graph, if that was tried.
    in_graph: bool = False
    reference_kernels: list[str] | None = None

    @property
    def wants_graph(self) -> bool:
        return self.cache in (CacheMode.STEADY, CacheMode.WARM)


@dataclass(frozen=True)
class TimedCase:
    """A case, as far as timing has to know it."""

    pair_for: Callable[[BurstShape], TimedPair]
    moved_bytes: int
    footprint_bytes: int  # Of one call's inputs and outputs.
    flops: int | None
    seed: int
    wrong_output: type[Exception]  # What the check of the timed outputs raises.


def rule_for_calls(config: MeasureConfig) -> StoppingRule:
    """Where the device sets the pace, the fewest pairs do. A host is far noisier, and usually needs the most."""
    precision_pct, budget_ms = _HOST_NOISE * config.precision_pct, _CALL_BUDGETS * config.budget_ms
    return StoppingRule(_least_bursts(config), config.min_samples, precision_pct, budget_ms)


def _least_bursts(config: MeasureConfig) -> int:
    """A burst has several calls, so half as many of them are asked for as of single calls."""
    return min(config.min_samples, max(_MIN_BURSTS, config.min_samples // 2))


def time_on_cpu(case: TimedCase, config: MeasureConfig) -> Timing:
    """A call's time is all the time there is, so both figures come from the same samples."""
    pair = case.pair_for(bursts.cpu_shape(case.footprint_bytes))
    timer = WallTimer(pair)
    run_untimed_pairs(pair, timer)  # The first burst of each side pays for fresh memory.
    samples, stop_reason = sample(pair, timer, StoppingRule.of(config, config.min_samples), case.seed)
    return Timing("wall", stop_reason, samples, samples)


class GpuTiming:
    def __init__(self, device: torch.device, stream: torch.cuda.Stream, config: MeasureConfig) -> None:
        """Graphs are captured on `stream`, where each candidate must have run before."""
        self._config, self.cache = config, config.cache_mode
        self._l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self.graphs = _recorder_on(device, stream)
        self._lead_in = self.graphs.lead_in
        self._tracer: Tracer | None = None
        if config.timing and self.cache is CacheMode.COLD and config.timer != "events":
            try:
                self._tracer = Tracer(device, self._lead_in)
            except (TimerFailed, OSError) as error:
                if config.timer == "cupti":
                    raise UserError(f"measure.timer=cupti cannot be used: {error}.") from None

    def time(self, case: TimedCase) -> Timing:
        pair = case.pair_for(bursts.steady_shape(case.moved_bytes, case.footprint_bytes, case.flops, self._l2_bytes))
        calls = CallTimer(pair, self._lead_in)
        if self.cache is CacheMode.STEADY:
            run_untimed_pairs(pair, calls, _PROBES)
            timing, launches = self._in_bursts(case, pair, _host_us(calls), self._lead_in.flush)
            return replace(timing, call=self._from_python(case, pair, calls, timing, launches), host_us=_host_us(calls))
        calls.measure_device_times()
        call, host_us = sample(pair, calls, rule_for_calls(self._config), case.seed)[0], _host_us(calls)
        del pair, calls  # Another rotation needs the room.
        if self.cache is CacheMode.COLD:
            timing = replace(self._cold(case, host_us), capturable=self.can_capture(case))
        else:
            pair = case.pair_for(bursts.warm_shape(case.footprint_bytes, self._l2_bytes))
            timing, _ = self._in_bursts(case, pair, host_us, partial(_read_into_cache, pair))
        return replace(timing, call=call, host_us=host_us)

    def _from_python(
        self, case: TimedCase, pair: TimedPair, calls: CallTimer, timing: Timing, launches: Mapping[Side, float]
    ) -> Samples:
        """The pace of calls from Python, with the GPU held alone only if their graphs do not give the device's part.

        That part is a graph's time, and for each kernel, the wider gap that a stream leaves.
        """
        if timing.in_graph:
            graphs = {Side.REFERENCE: timing.device.reference, Side.CANDIDATE: timing.device.candidate}
            gap_us = self.graphs.stream_gap_us
            device_us = {side: tuple(us + launches[side] * gap_us for us in graphs[side] or [0.0]) for side in Side}
            if all(calls.excess(side, centre(device_us[side])) < _AGREEMENT for side in Side):
                if all(us < _DEVICE_BOUND * centre(device_us[side]) for side, us in _host_us(calls).items()):
                    return Samples(*device_us.values())
                calls.take_device_times_from(device_us)
                return sample(pair, calls, rule_for_calls(self._config), case.seed)[0]
        calls.measure_device_times()
        return sample(pair, calls, rule_for_calls(self._config), case.seed)[0]

    def can_capture(self, case: TimedCase) -> bool | None:
        """Whether the candidate can be captured in a graph, and replays rightly on new values.

        It is not known where the reference cannot be captured.
        """
        pair = case.pair_for(bursts.SINGLE_CALL)
        run_untimed_pairs(pair, WallTimer(pair))
        timer = GraphTimer(pair, self.graphs, lambda: None)
        if not (captured := self._capture(case, timer)):
            return captured
        try:
            run_untimed_pairs(pair, timer)
        except case.wrong_output:
            _require_own_stream(case, timer)
            return False
        return True

    def _in_bursts(
        self, case: TimedCase, pair: TimedPair, host_us: Mapping[Side, float], set_cache: Callable[[], None]
    ) -> tuple[Timing, dict[Side, float]]:
        """The device's time, and how many kernels a call launches. Both sides are timed in graphs, or neither is."""
        rule = StoppingRule.of(self._config, _least_bursts(self._config))
        timer = GraphTimer(pair, self.graphs, set_cache)
        if capturable := self._capture(case, timer):
            try:
                device, stop_reason = sample(pair, timer, rule, case.seed)
                timing = Timing("burst", stop_reason, device, device, self.cache, capturable=True, in_graph=True)
                timing = replace(timing, reference_kernels=timer.kernel_names(Side.REFERENCE))
                return timing, {side: timer.launches(side) for side in Side}
            except case.wrong_output:  # It does part of its work on the host, which a replay leaves out.
                _require_own_stream(case, timer)
                capturable = False
        del timer
        device, stop_reason = sample(pair, QueuedTimer(pair, self._lead_in, set_cache, host_us), rule, case.seed)
        return Timing("burst", stop_reason, device, device, self.cache, capturable=capturable), {}

    def _capture(self, case: TimedCase, timer: GraphTimer) -> bool | None:
        reference, candidate = (timer.capture(side) for side in Side)
        if timer.left_work_behind:  # A short kernel can win this race every time that it is checked.
            raise case.wrong_output(
                "the candidate leaves work on a stream that is not the default, and its caller's never waits for it"
            )
        return candidate and (reference or None)

    def _cold(self, case: TimedCase, host_us: dict[Side, float]) -> Timing:
        rule = StoppingRule.of(self._config, self._config.min_samples)
        if self._tracer:
            pair = case.pair_for(bursts.cold_shape(case.footprint_bytes))
            try:
                with self._tracer.session():
                    device, stop_reason = sample(pair, TracedTimer(pair, self._tracer, host_us), rule, case.seed)
                return Timing("cupti", stop_reason, device, device, self.cache)
            except TimerFailed:  # The candidate may run a profiler of its own.
                pass
        pair = case.pair_for(bursts.SINGLE_CALL)
        queued = QueuedTimer(pair, self._lead_in, self._lead_in.flush, host_us)
        device, stop_reason = sample(pair, queued, rule, case.seed)
        return Timing("events", stop_reason, device, device, self.cache)


def _host_us(calls: CallTimer) -> dict[Side, float]:
    return {side: median(samples) for side, samples in calls.host_us.items()}


def _require_own_stream(case: TimedCase, timer: GraphTimer) -> None:
    """For a candidate that was right from Python and is wrong in a replay. Waiting for the host ends a capture, so if
    it was captured and left the graph empty, it launched its work on a stream that is not tied to its caller's.
    """
    if timer.launches(Side.REFERENCE) and not timer.launches(Side.CANDIDATE):
        raise case.wrong_output(
            "the candidate launches on a stream that is not its caller's, and neither waits for the other"
        )


@cache
def _recorder_on(device: torch.device, stream: torch.cuda.Stream) -> GraphRecorder:
    """A process has one for each device, since it holds buffers and a pool of memory."""
    return GraphRecorder(device, stream, LeadIn(device))


def _read_into_cache(pair: TimedPair) -> None:
    for buffer in (pair.rotation.frozen, pair.rotation.writable):
        if buffer.numel():
            buffer.sum()
