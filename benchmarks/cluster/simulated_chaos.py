"""Plays the real scheduler against simulated workers, in each of whose rounds a candidate damages its process.

python -m benchmarks.cluster.simulated_chaos [--rounds 10000] [--first 0] [--ranks]
"""

import argparse
import sys
from collections import Counter

from harness.simulated_chaos import Round


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--ranks", action="store_true", help="mix in cases that take several GPUs")
    args, totals = parser.parse_args(), Counter()
    rounds = args.rounds
    for seed in range(args.first, args.first + rounds):
        played = Round(seed, args.ranks)
        if problems := played.play():
            print(f"seed {seed}: {problems}")
        totals.update(sound=not problems, killers=len(played.killers), unnamed=len(played.unnamed))
        totals.update(deaths=played.deaths, groups=played.groups)
    print(f"{totals['sound']:,} of {rounds:,} rounds sound, with {totals['deaths']:,} deaths of workers")
    if args.ranks:
        print(f"{totals['groups']:,} groups of ranks were started")
    named = totals["killers"] - totals["unnamed"]
    print(f"{named:,} of the {totals['killers']:,} kernels that killed one have a failing row")
    return totals["sound"] < rounds


if __name__ == "__main__":
    sys.exit(main())
