"""Carries a user's code from the driver to workers that share no disk with it.

The files are read once, so every worker of a run gets the same code, even if it is edited while the run goes on.
"""

import hashlib
import importlib
import importlib.util
import logging
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.backends import Backend
from orchestrator.backends.loading import folder_layout, variants
from orchestrator.backends.loading.extensions import manage_builds, register_sources
from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter
from orchestrator.backends.loading.fresh_import import user_modules
from orchestrator.backends.loading.loaded_files import changes
from orchestrator.backends.loading.misnamed import naming_mistakes
from orchestrator.backends.loading.parameters import parameters_in
from orchestrator.backends.loading.tuning.table import read_table, use_table
from orchestrator.config import DIRECTORY_BACKEND, SELF_CONTAINED_BACKENDS, SuiteConfig, holds_target
from orchestrator.errors import UserError, suggestion
from orchestrator.operators.problems import files as problem_files
from orchestrator.operators.problems.files import ProblemFile
from orchestrator.operators.problems.naming import op_of, plain_name
from orchestrator.platform.paths import user_path
from orchestrator.platform.source_files import files_in, is_library

log = logging.getLogger(__name__)

MAX_BYTES = 256 << 20
_BUILT_IN = "orchestrator.backends."


@dataclass
class SourceBundle:
    backend: dict[str, Any]
    plugins: list[str] = field(default_factory=list)  # module names
    files: dict[str, bytes] = field(default_factory=dict)  # under kernels/, modules/ and problems/
    origins: dict[str, Path] = field(default_factory=dict)  # where kernels, and each entry of modules/, came from
    problems: list[str] = field(default_factory=list)  # the files that define them, by their names in `files`
    checked_files: list[str] = field(default_factory=list)  # what a resumed run's rows have as `loaded_files`
    tuned: dict[str, Any] | None = None  # the table of `backend.tuned`
    _unpacked_in: Path | None = field(default=None, init=False, compare=False)

    @property
    def module_digest(self) -> str:
        """A suffix for the backend's digest, which knows no plugins or problems, and may forget a helper module."""
        modules = sorted((name, content) for name, content in self.files.items() if name.startswith("modules/"))
        modules += sorted(("", content) for name, content in self.files.items() if name.startswith("problems/"))
        modules += [("tuned", repr(self.tuned["operators"]).encode())] if self.tuned else []
        return "+" + hashlib.sha256(repr(modules).encode()).hexdigest()[:8] if modules else ""

    @property
    def is_self_contained(self) -> bool:
        """Whether the digest is known to cover everything that the kernels load."""
        return self.backend["_target_"] in SELF_CONTAINED_BACKENDS and not self.plugins and not self.problems

    def require_checked_files(self, folder: Path) -> None:
        """On a worker of a resumed run, before `load`: refuses to go on if what the kernels loaded has changed."""
        if self.checked_files:
            self.unpack(folder, "kernels/")
            if changed := changes(self.checked_files, folder / "kernels"):
                raise UserError(f"The run cannot be resumed, since its kernels load other code or data now: {changed}.")

    def load(self, folder: Path) -> Backend:
        """On a worker: unpack into a folder of its own, import the plugins and build the backend."""
        self.unpack(folder)
        sys.path.insert(0, str(folder / "modules"))  # for the processes that a kernel starts
        self._prepare_process()
        return self._build({name: folder / name for name in self.origins})

    def load_in_place(self) -> Backend:
        """The same backend and plugins from the user's own files, so that tracebacks and debuggers show those."""
        self._prepare_process()
        return self._build(self.origins)

    def load_as_guest(self) -> Backend:
        """As `load_in_place`, for someone else's program, so it patches no library. Call it under `ImportHooks`."""
        return self._build(self.origins)

    def with_user_paths(self, text: str) -> str:
        """Rewrites the paths of the files that `load` unpacked into the paths that they were read from."""
        if self._unpacked_in is None:
            return text
        folders = "|".join(re.escape(str(folder)) for folder in (self._unpacked_in.resolve(), self._unpacked_in))
        for name, origin in self.origins.items():
            place = rf"(?:{folders})/{re.escape(name)}(?!\w)"
            text = str(origin).join(re.split(place, text)) if origin.parts else re.sub(f"{place}/?", "", text)
        return text

    def unpack(self, folder: Path, prefix: str = "") -> None:
        for name, content in self.files.items():
            if name.startswith(prefix):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        self._unpacked_in = folder

    def _prepare_process(self) -> None:
        if self.origins:
            manage_builds()
        speed_up_interpreter()

    def _build(self, places: dict[str, Path]) -> Backend:
        for name, place in places.items():
            if name.startswith("modules/"):
                user_modules.add(place.name.partition(".")[0], place, self.module_digest)
        register_sources({place: self.origins[name] for name, place in places.items()})
        for plugin in self.plugins:
            importlib.import_module(plugin)
        if self.problems:
            from orchestrator.operators.problems import catalog

            top = next(name for name in places if name.startswith("problems/"))
            catalog.use(places[top] / Path(name).relative_to(top) for name in self.problems)
        config = {key: value for key, value in self.backend.items() if key not in ("name", "tuned")}
        if "kernels" in places:
            config["path"] = str(places["kernels"])
        backend = _instantiated(config)
        if self.tuned:
            use_table(backend, self.tuned)
        return backend


