"""Which files under `suite.path` hold problems, and which others those need. It goes by their text, and runs none."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError, suggestion
from orchestrator.operators.problems.naming import plain_name
from orchestrator.platform.paths import user_path
from orchestrator.platform.source_files import files_in, syntax_tree

SHIPPED, COLLECTIVES = Path(__file__).with_name("llm.py"), Path(__file__).with_name("collectives.py")

_DECORATOR = re.compile(r"\bproblem\s*\(")
_MODEL = re.compile(r"(?m)^class Model\b")
_DATA_FILE = re.compile(r"[^\n\0]{1,250}\.(json|ya?ml|toml|pth?|np[yz]|safetensors|bin|pkl|cuh?|cpp|h)")
_MAX_DATA_BYTES = 16 << 20
_ROW_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".feather", ".gz"}
NEW_MODEL = re.compile(r"(?m)^(class ModelNew\b|ModelNew *=)")


class Format(Enum):
    DECORATED = auto()
    KERNELBENCH = auto()
    DEFINITION = auto()  # SOL-ExecBench's and flashinfer-bench's.


@dataclass(frozen=True)
class ProblemFile:
    path: Path
    format: Format
    name: str | None  # Of its one problem. A file of decorated functions tells its names only when it is run.

    def may_define(self, name: str) -> bool:
        return name == self.name if self.name else bool(re.search(rf"\b{re.escape(name)}\b", text_of(self.path)))


def text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def of_suite(name: str | None, path: str | None) -> list[ProblemFile]:
    """Those that a suite runs. The path of `suite=edge` may hold rows instead, and then no code beside them runs."""
    if name == "edge" and path:
        with contextlib.suppress(UserError, OSError):
            return [] if any(_holds_rows(file) for file in _files_under(path)) else under(path)
    if name == "collectives" and not path:
        return problem_files([COLLECTIVES])
    return under(path) if name == "problems" else []


def under(typed: str | None) -> list[ProblemFile]:
    """Those in a file, a folder or a glob. Without one, ours."""
    if not typed:
        return problem_files([SHIPPED])
    try:
        found = problem_files(_files_under(typed))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not found:
        raise UserError(
            f"suite.path={typed} holds no problem: no function under @orchestrator.problem, no KernelBench Model, and "
            "no definition in JSON. Rows of operators are read with suite=file."
        )
    return found


def _files_under(typed: str) -> list[Path]:
    path = user_path(typed).absolute()
    places = [path] if path.exists() else sorted(Path(path.anchor).glob(str(path.relative_to(path.anchor))))
    if not places:
        siblings = [str(other) for other in path.parent.glob("*")]
        raise UserError(f"suite.path={typed} does not exist.{suggestion(str(path), siblings)}")
    return list(dict.fromkeys(file for place in places for file in files_in(place)))


def _holds_rows(file: Path) -> bool:
    """A definition and its workloads are JSON too, but a trace is far larger."""
    is_trace = file.suffix == ".json" and file.stat().st_size > _MAX_DATA_BYTES
    return is_trace or bool(_ROW_SUFFIXES.intersection(file.suffixes))


def problem_files(paths: Iterable[Path]) -> list[ProblemFile]:
    return [found for path in paths if (found := _recognised(path))]


def _recognised(path: Path) -> ProblemFile | None:
    text = text_of(path) if path.suffix in (".py", ".json") else ""
    if path.suffix == ".json":
        if not ('"axes"' in text and '"reference"' in text) and path.name != "definition.json":
            return None
        # One that does not parse is still a problem, whose case says so.
        name = json_object(text).get("name") or (path.parent.name if path.stem == "definition" else path.stem)
        return ProblemFile(path, Format.DEFINITION, plain_name(str(name)))
    if text and (_names_decorator(path) or _borrows_decorator(path)):
        return ProblemFile(path, Format.DECORATED, None)
    if _MODEL.search(text) and "get_inputs" in text and not NEW_MODEL.search(text):
        return ProblemFile(path, Format.KERNELBENCH, plain_name(path.stem))
    return None


def _names_decorator(path: Path) -> bool:
    """Whether a file calls `orchestrator.problem`, or takes it to give it another name."""
    text = text_of(path)
    if "orchestrator" not in text or "problem" not in text:
        return False
    # The text alone must do for a file that does not parse, so that its case can say so.
    return bool(_DECORATOR.search(text)) or any(map(_is_decorator, ast.walk(syntax_tree(path))))


def _is_decorator(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        is_ours = str(node.module).partition(".")[0] == "orchestrator"
        return is_ours and any(alias.name in ("problem", "*") for alias in node.names)
    return isinstance(node, ast.Attribute) and node.attr == "problem"


def _borrows_decorator(path: Path) -> bool:
    """Whether a file decorates a function with something from a module beside it that has `orchestrator.problem`."""
    nodes = list(ast.walk(syntax_tree(path)))
    decorators = [one for node in nodes for one in getattr(node, "decorator_list", ())]
    decorators += [node.func for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Call)]
    if not decorators:
        return False
    borrowed: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [module for name in _modules_in(node) for module in _modules_beside(path, name)]
            if any(_names_decorator(file) for module in modules for file in (module, *_helpers(module))):
                borrowed |= {alias.asname or alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.FunctionDef) and borrowed & _names_in(node):
            borrowed |= {node.name} if isinstance(node, ast.FunctionDef) else _names_in(node, ast.Store)
    return "*" in borrowed or any(borrowed & _names_in(decorator) for decorator in decorators)


def _names_in(node: ast.AST, context: type = ast.Load) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, context)}


def json_object(text: str) -> dict[str, Any]:
    """Empty for anything but an object."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def companions(file: ProblemFile) -> list[Path]:
    """The other files that a worker needs to load this one."""
    if file.format is not Format.DEFINITION:
        helpers = _helpers(file.path)
        return [*helpers, *sorted({data for path in (file.path, *helpers) for data in _data_files_beside(path)})]
    workloads = workload_files(file.path)
    named = {name for path in workloads for name in re.findall(r'"path": *"([^"]+)"', text_of(path))}
    return [*workloads, *filter(None, (tensor_file(file.path, name) for name in sorted(named)))]


