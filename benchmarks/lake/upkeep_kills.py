"""Kills `lake compact` and `lake prune` at seeded moments, and checks every row afterwards. Exits 1 on a fault.

python -m benchmarks.lake.upkeep_kills FOLDER_OR_S3_URI [--rounds 200] [--seed 0]

Each round has a lake of its own under that place. It is checked after the kill, and after the command is run again.
"""

import argparse
import contextlib
import io
import itertools
import logging
import multiprocessing
import os
import random
import signal
import statistics
import sys
import threading
import time
from collections import Counter

import pyarrow as pa
import pyarrow.dataset as ds

from harness.kills import CHANGES, InParts, contents, counts_by_sql
from harness.lakes import cases
from orchestrator import cli
from orchestrator.lake import store as stores
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store

COMMANDS = {"compact": ["lake", "compact"], "prune": ["lake", "prune", "@branch:pr-1", "--delete"]}


def quietly(argv):
    stores.LISTING_S = 0  # No other tool is listing meanwhile.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return cli.main(argv)


def victim(argv, pipe, change, delay_s):
    """Runs a command, which gets SIGKILL a little after one of its changes to the lake has begun."""
    times = []

    def timed(real):
        def changing(*args):
            times.append(time.monotonic())
            if len(times) == change:
                threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGKILL)).start()
            real(*args)

        return changing

    for name in CHANGES:
        setattr(Store, name, timed(getattr(Store, name)))
    quietly(argv)
    pipe.send(times)
    os._exit(0)


def run_until(context, argv, change=None, delay_s=0.0):
    """When each of the command's changes began, or None if it was killed."""
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=victim, args=(argv, theirs, change, delay_s))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return ours.recv() if ours.poll() else None


def under(uri, name):
    place, mark, options = uri.partition("?")
    return f"{place.rstrip('/')}/{name}{mark}{options}"


def files(store):
    return [path for table in SCHEMAS for path in store.files(table)]


def counts_by_pyarrow(store):
    """Each run's measurements, as a tool that knows nothing of the lake counts them. None if it fails."""
    with contextlib.suppress(pa.ArrowInvalid):
        rows = ds.dataset(f"{store.root}/measurements", filesystem=store.filesystem).to_table(["run_id"])
        return Counter(rows["run_id"].to_pylist())


class Trial:
    """One command, on copies of one lake."""

    def __init__(self, context, place, name):
        self.context, self.place, self.name = context, place, name
        lake, plan, pull = InParts(under(place, f"{name}-seed")), cases(12), {"branch": "pr-1"}
        lake.accept(lake.add(plan, tags={"branch": "main"}))
        first = lake.add(plan, tags=pull)
        pulls = [first, lake.add(plan[:2], tags=pull, parent_run_id=first)]
        self.data = {path: lake.store.read(path) for path in files(lake.store)}
        self.before = contents(lake.path), counts_by_sql(lake.path)
        gone = pulls if name == "prune" else []
        self.after = contents(lake.path, gone), {run: n for run, n in self.before[1].items() if run not in gone}
        times = run_until(context, [*COMMANDS[name], lake.uri])
        self.changes, self.step_s = len(times), statistics.median(b - a for a, b in itertools.pairwise(times))
        self.finished = files(lake.store)

    def round(self, number, draw):
        """Returns how far it got, or the fault."""
        uri = under(self.place, f"{self.name}-{number}")
        store, argv = Store(uri), [*COMMANDS[self.name], f"lake.uri={uri}"]
        for path, data in self.data.items():
            store.write(path, data)
        if run_until(self.context, argv, draw.randint(1, self.changes), draw.uniform(0, self.step_s)):
            return None
        left = files(store)
        if (contents(uri), counts_by_sql(uri)) not in (self.before, self.after):
            return f"FAULT after the kill, in {store.shown}"
        if (counts := counts_by_pyarrow(store)) and any(n != self.before[1][run] for run, n in counts.items()):
            return f"FAULT for other tools after the kill, in {store.shown}"
        if quietly(argv) or contents(uri) != self.after[0] or len(files(store)) != len(self.finished):
            return f"FAULT after running it again, in {store.shown}"
        return "before any change" if left == list(self.data) else "at the end" if left == self.finished else "part way"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("place", help="a new folder, or a new prefix in S3")
    parser.add_argument("--rounds", type=int, default=200, help="a round that ends before its kill does not count")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # Readers rightly say that a compaction is unfinished.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["orchestrator.cli.lake", "harness.kills", "pandas"])
    trials, draw = [Trial(context, args.place, name) for name in COMMANDS], random.Random(args.seed)
    outcomes, number = Counter(), 0
    while outcomes.total() < args.rounds:
        trial, number = trials[outcomes.total() % len(trials)], number + 1
        if outcome := trial.round(number, draw):
            outcomes[f"{trial.name}, killed {outcome}"] += 1
    for outcome, count in sorted(outcomes.items()):
        print(f"{outcome}: {count}")
    return any("FAULT" in outcome for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
