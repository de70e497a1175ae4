"""`resume=RUN`: the run's own config and plan, read back from the lake."""

from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from orchestrator.cli import composition
from orchestrator.config import Config
from orchestrator.errors import UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run, to_resume
from orchestrator.lake.store import Store
from orchestrator.suites import Plan
from orchestrator.sweep import differences

# What may change between sittings. Code is compared by its digest, wherever it now lies.
_FREE = ("cluster.", "lake.", "tags", "resume", "baseline", "backend.path", "plugins")


def load(overrides: list[str], config_dir: str | None) -> tuple[Config, Run, Plan]:
    locating = [o for o in overrides if not composition.key_of(o).startswith(("backend.", "suite."))]
    given = composition.composed(locating, config_dir)
    reader = Reader(Store(given.lake.uri))
    run = to_resume(reader, str(given.resume))
    stored: dict[str, Any] = run.config | {"lake": OmegaConf.to_container(given.lake)}
    if not stored["cluster"]["simulate"]:
        stored["cluster"]["gpus"] = None  # what is left can run on however many there are now
    config = composition.resolve(overrides, config_dir, stored)
    if changed := differences(_fixed(asdict(composition.resolve([], None, stored))), _fixed(asdict(config))):
        raise UserError(f"Run {run.id} cannot be resumed with other settings: {changed}.")
    plan = Plan.of(reader.plan(run))
    if len(plan.cases) != run.planned:
        raise UserError(f"Run {run.id} cannot be resumed: its plan is missing from cases/ in {reader.store.shown}.")
    return config, run, plan


def _fixed(config: dict[str, Any]) -> dict[str, Any]:
    flat = composition.flattened(config)
    return {key: value for key, value in flat.items() if key == "cluster.simulate" or not key.startswith(_FREE)}
