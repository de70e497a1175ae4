"""Which of the files in a user's folder are sent to workers, and which of those make up its digest."""

import ast
import hashlib
import os
import re
import sysconfig
from functools import cache
from importlib import metadata
from pathlib import Path

from orchestrator.platform.paths import reraise

STANDARD_LIBRARY = sysconfig.get_path("stdlib")
SOURCE_SUFFIXES = {".py", ".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".cubin", ".so"}
# A run's id anywhere, or one of this program's messages at the start.
_OUR_WORDS = re.compile(rb"r\d{8}-\d{6}-[0-9a-f]{6}|\A(warning|error): ")
_LAKE_PARTITION = re.compile(r"date=\d{4}-\d\d-\d\d")
# run.log, run.log.1, nohup.out, slurm-7.err, log.txt, stderr, out-2.txt, and whatever is in logs/.
_LOG = re.compile(r"\.(log|out|err)(\.\d+)?$|(^|/)(log|(std)?(out|err)|output)([_-][\d_-]*)?(\.txt)?$|(^|/)logs/")
# sweep_log.txt and out2.txt, but also lut_log2.txt.
_PERHAPS_LOG = re.compile(r"(^|[/_.-])(log|(std)?(out|err)|output)[\d_-]*(\.txt)?$")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages(?:/([^/.]*)|$)")
_REPORT_SUFFIXES = {".html", ".xml"}


def is_installed(path: str | os.PathLike[str]) -> bool:
    """Whether a file or folder lies where pip puts packages. An editable install does not."""
    return bool(_INSTALLED.match(os.fspath(path)))


def is_library(path: Path) -> bool:
    """Whether it is installed, or part of Python itself, and so not the user's own."""
    return is_installed(path) or path.is_relative_to(STANDARD_LIBRARY)


def installed_name(file: str) -> str | None:
    """The top-level module or package that an installed file belongs to."""
    return found[1] if (found := _INSTALLED.match(file)) else None


def installed_version(top: str) -> str | None:
    """Of the distributions that provide a top-level package. Most have its name, and listing the rest is slow."""
    has_its_name = top.isidentifier() and any(metadata.distributions(name=top))
    names = [top] if has_its_name else metadata.packages_distributions().get(top, [])
    return ",".join(sorted({metadata.version(name) for name in names if name})) or None


def syntax_tree(file: Path) -> ast.Module:
    """Empty for a file that does not parse. Whatever loads the file will say why."""
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


@cache
def engine_digest() -> str:
    """A hash of the code that makes a measurement, so that two nodes cannot differ under one version number."""
    package = Path(__file__).parents[1]
    folders = "engine", "operators", "platform/triton_compat"
    files = sorted(file for folder in folders for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def files_in(source: Path) -> list[Path]:
    """Lists the ordinary files under `source`, following links. Skips hidden ones, caches, environments and lakes."""
    if not source.is_dir():
        return [source]
    files = []
    for folder, subfolders, names in os.walk(source, onerror=reraise, followlinks=True):
        subfolders[:] = [name for name in subfolders if not _is_skipped(Path(folder, name), source)]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if file.is_file())  # not a dangling link, a socket or a pipe


def _is_skipped(folder: Path, source: Path) -> bool:
    if folder.name.startswith(".") or folder.name == "__pycache__" or _LAKE_PARTITION.fullmatch(folder.name):
        return True
    is_environment = (folder / "pyvenv.cfg").is_file() or (folder / "conda-meta").is_dir()
    return is_environment or _closes_a_loop(folder, source)


def _closes_a_loop(folder: Path, source: Path) -> bool:
    """Whether the walk from `source` has already gone through the folder that this one resolves to."""
    walked = [parent.resolve() for parent in folder.parents if parent.is_relative_to(source)]
    return folder.resolve() in (*walked, *source.resolve().parents)


def without_outputs(root: Path, files: list[Path]) -> list[Path]:
    """Leaves out the logs and reports that running a sweep puts beside its kernels.

    A file that the sources name may be data that a kernel reads, so it stays, unless it is plainly a log.
    This is a guess, and workers record which of the files left out a kernel does read.
    """
    sources = b"\n".join(file.read_bytes() for file in files if file.suffix in SOURCE_SUFFIXES)

    def is_output(file: Path) -> bool:
        if file.suffix in SOURCE_SUFFIXES:
            return False
        if _LOG.search(file.relative_to(root).as_posix()):
            return True
        if re.search(rb"""["'/<]%b["'>]""" % re.escape(bytes(Path(file.name))), sources):
            return False
        if _PERHAPS_LOG.search(file.name):
            return True
        # A shell makes the target of `> FILE` before the command starts, so a report is empty at first.
        content = file.read_bytes()
        return file.suffix in _REPORT_SUFFIXES or not content or bool(_OUR_WORDS.search(content))

    return [file for file in files if not is_output(file)]
