"""`accept`: make a run's results the levels that `baseline=accepted` holds later runs to."""

import argparse
from dataclasses import asdict
from datetime import date

from orchestrator.analysis.formatting import counted
from orchestrator.cli import composition
from orchestrator.cli.arguments import Parser, storable
from orchestrator.cli.terminal import say, show_json
from orchestrator.errors import Exit
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from orchestrator.workflows.accept import accept

_EXAMPLES = """examples:
  python -m orchestrator accept latest@branch:main --reason "new driver"
  python -m orchestrator accept latest operators.include=mm --reason "fix under review" --until 2027-01-31
"""


def main(argv: list[str]) -> Exit:
    parser = Parser("accept", "Make a run's results the accepted levels. operators.* selects cases.", _EXAMPLES)
    parser.add_argument("run", metavar="RUN")
    parser.add_overrides()
    parser.add_argument("--reason", required=True, type=storable, metavar="TEXT", help="why; stored in the lake")
    parser.add_argument("--until", type=_day, metavar="DATE", help="the last day, in UTC; then the old level returns")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_intermixed_args(argv)
    config = composition.resolve_only(args.overrides, args.config_dir, ("operators", "lake"))
    reader = Reader(Store(config.lake.uri))
    run = reader.find(args.run)
    acceptance, results = accept(reader, run, config.operators, args.reason, args.until)
    failing = sum(result.failed for result in results)
    if args.json:
        shown = {name: value for name, value in asdict(acceptance).items() if name != "seen_run_ids"}
        show_json(shown | {"branch": run.branch, "cases": len(results), "failing": failing})
        return Exit.CLEAN
    branch = f"branch {run.branch}" if run.branch else "runs with no branch tag"
    ending = f", until the end of {args.until} (UTC)" if args.until else ""
    say(
        f"Accepted {counted(len(results), 'case')} of {run.id}{f', {failing:,} of them failing' * bool(failing)}, "
        f"for {run.backend} on {run.gpu_name or 'CPU'} and {branch}{ending}."
    )
    return Exit.CLEAN


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a date such as 2027-01-31") from None
