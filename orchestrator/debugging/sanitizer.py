"""compute-sanitizer's four tools, on the candidate alone."""

import linecache
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.debugging import alone
from orchestrator.errors import UserError
from orchestrator.records import Case
from orchestrator.redaction import shorten

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
_OPTIONS = "--show-backtrace no --report-api-errors no --print-limit 1000 --padding 256"
_PLACE = re.compile(r" at (?P<kernel>.+?)\+0x[0-9a-f]+(?: in (?P<file>\S.*?):(?P<line>\d+))?")
_SUMMARIES = ("COMPUTE-SANITIZER", "ERROR SUMMARY", "RACECHECK SUMMARY")


@dataclass(frozen=True)
class SanitizerFinding:
    tool: str
    what: str
    kernel: str
    file: str | None  # CUDA C++ has a file and a line only when it is built with -lineinfo.
    line: int | None
    source: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else self.kernel
        return f"{self.tool}: {self.what}, at {place}" + (f": {self.source}" if self.source else "")


def require_tool(device: str = "cuda") -> str:
    if device != "cuda":
        raise UserError("compute-sanitizer needs a GPU.")
    if found := alone.find_tool("compute-sanitizer"):
        return found
    raise UserError("compute-sanitizer is not on PATH or in CUDA_HOME/bin. It comes with NVIDIA's CUDA toolkit.")


def sanitize(
    code: SourceBundle, cases: Sequence[Case], seed: int, timeout_s: float | None = None, in_place: bool = True
) -> list[SanitizerFinding]:
    """Each distinct finding. Raises `UserError` if a tool could not do its work."""
    sanitizer = require_tool()

    def run(tool: str) -> list[SanitizerFinding]:
        options = ["--tool", tool, *_OPTIONS.split()]
        # The tools must see each tensor's own bounds, and not the blocks of PyTorch's allocator.
        output = alone.output_of([sanitizer, *options, *command], timeout_s, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        found = parse(tool, output)
        if not found and alone.FINISHED not in output:
            unfinished.append(f"{tool} did not finish: {' '.join(shorten(output, tail=600).split())}")
        return found

    unfinished: list[str] = []
    with alone.command(code, cases, seed, in_place) as command, ThreadPoolExecutor(len(TOOLS)) as pool:
        findings = [finding for found in pool.map(run, TOOLS) for finding in found]
    if unfinished and not findings:  # A fault that one tool names is also what stops the others.
        raise UserError(f"compute-sanitizer's {unfinished[0]}")
    return findings


def reason(findings: Sequence[SanitizerFinding]) -> str:
    return f"compute-sanitizer's {findings[0]}"


def parse(tool: str, output: str) -> list[SanitizerFinding]:
    """A report is a line that says what happened, and the indented lines after it."""
    text = "\n".join(line[10:] for line in output.splitlines() if line.startswith("========="))
    found: dict[SanitizerFinding, None] = {}
    for report in re.split(r"\n(?=\S)", text):
        if (place := _PLACE.search(report)) and not report.startswith(_SUMMARIES):
            what = re.sub(r" at .*?\+0x.*", "", report.splitlines()[0]).removeprefix("Error: ").rstrip(".")
            if other := re.search(r"\n\s*(and \w+ access) at .*?(?: in (\S+:\d+))?(?: \[.*)?(?:\n|$)", report):
                what += f" {other[1]}" + (f" (at {other[2]})" if other[2] else "")
            line = int(place["line"]) if place["line"] else None
            source = linecache.getline(_path_of(place["file"], place["kernel"], output), line).strip() if line else ""
            found[SanitizerFinding(tool, what, place["kernel"], place["file"], line, source)] = None
    return list(found)


def _path_of(file: str, kernel: str, output: str) -> str:
    """Of several files with that name, it is the one that defines the kernel. No line is better than another file's."""
    paths = [path for path in re.findall(f"(?m)^{alone.SOURCE}(.*)$", output) if path.endswith(f"/{file}")]
    if len(paths) > 1:
        paths = [path for path in paths if any(f"def {kernel}(" in line for line in linecache.getlines(path))]
    return paths[0] if len(paths) == 1 else file
