"""Finds the statements of the user's files that a value depends on: a program slice. It runs none of them.

A tensor has no values while it is planned, and the insides of a library's object change with the library's version.
So such objects are known by the source that makes and changes them. In doubt, a statement is taken in.
"""

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.operators.problems.files import data_file
from orchestrator.operators.problems.statements import (
    IMPORTS,
    SourceFile,
    Statement,
    free_names,
    imported_as,
    root_name,
    walk,
)
from orchestrator.platform.source_files import is_library

# These are never the user's code, even where they run from a checkout.
STANDARD_PACKAGES = {"torch", "triton", "orchestrator", *sys.stdlib_module_names}
_USUAL_ALIASES = {"F": "torch.nn.functional", "np": "numpy", "tl": "triton.language", "th": "torch"}
_READS_ANY_GLOBAL = {"globals", "eval", "exec"}
_SEEDS = re.compile(r"seed\(|set_rng_state\(")
_DRAWS = re.compile(
    r"rand|normal|uniform|bernoulli|multinomial|poisson|exponential|sample|init\.|[A-Z]\w*\("
)  # or any layer
_TORCH_SETTING = re.compile(r"torch\.(set_default_(dtype|tensor_type)|set_float32|set_flush|use_determ|backends\.)")


class UserCode:
    """A problem's file and the user's modules that it can import, each parsed once."""

    def __init__(self, path: Path, source: str | None = None) -> None:
        """With `source`, the code is not a file of its own, and cannot import what lies beside `path`."""
        self.main = SourceFile(path, path.read_bytes() if source is None else source)
        self._beside = [path.parent] if source is None else []
        self._files = {path: self.main}
        self._modules: dict[str, SourceFile | None] = {}
        self._data_digests: dict[Path, str] = {}

    def file(self, path: Path) -> SourceFile:
        if path not in self._files:
            self._files[path] = SourceFile(path, path.read_bytes())
        return self._files[path]

    def module(self, name: str, importer: SourceFile, level: int = 0) -> SourceFile | None:
        """The file that an import loads, if it is the user's. `level` counts the dots of a relative import."""
        if level:
            return self._first_in(importer.path.parents[level - 1 : level], name)
        if name not in self._modules:
            package = name.partition(".")[0]
            folders = [Path(entry).absolute() for entry in sys.path]
            # An editable install need not be on the path.
            folders += [Path(folder).parent for folder in getattr(sys.modules.get(package), "__path__", ())]
            searched = [*self._beside, *(folder for folder in folders if not is_library(folder))]
            self._modules[name] = None if package in STANDARD_PACKAGES else self._first_in(searched, name)
        return self._modules[name]

    def data_digest(self, file: SourceFile, text: str) -> str | None:
        """A hash of the data file that a string in the code names, if it names one."""
        path = data_file(file.path, text)
        if not (path and (self._beside or Path(text).is_absolute())):
            return None
        if path not in self._data_digests:
            with path.open("rb") as data:
                self._data_digests[path] = f"{path.name} {hashlib.file_digest(data, 'sha256').hexdigest()}"
        return self._data_digests[path]

    def _first_in(self, folders: Iterable[Path], name: str) -> SourceFile | None:
        for folder in folders:
            stem = folder.joinpath(*name.split("."))
            for path in (stem / "__init__.py", Path(f"{stem}.py")):
                if path.is_file():
                    return self.file(path)
        return None


