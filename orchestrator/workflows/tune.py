"""The driver of `tune`: the search's trials go to the pool's engine processes, and their results to the lake."""

import contextlib
import hashlib
import json
import math
import time
from collections import Counter, deque
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from orchestrator.actors.messages import Answered, Job, Joined, Task
from orchestrator.actors.ray_thread import RayLost
from orchestrator.backends.loading.source_bundle import backend_name
from orchestrator.backends.loading.tuning.table import FORMAT
from orchestrator.config import TuneConfig
from orchestrator.errors import Exit, UserError
from orchestrator.lake.schema import Stamp
from orchestrator.lake.trials import TrialWriter, stored_trials
from orchestrator.records import METHOD_VERSION, Environment, Fault, Measurement, Side, Stage, Status, Trial
from orchestrator.scheduling.search import CaseSearch, Search, key_of
from orchestrator.workflows.session import Session
from orchestrator.workflows.sweep import SweepRequest, differences, identity

_POLL_S, _STORE_EVERY_S = 0.2, 0.5
_ATTEMPTS = 2  # A crash may come from what an earlier setting did to the process, so it has to repeat.
_MAX_LOSSES = 5  # Of one trial's process, through no fault of the trial's.
_MAX_ENGINES = 16  # On each GPU, as far as it has cores and memory for them.
_AGAIN = "Run the command again to resume."


@dataclass(frozen=True)
class _Attempt:
    search: CaseSearch
    trial: Trial
    number: int = 1


