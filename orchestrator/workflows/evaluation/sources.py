"""A submission's problem and solution, read into what a worker is sent. None of their code runs here."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from orchestrator.backends.loading import folder_layout
from orchestrator.backends.loading.source_bundle import SourceBundle, add_problems
from orchestrator.errors import UserError
from orchestrator.operators.problems import files
from orchestrator.operators.problems.files import NEW_MODEL, json_object
from orchestrator.platform.paths import user_path
from orchestrator.records import Case

Source = str | os.PathLike[str] | Mapping[str, str]  # Text, a file, or the texts of several files by name.

_BACKEND = "orchestrator.backends.submission.SubmissionBackend"
_ENTRY = re.compile(r"(?m)^(def +)?(\w+_kernel_impl|kernel_function) *[(=]")
_BUILDS = re.compile(rb"cpp_extension|\.(cu|cpp|cc|cxx|c)::")
_MAX_NAME = 200


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ProblemSource:
    code: SourceBundle
    name: str | None = None  # Which of the problems in its files, if they have several.
    cases: list[Case] = field(default_factory=list)  # Those of an operator. A problem's have to be planned.

    @classmethod
    def read(cls, source: Source, name: str | None, base: SourceBundle) -> "ProblemSource":
        """`base` has the plugins."""
        code = replace(base, files=dict(base.files), origins=dict(base.origins))
        if isinstance(source, os.PathLike):
            add_problems(code, files.under(os.fspath(source)))
            return cls(code, name)
        found = {f"problems/problem/{at}": content for at, content in _files_of(source, "problem").items()}
        code.files |= found
        code.origins["problems/problem"], code.problems = Path(), sorted(found)
        return cls(code, name)

    @property
    def key(self) -> str:
        return digest(sorted(self.code.files.items()), self.name, [case.id for case in self.cases])


@dataclass(frozen=True)
class SolutionSource:
    files: dict[str, bytes]
    entry: str

    @classmethod
    def read(cls, source: Source) -> "SolutionSource":
        if isinstance(source, os.PathLike):
            try:
                return cls(_with_companions(path := user_path(source)), path.name)
            except OSError as error:
                raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
        found = _files_of(source, "solution")
        return cls(found, max(sorted(found), key=lambda name: _likeness_to_entry(name, found[name])))

    @property
    def needs_build(self) -> bool:
        """Whether importing it may run a C++ or CUDA compiler."""
        return self.entry.endswith(folder_layout.NATIVE_SUFFIXES) or any(map(_BUILDS.search, self.files.values()))

    def beside(self, problem: SourceBundle) -> SourceBundle:
        own = {f"kernels/{name}": content for name, content in self.files.items()}
        backend = {"_target_": _BACKEND, "entry": self.entry}
        return replace(
            problem, backend=backend, files=problem.files | own, origins=problem.origins | {"kernels": Path()}
        )


def _files_of(source: Source, role: str) -> dict[str, bytes]:
    if isinstance(source, str):
        source = {f"{role}.json" if json_object(source) else f"{role}.py": source}
    if not (
        isinstance(source, Mapping) and source and all(isinstance(one, str) for one in (*source, *source.values()))
    ):
        raise UserError(f"A {role} is its text, a Path, or a dict from file names to texts, and not {source!r:.60}.")
    for name in source:
        path = PurePosixPath(name)
        is_plain = name.isprintable() and len(name.encode()) < _MAX_NAME and str(path) == name != "."
        if not is_plain or path.is_absolute() or ".." in path.parts or any(str(one) in source for one in path.parents):
            raise UserError(f"The {role} has a file named {name!r:.60}. Give plain relative paths, as in lib/util.py.")
    return {name: text.encode(errors="replace") for name, text in source.items()}


def _likeness_to_entry(name: str, content: bytes) -> tuple[bool, ...]:
    text, is_python = content.decode(), name.endswith(".py")
    return (
        name.endswith(".json") and "sources" in json_object(text),
        is_python and bool(NEW_MODEL.search(text) or _ENTRY.search(text)),
        name.endswith(folder_layout.NATIVE_SUFFIXES),
        is_python,
    )


def _with_companions(path: Path) -> dict[str, bytes]:
    """A solution's file, with those beside it that it imports or names."""
    content = path.read_bytes()
    if path.suffix == ".py":
        others = files.companions(files.ProblemFile(path, files.Format.KERNELBENCH, None))
    elif path.suffix == ".json":
        others = [path.parent / name for name in re.findall(r'"path": *"([^"]+)"', content.decode(errors="replace"))]
    else:
        others = [*map(path.with_suffix, folder_layout.NATIVE_SUFFIXES), *path.parent.glob("*.*h")]
    inside = [one for one in others if one.is_relative_to(path.parent) and ".." not in one.parts[len(path.parts) - 1 :]]
    found = {one.relative_to(path.parent).as_posix(): one.read_bytes() for one in inside if os.path.isfile(one)}  # noqa: PTH113
    return found | {path.name: content}
