"""Untidy histories of a nightly job, played on a real lake and checked against an oracle.

A history has edits to the kernels, full and partial nights, trials by hand, overlapping sweeps, wrong clocks, pull
requests, a lost tag, acceptances, renames, method changes and pruning. The oracle knows the true order of events and
the true state of each kernel, and nothing of the lake. Its rule is that a failure or a slowdown alarms until it is
fixed or accepted.
"""

import contextlib
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa

from harness.lakes import Synthetic, cases
from orchestrator.analysis.regression import retention
from orchestrator.config import Config, OperatorsConfig
from orchestrator.errors import Exit
from orchestrator.lake import schema
from orchestrator.lake.pruning import remove_runs
from orchestrator.lake.store import Store
from orchestrator.suites import SweepPlan
from orchestrator.workflows import baselines
from orchestrator.workflows.accept import accept
from orchestrator.workflows.session import Swept
from orchestrator.workflows.sweep import SweepRequest

ROWS = {row["case_id"]: row | {"reference_us": 100.0, "candidate_us": 80.0, "gpu_uuid": None} for row in cases(5)}
# A kernel's state is a factor on its time, or one of these.
WRONG, WRONG_IN_A_SWEEP, DECLINED = "incorrect", "incorrect after other cases", "unsupported"
SKEWS = [timedelta(hours=hours) for hours in (0, 0, 0, 0, 1, -1, 72, -72)]


def fails(state):
    return state in (WRONG, WRONG_IN_A_SWEEP)


def passes(state):
    return not isinstance(state, str)


@dataclass
class Expected:
    """What one case is held to. A single unconfirmed run may or may not count, so its time has two bounds."""

    known_failure: bool = False
    has_passed: bool = False
    alarms_above: float | None = None
    quiet_up_to: float = float("inf")
    slower: bool = False
    carried: bool = False  # The bounds are from before times ceased to compare.
    by_hand: list = field(default_factory=list)  # Its times in the trials since the last night.
    maybe_fixed: bool = False

    def alarm(self, state):
        """True or False, or None where either is right."""
        if fails(state):
            return not self.known_failure
        if state == DECLINED:
            return self.has_passed
        limit = self.alarms_above or (max(self.by_hand) if self.by_hand and not self.carried else None)
        if limit and state > limit and not self.maybe_fixed:
            return True
        return False if state <= min([self.quiet_up_to, *self.by_hand]) else None

    def learn(self, state, alarmed):
        """From a complete run of the trunk. `alarmed` is None for a trial by hand, which nothing judges."""
        if not passes(state):
            return
        self.known_failure, self.has_passed = False, True
        if alarmed is None:
            self.by_hand.append(state)
            self.maybe_fixed |= self.carried and state <= (self.alarms_above or 0)
            self.slower &= state > (self.alarms_above or 0)
            return
        if alarmed:
            self.quiet_up_to = min([self.quiet_up_to, *self.by_hand])
            self.alarms_above = min(self.alarms_above or state, 0.9 * state)
        else:
            self.quiet_up_to = state
            self.alarms_above, self.carried = state, False
        self.slower, self.by_hand, self.maybe_fixed = alarmed, [], False

    def times_cease_to_compare(self):
        self.quiet_up_to = min([self.quiet_up_to, *self.by_hand])
        self.alarms_above = self.alarms_above if self.slower else None
        self.carried, self.by_hand = True, []


@dataclass
class Sweep:
    id: str
    states: dict
    branch: str | None
    accepted_meanwhile: set = field(default_factory=set)