def _instantiated(config: dict[str, Any]) -> Backend:
    """Plain arguments go around Hydra, which would fill in each `${...}` of a value that is already final."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    arguments = {key: value for key, value in config.items() if key != "_target_"}
    nested = {key: value for key, value in arguments.items() if holds_target(value)}
    try:
        build = instantiate({"_target_": config["_target_"], "_partial_": True, **nested}, _convert_="all")
    except InstantiationException as error:  # it only repeats its cause, less readably
        raise error.__cause__ or error from None
    return build(**{key: value for key, value in arguments.items() if key not in nested})


def backend_name(backend: dict[str, Any]) -> str:
    """A folder's name includes its variant and parameters, as in directory/v2/block=64, since baselines go by name."""
    module, _, name = str(backend["_target_"]).rpartition(".")
    parts = [backend.get("name") or (module.removeprefix(_BUILT_IN) if module.startswith(_BUILT_IN) else name)]
    if backend["_target_"] == DIRECTORY_BACKEND:
        parts += [] if backend.get("variant") is None else [backend["variant"]]
        parts += [f"{key}={spelled(value)}" for key, value in parameters_in(backend).items()]
    return "/".join(map(str, parts + (["tuned"] if backend.get("tuned") else [])))


def spelled(value: object) -> str:
    """An argument's value as part of a run's name."""
    if isinstance(value, list):
        return "x".join(map(spelled, value))
    return str(value).lower() if isinstance(value, bool) else "null" if value is None else str(value)


def collect_sources(backend: dict[str, Any], plugins: list[str], suite: SuiteConfig | None = None) -> SourceBundle:
    """On the driver: read the code, without importing any of it."""
    code = SourceBundle(backend)
    try:
        problems = problem_files.of_suite(suite.name, suite.path) if suite else []
        if problems:
            add_problems(code, problems)
        if backend["_target_"] == DIRECTORY_BACKEND:
            _add(code, "kernels", _kernel_root(backend, bool(plugins), problems))
        elif not backend["_target_"].startswith(_BUILT_IN):
            _add_module(code, "backend._target_", backend["_target_"])
        for plugin in plugins:
            _add_plugin(code, plugin)
        code.tuned = read_table(backend["tuned"]) if backend.get("tuned") else None
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return code


