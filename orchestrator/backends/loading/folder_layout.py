"""Which file of a kernel folder implements which operator. Nothing here imports the files."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.operators.problems.files import NEW_MODEL, json_object, problem_files, text_of
from orchestrator.operators.problems.naming import ANY_LEVEL, plain_name, problem_name
from orchestrator.platform.source_files import files_in

NATIVE_SUFFIXES = (".cpp", ".cu")
FLAT_SUFFIX = "_kernel.py"
# A flat file needs one of these, or it is a helper that happens to be called, say, softmax_kernel.py.
_FLAT_ENTRY = re.compile(rb"(?m)^(def +)?(\w*_kernel_impl|kernel_function) *[(=]")
# What may follow the name of a problem, in the name of a file with its ModelNew.
_MODEL_SUFFIX = re.compile(r"(_sample_\d+_kernel|_implementation.*|_(new|solution|kernel|v\d+))$")
_NAMES_A_FILE = re.compile(r'(?m)^\s*(?:import|from) .*|"path": *"[^"]*"')
_GENERATED_RUN = re.compile(r"(?:llm|llm_relay|kernel_agent)_run_(.+)")


@dataclass(frozen=True)
class Implementation:
    name: str  # the operator, as the folder spells it: add__Tensor
    file: Path  # for C++ and CUDA, either one of the pair
    has_entry: bool = True  # Otherwise only its name says that it is a solution, as with a file that was left empty.

    @property
    def is_native(self) -> bool:
        return self.file.suffix in NATIVE_SUFFIXES

    @property
    def functions(self) -> list[str]:
        """What its function may be called, the usual name first."""
        if not self.has_entry:
            return ["ModelNew", f"{self.name}_kernel_impl"]
        if self.file.suffix == ".py" and NEW_MODEL.search(text_of(self.file)):
            return [f"{self.name}_kernel_impl", "ModelNew"]
        if self.is_native:
            return [self.name, f"{self.name}_kernel_impl"]
        if self.file.name == self.name + FLAT_SUFFIX:
            # KernelAgent writes the second name, which BackendBench means to turn into the first, and makes the third.
            return [f"{self.name}_kernel_impl", "kernel_function", "_kernel_impl"]
        return [f"{self.name}_kernel_impl"]

    def function_in_text(self) -> str:
        """The first of `functions` that the file defines or declares, judging by its text alone."""
        text = self.file.read_text(errors="replace")
        defined = (name for name in self.functions if re.search(rf'\b{re.escape(name)}\s*[(="]', text))
        return next(defined, self.functions[0])


def folder_names(op: str) -> list[str]:
    """Where an operator's kernel may be, most specific first. A folder without an overload serves them all."""
    if name := problem_name(op):  # One kernel serves its forward and its backward cases.
        return [name]
    namespace, name, overload = op.split(".")
    if namespace != "aten":
        name = f"{namespace}__{name}"
    return [f"{name}__{overload}", name]


def implementations(folder: Path) -> list[Path]:
    """The files in one operator's folder: Python before C++, and then by name, as in BackendBench."""
    files = [file for file in sorted(folder.glob("*_implementation*")) if file.is_file() and file.name[0] != "."]
    by_stem: dict[str, Path] = {}  # files that differ only in their suffix are parts of one implementation
    for suffixes in ((".py",), NATIVE_SUFFIXES):
        for file in files:
            if file.suffix in suffixes:
                by_stem.setdefault(file.stem, file)
    return list(by_stem.values())


def implementations_named(root: Path, name: str) -> list[Implementation]:
    files = implementations(root / name)
    flat = root / (name + FLAT_SUFFIX)
    if not files and flat.is_file() and _FLAT_ENTRY.search(flat.read_bytes()):
        files = [flat]
    return [Implementation(name, file) for file in files]


def implementations_of(root: Path, op: object, known: list[Implementation] | None = None) -> list[Implementation]:
    """Every implementation here of an operator, such as aten.add.Tensor, or of a problem.

    A caller that asks about many problems can give the root's `solutions` as `known`.
    """
    found = next(filter(None, (implementations_named(root, name) for name in folder_names(str(op)))), [])
    if name := problem_name(str(op)):
        names, laid_out = (name, *getattr(op, "aliases", ())), {one.file for one in found}
        known = solutions(root) if known is None else known
        if len(levels := levels_of(known)) == 1:
            names += tuple(alias.replace(ANY_LEVEL, min(levels)) for alias in names)
        found += [replace(one, name=name) for one in known if _solves(one, names, laid_out)]
    return found


def solutions(root: Path) -> list[Implementation]:
    """Those in other projects' formats, which may lie anywhere. Each is named as its file names its problem."""
    texts = {file: text_of(file) for file in files_in(root) if file.suffix in (".py", ".json")}
    helpers = {
        word for text in texts.values() for line in _NAMES_A_FILE.findall(text) for word in re.split(r"\W", line)
    }
    found = []
    for file, text in texts.items():
        name, fields = plain_name(_MODEL_SUFFIX.sub("", file.stem)), json_object(text) if file.suffix == ".json" else {}
        if file.suffix == ".py" and NEW_MODEL.search(text):
            found.append(Implementation(name, file))
        elif {"definition", "sources"} <= fields.keys():
            found.append(Implementation(plain_name(str(fields["definition"])), file))
        elif not (fields or file.stem in (*helpers, "__init__") or _is_problem(file, text)):
            found.append(Implementation(name, file, has_entry=False))
    return found


def _is_problem(file: Path, text: str) -> bool:
    """A sample is none, though a model that fails to rename `Model` makes it look like one."""
    return "_sample_" not in file.name and bool(text and problem_files([file]))


def levels_of(solutions: list[Implementation]) -> set[str]:
    """The levels of KernelBench that their names tell of."""
    return {found[1] for one in solutions if (found := re.match(r"level_(\d+)_problem_", one.name))}


def _solves(solution: Implementation, names: tuple[str, ...], laid_out: set[Path]) -> bool:
    is_in_its_folder = solution.file.suffix == ".py" and solution.file.parent.name == names[0]
    if laid_out and not solution.has_entry:  # Beside kernels that are laid out, it is a script or a helper.
        return False
    return solution.file not in laid_out and (solution.name in names or is_in_its_folder)


def all_implementations(root: Path) -> dict[str, list[Implementation]]:
    names = {path.name.removesuffix(FLAT_SUFFIX) for path in root.glob("[!.]*")}
    return {name: found for name in sorted(names) if (found := implementations_named(root, name))}


def generated_runs(folder: Path) -> list[Path]:
    """The subfolders that BackendBench's generators have filled with kernels, oldest first."""
    dated = [(match[1], path) for path in folder.glob("*_run_*") if (match := _GENERATED_RUN.fullmatch(path.name))]
    return [path for _, path in sorted(dated) if all_implementations(path)]


def kernel_root(folder: Path) -> Path:
    """The folder itself or, if its only kernels are in generated runs, the newest of those."""
    runs = generated_runs(folder)
    return runs[-1] if runs and not all_implementations(folder) else folder
