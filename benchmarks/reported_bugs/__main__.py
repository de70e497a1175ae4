"""How many wrong kernels, written from public bug reports, the check catches, and whether it passes their mended twins.

    TRITON_INTERPRET=1 python -m benchmarks.reported_bugs

It runs on the CPU, and exits 1 if a twin is rejected or under 95% are caught.
"""

import sys
import warnings

import orchestrator
from benchmarks.reported_bugs.catalog import BUGS, SETS


def outcomes(bugs):
    """The names of the wrong kernels that were not caught, and of the twins that did not pass, with what was said."""
    missed, rejected = {}, {}
    for bug in bugs:
        with warnings.catch_warnings(action="ignore"):  # The interpreter's NumPy warns of the planted NaN.
            wrong, mended = (orchestrator.check(one, bug.op, bug.args, device="cpu") for one in (bug.wrong, bug.mended))
        if wrong.status != "incorrect":
            missed[bug.name] = repr(wrong)
        if not mended.passed:
            rejected[bug.name] = repr(mended)
    return missed, rejected


def main():
    missed, rejected = outcomes(BUGS)
    for kind, found in (("missed", missed), ("twin rejected", rejected)):
        for name, said in found.items():
            print(f"{kind}: {name}: {said}")
    for name, bugs in SETS.items():
        print(f"{name} set: {sum(bug.name not in missed for bug in bugs)} of {len(bugs)} caught")
    print(f"{len(BUGS) - len(missed)} of {len(BUGS)} caught; {len(rejected)} twins rejected")
    sys.exit(bool(rejected) or len(missed) > 0.05 * len(BUGS))


if __name__ == "__main__":
    main()
