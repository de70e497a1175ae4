"""The page of `tune`: each case's winner, and screening times against each parameter."""

import json
from collections.abc import Mapping, Sequence

from orchestrator.analysis.export.html import table
from orchestrator.analysis.export.html.plot import BLUE, GREEN, RED, Axis, Marks, Plot, rounded
from orchestrator.analysis.export.html.render import render
from orchestrator.analysis.export.html.table import Fields
from orchestrator.analysis.formatting import case_args, short_op, spell_setting
from orchestrator.backends.loading.tuning.lookup import plain
from orchestrator.records import FAILURES, Stage
from orchestrator.scheduling.search import CaseSearch

_MAX_VIEWS = 40  # Of the cases in a plot's menu.


def tuning_page(headline: str, cases: Sequence[CaseSearch], rows: list[Fields], failures: list[Fields]) -> str:
    winners = table.table(
        table.text("operator", (short_op(row["op"]) for row in rows)),
        table.text("arguments", (case_args(row["op"], row["args"]) for row in rows)),
        table.text("best", (spell_setting(row["best"]) if row["best"] else row["reason"] for row in rows)),
        table.number("µs", rows, "candidate_us", "amount"),
        table.number("over eager", rows, "speedup", "times"),
        table.number("over the default", rows, "gain", "times"),
        table.text("shipped", (spell_setting(row["shipped"] or {}) for row in rows)),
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
    plots = {short_op(op): _plots([one for one in cases if one.case.op == op and one.best][:_MAX_VIEWS]) for op in ops}
    return render("tuning.html", plots, headline=headline, winners=winners, failed=failed)


def _plots(cases: list[CaseSearch]) -> list[Plot]:
    settings = {key: plain(json.loads(key)) for one in cases for key in one.rows[Stage.SCREEN]}
    plots = []
    for name in dict.fromkeys(name for setting in settings.values() for name in setting):
        values = {repr(value): value for setting in settings.values() for value in [setting.get(name)]}
        order = sorted(values, key=lambda text: (0, v) if isinstance(v := values[text], int | float) else (1, text))
        if len(order) > 1:
            places = {key: order.index(repr(setting.get(name))) for key, setting in settings.items()}
            views = {case_args(one.case.op, one.case.args): _marks(one, places, settings) for one in cases}
            axes = Axis(name, names=dict(enumerate(order))), Axis("µs", log=True)
            plots.append(Plot(name, "Each dot is a setting, at the time that screening gave it.", *axes, views))
    return plots


def _marks(search: CaseSearch, places: Mapping[str, int], settings: Mapping[str, Fields]) -> list[Marks]:
    times = {key: row.candidate_us for key, row in search.rows[Stage.SCREEN].items() if row and row.candidate_us}
    groups = {
        ("screened", BLUE): [key for key in search.screened if key != search.best],
        ("failed the check", RED): [key for key in times if key not in search.screened],
        ("best", GREEN): [key for key in times if key == search.best],
    }
    return [
        Marks(
            "dots",
            *style,
            [places[key] for key in keys],
            rounded(times[key] for key in keys),
            labels=[spell_setting(settings[key]) for key in keys],
        )
        for style, keys in groups.items()
        if keys
    ]
