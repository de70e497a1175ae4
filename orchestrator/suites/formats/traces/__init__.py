"""PyTorch's profiler traces (Kineto) and execution traces, plain or gzipped. They are streamed, so any size will do."""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from orchestrator.suites.formats.columns import Record
from orchestrator.suites.formats.limits import Budget
from orchestrator.suites.formats.traces import execution, kineto, streaming

HEAD_BYTES = 1 << 16

_OBJECT = rb"(?s)(\xef\xbb\xbf)?\s*\{"
_KINETO = re.compile(_OBJECT + rb'.*?"(traceEvents|deviceProperties)"\s*:\s*\[')
_EXECUTION = re.compile(_OBJECT + rb'(?=.*"(schema|ctrl_deps)"\s*:).*?"nodes"\s*:\s*\[')
_SUFFIXES = re.compile(r"(\.pt\.trace)?(\.json)?(\.gz)?$", re.IGNORECASE)


def is_trace(head: bytes) -> bool:
    """`head` is the first `HEAD_BYTES` of a file."""
    text = _unpacked(head)
    return bool(_KINETO.match(text) or _EXECUTION.match(text))


def records(
    file: Path, head: bytes, rest: BinaryIO, budget: Budget, from_folders: dict[str, str | None]
) -> Iterator[Record]:
    """A record for each distinct call. The model is named after the file."""
    from orchestrator.suites.formats.traces import calls  # It imports PyTorch, which other formats do without.

    if _KINETO.match(_unpacked(head)):
        tree = kineto.call_tree(streaming.items(head, rest, "traceEvents"))
    else:
        tree = execution.call_tree(streaming.items(head, rest, "nodes"))
    counts = calls.counted(tree, file)
    budget.spend(size=sum(len(call.args) for call in counts), rows=len(counts))
    model = from_folders.get("model") or _SUFFIXES.sub("", file.name) or file.name
    return (Record(f"a call of {op}", op, args, model, count) for (op, args), count in sorted(counts.items()))


def _unpacked(head: bytes) -> bytes:
    if not head.startswith(streaming.GZIP):
        return head
    try:
        return zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
    except zlib.error:
        return b""
