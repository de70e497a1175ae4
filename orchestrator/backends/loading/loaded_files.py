"""Records the code and data that a candidate loads beyond its digest, and tells later whether any of it has changed.

No reading of a kernel's source can say what it will import or open, so a worker watches. A record is a list of
entries `VERSION NAME`, where VERSION is a hash of a file's content, or an installed package's version:

    package:einops                  an installed package
    module:mylib/ops.py:/src        found on the import path, which then led to /src
    inserted:mylib/ops.py:/src      found in /src, which the candidate put on sys.path
    kernels:relu/table.out          data in the kernel folder
    file:/data/table.bin            any other file, by the path that it was opened with
    file:/data/                     the names in a folder that the candidate listed
"""

# Paths are kept as text here: the hook must be quick, and must not follow links or raise on a bad path.
# ruff: noqa: PTH100, PTH109, PTH111, PTH112, PTH113, PTH116, PTH120, PTH123, PTH208

import functools
import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path
from typing import Any

from orchestrator.platform.source_files import SOURCE_SUFFIXES, installed_name, installed_version, is_installed

READ_EVENT = "orchestrator.read"  # An audit event for a file that a compiler has read on the candidate's behalf.
_WRITTEN = "written"  # In place of a hash: the candidate writes this file too, so it is a cache of its own.
_ABSENT = "absent"  # In place of a hash: the candidate tried to open this file, and did without it.
_EDITED = "edited"  # In place of a hash: the file changed while its case ran, so no content is known to be checked.

_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = frozenset(
    {"open", "import", "ctypes.dlopen", "os.rename", "tempfile.mkstemp", "tempfile.mkdtemp", READ_EVENT, *_LISTINGS}
)
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_FRAMEWORKS = ("torch", "triton", "ray", "orchestrator")  # A run records their versions already.
_LOADERS = ("orchestrator.backends.loading.kernel_package", "orchestrator.backends.loading.fresh_import", __name__)
_SYSTEM = re.compile(r"/(proc|sys|run|etc|(usr/)?(lib|lib64|libexec|s?bin|include|share)|usr/local/cuda[^/]*)/")
_METADATA = re.compile(r"/__pycache__/|\.(egg|dist)-info/")
_CACHE_IN_HOME = re.compile(r"\.(triton|nv)/|\.([^/]*/)?[^/]*cache[^/]*/")  # such as .cache/ and .cupy/kernel_cache/
_TOOL_FOLDERS = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME", "CUDA_HOME")
_BUILD_PRODUCT = re.compile(r".*\.(so|o|ninja)|main\.cpp|cuda\.cu")
_MODULE_ENTRY = re.compile(r"\S+ (?:module|inserted):([^.:]+)")
_MAX_NAMED = 5

_ModuleNames = Callable[[], dict[str, str]]


