"""Turns a command's jobs into a run for each variant, names the runs by what differs, and offers their report."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from orchestrator.analysis.commands import command
from orchestrator.backends.loading import folder_layout, variants
from orchestrator.backends.loading.parameters import declared_names, parameters_in
from orchestrator.backends.loading.source_bundle import backend_name, spelled
from orchestrator.cli import composition, text_settings
from orchestrator.config import flattened
from orchestrator.errors import UserError, suggestion
from orchestrator.lake.redaction import redact_setting
from orchestrator.operators.migration import current_name
from orchestrator.operators.problems import files as problem_files
from orchestrator.workflows.outcome import Outcome
from orchestrator.workflows.sweep import SweepRequest

log = logging.getLogger(__name__)


def separate_runs(jobs: Iterable[SweepRequest]) -> list[SweepRequest]:
    """Call this before choosing baselines, which go by a run's name."""
    requests = [request for job in jobs for request in _of_each_variant(job)]
    for places in _grouped(backend_name(request.config.backend) for request in requests):
        for at, request in zip(places, _told_apart([requests[at] for at in places]), strict=True):
            requests[at] = request
    return requests


def asks_for_all(request: SweepRequest) -> bool:
    """A backend class of the user's may have an argument `variant` too, and gets it as it is."""
    return "kernels" in request.code.origins and request.config.backend.get("variant") == variants.ALL


def one_run(request: SweepRequest, verb: str) -> SweepRequest:
    """For a verb that measures a single variant."""
    if asks_for_all(request):
        names = ", ".join(variants.names_in(_variants_in(request)))
        raise UserError(f"{verb} takes one variant, not backend.variant=all. There are {names}.")
    return _of_each_variant(request)[0]


def closing_lines(requests: list[SweepRequest], outcomes: list[Outcome]) -> list[str]:
    """What did not run, and for each lake with runs of several backends, the command that compares them."""
    runs = [(outcome.store, outcome.summary.run) for outcome in outcomes if outcome.summary]
    missed = [one for one, outcome in zip(requests, outcomes, strict=True) if not outcome.summary]
    names = dict.fromkeys(backend_name(request.config.backend) for request in missed)
    lines = [f"Not run: {', '.join(names)}."] if runs and missed else []
    for places in _grouped(store.shown for store, _ in runs):
        if len({runs[at][1].backend for at in places}) > 1:
            lines.append(f"Side by side: {command(['report', *(runs[at][1].id for at in places)], runs[places[0]][0])}")
    return lines


def _of_each_variant(request: SweepRequest) -> list[SweepRequest]:
    """All of them get the files that were read for the first, so an edit meanwhile changes none."""
    backend = request.config.backend
    variant = backend.get("variant")
    if request.resumed or "kernels" not in request.code.origins or (variant is None and not parameters_in(backend)):
        return [request]
    found = _variants_in(request)
    names = variants.names_in(found)
    if variant == variants.ALL and not names:
        raise UserError(f"backend.path={backend['path']} has no kernel for the chosen operators, so no variants.")
    if variant is not None:
        variants.require_among(str(variant), names, "for the chosen operators")
    requests = [_with(request, "variant", name) for name in names] if variant == variants.ALL else [request]
    if parameters := parameters_in(backend):
        require_known(request.code.origins["kernels"], parameters)
        for one in requests:
            _warn_of_unused(one, found)
    return requests


def _variants_in(request: SweepRequest) -> list[variants.Variants]:
    suite = request.config.suite
    problems = problem_files.of_suite(suite.name, suite.path)
    ops = {current_name(case.op) for case in request.plan.cases}
    return list(variants.by_operator(request.code.origins["kernels"], ops, problems).values())


def require_known(root: Path, parameters: dict[str, Any], group: str = "backend") -> None:
    """A misspelt parameter would give runs that differ in name alone."""
    kernels = [*chain.from_iterable(folder_layout.all_implementations(root).values()), *folder_layout.solutions(root)]
    declared = {name for kernel in kernels for name in declared_names(root, kernel)}
    for key, value in parameters.items():
        if redact_setting(f"backend.{key}", value) != value:
            raise UserError(f"{group}.{key} looks like a secret, and a kernel's parameter is part of its run's name.")
        if key not in declared:
            usage = f" A kernel takes it as a keyword: def NAME_kernel_impl(..., *, {key}={value!r})."
            advice = suggestion(key, sorted(declared)) or usage
            raise UserError(f"No kernel in {root} has an argument {key}, for {group}.{key}.{advice}")


def _warn_of_unused(request: SweepRequest, found: list[variants.Variants]) -> None:
    backend, root = request.config.backend, request.code.origins["kernels"]
    variant = backend.get("variant")
    running = [next(iter(own.values())) if variant is None else own.get(str(variant)) for own in found]
    declared = {name for kernel in running if kernel for name in declared_names(root, kernel)}
    for key in sorted(parameters_in(backend).keys() - declared):
        log.warning("No kernel of %s takes %s, so it makes no difference there.", backend_name(backend), key)


def _told_apart(requests: list[SweepRequest]) -> list[SweepRequest]:
    """Adds to a name that several runs have the arguments in which their backends differ."""
    settings = [flattened(redact_setting("backend", request.config.backend)) for request in requests]
    keys = sorted({key for own in settings for key in own})
    differing = [key for key in keys if len({repr(own.get(key)) for own in settings}) > 1]
    if not differing or any(request.resumed for request in requests):
        return requests
    texts = {key: _shortened([spelled(own.get(key)) for own in settings]) for key in differing}
    named = []
    for at, request in enumerate(requests):
        plain = backend_name({key: request.config.backend.get(key) for key in ("_target_", "name")})
        named.append(_with(request, "name", "/".join([plain, *(f"{key}={texts[key][at]}" for key in differing)])))
    return named


def _shortened(values: list[str]) -> list[str]:
    """Paths go by their last parts, where those tell them apart."""
    ends = [Path(value).name for value in values]
    return ends if all(map(Path.is_absolute, map(Path, values))) and len(set(ends)) == len(set(values)) else values


def _with(request: SweepRequest, key: str, text: str) -> SweepRequest:
    """The stored command gets the setting too, so that it repeats this run alone."""
    backend = request.config.backend | {key: text}
    kept = [word for word in request.command if composition.key_of(word) != f"backend.{key}"]
    value = text if text != "null" and not set(text) & set(",'\"") else text_settings.quoted(text)
    prefix = "++" if key == "variant" and "backend=directory" not in kept else ""
    return replace(
        request,
        config=replace(request.config, backend=backend),
        code=replace(request.code, backend=backend),
        command=[*kept, f"{prefix}backend.{key}={value}"],
    )


def _grouped(keys: Iterable[object]) -> list[list[int]]:
    """The places of equal keys."""
    places: defaultdict[object, list[int]] = defaultdict(list)
    for at, key in enumerate(keys):
        places[key].append(at)
    return list(places.values())
