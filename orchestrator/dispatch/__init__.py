"""`apply`: a run's kernels inside any PyTorch program, wherever they passed and are faster."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.analysis.forecast.routing import Routing
from orchestrator.analysis.formatting import counted
from orchestrator.dispatch import step_timing
from orchestrator.dispatch.building import fast_path_library
from orchestrator.dispatch.eligibility import Miss
from orchestrator.dispatch.router import Route, Router
from orchestrator.dispatch.run_kernels import RunKernels
from orchestrator.dispatch.selection import Selection
from orchestrator.dispatch.step_timing import StepTimes
from orchestrator.errors import UserError
from orchestrator.operators.operator import EAGER_REPLACED
from orchestrator.platform import torch_compat
from orchestrator.suites.capture import write_rows

log = logging.getLogger(__name__)

_NOTICEABLE_US = 1000.0


class Applied:
    """A context manager, which can be entered again after it has been left. Its counts add up over all entries."""

    def __init__(self, selection: Selection, verify: bool) -> None:
        self._selection, self._verify = selection, verify
        self._library = fast_path_library(selection.device.type) if selection.has_offers else None
        self._routing = Routing(selection.graph, bool(self._library), {})
        self._routers: dict[str, Router] = {}
        self._active: list[Router] = []
        self._undo = contextlib.ExitStack()
        self._entered = self._warned = False

    def __enter__(self) -> "Applied":
        if not EAGER_REPLACED.acquire(blocking=False):
            raise UserError("Another apply is active in this process. To use several runs, give them to one apply.")
        with contextlib.ExitStack() as undo:
            undo.callback(EAGER_REPLACED.release)
            selection, self._active = self._selection, []
            for hooks in selection.import_hooks():
                undo.enter_context(hooks)
            # Verifying is for the calls that would be routed without it.
            self._routing = selection.routing(fast_path=bool(self._library) or self._verify)
            for name, winners in selection.winners(self._routing).items():
                if name not in self._routers:
                    self._routers[name] = Router(name, selection, self._verify, self._library)
                if self._routers[name].can_intercept:
                    undo.enter_context(self._routers[name].registered(winners))
                    self._active.append(self._routers[name])
            self._undo, self._entered = undo.pop_all(), True
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        self._undo.close()
        if not (error_type or self._warned) and (warning := self._why_no_calls() or self._why_slower()):
            self._warned = True
            log.warning("%s", warning)

    @property
    def operators(self) -> list[str]:
        """Those that were routed at the last entry. Calls of all others never leave PyTorch, and are not counted."""
        return sorted(router.name for router in self._active)

    @property
    def hits(self) -> int:
        """How many calls went to a kernel."""
        return sum(route.calls for route in self._routes() if route.winner)

    @property
    def misses(self) -> int:
        """How many calls of the routed operators stayed eager."""
        return sum(route.calls for route in self._routes() if route.miss)

    def write_misses(self, out: str | os.PathLike[str], model: str | None = None) -> int:
        """Writes the cases that stayed eager as a CSV file for `suite=file`, and says how many there are."""
        path, calls = Path(out).expanduser(), Counter[tuple[str, str]]()
        for route in self._routes():
            if route.miss and route.args and route.calls:
                calls[route.op, route.args] += route.calls
        write_rows(path, ((op, model or path.stem, args, count) for (op, args), count in sorted(calls.items())))
        return len(calls)

    def time_step(self, step: Callable[[], Any], model: str | None = None) -> StepTimes:
        """Times `step()` with and without the kernels, in turn. Call it outside the `with` block.

        If `graph` was given, each side is captured in a CUDA graph. `model` picks the forecast in a run of several.
        """
        if EAGER_REPLACED.locked() or self._verify:
            raise UserError("Call time_step outside any apply block, and without verify=True.")
        forecast, why_none = self._selection.forecast(model)
        eager, applied = step_timing.time_both(step, self, self._selection.graph)
        if forecast:
            forecast, why_none = self._selection.forecast(model, eager)
        return StepTimes(eager.whole_us / 1e3, applied.whole_us / 1e3, self._selection.graph, forecast, why_none)

    def __repr__(self) -> str:
        operators = counted(len(self._active), "operator")
        lines = [f"{counted(self.hits, 'call')} went to a kernel and {self.misses:,} stayed eager, in {operators}."]
        for router in self._routers.values():
            calls = Counter[Miss | None]()
            for route in router.routes():
                calls[route.miss] += route.calls
            routed = calls.pop(None, 0)
            stayed = "".join(f", {count:,} {reason}" for reason, count in calls.most_common() if count)
            lines.append(f"  {router.name}: {routed:,} routed{stayed}")
        if self._entered and (why := self._why_no_calls()):
            lines.append(why)
        return "\n".join(lines)

    def _routes(self) -> list[Route]:
        return [route for router in self._routers.values() for route in router.routes()]

    def _why_no_calls(self) -> str | None:
        if any(route.calls for route in self._routes()):
            return None
        if not self._active:
            return "Nothing was routed: no kernel of these runs is both safe to use and faster, under these settings."
        unseen = f"Nothing was routed: the block called none of the {counted(len(self._active), 'routed operator')}."
        if torch_compat.has_compiled():
            return f"{unseen} Code under torch.compile runs the compiler's own kernels, which apply cannot replace."
        return unseen

    def _why_slower(self) -> str | None:
        if self._selection.graph or self._verify:
            return None
        routed = [(route.calls, route.winner.offer) for route in self._routes() if route.winner]
        saved_us = sum(hits * offer.saving_us(False, self._routing.fast_path) for hits, offer in routed)
        if self.misses * self._routing.miss_us - saved_us < _NOTICEABLE_US:
            return None
        advice = "These runs do not suit this program. Sweep what write_misses writes, and apply that run."
        return f"The calls that stayed eager cost more than the kernels saved. {advice}"


def apply(
    *runs: str,
    lake: str | os.PathLike[str] = "results",
    graph: bool = False,
    verify: bool = False,
    kernels: str | os.PathLike[str] | None = None,
    backend: str | Mapping[str, Any] | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
) -> Applied:
    """Inside the block, a call goes to a run's kernel if that very case passed on this GPU model, and is faster there.

    `runs` are named as on the command line, and by default it is `latest`.
    `graph` says that the step is replayed from a CUDA graph, so that launching costs nothing. `verify` checks each
    routed call on its real values, and raises AssertionError at the first that differs from eager.
    A run's code is imported only if it is built in, or you have named it: in a sweep on this machine, or here.
    `kernels` names its folder, `backend` its class or any of its `backend` settings, and `plugins` its plugins.
    """
    load = partial(RunKernels, kernels=kernels, backend=backend, plugins=plugins)
    return Applied(Selection(runs or ("latest",), os.fspath(lake), graph, load), verify)
