"""Simulated workers for the real scheduler, and seeded rounds in which a candidate damages its process."""

import random
from collections import Counter
from dataclasses import dataclass, field

from orchestrator.records import FAILURES, Case, Fault, Measurement, Side, Status
from orchestrator.scheduling.scheduler import GIVE_UP_AFTER, Restart, Scheduler


def cases(*counts):
    return [Case(f"c{op}-{n}", f"op{op}", "", "pointwise") for op, count in enumerate(counts) for n in range(count)]


def crash(case, side=Side.CANDIDATE, explained=True):
    return Fault(case.id, side, Status.CRASHED, "crashed", explained)


def from_outside(case, chance):
    """SIGTERM, SIGKILL or SIGSTOP."""
    side = chance.choice(list(Side))
    return chance.choice(
        [
            Fault(case.id, side, Status.CRASHED, "was signalled", explained=False, outside=True),
            Fault(case.id, side, Status.CRASHED, "vanished", explained=False),
            Fault(case.id, side, Status.TIMEOUT, "was stopped", explained=False, outside=True),
        ]
    )


@dataclass
class Process:
    gpu: int
    kernels: list = field(default_factory=list)  # The cases whose candidates it has run.
    steps: list = field(default_factory=list)  # For each of those, how many cases of any kind came before it.
    count: int = 0


