"""Keeps one run's workers for the next, where the two are variants of the same code."""

import contextlib
import logging
from typing import Any

log = logging.getLogger(__name__)

_ANSWER_S = 10.0


class Spares:
    """Each holds a GPU, so any run that cannot use them has to release them first."""

    def __init__(self) -> None:
        self._group: int | None = None
        self._actors: list[Any] = []

    def begin(self, group: int | None) -> None:
        """Call this before a run asks for workers. With None, it neither takes nor leaves any."""
        if group is None or group != self._group:
            self.release()
        self._group = group

    def take(self) -> Any | None:
        return self._actors.pop(0) if self._actors else None

    def keep(self, actors: list[Any]) -> list[Any]:
        """Keeps the idle workers that say they are as good as new, and returns those."""
        if self._group is None or not actors:
            return []
        import ray  # Not before `cluster` has set it up.

        calls = [actor.why_not_reusable.remote() for actor in actors]
        answered, _ = ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_S)
        kept, reasons = [], set()
        for actor, call in zip(actors, calls, strict=True):
            with contextlib.suppress(ray.exceptions.RayError):
                if reason := ray.get(call) if call in answered else "a worker did not answer":
                    reasons.add(reason)
                else:
                    kept.append(actor)
        for reason in sorted(reasons):
            log.info("A worker is not used again, since %s.", reason)
        self._actors += kept
        return kept

    def release(self) -> None:
        if not self._actors:
            return
        import ray

        actors, self._actors = self._actors, []
        with contextlib.suppress(ray.exceptions.RayError):
            ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=3)
        for actor in actors:
            ray.kill(actor)