class Tuning:
    def __init__(self, session: Session, request: SweepRequest, config: TuneConfig) -> None:
        self._session, self._request, self._config = session, request, config
        self.search = Search(request.plan.cases, config)
        self.environment: Environment | None = None
        self._idle: dict[int, CaseSearch | None] = {}  # By slot: the case whose inputs its process holds.
        self._running: dict[int, _Attempt] = {}
        self._retries: deque[_Attempt] = deque()
        self._unstored: list[tuple[Stage, str, Measurement]] = []
        self._statuses: Counter[str] | None = None  # Of the screening trials, once all spaces are known.

    def run(self) -> None:
        """Raises `UserError` if it cannot finish. The trials that it has made are in the lake all the same."""
        request, config = self._request, self._request.config
        with contextlib.closing(TrialWriter(request.store)) as self._writer, contextlib.closing(self._session.display):
            self.run_id = self._writer.run_id
            self._demand = self._session.connect(config.cluster)
            self._stamp = Stamp(self.run_id, backend_name(config.backend), self._demand.simulated)
            job = Job(request.code, config.worker_measure, config.seed, tunes=True)
            try:
                self._pool, self._ray = self._session.pool()
                self._ray.call(lambda: self._pool.begin(self._stamp, job, engines=_MAX_ENGINES))
                self._loop()
                self._ray.call(self._pool.end)
            except RayLost as error:
                code = Exit.INTERRUPTED if self._session.interrupted else Exit.INCOMPLETE
                raise UserError(f"{error}. {_AGAIN}", code) from None
            finally:
                self._store()
        if self._writer.failure:
            raise UserError(f"The trials were not stored: {self._writer.failure}.", Exit.INCOMPLETE)

    def _loop(self) -> None:
        cluster, alive = self._request.config.cluster, time.monotonic()
        self._stored_at = alive
        while not (self.search.is_done or self._writer.failure):
            now = time.monotonic()
            if self._session.interrupted:
                raise UserError(f"The command was interrupted. {_AGAIN}", Exit.INTERRUPTED)
            if self._pool.alive:
                alive = now
            elif now - alive > cluster.wait_s:
                why = "; ".join(self._pool.notes[-3:]) or f"Ray placed none within cluster.wait_s={cluster.wait_s:g}"
                raise UserError(f"No worker is left: {why}.", Exit.INCOMPLETE if self.environment else Exit.USAGE)
            if self._statuses is not None and now - self._screening_since > (self._config.budget_s or math.inf):
                self.search.stop_screening()
            for event in self._ray.call(partial(self._exchange, self._assign())):
                self._join(event) if isinstance(event, Joined) else self._hear(event)
            if now - self._stored_at > _STORE_EVERY_S:
                self._store()

    def _assign(self) -> dict[int, Task]:
        tasks = {}
        for slot, previous in list(self._idle.items()):
            if not self._retries:
                if not (found := self.search.assign(previous)):
                    break
                self._retries.append(_Attempt(*found))
            attempt = self._running[slot] = self._retries.popleft()
            tasks[slot] = Task(attempt.search.case, tuning=attempt.trial)
            del self._idle[slot]
        if self._statuses is None and self.search.phase is not Stage.LIST:
            self._begin_screening()
        return tasks

    def _exchange(self, tasks: dict[int, Task]) -> list[Joined | Answered]:
        for slot, task in tasks.items():
            self._pool.send(slot, task)
        return [] if self.search.is_done else list(self._pool.poll(_POLL_S))

    def _begin_screening(self) -> None:
        cases = self.search.cases
        taken = {name for one in cases if one.space for axis in one.space.axes for name in axis[0]}
        if taken and (unknown := sorted(self._config.space.keys() - taken)):
            raise UserError(f"No kernel of these cases has an argument {unknown[0]}, for tune.space.{unknown[0]}.")
        assert self.environment
        reused = [row for one in cases for row in one.rows[Stage.SCREEN].values() if row]
        self._statuses, self._screening_since = Counter(row.status for row in reused), time.monotonic()
        self._reused, self._total = len(reused), sum(max(one.planned, len(one.rows[Stage.SCREEN])) for one in cases)
        pool = f"{self._demand.workers} x {self.environment.gpu_name or 'CPU worker'}"
        self._session.display.start(self.run_id, self._total, self._statuses, pool, "trial")

    def _join(self, event: Joined) -> None:
        found, request = event.environment, self._request
        if not self.environment:
            self.environment = found
            measure = asdict(request.config.worker_measure)
            facts = identity(asdict(found)), measure, request.config.seed, METHOD_VERSION
            self._key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
            if self._config.reuse:
                self.search.stored = stored_trials(request.store, self._key, request.plan.cases)
        if changed := differences(identity(asdict(self.environment)), identity(asdict(found))):
            raise UserError(f"The workers on {self.environment.host} and {found.host} differ: {changed}.")
        self._idle[event.slot] = None

    def _hear(self, event: Answered) -> None:
        self._idle.pop(event.slot, None)
        if not (attempt := self._running.pop(event.slot, None)) or self._session.interrupted:
            return
        result, fault, (search, trial) = event.result, event.fault, (attempt.search, attempt.trial)
        if result and result.worn_out:
            self._ray.call(partial(self._pool.replace, event.slot))
        elif event.stays:
            self._idle[event.slot] = search
        if not (row := result and result.row):
            limit = _MAX_LOSSES if not fault or fault.outside else _ATTEMPTS if fault.status is Status.CRASHED else 1
            if attempt.number < limit:
                self._retries.append(replace(attempt, number=attempt.number + 1))
                return
            row = _row_of(search, fault)
        self.search.finish(search, trial, row, result.space if result else None)
        if trial.stage is not Stage.LIST:
            self._unstored.append((trial.stage, key_of(trial.setting), row))
        if trial.stage is Stage.SCREEN and self._statuses is not None:
            self._statuses[row.status] += 1
            done, spent_s = self._statuses.total(), time.monotonic() - self._screening_since
            left_s = spent_s * (self._total - done) / (done - self._reused)
            self._session.display.update(
                self._statuses, min(left_s, max((self._config.budget_s or math.inf) - spent_s, 0))
            )

    def _store(self) -> None:
        if self.environment:
            self._writer.add_trials(self._unstored, self._stamp.columns(self.environment) | {"key": self._key})
        self._unstored, self._stored_at = [], time.monotonic()

    def table(self) -> dict[str, Any]:
        """What `--out` writes."""
        assert self.environment
        operators = {}
        for op, operator in self.search.operators.items():
            tuned = [(one.space, one.shipped) for one in operator.cases if one.space and one.shipped]
            if keys := [key for key, _ in Counter(key for _, key in tuned).most_common()]:
                operators[op] = {
                    "configs": list(map(json.loads, keys)),
                    "failed_elsewhere": [at for at, key in enumerate(keys) if key in operator.has_failed],
                    "cases": [{"config": keys.index(key), "arguments": space.arguments} for space, key in tuned],
                }
        versions = {name: self.environment.versions[name] for name in ("torch", "triton")}
        return {"format": FORMAT, "gpu_name": self.environment.gpu_name, "versions": versions, "operators": operators}


def _row_of(search: CaseSearch, fault: Fault | None) -> Measurement:
    if not fault or fault.outside:
        return Measurement(search.case, Status.SKIPPED, "its process was lost again and again")
    status = fault.status if fault.side is Side.CANDIDATE else Status.REFERENCE_FAILED
    return Measurement(search.case, status, f"the {fault.side} {fault.detail}")
