"""Where in the candidate's own code an exception was raised, and its traceback without the engine's frames."""

import dis
import linecache
import re
from collections.abc import Iterator
from pathlib import Path
from traceback import StackSummary, TracebackException, extract_tb

import orchestrator
from orchestrator.errors import message_of
from orchestrator.platform import triton_compat
from orchestrator.platform.source_files import STANDARD_LIBRARY
from orchestrator.redaction import shorten

_MAX_CHARACTERS = 20_000
_OURS = str(Path(orchestrator.__file__).parent)
_BUILT_IN_KERNELS = f"{_OURS}/backends/triton/"
_LIBRARIES = ("-packages/torch/", "-packages/triton/", "-packages/numpy/")
_TRITON_COMPILER = re.compile("/triton/(language/|compiler/|_utils|.*static_assert)")
_FAULT = re.compile("CUDA error|illegal|out of bounds", re.I)
_REFUSING = re.compile("unsupported|not supported|only support|must be (a multiple|divisible|contiguous)", re.I)


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then the one that it was raised from, and so on."""
    seen: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen:
        seen.add(id(current))
        yield current
        current = current.__cause__


def formatted(error: BaseException, own_frames: bool = False) -> str:
    """The traceback, of bounded length. It has this package's frames only with `own_frames`."""
    summary = TracebackException.from_exception(error)
    part: TracebackException | None = summary
    while part is not None and not own_frames:
        part.stack = StackSummary.from_list([frame for frame in part.stack if not is_plumbing(frame.filename)])
        part = part.__cause__ or part.__context__
    text = "".join(summary.format()).encode(errors="replace").decode()
    return shorten(text, head=_MAX_CHARACTERS // 2, tail=_MAX_CHARACTERS // 2, gap="\n...\n")


def location(error: BaseException) -> str | None:
    """`FILE:LINE` of the innermost line that is the candidate's own."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}:{error.lineno}"
    found = None
    files: list[str] = []
    for cause in causes(error):
        frames = extract_tb(cause.__traceback__)
        own = [frame for frame in frames if is_candidates(frame.filename)]
        files += [frame.filename for frame in own]
        found = _line_that_triton_refused(cause, files) or (f"{own[-1].filename}:{own[-1].lineno}" if own else found)
        if own and own[-1] is frames[-1]:
            break  # The candidate raised this itself. Only an error that a library wrapped has a better line inside.
    return found


def is_refusal(error: BaseException) -> bool:
    """Whether it is an `assert` or `raise` of the candidate or of Triton's compiler, or reads like one in C++."""
    for cause in causes(error):
        last = cause.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        if (
            last
            and not isinstance(cause, LookupError | ArithmeticError | MemoryError)
            and not _FAULT.search(message_of(cause))
        ):
            code = last.tb_frame.f_code
            is_own = is_candidates(code.co_filename) or _TRITON_COMPILER.search(f"{code.co_filename} {code.co_name}")
            if is_own and (dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS" or _is_refusal_in_cpp(cause)):
                return True
    return False


def _is_refusal_in_cpp(error: BaseException) -> bool:
    return type(error) is RuntimeError and bool(_REFUSING.search(message_of(error)))


def is_plumbing(file: str) -> bool:
    ours = file.startswith(f"{_OURS}/") and not file.startswith(_BUILT_IN_KERNELS)
    return ours or file.startswith("<frozen importlib") or file.endswith("/contextlib.py")


def is_candidates(file: str) -> bool:
    standard = file.startswith((STANDARD_LIBRARY, "<frozen")) and "/site-packages/" not in file
    return not (standard or is_plumbing(file) or any(library in file for library in _LIBRARIES))


def _line_that_triton_refused(error: BaseException, files: list[str]) -> str | None:
    """Finds that line in `files`, since Triton's compiler counts lines from the `def` and names no file."""
    if not (wanted := [text.strip() for text in triton_compat.refused_source(error)]):
        return None
    line = len(wanted)
    for file in reversed(files):
        lines = [text.strip() for text in linecache.getlines(file)]
        for start in range(len(lines)):
            if lines[start : start + line] == wanted:
                return f"{file}:{start + line}"
    return None
