"""`operators.changed_since=RUN`: leave out the cases whose results in that run still hold. In doubt, a case is kept."""

import itertools
import logging
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import orchestrator
from orchestrator.actors.cluster import address_of
from orchestrator.backends.loading import loaded_files
from orchestrator.backends.loading.operator_digests import operator_digests
from orchestrator.backends.loading.source_bundle import backend_name
from orchestrator.config import BUILT_IN_BACKENDS, ClusterConfig, Config
from orchestrator.lake.lookup import second_measurements
from orchestrator.lake.names import PREVIOUS, RunName
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import redact_setting
from orchestrator.lake.runs import Run
from orchestrator.operators.problems import files as problem_files
from orchestrator.platform import gpus
from orchestrator.platform.checks import torch_build
from orchestrator.platform.gpu_models import GpuModel
from orchestrator.platform.source_files import engine_digest, installed_version
from orchestrator.records import METHOD_VERSION, Status
from orchestrator.suites import SweepPlan
from orchestrator.workflows.sweep import SweepRequest

log = logging.getLogger(__name__)

_SEARCHED_SWEEPS = 16  # for one that has every case
_ASK_DIGEST = (
    "import pickle, sys; sys.path[:] = {!r}; code = pickle.load(sys.stdin.buffer); "
    "print('\\n', code.load_in_place().digest(), code.module_digest, sep='', end='', flush=True)"
)


def only_changed(request: SweepRequest) -> SweepRequest:
    """Gives a sweep its operators' digests, and narrows its plan, perhaps to nothing.

    In the config that it returns, `changed_since` is a run's id if cases were left out, and otherwise None.
    """
    if request.resumed:
        return request
    config, text = request.config, request.config.operators.changed_since
    problems = problem_files.of_suite(config.suite.name, config.suite.path)
    code = replace(request.code, backend=redact_setting("backend", config.backend))  # A hash can give a secret away.
    digests = operator_digests(code, {case.op for case in request.plan.cases}, problems)
    request = replace(request, operator_digests=digests)
    if text is None:
        return request
    reader = Reader(request.store)
    if not (run := text and _named_run(reader, request, text)):
        log.warning("No run can serve as operators.changed_since=%s, so every case is kept.", text)
    unchanged = _unchanged(reader, request, run) if run else set()
    operators = replace(config.operators, changed_since=run.id if run and unchanged else None)
    plan = SweepPlan.of([row for row in request.plan.rows if row.case_id not in unchanged])
    return replace(request, config=replace(config, operators=operators), plan=plan, unchanged=len(unchanged))


def _named_run(reader: Reader, request: SweepRequest, text: str, before: Run | None = None) -> Run | None:
    """`latest` is the newest sweep of this backend and device that has these cases, or else most of them."""
    name = RunName.parse(text)
    if not name.relative:
        return reader.find(text)
    backend = name.filters.get("backend", backend_name(request.config.backend))
    alike = (run for run in reader.sweeps(before) if run.backend == backend and name.admits(run))
    best, most = None, 0
    for run in itertools.islice((run for run in alike if _has_device(request.config.cluster, run)), _SEARCHED_SWEEPS):
        rows = reader.read("measurements", [one.id for one in _chain(reader, run)], ["case_id"])
        measured = set(rows["case_id"].to_pylist())
        if (count := sum(case.id in measured for case in request.plan.cases)) > most:
            best, most = run, count
        if most == len(request.plan.cases):
            break
    return _named_run(reader, request, text, best) if best and name.word == PREVIOUS and not before else best


def _chain(reader: Reader, run: Run | None) -> Iterator[Run]:
    """A run, and then those that have the cases that it left out."""
    while run:
        yield run
        run = reader.get(run.changed_since) if run.changed_since else None


def _unchanged(reader: Reader, request: SweepRequest, newest: Run) -> set[str]:
    """Each case goes by its newest row in the chain. One that failed or was a suspect there has to alarm again."""
    waiting = {case.id: case.op for case in request.plan.cases}
    unchanged: dict[str, str] = {}
    for run in _chain(reader, newest):
        if why := _difference(request.config, run):
            log.warning("No result of run %s still holds: %s.", run.id, why)
            break
        same = _same_kernels(reader, request, run)
        again = reader.read("cases", [one.id for one in second_measurements(reader, run)], ["case_id"])
        suspects = set(again["case_id"].to_pylist())
        rows = reader.read("measurements", [run.id], ["case_id", "status"]).to_pydict()
        for case_id, status in zip(*rows.values(), strict=True):
            is_settled = status in (Status.PASSED, Status.UNSUPPORTED) and case_id not in suspects
            if waiting.pop(case_id, None) in same and is_settled:
                unchanged[case_id] = status
        if not waiting:
            break
    # With no pass to rest on, the sweep must be free to end as one that measured nothing.
    return set(unchanged) if Status.PASSED in unchanged.values() else set()


