"""Runs sweeps for one command: starts Ray and the pool once, holds each run's lease, and notices an interrupt."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from orchestrator.actors import cluster
from orchestrator.actors.ray_thread import RayLost, RayThread
from orchestrator.config import ClusterConfig
from orchestrator.errors import Exit, UserError, describe
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from orchestrator.lake.writer import Writer, new_run_id
from orchestrator.workflows.stopping import PROCESS, Interrupt, Stop, enforce_limit
from orchestrator.workflows.sweep import Progress, Sweep, SweepRequest

if TYPE_CHECKING:
    from orchestrator.actors.pool import Pool

_SHUTDOWN_S = 10.0


class Reporter(Progress, Protocol):
    def tell(self, message: str) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Swept:
    run_id: str
    code: Exit  # clean if the run is complete, whatever its rows say


class Session:
    def __init__(self, display: Reporter | None = None, takes_submissions: bool = False) -> None:
        """Made directly, and not by `open`, it leaves signals alone, and has to be closed."""
        self._display, self._takes_submissions = display, takes_submissions
        self._interrupt = Interrupt()
        self._connected: tuple[ClusterConfig, cluster.ResourceRequest] | None = None
        self._ray: RayThread | None = None
        self._pool: Pool | None = None
        self._latest: Sweep | None = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, display: Reporter, how_to_finish: Callable[[str, Store], str] | None = None) -> Iterator["Session"]:
        """`how_to_finish` words the last message of a command that is too slow to stop."""
        session = cls(display)

        def tell_how_to_finish() -> None:
            if how_to_finish and (sweep := session._latest) and sweep.begun:
                advice = how_to_finish(sweep.writer.run_id, sweep.request.store)
                display.tell(f"The command did not stop in time. {advice}")

        enforce_limit(session._current_stop, tell_how_to_finish, cluster.remove_embedded)
        with session._interrupt.caught():
            try:
                yield session
            finally:
                session.close()

    @property
    def display(self) -> Reporter:
        assert self._display
        return self._display

    @property
    def interrupted(self) -> bool:
        return self._interrupt.at is not None

    @property
    def lost_ray(self) -> str | None:
        """Why no more sweeps can run, if that is so."""
        return self._ray.lost if self._ray else None

    def sweep(self, request: SweepRequest) -> Swept:
        """Measure a request's cases into its lake. The pool is the session's, and its engine processes are fresh."""
        resumed = request.resumed
        run_id = resumed.id if resumed else new_run_id()
        with contextlib.closing(Writer(request.store, run_id, resuming=bool(resumed))) as writer:
            # Read only now that the lease is held, so that nobody can add to it.
            done = _statuses(Reader(request.store), run_id) if resumed else {}
            if resumed and resumed.finish and len(done) == len(request.plan.cases):
                self.display.tell(f"Run {run_id} is already complete.")
                return Swept(run_id, Exit.CLEAN)
            demand = self.connect(request.config.cluster, resumed.environment["gpu_name"] if resumed else None)
            self._latest = sweep = Sweep(request, writer, self.display, lambda: self.interrupted, done)
            with contextlib.closing(self.display), self._explaining_loss():
                pool, ray = self.pool()
                return Swept(run_id, sweep.run(pool, demand, ray))

    def pool(self) -> tuple["Pool", RayThread]:
        """The pool on the cluster of `connect`, and the thread that has to make all calls to it."""
        assert self._ray and self._connected
        config, demand = self._connected
        self._pool = self._pool or self._ray.call(lambda: _new_pool(demand, config))
        return self._pool, self._ray

    def connect(self, config: ClusterConfig, model: str | None = None) -> cluster.ResourceRequest:
        """Where several GPU models would do, it takes `model`."""
        if self._connected and self._connected[0] != config:
            self.close()
        with self._explaining_loss():
            if self.lost_ray:
                raise RayLost(self.lost_ray)
            if not self._connected:
                self._connected = config, self._start(config, model)
        return self._connected[1]

    def _current_stop(self) -> Stop | None:
        """Once the latest run is complete, its verdict needs no Ray, and may take as long as it takes."""
        ray, sweep = self._ray, self._latest
        if self.interrupted:
            return Stop(Exit.INTERRUPTED)
        if not (ray and ray.health.trouble) or (sweep and sweep.complete):
            return None
        return Stop(Exit.INCOMPLETE if sweep and sweep.begun else Exit.USAGE, ray.health.unnoticed_s)

    def _start(self, config: ClusterConfig, model: str | None) -> cluster.ResourceRequest:
        self.close()  # What an earlier attempt has left.
        # Only a process that is about to end can afford to give up on a Ray that is merely slow.
        self._ray = ray = RayThread(lambda: self._interrupt.at if PROCESS.is_ours else None)
        try:
            connecting = cluster.connect(config, lambda: self.interrupted, model, self._takes_submissions)
            demand = ray.call(lambda: ray.connection.enter_context(connecting), tick=self._interrupt.listen)
        except UserError:
            ray.health.stop()
            ray.health.trouble = None  # Unless Ray is lost, it was shut down on purpose.
            raise
        except Exception as error:  # Ray raises a bare Exception when its start times out.
            ray.give_up(f"Ray did not start ({describe(error)})")
            raise RayLost(str(ray.lost)) from None
        finally:
            self._interrupt.listen()
        ray.health.started()
        return demand

    @contextlib.contextmanager
    def _explaining_loss(self) -> Iterator[None]:
        """For the time before a run has begun. From then on, the sweep itself says why it stopped."""
        try:
            yield
        except RayLost as error:
            if self.interrupted:
                raise UserError("The command was interrupted before any case had run.", Exit.INTERRUPTED) from None
            advice = "`doctor` checks whether this machine and the pool can run a sweep"
            raise UserError(f"{error}, so no case was run. {advice}.") from None

    def close(self) -> None:
        self._connected, pool, self._pool = None, self._pool, None
        if not (ray := self._ray):
            return
        trouble = ray.health.trouble
        ray.health.stop()
        if trouble or (self.interrupted and PROCESS.is_ours and ray.health.embedded):
            ray.give_up(trouble or "Ray was stopped")  # The same signal may be ending it at this moment.
        with contextlib.suppress(RayLost):
            if pool:
                ray.call(pool.close, _SHUTDOWN_S)
            ray.call(ray.connection.close, _SHUTDOWN_S)
        ray.close()
        cluster.remove_embedded()
        PROCESS.has_lost_ray |= bool(ray.lost)
        self._ray = ray if ray.lost else None


def _new_pool(demand: cluster.ResourceRequest, config: ClusterConfig) -> "Pool":
    from orchestrator.actors.pool import Pool  # It imports Ray, which has to wait until `cluster` has set that up.

    return Pool(demand, config.engines)


def _statuses(reader: Reader, run_id: str) -> dict[str, str]:
    """Of each case that already has a row."""
    columns = reader.read("measurements", [run_id], ["case_id", "status"]).to_pydict()
    return dict(zip(*columns.values(), strict=True))
