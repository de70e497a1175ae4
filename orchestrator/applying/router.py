"""The kernel that `apply` registers for an operator. It decides once for each layout where its calls go."""

import contextlib
import ctypes
import threading
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch

from orchestrator import compat, notation
from orchestrator.applying import layouts, matching
from orchestrator.applying.eager import EagerKernel
from orchestrator.applying.fast_path import CallCount, FastPath
from orchestrator.applying.loading import Winner
from orchestrator.applying.verifying import require_same_as_eager
from orchestrator.backends.call_key import call_key
from orchestrator.operators.call import flatten
from orchestrator.operators.operator import Kernel, find_operator

# An optimiser's changing scalars make new layouts without end. Past this many, new ones stay eager unexamined.
MOST_ROUTES = 4096


class Miss(StrEnum):
    NOT_MEASURED = "not in the runs"
    NO_GAIN = "not passed, or not faster"
    OTHER_STRIDES = "with other strides than eager's"
    NO_ROW = "that no row can describe"
    NOT_CAPTURABLE = "that a graph cannot capture"
    TOO_MANY = f"past the first {MOST_ROUTES:,} layouts"


@dataclass(slots=True)
class Route:
    """Where the calls of one layout go."""

    op: str
    args: str | None
    kernel: Kernel
    miss: Miss | None
    calls_in_python: int = 0
    calls_in_fast_path: CallCount = int
    winner: Winner | None = None

    @property
    def hits(self) -> int:
        calls = self.calls_in_python + self.calls_in_fast_path()
        # A call that a graph could not capture was counted on its way to the kernel too.
        return -calls if self.miss is Miss.NOT_CAPTURABLE else 0 if self.miss else calls

    @property
    def misses(self) -> int:
        return self.calls_in_python + self.calls_in_fast_path() if self.miss else 0


class _Thread(threading.local):
    paused = False


_thread = _Thread()


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    _thread.paused = True
    try:
        yield
    finally:
        _thread.paused = False


