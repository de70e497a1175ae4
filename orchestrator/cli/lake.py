"""`lake compact` and `lake prune`: upkeep."""

import argparse
import contextlib
import re
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, date, datetime, time, timedelta

from orchestrator.analysis.formatting import counted
from orchestrator.analysis.regression.retention import BASELINE_REASONS, PruneDecision, choose
from orchestrator.cli.arguments import Parser, ReadingParser
from orchestrator.cli.terminal import complain, say, show_json, show_records, show_table
from orchestrator.errors import Exit, UserError
from orchestrator.lake.compaction import compact
from orchestrator.lake.lease import upkeep_lease
from orchestrator.lake.names import RunName
from orchestrator.lake.pruning import remove_runs
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store

_EXAMPLES = """examples:
  python -m orchestrator lake compact
  python -m orchestrator lake prune --older-than 30d --keep @branch:main
  python -m orchestrator lake prune @branch:pr-12 --delete
"""
_PRUNE = """List the runs that meet every condition given and, with --delete, remove them. It keeps those that are being
written, and those that baseline=accepted rests on."""
_FILTER = re.compile(r"@|[\w.-]+:")  # how a filter begins, and a run's name does not
_FIELDS = ["run_id", "started_at", "backend", "gpu_name", "parent_run_id", "tags", "action", "kept_because"]


def main(argv: list[str]) -> Exit:
    parser = Parser("lake", "Merge a lake's files, or remove old runs. Each action has its own --help.", _EXAMPLES)
    parser.add_argument("action", choices=["compact", "prune"])
    action = parser.parse_args(argv[:1]).action
    return _compact(argv[1:]) if action == "compact" else _prune(argv[1:])


def _compact(argv: list[str]) -> Exit:
    args = ReadingParser("lake compact", "Merge each complete run into one file for each table.").read(argv, at_most=0)
    done = compact(Store(args.lake))
    for problem in done.problems:
        complain(UserError(problem))
    if args.json:
        show_json(asdict(done))
    else:
        parts = f"{done.parts_before:,} parts are now {done.parts_after:,}"
        merged = f"Compacted {counted(len(done.runs), 'run')}: {parts}." if done.runs else "Nothing was compacted."
        say(merged + (f" Left {counted(len(done.unfinished), 'unfinished run')} alone." if done.unfinished else ""))
    return Exit.USAGE if done.problems else Exit.CLEAN


def _prune(argv: list[str]) -> Exit:
    parser = ReadingParser("lake prune", _PRUNE, "RUN @KEY:VALUE", csv=True)
    parser.add_argument("--older-than", type=_cutoff, metavar="AGE", help="such as 90d, 12w, or a date in UTC")
    parser.add_argument("--keep", action="append", default=[], metavar="@KEY:VALUE", help="but not these; repeatable")
    parser.add_argument("--baselines-too", action="store_true", help="even those that baseline=accepted rests on")
    parser.add_argument("--delete", action="store_true", help="remove them; without this, only list them")
    args = parser.read(argv)
    store = Store(args.lake)
    reader = Reader(store)
    if not reader.catalog.prune_is_unfinished:
        reader.require_runs()
    unwanted, left_over = _unwanted(reader, args), len(reader.catalog.pruned)
    with upkeep_lease(store) if args.delete else contextlib.nullcontext() as lease:
        choices = choose(store, unwanted, not args.baselines_too)
        _show(choices, args)
        if lease:
            remove_runs(store, [choice.run.id for choice in choices if not choice.kept_because], lease)
    if not (args.json or args.csv):
        say(_closing(choices, args.delete, left_over), "bold")
    return Exit.CLEAN


def _cutoff(text: str) -> datetime:
    try:
        if age := re.fullmatch(r"(\d+)([dw])", text):
            return datetime.now(UTC) - timedelta(days=int(age[1]) * (7 if age[2] == "w" else 1))
        return datetime.combine(date.fromisoformat(text), time(), UTC)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not an age such as 90d or 12w, or a date such as 2027-01-31"
        ) from None


