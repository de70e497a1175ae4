"""Makes `torch.utils.cpp_extension.load` and `load_inline` safe to call from workers.

Left to itself, PyTorch
- builds in a folder chosen by the extension's name alone, so a worker can load what another built for another kernel;
- waits for ever on the lock file of a build that was killed;
- builds again whenever a source's path changes, and each worker has the sources at a new path.
"""

import contextlib
import fcntl
import functools
import hashlib
import inspect
import itertools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.backends.loading.after_import import ChangingFinder, after_import, on_meta_path
from orchestrator.backends.loading.lean_headers import build_lean_first
from orchestrator.backends.loading.loaded_files import READ_EVENT
from orchestrator.platform.builds import BUILDS
from orchestrator.platform.source_files import files_in, is_installed

# The linker's flags keep the worker's paths, since the libraries that they name are not copied.
_COMPILER_ARGUMENTS = (
    "sources",
    "cpp_sources",
    "cuda_sources",
    "extra_cflags",
    "extra_cuda_cflags",
    "extra_include_paths",
)
_LARGEST_SOURCE_BYTES = 16 << 20
_BUILDERS_MODULE = "torch.utils.cpp_extension"

_origins: dict[Path, Path] = {}  # for each place that holds a user's code in this process, where the user keeps it


def register_sources(origins: dict[Path, Path]) -> None:
    """Says which places hold a user's code. Only the builds that involve them are managed."""
    _origins.update(origins | {place.resolve(): origin for place, origin in origins.items()})


def manage_builds() -> None:
    """Takes charge of builds for the rest of the process's life. Imports nothing of PyTorch's."""
    after_import(_BUILDERS_MODULE, _wrap_builders)


def keep_libraries(libraries: dict[str, bytes]) -> None:
    """From now on a build's library is added to `libraries`, and one that is there already is not built."""

    def wrap(module: ModuleType) -> None:
        from orchestrator.platform.torch_compat import RUN_NINJA

        run_ninja = getattr(module, RUN_NINJA)

        def run_unless_built(folder: str, *args: Any, **kwargs: Any) -> None:
            (name,) = re.findall(r"(?m)^default (.+)$", Path(folder, "build.ninja").read_text())
            if (key := f"{next(numbers)}/{name}") in libraries:
                Path(folder, name).write_bytes(libraries[key])
            else:
                build = functools.partial(run_ninja, folder, *args, **kwargs)
                build_lean_first(Path(folder), Path(module.include_paths()[0]), build)
                libraries[key] = Path(folder, name).read_bytes()

        setattr(module, RUN_NINJA, run_unless_built)

    numbers = itertools.count()
    after_import(_BUILDERS_MODULE, wrap)


@contextlib.contextmanager
def builders_wrapped() -> Iterator[None]:
    """Takes charge of builds inside the block only."""
    with contextlib.ExitStack() as undo:

        def wrap(module: ModuleType) -> None:
            for name, wrapper in _wrap_builders(module).items():
                undo.callback(_unwrap_builder, module, name, wrapper)

        if _BUILDERS_MODULE in sys.modules:
            wrap(sys.modules[_BUILDERS_MODULE])
        else:
            undo.enter_context(on_meta_path(ChangingFinder(_BUILDERS_MODULE, wrap)))
        yield


def _wrap_builders(module: ModuleType) -> dict[str, Any]:
    """Returns the new wrappers. A second wrapper around one would wait for the first one's lock."""
    builders = {name: getattr(module, name) for name in ("load", "load_inline")}
    wrappers = {name: _managed(build) for name, build in builders.items() if not hasattr(build, "is_managed")}
    vars(module).update(wrappers)
    return wrappers


def _unwrap_builder(module: ModuleType, name: str, wrapper: Any) -> None:
    if getattr(module, name) is wrapper:  # Otherwise the program has replaced it since.
        setattr(module, name, wrapper.__wrapped__)


