"""Finds the files of a kernel folder that are meant as kernels and would never run, and says what to call them."""

import difflib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from orchestrator.backends.loading import folder_layout
from orchestrator.operators.aten_list import aten_operators
from orchestrator.operators.migration import MIGRATIONS, current_name
from orchestrator.operators.problems.files import ProblemFile
from orchestrator.platform.source_files import files_in

_KERNEL_FUNCTION = re.compile(r"(?m)^(?:def +)?(\w+)_kernel_impl *[(=]")
_SUFFIXES = (".py", *folder_layout.NATIVE_SUFFIXES)
# The dispatcher turns these into the operators with an underscore, so a trace of a model never has them.
_NEVER_TRACED = {"softmax": "_softmax", "log_softmax": "_log_softmax"}
_NEVER_TRACED |= {name: f"native_{name}" for name in ("layer_norm", "batch_norm", "group_norm", "dropout")}


def naming_mistakes(root: Path, *, has_plugins: bool) -> list[str]:
    """A sentence for each. With plugins, a name that PyTorch does not know may be a custom operator's."""
    found = folder_layout.all_implementations(root)
    folders = [mistake for name in found if (mistake := _wrong_operator(root, found[name][0], has_plugins))]
    return [*folders, *_stray_files(root, set(found)), *_dangling_links(root)]


def unsolved_names(
    root: Path, found: dict[str, list[folder_layout.Implementation]], problems: list[ProblemFile]
) -> list[str]:
    """For a suite of problems. A folder may also hold kernels of operators, and solutions of other problems."""
    mistakes = []
    for name, (first, *_) in found.items():
        is_laid_out = "_implementation" in first.file.name and name not in _folder_names()
        if is_laid_out and not any(problem.may_define(name) for problem in problems):
            mistakes.append(f"{first.file} will not run, since the suite has no problem {name}.")
    for file in files_in(root):
        defined = _KERNEL_FUNCTION.search(file.read_text(errors="replace")) if file.suffix == ".py" else None
        if defined and defined[1] not in found:
            mistakes.append(
                f"{file} will not run. To make it a kernel, name it {_usual_file(root, defined[1], '.py')}."
            )
    return mistakes


def _wrong_operator(root: Path, implementation: folder_layout.Implementation, has_plugins: bool) -> str | None:
    name, place = implementation.name, root / implementation.file.relative_to(root).parts[0]
    if name in _NEVER_TRACED:
        return f"{place} serves aten.{name}, which models do not call. For their cases, name it {_NEVER_TRACED[name]}."
    if name in _folder_names() or not _folder_names():
        return None
    may_be_custom = has_plugins and "__" in name.strip("_")
    if right := _respelled(name) or (None if may_be_custom else _nearest(name)):
        file = _usual_file(root, right, implementation.file.suffix)
        return f"{place} is not named after an operator. Did you mean {file}, with {right}_kernel_impl?"
    if may_be_custom:
        return None
    return f"{place} is not named after an operator of PyTorch's, such as add__Tensor. A custom one needs plugins=."


def _stray_files(root: Path, implemented: set[str]) -> Iterator[str]:
    runs = folder_layout.generated_runs(root)
    if runs:
        yield f"{runs[-1]} does not run, since {root} has kernels of its own. Give it as backend.path to run it."
    for file in files_in(root):
        top = root / file.relative_to(root).parts[0]
        if (
            file.suffix not in _SUFFIXES
            or top in runs
            or top.name.removesuffix(folder_layout.FLAT_SUFFIX) in implemented
        ):
            continue
        name = _meant_for(file, top)
        if not name or name in implemented:  # then it is a helper, a test or an earlier attempt
            continue
        implemented = implemented | {name}  # one sentence for an operator is enough
        if (above := file.parent.parent).is_relative_to(top) and file in folder_layout.implementations(file.parent):
            yield f"{file} lies too deep to run. Move its folder to {root / name}, or use backend.path={above}."
        else:
            yield f"{file} will not run. To make it a kernel, name it {_usual_file(root, name, file.suffix)}."


def _meant_for(file: Path, top: Path) -> str | None:
    """The operator that a file seems to implement, by its function, its own name, or its folder's."""
    if defined := _KERNEL_FUNCTION.search(file.read_text(errors="replace")):
        return defined[1] if defined[1] in _folder_names() else _respelled(defined[1]) or defined[1]
    if "_implementation" in file.stem:
        return _respelled(file.stem.partition("_implementation")[0])
    # Many a helper package is called, say, norm/ or index/, so the folder's name is not enough.
    looks_like_kernel = "__" in top.name or re.fullmatch(rf"{re.escape(top.name)}[_.-].*|kernel", file.stem)
    return _respelled(top.name) if file.parent == top and looks_like_kernel and file.stem != "__init__" else None


def _dangling_links(root: Path) -> Iterator[str]:
    for path in sorted([*root.glob("*"), *root.glob("*/*_implementation*")]):
        hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
        is_kernel = "_implementation" in path.name or path.name in _folder_names()
        if is_kernel and not hidden and path.is_symlink() and not path.exists():
            yield f"{path} is a link to {path.readlink()}, which does not exist."


def _usual_file(root: Path, name: str, suffix: str) -> Path:
    return root / name / f"{name}_implementation_v1{suffix}"


@cache
def _folder_names() -> frozenset[str]:
    return frozenset(name for op in aten_operators() - MIGRATIONS.keys() for name in folder_layout.folder_names(op))


def _respelled(name: str) -> str | None:
    """The folder's name for an operator that is written another way: aten.add.Tensor, add_Tensor or ReLU."""
    plain = re.sub(r"^(torch[._]+(ops[._]+)?)?(aten[._:]{1,2})?", "", name).replace(".", "__")
    for old in MIGRATIONS:
        if plain in folder_layout.folder_names(old) and plain not in _folder_names():
            return folder_layout.folder_names(current_name(old))[0]
    if plain in _folder_names():
        return plain
    alike = [known for known in _folder_names() if _letters(known) == _letters(plain)]
    return min(alike, key=lambda known: (len(known), known), default=None)


def _letters(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def _nearest(name: str) -> str | None:
    if (without_overload := name.rpartition("__")[0]) in _folder_names():
        return without_overload
    return next(iter(difflib.get_close_matches(name, sorted(_folder_names()), n=1, cutoff=0.75)), None)
