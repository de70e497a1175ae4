"""A year of generated nights, judged by `baseline=accepted`: false alarms, planted slowdowns, and what judging costs.

    python -m benchmarks.nightly.nights NOISE_LAKE FOLDER [--nights 365] [--noise paired] [--seed 0]

NOISE_LAKE has a run of backend=eager and a run of another backend, of one suite on one GPU. The eager run gives the
cases and their times. Each night, each case borrows the noise of a random case of its length: how eager's time differed
between the two runs, and how it differed from itself within one. Only the workers are replaced; the lake, the choice of
suspects, the second measurement and the stored levels are the product's. Exits 1 on a wrong answer.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.config import Config
from orchestrator.errors import Exit
from orchestrator.lake import schema
from orchestrator.lake.levels import Acceptance, write_acceptance
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store, folder
from orchestrator.lake.writer import serialise
from orchestrator.suites import SweepPlan
from orchestrator.workflows import baselines
from orchestrator.workflows.session import Swept
from orchestrator.workflows.sweep import SweepRequest

PARTS = 90  # as many as a six-minute sweep leaves
MEASURED = 12  # the first and the last this many nights are cut into parts, and timed; the rest are one part
LENGTHS_US = (5, 20, 100)


class Noise:
    def __init__(self, reader, eager, kind, seed):
        self.kind, self.random = kind, np.random.default_rng(seed)
        self.table = reader.read("measurements", [eager.id])
        other = next(run for run in reader.runs.values() if run.backend != "eager")
        theirs = reader.read("measurements", [other.id], ["case_id", "reference_us"])
        theirs = theirs.take(pc.index_in(self.table["case_id"], theirs["case_id"]))
        self.true_us = self.table["reference_us"].to_numpy()
        self.timed = np.isfinite(self.table["speedup"].to_numpy())
        self.within = -np.log(self.table["speedup"].to_numpy())
        self.between = np.log(theirs["reference_us"].to_numpy() / self.true_us)
        self.lengths = np.digitize(self.true_us, LENGTHS_US)

    def draw(self, changes):
        """One measurement's error, from the difference between two: so it is divided by the root of 2."""
        drawn = np.zeros(len(changes))
        for length in np.unique(self.lengths):
            members = self.lengths == length
            drawn[members] = self.random.choice(changes[members & self.timed & np.isfinite(changes)], members.sum())
        return drawn * self.random.choice([-1, 1], len(drawn)) / math.sqrt(2)

    def sides(self):
        """The errors of the reference and the candidate. `independent` denies the rule its control."""
        if self.kind == "independent":
            return self.draw(self.between), self.draw(self.between)
        shared = self.draw(self.between)
        return shared + self.draw(self.within), shared + self.draw(self.within)


