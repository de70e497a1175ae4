"""Finds the commit of a kernel repository that slowed or broke some cases."""

import contextlib
import importlib
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.analysis.formatting import counted
from orchestrator.analysis.regression import symptoms
from orchestrator.analysis.regression.compare import CaseChange, Comparison
from orchestrator.analysis.regression.symptoms import State, Symptom
from orchestrator.backends.loading.import_hooks import on_sys_path
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.errors import Exit, UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import Results
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store
from orchestrator.workflows import baselines
from orchestrator.workflows.checkout import Checkout, Commit
from orchestrator.workflows.session import Session
from orchestrator.workflows.sweep import SweepRequest

_MAX_VOTES = 3  # on one commit


class CannotRun(UserError):
    """A commit has no kernels, or no worker can load them."""


@dataclass(frozen=True)
class TestedCommit:
    commit: Commit
    state: State
    why: str | None  # it was skipped


@dataclass(frozen=True)
class Bisection:
    candidates: list[Commit]  # one, unless commits just before it cannot run
    explained: list[CaseChange]  # the suspects that are bad there, as they are at BAD
    unexplained: list[CaseChange]  # those that went bad later
    tested: list[TestedCommit]


def bisect(session: Session, request: SweepRequest, good: str, bad: str) -> Bisection:
    """Finds the first bad commit. Its runs go to a lake of their own, so that none becomes a baseline."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-bisect-") as folder:
        Path(folder, "clone").mkdir()
        checkout = Checkout(_kernels(request), Path(folder, "clone"))
        ends = checkout.resolve(good), checkout.resolve(bad)
        if not checkout.is_ancestor(*ends):
            raise UserError(f"GOOD ({good}) must be an ancestor of BAD ({bad}), and not the same commit.")
        tester = _Tester(session, replace(request, store=Store(f"{folder}/lake")), checkout)
        comparison = tester.confirm_ends(*ends)
        candidates = search(checkout, *ends, tester.test)
        explained = tester.symptoms_at(candidates[-1])
        return Bisection(
            [checkout.describe(commit) for commit in candidates],
            [case for case in comparison.alarms if (case.op, case.verdict == "slower") in explained],
            [case for case in comparison.alarms if (case.op, case.verdict == "slower") not in explained],
            tester.tested,
        )


def search(checkout: Checkout, good: str, bad: str, test: Callable[[str], State]) -> list[str]:
    """The commits that may be the first bad one; the last of them is bad.

    The answer stands once the commits on both sides of it have been found the same twice. If one turns out otherwise,
    the search goes on from there, so a single disturbed measurement cannot blame the wrong commit.
    """
    votes: dict[str, list[State]] = defaultdict(list, {good: [State.GOOD] * 2, bad: [State.BAD] * 2})

    def state(commit: str) -> State:
        if not votes[commit]:
            votes[commit].append(test(commit))
        return Counter(votes[commit]).most_common(1)[0][0]

    while True:
        goods, first_bad = [good], bad
        while commit := next((one for one in checkout.between(goods, first_bad) if state(one) != State.SKIPPED), None):
            goods, first_bad = ([*goods, commit], first_bad) if state(commit) is State.GOOD else (goods, commit)
        candidates = [*checkout.between(goods, first_bad), first_bad]
        edge = [first_bad, *(parent for one in candidates for parent in checkout.parents(one) if parent in goods)]
        doubtful = next((one for one in edge if votes[one].count(state(one)) < 2), None)
        if not doubtful:
            return candidates
        if len(votes[doubtful]) == _MAX_VOTES:
            raise UserError(
                f"Commit {doubtful[:12]} gives another result each time, so none can be blamed.", Exit.NOTHING
            )
        votes[doubtful].append(test(doubtful))


def _kernels(request: SweepRequest) -> Path:
    origins, top = request.code.origins, str(request.config.backend["_target_"]).partition(".")[0]
    for name in ("kernels", f"modules/{top}", f"modules/{top}.py"):
        if name in origins:
            return origins[name]
    raise UserError(
        "bisect needs kernels in a git repository: backend=directory backend.path=FOLDER, or a backend._target_ "
        "that is not installed."
    )


class _Tester:
    """Sweeps one commit at a time."""

    def __init__(self, session: Session, request: SweepRequest, checkout: Checkout) -> None:
        self._session, self._request, self._checkout = session, request, checkout
        self._symptoms: list[Symptom] = []
        self._bad_at: dict[str, list[Symptom]] = {}
        self.tested: list[TestedCommit] = []

    def confirm_ends(self, good: str, bad: str) -> Comparison:
        """Finds the suspects, and narrows later sweeps to them."""
        comparison = self._compare(good, bad)
        self._symptoms = symptoms.symptoms(comparison.judgement)
        self._narrow()
        again = self._results(good)
        self._symptoms = [symptom for symptom in self._symptoms if symptom.state_in(again) is State.GOOD]
        if not self._symptoms:
            raise UserError("GOOD is not good: measured again, it is as slow or as broken as BAD.", Exit.NOTHING)
        self._narrow()
        self._bad_at[bad] = self._symptoms
        self._record(good, State.GOOD)
        self._record(bad, State.BAD)
        return comparison

    def test(self, commit: str) -> State:
        try:
            results = self._results(commit)
        except CannotRun as error:
            return self._record(commit, State.SKIPPED, str(error))
        state = symptoms.state_of(self._symptoms, results)
        if state is State.BAD:
            self._bad_at[commit] = [symptom for symptom in self._symptoms if symptom.state_in(results) is State.BAD]
        why = next((f"{found.status}: {found.reason}" for found in results.values() if not found.passed), "not timed")
        return self._record(commit, state, why if state is State.SKIPPED else None)

    def symptoms_at(self, commit: str) -> set[tuple[str, bool]]:
        """Each operator, and whether its cases are slower there rather than broken."""
        return {(symptom.op, symptom.slower) for symptom in self._bad_at[commit]}

    def _compare(self, good: str, bad: str) -> Comparison:
        end = "GOOD is not good"
        try:
            good_run = self._sweep(self._at(good))
            results = Reader(self._request.store).results([good_run]).values()
            if not any(result.passed for result in results):
                first = next(iter(results))
                raise CannotRun(f"no case passes there, such as {first.status}: {first.reason}")
            end = "BAD cannot run"
            at_bad = self._at(bad)
            bad_run = self._sweep(at_bad)
        except CannotRun as error:
            raise UserError(f"{end}: {error}", Exit.NOTHING) from None
        comparison = baselines.confirmed(self._session, at_bad, good_run, bad_run)
        self._require_finished(not comparison.unfinished)
        if not comparison.alarms:
            raise UserError(f"BAD is no worse than GOOD in these cases. {comparison.headline}", Exit.NOTHING)
        self._session.display.tell(f"BAD is worse than GOOD in {counted(len(comparison.alarms), 'case')}.")
        return comparison

    def _narrow(self) -> None:
        if any(case.fails_only_after_others for found in self._symptoms for case in found.cases.values()):
            return
        self._request = baselines.narrowed(self._request, {one for found in self._symptoms for one in found.cases})

    def _results(self, commit: str) -> Results:
        request = self._at(commit)
        config = replace(request.config, measure=baselines.closer(request.config.measure))
        run = self._sweep(replace(request, config=config))
        return Reader(request.store).results([run])

    def _at(self, commit: str) -> SweepRequest:
        self._checkout.switch(commit)
        config, kernels = self._request.config, self._checkout.kernels
        if not kernels.exists():
            raise CannotRun(f"it has no {kernels.name}.")
        folder = "kernels" in self._request.code.origins
        if folder:
            config = replace(config, backend=config.backend | {"path": str(kernels)})
        importlib.invalidate_caches()  # The checkout has just changed.
        try:
            with contextlib.nullcontext() if folder else on_sys_path(str(kernels.parent), is_first=True):
                code = collect_sources(config.backend, config.plugins, config.suite)
                return replace(self._request, config=config, code=code)
        except UserError as error:
            raise CannotRun(str(error)) from None

    def _sweep(self, request: SweepRequest) -> Run:
        self._session.connect(request.config.cluster)  # first, since a pool that is not there is no commit's fault
        try:
            swept = self._session.sweep(request)
        except UserError as error:
            self._require_finished(not self._session.lost_ray)  # Nor is an interrupt, or the end of Ray.
            raise CannotRun(str(error)) from None
        self._require_finished(swept.code is Exit.CLEAN)
        return Reader(request.store).find(swept.run_id)

    def _require_finished(self, finished: bool) -> None:
        if self._session.interrupted or not finished:
            code = Exit.INTERRUPTED if self._session.interrupted else Exit.INCOMPLETE
            raise UserError("The search was stopped. To go on, bisect from the last good commit to the last bad.", code)

    def _record(self, commit: str, state: State, why: str | None = None) -> State:
        found = TestedCommit(self._checkout.describe(commit), state, why)
        self.tested.append(found)
        self._session.display.tell(f"{state}: {found.commit}" + (f" ({why})" if why else ""))
        return state
