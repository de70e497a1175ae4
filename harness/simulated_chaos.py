"""Simulated workers for the real scheduler, and seeded rounds in which a candidate damages its process."""

import random
from collections import Counter
from dataclasses import dataclass, field

from orchestrator.operators.problems.naming import ranks_of
from orchestrator.records import FAILURES, Case, Fault, Measurement, RankResult, Side, Status, Waits
from orchestrator.scheduling.scheduler import GIVE_UP_AFTER, Restart, Scheduler


def cases(*counts):
    return [Case(f"c{op}-{n}", f"op{op}", "", "pointwise") for op, count in enumerate(counts) for n in range(count)]


def group_cases(sizes, op=0):
    """Cases of one problem, with these numbers of ranks."""
    args = "((), {{'ranks': {}, '_reference': ''}})"
    return [Case(f"g{op}-{n}", f"problem.p{op}.forward", args.format(size), "other") for n, size in enumerate(sizes)]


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
    rank: int | None = None


class Simulation:
    """`fault_of(case, process, with_candidate)` says what kills a worker. `upsets` come from outside, at random."""

    def __init__(
        self, plan, workers, chance, fault_of, upsets=0, ageing=0.0, candidate_of=lambda op: "", engines=1, per_node=8
    ):
        """`workers` counts the GPUs, each of which has `engines` processes."""
        self.gpus = [f"node{gpu // per_node}/gpu{gpu}" for gpu in range(workers)]
        self.groups, self._groups = [], []  # All that have started, and those that are running.
        self.scheduler, self.rows, self.deaths = Scheduler(plan, (), candidate_of), {}, 0
        self._candidate_of, self._engines = candidate_of, engines
        self._plan, self._chance, self._fault_of, self._upsets, self._ageing = plan, chance, fault_of, upsets, ageing
        self._waiting, self._running, self._processes, self._away = {}, {}, {}, set(range(workers * engines))

    def run(self):
        for _ in range(200_000):
            if not self.scheduler.remaining:
                assert not self._groups, "ranks were left running"
                self._store(set())
                assert sorted(self.rows) == sorted(case.id for case in self._plan)
                return self
            self._dispatch()
            if self._groups and (not self._running or self._chance.random() < 0.3):
                self._answer_group(self._groups.pop(self._chance.randrange(len(self._groups))))
            elif self._running:
                self._answer(self._chance.choice(sorted(self._running)))
            self._waiting |= {row.case.id: row for row in self.scheduler.take_verdicts()}
            if self._chance.random() < self._ageing:
                self.scheduler.age()
            self._store(self.scheduler.withheld)
        raise AssertionError("the scheduler never finished")

    def _dispatch(self):
        for slot in [slot for slot in sorted(self._away) if self._chance.random() < 0.5]:
            self._away.remove(slot)
            if self._gpu_of(slot) not in self.scheduler.bad_gpus:
                self._processes[slot] = Process(slot // self._engines)
                self.scheduler.join(slot, self._gpu_of(slot))
        for group in self.scheduler.start_groups(expecting=bool(self._away)):
            taken = self._gpus_of_groups() | set(map(self._gpu_of, self._running))
            assert not taken & set(group.gpus), "a group was given a GPU that is in use"
            assert len(group.gpus) == ranks_of(group.case.op, group.case.args)
            self._groups.append(group)
            self.groups.append(group)
        for slot in self.scheduler.idle():
            if self._gpu_of(slot) in self.scheduler.bad_gpus:
                self.scheduler.leave(slot)
            elif isinstance(shard := self.scheduler.assign(slot, expecting=bool(self._away)), Restart):
                self._away.add(slot)
            elif shard:
                assert self._gpu_of(slot) not in self._gpus_of_groups(), "a shard was given a group's GPU"
                self._running[slot] = shard

    def _gpu_of(self, slot):
        return self.gpus[slot // self._engines]

    def _gpus_of_groups(self):
        return {gpu for group in self._groups for gpu in group.gpus}

    def _answer_group(self, group):
        """Beside a rank that has died, the others raise or wait."""
        case, chance = group.case, self._chance
        faults = [
            self._fault_of(case, Process(self.gpus.index(gpu), rank=at), True) for at, gpu in enumerate(group.gpus)
        ]
        if self._upsets and chance.random() < 0.2:
            self._upsets -= 1
            if chance.random() < 0.25:  # A worker is lost.
                for slot in [slot for slot in self.scheduler.idle() if self._gpu_of(slot) == group.gpus[-1]]:
                    self.scheduler.leave(slot)
                    self._away.add(slot)
                return self.scheduler.finish_group(group, None)
            faults[chance.randrange(len(faults))] = from_outside(case, chance)
        self.deaths += any(faults)
        halted = Fault(case.id, Side.CANDIDATE, Status.TIMEOUT, "was halted")
        beside = [(None, halted, Waits.COLLECTIVE), (None, halted, Waits.RANKS)]
        if any(fault and fault.status is Status.CRASHED for fault in faults):
            beside.append((Measurement(case, Status.ERROR, "lost its connection"),))
        answers = [
            (None, one) if one else chance.choice(beside) if any(faults) else (Measurement(case),) for one in faults
        ]
        return self.scheduler.finish_group(group, [RankResult(at, *answer) for at, answer in enumerate(answers)])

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

    def __init__(self, seed, ranks=False):
        """With `ranks`, there are also cases of 1 to 16 ranks, in some of which one rank crashes or hangs."""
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
        self.per_node, self.guilty_ranks = chance.choice([1, 2, 4, 8]) if ranks else 8, {}
        for op in range(chance.randint(1, 4) if ranks else 0):
            sizes = chance.choices([1, 2, 2, 3, 4, 4, 8, 16], k=chance.randint(1, 12))
            for case, size in zip(group_cases(sizes, op), sizes, strict=True):
                self.plan.insert(chance.randrange(len(self.plan)), case)
                if chance.random() < 0.15:
                    self.guilty_ranks[case.id] = chance.randrange(size), chance.choice([Status.CRASHED, Status.TIMEOUT])

    def fault_of(self, case, process, with_candidate):
        if process.gpu == self.bad_gpu or self.guilty.get(case.id) is Side.REFERENCE:
            return crash(case, Side.REFERENCE)
        if process.rank is not None:
            rank, status = self.guilty_ranks.get(case.id, (None, None))
            return Fault(case.id, Side.CANDIDATE, status, "failed") if rank == process.rank else None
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
        done = Simulation(self.plan, self.workers, self.chance, self.fault_of, **options, per_node=self.per_node).run()
        problems = [f"retired {gpu}" for gpu in done.scheduler.bad_gpus if done.gpus.index(gpu) != self.bad_gpu]
        if self.bad_gpu is None:
            problems += [f"{group.case.id} ran on {group.gpus}" for group in done.groups if self._is_misplaced(group)]
        failing = Counter(row.case.op for row in done.rows.values() if row.status in FAILURES)
        if self.killers and not failing:
            problems.append("a kernel killed a worker, and no row failed")
        problems += [f"{row.case.id} is {row.status}: {row.reason}" for row in done.rows.values() if self._false(row)]
        self.groups = len(done.groups)
        self.unnamed, self.deaths = self.killers - set(failing), done.deaths
        return problems

    def _is_misplaced(self, group):
        """Its ranks have a GPU each if the pool has that many, on as few nodes as can hold them."""
        ranks, nodes = len(group.gpus), len({gpu.partition("/")[0] for gpu in group.gpus})
        if ranks > self.workers:
            return nodes > 1
        return len(set(group.gpus)) < ranks or nodes > -(-ranks // self.per_node)

    def _false(self, row):
        if ranks := ranks_of(row.case.op, row.case.args):
            if row.status is Status.SKIPPED:
                return sum(one.op == row.case.op and one.id in self.guilty_ranks for one in self.plan) < GIVE_UP_AFTER
            rank, status = self.guilty_ranks.get(row.case.id, (None, Status.PASSED))
            return row.status is not status or not (
                rank is None or row.reason.startswith(f"on rank {rank} of {ranks}:")
            )
        op, guilt = row.case.op, self.guilty.get(row.case.id)
        if row.status is Status.SKIPPED:
            guilty_cases = sum(case.op == op and case.id in self.guilty for case in self.plan)
            return op not in self.killers and guilty_cases < GIVE_UP_AFTER
        if guilt:
            return row.status is not (Status.CRASHED if guilt is Side.CANDIDATE else Status.REFERENCE_FAILED)
        return row.status is not Status.PASSED and not (row.status is Status.CRASHED and op in self.killers)
