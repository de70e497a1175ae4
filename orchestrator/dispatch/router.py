"""Decides once for each layout of an operator's calls whether they go to a kernel or to eager."""

import contextlib
import ctypes
import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator import notation
from orchestrator.backends.call_key import call_key
from orchestrator.dispatch import outputs
from orchestrator.dispatch.calling import Busy, as_in_a_sweep
from orchestrator.dispatch.eligibility import (
    Eligibility,
    Miss,
    Settings,
    arguments_of_call,
    arguments_of_row,
)
from orchestrator.dispatch.fast_path import CachedRoute, FastPath
from orchestrator.dispatch.interception import interceptor_of, paused
from orchestrator.dispatch.selection import Selection, Winner
from orchestrator.dispatch.verifying import require_same_as_eager
from orchestrator.errors import Unsupported, describe
from orchestrator.operators.aten import find_operator
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.operator import Kernel

log = logging.getLogger(__name__)

# An optimiser's changing scalars make new layouts without end. Past this many, new ones stay eager unexamined.
MAX_LAYOUTS = 4096


@dataclass(slots=True)
class Route:
    """Where some calls go: to a winner's kernel, or for the reason `miss` to eager."""

    op: str
    args: str | None = None
    miss: Miss | None = None
    winner: Winner | None = None
    kernel: Kernel | None = None
    cached: CachedRoute | None = None  # Its twin in the fast path.
    calls_in_python: int = 0

    @property
    def calls(self) -> int:
        return self.calls_in_python + (self.cached.calls() if self.cached else 0)


