"""How many wrong kernels, written from public bug reports, the check catches, and whether it passes their fixed twins.

    python -m benchmarks.checking.reported_bugs

It runs on the CPU, and exits 1 if a twin is rejected or under 95% are caught.
"""

import argparse
import os
import sys


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.
    from harness.reported_bugs.catalog import BUGS
    from harness.reported_bugs.outcomes import outcomes

    missed, rejected = outcomes(BUGS)
    for kind, found in (("missed", missed), ("twin rejected", rejected)):
        for name, said in found.items():
            print(f"{kind}: {name}: {said}")
    held_out = [bug for bug in BUGS if bug.held_out]
    print(f"held out: {sum(bug.name not in missed for bug in held_out)} of {len(held_out)} caught")
    print(f"{len(BUGS) - len(missed)} of {len(BUGS)} caught; {len(rejected)} twins rejected")
    sys.exit(bool(rejected) or len(missed) > 0.05 * len(BUGS))


if __name__ == "__main__":
    main()
