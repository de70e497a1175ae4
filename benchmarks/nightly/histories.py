"""Plays untidy histories of a nightly job, and checks each verdict against an oracle. Exits 1 on a wrong one.

python -m benchmarks.nightly.histories 5000 [FIRST_SEED]
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness.histories import History, tables_in_memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    args = parser.parse_args()
    seen, wrong = Counter(), []
    for seed in range(args.first_seed, args.first_seed + args.count):
        with tempfile.TemporaryDirectory() as folder, tables_in_memory():
            try:
                seen += History(Path(folder), seed).play()
            except AssertionError as error:
                wrong.append(seed)
                print(f"seed {seed}\n{error}\n", flush=True)
    print(f"{args.count:,} histories, {len(wrong)} wrong {wrong}: {dict(sorted(seen.items()))}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