class LoadWatcher:
    """Watches what this process loads. Python cannot remove an audit hook, so only an engine process may have one."""

    def start(self, folder: Path, modules: Iterable[str]) -> None:
        """Call it once. The candidate's files are unpacked in `folder`, and its config names `modules`."""
        self._named = {name.partition(".")[0] for name in modules} - {*_FRAMEWORKS}
        self._search_path, self._cwd = list(sys.path), os.getcwd()
        self._read: dict[str, tuple[str, object]] = {}  # By path as opened: its absolute path, and its state then.
        self._pending: list[str] = []
        self._written: set[str] = set()
        self._wanted: set[str] = set()  # What the user's own code opened. A library may look for files of its own.
        self._temporary: set[str] = set()
        self._entries: dict[str, tuple[str, str]] = {}  # By absolute path: the name and the version.
        self._record: list[str] = []
        self._version_of = functools.cache(installed_version)
        self._folder = os.path.realpath(folder)
        events, note = _EVENTS, self._note

        def hook(event: str, args: tuple[Any, ...]) -> None:  # Even `id()` comes here, so it must be quick.
            if event in events:
                note(event, args)

        sys.addaudithook(hook)

    def record(self) -> list[str]:
        """All that has been loaded since `start`. It is the same list for as long as nothing new has been."""
        if not self._pending:
            return self._record
        pending, self._pending = self._pending, []
        modules = functools.cache(_module_names)  # Most files need no such list.
        for opened in pending:
            file, state = self._read[opened]
            if file not in self._entries and (entry := self._entry(opened, file, state, modules)):
                self._entries[file] = entry
        found = {
            f"{_WRITTEN if file in self._written and not name.startswith('package:') else version} {name}"
            for file, (name, version) in self._entries.items()
        }
        if found != set(self._record):
            self._record = sorted(found)
        return self._record

    def _note(self, event: str, args: tuple[Any, ...]) -> None:
        path = args[1] if event in ("import", "os.rename") else args[0]
        if not isinstance(path, str | bytes | os.PathLike):  # A descriptor, or an import that has no file yet.
            return
        opened = os.fsdecode(path)
        if event in _LISTINGS:
            if not _is_users_own_listing():
                return
            opened = f"{opened.rstrip('/')}/"
        is_write = event == "os.rename" or (event == "open" and args[2] & _WRITING)
        if (opened in self._read and not is_write) or opened.startswith("/proc/"):
            return
        try:
            file = os.path.abspath(opened) + "/" * (event in _LISTINGS)
            if event.startswith("tempfile."):
                self._temporary.add(file)
            elif is_write:
                self._note_write(file)
            else:
                self._note_read(opened if os.getcwd() == self._cwd else file, file, event == READ_EVENT)
                if opened in self._read and event == "open" and args[1] and _is_users_own_call():  # not os.open
                    self._wanted.add(file)
        except (OSError, ValueError):  # The call that is being watched reports a bad path itself.
            return

    def _note_write(self, file: str) -> None:
        if file not in self._written and not _is_workers_own_call():
            self._written |= (written := {file, f"{os.path.dirname(file)}/"})
            self._pending += [opened for opened, (read, _) in self._read.items() if read in written]

    def _note_read(self, opened: str, file: str, by_compiler: bool) -> None:
        if file.endswith(".pyc") and "/__pycache__/" in file:
            opened = file = importlib.util.source_from_cache(file)
        if package := installed_name(file):
            if package in _FRAMEWORKS or (package not in self._named and not self._is_candidate_importing()):
                return
            self._named.add(package)
        elif not by_compiler and _is_workers_own_call():
            return
        self._read[opened] = file, _state(file)
        self._pending.append(opened)

    def _is_candidate_importing(self) -> bool:
        """False where PyTorch imports a package for its own use, even inside a kernel's call."""
        for top, file in _callers():
            if top in _FRAMEWORKS:
                return False
            if top in self._named or not is_installed(file):
                return True
        return False

    def _entry(self, opened: str, file: str, state: object, modules: _ModuleNames) -> tuple[str, str] | None:
        if package := installed_name(file):
            if package not in sys.modules:
                return None
            if version := self._version_of(package):
                return f"package:{package}", version
        elif self._is_not_the_users(file):
            return None
        if not (name := self._name(opened, file, modules)):
            return None
        if file in self._written:
            return name, _WRITTEN
        if state is None:
            return (name, _ABSENT) if file in self._wanted and not (os.path.lexists(file) or file in sys.path) else None
        version = _hash(file)
        return (name, version if _state(file) == state else _EDITED) if version else None

    def _name(self, opened: str, file: str, modules: _ModuleNames) -> str | None:
        if (real := Path(file).resolve()).is_relative_to(self._folder):
            place, *inside = real.relative_to(self._folder).parts or [""]
            may_be_left_out = place == "kernels" and real.suffix not in SOURCE_SUFFIXES  # of the digest, as a log
            return f"kernels:{'/'.join(inside)}" if may_be_left_out and not file.endswith("/") else None
        if not (module := modules().get(file)):
            return f"file:{opened}"
        depth = module.count(".") + Path(file).name.startswith("__init__.")
        root = Path(file).parents[min(depth, len(Path(file).parents) - 1)]
        inside_root = Path(file).relative_to(root).as_posix()
        if _top_name(inside_root) != module.partition(".")[0]:  # It was loaded by its path, under some other name.
            return f"file:{opened}"
        is_on_path = Path(file) in _on_import_path(inside_root, self._search_path)
        return f"{'module' if is_on_path else 'inserted'}:{inside_root}:{root}"

    def _is_not_the_users(self, file: str) -> bool:
        """Files of the system, of Python and its frameworks, of compile caches, and temporary ones."""
        folder, name = os.path.split(file)
        if file.startswith(_foreign_folders()) or _SYSTEM.match(file) or _METADATA.search(file):
            return True
        if file.startswith(home := os.path.expanduser("~/")) and _CACHE_IN_HOME.match(file.removeprefix(home)):
            return True
        is_built_here = f"{folder}/build.ninja" in self._read or f"{folder}/build.ninja" in self._written
        if is_built_here and _BUILD_PRODUCT.fullmatch(name):
            return True
        return not self._temporary.isdisjoint([file, *map(str, Path(file).parents)])


def changes(record: Iterable[str], kernels: Path | None) -> str:
    """Names what differs from a record now, or is empty. It imports nothing. `kernels` is the kernel folder."""
    entries = {(version, name) for version, _, name in (entry.partition(" ") for entry in record)}
    caches = {name for version, name in entries if version == _WRITTEN}
    found = set()
    for version, name in entries:
        if name not in caches:
            shown, now = _look_up(name, kernels)
            if now and now != version:
                found.add(f"{shown} {'is new' if version == _ABSENT else 'has changed'}")
            elif not now and version != _ABSENT:
                found.add(f"{shown} cannot be found")
    listed = sorted(found)
    return ", ".join(listed[:_MAX_NAMED]) + (f" and {len(listed) - _MAX_NAMED} more" if listed[_MAX_NAMED:] else "")


