"""Tells from a module's text whether running it could leave anything behind once it is unloaded.

It errs towards yes, which costs only the start of a new worker.
"""

import ast
import re
import sys
from collections.abc import Collection, Iterator

_LIBRARIES = frozenset({"torch", "triton", "numpy", "orchestrator"}) | sys.stdlib_module_names
# Names that load native code, start something, register something, or reach the state of other modules.
_LASTING = re.compile(
    r"(set|register|enable|disable|use|add)_\w+|_dynamo|_inductor|_C|compiler?|library|script|knobs|backends"
    r"|cpp_extension|load_library|ctypes|threading|_thread|concurrent|multiprocessing|subprocess|signal|atexit|gc|mock"
    r"|builtins|importlib|__import__|modules|meta_path|setattr|delattr|exec|eval|vars|__dict__|CUDAGraph|putenv"
    r"|__enter__"
)


def lasting_effect(source: bytes, own_modules: Collection[str]) -> str | None:
    """What in the text might, such as "imports liger_kernel". `own_modules` are unloaded along with it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return "is not Python"
    nodes = list(ast.walk(tree))
    imports = [(bound, path) for node in nodes for bound, path in _imports(node) if path[0] not in own_modules]
    imported = {bound for bound, _ in imports}
    if library := next((path[0] for _, path in imports if path[0] not in _LIBRARIES), None):
        return f"imports {library}"
    used = [name for _, path in imports if path[0] != "orchestrator" for name in path]
    used += [name for node in nodes for name in _path_of(node, imported)]
    used += [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr == "__enter__"]
    if name := next(filter(_LASTING.fullmatch, used), None):
        return f"uses {name}"
    for node in nodes:
        is_changed = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_changed and _path_of(node, imported):
            return f"changes {ast.unparse(node)}"
    return None


def _imports(node: ast.AST) -> Iterator[tuple[str, list[str]]]:
    """Each name that a statement binds, with the dotted path of what it imports."""
    if isinstance(node, ast.Import):
        yield from ((alias.asname or alias.name.partition(".")[0], alias.name.split(".")) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield from ((alias.asname or alias.name, [*node.module.split("."), alias.name]) for alias in node.names)


def _path_of(node: ast.AST, imported: Collection[str]) -> list[str]:
    """The names in an expression such as `os.environ[key]`, if it starts at a library or a built-in that matters."""
    if isinstance(node, ast.Name):
        is_built_in = node.id in ("setattr", "delattr", "exec", "eval", "vars", "__import__")
        return [node.id] if node.id in imported or is_built_in else []
    if isinstance(node, ast.Attribute | ast.Subscript) and (path := _path_of(node.value, imported)):
        return [*path, node.attr] if isinstance(node, ast.Attribute) else path
    return []
