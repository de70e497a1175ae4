"""The items of a trace's one long JSON array, one at a time."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from orchestrator.suites.formats.columns import FormatError
from orchestrator.suites.formats.limits import MAX_TRACE_EVENT_BYTES

GZIP = b"\x1f\x8b"

_CHUNK_BYTES = 1 << 14
_MAX_DEPTH = 1000  # The parser's memory grows with the square of the depth.


def items(head: bytes, rest: BinaryIO, key: str) -> Iterator[Any]:
    """The items under `key` in the file's top object. `head` was already read from `rest`, which may be a pipe."""
    import ijson  # Other formats do without it.

    joined = _Joined(head, rest)
    source = _Metered(gzip.GzipFile(fileobj=joined) if head.startswith(GZIP) else joined)
    count = 0
    try:
        for item in ijson.items(source, f"{key}.item", buf_size=_CHUNK_BYTES):
            source.size = source.depth = 0
            count += 1
            yield item
    except (ijson.JSONError, UnicodeDecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        said = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        cause = said.strip().partition("\n")[0].rstrip(".")
        advice = "A trace is whole only once the profiler has stopped, or the observer is unregistered"
        raise FormatError(f"the trace is cut short or damaged ({cause}). {advice}", f"after event {count}") from None


class _Joined(io.RawIOBase):
    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head.removeprefix(codecs.BOM_UTF8)), rest

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)


class _Metered:
    """Refuses an item that is too large to hold. `size` and `depth` count from the end of the last item."""

    def __init__(self, source: gzip.GzipFile | _Joined) -> None:
        self._source = source
        self.size = self.depth = 0

    def read(self, size: int) -> bytes:
        data = self._source.read(size)
        self.size += len(data)
        self.depth += data.count(b"[") + data.count(b"{") - data.count(b"]") - data.count(b"}")
        if self.size > MAX_TRACE_EVENT_BYTES:
            raise FormatError(f"it has an event past the limit of {MAX_TRACE_EVENT_BYTES >> 20} MB")
        if self.depth > _MAX_DEPTH:
            raise FormatError("it nests too deeply")
        return data