def module_entries(record: Iterable[str]) -> list[tuple[str, str]]:
    """Those entries of a record that are modules' files, each after the module's name."""
    matches = filter(None, map(_MODULE_ENTRY.match, record))
    return [(match[1].removesuffix("/__init__").replace("/", "."), match.string) for match in matches]


def _look_up(name: str, kernels: Path | None) -> tuple[str, str | None]:
    """What a name stands for in this process, and its version."""
    kind, _, rest = name.partition(":")
    if kind == "package":
        is_hidden = any(not is_installed(place) for place in _places_of(rest, sys.path, imported=True))
        return f"the package {rest}", "not installed" if is_hidden else installed_version(rest)
    if kind == "file":
        return rest, _hash(rest)
    file = kernels / rest if kind == "kernels" and kernels else Path(rest)
    if kind in ("module", "inserted"):
        inside, _, root = rest.partition(":")
        search_path = [root, *sys.path] if kind == "inserted" else [*sys.path, root]
        candidates = _on_import_path(inside, search_path, imported=True)
        file = next(filter(os.path.isfile, candidates), candidates[0] if candidates else Path(root, inside))
    return str(file), _hash(str(file))


def _on_import_path(inside: str, search_path: Sequence[str], imported: bool = False) -> list[Path]:
    """Where an import would look for a file such as mylib/ops.py."""
    below = Path(inside).parts[1:]
    return [Path(place, *below) for place in _places_of(_top_name(inside), search_path, imported)]


def _places_of(top: str, search_path: Sequence[str], imported: bool) -> list[str]:
    """A top-level module's file, or a package's folders. With `imported`, what is imported already comes first."""
    if not top.isidentifier():
        return []
    spec = getattr(sys.modules.get(top), "__spec__", None) if imported else None
    for finder in sys.meta_path:  # An editable install may have a finder of its own.
        spec = spec or finder.find_spec(top, list(search_path) if finder is PathFinder else None)
    return list(filter(None, spec.submodule_search_locations or [spec.origin])) if spec else []


def _top_name(inside: str) -> str:
    return re.split(r"[/.]", inside)[0]


def _module_names() -> dict[str, str]:
    """Of the imported modules, by their files."""
    namespaces = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    files = {name: names.get("__file__") for name, names in namespaces.items()}
    return {os.path.abspath(file): name for name, file in files.items() if isinstance(file, str)}


def _callers() -> Iterator[tuple[str, str]]:
    """The top-level package and the file of each running function, innermost first, but for Python's and loaders'."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = str(frame.f_globals.get("__name__"))
        if (top := name.partition(".")[0]) not in sys.stdlib_module_names and name not in _LOADERS:
            yield top, str(frame.f_globals.get("__file__"))


def _is_workers_own_call() -> bool:
    """The worker writes each of the candidate's files as it unpacks them, and reads them for the digest."""
    return next(_callers(), ("", ""))[0] in ("orchestrator", "ray")


def _is_users_own_call() -> bool:
    return not is_installed(next(_callers(), ("", ""))[1])


def _is_users_own_listing() -> bool:
    """Python lists the folders of the import path, on behalf of whoever imports."""
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    in_python = takewhile(lambda name: name == __name__ or name.partition(".")[0] in sys.stdlib_module_names, names)
    return not any("importlib" in name for name in in_python) and _is_users_own_call()


def _foreign_folders() -> tuple[str, ...]:
    of_tools = [os.environ.get(name) for name in _TOOL_FOLDERS]
    of_frameworks = [folder for name in _FRAMEWORKS for folder in getattr(sys.modules.get(name), "__path__", ())]
    return tuple(f"{os.path.abspath(folder)}/" for folder in [*of_tools, *of_frameworks, *_python_folders()] if folder)


@functools.cache
def _python_folders() -> list[str]:
    inside = [f"{prefix}/{name}" for prefix in (sys.prefix, sys.base_prefix) for name in ("bin", "include", "targets")]
    return [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), *inside]


def _state(file: str) -> object:
    if not (os.path.isfile(file) or _is_folder(file)):
        return None
    found = os.stat(file)
    return found.st_mtime_ns, found.st_size


def _hash(file: str) -> str | None:
    """None for what is no ordinary file. A stored name may be any path, such as that of a pipe that never ends."""
    if not (os.path.isfile(file) or _is_folder(file)) or os.path.realpath(file).startswith("/proc/"):
        return None
    try:
        if _is_folder(file):
            names = sorted(name for name in os.listdir(file) if not name.startswith((".", "__pycache__")))
            return hashlib.sha256(os.fsencode("/".join(names))).hexdigest()[:16]
        with open(file, "rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:16]
    except OSError:
        return None


def _is_folder(file: str) -> bool:
    return file.endswith("/") and os.path.isdir(file)
