"""`report`: what a run shows, or several side by side."""

import argparse
import itertools
import logging
from dataclasses import asdict
from typing import Any

from orchestrator.analysis.forecast.impact import BY_EAGER_TIME, FORECAST, SAVING, ModelImpact, model_impact
from orchestrator.analysis.forecast.model_calls import MissingFigure
from orchestrator.analysis.forecast.models import ModelFigures
from orchestrator.analysis.formatting import amount, of_roofline, percent, share, short_op, speedup_columns, times
from orchestrator.analysis.leaderboard.standings import build_leaderboard
from orchestrator.analysis.regression.gpus import GpuSpeed, measure_gpus, warnings
from orchestrator.analysis.scope import what_was_measured
from orchestrator.analysis.summary import Summary, summarise
from orchestrator.cli import leaderboard
from orchestrator.cli import summary as summary_view
from orchestrator.cli.arguments import ReadingParser, positive, write_output
from orchestrator.cli.commands import how_to_finish
from orchestrator.cli.terminal import say, show_csv, show_json, show_table
from orchestrator.errors import Exit, UserError
from orchestrator.lake.names import LATEST, RunName
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store

log = logging.getLogger(__name__)

_MAX_MODELS, _MAX_ADVICE, _MAX_GPUS = 10, 5, 8


def main(argv: list[str]) -> Exit:
    parser = ReadingParser(
        "report", "Summarise a run (by default the latest), or set several side by side.", "RUN", csv=True
    )
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    parser.add_argument("--last", type=positive, metavar="N", help="the latest N runs; filters such as @gpu:H100 apply")
    parser.add_argument("--cases", action="store_true", help="of several runs: list every case's winner, however many")
    parser.add_argument("--across-gpus", action="store_true", help="of several runs: let their GPU models differ")
    args = parser.read(argv)
    if args.html == "-" and (args.json or args.csv):
        raise UserError("Only one output can go to stdout.")
    reader = Reader(Store(args.lake))
    found = _last(reader, args.last, args.words) if args.last else map(reader.find, args.words or ["latest"])
    runs = list({run.id: run for run in found}.values())
    if len(runs) > 1:
        return _several(reader, runs, args)
    if args.cases or args.across_gpus:
        raise UserError("--cases and --across-gpus need two runs or more.")
    return _one(reader, runs[0], args)


def _last(reader: Reader, count: int, filters: list[str]) -> list[Run]:
    """Finds the latest sweeps that pass the filters, and returns them oldest first."""
    if named := [word for word in filters if ":" not in word]:
        raise UserError(f"--last takes only filters, such as @branch:main, and '{named[0]}' is not one.")
    name = RunName(LATEST, RunName.of_filters(filters).filters)
    reader.find(str(name))  # It says why, if there is none.
    return list(itertools.islice(filter(name.admits, reader.sweeps()), count))[::-1]


def _several(reader: Reader, runs: list[Run], args: argparse.Namespace) -> Exit:
    found = build_leaderboard(reader, runs, args.across_gpus)
    if args.html:
        from orchestrator.analysis.export.html import leaderboard_page

        write_output(args.html, leaderboard_page(reader, found))
    if args.json:
        show_json(leaderboard.as_data(found))
    elif args.csv:
        leaderboard.show_as_csv(found)
    elif args.html != "-":
        leaderboard.show(found, args.cases)
    return max(_state(reader, summary) for summary in found.summaries.values())


def _one(reader: Reader, run: Run, args: argparse.Namespace) -> Exit:
    summary, impact = summarise(reader, run), model_impact(reader, run)
    if args.html:
        from orchestrator.analysis.export.html import report_page

        write_output(args.html, report_page(reader, summary, impact))
    if args.json:
        show_json(_as_data(summary, impact) | {"gpus": [asdict(gpu) for gpu in measure_gpus(reader, run)]})
    elif args.csv:
        headers = ["op", *summary.total]
        show_csv(headers, ([row[name] for name in headers] for row in summary.operators))
    elif args.html != "-":
        _show(summary, impact, measure_gpus(reader, run), reader.store)
    return _state(reader, summary)


def _state(reader: Reader, summary: Summary) -> Exit:
    run = summary.run
    if summary.exit_code is not Exit.INCOMPLETE:
        return Exit.CLEAN  # a report on failures is not itself a failure
    cause = "has lost parts" if summary.state == "complete" else f"is unfinished ({summary.state})"
    cure = "" if summary.state == "running" else f" {how_to_finish(run.id, reader.store)}"
    log.warning(f"Run {run.id} {cause}: it has {summary.total['cases']:,} of {run.planned:,} cases.{cure}")
    return Exit.INCOMPLETE


def _as_data(summary: Summary, impact: ModelImpact) -> dict[str, Any]:
    run = summary.run
    about = {name: run.start[name] for name in ("run_id", "backend", "backend_digest", "gpu_name", "suite")}
    figures = ("state", "total", "scores", "families", "operators", "failures", "not_measured", "flags", "with_ranks")
    about |= {"tags": run.tags, "measured": what_was_measured(summary), "caveats": summary.caveats}
    return about | {name: getattr(summary, name) for name in figures} | asdict(impact)


