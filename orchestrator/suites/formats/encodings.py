"""From the bytes of a text file to UTF-8. Text stays in bytes, since one emoji makes a `str` four times as large."""

import codecs
import contextlib
import io
import logging
import re
from pathlib import Path

from orchestrator.suites.formats.columns import FormatError

log = logging.getLogger(__name__)

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = "it is not text in UTF-8, UTF-16 or Windows-1252, nor Parquet or Arrow"
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_PIECE = 1 << 20


def normalized(data: bytes) -> bytes:
    """A byte to each ASCII character, no byte order marks, and a line feed alone at the end of each line."""
    wide = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
    if not wide and b"\0" in data[:2]:
        wide = "utf-16-be" if data[0] == 0 else "utf-16-le"
    if wide:
        try:
            data = _transcoded(data, wide)
        except UnicodeError:
            raise FormatError(_NOT_TEXT) from None
    if (at := data.find(b"\0")) >= 0:
        line = data.count(b"\n", 0, at) + 1
        raise FormatError(f"{_NOT_TEXT}: it has a zero byte, as when files of two encodings are joined", f"line {line}")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(codecs.BOM_UTF8, b"").rstrip(b"\x1a")


def as_utf8(data: bytes, file: Path) -> bytes:
    """What is not UTF-8 is taken for Windows-1252, which Excel saves on Windows."""
    if data.isascii():
        return data
    with contextlib.suppress(UnicodeDecodeError):
        return _transcoded(data, "utf-8" if _UTF8_CHARACTER.search(data) else "cp1252")
    return _line_by_line(data, file)


def _transcoded(data: bytes, encoding: str) -> bytes:
    pieces = (data[at : at + _PIECE] for at in range(0, len(data), _PIECE))
    return b"".join(text.encode() for text in codecs.iterdecode(pieces, encoding))


def _line_by_line(data: bytes, file: Path) -> bytes:
    """For files of the two encodings that were joined."""
    mended, first_windows = bytearray(), 0
    for number, line in enumerate(io.BytesIO(data), 1):
        is_utf8 = line.isascii() or _UTF8_CHARACTER.search(line)
        try:
            mended += line.decode("utf-8" if is_utf8 else "cp1252").encode()
        except UnicodeDecodeError:
            cause = "it mixes UTF-8 with another encoding; save it as UTF-8" if is_utf8 else _NOT_TEXT
            raise FormatError(cause, f"line {number}") from None
        if not (is_utf8 or first_windows):
            first_windows = number
    log.warning("%s is UTF-8, but for lines such as %d, which were read as Windows-1252", file, first_windows)
    return bytes(mended)
