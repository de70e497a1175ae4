"""How many wrong kernels, written from public bug reports, the check catches, and whether it passes their mended twins.

    TRITON_INTERPRET=1 python -m benchmarks.reported_bugs

It runs on the CPU, and exits 1 if a twin is rejected or under 95% are caught.
"""

import multiprocessing
import sys
import warnings

import orchestrator
from benchmarks.reported_bugs.catalog import BUGS, SETS


def checked(kernel, bug):
    with warnings.catch_warnings(action="ignore"):  # The interpreter's NumPy warns of the planted NaN.
        result = orchestrator.check(kernel, bug.op, bug.args, device="cpu")
    return str(result.status), repr(result)


def checked_apart(kernel, bug):
    """In a process of its own, since a write far out of bounds can end it. A sweep calls that `crashed`."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(checked(kernel, bug)))
    process.start()
    process.join()
    if process.exitcode < 0:
        return "crashed", f"signal {-process.exitcode}"
    return receiver.recv() if receiver.poll() else ("error", f"exit code {process.exitcode}")


def outcomes(bugs):
    """The names of the wrong kernels that were not caught, and of the twins that did not pass, with what was said."""
    missed, rejected = {}, {}
    for bug in bugs:
        status, said = checked(bug.mended, bug)
        if status != "passed":
            rejected[bug.name] = said
        status, said = (checked if bug.witness else checked_apart)(bug.wrong, bug)
        if status not in ("incorrect", "crashed"):
            missed[bug.name] = said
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
