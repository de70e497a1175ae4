"""`bisect`: the commit of a kernel repository that slowed or broke some cases."""

from dataclasses import asdict

from orchestrator.analysis.formatting import counted
from orchestrator.cli import composition, variants
from orchestrator.cli.arguments import Parser
from orchestrator.cli.compare import show_cases
from orchestrator.cli.preparing import prepare
from orchestrator.cli.progress import Messages
from orchestrator.cli.terminal import say, show_csv, show_json, show_table
from orchestrator.errors import Exit, UserError
from orchestrator.workflows.bisect import Bisection, bisect
from orchestrator.workflows.session import Session

_EXAMPLE = """example:
  python -m orchestrator bisect v1.2 HEAD backend=directory backend.path=kernels operators.include=_softmax
"""


def main(argv: list[str]) -> Exit:
    parser = Parser("bisect", "Find the commit of the kernels that slowed or broke the selected cases.", _EXAMPLE)
    parser.add_argument("good", metavar="GOOD", help="a git revision of the kernels, from before the change")
    parser.add_argument("bad", metavar="BAD", help="one from after it")
    parser.add_overrides()
    parser.add_formats()
    args = parser.parse_intermixed_args(argv)
    (overrides,) = composition.expand(args.overrides, multirun=False)
    if unwanted := {"resume", "baseline", "operators.changed_since"}.intersection(map(composition.key_of, overrides)):
        raise UserError(f"bisect takes no {min(unwanted)}=. It measures GOOD itself, and judges each commit by that.")
    request = variants.one_run(prepare(overrides, args.config_dir), "bisect")
    with Session.open(Messages()) as session:
        found = bisect(session, request, args.good, args.bad)
    certain = len(found.candidates) == 1
    tested = [asdict(one.commit) | {"state": str(one.state), "why": one.why} for one in found.tested]
    if args.json:
        cases = {name: [case._asdict() for case in getattr(found, name)] for name in ("explained", "unexplained")}
        commit = found.candidates[0].id if certain else None
        show_json({"commit": commit, "candidates": list(map(asdict, found.candidates)), **cases, "tested": tested})
    elif args.csv:
        rows = [row | {"first_bad": certain and row["id"] == found.candidates[0].id} for row in tested]
        show_csv(list(rows[0]), (row.values() for row in rows))
    else:
        _show(found, args.bad)
    return Exit.CLEAN if certain else Exit.NOTHING


def _show(found: Bisection, bad: str) -> None:
    show_table(["tested", "commit"], [(str(one.state), str(one.commit)) for one in found.tested], (0, 1))
    say()
    show_cases(found.explained, "red")
    *skipped, first_bad = found.candidates
    if found.unexplained:
        later = counted(len(found.unexplained), "other case")
        say(f"{later} went bad later, or not every time. To find where: bisect {first_bad.id[:12]} {bad}", "yellow")
    if skipped:
        say("The first bad commit is one of these. All but the last cannot run, so they cannot be told apart:", "bold")
        for commit in found.candidates:
            say(f"  {commit}")
    else:
        say(f"The first bad commit is {first_bad.id}", "bold")
        say(f"  {first_bad.subject} ({first_bad.author}, {first_bad.date[:10]})")