class History:
    def __init__(self, folder, seed):
        self.random, self.lake, self.log = random.Random(seed), Synthetic(folder), []
        self.now, self.series = datetime(2026, 3, 1, tzinfo=UTC), {"backend": "a", "method_version": 1, "cache": "cold"}
        self.code = dict.fromkeys(list(ROWS)[:3], 1.0)
        self.expected = {case_id: Expected() for case_id in ROWS}
        self.off_trunk = {}  # By branch and case: its times there.
        self.running, self.last_night, self.seen = None, None, Counter()

    def play(self):
        steps = {self.edit: 7, self.night: 6, self.trial: 2, self.overlap: 2, self.branch: 2, self.accept: 2}
        steps |= {self.change_series: 2, self.prune: 1, self.killed: 0.5}
        if self.random.random() < 0.3:
            self.edit()
        self.finish(self.start(self.code))
        for step in self.random.choices(list(steps), list(steps.values()), k=12):
            self.seen[step.__name__] += 1
            step()
        self.overlap(only_end=True)
        self.night()
        return self.seen

    def edit(self):
        case_id = self.random.choice(list(ROWS))
        self.code[case_id] = self.changed(self.code.get(case_id, 1.0))
        self.log.append(f"edit {case_id[-1]}: {self.code[case_id]}")

    def changed(self, state):
        if not passes(state):
            return self.random.choice([1.0, 1.0, 4.0])
        return self.random.choice([4 * state, 2 * state, state / 2, 1.0, 1.0, WRONG, WRONG_IN_A_SWEEP, DECLINED])

    def some_cases(self):
        count = self.random.choice([len(self.code), len(self.code), 1, 2])
        return dict(self.random.sample(sorted(self.code.items()), count))

    def night(self):
        self.finish(self.start(self.some_cases()))

    def trial(self):
        """Of the trunk's kernels, or of one that is wrong."""
        states = {one: self.random.choice([state, state, WRONG]) for one, state in self.some_cases().items()}
        self.finish(self.start(states), judged=False)

    def killed(self):
        self.start(dict.fromkeys(self.code, 0.25))

    def overlap(self, only_end=False):
        """Starts a sweep that ends some steps later."""
        if self.running:
            self.finish(self.running)
        self.running = None if only_end else self.start(dict(self.code))

    def branch(self):
        branch, states = self.random.choice(["pr-1", None]), dict(self.code)
        case_id = self.random.choice(list(ROWS))
        states[case_id] = self.changed(states.get(case_id, 1.0))
        self.finish(self.start(states, branch))

    def accept(self):
        """The last night, whole or in part."""
        if not (night := self.last_night):
            return
        chosen = self.random.choice([[], [self.random.choice(list(night.states))]])
        reader = self.lake.reader()
        accept(reader, reader.find(night.id), OperatorsConfig(cases=chosen), "meant", None)
        self.log.append(f"accept {night.id} {[one[-1] for one in chosen]}")
        for case_id in chosen or night.states:
            state = night.states[case_id]
            times = {"alarms_above": state, "quiet_up_to": state} if passes(state) else {}
            self.expected[case_id] = Expected(fails(state), passes(state), **times)
            if self.running:
                self.running.accepted_meanwhile.add(case_id)

    def change_series(self):
        self.overlap(only_end=True)
        name = self.random.choice(["backend", "method_version", "cache"][: 2 + (self.series["cache"] == "cold")])
        self.series[name] = "steady" if name == "cache" else self.series[name] + {"backend": "x"}.get(name, 1)
        self.log.append(f"series {self.series}")
        self.last_night = None
        for expected in self.expected.values():
            expected.times_cease_to_compare()
        self.forget_branches()

    def prune(self):
        store, spared = self.lake.store, self.running and self.running.id
        going = [one.run.id for one in retention.choose(store, lambda run: run.id != spared) if not one.kept_because]
        remove_runs(store, going, mock.Mock())  # Nobody competes for the lease, and taking it means a wait.
        self.log.append(f"prune {going}")
        self.last_night = None if self.last_night and self.last_night.id in going else self.last_night
        self.forget_branches()

    def forget_branches(self):
        """A branch's own times no longer have to alarm, though they still may."""
        self.off_trunk = {key: [*times, float("inf")] for key, times in self.off_trunk.items()}

    def write(self, states, branch, when, **start):
        def change(row):
            state = states[row["case_id"]]
            return {"candidate_us": row["candidate_us"] * state} if passes(state) else {"status": state.split()[0]}

        self.lake.first_day = when - timedelta(days=self.lake.count)
        tags = {"branch": branch} if branch else {}
        return self.lake.add([ROWS[one] for one in states], change, 0.002, tags=tags, **self.series, **start)

    def start(self, states, branch="main"):
        self.now += timedelta(minutes=self.random.choice([10, 10, 24 * 60]))
        run_id = self.write(states, branch, self.now + self.random.choice(SKEWS), written=len(states))
        self.log.append(f"start {run_id} on {branch}: { {one[-1]: state for one, state in states.items()} }")
        return Sweep(run_id, dict(states), branch)

    def finish(self, sweep, judged=True):
        start = self.lake.reader().get(sweep.id).start
        end = {"event": "finish", "outcome": "complete", "occurred_at": start["occurred_at"] + timedelta(seconds=1)}
        self.lake.write("runs", sweep.id, schema.build("runs", [start | end]), part=1)
        alarms = self.judge(sweep) if judged else None
        self.log.append(f"finish {sweep.id}: alarms {alarms and sorted(one[-1] for one in alarms)}")
        for case_id, state in sweep.states.items():
            if sweep.branch != "main" and passes(state):
                self.off_trunk.setdefault((sweep.branch, case_id), []).append(state)
            elif sweep.branch == "main" and case_id not in sweep.accepted_meanwhile:
                self.expected[case_id].learn(state, case_id in alarms if judged else None)
        if judged and sweep.branch == "main":
            self.last_night = sweep

    def judge(self, sweep):
        """Judges a sweep as the product does, checks that, and returns the cases that alarmed."""
        reader = self.lake.reader()
        run = reader.get(sweep.id)

        def measure_again(request):
            states = {case.id: sweep.states[case.id] for case in request.plan.cases}
            states = {one: 1.0 if state == WRONG_IN_A_SWEEP else state for one, state in states.items()}
            when = run.started_at + timedelta(minutes=2)
            return Swept(self.write(states, sweep.branch, when, parent_run_id=run.id), Exit.CLEAN)

        session = SimpleNamespace(sweep=measure_again, display=SimpleNamespace(tell=lambda message: None))
        request = SweepRequest(Config(baseline="accepted"), [], SweepPlan.of(reader.plan(run)), None, self.lake.store)
        found = baselines.judge(session, request, run)
        alarms, code = ({case.case_id for case in found.alarms}, found.exit_code) if found else (set(), Exit.NOTHING)
        for case_id, state in sweep.states.items():
            wanted = self.wanted(sweep.branch, case_id, state)
            self.seen[f"verdicts that had to be {wanted}"] += 1
            assert wanted in (None, case_id in alarms), self.story(f"{sweep.id}, case {case_id[-1]}: alarm is {wanted}")
        if alarms:
            failed = any(not passes(sweep.states[case_id]) for case_id in alarms)
            codes = [Exit.FAILED if failed else Exit.REGRESSION]
        else:
            held = [self.expected[one] for one, state in sweep.states.items() if passes(state)]
            all_have_levels = held and all(one.alarms_above and not one.carried for one in held)
            codes = [Exit.CLEAN] if all_have_levels else [Exit.CLEAN, Exit.NOTHING]
        self.seen[f"nights that had to exit {[int(one) for one in codes]}"] += 1
        assert code in codes, self.story(f"{sweep.id} exits {code}, and not {codes}")
        return alarms

    def wanted(self, branch, case_id, state):
        expected = self.expected[case_id]
        wanted, own = expected.alarm(state), self.off_trunk.get((branch, case_id))
        if wanted or not own or not passes(state) or (expected.alarms_above and not expected.carried):
            return wanted
        if state > max(own) and not (expected.has_passed or expected.known_failure):  # The trunk lacks this case.
            return True
        return wanted if state <= min(own) else None

    def story(self, ending):
        return "\n".join([*self.log, f"WRONG: {ending}"])


@contextlib.contextmanager
def tables_in_memory():
    """Parts become empty files whose rows stay in memory. Parquet would take most of the time of a long run."""
    tables, write = {}, Store.write

    def keep(store, path, data):
        tables[path] = data
        write(store, path, b"" if isinstance(data, pa.Table) else data)

    def read_parts(store, table, parts, columns):
        found = [tables[part.path] for part in parts] or [schema.SCHEMAS[table].empty_table()]
        return pa.concat_tables(found).select(columns).combine_chunks()

    with contextlib.ExitStack() as patches:
        for module in ("harness.lakes", "orchestrator.lake.levels"):
            patches.enter_context(mock.patch(f"{module}.serialise", lambda rows: rows))
        patches.enter_context(mock.patch("orchestrator.lake.reader.read_parts", read_parts))
        patches.enter_context(mock.patch.object(Store, "write", keep))
        yield
