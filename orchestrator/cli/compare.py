"""`compare`: a verdict on each case of two runs."""

from orchestrator.analysis import exports, junit
from orchestrator.analysis.compare import CaseChange, Comparison, compare
from orchestrator.analysis.words import short_args, short_op
from orchestrator.cli.arguments import ReadingParser, write_output
from orchestrator.cli.terminal import say, show_json, show_table
from orchestrator.errors import Exit, UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

_MAX_ROWS = {"op": 20, "model": 5}
_MAX_CASES = 10


def main(argv: list[str]) -> Exit:
    parser = ReadingParser("compare", "Judge run NEW against run BASE.", "BASE NEW")
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    parser.add_argument("--markdown", metavar="FILE", help="also write Markdown for a pull request; - is stdout")
    parser.add_argument("--junit", metavar="FILE", help="also write JUnit XML; - is stdout")
    args = parser.read(argv, at_least=2, at_most=2)
    to_stdout = [args.html, args.markdown, args.junit].count("-")
    if to_stdout + args.json > 1:
        raise UserError("Only one output can go to stdout.")
    reader = Reader(Store(args.lake))
    comparison = compare(reader, *map(reader.find, args.words))
    if args.html:
        from orchestrator.analysis.html import comparison_page

        write_output(args.html, comparison_page(reader, comparison))
    for file, export in (
        (args.markdown, exports.markdown),
        (args.junit, lambda found: junit.document([junit.of_comparison(found)])),
    ):
        if file:
            write_output(file, export(comparison))
    if args.json:
        show_json(exports.as_data(comparison))
    elif not to_stdout:
        show(comparison)
    return comparison.exit_code


def show(comparison: Comparison) -> None:
    say(comparison.title, "bold")
    for key, (before, after) in comparison.changes.items():
        say(f"  {key}: {before} -> {after}")
    if not comparison.changes:
        say("  same kernels, software, settings and tags")
    say()
    for key, rows in (("op", exports.moved(comparison.operators)), ("model", exports.moved(comparison.models))):
        if rows:
            show_table(*exports.roll_up_table(rows[: _MAX_ROWS[key]], key))
            say(f"... and {len(rows) - _MAX_ROWS[key]} more\n" if len(rows) > _MAX_ROWS[key] else "")
    for cases, style in ((comparison.alarms, "red"), (comparison.still_failing, "yellow")):
        _show_cases(cases, style)
    for note in comparison.notes:
        say(note, "yellow")
    if not all(case.remeasured for case in comparison.alarms):
        say("Not all of these were measured again. A sweep with baseline=RUN confirms its suspects.", "dim")
    say(comparison.headline, "bold")


def _show_cases(cases: list[CaseChange], style: str) -> None:
    for case in cases[:_MAX_CASES]:
        say(f"{exports.label(case).replace('_', ' ')}: {short_op(case.op)} {short_args(case.args)}", style)
        say(f"  {case.case_id}: {exports.explanation(case)}")
    if cases:
        say(f"... and {len(cases) - _MAX_CASES:,} more, in --json\n" if len(cases) > _MAX_CASES else "")