@dataclass
class Slice:
    code: UserCode
    statements: set[Statement] = field(default_factory=set)
    _variables: set[tuple[SourceFile, str]] = field(default_factory=set)
    _imports: set[tuple[Statement, str]] = field(default_factory=set)  # those whose bound name does not tell what it is
    _data_files: set[str] = field(default_factory=set)

    def add_variable(self, file: SourceFile, name: str) -> None:
        if (file, name) in self._variables:
            return
        self._variables.add((file, name))
        for statement in [*file.binding(name), *file.binding("*")]:
            if isinstance(statement.node, IMPORTS):
                self._imports.update((statement, text) for text in self._add_import(file, statement.node, name))
            else:
                self.add_statements([statement])

    def add_statements(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if statement not in self.statements:
                self.statements.add(statement)
                self._add_code(statement.file, [statement.node])

    def add_unnamed_dependencies(self, file: SourceFile, nodes: list[ast.AST]) -> None:
        """Adds what code reaches other than by a global's name: imports, custom operators, data files and `eval`."""
        for node in walk(nodes):
            match node:
                case ast.Import() | ast.ImportFrom():
                    self._add_import(file, node, None)
                case ast.Call(func=ast.Name(id=name)) if name in _READS_ANY_GLOBAL and not file.binding(name):
                    self.add_statements(file.statements)
                case ast.Attribute(value=ast.Attribute(attr="ops"), attr=namespace) if namespace != "aten":
                    self._add_operator_library(namespace)
                case ast.Constant(value=str(text)):
                    self.add_data_file(file, text)

    def add_data_file(self, file: SourceFile, text: str) -> None:
        self._data_files.update(filter(None, [self.code.data_digest(file, text)]))

    def add_side_effects(self) -> None:
        """Adds the statements that may change something in the slice, until there are no more."""
        size = None
        while size != len(self.statements):
            size = len(self.statements)
            for file in {self.code.main, *(file for file, _ in self._variables)}:
                others = [one for one in file.statements if one.runs_on_import and one not in self.statements]
                self.add_statements([one for one in others if self._is_changed_by(one)])
                self.add_statements(self._earlier_draws(file))

    def text(self, without: set[Statement]) -> list[str]:
        """The slice's source, in an order that depends neither on the files' names nor on the order of definitions."""
        kept = {one for one in self.statements - without if not isinstance(one.node, IMPORTS)}
        parts = [one.text for one in kept if one.is_definition]
        for file in {one.file for one in kept if not one.is_definition}:
            parts.append("\n".join(one.text for one in file.statements if one in kept and not one.is_definition))
        return sorted([*parts, *{text for one, text in self._imports if one not in without}, *self._data_files])

    def _add_code(self, file: SourceFile, nodes: list[ast.AST]) -> None:
        for name in {name for node in nodes for name in free_names(node)}:
            self.add_variable(file, name)
        self.add_unnamed_dependencies(file, nodes)

    def _add_import(self, file: SourceFile, node: ast.Import | ast.ImportFrom, name: str | None) -> list[str]:
        """Adds what the import binds to `name`, or with None all. Returns the imports that a name does not tell."""
        untold = []
        parent, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
        for alias in node.names:
            if name and imported_as(alias) not in (name, "*"):
                continue
            dotted = f"{parent}.{alias.name}".lstrip(".")
            home = self.code.module(parent, file, level) if parent or level else None
            modules = [self.code.module(dotted, file, level)]
            if isinstance(node, ast.Import) and not alias.asname:  # `import a.b` binds `a`.
                modules += [self.code.module(dotted[: dot.start()], file) for dot in re.finditer(r"\.", dotted)]
            if home and alias.name == "*" and not name:
                modules.append(home)
            elif home:
                self.add_variable(home, name if name and alias.name == "*" else alias.name)
            for module in filter(None, modules):
                self._variables.add((module, "*"))
                self.add_statements(module.statements)
            is_renamed = alias.asname not in (None, dotted.rpartition(".")[2])
            is_third_party = parent and not (home or any(modules) or parent.partition(".")[0] in STANDARD_PACKAGES)
            if is_third_party or (is_renamed and _USUAL_ALIASES.get(imported_as(alias)) != dotted):
                untold.append(f"{dotted} as {imported_as(alias)}")
        return untold

    def _add_operator_library(self, namespace: str) -> None:
        """Adds the statements that name the namespace of `torch.ops.NAMESPACE`, in the main file or its imports."""
        if (self.code.main, f"{namespace}::") in self._variables:
            return
        self._variables.add((self.code.main, f"{namespace}::"))
        everything = Slice(self.code, _variables={(self.code.main, f"{namespace}::")})
        everything.add_statements(self.code.main.statements)
        files = {file for file, _ in everything._variables}
        naming = re.compile(rf"'{re.escape(namespace)}(::|')")
        self.add_statements(one for file in files for one in file.statements if naming.search(one.text))

    def _reach_of(self, statement: Statement) -> "Slice":
        """What a statement may use while its file is imported."""
        reach = Slice(self.code)
        reach._add_code(statement.file, statement.runs_on_import)
        return reach

    def _is_changed_by(self, statement: Statement) -> bool:
        if _changes_torch(statement):
            return True
        if not self.statements:
            return False
        reach = self._reach_of(statement)
        shared = reach.statements & self.statements
        written = {(one.file, name) for one in [statement, *reach.statements] for name in one.written_names}
        if statement.is_definition:  # A decorator may register the function with an object.
            members = (one for one in walk(statement.runs_on_import) if isinstance(one, ast.Attribute))
            written = {(statement.file, root_name(one) or "") for one in members}
        elif not written:
            return False
        targets = Slice(self.code)  # the functions, classes, modules and constants that are written to by name
        for file, name in written:
            if not any(one.holds_state for one in file.binding(name)):
                targets.add_variable(file, name)
        return any(one.holds_state for one in shared) or not targets.statements.isdisjoint(shared)

    def _earlier_draws(self, file: SourceFile) -> list[Statement]:
        """A random constant depends on the seed, and on all that was drawn before it."""
        if not any(one.file is file and one.holds_state for one in self.statements):
            return []
        run = [one for one in file.statements if one.runs_on_import and not one.is_definition]
        texts = {one: "\n".join([one.text, *self._reach_of(one).text(set())]) for one in run}
        draws = [at for at, one in enumerate(run) if one in self.statements and _DRAWS.search(texts[one])]
        earlier = run[: max(draws, default=0)]
        seeds = [at for at, one in enumerate(earlier) if _SEEDS.search(texts[one])]
        since_seed = earlier[seeds[0] :] if seeds else []
        return [one for one in since_seed if _SEEDS.search(texts[one]) or _DRAWS.search(texts[one])]


def _changes_torch(statement: Statement) -> bool:
    """Whether it changes a setting that decides results, or replaces a function of PyTorch."""
    if statement.is_definition:
        return False
    is_setting = statement.written_names and _TORCH_SETTING.search(statement.text)
    return bool(is_setting) or any("torch" in one.text for one in _imports_assigned_through(statement))


def _imports_assigned_through(statement: Statement) -> Iterator[Statement]:
    for node in ast.walk(statement.node):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from (one for one in statement.file.binding(root_name(node) or "") if isinstance(one.node, IMPORTS))
