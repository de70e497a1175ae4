"""`resume=RUN`: the run's own config and plan, read back from the lake."""

import json
from dataclasses import asdict
from typing import Any

from orchestrator.cli import composition
from orchestrator.config import Config, flattened
from orchestrator.errors import UserError
from orchestrator.lake import trust
from orchestrator.lake.lookup import to_resume
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import MARK, lost_a_secret, redact_setting, require_secrets
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store
from orchestrator.suites import SweepPlan
from orchestrator.workflows.sweep import differences

# What may change between sittings. Code is compared by its digest, wherever it now lies.
_CODE = ("backend.path", "backend.tuned", "plugins")
_FREE = ("cluster.", "lake.", "tags", "resume", "baseline", "operators.changed_since", *_CODE)
_ONLY_RECORDED = ("lake.", "tags.", "suite.")  # A resumed run takes its cases from the lake, not from its suite.


def load(overrides: list[str], config_dir: str | None) -> tuple[Config, Run, SweepPlan]:
    locating = [o for o in overrides if not composition.key_of(o).startswith(("backend.", "suite."))]
    given = composition.composed(locating, config_dir)
    uri = str(given.lake.uri)
    reader = Reader(Store(uri))
    run = to_resume(reader, str(given.resume))
    stored: dict[str, Any] = run.config | {"lake": {"uri": uri}}
    if not stored["cluster"]["simulate"]:
        stored["cluster"]["gpus"] = None  # what is left can run on however many there are now
    config, given_keys = composition.laid_over(stored, overrides, config_dir)
    used = {key: value for key, value in flattened(asdict(config)).items() if not key.startswith(_ONLY_RECORDED)}
    require_secrets(run.id, used, "To resume it, give each such setting again, in full.", prefix="")
    if changed := differences(_fixed(asdict(composition.resolve([], None, stored))), _fixed(asdict(config))):
        raise UserError(f"Run {run.id} cannot be resumed with other settings: {changed}.")
    trust.require_named(run, asdict(config), given_keys)
    plan = SweepPlan.of(reader.plan(run))
    if len(plan.cases) != run.planned:
        raise UserError(f"Run {run.id} cannot be resumed: its plan is missing from cases/ in {reader.store.shown}.")
    if lost := [row.case_id for row in plan.rows if MARK in row.args and lost_a_secret("", row.args)]:
        why = f"case {lost[0]} had a secret in its arguments, which the lake does not keep"
        raise UserError(f"Run {run.id} cannot be resumed: {why}.")
    return config, run, plan


def _fixed(config: dict[str, Any]) -> dict[str, Any]:
    """Lists the settings that may not change. Secrets may, and older runs have no mark where one was."""
    flat = flattened(json.loads(json.dumps(redact_setting("", config)).replace(f"://{MARK}@", "://")))
    return {key: value for key, value in flat.items() if key == "cluster.simulate" or not key.startswith(_FREE)}