def workload_files(definition: Path) -> list[Path]:
    """Beside the definition, or at the same place under `workloads/` or `traces/` as it has under `definitions/`."""
    places = [definition.with_suffix(".jsonl"), definition.with_name("workload.jsonl")]
    for folder in definition.parents:
        if folder.name == "definitions":
            inside = definition.relative_to(folder).with_suffix(".jsonl")
            places += [folder.parent / name / inside for name in ("workloads", "traces/workloads", "traces")]
    return [place for place in places if place.is_file()][:1]


def tensor_file(definition: Path, name: str) -> Path | None:
    """A workload gives a path from the top of its data set, which is some folder above the definition."""
    places = (folder / name for folder in definition.parents)
    return next((place for place in places if place.suffix == ".safetensors" and place.is_file()), None)


def data_file(source: Path, text: str) -> Path | None:
    """The file of settings, weights or C++ that a string in `source` names: in full, or beside it and small."""
    path = source.parent / text
    if not (_DATA_FILE.fullmatch(text) and os.path.isfile(path)):  # noqa: PTH113, since any string may be tried
        return None
    return path if Path(text).is_absolute() or path.stat().st_size <= _MAX_DATA_BYTES else None


def _data_files_beside(source: Path) -> Iterator[Path]:
    nodes = ast.walk(syntax_tree(source))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return filter(None, (data_file(source, text) for text in texts if not Path(text).is_absolute()))


def _helpers(path: Path) -> list[Path]:
    """The modules and packages beside a file that it imports, directly or through each other."""
    found, waiting = {path}, [path]
    while waiting:
        for name in _modules_in(syntax_tree(waiting.pop())):
            for helper in _modules_beside(path, name):
                if helper not in found:
                    found.add(helper)
                    waiting.append(helper)
    return sorted(found - {path})


def _modules_beside(path: Path, imported: str) -> list[Path]:
    """The module, or all of the package, that importing this name finds beside a file."""
    name = imported.partition(".")[0]
    if name in ("orchestrator", "torch", "triton"):
        return []
    return [file for file in (path.with_name(f"{name}.py"), *path.with_name(name).rglob("*.py")) if file.is_file()]


def imported_in_functions(path: Path) -> set[str]:
    """The modules that a file, or a helper beside it, imports only once one of its functions is called."""
    nodes = (node for file in (path, *_helpers(path)) for node in ast.walk(syntax_tree(file)))
    return {module for node in nodes if isinstance(node, ast.FunctionDef) for module in _modules_in(node)}


def _modules_in(code: ast.AST) -> list[str]:
    nodes = list(ast.walk(code))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return modules + [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
