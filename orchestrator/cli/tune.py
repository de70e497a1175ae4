"""`tune`: find the best launch settings for each case, and write a table of them."""

import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from orchestrator.analysis.formatting import amount, case_args, counted, short_args, short_op, spell_setting, times
from orchestrator.backends.loading.tuning.lookup import plain
from orchestrator.backends.loading.tuning.table import SUFFIXES, table_text
from orchestrator.cli import composition, terminal, variants
from orchestrator.cli.arguments import Parser, write_output
from orchestrator.cli.preparing import prepare
from orchestrator.cli.progress import Display
from orchestrator.errors import Exit, UserError
from orchestrator.records import FAILURES, Flag, Stage, Status
from orchestrator.scheduling.search import CaseSearch, key_of
from orchestrator.workflows.session import Session
from orchestrator.workflows.tune import Tuning

log = logging.getLogger(__name__)

_EPILOG = """Without tune.space.*, it tries a kernel's own @triton.autotune configs, or the built-in kernels' tiles.
Each trial is stored as it ends. Run the command again to resume. See docs/tune.md.

examples:
  python -m orchestrator tune --out tuned.py backend=directory backend.path=kernels tune.space.block=256,512,1024
  python -m orchestrator tune --out tuned.json operators=matmul tune.budget_s=600
"""
_REFUSED = {
    "resume": "To resume, run the same command again.",
    "baseline": "A sweep with backend.tuned=FILE takes one.",
    "backend.tuned": "That is for a sweep, and --out names the file to write.",
    "operators.changed_since": "It reuses the lake's trials of the same code by itself.",
}
_SHOWN_CASES, _SHOWN_FAILURES, _SHOWN_CHARACTERS = 40, 5, 200


def main(argv: list[str]) -> Exit:
    parser = Parser("tune", "Find the fastest correct launch settings for each case.", _EPILOG)
    parser.add_overrides()
    parser.add_argument("--out", metavar="FILE", help="write the settings, as FILE.py or FILE.json")
    parser.add_argument("--html", metavar="FILE", help="also write a page that plots time against each parameter")
    parser.add_formats(csv=False)
    args = parser.parse_intermixed_args(argv)
    if args.out is not None and Path(args.out).suffix not in SUFFIXES:
        raise UserError(f"--out {args.out} must end in {' or '.join(SUFFIXES)}.")
    if refused := sorted(_REFUSED.keys() & map(composition.key_of, args.overrides)):
        raise UserError(f"tune does not take {refused[0]}. {_REFUSED[refused[0]]}")
    own = [word for word in args.overrides if composition.key_of(word).startswith("tune.")]
    config = composition.tune_config(own)
    (overrides,) = composition.expand([word for word in args.overrides if word not in own], multirun=False)
    request = variants.one_run(prepare(overrides, args.config_dir), "tune")
    if root := request.code.origins.get("kernels"):
        variants.require_known(root, {name: values[0] for name, values in config.space.items()}, "tune.space")
    if not request.config.measure.timing:
        raise UserError("tune has to time kernels, so it does not take measure=check or measure.timing=false.")
    with Session.open(Display()) as session:
        tuning = Tuning(session, request, config)
        tuning.run()
        return _report(tuning, args.out, args.html, args.json)  # Before Ray is shut down, which can go wrong.


def _report(tuning: Tuning, out: str | None, html: str | None, as_json: bool) -> Exit:
    cases, table = tuning.search.cases, tuning.table()
    rows, failures = list(map(_outcome, cases)), _failures(cases)
    tuned = sum(bool(row["best"]) for row in rows)
    configs = sum(len(one["configs"]) for one in table["operators"].values())
    headline = f"Tuned {tuned:,} of {counted(len(rows), 'case')} on {table['gpu_name'] or 'a CPU'}, with "
    headline += f"{counted(sum(row['screened'] for row in rows), 'trial')}. They share {counted(configs, 'config')}."
    if any(Flag.INTERPRETED in row["flags"] for row in rows):
        log.warning("These are times in Triton's interpreter, which say nothing of a GPU's.")
    if as_json:
        terminal.show_json(
            {"run_id": tuning.run_id, "gpu_name": table["gpu_name"], "cases": rows, "failures": failures}
        )
    else:
        _show(rows, failures, headline)
    if out and tuned:
        write_output(out, table_text(table, Path(out).suffix))
    if html:
        from orchestrator.analysis.export.html.tuning import tuning_page

        write_output(html, tuning_page(headline, cases, rows, failures))
    return Exit.FAILED if any(row["status"] in FAILURES for row in rows) else Exit.CLEAN if tuned else Exit.NOTHING


