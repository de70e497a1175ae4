"""Runs sweeps for one command: connects to Ray once, holds each run's lease, and notices an interrupt."""

import contextlib
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from orchestrator.actors import cluster
from orchestrator.config import ClusterConfig
from orchestrator.errors import Exit
from orchestrator.lake.reader import Reader
from orchestrator.lake.writer import Writer, new_run_id
from orchestrator.sweep import Progress, Sweep, SweepRequest

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Reporter(Progress, Protocol):
    def tell(self, message: str) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Swept:
    run_id: str
    code: Exit  # clean if the run is complete, whatever its rows say


class Session:
    def __init__(self, display: Reporter) -> None:
        self.display = display
        self.interrupted = False
        self._stack = contextlib.ExitStack()
        self._connected: tuple[ClusterConfig, cluster.Demand] | None = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, display: Reporter) -> Iterator["Session"]:
        session = cls(display)
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        session._catch_signals()
        try:
            yield session
        finally:
            session._disconnect()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def sweep(self, request: SweepRequest) -> Swept:
        """Measure a request's cases on fresh workers, into its lake."""
        resumed = request.resumed
        run_id = resumed.id if resumed else new_run_id()
        with contextlib.closing(Writer(request.store, run_id, resuming=bool(resumed))) as writer:
            # Read only now that the lease is held, so that nobody can add to it.
            done = _statuses(Reader(request.store), run_id) if resumed else {}
            if resumed and resumed.finish and len(done) == len(request.plan.cases):
                self.display.tell(f"Run {run_id} is already complete.")
                return Swept(run_id, Exit.CLEAN)
            demand = self.connect(request.config.cluster)
            with contextlib.closing(self.display):
                return Swept(run_id, Sweep(request, writer, self.display, lambda: self.interrupted, done).run(demand))

    def connect(self, config: ClusterConfig) -> cluster.Demand:
        if not self._connected or self._connected[0] != config:
            self._disconnect()
            self._connected = config, self._stack.enter_context(cluster.connect(config))
            self._catch_signals()  # Ray has just put in a SIGTERM handler of its own
        return self._connected[1]

    def _disconnect(self) -> None:
        self._connected = None
        self._stack.close()

    def _catch_signals(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "interrupted", True))


def _statuses(reader: Reader, run_id: str) -> dict[str, str]:
    """Of each case that already has a row."""
    columns = reader.read("measurements", [run_id], ["case_id", "status"]).to_pydict()
    return dict(zip(*columns.values(), strict=True))
