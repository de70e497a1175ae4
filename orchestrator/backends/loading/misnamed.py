"""Names the kernel files of a folder that would never run, with the closest known name as a hint."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from orchestrator.backends.loading import folder_layout
from orchestrator.errors import suggestion
from orchestrator.operators.aten_list import aten_operators
from orchestrator.operators.migration import MIGRATIONS
from orchestrator.operators.problems import naming
from orchestrator.operators.problems.files import ProblemFile
from orchestrator.platform.source_files import files_in

_KERNEL_FUNCTION = re.compile(r"(?m)^(?:def +)?(\w+)_kernel_impl *[(=]")
# The dispatcher turns each of these into another operator, so a trace of a model never has them.
_NEVER_TRACED = {"softmax": "_softmax", "log_softmax": "_log_softmax"}
_NEVER_TRACED |= {name: f"native_{name}" for name in ("layer_norm", "batch_norm", "group_norm", "dropout")}


def naming_mistakes(
    root: Path, found: dict[str, list[folder_layout.Implementation]], problems: list[ProblemFile], has_plugins: bool
) -> Iterator[str]:
    """Yields a sentence for each. `found` has the kernels that are laid out correctly, by the name that they serve."""
    operators = _operator_names()
    for name, (first, *_) in found.items():
        if problems:  # The folder may also hold kernels of operators, and other projects' solutions.
            is_laid_out = "_implementation" in first.file.name and name not in operators
            if is_laid_out and not any(problem.may_define(name) for problem in problems):
                yield f"{first.file} will not run, since the suite has no problem {name}."
        elif name in _NEVER_TRACED:
            right = _NEVER_TRACED[name]
            yield f"{first.file} serves aten.{name}, which models do not call. For their cases, name it {right}."
        elif operators and name not in operators and not (has_plugins and _may_be_custom(name)):
            spelled = name.removeprefix("aten.").replace(".", "__").removesuffix("__default")
            hint = suggestion(spelled, operators)
            yield f"{first.file} will not run, since PyTorch has no operator {name}.{hint} A custom one needs plugins=."
    levels = folder_layout.levels_of([kernels[0] for kernels in found.values()])
    unplaced = [one.path for one in problems if any(naming.ANY_LEVEL in alias for alias in naming.aliases(one.path))]
    if len(levels) > 1 and unplaced:
        yield (
            f"The solutions are named for several levels of KernelBench, and none will run for {unplaced[0]}, whose "
            "level is not known. Name its folder for it, as in level1."
        )
    yield from _stray_files(root, found)
    for path in sorted([*root.glob("[!.]*"), *root.glob("[!.]*/[!.]*_implementation*")]):
        if ("_implementation" in path.name or path.name in operators) and path.is_symlink() and not path.exists():
            yield f"{path} is a link to {path.readlink()}, which does not exist."


def _may_be_custom(name: str) -> bool:
    """A custom operator's folder starts with its namespace, as in mylib__scale."""
    namespace, separator, _ = name.partition("__")
    return bool(separator) and namespace != "aten" and namespace not in _operator_names()


def _stray_files(root: Path, found: dict[str, list[folder_layout.Implementation]]) -> Iterator[str]:
    """Kernels that the layout does not find. Files beside or about a kernel that does run are its helpers."""
    runs = folder_layout.generated_runs(root)
    if runs:
        yield f"{runs[-1]} does not run, since {root} has kernels of its own. Give it as backend.path to run it."
    running = {kernel.file for kernels in found.values() for kernel in kernels}
    for file in files_in(root):
        top = root / file.relative_to(root).parts[0]
        if file in running or top in runs or top.name in found:
            continue
        if (name := _claimed_name(file)) and name not in found:
            usual = root / name / f"{name}_implementation_v1{file.suffix}"
            yield f"{file} will not run. To make it a kernel, name it {usual}."


def _claimed_name(file: Path) -> str | None:
    """What a file says that it implements, by its function, its own name or its folder's."""
    if file.suffix not in (".py", *folder_layout.NATIVE_SUFFIXES):
        return None
    if defined := _KERNEL_FUNCTION.search(file.read_text(errors="replace")):
        return defined[1]
    name, is_kernel, _ = file.stem.partition("_implementation")
    if is_kernel and name in _operator_names():
        return name
    folder = file.parent.name  # Many a helper package is called norm/ or index/, so this alone is not enough.
    looks_like_kernel = "__" in folder or file.stem == "kernel" or file.stem.startswith(f"{folder}_")
    return folder if looks_like_kernel and folder in _operator_names() and file.stem != "__init__" else None


@cache
def _operator_names() -> frozenset[str]:
    """Every aten operator, as a folder spells it."""
    return frozenset(name for op in aten_operators() - MIGRATIONS.keys() for name in folder_layout.folder_names(op))