class GeneratedSession:
    """In the place of the session that runs sweeps on Ray."""

    def __init__(self, source, eager, noise):
        self.noise, self.events, self.plan = noise, eager.events, source.read("cases", [eager.id])
        self.ops = np.array(noise.table["op"].to_pylist())
        self.slowdown, self.parts = np.ones(len(self.ops)), 1
        self.now, self.display, self.spent_s = None, self, 0.0

    def tell(self, message):
        pass

    def placed(self, request):
        """What the GPUs do to eager's times and to the candidate's, and the columns that name them."""
        return 1.0, 1.0, {}

    def sweep(self, request):
        began = time.process_time()
        self.now += timedelta(minutes=10)
        run_id = f"r{self.now:%Y%m%d-%H%M%S}-000000"
        reference, candidate = (self.noise.true_us * np.exp(error) for error in self.noise.sides())
        on_reference, on_candidate, gpus = self.placed(request)
        reference, candidate = reference * on_reference, candidate * on_candidate * self.slowdown
        table = with_columns(self.noise.table, gpus)
        speedup = np.where(self.noise.timed, reference / candidate, np.nan)
        high = speedup * pc.divide(table["speedup_high"], table["speedup"]).to_numpy()
        times = {"reference_us": reference, "candidate_us": candidate, "speedup": speedup, "speedup_high": high}
        table = with_columns(table, {name: pa.array(values, from_pandas=True) for name, values in times.items()})
        wanted = pa.array([case.id for case in request.plan.cases])
        event = {"parent_run_id": request.parent_id, "cases": len(wanted), "config": json.dumps(asdict(request.config))}
        event |= {"backend_digest": f"{self.now:%j}", "tags": request.config.tags}  # the code changes every night
        event |= {"schema_version": schema.SCHEMA_VERSION}
        events = [
            found | event | {"occurred_at": self.now + timedelta(minutes=at)} for at, found in enumerate(self.events)
        ]
        tables = {"cases": self.plan, "measurements": table}
        tables = {name: rows.filter(pc.is_in(rows["case_id"], wanted)) for name, rows in tables.items()}
        for name, rows in (tables | {"runs": schema.build("runs", events)}).items():
            rows = with_columns(rows, {"run_id": pa.repeat(run_id, len(rows))})
            size = {"runs": 1, "cases": len(rows), "measurements": -(-len(table) // self.parts)}[name]
            for start in range(0, len(rows), size):
                path = f"{folder(name, run_id)}/{run_id}-{start:06d}.parquet"
                request.store.write(path, serialise(rows.slice(start, size)))
        self.spent_s += time.process_time() - began
        return Swept(run_id, Exit.CLEAN)


def with_columns(table, columns):
    return pa.table({name: columns.get(name, table[name]) for name in table.column_names}, table.schema)


def command(lake, *argv):
    """Its output, CPU time, wall time and peak memory in MB. Under GNU time, it does not inherit our peak."""
    began = time.monotonic()
    words = ["/usr/bin/time", "-f", "%U %S %M", sys.executable, "-m", "orchestrator", *argv, f"lake.uri={lake}"]
    done = subprocess.run(words, capture_output=True, text=True)
    user, system, peak = map(float, done.stderr.split()[-3:])
    return done.stdout, user + system, time.monotonic() - began, peak / 1e3


def arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("noise_lake")
    parser.add_argument("folder", type=Path, help="a new folder, for the lake")
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--noise", choices=["paired", "independent"], default="paired")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def generated_lake(args, session_type=GeneratedSession):
    """A session that writes generated sweeps, and the request for a night."""
    args.folder.mkdir(parents=True)
    source = Reader(Store(args.noise_lake))
    eager = source.find("latest@backend:eager")
    session = session_type(source, eager, Noise(source, eager, args.noise, args.seed))
    plan = SweepPlan.of(source.plan(eager))
    return session, SweepRequest(Config(baseline="accepted"), [], plan, SourceBundle({}), Store(str(args.folder)))


def main():
    args = arguments(__doc__)
    session, request = generated_lake(args)
    sizes = Counter(session.ops[session.noise.timed].tolist())
    stepping, drifting = sorted(sizes, key=lambda op: (abs(sizes[op] - 50), op))[:2]
    step_night, drift_night = args.nights // 2, args.nights * 3 // 4
    store, config = request.store, request.config
    first_day = datetime.now(UTC) - timedelta(days=args.nights + 1)
    false_nights, alarms, run_ids, costs, again = [], {stepping: [], drifting: []}, {}, [], []
    unaccepted = set()
    for night in range(1, args.nights + 1):
        if night == step_night:
            session.slowdown[session.ops == stepping] = 1.03
            unaccepted.add(stepping)
        if night >= drift_night and not alarms[drifting]:
            session.slowdown[session.ops == drifting] *= 1.01
            unaccepted.add(drifting)
        session.parts = PARTS if min(night - 1, args.nights - night) < MEASURED else 1
        session.now = first_day + timedelta(days=night)
        tonight = replace(request, config=replace(config, tags={"night": str(night)}))
        run = Reader(store).find(run_ids.setdefault(night, session.sweep(tonight).run_id))
        began = time.process_time() - session.spent_s
        found = baselines.judge(session, tonight, run)
        judged = list(found.judgement.cases.values()) if found else []
        alarmed = {case.first.op for case in judged if case.finding.alarm}
        costs.append(time.process_time() - session.spent_s - began)
        again.append(sum(case.again is not None for case in judged))
        if alarmed - unaccepted or (night > 1 and not alarmed and found.exit_code):
            false_nights.append(night)
            print(f"night {night}: false alarm: {[case for case in found.alarms if case.op not in unaccepted][:2]}")
        for op in alarmed & unaccepted:
            alarms[op].append(night)
            if len(alarms[op]) == 5:  # it has alarmed for a working week, and somebody gives in
                case_ids = [case.id for case in request.plan.cases if case.op == op]
                seen = Reader(store).run_ids()
                write_acceptance(store, Acceptance(run.id, session.now, "planted", None, case_ids, seen))
                unaccepted.remove(op)
        if night in (MEASURED, args.nights):
            _, cpu, wall, peak = command(args.folder, "compare", "accepted", "latest")
            print(
                f"night {night}: compare accepted latest: {cpu:.1f} s of CPU, {wall:.1f} s, {peak:.0f} MB", flush=True
            )
    out, history_cpu, history_wall, history_peak = command(args.folder, "history", "--json")
    steps = json.loads(out)
    named = [(step["after"], f"{step['change']:+.1%}") for step in steps if step["op"] == stepping]
    others = sum(step["op"] not in alarms for step in steps)
    print(f"{args.nights} nights of {len(session.ops):,} cases, {args.noise} noise, {os.cpu_count()} cores")
    print(f"false alarms on nights {false_nights}; median {np.median(again):.0f} cases measured again")
    print(f"3% step in {stepping} ({sizes[stepping]} cases) on night {step_night}: alarms on {alarms[stepping]}")
    print(f"1% a night in {drifting} ({sizes[drifting]} cases) from night {drift_night}: alarms on {alarms[drifting]}")
    print(f"history: {named}, and {others} steps in unchanged operators")
    print(f"history took {history_cpu:.0f} s of CPU, {history_wall:.0f} s, {history_peak:.0f} MB")
    early, late = np.median(costs[MEASURED - 3 : MEASURED]), np.median(costs[-3:])
    print(f"CPU to judge, confirm and store levels: {early:.1f} s early, {late:.1f} s late, at most {max(costs):.1f} s")
    checks = {
        "at most 3 false alarms": len(false_nights) <= 3,
        "the step alarms that night": alarms[stepping][:1] == [step_night],
        "history names the night": [run_id for run_id, _ in named] == [run_ids[step_night]],
        "drift alarms within a week": bool(alarms[drifting]) and alarms[drifting][0] < drift_night + 7,
        "under 10 s and 1 GB": max(costs) < 10 and peak < 1000,
        "no growth with the lake": late < 1.5 * early,
    }
    wrong = [name for name, held in checks.items() if not held]
    sys.exit(f"WRONG: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
