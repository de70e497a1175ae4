"""Several runs side by side, for a terminal or a program."""

import textwrap
from dataclasses import fields
from itertools import zip_longest
from typing import Any

from orchestrator.analysis.formatting import amount, case_axes, counted, short_args, short_op, signature, times
from orchestrator.analysis.leaderboard.ranking import EAGER, CaseRanking, LeaderboardEntry
from orchestrator.analysis.leaderboard.standings import Group, Leaderboard
from orchestrator.cli.terminal import say, show_csv, show_table
from orchestrator.records import FAILURES

MAX_CASES = 60
_NAME_WIDTH = 30
Lines = list[dict[str, Any]]  # A line for each run, with its cells by their headers.


def as_data(leaderboard: Leaderboard) -> dict[str, Any]:
    cases = [
        vars(case)
        | {"axes": case_axes(case.op, case.args), "entries": {label: vars(one) for label, one in case.entries.items()}}
        for case in leaderboard.cases
    ]
    return {
        "runs": {label: run.id for label, run in leaderboard.runs.items()},
        "operators": leaderboard.operators,
        "families": leaderboard.families,
        "wins": leaderboard.wins(),
        "call_wins": leaderboard.wins(from_python=True),
        "caveats": leaderboard.caveats,
        "cases": cases,
    }


def show_as_csv(leaderboard: Leaderboard) -> None:
    """Prints a row for each case and entrant."""

    def result(label: str, winners: list[str]) -> str | None:
        return None if label not in winners else "tied" if len(winners) > 1 else "won"

    headers = ["case_id", "op", "args", "axes", "entrant", "result", "call_result"]
    headers += [one.name for one in fields(LeaderboardEntry)]
    rows = (
        (
            *(case.case_id, case.op, case.args, case_axes(case.op, case.args), label),
            *(result(label, case.winners), result(label, case.call_winners), *vars(entry).values()),
        )
        for case in leaderboard.cases
        for label, entry in case.entries.items()
    )
    show_csv(headers, rows)


def show(leaderboard: Leaderboard, every_case: bool) -> None:
    say(leaderboard.opening)
    for label, settings in leaderboard.settings.items():
        if settings:
            say(f"  {label}: {settings}", "dim")
    say()
    if every_case or len(leaderboard.cases) <= MAX_CASES:
        _show_blocks("case", [(_name(case), _case_lines(case)) for case in leaderboard.cases])
    for title, key, groups in (("operator", "op", leaderboard.operators), ("family", "family", leaderboard.families)):
        if title == "operator" or len(groups) > 1:
            _show_blocks(title, [(short_op(group[key]), _group_lines(group)) for group in groups])
    if leaderboard.operators:
        say("* marks the fastest, and any that tie with it.", "dim")
        say("Speedups over eager are geometric means, over the cases that all the runs with one timed.", "dim")
    for caveat in leaderboard.caveats:
        say(caveat, "yellow")
    for where, wins in (("on the device", leaderboard.wins()), ("from Python", leaderboard.wins(from_python=True))):
        if wins:
            say(f"Cases won {where}: {', '.join(f'{label} ({count:,})' for label, count in wins.items())}.", "bold")
    for label, count in leaderboard.unopposed.items():
        say(f"{label} won {counted(count, 'case')} in which no other run was timed.")
    if not every_case and len(leaderboard.cases) > MAX_CASES:
        say("--cases lists the winner of each case.")


def _show_blocks(title: str, blocks: list[tuple[str, Lines]]) -> None:
    """Prints a table with a block of lines for each name. Runs go down the page, so more of them make it no wider."""
    lines = [line for _, block in blocks for line in block]
    if not lines:
        return
    headers = [header for header in lines[0] if any(line[header] for line in lines)]
    rows = [
        [part, *((line[header], line["style"]) for header in headers if line and header != "style")]
        for name, block in blocks
        for part, line in zip_longest(textwrap.wrap(name, _NAME_WIDTH, break_long_words=False), block)
    ]
    headers = [title, *(header for header in headers if header != "style")]
    show_table(headers, rows, [at for at, header in enumerate(headers) if header in (title, "run", "note")])
    say()


def _name(case: CaseRanking) -> str:
    return f"{short_op(case.op)} {short_args(signature(case.op, case.args))}"


def _marked(figure: str, won: bool) -> str:
    return f"* {figure}" if won else figure


def _case_lines(case: CaseRanking) -> Lines:
    """The fastest run comes first."""
    return [
        {
            "run": label,
            "µs": _marked(amount(entry.time_us), label in case.winners),
            "GB/s": amount(entry.gb_per_s),
            "TFLOP/s": amount(entry.tflop_per_s),
            "µs from Python": _marked(amount(entry.call_us), label in case.call_winners),
            "note": ", ".join(entry.flags) if entry.time_us else entry.status,
            "style": "red" if entry.status in FAILURES else "bold" * (label in case.winners),
        }
        for label, entry in sorted(case.entries.items(), key=lambda pair: pair[1].time_us or float("inf"))
    ]


def _group_lines(group: Group) -> Lines:
    """The highest speedup comes first. Eager needs no run to be the best, and then gets a line too."""
    best = {group["best"], *group["tied"]}
    speedups = ({EAGER: 1.0} if EAGER in best else {}) | group["speedup"]
    failing = [label for label, count in group["failed"].items() if count]
    return [
        {
            "run": label,
            "cases": group["cases"] if label in speedups else None,
            "speedup": _marked(times(speedups.get(label)), label in best),
            "from Python": times(group["call_speedup"].get(label)),
            "note": f"{group['failed'][label]:,} failing" if label in failing else "",
            "style": "red" if label in failing else "bold" * (label in best),
        }
        for label in dict.fromkeys([*sorted(speedups, key=lambda label: -speedups[label]), *failing])
    ]
