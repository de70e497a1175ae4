"""Disturbs a sweep on four simulated GPUs, stops it, resumes it, and audits its rows, exit codes and messages.

python -m benchmarks.cluster.chaos [--rounds 50] [--first 0] [--jobs 1] [--cold] [--light | --ranks]
"""

import argparse
import multiprocessing
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import warm
from harness.chaos import Round, Script


def _play(seed, light, ranks):
    with tempfile.TemporaryDirectory() as folder:
        played = Round(Path(folder), Script.drawn(seed, ranks), light)
        try:
            problems = played.play()
        except Exception as error:  # One round that breaks must not hide the others.
            problems = [*played.problems, repr(error)]
    verdict = problems or "sound"
    print(f"seed {seed}: {played.script}, stopped in {played.stop_s:.1f} s: {verdict}", flush=True)
    return not problems, played.stop_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many rounds run side by side")
    parser.add_argument("--cold", action="store_true", help="start each Python anew; by default they are forks")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--light", action="store_true", help="use engine processes without PyTorch")
    kind.add_argument("--ranks", action="store_true", help="mix in cases that take several GPUs")
    args = parser.parse_args()
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # Under nohup, the sweeps would inherit that.
        signal.signal(signal.SIGHUP, lambda *_: None)
    seeds = range(args.first, args.first + args.rounds)
    cold = args.cold or not warm.is_possible()
    forks = {} if cold else {"initializer": warm.enable, "initargs": (warm.enable(),)}
    warm.python()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), **forks) as lanes:
        results = list(lanes.map(_play, seeds, [args.light] * args.rounds, [args.ranks] * args.rounds))
    sound = sum(good for good, _ in results)
    print(f"{sound} of {args.rounds} rounds sound; the slowest stop took {max(took for _, took in results):.1f} s")
    return sound < args.rounds


if __name__ == "__main__":
    sys.exit(main())
