"""`--pdb`: the debugger, at a failure."""

import pdb

import torch

from orchestrator.engine.checking import tracebacks
from orchestrator.engine.checking.verdict import Evidence, Verdict
from orchestrator.operators.operator import Kernel


def stop_at(verdict: Verdict, kernel: Kernel | None) -> None:
    if verdict.failure and verdict.failure.exception:
        _post_mortem(verdict.failure.exception)
    elif verdict.evidence and kernel:
        _stop_beside_results(verdict, verdict.evidence, kernel)


def _post_mortem(error: BaseException) -> None:
    """Stops in the candidate's innermost frame, which is inside the kernel where Triton's interpreter ran it."""
    first, last = error.__traceback__, None
    for cause in tracebacks.causes(error):
        entry = cause.__traceback__
        while entry:
            if tracebacks.is_candidates(entry.tb_frame.f_code.co_filename):
                first, last = cause.__traceback__, entry
            entry = entry.tb_next
    if last:
        last.tb_next = None
    pdb.post_mortem(first)


def _stop_beside_results(verdict: Verdict, evidence: Evidence, kernel: Kernel) -> None:
    call = evidence.inputs.bind()
    wrong = {output.label: output.mask() for output in verdict.failure.wrong_outputs} if verdict.failure else {}
    names = {"inputs": tuple(call.args), "kwargs": call.kwargs, "expected": evidence.expected, "got": evidence.got}
    print("Here are inputs, kwargs, expected, got, and wrong, which has a mask for each wrong output.")
    print("To step through the kernel: debug kernel(*inputs, **kwargs)")
    pdb.run("pass", names | {"wrong": wrong, "kernel": kernel, "torch": torch})
