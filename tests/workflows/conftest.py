import shutil
from types import SimpleNamespace

import pytest

from harness.lakes import Synthetic
from orchestrator.config import Config
from orchestrator.errors import Exit
from orchestrator.suites import SweepPlan
from orchestrator.workflows import baselines
from orchestrator.workflows.session import Swept
from orchestrator.workflows.sweep import SweepRequest
from tests.workflows.nights import PLAN, TODAY, fates
from tests.workflows.scripted import Scripted


@pytest.fixture
def lake(tmp_path):
    return Synthetic(tmp_path / "lake")


@pytest.fixture
def scripted(tmp_path, in_process, monkeypatch):
    return Scripted(tmp_path, in_process, monkeypatch)


@pytest.fixture(params=["stored", "replayed"])
def night(lake, request):
    """Adds a night and judges it. The verdicts must not depend on whether the levels of earlier nights were kept."""
    lake.first_day = TODAY

    def judge(first=None, again=None, plan=PLAN, branch="main", name="accepted", **start):
        tags = {"branch": branch} if branch else {}

        def second(wanted):
            ids = {case.id for case in wanted.plan.cases}
            rows, change = (
                [row for row in plan if row["case_id"] in ids],
                fates(first or {} if again is None else again),
            )
            return Swept(lake.add(rows, change, 0.002, tags=tags, parent_run_id=wanted.parent_id, **start), Exit.CLEAN)

        run_id = lake.add(plan, fates(first or {}), 0.002, tags=tags, **start)
        reader = lake.reader()
        run, session = reader.find(run_id), SimpleNamespace(sweep=second, display=SimpleNamespace(tell=print))
        sweep = SweepRequest(Config(baseline=name), [], SweepPlan.of(reader.plan(run)), None, lake.store)
        judge.found = baselines.judge(session, sweep, run)
        if request.param == "replayed":
            shutil.rmtree(lake.path / "levels", ignore_errors=True)
        return judge.found.exit_code if judge.found else 4

    return judge