class Router:
    def __init__(self, name: str, selection: Selection, verify: bool, library: ctypes.CDLL | None) -> None:
        """`library` is fast_path.cpp. With it, only the first call of most layouts comes here."""
        self.name, self._selection, self._verify = name, selection, verify
        self._operator, self._device = find_operator(name), selection.device
        self._eligibility = Eligibility(self._operator, self._device, selection.offers_for(name))
        self._interceptor = interceptor_of(self._operator, self._device.type)
        self._offered: list[Winner] = []
        self._winners: dict[str, Winner] = {}  # By case key.
        self._by_layout: dict[Hashable, Route] = {}
        self._to_eager: dict[tuple[Miss, str | None], Route] = {}
        self._to_kernels: list[Route] = []
        self._fast_path = FastPath(library, self._operator, self._eligibility, MAX_LAYOUTS) if library else None
        if self._fast_path:
            self._miss(Miss.UNUSUAL_ARGUMENT).cached = self._fast_path.without_key
            self._miss(Miss.TOO_MANY).cached = self._fast_path.overflow

    @property
    def can_intercept(self) -> bool:
        return self._interceptor.is_possible(self._fast_path)

    def routes(self) -> list[Route]:
        return [*self._to_kernels, *self._to_eager.values()]

    @contextlib.contextmanager
    def registered(self, winners: list[Winner]) -> Iterator[None]:
        """Earlier decisions hold for as long as the winners are the same."""
        if winners != self._offered:
            self._offered, self._by_layout = winners, {}
            self._winners = {self._eligibility.case_key(arguments_of_row(one.offer)): one for one in winners}
            if self._fast_path:
                self._fast_path.forget()
        with self._interceptor.routing_to(self._dispatch, self._fast_path):
            yield

    def _dispatch(self, *args: Any, **kwargs: Any) -> Any:
        if miss := self._eligibility.why_not(args, kwargs):
            return self._run(self._remembered(self._miss(miss)), args, kwargs)
        settings = Settings.now(self._device)
        key = call_key(args, kwargs), settings
        if route := self._by_layout.get(key):
            return self._run(self._remembered(route), args, kwargs)
        if len(self._by_layout) >= MAX_LAYOUTS:
            return self._run(self._remembered(self._miss(Miss.TOO_MANY)), args, kwargs)

        arguments = arguments_of_call(args, kwargs)
        text = arguments and notation.spell(arguments)
        winner = arguments and self._winners.get(self._eligibility.case_key(arguments))
        if not winner or (settings.deterministic and not winner.offer.is_deterministic):
            miss = Miss.NOT_DETERMINISTIC if winner else self._why_no_winner(arguments)
            route = self._by_layout[key] = self._remembered(self._miss(miss, text))
            return self._run(route, args, kwargs)
        if self._is_capturing():  # The graph would keep the call of eager that a first call needs.
            return self._run(self._miss(Miss.NOT_WARMED_UP, text), args, kwargs)
        try:
            route, result = self._first_call(winner, text, Call(self._operator, list(args), kwargs))
        except Busy:
            return self._run(self._miss(Miss.BUSY, text), args, kwargs)
        route.calls_in_python += 1
        self._by_layout[key] = self._remembered(route)
        return result

    def _first_call(self, winner: Winner, text: str | None, call: Call) -> tuple[Route, Any]:
        """Runs eager too, which raises what it would have raised, and shows how the result must be laid out."""
        with paused(self._fast_path):
            wanted = outputs.eager_result(self._interceptor.eager, call, self._eligibility.written)
        try:
            with winner.import_hooks():  # Another thread may end the block while this call still imports.
                route = self._route_to(winner, text, call)
                got = call.run(route.kernel or self._interceptor.eager)
        except Unsupported:
            return self._miss(Miss.DECLINED, text), call.run(self._interceptor.eager)
        except Busy:
            raise
        except Exception as error:
            if self._verify or self._eligibility.written:  # It may have written a part.
                raise
            log.warning("%s%s stays eager: its kernel raised %s", self.name, text, describe(error))
            return self._miss(Miss.RAISED, text), wanted
        if not outputs.same_layout(got, wanted, call):
            return self._miss(Miss.OTHER_LAYOUT, text), outputs.with_eager_layout(got, wanted, call)
        if route.winner:
            self._to_kernels.append(route)
        return route, got

    def _route_to(self, winner: Winner, text: str | None, call: Call) -> Route:
        """Makes a winner's route. Its `for_layout` may give a launch plan, which the fast path can run."""
        for_layout = getattr(winner.kernel, "for_layout", None)
        kernel = call.run(self._as_in_a_sweep(for_layout)) if for_layout else winner.kernel
        plan = getattr(kernel, "plan", None) if for_layout else None
        counts_writes, cached = bool(self._eligibility.uncounted_writes), None
        if self._verify:
            kernel = self._verified(winner, self._as_in_a_sweep(kernel))
        elif not plan:
            kernel = self._as_in_a_sweep(kernel)
        elif self._fast_path and not counts_writes:
            cached = self._fast_path.route_to_plan(plan, self._device)
        if self._fast_path and not (self._verify or cached or winner.gains_through_python):
            return self._miss(Miss.NO_GAIN, text)
        kernel = self._counting_writes(kernel) if counts_writes else kernel
        return Route(self.name, text, winner=winner, kernel=kernel, cached=cached)

    def _run(self, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if route.winner and not route.winner.offer.capturable and self._is_capturing():
            route = self._miss(Miss.NOT_CAPTURABLE, route.args)
        if route.kernel:
            try:
                result = route.kernel(*args, **kwargs)
            except Unsupported:
                route = self._miss(Miss.DECLINED, route.args)
            except Busy:
                route = self._miss(Miss.BUSY, route.args)
            else:
                route.calls_in_python += 1
                return result
        route.calls_in_python += 1
        return self._interceptor.eager(*args, **kwargs)

    def _remembered(self, route: Route) -> Route:
        """Tells the fast path that this is the route for calls like the one that this thread is making."""
        if self._fast_path:
            if route.miss and not route.cached:
                route.cached = self._fast_path.route_to_eager()
            self._fast_path.remember(route.cached)
        return route

    def _miss(self, reason: Miss, args: str | None = None) -> Route:
        key = reason, args
        return self._to_eager.get(key) or self._to_eager.setdefault(key, Route(self.name, args, reason))

    def _why_no_winner(self, arguments: notation.Arguments | None) -> Miss:
        if not arguments:
            return Miss.UNUSUAL_ARGUMENT
        measured = notation.case_id(self.name, arguments) in self._selection.measured
        return Miss.NO_GAIN if measured else Miss.NOT_MEASURED

    def _is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _as_in_a_sweep(self, kernel: Kernel) -> Kernel:
        return as_in_a_sweep(kernel, self._device, self._fast_path)

    def _counting_writes(self, kernel: Kernel) -> Kernel:
        """Autograd must learn that a saved tensor has changed, and for this operator only eager's kernel tells it."""

        def counted(*args: Any, **kwargs: Any) -> Any:
            result, call = kernel(*args, **kwargs), Call(self._operator, list(args), kwargs)
            written = flatten([call[name] for name in self._eligibility.uncounted_writes])
            torch.autograd.graph.increment_version([value for value in written if isinstance(value, torch.Tensor)])
            return result

        return counted

    def _verified(self, winner: Winner, kernel: Kernel) -> Kernel:
        def verified(*args: Any, **kwargs: Any) -> Any:
            if self._is_capturing():
                raise RuntimeError("apply cannot verify inside a graph capture. Verify a step from Python first.")
            self._as_in_a_sweep(require_same_as_eager)(self._operator.overload, winner, args, kwargs)
            return kernel(*args, **kwargs)

        return verified