def _outcome(search: CaseSearch) -> dict[str, Any]:
    """A winner's figures are those of its second measurement. A case with none has its most advanced trial's status."""
    case, best, space = search.case, search.best, search.space
    tried = [row for stage in reversed(Stage) for row in search.rows[stage].values() if row]
    row = search.rows[Stage.CONFIRM][best] if best else next((one for one in tried if one.reason), None)
    time_us = search.time_us(Stage.CONFIRM, best) if best else None
    default_us = search.time_us(Stage.CHECK, key_of(space.default)) if space and space.default else None
    if space and default_us and best == key_of(space.default or {}):
        default_us = time_us
    return {
        "case_id": case.id,
        "op": case.op,
        "args": case.args,
        "status": row.status if row else Status.SKIPPED,
        "reason": row.reason if row else "tune.budget_s ran out before this case",
        "flags": row.flags if row else [],
        "screened": len(search.rows[Stage.SCREEN]),
        "best": best and plain(json.loads(best)),
        "candidate_us": time_us,
        "speedup": row.speedup if row else None,
        "gain": default_us / time_us if default_us and time_us else None,
        "shipped": search.shipped and plain(json.loads(search.shipped)),
    }


def _failures(cases: list[CaseSearch]) -> list[dict[str, Any]]:
    """Each setting that failed, with its first reason. Wrong results come first."""
    found: dict[tuple[str, str, str], dict[str, Any]] = {}
    for search in cases:
        for key, row in (item for stage in Stage if stage is not Stage.LIST for item in search.rows[stage].items()):
            if row and row.status in FAILURES:
                first = {"op": row.case.op, "setting": plain(json.loads(key)), "status": row.status, "cases": 0}
                found.setdefault((row.case.op, key, row.status), first | {"reason": row.reason})["cases"] += 1
    return sorted(found.values(), key=lambda one: (one["status"] != Status.INCORRECT, one["status"] == Status.ERROR))


def _show(rows: list[dict[str, Any]], failures: list[dict[str, Any]], headline: str) -> None:
    won = [row for row in rows if row["best"]]
    lines = [
        [
            f"{short_op(row['op'])} {short_args(case_args(row['op'], row['args']))}",
            spell_setting(row["best"]),
            amount(row["candidate_us"]),
            times(row["speedup"]),
            times(row["gain"]),
        ]
        for row in won[:_SHOWN_CASES]
    ]
    if lines:
        terminal.show_table(["case", "best", "µs", "over eager", "over default"], lines, text_columns=(0, 1))
    for one in failures[:_SHOWN_FAILURES]:
        what = f"{short_op(one['op'])} with {spell_setting(one['setting'])}"
        terminal.say(f"{what}: {one['status']} on {counted(one['cases'], 'case')}: {one['reason'][:_SHOWN_CHARACTERS]}")
    if len(won) > _SHOWN_CASES or len(failures) > _SHOWN_FAILURES:
        terminal.say(f"--json and --html have every case, and all {len(failures):,} failed settings.")
    untuned = Counter((row["status"], row["reason"][:_SHOWN_CHARACTERS]) for row in rows if not row["best"])
    for (status, reason), count in untuned.most_common(_SHOWN_FAILURES):
        terminal.say(f"Not tuned, {counted(count, 'case')}: {status}: {reason}", "yellow")
    terminal.say(headline, "bold")