def _unwanted(reader: Reader, args: argparse.Namespace) -> Callable[[Run], bool]:
    if not (args.words or args.older_than or reader.catalog.prune_is_unfinished):
        raise UserError("Say which runs to prune: --older-than 90d, a filter such as @branch:pr-12, or their ids.")
    # Here `latest@branch:main` is one run, as it is everywhere else, and never all the runs of that branch.
    conditions = [word for word in args.words if _FILTER.match(word)]
    filters = RunName.of_filters(conditions)
    named = {_id_to_prune(reader, word) for word in args.words if word not in conditions}
    spared = [_spared(reader, word) for word in args.keep]

    def unwanted(run: Run) -> bool:
        old_enough = not args.older_than or run.started_at < args.older_than
        wanted = any(admits(run) for admits in spared) or bool(named and run.id not in named)
        return bool(args.words or args.older_than) and old_enough and filters.admits(run) and not wanted

    return unwanted


def _id_to_prune(reader: Reader, name: str) -> str:
    """The id that a name means. A command that was killed and is run again can name a run that is already gone."""
    if reader.catalog.prune_is_unfinished:
        if RunName.parse(name).relative:
            raise UserError(
                f"An earlier prune is unfinished, so '{name}' may no longer be the run that it was. "
                "Finish that with `lake prune --delete` alone, or name the run by its id."
            )
        if not any(run_id.startswith(name) for run_id in reader.run_ids()):
            return name
    return _sweep_named(reader, name).id


def _sweep_named(reader: Reader, name: str) -> Run:
    if not name:  # An empty variable in a script must not name the only run, as the empty prefix would.
        raise UserError("A run's name is empty.")
    run = reader.find(name)
    if run.parent_id and reader.get(run.parent_id):
        raise UserError(
            f"Run {run.id} measured the suspects of {run.parent_id} again, and goes or stays with that run."
        )
    return run


def _spared(reader: Reader, word: str) -> Callable[[Run], bool]:
    """Makes the test for one --keep. It has to fit some run, or a typo would delete what it was meant to save."""
    if not _FILTER.match(word):
        run_id = _sweep_named(reader, word).id
        return lambda run: run.id == run_id
    filters = RunName.of_filters([word])
    if not any(map(filters.admits, reader.newest_first())):
        raise UserError(f"--keep {word} fits no run of the lake at {reader.store.shown}.")
    return filters.admits


def _show(choices: list[PruneDecision], args: argparse.Namespace) -> None:
    rows = [
        [run.id, run.started_at, run.backend, run.gpu_name, run.parent_id, run.tags, "keep" if why else "remove", why]
        for run, why in ((choice.run, choice.kept_because) for choice in choices)
    ]
    if args.json or args.csv:
        show_records([dict(zip(_FIELDS, row, strict=True)) for row in rows], args.json, _FIELDS)
    elif choices:
        show_table(["run", "backend", "device", "tags", "action"], map(_cells, choices), range(5))


def _cells(choice: PruneDecision) -> list[object]:
    run, why = choice.run, choice.kept_because
    tags = f"suspects of {run.parent_id}" if run.parent_id else " ".join(map("=".join, run.tags.items()))
    return [run.id, run.backend, run.gpu_name or "CPU", tags, (f"keep: {why}", "") if why else ("remove", "red")]


def _closing(choices: list[PruneDecision], deleted: bool, left_over: int) -> str:
    kept = sum(bool(choice.kept_because) for choice in choices)
    going = counted(len(choices) - kept, "run")
    if not choices:
        sentences = ["No run meets the conditions."]
    elif deleted:
        sentences = [f"Removed {going}, and kept {kept:,}."]
    else:
        sentences = [f"Nothing was deleted. --delete would remove {going}, and keep {kept:,}."]
    if any(choice.kept_because in BASELINE_REASONS for choice in choices):
        sentences.append("To remove what baseline=accepted rests on as well, add --baselines-too.")
    if left_over:
        files = f"the files that an earlier prune left of {counted(left_over, 'run')}"
        sentences.append(f"Deleted {files}." if deleted else f"--delete also deletes {files}.")
    return " ".join(sentences)