def add_problems(code: SourceBundle, problems: list[ProblemFile]) -> None:
    """They keep their places beside each other. Stored tensors go too, the smallest first, as far as there is room."""
    defining = [Path(os.path.normpath(problem.path)) for problem in problems]
    needed = {Path(os.path.normpath(file)) for problem in problems for file in problem_files.companions(problem)}
    base = Path(os.path.commonpath([file.parent for file in (*defining, *needed)]))
    top, room = f"problems/{base.name or 'root'}", MAX_BYTES
    for file in [*defining, *sorted(needed, key=lambda file: (file.suffix == ".safetensors", file.stat().st_size))]:
        if (room := room - file.stat().st_size) >= 0 or file.suffix != ".safetensors":
            code.files[(top / file.relative_to(base)).as_posix()] = file.read_bytes()
    code.origins[top] = base
    code.problems = [(top / file.relative_to(base)).as_posix() for file in defining]


def _kernel_root(backend: dict[str, Any], has_plugins: bool, problems: list[ProblemFile]) -> Path:
    folder = user_path(str(backend["path"]))
    if not folder.is_dir():
        siblings = [str(path) for path in folder.parent.glob("*") if path.is_dir()]
        raise UserError(f"backend.path={folder} is not a folder.{suggestion(str(folder), siblings)}")
    root = folder_layout.kernel_root(folder)
    found = folder_layout.all_implementations(root)
    if problems:
        solutions = folder_layout.solutions(root)
        served = variants.by_operator(root, (op_of(one.name) for one in problems if one.name), problems, solutions)
        named = {one.file for found_for_one in served.values() for one in found_for_one.values()}
        for solution in (one for one in solutions if one.has_entry or one.file in named):
            if all(solution.file != known.file for known in found.setdefault(solution.name, [])):
                found[solution.name].append(solution)
    mistakes = list(naming_mistakes(root, found, problems, has_plugins))
    if not found:
        name = "PROBLEM" if problems else "relu__default"
        example = f"{name}/{name}_implementation_v1.py"
        advice = " ".join(mistakes[:5]) or f"They are laid out like {root / example}."
        raise UserError(f"backend.path={root} holds no kernels. {advice}")
    for mistake in mistakes:
        log.warning("%s", mistake)
    if root != folder:
        log.warning("Running %s, the newest generated run. Give another as backend.path to run that.", root)
    if backend.get("variant") is not None:
        names = {*found, *(problem.name for problem in problems if problem.name)}
        known = variants.by_operator(root, (op_of(plain_name(name)) for name in names), problems)
        variants.require_among(str(backend["variant"]), variants.names_in(known.values()), f"in {root}")
        return root
    for first, *others in found.values():
        if others:
            message = "%s has %d implementations; the first by name runs: %s. backend.variant=all runs each."
            log.warning(message, first.file.parent, 1 + len(others), first.file.name)
    return root


def _add_plugin(code: SourceBundle, plugin: str) -> None:
    if not plugin.endswith(".py"):
        _add_module(code, "plugins", plugin)
        code.plugins.append(plugin)
        return
    file = user_path(plugin)
    if not file.is_file():
        raise UserError(f"plugins names {plugin}, and there is no such file.")
    _add(code, f"modules/{file.name}", file)
    code.plugins.append(file.stem)


def _add_module(code: SourceBundle, key: str, dotted: str) -> None:
    """Adds a module or package, unless it is installed: then the workers are expected to have it too."""
    top = dotted.partition(".")[0]
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec is None:
        raise UserError(f"{key} names {dotted}, and there is no module {top} in this folder or on PYTHONPATH.")
    source = Path(next(iter(spec.submodule_search_locations or []), None) or spec.origin or "")
    if not is_library(source) and top != "orchestrator" and source.is_absolute():
        _add(code, f"modules/{source.name}", source)


def _add(code: SourceBundle, name: str, source: Path) -> None:
    files = files_in(source)
    if sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise UserError(f"{source} holds more than {MAX_BYTES >> 20} MiB, too much to send to each worker.")
    code.files |= {(name / file.relative_to(source)).as_posix(): file.read_bytes() for file in files}
    code.origins[name] = source.absolute()
