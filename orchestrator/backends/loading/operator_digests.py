"""A digest for each operator, of the files and settings that its result can depend on. Nothing here imports them.

Every sweep stores these, so they come from a scan of the text, which is far quicker than parsing it. The scan errs in
one direction: it may count a file that a kernel never uses. What a kernel loads from outside its folder is left to
loaded_files.py.

A data file, header or C++ source in the kernel folder counts for each operator whose Python uses `__file__` or
`sys.path`, unless it lies in the folder of an operator that this one does not name. An operator that computes what it
loads, as with `import_module`, `exec` or `rglob`, depends on the whole folder.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from os.path import relpath
from pathlib import Path, PurePosixPath

import orchestrator
from orchestrator.backends.loading import folder_layout, variants
from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.config import DIRECTORY_BACKEND, TRITON_BACKEND
from orchestrator.operators.migration import current_name
from orchestrator.operators.problems.files import Format, ProblemFile, companions
from orchestrator.operators.problems.naming import problem_name
from orchestrator.platform.source_files import SOURCE_SUFFIXES, installed_version, without_outputs

_PACKAGE = Path(orchestrator.__file__).parent
# Our code that loads, calls and checks every kernel. A run's versions cover engine/ and operators/.
_SHARED_CODE = ("*.py", "platform/**/*.py", "backends/*.py", "backends/loading/**/*.py", "backends/triton/__init__.py")

_WORD = re.compile(r"\w+")
_IMPORT = re.compile(r"(?:from\b(?:[\w. \t]|\\\r?\n)*?)?import\b(?:\\\r?\n|\((?:#.*|[^)#])*+\)|.)*")
_FROM_DOTS = re.compile(r"from *(\.+) *import")
_INCLUDE = re.compile(r"#[ \t]*(?:include|embed).*")
_COMPUTED_INCLUDE = re.compile(r"#[ \t]*include[ \t]+\w")
_FINDS_ITS_FOLDER = re.compile(r"__(?:file|path|spec)__|get(?:source|abs)?file|co_filename|importlib|sys\.path")
_LOADS_ANYTHING = re.compile(
    r"import_module|__import__|spec_from_|FileLoader|runpy|pkgutil|exec\(|rglob|glob\(.*\*/|os\.walk|(?:iter|list|scan)dir"
)
_DECORATOR = re.compile(r"@\w+\(([^)]*)")
_COMPUTED_OPERATOR = re.compile(r"""[ @(](?:implements|simple|elementwise)\((?!\s*"[\w.]+"\s*[,)])""")
# These stand among the words that a file mentions. The first is the name of the top folder's __init__.py.
_TOP, _DATA, _EVERYTHING = "", "<data>", "<everything>"


def operator_digests(code: SourceBundle, ops: Iterable[str], problems: list[ProblemFile]) -> dict[str, str]:
    """For a backend class of the user's they leave out its own `digest()`, which only running it can tell."""
    names = {op: current_name(op) for op in ops}
    target = code.backend["_target_"]
    parts = [_definitions(code, problems)] if problems else []
    if target == DIRECTORY_BACKEND:
        parts.append(_folder_kernels(code, names.values(), problems))
    elif target == TRITON_BACKEND:
        parts.append(_triton_kernels())
    ignored = ("name", "path") if target == DIRECTORY_BACKEND else ("name",)
    shared = _hash(
        sorted((key, value) for key, value in code.backend.items() if key not in ignored),
        code.plugins,
        code.tuned and code.tuned["operators"],
        sorted((name, _hash(content)) for name, content in code.files.items() if name.startswith("modules/")),
        [_hash(file.read_bytes()) for pattern in _SHARED_CODE for file in sorted(_PACKAGE.glob(pattern))],
        installed_version("flag_gems") if target.endswith(".FlagGemsBackend") else None,
    )
    return {op: _hash(shared, [part(name) for part in parts]) for op, name in names.items()}


class _SourceTree:
    """A folder's files, by their paths in it.

    A subfolder that holds one of `kernels` is private: its files count only where its name is mentioned too, so that
    each operator can have an impl.py of its own.
    """

    def __init__(self, root: Path, files: dict[str, bytes], kernels: Iterable[str], ours: bool = False) -> None:
        """`ours` is for the built-in kernels, which load files only with import statements."""
        self._root, self._files, self._ours = root, files, ours
        self._by_word: dict[str, list[str]] = defaultdict(list)
        self._owner: dict[str, str] = {}  # The name of the private folder that a file is in.
        folders = {PurePosixPath(name).parent for name in kernels}
        for name in files:
            path = PurePosixPath(name)
            stem = path.parent.name if path.name == "__init__.py" else path.name
            self._by_word[_first_word(stem)].append(name)
            if owner := next((_first_word(parent.name) for parent in path.parents if parent in folders), None):
                self._owner[name] = owner
        self._mentions = cache(self._scan)
        self._hash_of = cache(lambda name: _hash(name, _hash(files[name])))
        self.digest = cache(self._digest)

    def _digest(self, *entries: str) -> str:
        """Of some files, and all that they may use."""
        used: set[str] = set()
        words: set[str] = set()
        found = self._files.keys() & entries
        while found:
            used |= found
            words = words.union(*map(self._mentions, found))
            named = [name for word in words & self._by_word.keys() for name in self._by_word[word]]
            named += self._data if _DATA in words else []
            found = {name for name in named if name not in self._owner or self._owner[name] in words} - used
        if _EVERYTHING in words:
            used |= {*self._data, *(name for name in self._files if name.endswith(".py"))}
        return _hash(entries, sorted(map(self._hash_of, used)))

    def _scan(self, name: str) -> set[str]:
        """The words by which a file may refer to others. Its own path counts, for its packages and its other half."""
        path = PurePosixPath(name)
        content = self._files[name]
        text = "" if b"\0" in content[:64] else content.decode(errors="replace")
        lines, marks = [name.removesuffix(path.suffix), *_INCLUDE.findall(text)], set()
        if path.suffix == ".py":
            lines += _IMPORT.findall(text)
            if len(path.parts) in map(len, _FROM_DOTS.findall(text)):
                marks.add(_TOP)
            if not self._ours and _FINDS_ITS_FOLDER.search(text):
                marks.add(_DATA)
            if not self._ours and _LOADS_ANYTHING.search(text):
                marks.add(_EVERYTHING)
        if _COMPUTED_INCLUDE.search(text):
            marks.add(_DATA)
        if _DATA in marks or "__all__" in text or (path.suffix == ".json" and '"sources"' in text):
            lines.append(text)
        return {*marks, *_WORD.findall("\n".join(lines))}

    @cached_property
    def _data(self) -> list[str]:
        """The files that are not Python, without the logs and reports that lie outside the private folders."""
        paths = {self._root / name: name for name in self._files}
        judged = [path for path, name in paths.items() if name not in self._owner or path.suffix in SOURCE_SUFFIXES]
        outputs = set(judged).difference(without_outputs(self._root, judged))
        return [name for path, name in paths.items() if path.suffix != ".py" and path not in outputs]


def _folder_kernels(code: SourceBundle, ops: Iterable[str], problems: list[ProblemFile]) -> Callable[[str], object]:
    root, variant = code.origins["kernels"], code.backend.get("variant")
    files = _under(code, "kernels")
    kernels = [name for name in files if re.fullmatch(r"[^/]+/[^/]*_implementation[^/]*", name)]
    kernels += [one.file.relative_to(root).as_posix() for one in folder_layout.solutions(root)] if problems else []
    tree = _SourceTree(root, files, kernels)
    found = variants.by_operator(root, ops, problems)

    def digest(op: str) -> object:
        own = found.get(op, {})
        chosen = next(iter(own.values()), None) if variant is None else own.get(str(variant))
        return chosen and tree.digest(chosen.file.relative_to(root).as_posix())

    return digest


def _triton_kernels() -> Callable[[str], object]:
    root = _PACKAGE / "backends/triton"
    files = {file.relative_to(root).as_posix(): file.read_bytes() for file in sorted(root.glob("*/**/*.py"))}
    packages = [name for name in files if re.fullmatch(r"kernels/\w+/__init__.py", name)]
    tree = _SourceTree(root, files, packages, ours=True)
    texts = {name: content.decode(errors="replace") for name, content in files.items() if name.startswith("kernels/")}
    may_serve_any = [name for name, text in texts.items() if _COMPUTED_OPERATOR.search(text)]
    serving = defaultdict(list)
    for name, text in texts.items():
        for packet in set(re.findall(r"""["'](\w+)""", " ".join(_DECORATOR.findall(text)))):
            serving[packet].append(name)

    def digest(op: str) -> object:
        packet = op.split(".")[1]  # A formula serves an operator's in-place form too.
        own = ["kernels/fused/__init__.py"] if problem_name(op) else serving[packet] + serving[packet.removesuffix("_")]
        return tree.digest(*sorted({*own, *may_serve_any}))

    return digest


def _definitions(code: SourceBundle, problems: list[ProblemFile]) -> Callable[[str], object]:
    """A case's id covers its problem's reference. These cover the rest of the file, such as its tolerance."""
    top = next(name for name in code.origins if name.startswith("problems/"))
    root = code.origins[top]
    tree = _SourceTree(root, _under(code, top), (name.removeprefix(f"{top}/") for name in code.problems))

    def digest(op: str) -> object:
        # A file of decorated functions may compute their names.
        name = problem_name(op) or ""
        defining = [one for one in problems if one.may_define(name)] or [one for one in problems if not one.name]
        workloads = [file for one in defining if one.format is Format.DEFINITION for file in companions(one)]
        return tree.digest(*(relpath(file, root) for file in (*(one.path for one in defining), *workloads)))

    return digest


def _first_word(name: str) -> str:
    return next(iter(_WORD.findall(name)), "")


def _under(code: SourceBundle, top: str) -> dict[str, bytes]:
    return {name[len(top) + 1 :]: content for name, content in code.files.items() if name.startswith(f"{top}/")}


def _hash(*parts: object) -> str:
    content = parts[0] if len(parts) == 1 and isinstance(parts[0], bytes) else repr(parts).encode()
    return hashlib.sha256(content).hexdigest()[:16]
