"""Records that a run's results, or some of them, are the new normal."""

from datetime import UTC, date, datetime, timedelta

from orchestrator.config import OperatorsConfig
from orchestrator.errors import UserError
from orchestrator.lake.levels import Acceptance, read_acceptances, write_acceptance
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import CaseResult
from orchestrator.lake.runs import Run
from orchestrator.lake.store import redact
from orchestrator.suites import selection


def accept(
    reader: Reader, run: Run, operators: OperatorsConfig, reason: str, until: date | None
) -> tuple[Acceptance, list[CaseResult]]:
    """Returns what was stored, and the results that it covers."""
    now = datetime.now(UTC)
    if not reason.strip():
        raise UserError("--reason is empty. Say why, for whoever wonders later.")
    if until and until < now.date():
        raise UserError(f"--until {until} has already passed, so it would accept nothing.")
    if run.parent_id:
        raise UserError(f"Run {run.id} only measured the suspects of {run.parent_id} again. Accept that run.")
    results = reader.results([run])
    if not run.complete or len(results) < run.planned:
        raise UserError(f"Run {run.id} is unfinished, with {len(results):,} of {run.planned:,} cases. Resume it first.")
    case_ids = None
    if operators != OperatorsConfig():
        rows = selection.by_case(selection.by_name(reader.plan(run), operators), operators)
        case_ids = sorted({row.case_id for row in rows})
    # The last acceptance made has to win, even if an earlier one came from a clock that is ahead.
    when = max([now, *(one.accepted_at + timedelta(microseconds=1) for one in read_acceptances(reader))])
    reason = redact(reason.encode(errors="replace").decode())
    acceptance = Acceptance(run.id, when, reason, until, case_ids, sorted(reader.run_ids()))
    try:
        write_acceptance(reader.store, acceptance)
    except OSError as error:
        raise UserError(f"Cannot write to the lake at {reader.store.shown}: {error.strerror or error}.") from None
    return acceptance, [results[case_id] for case_id in case_ids or results]
