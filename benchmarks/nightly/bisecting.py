"""`bisect` on real kernels: 32 commits, of which one does not import and one makes a kernel three times as slow.

    python -m benchmarks.nightly.bisecting FOLDER

Exits 1 unless it names that commit and leaves the repository and its uncommitted work as they were.
"""

import argparse
import json
import resource
import sys
import time
from pathlib import Path

from benchmarks.nightly.fortnight import sleeping
from harness.helpers import ONE_CPU, finish, kernels, start, suite, vectors
from harness.repositories import commit, contents, git

BROKEN, SLOW = 15, 21  # the broken commit is in the middle, so that the search meets it


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    git(folder, "init")
    cases, commits = suite(folder, vectors("neg", [100, 101]) + vectors("abs", [100])), []
    for at in range(32):
        body = "return (" if at == BROKEN else sleeping("neg", 45 if at >= SLOW else 15)
        backend = kernels(folder, f"VERSION = {at}", neg=body, abs=sleeping("abs", 15))
        commits.append(commit(folder, f"Version {at}"))
    kernels(folder, neg="return 'work in progress'")
    before, began = contents(folder), time.monotonic()
    done = finish(start(folder, "bisect", "HEAD~31", "HEAD", *backend, *cases, *ONE_CPU, "--json"), timeout=1200)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(done.stderr, end="")
    found = json.loads(done.stdout)
    checks = {
        "named the commit": done.returncode == 0 and found["commit"] == commits[SLOW],
        "stepped over the broken one": [one["id"] for one in found["tested"] if one["why"]] == [commits[BROKEN]],
        "left the repository alone": contents(folder) == before,
    }
    print(f"{checks}, in {time.monotonic() - began:.0f} s; {usage.ru_utime + usage.ru_stime:.0f} s of CPU outside Ray")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
