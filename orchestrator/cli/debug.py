"""`debug`: one case in this process, with its prints, its traceback and a map of what is wrong."""

import argparse
import gc
import logging
import re
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.analysis.formatting import short_args, short_op, times
from orchestrator.backends.loading.source_bundle import SourceBundle, backend_name, collect_sources
from orchestrator.cli import composition
from orchestrator.cli.arguments import Parser
from orchestrator.cli.terminal import say, show_table
from orchestrator.config import Config
from orchestrator.debugging import finding
from orchestrator.errors import Exit, UserError
from orchestrator.lake import trust
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import require_secrets
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store
from orchestrator.platform.environment import set_environment
from orchestrator.platform.paths import user_path
from orchestrator.records import FAILURES, Case, Status

if TYPE_CHECKING:
    from orchestrator.debugging.session import DebugSession
    from orchestrator.engine.pipeline import Result
    from orchestrator.operators.operator import Kernel

log = logging.getLogger(__name__)


def main(argv: list[str]) -> Exit:
    args = _parser().parse_intermixed_args(argv)
    if not re.fullmatch("c[0-9a-f]{1,16}", args.case):
        raise UserError(f"'{args.case}' is not a case's id. A sweep's summary gives them, and so does `plan --json`.")
    (overrides,) = composition.expand(args.overrides, multirun=False)
    case, config, run = _find(args.case, args.run, overrides, args.config_dir)
    code, device = collect_sources(config.backend, config.plugins, config.suite), _device(config, run, overrides)
    if (args.sanitize or args.profile) and device != "cuda":
        raise UserError("--sanitize and --profile need a GPU, and this case runs on the CPU.")
    set_environment(device)
    from orchestrator.debugging.session import DebugSession  # It imports torch, which reads that environment.

    gc.freeze()  # Collection has been off for the imports. It need never walk them, and a kernel's garbage needs it.
    gc.enable()
    say(f"{case.id}: {short_op(case.op)} {short_args(case.args)}", "bold")
    origin = f"as in run {run.id}" if run else f"from suite {config.suite.path or config.suite.name}"
    say(f"Backend {backend_name(config.backend)} on {device}, seed {config.seed}, {origin}.", "dim")
    session = DebugSession(case, config, code, device, args.repro)
    finish = partial(_finish, session, args.repro, config.measure.timeout_s)
    # A fault on the GPU ends this process's use of it, so the sanitizer goes first.
    findings = _sanitize(code, case, config.seed) if args.sanitize else None
    result = session.run(finish)
    kernel = session.runner.kernel_for(case)
    if args.profile and kernel and result.verdict.status in (Status.PASSED, Status.INCORRECT):
        _profile(code, case, kernel, config.seed)
    if findings and result.verdict.passed:
        result = replace(result, verdict=replace(result.verdict, status=Status.INCORRECT, reason=findings))
    exit_code = finish(result)
    if args.pdb and exit_code is Exit.FAILED:
        from orchestrator.debugging.stopping import stop_at

        stop_at(result.verdict, kernel)
    return exit_code


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        "debug",
        "Run one case in this process, on the inputs that a sweep gives it.",
        "The case, backend and seed are those of the lake's newest run that has the case. Overrides change them.",
    )
    parser.add_argument("case", metavar="CASE", help="a case's id, or the start of one")
    parser.add_overrides()
    parser.add_argument("--run", metavar="RUN", help="take the case and backend from this run, not the newest")
    parser.add_argument("--pdb", action="store_true", help="stop in the debugger at the failure")
    parser.add_argument("--repro", metavar="FILE", type=user_path, help="write a script that reproduces the failure")
    parser.add_argument("--sanitize", action="store_true", help="also run the candidate under compute-sanitizer")
    parser.add_argument("--profile", action="store_true", help="list the kernels that each side launches")
    return parser


def _find(
    prefix: str, named: str | None, overrides: list[str], config_dir: str | None
) -> tuple[Case, Config, Run | None]:
    locating = [override for override in overrides if composition.key_of(override) == "lake.uri"]
    store = Store(composition.composed(locating, config_dir).lake.uri if locating else Config().lake.uri)
    if found := finding.in_lake(Reader(store), prefix, named):
        case, run = found
        config, given_keys = composition.laid_over(run.config, overrides, config_dir)
        require_secrets(run.id, config.backend, "Give it again, in full.")
        trust.require_named(run, asdict(config) | {"cluster": None}, given_keys)  # It connects to no cluster.
        return case, config, run
    if named:
        raise UserError(f"Run {named} in {store.shown} has no case {prefix}.")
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


def _sanitize(code: SourceBundle, case: Case, seed: int) -> str | None:
    """Prints the findings, and gives the reason to fail the case if there are any."""
    from orchestrator.debugging import sanitizer

    findings = sanitizer.sanitize(code, [case], seed)
    say()
    for found in findings:
        say(str(found), "red")
    if not findings:
        say(f"compute-sanitizer found nothing with {', '.join(sanitizer.TOOLS)}.")
    return sanitizer.reason(findings) if findings else None


def _profile(code: SourceBundle, case: Case, kernel: "Kernel", seed: int) -> None:
    from orchestrator.debugging.profile import profile

    launches = profile(code, case, kernel, seed)
    headers = ["side", "kernel", "us", "grid", "block", "registers", "shared bytes", "memory", "compute", "occupancy"]
    rows = []
    for launch in launches:
        sizes = ["x".join(map(str, dims or ())) for dims in (launch.grid, launch.block)]
        shares = launch.memory_pct, launch.compute_pct, launch.occupancy_pct
        row = [launch.side, launch.name.removeprefix("void ")[:70], f"{launch.microseconds:,.1f}", *sizes]
        rows.append(
            [*row, launch.registers, launch.shared_bytes, *(f"{pct:.0f}%" for pct in shares if pct is not None)]
        )
    say()
    show_table(headers[: max(map(len, rows), default=-3)], rows, text_columns=(0, 1))


def _finish(session: "DebugSession", repro: Path | None, timeout_s: float, result: "Result") -> Exit:
    _show(result)
    status = result.verdict.status
    if repro:
        _write_repro(session, result, repro, timeout_s)
    if status in FAILURES:
        return Exit.FAILED
    return {Status.PASSED: Exit.CLEAN, Status.CHECK_FAILED: Exit.BUG}.get(status, Exit.NOTHING)


def _show(result: "Result") -> None:
    from orchestrator.engine.checking.wrong_map import describe_wrong_output

    verdict = result.verdict
    say()
    if verdict.failure:
        details = [verdict.failure.traceback, *map(describe_wrong_output, verdict.failure.wrong_outputs)]
        for detail in filter(None, details):
            say(detail.rstrip() + "\n")
    if result.flags:
        say(f"Flags: {', '.join(result.flags)}", "dim")
    if result.timing and verdict.passed:
        figures = {"On the device": result.timing.device, "Called from Python": result.timing.call}
        for name, samples in figures.items() if result.timing.cache else [("On the CPU", result.timing.call)]:
            if speedup := samples.speedup:
                both = f"{samples.candidate_us:,.1f} us against eager's {samples.reference_us:,.1f} us"
                say(f"{name}: {times(speedup.value)}, {both}")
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
    elif said := repro.outcome(file, timeout_s, session.code.backend):
        print(f"Wrote {file}, and ran it: {said}", file=sys.stderr)
    else:
        log.warning("Wrote %s, but it does not fail: this failure shows only under the whole check.", file)