class Router:
    def __init__(
        self, name: str, device: torch.device, measured: Collection[str], verify: bool, library: ctypes.CDLL | None
    ) -> None:
        """`library` is fast_path.cpp. With it, only the first call of most layouts comes here."""
        self.name, self._device, self._measured, self._verify = name, device, measured, verify
        self._operator, self._dispatch_key = find_operator(name), device.type.upper()
        self._offered: list[Winner] = []
        self._winners: dict[str, Winner] = {}  # By their arguments, spelled by name.
        self._by_key: dict[Hashable, Route] = {}
        self._routes: list[Route] = []  # These outlast `_by_key`, for their counts.
        self._eager = EagerKernel(self._operator.overload, self._dispatch_key)
        self._fast_path = FastPath(library, self._operator, self._dispatch_key) if library else None
        self._overflow: Route | None = None

    def routes(self) -> list[Route]:
        return list(self._routes)

    @contextlib.contextmanager
    def registered(self, winners: list[Winner]) -> Iterator[None]:
        """Earlier decisions hold for as long as the winners are the same."""
        if winners != self._offered:
            self._offered, self._by_key, self._overflow = winners, {}, None
            self._winners = {self._spelled(matching.arguments_of_row(one.offer)): one for one in winners}
            if self._fast_path:
                self._fast_path.forget()
        op = self._operator.overload
        with contextlib.ExitStack() as undo:
            if self._fast_path:
                self._fast_path.note_eager()
            undo.callback(compat.remove_kernels, library := torch.library.Library(op.namespace, "IMPL"))
            library.impl(op, self._dispatcher(), self._dispatch_key, allow_override=True)
            if self._fast_path:
                undo.callback(self._fast_path.detach)
                self._fast_path.attach()
            yield

    def _dispatcher(self) -> Kernel:
        known, eager, thread = self._by_key, self._eager, _thread

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if thread.paused:
                return eager(*args, **kwargs)
            route = known.get(call_key(args, kwargs))
            if route is None:
                return self._first_call(args, kwargs)
            route.calls_in_python += 1
            return route.kernel(*args, **kwargs)

        compat.hide_from_dynamo(dispatch)
        return dispatch

    def _first_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self._by_key) >= MOST_ROUTES:
            self._overflow = self._overflow or self._to_eager(None, self._eager, Miss.TOO_MANY)
            self._overflow.calls_in_python += 1
            return self._eager(*args, **kwargs)
        key, eager = call_key(args, kwargs), self._eager.for_numbers_of(args)
        arguments = matching.arguments_of_call(args, kwargs, self._device)
        text = notation.spell(arguments) if arguments else None
        if arguments and (winner := self._winners.get(self._spelled(arguments))):
            kernel = self._kernel_for(winner, text, args, kwargs)
            with _paused():
                strides = layouts.eager_strides(self._operator.overload, args, kwargs, self._device)
            result = kernel(*args, **kwargs)
            if layouts.has_strides(result, strides):
                route = self._to_kernel(text, kernel, winner, [*args, *kwargs.values()])
            else:
                route = self._to_eager(text, eager, Miss.OTHER_STRIDES)
                with _paused():
                    result = layouts.with_strides(result, strides)
        else:
            route, result = self._to_eager(text, eager, self._why_no_winner(arguments)), eager(*args, **kwargs)
        route.calls_in_python, self._by_key[key] = 1, route
        return result

    def _to_eager(self, text: str | None, eager: Kernel, miss: Miss) -> Route:
        route = self._new_route(text, eager, miss)
        if self._fast_path:
            route.calls_in_fast_path = self._fast_path.remember_eager(for_all_others=miss is Miss.TOO_MANY)
        return route

    def _to_kernel(self, text: str | None, kernel: Kernel, winner: Winner, arguments: list[Any]) -> Route:
        route = self._new_route(text, kernel, None)
        route.winner = winner
        if self._fast_path and (plan := getattr(kernel, "plan", None)):
            device = next(value.device for value in flatten(arguments) if isinstance(value, torch.Tensor))
            route.calls_in_fast_path = self._fast_path.remember_plan(plan, device) or int
        return route

    def _kernel_for(self, winner: Winner, text: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
        """A kernel that has `for_layout` promises to call no operator but allocations, so it needs no guard."""
        for_layout = getattr(winner.kernel, "for_layout", None)
        kernel = for_layout(*args, **kwargs) if for_layout else _as_in_a_sweep(winner.kernel, self._device.type)
        if self._verify:
            kernel = self._verified(winner, kernel)
        if winner.offer.capturable is False:
            kernel = _unless_capturing(kernel, self._new_route(text, self._eager, Miss.NOT_CAPTURABLE))
        return kernel

    def _verified(self, winner: Winner, kernel: Kernel) -> Kernel:
        def verified(*args: Any, **kwargs: Any) -> Any:
            if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("apply cannot verify inside a graph capture. Verify a step from Python first.")
            with _paused():
                require_same_as_eager(self._operator.overload, winner, args, kwargs)
            return kernel(*args, **kwargs)

        return verified

    def _why_no_winner(self, arguments: notation.Arguments | None) -> Miss:
        if not arguments:
            return Miss.NO_ROW
        return Miss.NO_GAIN if notation.case_id(self.name, arguments) in self._measured else Miss.NOT_MEASURED

    def _spelled(self, arguments: notation.Arguments) -> str:
        return matching.spelled_by_name(self._operator, arguments)

    def _new_route(self, args: str | None, kernel: Kernel, miss: Miss | None) -> Route:
        self._routes.append(route := Route(self.name, args, kernel, miss))
        return route


def _as_in_a_sweep(kernel: Kernel, device_type: str) -> Kernel:
    """The operators that a kernel calls are eager's, without autocast. Its own would otherwise come back to it."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        autocast, _thread.paused = torch.is_autocast_enabled(device_type), True
        if autocast:
            torch.set_autocast_enabled(device_type, False)
        try:
            return kernel(*args, **kwargs)
        finally:
            _thread.paused = False
            if autocast:
                torch.set_autocast_enabled(device_type, True)

    return guarded


def _unless_capturing(kernel: Kernel, instead: Route) -> Kernel:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.cuda.is_current_stream_capturing():
            return kernel(*args, **kwargs)
        instead.calls_in_python += 1
        return instead.kernel(*args, **kwargs)

    return call
