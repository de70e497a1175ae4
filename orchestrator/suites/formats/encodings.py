"""From the bytes of a text file to UTF-8. Text stays in bytes, since one emoji makes a `str` four times as large."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.suites.formats.columns import FormatError
from orchestrator.suites.formats.limits import MAX_JSON_VALUES, TooLarge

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


def as_utf8(data: bytes, file: Path) -> bytes:
    """With no byte order marks, and with a line feed alone at the end of each line."""
    wide = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
    if not wide and b"\0" in data[:2]:
        wide = "utf-16-be" if data[0] == 0 else "utf-16-le"
    if wide:
        try:
            data = b"".join(piece.encode() for piece in codecs.iterdecode(_pieces(data), wide))
        except UnicodeError:
            raise FormatError(_NOT_TEXT) from None
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_JSON_VALUES:  # Indented JSON has the most: a line to a value.
        raise TooLarge(f"it is past the limit of {MAX_JSON_VALUES:,} lines")
    if (at := data.find(b"\0")) >= 0:
        line = data.count(b"\n", 0, at) + 1
        raise FormatError(f"{_NOT_TEXT}: it has a zero byte, as when files of two encodings are joined", f"line {line}")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(codecs.BOM_UTF8, b"").rstrip(b"\x1a")
    return data if _is_utf8(data) else _mended(data, file)


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[at : at + _PIECE] for at in range(0, len(data), _PIECE))


def _is_utf8(data: bytes) -> bool:
    try:
        for _ in () if data.isascii() else codecs.iterdecode(_pieces(data), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _mended(data: bytes, file: Path) -> bytes:
    """Windows-1252 is what Excel saves on Windows. Each line is judged alone, since files of both kinds get joined."""
    mended, first_windows, has_utf8 = bytearray(), 0, False
    for number, line in enumerate(io.BytesIO(data), 1):
        if line.isascii() or _is_utf8(line):
            has_utf8 = has_utf8 or not line.isascii()
            mended += line
            continue
        if _UTF8_CHARACTER.search(line):
            raise FormatError("it mixes UTF-8 with another encoding; save it as UTF-8", f"line {number}")
        try:
            mended += line.decode("cp1252").encode()
        except UnicodeDecodeError:
            raise FormatError(_NOT_TEXT, f"line {number}") from None
        first_windows = first_windows or number
    if has_utf8:
        log.warning("%s is UTF-8, but for lines such as %d, which were read as Windows-1252", file, first_windows)
    return bytes(mended)
