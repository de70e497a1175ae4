"""Imports a kernel folder so that `import impl` means the importing operator's own impl.py.

Python keeps one module for each name, so the first `impl` to be imported would serve every operator. Here the folder
becomes a package with a private name, and each of its modules gets an `__import__` that turns a helper's plain name
into its name in that package. The rest of the process never sees the helpers, so they hide no library from it.
"""

import builtins
import contextlib
import importlib
import importlib.abc
import importlib.util
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.backends.loading.folder_layout import implementations
from orchestrator.backends.loading.fresh_import import SourceLoader, find_module, user_modules

# A kernel folder often has a torch.py or a triton.py, and no kernel that says `import torch` means it.
NEVER_HELPERS = frozenset({"__future__", "orchestrator", "torch", "triton"})
_package_numbers = itertools.count(1)


class KernelPackage:
    """One kernel folder as a package, and the import hook that finds its modules."""

    def __init__(self, root: Path) -> None:
        self.root, self.name = root, f"_kernels_{next(_package_numbers)}"
        self._path_seen = list(sys.path)
        self._added_folders: dict[Path, list[Path]] = defaultdict(list)  # what each home's code put on sys.path
        sys.meta_path.insert(0, self)

    def load(self, file: Path) -> ModuleType:
        name = f"{self._module_name(file.parent)}.{file.stem.replace('.', '_')}"
        if name in sys.modules:  # another kernel has imported it
            return sys.modules[name]
        spec = importlib.util.spec_from_file_location(name, file, loader=_HelperAwareLoader(name, file, self))
        assert spec and spec.loader
        importlib.import_module(spec.parent or self.name)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with self._on_sys_path(self.home_of(file)):
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        return module

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top, *parts = name.split(".")
        if top != self.name:
            return None
        folder = self.root.joinpath(*parts)
        if not parts or (len(parts) == 1 and implementations(folder)):
            spec = ModuleSpec(name, _FolderLoader(self), is_package=True)
            spec.submodule_search_locations = [str(folder)]
            return spec
        found = next(filter(None, (find_module(name, parent) for parent in path or [])), None)
        if found and found.origin and isinstance(found.loader, SourceLoader):
            found.loader = _HelperAwareLoader(name, Path(found.origin), self)
        return found

    def home_of(self, file: Path) -> Path:
        """The folder of the operator that a file belongs to, or the root for a file that all of them share."""
        top = self.root / file.relative_to(self.root).parts[0]
        return top if implementations(top) else self.root

    def helper_name(self, name: str, importer: Path, home: Path) -> str | None:
        """The full name of the helper that `import name` means in a file, if it means one."""
        if name in NEVER_HELPERS:
            return None
        around = [folder for added in self._added_folders.values() for folder in added if folder in importer.parents]
        folders = [*around, *self._added_folders[home], home, *self._added_folders[self.root], self.root]
        specs = [spec for folder in folders if (spec := find_module(f"{self._module_name(folder)}.{name}", folder))]
        for spec in specs:
            # A random.py that says `import random` means the library. A package that names itself means itself.
            if spec.origin and (spec.submodule_search_locations or Path(spec.origin) != importer):
                is_operator = spec.submodule_search_locations and implementations(Path(spec.origin).parent)
                if not (is_operator or _is_plugin(name, Path(spec.origin))):
                    return spec.name
        # As in Python, a mere folder comes after the libraries: the operator copy/ does not hide `import copy`.
        packages = [spec.name for spec in specs if spec.submodule_search_locations]
        return packages[0] if packages and not _is_library(name) else None

    def adopt_sys_path(self, home: Path) -> None:
        """Takes the folders of this package that code has just put on sys.path, and keeps them for that code alone."""
        if sys.path == self._path_seen:
            return
        added = [entry for entry in sys.path if entry not in self._path_seen and self._folder_at(entry)]
        folders = [*filter(None, map(self._folder_at, added)), *self._added_folders[home]]
        self._added_folders[home] = list(dict.fromkeys(folders))
        sys.path[:] = self._path_seen = [entry for entry in sys.path if entry not in added]

    @contextlib.contextmanager
    def _on_sys_path(self, home: Path) -> Iterator[None]:
        """Lets code that goes round `__import__` find helpers while a kernel loads, and then forgets what it found."""
        before = set(sys.modules)
        # The trailing slashes tell these entries from any that the kernel adds.
        entries = [f"{home}/", f"{self.root}/"]
        sys.path += entries
        self._path_seen = list(sys.path)
        try:
            yield
        finally:
            self.adopt_sys_path(home)
            sys.path[:] = self._path_seen = [entry for entry in sys.path if entry not in entries]
            folders = {home, self.root, *self._added_folders[home]}
            new = set(sys.modules) - before
            strays = {name for name in new if "." not in name and name != self.name and _lies_in(name, folders)}
            for name in new:
                if name.partition(".")[0] in strays - NEVER_HELPERS:
                    del sys.modules[name]

    def _folder_at(self, entry: object) -> Path | None:
        real, root = Path(str(entry)).resolve(), self.root.resolve()
        return self.root / real.relative_to(root) if real.is_relative_to(root) else None

    def _module_name(self, folder: Path) -> str:
        return ".".join([self.name, *folder.relative_to(self.root).parts])