def _same_kernels(reader: Reader, request: SweepRequest, run: Run) -> set[str]:
    """The operators whose digests are the run's, and whose kernels loaded nothing there that has changed since."""
    plan = reader.read("cases", [run.id], ["op", "operator_digest"]).drop_null().to_pydict()
    stored, digests = dict(zip(*plan.values(), strict=True)), request.operator_digests
    same = {op for op in digests if not stored or stored.get(op) == digests[op]}
    needs_whole = not stored or request.config.backend["_target_"] not in BUILT_IN_BACKENDS
    if same and needs_whole and _whole_digest(request) != run.backend_digest:
        log.warning("No result of run %s still holds: the backend's digest differs.", run.id)
        return set()
    rows = reader.read("measurements", [run.id], ["op", "loaded_files"]).drop_null().to_pydict()
    loaded = defaultdict[str, set[str]](set)
    for op, entries in zip(*rows.values(), strict=True):
        loaded[op].update(entries)
    folder = request.code.origins.get("kernels")
    stale = {record for record in set(map(frozenset, loaded.values())) if loaded_files.changes(record, folder)}
    return {op for op in same if frozenset(loaded[op]) not in stale}


def _whole_digest(request: SweepRequest) -> str | None:
    """Builds the backend in another process, since the driver runs none of the user's code."""
    command, code = [sys.executable, "-c", _ASK_DIGEST.format(sys.path)], pickle.dumps(request.code)
    try:
        done = subprocess.run(command, input=code, capture_output=True, timeout=request.config.measure.timeout_s)
    except subprocess.TimeoutExpired:
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").rpartition("\n")[2]


def _difference(config: Config, run: Run) -> str | None:
    """Why none of a run's results can stand for this sweep's, whatever the kernels are."""
    measure, stored = config.worker_measure, run.config["measure"]
    facts = {name: (run.versions.get(name), now) for name, now in _versions().items()} | {
        "the method version": (run.conditions.method_version, METHOD_VERSION),
        "seed": (run.config["seed"], config.seed),
        "measure.tolerance": (run.traits.tolerance, measure.tolerance),
    }
    if measure.timing:  # A timed run serves a sweep that only checks, but not the other way round.
        facts["measure.timing"] = run.timed, True
        if measure.cache != "auto" or measure.timer != "auto":
            facts["measure.cache"] = run.conditions.cache, measure.cache_mode
    if measure.sanitize:
        facts["measure.sanitize"] = stored.get("sanitize", 0), measure.sanitize
    if not _has_device(config.cluster, run):
        return f"it ran on another device ({run.gpu_name or 'CPU'})"
    changed = [f"{name} was {old}, and is {new}" for name, (old, new) in facts.items() if old not in (None, new)]
    return "; ".join(changed) or None


def _versions() -> dict[str, str | None]:
    """As a worker on this machine would record them. PyTorch's metadata lacks the build, such as +cu130."""
    return {
        "orchestrator": f"{orchestrator.__version__}+{engine_digest()}",
        "python": sys.version.split()[0],
        "torch": torch_build()[0],
        "triton": installed_version("triton"),
    }


def _has_device(cluster: ClusterConfig, run: Run) -> bool:
    """Whether the sweep may get the kind of device that a run had. Of another machine, only the settings tell."""
    if cluster.simulate or cluster.device == "cpu":
        return not run.gpu_name
    here = None if address_of(cluster) else {gpu.model.name for gpu in gpus.visible_gpus()}
    if not run.gpu_name:
        return here == set() and cluster.device == "auto" and not (cluster.gpus or cluster.gpu_type)
    model = GpuModel(run.gpu_name, run.environment.get("gpu_memory_bytes") or 0)
    is_asked_for = model.is_type(cluster.gpu_type) and model.has_size(cluster.gpu_memory_gb)
    return is_asked_for and (here is None or model.name in here)
