"""A source file's top-level statements, with the names that each one binds, reads and may write through."""

import ast
import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAIN_GUARD = re.compile(r"__name__ == '__main__'|'__main__' == __name__")


def parsed(source: str | bytes) -> ast.Module:
    """The syntax tree, without docstrings."""
    tree = ast.parse(source.removeprefix("\ufeff") if isinstance(source, str) else source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in walk(nodes) if isinstance(node, ast.Name)}


def first_line(node: ast.stmt | ast.Lambda) -> int:
    return min(one.lineno for one in [node, *getattr(node, "decorator_list", [])])


def root_name(node: ast.AST) -> str | None:
    """`layer` for `layer.weight[0].fill_(1)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


class SourceFile:
    def __init__(self, path: Path, source: str | bytes) -> None:
        self.path, self.tree = path, parsed(source)
        self._decorator_names = {"problem"}
        for node in ast.walk(self.tree):
            match node:
                case ast.alias(name="problem", asname=str(name)):
                    self._decorator_names.add(name)
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Attribute(attr="problem")):
                    self._decorator_names.add(name)

    @cached_property
    def statements(self) -> list["Statement"]:
        """Those that run when the file is imported."""
        return [Statement(self, node) for node in self.tree.body if not _is_main_guard(node)]

    def binding(self, name: str) -> list["Statement"]:
        return [statement for statement in self.statements if name in statement.binds]

    def at_line(self, line: int) -> list["Statement"]:
        written = (one for one in self.statements if not isinstance(one.original, ast.Pass))
        return [one for one in written if first_line(one.original) <= line <= (one.original.end_lineno or line)]

    def is_problem_decorator(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in self._decorator_names


@dataclass(eq=False)
class Statement:
    file: SourceFile
    original: ast.stmt

    @cached_property
    def node(self) -> ast.stmt:
        """Without the annotations of functions, and without the settings of problems other than `inputs`."""
        stripped = copy.deepcopy(self.original)
        for node in ast.walk(stripped):
            if isinstance(node, ast.arg):
                node.annotation = None
            elif isinstance(node, FUNCTIONS):
                node.returns = None
            elif isinstance(node, ast.Call) and self.file.is_problem_decorator(node):
                node.keywords = [keyword for keyword in node.keywords if keyword.arg in ("inputs", None)]
        return stripped

    @cached_property
    def text(self) -> str:
        return ast.unparse(self.node)

    @cached_property
    def binds(self) -> set[str]:
        return set(_bound_names(self.original))

    @cached_property
    def is_definition(self) -> bool:
        return isinstance(self.original, DEFINITIONS)

    @cached_property
    def holds_state(self) -> bool:
        """Whether what it binds may be an object that later statements change."""
        if isinstance(self.original, ast.Assign | ast.AnnAssign):
            return not isinstance(self.original.value, ast.Constant)
        return not isinstance(self.original, (*IMPORTS, *DEFINITIONS))

    @cached_property
    def runs_on_import(self) -> list[ast.AST]:
        """Of a function or a class, that is its decorators."""
        if isinstance(self.node, DEFINITIONS):
            return [one for one in self.node.decorator_list if not self.file.is_problem_decorator(one)]
        return [] if isinstance(self.node, IMPORTS) else [self.node]

    @cached_property
    def written_names(self) -> set[str]:
        """The names through which it, or a function in it, may change an object or a global. Constructors aside."""
        constructors = (node for node in ast.walk(self.node) if getattr(node, "name", None) == "__init__")
        inside_constructors = {id(node) for node in walk(constructors) if not isinstance(node, ast.Global)}
        nodes = (node for node in ast.walk(self.node) if id(node) not in inside_constructors)
        return {name for node in nodes for name in self._written_by(node) if name}

    def _written_by(self, node: ast.AST) -> Iterable[str | None]:
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return [root_name(node)]
            case ast.AugAssign(target=target):
                return [root_name(target)]
            case ast.Global(names=names):
                return names
            case ast.Call(func=ast.Attribute(attr=method)) if method.endswith("_"):
                return [root_name(node)]
            case ast.Expr(value=ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[target, *_])):
                return [root_name(target)]
            case ast.Expr(value=ast.Call(func=called)) if not self.file.is_problem_decorator(called):
                # A call whose result is dropped is made for its effect. A function of this file speaks for itself.
                is_defined_here = any(one.is_definition for one in self.file.binding(ast.unparse(called)))
                return [] if is_defined_here or root_name(called) == "print" else [root_name(called)]
        return []


def free_names(node: ast.AST) -> set[str]:
    """The names in a piece of code, but for the local variables of its functions and comprehensions."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Global):
        return set(node.names)
    found = {name for child in ast.iter_child_nodes(node) for name in free_names(child)}
    if isinstance(node, _COMPREHENSIONS):
        return found - names_in(loop.target for loop in node.generators) | free_names(node.generators[0].iter)
    if not isinstance(node, (*FUNCTIONS, ast.Lambda)):
        return found
    body = node.body if isinstance(node.body, list) else [node.body]
    local = {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
    local |= {name for statement in body for name in _bound_names(statement)}
    local -= {name for one in walk(body) if isinstance(one, ast.Global) for name in one.names}
    return found - local | names_in([node.args, *getattr(node, "decorator_list", [])])


def imported_as(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield imported_as(node)
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and bool(_MAIN_GUARD.fullmatch(ast.unparse(node.test)))
