"""`evaluate`: judge a folder of generated solutions, and print pass@k and fast_p."""

import argparse
import contextlib
import signal
from collections import Counter
from concurrent.futures import as_completed
from dataclasses import asdict
from functools import partial
from typing import Any

from orchestrator.analysis.formatting import counted
from orchestrator.cli import composition, terminal
from orchestrator.cli.arguments import Parser, positive
from orchestrator.cli.evaluator import GROUPS
from orchestrator.cli.progress import Display
from orchestrator.errors import Exit, UserError, combined
from orchestrator.records import FAILURES, Evaluation, Status
from orchestrator.workflows.evaluation import scoring
from orchestrator.workflows.evaluation.folders import Sample, samples_in
from orchestrator.workflows.evaluation.service import EvaluationService

_EPILOG = """Each result is stored as it comes. Run the command again to resume, or to judge only what has changed.

examples:
  python -m orchestrator evaluate KernelBench/KernelBench/level1 runs/mine
  python -m orchestrator evaluate problems.py kernels measure.tolerance=tf32 --k 8 --json
"""
_USUAL_K = (1, 5, 10, 100)
_SHOWN_FAILURES, _SHOWN_CHARACTERS = 20, 160


def main(argv: list[str]) -> Exit:
    parser = Parser("evaluate", "Check and time each solution in a folder against its problem.", _EPILOG)
    parser.add_argument("problems", metavar="PROBLEMS", help="a file, folder or glob of problems; or an operator")
    parser.add_argument("solutions", metavar="SOLUTIONS", help="a folder of solutions, each named for its problem")
    parser.add_overrides()
    parser.add_argument("--k", type=positive, action="append", help="a number of samples for pass@k; repeatable")
    parser.add_argument("--p", type=_speedup, action="append", help="a speedup for fast_p; repeatable (1 and 2)")
    parser.add_formats()
    args = parser.parse_intermixed_args(argv)
    config = composition.resolve_only(args.overrides, args.config_dir, GROUPS)
    samples = samples_in(args.problems, args.solutions)
    fewest = min(Counter(sample.problem_id for sample in samples).values())
    if max(args.k or [1]) > fewest:
        raise UserError(f"--k {max(args.k)} needs that many solutions to each problem, and one has only {fewest}.")
    signal_before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with EvaluationService(config) as service:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put in its own.
            results = _results(service, samples)
    finally:
        signal.signal(signal.SIGTERM, signal_before)
    ks = args.k or sorted({fewest, *(k for k in _USUAL_K if k <= fewest)})
    scores = _scores(samples, results, ks, args.p or [1.0, 2.0])
    records = [{"solution": str(one.solution), **asdict(result)} for one, result in zip(samples, results, strict=True)]
    if args.json:
        terminal.show_json(scores | {"results": records})
    elif args.csv:
        terminal.show_records(records, as_json=False)
    else:
        _show(scores, samples, results)
    return _exit_code(results)


def _speedup(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a speedup, such as 1.5")


def _results(service: EvaluationService, samples: list[Sample]) -> list[Evaluation]:
    with contextlib.closing(Display()) as display:
        try:
            futures = [service.submit(sample.problem, sample.solution, sample.name) for sample in samples]
            waiting = [future for future in futures if not future.done()]
            statuses = Counter[str](future.result().status for future in set(futures).difference(waiting))
            device = service.environment.gpu_name or "CPU"
            display.start(service.run_id, len(samples), statuses, device, "solution")
            for future in as_completed(waiting):
                statuses[future.result().status] += 1
                display.update(statuses, None)
        except KeyboardInterrupt:
            raise UserError("The command was interrupted. Run it again to resume.", Exit.INTERRUPTED) from None
        except UserError as error:
            if service.failure:
                raise UserError(f"{error} Run the command again to resume.", Exit.INCOMPLETE) from None
            raise
    return [future.result() for future in futures]


def _scores(samples: list[Sample], results: list[Evaluation], ks: list[int], ps: list[float]) -> dict[str, Any]:
    """A problem whose reference cannot run here is left out. Any other solution counts, whatever its status."""
    by_problem: dict[object, list[Evaluation]] = {}
    for sample, result in zip(samples, results, strict=True):
        by_problem.setdefault(sample.problem_id, []).append(result)
    problems = [found for found in by_problem.values() if any(result.cases for result in found)]

    def at_each_k(counts: Any) -> dict[str, float | None]:
        return {str(k): scoring.at_k(problems, k, counts) if problems else None for k in ks}

    return {
        "problems": len(problems),
        "problems_left_out": len(by_problem) - len(problems),
        "solutions": len(results),
        "statuses": dict(Counter(str(result.status) for result in results)),
        "compiled_at_k": at_each_k(lambda result: result.compiled),
        "pass_at_k": at_each_k(lambda result: result.passed),
        "custom_pass_at_k": at_each_k(lambda result: result.custom_kernel),
        "fast_p": {f"{p:g}": at_each_k(partial(scoring.is_faster, p=p)) for p in ps},
    }


def _show(scores: dict[str, Any], samples: list[Sample], results: list[Evaluation]) -> None:
    failed = [(sample, result) for sample, result in zip(samples, results, strict=True) if not result.passed]
    for sample, result in failed[:_SHOWN_FAILURES]:
        terminal.say(f"{sample.solution}: {result.status}: {result.feedback.splitlines()[0][:_SHOWN_CHARACTERS]}")
    if len(failed) > _SHOWN_FAILURES:
        terminal.say(f"And {len(failed) - _SHOWN_FAILURES:,} more. --json and --csv have every result.")
    statuses = ", ".join(f"{count:,} {status}" for status, count in scores["statuses"].items())
    totals = f"{counted(len(results), 'solution')} to {counted(scores['problems'], 'problem')}: {statuses}."
    terminal.say("\n" * bool(failed) + totals, "bold")
    if left_out := scores["problems_left_out"]:
        terminal.say(f"Left out of the rates: {counted(left_out, 'more problem')} that cannot run here.", "yellow")
    if scores["problems"]:
        rates = {"compiled": scores["compiled_at_k"], "pass@k": scores["pass_at_k"]}
        rates["pass@k with a custom kernel"] = scores["custom_pass_at_k"]
        rates |= {f"fast_{p}": at_k for p, at_k in scores["fast_p"].items()}
        rows = [[name, *(f"{rate:.1%}" for rate in at_k.values())] for name, at_k in rates.items()]
        terminal.show_table(["", *(f"k={k}" for k in scores["pass_at_k"])], rows)


def _exit_code(results: list[Evaluation]) -> Exit:
    statuses = {result.status for result in results}
    codes = {
        Exit.BUG: Status.CHECK_FAILED in statuses,
        Exit.NOTHING: statuses.isdisjoint((Status.PASSED, *FAILURES)),
        Exit.FAILED: not statuses.isdisjoint(FAILURES),
    }
    return combined(code for code, applies in codes.items() if applies)
