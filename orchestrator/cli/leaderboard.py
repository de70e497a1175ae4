"""Several runs side by side, for a terminal or a program."""

from dataclasses import fields
from typing import Any

from orchestrator.analysis.formatting import amount, case_args, case_axes, short_args, short_op, times
from orchestrator.analysis.leaderboard.ranking import CaseRanking, LeaderboardEntry
from orchestrator.analysis.leaderboard.standings import Group, Leaderboard, best_of, spell_winners
from orchestrator.cli.terminal import say, show_csv, show_table
from orchestrator.records import FAILURES

MAX_CASES = 60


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
        _show_cases(leaderboard)
    _show_groups(leaderboard, "operator", {short_op(group["op"]): group for group in leaderboard.operators})
    if len(leaderboard.families) > 1:
        _show_groups(leaderboard, "family", {group["family"]: group for group in leaderboard.families})
    if any(group["call_speedup"] for group in leaderboard.operators):
        say("Each cell is the speedup on the device, then called from Python. The best is the device's.")
    if leaderboard.operators:
        say(
            "Speedups over eager are geometric means, over the cases that every backend with a figure in the row timed."
        )
    for caveat in leaderboard.caveats:
        say(caveat, "yellow")
    for where, wins in (("on the device", leaderboard.wins()), ("from Python", leaderboard.wins(from_python=True))):
        if wins:
            say(f"Cases won {where}: {', '.join(f'{label} ({count:,})' for label, count in wins.items())}.", "bold")
    if not every_case and len(leaderboard.cases) > MAX_CASES:
        say("--cases lists the winner of each case.")


def _show_cases(leaderboard: Leaderboard) -> None:
    has_calls = bool(leaderboard.wins(from_python=True))

    def cells(case: CaseRanking) -> list[Any]:
        entries = (_entry(case.entries.get(label), label in case.winners) for label in leaderboard.entrants)
        winners = [spell_winners(case.winners), *[spell_winners(case.call_winners)] * has_calls]
        return [f"{short_op(case.op)} {short_args(case_args(case.op, case.args))}", *entries, *winners]

    if leaderboard.cases:
        headers = ["case", *leaderboard.entrants, "winner", *["from Python"] * has_calls]
        show_table(headers, map(cells, leaderboard.cases), (0, *range(len(leaderboard.entrants) + 1, len(headers))))
        say()


def _entry(entry: LeaderboardEntry | None, won: bool) -> tuple[str, str]:
    if not entry or not entry.time_us:
        return (entry.status, "red" if entry.status in FAILURES else "dim") if entry else ("", "")
    figures = ((entry.time_us, "us"), (entry.gb_per_s, "GB/s"), (entry.tflop_per_s, "TFLOP/s"))
    flags = f" ({', '.join(entry.flags)})" if entry.flags else ""
    return ", ".join(f"{amount(value)} {unit}" for value, unit in figures if value) + flags, "bold" * won


def _show_groups(leaderboard: Leaderboard, title: str, groups: dict[str, Group]) -> None:
    labels = list(leaderboard.runs)
    rows = [
        (name, group["cases"], *(_speedups(group, label) for label in labels), best_of(group))
        for name, group in groups.items()
    ]
    if rows:
        show_table([title, "cases", *labels, "best"], rows, (0, len(labels) + 2))
        say()


def _speedups(group: Group, label: str) -> tuple[str, str]:
    speedup, failed = times(group["speedup"].get(label)), group["failed"][label]
    if called := group["call_speedup"].get(label):
        speedup += f" / {times(called)}"
    if failed:
        return f"{speedup} ({failed} failing)".strip(), "red"
    return speedup, "bold" * (label in (group["best"], *group["tied"]))
