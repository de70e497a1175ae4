"""The main job: run a sweep, or several with --multirun."""

import sys
from dataclasses import replace
from pathlib import Path

from omegaconf import OmegaConf

import orchestrator
from orchestrator import suites
from orchestrator.analysis.compare import Comparison, compare
from orchestrator.analysis.summary import summarise
from orchestrator.analysis.words import printable
from orchestrator.application.session import Session
from orchestrator.backends.code import gather
from orchestrator.cli import VERBS, composition, resuming, summary, terminal
from orchestrator.cli import compare as comparison_view
from orchestrator.cli.arguments import Parser
from orchestrator.cli.progress import Display
from orchestrator.errors import Exit, UserError, combined
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store, redact
from orchestrator.suites import Plan
from orchestrator.sweep import SweepRequest

_EXAMPLES = """
examples:
  python -m orchestrator backend=triton cluster=8xA100
  python -m orchestrator backend=directory backend.path=my_kernels operators=softmax
  python -m orchestrator --multirun backend=triton,eager
  python -m orchestrator baseline=latest
  python -m orchestrator resume=latest
"""


def main(argv: list[str]) -> Exit:
    args = _parser().parse_intermixed_args(argv)
    job_overrides = composition.expand(args.overrides, args.multirun)
    if args.cfg:
        for overrides in job_overrides:
            config = composition.composed(overrides, args.config_dir)
            shown = OmegaConf.select(config, args.package) if args.package else config
            print(
                redact(OmegaConf.to_yaml(shown, resolve=args.resolve) if OmegaConf.is_config(shown) else f"{shown}\n"),
                end="",
            )
        return Exit.CLEAN
    jobs = [_prepare(overrides, args.config_dir) for overrides in job_overrides]
    codes: list[Exit] = []
    with Session.open(Display()) as session:
        for job in jobs:
            if len(jobs) > 1:
                print(f"\n#{len(codes)}: {printable(redact(' '.join(job.command)))}", file=sys.stderr)
            try:
                codes.append(_execute(job, session))
            except UserError as error:
                terminal.complain(error)
                codes.append(error.code)
            if session.interrupted:
                return Exit.INTERRUPTED
    return combined(codes)


def _parser() -> Parser:
    groups = "\n".join(f"  {group}: {', '.join(composition.options(group))}" for group in composition.GROUPS)
    epilog = (
        f"config groups (GROUP=OPTION; --cfg job shows every key):\n{groups}\n\nother commands: {', '.join(VERBS)}\n"
    )
    parser = Parser("", "Check and time kernels against PyTorch eager, into a Parquet lake.", epilog + _EXAMPLES)
    parser.add_overrides()
    parser.add_argument("--multirun", "-m", action="store_true", help="run each combination of comma-separated values")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config instead of running")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg: print one part")
    parser.add_argument("--version", action="version", version=orchestrator.__version__)
    return parser


def _prepare(overrides: list[str], config_dir: str | None) -> SweepRequest:
    command = [*(["--config-dir", config_dir] if config_dir else []), *overrides]
    if any(composition.key_of(override) == "resume" and override != "resume=null" for override in overrides):
        config, run, plan = resuming.load(overrides, config_dir)
        code, store = gather(config.backend, config.plugins), Store(config.lake.uri)
        config.baseline = _baseline_id(config.baseline, store)
        if config.baseline == run.id:
            raise UserError(f"Run {run.id} cannot be its own baseline.")
        return SweepRequest(config, run.command, plan, code, store, run, run.parent_id)
    config = composition.resolve(overrides, config_dir)
    if config.resume:
        raise UserError("Give resume=RUN on the command line, not in a config file.")
    code = gather(config.backend, config.plugins)
    # Stored whole, so that the run can be resumed from any folder.
    if config.backend["_target_"].endswith(".DirectoryBackend"):
        config.backend["path"] = _absolute(str(config.backend["path"]))
    config.plugins = [_absolute(plugin) if plugin.endswith(".py") else plugin for plugin in config.plugins]
    plan, store = suites.load(config.suite, config.operators), Store(config.lake.uri)
    config.baseline = _baseline_id(config.baseline, store)
    return SweepRequest(config, command, plan, code, store)


def _baseline_id(baseline: str | None, store: Store) -> str | None:
    """What `baseline=latest` means must be fixed before this run becomes the latest."""
    return Reader(store).find(baseline).id if baseline else baseline


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _execute(job: SweepRequest, session: Session) -> Exit:
    swept = session.sweep(job)
    run_id, code = swept.run_id, swept.code
    try:
        reader = Reader(job.store)
        run = reader.get(run_id)
        found = summarise(reader, run) if run else None
    except (UserError, OSError):
        if code is Exit.CLEAN:
            raise
        found = None  # the lake has failed, and the sweep has said so
    if found:
        summary.show(found, job.store)
    if code is not Exit.CLEAN and (found or code is Exit.INCOMPLETE):
        print(summary.how_to_finish(run_id, job.store), file=sys.stderr)
    code = combined([code, found.exit_code if found else Exit.CLEAN])
    if job.config.baseline and not job.parent_id and code in (Exit.CLEAN, Exit.FAILED):
        return _judge(job, session, job.config.baseline, run_id)
    return code


def _judge(job: SweepRequest, session: Session, base_id: str, run_id: str) -> Exit:
    """Compare with the baseline, and raise an alarm only for what fresh workers find too."""

    def comparison() -> Comparison:
        reader = Reader(job.store)
        return compare(reader, reader.find(base_id), reader.find(run_id))

    found, code = comparison(), Exit.CLEAN
    if suspects := found.worth_measuring_again(gains=False):
        print(f"Measuring {len(suspects):,} suspects again", file=sys.stderr)
        usual = job.config.measure
        closer = replace(usual, min_samples=3 * usual.min_samples, max_samples=3 * usual.max_samples)
        config = replace(job.config, resume=None, measure=replace(closer, budget_ms=5 * usual.budget_ms))
        plan = Plan.of([row for row in job.plan.rows if row.case_id in suspects])
        code = session.sweep(replace(job, config=config, plan=plan, resumed=None, parent_id=run_id)).code
        found = comparison()
    terminal.say()
    comparison_view.show(found)
    if code is not Exit.CLEAN:
        print(summary.how_to_finish(run_id, job.store), file=sys.stderr)
    return combined([code, found.exit_code])