class _HelperAwareLoader(SourceLoader):
    """Runs a module with an `__import__` of its own, which its functions keep for imports that they make later."""

    def __init__(self, name: str, file: Path, package: KernelPackage) -> None:
        super().__init__(name, str(file))
        self._file, self._package, self._home = file, package, package.home_of(file)
        self._helper_names: dict[str, str | None] = {}

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top, dot, rest = name.partition(".")
        if not level and (helper := self._helper_name(top)):
            module = builtins.__import__(helper + dot + rest, globals, locals, fromlist)
            return module if fromlist else sys.modules[helper]
        module = builtins.__import__(name, globals, locals, fromlist, level)
        return self._importlib() if module is importlib else module

    def _helper_name(self, name: str) -> str | None:
        self._package.adopt_sys_path(self._home)
        if name in self._helper_names:
            return self._helper_names[name]
        found = self._package.helper_name(name, self._file, self._home)
        if found or name in sys.modules:  # a name that nothing has yet may turn up after a change to sys.path
            self._helper_names[name] = found
        return found

    def _importlib(self) -> ModuleType:
        """A stand-in for importlib, whose `import_module` finds helpers as this module's import statements do."""

        def import_module(name: str, package: str | None = None) -> ModuleType:
            top, dot, rest = name.partition(".")
            return importlib.import_module(((top and self._helper_name(top)) or top) + dot + rest, package)

        stand_in = ModuleType("importlib")
        vars(stand_in).update(import_module=import_module, __getattr__=lambda name: getattr(importlib, name))
        return stand_in


class _FolderLoader(importlib.abc.Loader):
    """Makes a package of the root or of an operator's folder.

    Its __init__.py is often written for another use of the folder, so it runs only when a name is wanted from it.
    """

    def __init__(self, package: KernelPackage) -> None:
        self._package = package

    def exec_module(self, module: ModuleType) -> None:
        folder = Path(module.__path__[0])

        def attribute(name: str) -> Any:
            if name.startswith("__") or find_module(name, folder):
                raise AttributeError(name)
            del vars(module)["__getattr__"]
            _HelperAwareLoader(module.__name__, folder / "__init__.py", self._package).exec_module(module)
            return getattr(module, name)

        if (folder / "__init__.py").is_file():
            vars(module)["__getattr__"] = attribute


def _is_plugin(name: str, file: Path) -> bool:
    """A helper that is also a plugin has run already, and would define its operators twice."""
    loaded = getattr(sys.modules.get(name), "__file__", None)
    return name in user_modules and loaded is not None and Path(loaded).read_bytes() == file.read_bytes()


def _is_library(name: str) -> bool:
    spec = PathFinder.find_spec(name)
    return name in sys.stdlib_module_names or name in user_modules or bool(spec and spec.origin)


def _lies_in(name: str, folders: set[Path]) -> bool:
    """Whether an imported top-level module or package came from one of these folders."""
    spec = getattr(sys.modules[name], "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return name not in user_modules and any(Path(place).parent in folders for place in places or [])