class Simulation:
    """`fault_of(case, process, with_candidate)` says what kills a worker. `upsets` come from outside, at random."""

    def __init__(self, plan, workers, chance, fault_of, upsets=0, ageing=0.0, candidate_of=lambda op: "", engines=1):
        """`workers` counts the GPUs, each of which has `engines` processes."""
        self.scheduler, self.rows, self.deaths = Scheduler(plan, (), candidate_of), {}, 0
        self._candidate_of, self._engines = candidate_of, engines
        self._plan, self._chance, self._fault_of, self._upsets, self._ageing = plan, chance, fault_of, upsets, ageing
        self._waiting, self._running, self._processes, self._away = {}, {}, {}, set(range(workers * engines))

    def run(self):
        for _ in range(200_000):
            if not self.scheduler.remaining:
                self._store(set())
                assert sorted(self.rows) == sorted(case.id for case in self._plan)
                return self
            self._dispatch()
            if self._running:
                self._answer(self._chance.choice(sorted(self._running)))
            self._waiting |= {row.case.id: row for row in self.scheduler.take_verdicts()}
            if self._chance.random() < self._ageing:
                self.scheduler.age()
            self._store(self.scheduler.withheld)
        raise AssertionError("the scheduler never finished")

    def _dispatch(self):
        for slot in [slot for slot in sorted(self._away) if self._chance.random() < 0.5]:
            self._away.remove(slot)
            if f"gpu{slot // self._engines}" not in self.scheduler.bad_gpus:
                self._processes[slot] = Process(slot // self._engines)
                self.scheduler.join(slot, f"gpu{slot // self._engines}")
        for slot in self.scheduler.idle():
            if f"gpu{slot // self._engines}" in self.scheduler.bad_gpus:
                self.scheduler.leave(slot)
            elif isinstance(shard := self.scheduler.assign(slot, expecting=bool(self._away)), Restart):
                self._away.add(slot)
            elif shard:
                self._running[slot] = shard

    def _answer(self, slot):
        shard, process, done, fault = self._running.pop(slot), self._processes[slot], [], None
        upset = self._upsets and self._chance.random() < 0.1
        self._upsets -= upset
        if upset and self._chance.random() < 0.25:  # Its node is lost.
            self.scheduler.leave(slot)
            self._away.add(slot)
            return
        given = shard.cases[: self._chance.randint(1, len(shard.cases))]
        for at, case in enumerate(given, 1):
            with_candidate = case.id not in shard.eager_only
            if with_candidate and process.kernels:
                assert self._candidate_of(case.op) == self._candidate_of(process.kernels[0].op), "candidates were mixed"
            struck = upset and at == len(given)
            if fault := from_outside(case, self._chance) if struck else self._fault_of(case, process, with_candidate):
                break
            done.append(case)
            if with_candidate:
                process.kernels.append(case)
                process.steps.append(process.count)
            process.count += 1
        if fault:
            done = [] if self._chance.random() < 0.5 else done  # A crash can take the finished rows with it.
            self.deaths += 1
            self._away.add(slot)
        if self.scheduler.finish(slot, [Status.PASSED] * len(done), fault or None):
            self._waiting |= {case.id: Measurement(case) for case in done}

    def _store(self, withheld):
        for case_id in self._waiting.keys() - withheld:
            assert case_id not in self.rows
            self.rows[case_id] = self._waiting.pop(case_id)


class Round:
    """One operator's kernel damages its process. There may also be a flaky kernel, guilty cases and a bad GPU."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.plan = cases(*(chance.randint(1, 40) for _ in range(chance.randint(1, 6))))
        self.workers = chance.randint(1, 8)
        ops = sorted({case.op for case in self.plan})
        self.damager = chance.choice(ops)
        own = [case.id for case in self.plan if case.op == self.damager]
        self.poisonous = set(chance.sample(own, chance.choice([1, 1, len(own)])))
        self.fuse, self.side = chance.choice([1, 1, 2, 5]), chance.choice(list(Side))  # When, and where, it kills.
        self.flaky, self.period = chance.choice([None, chance.choice(ops)]), chance.randint(3, 20)
        self.guilty = {case.id: chance.choice(list(Side)) for case in self.plan if chance.random() < 0.01}
        self.bad_gpu = 0 if self.workers > 1 and chance.random() < 0.2 else None
        candidates = chance.choice([1, 1, 2, len(ops)])
        self.candidates = {op: str(at % candidates) for at, op in enumerate(ops)}
        self.engines = chance.choice([1, 1, 2, 4])
        self.killers = set()  # The operators whose kernels did kill a worker, by damage or by being flaky.

    def fault_of(self, case, process, with_candidate):
        if process.gpu == self.bad_gpu or self.guilty.get(case.id) is Side.REFERENCE:
            return crash(case, Side.REFERENCE)
        poisoned = (step for one, step in zip(process.kernels, process.steps, strict=True) if one.id in self.poisonous)
        if process.count - next(poisoned, process.count) >= self.fuse:
            self.killers.add(self.damager)
            return crash(case, self.side)
        if with_candidate and case.id in self.guilty:
            return crash(case, explained=len(case.id) % 2)
        flaky = with_candidate and case.op == self.flaky
        if flaky and sum(one.op == case.op for one in process.kernels) + 1 == self.period:
            self.killers.add(case.op)
            return crash(case)
        return None

    def play(self):
        """Returns what is false at the end."""
        options = {"upsets": self.chance.randint(0, 4), "candidate_of": self.candidates.get, "engines": self.engines}
        done = Simulation(self.plan, self.workers, self.chance, self.fault_of, **options).run()
        problems = [f"retired {gpu}" for gpu in done.scheduler.bad_gpus - {f"gpu{self.bad_gpu}"}]
        failing = Counter(row.case.op for row in done.rows.values() if row.status in FAILURES)
        if self.killers and not failing:
            problems.append("a kernel killed a worker, and no row failed")
        problems += [f"{row.case.id} is {row.status}: {row.reason}" for row in done.rows.values() if self._false(row)]
        self.unnamed, self.deaths = self.killers - set(failing), done.deaths
        return problems

    def _false(self, row):
        op, guilt = row.case.op, self.guilty.get(row.case.id)
        if row.status is Status.SKIPPED:
            guilty_cases = sum(case.op == op and case.id in self.guilty for case in self.plan)
            return op not in self.killers and guilty_cases < GIVE_UP_AFTER
        if guilt:
            return row.status is not (Status.CRASHED if guilt is Side.CANDIDATE else Status.REFERENCE_FAILED)
        return row.status is not Status.PASSED and not (row.status is Status.CRASHED and op in self.killers)