def _managed(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def managed(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(inspect.signature(build).bind(*args, **kwargs).arguments)
        callers = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
        places = [place for place in _origins if place.is_dir() and str(place) in repr(arguments)]
        if not places and not any(map(_as_the_user_knows, callers)):
            return build(*args, **kwargs)
        arguments["verbose"] = False  # Otherwise the error of a failed build leaves out what the compiler said.
        folder = Path(arguments.get("build_directory") or _build_folder(arguments["name"], callers, places))
        with ninja_on_path(), locked(folder):
            if arguments.get("build_directory"):  # the user's own, which gets no copies
                built = build(**arguments)
            else:
                built = _build_from_copies(build, arguments, folder, places)
            _announce_headers(folder)
        return built

    managed.is_managed = True  # type: ignore[attr-defined]
    return managed


def _announce_headers(folder: Path) -> None:
    """Tells a worker's `LoadWatcher` which files the compiler read, since it sees only what Python opens."""
    listed = subprocess.run(["ninja", "-C", folder, "-t", "deps"], capture_output=True, stdin=subprocess.DEVNULL)
    for file in {os.fsdecode(line.strip()) for line in listed.stdout.splitlines() if line.startswith(b" ")}:
        if not is_installed(file):
            sys.audit(READ_EVENT, os.path.normpath(folder / file))


def _as_the_user_knows(file: str) -> Path | None:
    """Where the user keeps a file, or None if it is not theirs. An environment can lie inside a kernel folder."""
    for place, origin in _origins.items():
        if Path(file).is_relative_to(place) and "site-packages" not in (inside := Path(file).relative_to(place)).parts:
            return origin / inside
    return None


def _build_folder(name: str, callers: list[str], places: list[Path]) -> Path:
    """The same for one kernel's build in every run and after every edit, so that Ninja redoes only what changed."""
    import torch

    # A library's extension is the same one, whichever kernel is the first to need it.
    owners = list(filter(None, map(_as_the_user_knows, callers))) if _as_the_user_knows(callers[0]) else callers[:1]
    identity = sys.version, str(torch.__version__), owners, sorted({_origins[place] for place in places})
    return build_root() / f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


def build_root() -> Path:
    from torch.utils.cpp_extension import get_default_build_root

    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root(), "orchestrator").absolute()


def _build_from_copies(build: Callable[..., Any], arguments: dict[str, Any], folder: Path, places: list[Path]) -> Any:
    copies = {place: folder / "sources" / _origins[place].resolve().name for place in places}
    for place, copy in copies.items():
        _update_copy(place, copy)
        for name in arguments.keys() & _COMPILER_ARGUMENTS:
            arguments[name] = _moved(arguments[name], place, copy)
    try:
        return build(**arguments | {"build_directory": str(folder)})
    except RuntimeError as error:  # it quotes the compiler
        for place, copy in copies.items():
            error.args = tuple(_moved(error.args, copy, _origins[place]))
        raise


def _moved(value: Any, old: Path, new: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_moved(item, old, new) for item in value]
    if not isinstance(value, str | Path):
        return value

    def move(match: re.Match[str]) -> str:
        """What was not copied, such as an environment inside the folder, is used where it lies."""
        first = match[1] or ""
        return f"{new}{first}" if Path(f"{new}{first}").exists() else match[0]

    return re.sub(rf"{re.escape(str(old))}(?![\w.-])(/[\w.-]+(?=/))?", move, str(value))


def _update_copy(place: Path, copy: Path) -> None:
    """Touches only the files that differ, since Ninja goes by their times."""
    all_files = files_in(place)
    files = [file for file in all_files if file.suffix != ".py" and file.stat().st_size < _LARGEST_SOURCE_BYTES]
    wanted = {copy / file.relative_to(place): file.read_bytes() for file in files}
    for file in copy.rglob("*"):
        if file.is_file() and file.read_bytes() != wanted.get(file):
            file.unlink()
    for file in all_files:  # an include path may start from a folder that holds only Python
        (copy / file.parent.relative_to(place)).mkdir(parents=True, exist_ok=True)
    for file, content in wanted.items():
        if not file.exists():
            file.write_bytes(content)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds a lock that ends with its process. Under it, a lock of PyTorch's that nobody has open is a dead build's."""
    folder.mkdir(parents=True, exist_ok=True)
    with BUILDS.building(), (folder / ".orchestrator-lock").open("w") as ours:
        with contextlib.suppress(OSError):  # some network disks have no locks
            fcntl.flock(ours, fcntl.LOCK_EX)
        if (folder / "lock").exists() and not _is_open(folder / "lock"):
            (folder / "lock").unlink(missing_ok=True)
        yield


def _is_open(file: Path) -> bool:
    import psutil

    opened = (process.info["open_files"] or [] for process in psutil.process_iter(["open_files"]))
    return any(found.path == str(file.resolve()) for files in opened for found in files)


@contextlib.contextmanager
def ninja_on_path() -> Iterator[None]:
    """pip puts it among the environment's scripts, which are on PATH only if the environment was activated."""
    if shutil.which("ninja"):
        yield
        return
    added = os.pathsep + sysconfig.get_path("scripts")
    os.environ["PATH"] = os.environ.get("PATH", os.defpath) + added
    try:
        yield
    finally:
        os.environ["PATH"] = os.environ["PATH"].removesuffix(added)
