"""The page of `tune`: each case's winner, and screening times against each parameter."""

import json
from collections.abc import Mapping, Sequence

from orchestrator.analysis.export.html import table
from orchestrator.analysis.export.html.plot import BLUE, ORANGE, RED, Axis, Marks, Plot, rounded
from orchestrator.analysis.export.html.render import render
from orchestrator.analysis.export.html.table import Fields
from orchestrator.analysis.formatting import printable, short_args, short_op, signature, spell_setting
from orchestrator.backends.loading.tuning.lookup import plain
from orchestrator.records import FAILURES, Flag, Stage
from orchestrator.scheduling.search import CaseSearch

_MAX_VIEWS = 40  # Of the cases in a plot's menu.


def tuning_page(headline: str, cases: Sequence[CaseSearch], rows: list[Fields], failures: list[Fields]) -> str:
    winners = table.table(
        table.text("operator", (short_op(row["op"]) for row in rows)),
        table.text("arguments", (short_args(signature(row["op"], row["args"])) for row in rows)),
        table.text("best setting", (spell_setting(row["best"] or {}) for row in rows)),
        table.number("µs", rows, "candidate_us", "amount"),
        table.number("speedup over eager", rows, "speedup", "times"),
        table.number("speedup over default", rows, "gain", "times"),
        table.text("saved setting", (spell_setting(row["shipped"] or {}) for row in rows)),
        table.text("why it was not tuned", (None if row["best"] else row["reason"] for row in rows)),
        page_size=20,
    )
    failed = table.table(
        table.text("operator", (short_op(row["op"]) for row in failures)),
        table.text("setting", (spell_setting(row["setting"]) for row in failures)),
        table.label("status", [row["status"] for row in failures], dict.fromkeys(FAILURES, "bad")),
        table.number("cases", failures, "cases", "whole"),
        table.text("reason", (row["reason"] for row in failures)),
    )
    ops = dict.fromkeys(one.case.op for one in cases)
    plots = {short_op(op): _plots([one for one in cases if one.case.op == op and one.best]) for op in ops}
    interpreted = any(Flag.INTERPRETED in row["flags"] for row in rows)
    return render("tuning.html", plots, headline=headline, winners=winners, failed=failed, interpreted=interpreted)


def _plots(cases: list[CaseSearch]) -> list[Plot]:
    caption = "Each dot is one setting. Lower is faster."
    if len(cases) > _MAX_VIEWS:
        caption += f" The menu has the first {_MAX_VIEWS} of {len(cases):,} cases."
    cases = cases[:_MAX_VIEWS]
    settings = {key: plain(json.loads(key)) for one in cases for key in one.rows[Stage.SCREEN]}
    plots = []
    for name in dict.fromkeys(name for setting in settings.values() for name in setting):
        values = {repr(value): value for setting in settings.values() for value in [setting.get(name)]}
        order = sorted(values, key=lambda text: (0, v) if isinstance(v := values[text], int | float) else (1, text))
        if len(order) > 1:
            places = {key: order.index(repr(setting.get(name))) for key, setting in settings.items()}
            views = {printable(signature(one.case.op, one.case.args)): _marks(one, places, settings) for one in cases}
            axes = Axis(name, names=dict(enumerate(order))), Axis("time", "duration", log=True)
            plots.append(Plot(name, caption, *axes, views))
    return plots


def _marks(search: CaseSearch, places: Mapping[str, int], settings: Mapping[str, Fields]) -> list[Marks]:
    times = {key: row.candidate_us for key, row in search.rows[Stage.SCREEN].items() if row and row.candidate_us}
    groups = {
        ("tried", BLUE): [key for key in search.screened if key != search.best],
        ("failed the check", RED): [key for key in times if key not in search.screened],
        ("best", ORANGE): [key for key in times if key == search.best],
    }
    return [
        Marks(
            "rings" if style[1] == RED else "dots",
            *style,
            [places[key] for key in keys],
            rounded(times[key] for key in keys),
            labels=[spell_setting(settings[key]) for key in keys],
        )
        for style, keys in groups.items()
        if keys
    ]