def _show(summary: Summary, impact: ModelImpact, gpus: list[GpuSpeed], store: Store) -> None:
    say(what_was_measured(summary))
    say()
    speedups = speedup_columns(summary.has_call_times)
    if len(summary.families) > 1:
        rows = []
        for row in summary.families:
            counts = f"{row['cases']:,}", share(row["coverage"]), share(row["pass_rate"])
            speeds = (times(row[key]) for key in speedups.values())
            rows.append((row["family"], *counts, *speeds, of_roofline(row["roofline"], row["above_roofline"])))
        show_table(["family", "cases", "coverage", "pass rate", *speedups, "of roofline"], rows)
        if summary.roofline_note:
            say(summary.roofline_note, "dim")
        say()
    _show_gpus(gpus)
    _show_models(impact)
    _show_advice(impact)
    summary_view.show(summary, store, just_ended=False)
    total, scores = summary.total, summary.scores
    if total["coverage"]:
        say(f"Coverage {share(total['coverage'])}, pass rate {share(total['pass_rate'])}.")
        speed = [f"performance {scores['performance']:.2f}"] if scores["performance"] else []
        speed += [f"perf@{p} {score:.2f}" for p, score in scores["perf_at"].items()]
        listed = ", ".join([f"correctness {scores['correctness']:.2f}", *speed])
        say(f"BackendBench's scores: {listed}.")
        say("They weigh covered operators equally. Unlike there, one that fails is left out of performance.", "dim")


def _show_gpus(gpus: list[GpuSpeed]) -> None:
    """Slow GPUs come first. One GPU alone needs no table."""
    measured = [gpu for gpu in gpus if gpu.against_pool or gpu.against_past]
    if len(measured) > 1:
        rows: list[tuple[Any, ...]] = []
        for gpu in measured[:_MAX_GPUS]:
            changes = gpu.as_changes()
            figures = percent(changes["against_pool"]), percent(changes["against_past"])
            rows.append((gpu.uuid, gpu.host, *figures, ("slow" if gpu.slow else "", "red")))
        if len(measured) > _MAX_GPUS:
            rows.append((f"... {len(measured) - _MAX_GPUS} more, in --json",))
        show_table(["GPU", "host", "time against the others", "against its past", ""], rows, (0, 1))
    for warning in warnings(gpus):
        say(warning, "yellow")
    if len(measured) > 1 or warnings(gpus):
        say()


def _from_python(model: ModelFigures) -> str:
    """Writes a model's speedup from Python, with its range where the host's pace matters."""
    low, high = sorted((model.on_slow_host or 0.0, model.on_quick_host or 0.0))
    return times(model.from_python) + (f" ({low:.2f} to {high:.2f})" if high > 1.03 * low else "")


def _show_models(impact: ModelImpact) -> None:
    models = impact.forecasts
    figures = {"from Python": "from_python", "in a CUDA graph": "in_graph"}
    figures = {title: name for title, name in figures.items() if any(getattr(one, name) for one in models)}
    rows: list[tuple[Any, ...]] = []
    for one in models:
        forecasts = (_from_python(one) if name == "from_python" else times(one.in_graph) for name in figures.values())
        failing = f"{one.failed:,} failing" if one.failed else ""
        rows.append((one.model, amount(one.eager_ms), share(one.covered), *forecasts, (failing, "red")))
    if len(rows) > _MAX_MODELS:
        rows[_MAX_MODELS // 2 : -_MAX_MODELS // 2] = [(f"... {len(rows) - _MAX_MODELS} more, in --json",)]
    if rows:
        show_table(["model", "eager ms", "covered", *figures, ""], rows)
        say(FORECAST, "dim")
    for gap in impact.model_gaps:
        _show_gap(gap)
    if impact.models:
        say()


def _show_advice(impact: ModelImpact) -> None:
    kernels, slow = impact.ranked_kernels[:_MAX_ADVICE], impact.furthest_from_roofline[:_MAX_ADVICE]
    if kernels:
        rows = []
        for one in kernels:
            name = short_op(one.op) + (f" ({one.failed:,} failing)" if one.failed else "")
            figures = amount(one.eager_ms), share(one.share), amount(one.saving_ms) or "unknown"
            rows.append((name, f"{one.calls:,}", one.models or "", *figures))
        show_table(["kernel to write next", "calls", "models", "eager ms", "of eager time", "could save, ms"], rows)
        if all(one.saving_ms is None for one in kernels):
            say(BY_EAGER_TIME, "dim")
    if impact.unranked:
        _show_gap(impact.unranked)
    if kernels or impact.unranked:
        say()
    if slow:
        cells = [(short_op(one.op), f"{one.calls:,}", *map(amount, (one.candidate_ms, one.saving_ms))) for one in slow]
        show_table(["furthest from the roofline", "calls", "takes, ms", "could save, ms"], cells)
    has_savings = slow or any(one.saving_ms for one in kernels)
    notes = list(filter(None, [SAVING if has_savings else None, impact.credit]))
    for note in notes:
        say(note, "dim")
    if notes:
        say()


def _show_gap(gap: MissingFigure) -> None:
    say(gap.reason)
    if gap.command:
        say(f"  To supply the rest: {gap.command}")
