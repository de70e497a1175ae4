"""`baseline=`: choose what a sweep is judged against, judge it, and measure its suspects again."""

import contextlib
import gc
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.analysis.formatting import counted
from orchestrator.analysis.regression import accepted, levels
from orchestrator.analysis.regression.compare import Baseline, Comparison, comparer
from orchestrator.analysis.regression.gpus import measure_gpus, results_on, to_blame
from orchestrator.analysis.regression.judging import Judgement, RunJudge
from orchestrator.analysis.regression.verdicts import Pairing
from orchestrator.backends.loading.source_bundle import backend_name
from orchestrator.config import MeasureConfig
from orchestrator.errors import Exit, UserError
from orchestrator.lake import lookup
from orchestrator.lake.levels import read_acceptances, write_levels
from orchestrator.lake.lookup import Needs
from orchestrator.lake.names import ACCEPTED, RunName
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Conditions, Run
from orchestrator.records import Case, Status
from orchestrator.scheduling.order_triage import EarlierFailure
from orchestrator.suites import SweepPlan
from orchestrator.workflows.session import Session
from orchestrator.workflows.sweep import SweepRequest

log = logging.getLogger(__name__)


def with_baseline(request: SweepRequest) -> SweepRequest:
    """Check the baseline's name before anything runs, and arrange for `latest` to become a run's id."""
    text = request.config.baseline
    if text == "":
        log.warning("baseline= is empty, so this run is not compared with anything.")
    if not text or request.parent_id:
        return request
    name = RunName.parse(text)
    reader, measure = Reader(request.store), request.config.measure
    if measure.timing and measure.cache == measure.timer == "auto":
        modes = lookup.baseline_modes(reader, name, _needs(request, None), request.config.tags.get("branch") or None)
        request = replace(request, cache_by_gpu=modes)
    if name.word == ACCEPTED:
        return request
    if not name.relative:
        base_id = reader.find(text).id
        if request.resumed and base_id == request.resumed.id:
            raise UserError(f"Run {base_id} cannot be its own baseline.")
        return replace(request, choose_baseline=lambda _: base_id)
    # This reader lists the lake now, so the jobs of one --multirun are never each other's baselines.
    if not lookup.baseline_for(reader, name, _needs(request, None)):
        log.warning("No run can serve as baseline=%s yet. This one will be stored, and exit 4.", name)

    def choose(conditions: Conditions) -> str:
        found = lookup.baseline_for(reader, name, _needs(request, conditions))
        return found.id if found else text

    return replace(request, choose_baseline=choose)


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Judging makes hundreds of thousands of small objects, and collecting at the usual rate only slows it."""
    usual = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_seldom_collecting()
def judge(session: Session, request: SweepRequest, run: Run) -> Comparison | None:
    """Compare a complete sweep with its baseline. None if it has none yet."""
    reader, name = Reader(request.store), RunName.parse(request.config.baseline or "")
    if name.word == ACCEPTED:
        return _judge_by_levels(session, request, run, accepted.levels_for(reader, name, run, judging=True))
    base = _chosen(reader, request, name, run)
    return confirmed(session, request, base, run) if base else None


def confirmed(
    session: Session, request: SweepRequest, base: Run | Baseline, run: Run, gains: bool = False
) -> Comparison:
    """A comparison that raises an alarm only for what fresh workers find too. With `gains`, they confirm those also."""
    reader = Reader(request.store)
    comparison = comparer(reader, base, run)
    found = comparison(reader)
    if not (suspects := found.worth_measuring_again(gains)):
        return found
    session.display.tell(f"Measuring {counted(len(suspects), 'suspect')} again")
    measure = replace(closer(request.config.measure), cache=run.conditions.cache or request.config.measure.cache)
    config = replace(request.config, resume=None, baseline=run.config["baseline"], measure=measure)
    second = replace(narrowed(request, suspects), config=config, resumed=None, parent_id=run.id, choose_baseline=None)
    failures = _failures_to_replay(reader, request, run, suspects)
    second = replace(second, slow_gpus=to_blame(found.gpus), earlier_failures=failures)
    try:
        why = "" if session.sweep(second).code is Exit.CLEAN else "the run was stopped."
    except UserError as error:
        why = str(error)
    found = comparison(Reader(request.store))
    if why and not found.unfinished and found.worth_measuring_again(gains):
        return replace(found, unfinished=True, notes=[*found.notes, f"The suspects were not measured again: {why}"])
    return found


def _failures_to_replay(reader: Reader, request: SweepRequest, run: Run, suspects: set[str]) -> list[EarlierFailure]:
    """The suspects that were wrong or raised, each with the cases that its worker had run."""
    columns = ["case_id", "status", "reason", "worker", "measured_at"]
    rows = reader.read("measurements", [run.id], columns).sort_by("measured_at").drop_columns("measured_at")
    cases = {case.id: case for case in request.plan.cases}
    failures, ran = [], defaultdict[int | None, list[Case]](list)
    for case_id, status, reason, worker in zip(*rows.to_pydict().values(), strict=True):
        if case_id in suspects and status in (Status.INCORRECT, Status.ERROR):
            failures.append(EarlierFailure(cases[case_id], Status(status), reason, ran[worker], len(ran[worker])))
        if status in (Status.PASSED, Status.INCORRECT, Status.ERROR) and case_id in cases:
            ran[worker].append(cases[case_id])
    return failures


def closer(usual: MeasureConfig) -> MeasureConfig:
    """The settings of a second measurement."""
    return replace(
        usual, min_samples=3 * usual.min_samples, max_samples=3 * usual.max_samples, budget_ms=5 * usual.budget_ms
    )


def narrowed(request: SweepRequest, case_ids: set[str]) -> SweepRequest:
    return replace(request, plan=SweepPlan.of([row for row in request.plan.rows if row.case_id in case_ids]))


def _needs(request: SweepRequest, conditions: Conditions | None) -> Needs:
    config, case_ids = request.config, frozenset(case.id for case in request.plan.cases)
    timed = config.worker_measure.timing
    return Needs(backend_name(config.backend), case_ids, timed, conditions, before=request.resumed)


def _chosen(reader: Reader, request: SweepRequest, name: RunName, run: Run) -> Run | None:
    chosen = request.choose_baseline(run.conditions) if request.choose_baseline else name.word
    return reader.get(chosen) if name.relative else reader.find(chosen)


def _judge_by_levels(
    session: Session, request: SweepRequest, run: Run, held: accepted.LevelsForRun
) -> Comparison | None:
    found = confirmed(session, request, held.baseline, run, gains=held.own) if held.baseline else None
    if held.own and not (found and found.unfinished):
        reader = Reader(request.store)
        _store_levels(reader, run, held, found.judgement if found else _first_judgement(reader, run))
    return found


def _first_judgement(reader: Reader, run: Run) -> Judgement:
    return RunJudge({}, results_on(measure_gpus(reader, run), reader, [run]), Pairing(None, True)).judgement({})


def _store_levels(reader: Reader, run: Run, held: accepted.LevelsForRun, judgement: Judgement) -> None:
    if reader.has("levels", run):  # it has been judged before
        return
    superseded = {one.accepted_at for one in read_acceptances(reader) if one.supersedes(run)}
    levels.advance(held.levels, judgement, run, superseded)
    based_on = held.based_on | {one.id for one in (run, *lookup.second_measurements(reader, run))}
    try:
        write_levels(reader.store, run, held.levels, based_on)
    except OSError as error:
        log.warning("Cannot store the levels in %s: %s. The next run works them out again.", reader.store.shown, error)
