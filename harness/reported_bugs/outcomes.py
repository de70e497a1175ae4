"""Runs the check on each bug's wrong kernel and on its fixed twin."""

import multiprocessing
import warnings

import orchestrator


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
        status, said = checked(bug.fixed, bug)
        if status != "passed":
            rejected[bug.name] = said
        status, said = (checked if bug.witness else checked_apart)(bug.wrong, bug)
        if status not in ("incorrect", "crashed"):
            missed[bug.name] = said
    return missed, rejected
