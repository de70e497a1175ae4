"""The cases and helpers that go with the fixture `night`."""

from datetime import UTC, datetime, timedelta

from harness.lakes import cases
from orchestrator.config import OperatorsConfig
from orchestrator.workflows.accept import accept

PLAN = [row | {"reference_us": 100.0, "candidate_us": 80.0} for row in cases(40)]
ONE, OTHER, MM = PLAN[0]["case_id"], PLAN[1]["case_id"], "aten.mm.default"
TODAY = datetime.now(UTC)


def fates(by_name):
    """By operator or case: a factor on the candidate's time, a pair of factors for eager and it, or a status."""

    def change(row):
        fate = by_name.get(row["case_id"], by_name.get(row["op"], 1))
        if isinstance(fate, str):
            return {"status": fate}
        eager, candidate = fate if isinstance(fate, tuple) else (1, fate)
        return {"reference_us": row["reference_us"] * eager, "candidate_us": row["candidate_us"] * candidate}

    return change


def accept_latest(lake, days=None, run=None, **operators):
    reader = lake.reader()
    run = run or reader.find("latest")
    until = None if days is None else (run.started_at + timedelta(days=days)).date()
    accept(reader, run, OperatorsConfig(**operators), "meant", until)
