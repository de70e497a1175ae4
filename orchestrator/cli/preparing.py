"""From a command's overrides to a sweep that is ready to run."""

from dataclasses import asdict

from orchestrator import suites
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.cli import composition, resuming
from orchestrator.errors import UserError
from orchestrator.lake import trust
from orchestrator.lake.loaded import loaded_by
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from orchestrator.workflows.sweep import SweepRequest


def prepare(overrides: list[str], config_dir: str | None) -> SweepRequest:
    if any(composition.key_of(override) == "resume" and override != "resume=null" for override in overrides):
        config, run, plan = resuming.load(overrides, config_dir)
        code = collect_sources(config.backend, config.plugins, config.suite)
        store = Store(config.lake.uri)
        code.checked_files = loaded_by(Reader(store), run)
        trust.remember(asdict(config))
        return SweepRequest(config, run.command, plan, code, store, run, run.parent_id)
    config = composition.settle(composition.composed(overrides, config_dir), absolute_paths=True)
    if config.resume:
        raise UserError("Give resume=RUN on the command line, not in a config file.")
    if any(composition.key_of(override).startswith("sandbox.") for override in overrides):
        raise UserError("A sweep has no sandbox. The settings sandbox.* are for `evaluate` and `serve`.")
    code = collect_sources(config.backend, config.plugins, config.suite)
    command = [*(["--config-dir", config_dir] if config_dir else []), *overrides]
    plan = suites.load(config.suite, config.operators)
    trust.remember(asdict(config), command)
    return SweepRequest(config, command, plan, code, Store(config.lake.uri))
