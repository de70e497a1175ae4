"""`debug`: one case in this process, with its prints, its traceback and a map of what is wrong."""

import argparse
import logging
import re
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.analysis.words import short_args, short_op, times
from orchestrator.backends.code import backend_name, gather
from orchestrator.cli import composition
from orchestrator.cli.arguments import Parser
from orchestrator.cli.terminal import say
from orchestrator.config import Config
from orchestrator.debugging import finding
from orchestrator.environment import set_environment
from orchestrator.errors import Exit, UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store
from orchestrator.records import FAILURES, Case, Status

if TYPE_CHECKING:
    from orchestrator.debugging.session import DebugSession
    from orchestrator.engine import Result

log = logging.getLogger(__name__)


def main(argv: list[str]) -> Exit:
    args = _parser().parse_intermixed_args(argv)
    if not re.fullmatch("c[0-9a-f]{1,16}", args.case):
        raise UserError(f"'{args.case}' is not a case's id. A sweep's summary gives them, and so does `plan --json`.")
    (overrides,) = composition.expand(args.overrides, multirun=False)
    case, config, run = _find(args.case, overrides, args.config_dir)
    code, device = gather(config.backend, config.plugins), _device(config, run, overrides)
    set_environment(device)
    from orchestrator.debugging.session import DebugSession  # It imports torch, which reads that environment.

    say(f"{case.id}: {short_op(case.op)} {short_args(case.args)}", "bold")
    origin = f"as in run {run.id}" if run else f"from suite {config.suite.path or config.suite.name}"
    say(f"Backend {backend_name(config.backend)} on {device}, seed {config.seed}, {origin}.", "dim")
    session = DebugSession(case, config, code, device, args.repro)
    finish = partial(_finish, session, args.repro, config.measure.timeout_s)
    result = session.run(finish)
    exit_code = finish(result)
    if args.pdb and exit_code is Exit.FAILED:
        from orchestrator.debugging.stopping import stop_at

        stop_at(result.verdict, session.runner.kernel_for(case))
    return exit_code


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        "debug",
        "Run one case in this process, on the inputs that a sweep gives it.",
        "The case, backend and seed are those of the lake's newest run that has the case. Overrides change them.",
    )
    parser.add_argument("case", metavar="CASE", help="a case's id, or the start of one")
    parser.add_overrides()
    parser.add_argument("--pdb", action="store_true", help="stop in the debugger at the failure")
    parser.add_argument(
        "--repro", metavar="FILE", type=lambda file: Path(file).expanduser(), help="write a script that fails likewise"
    )
    return parser


def _find(prefix: str, overrides: list[str], config_dir: str | None) -> tuple[Case, Config, Run | None]:
    locating = [override for override in overrides if composition.key_of(override) == "lake.uri"]
    store = Store(composition.composed(locating, config_dir).lake.uri if locating else Config().lake.uri)
    if found := finding.in_lake(Reader(store), prefix):
        case, run = found
        return case, composition.resolve(overrides, config_dir, run.config), run
    from orchestrator import suites

    config = composition.resolve(overrides, config_dir)
    if planned := finding.among(suites.load(config.suite, config.operators).cases, prefix):
        return planned, config, None
    suite = config.suite.path or config.suite.name
    raise UserError(f"No run in {store.shown} has case {prefix}, and nor has suite {suite}. Set lake.uri or suite.")


def _device(config: Config, run: Run | None, overrides: list[str]) -> str:
    """The run's own kind of device, unless an override of `cluster` says otherwise."""
    overridden = any(composition.key_of(override).startswith("cluster") for override in overrides)
    if config.cluster.device == "cpu" or config.cluster.simulate or (run and not run.gpu_name and not overridden):
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if overridden and config.cluster.device == "gpu":
        raise UserError("This machine has no GPU. Add cluster=cpu.")
    if run and run.gpu_name:
        log.warning("The run was on %s. This machine has no GPU, and a CPU draws other values.", run.gpu_name)
    return "cpu"


def _finish(session: "DebugSession", repro: Path | None, timeout_s: float, result: "Result") -> Exit:
    _show(result)
    status = result.verdict.status
    if repro:
        _write_repro(session, result, repro, timeout_s)
    return Exit.CLEAN if status is Status.PASSED else Exit.FAILED if status in FAILURES else Exit.NOTHING


def _show(result: "Result") -> None:
    from orchestrator.checking.wrong_map import describe_wrong_output

    verdict = result.verdict
    say()
    if verdict.failure:
        details = [verdict.failure.traceback, *map(describe_wrong_output, verdict.failure.wrong_outputs)]
        for detail in filter(None, details):
            say(detail.rstrip() + "\n")
    if result.flags:
        say(f"Flags: {', '.join(result.flags)}", "dim")
    if result.timing and result.earns_speedup and (speedup := result.timing.device.speedup):
        samples = result.timing.device
        say(f"{samples.candidate_us:,.1f} us against eager's {samples.reference_us:,.1f} us: {times(speedup.value)}")
    style = "bold red" if verdict.status in FAILURES else "bold"
    say(f"{verdict.status}: {verdict.reason}" if verdict.reason else verdict.status, style)


def _write_repro(session: "DebugSession", result: "Result", file: Path, timeout_s: float) -> None:
    """The script is run once, so that what is said of it is known to be true."""
    from orchestrator.debugging import repro

    status = result.verdict.status
    if status not in FAILURES or not session.write_repro(result.verdict):
        why = "the kernel failed before it had inputs" if status in FAILURES else "there is no failure to reproduce"
        log.warning("%s was not written: %s.", file, why)
    elif status is Status.TIMEOUT:
        print(f"Wrote {file}, without waiting for it to hang.", file=sys.stderr)
    elif said := repro.outcome(file, timeout_s):
        print(f"Wrote {file}, and ran it: {said}", file=sys.stderr)
    else:
        log.warning("Wrote %s, but it does not fail: this failure shows only under the whole check.", file)
