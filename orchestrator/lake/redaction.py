"""Takes secrets out of tables, settings and exported data, and tells when a stored setting has lost one."""

import contextlib
import json
import re
from functools import cache
from typing import Any

import pyarrow as pa

from orchestrator.errors import UserError
from orchestrator.redaction import (
    MARK,
    NAMED_MARK,
    is_secret_name,
    may_hold_a_secret,
    redact,
    redact_structured,
    redact_urls,
)

_JSON_COLUMNS = ("config", "environment")
_FREE_TEXT_COLUMNS = ("reason", "traceback", "printed", "notes", "findings", "feedback")
# Rows are joined and resumed by these, so a variable that happens to have the same value must not change them.
_IDENTIFIERS = ("run_id", "parent_id", "case_id", "case_ids", "op", "family", "status", "flags")
_STRING_ARGUMENT = re.compile(r"""(?:'(\w+)': )?('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""")


def redact_setting(key: str, value: Any) -> Any:
    """A value of the config as the lake stores it. It may be a list or a mapping, to any depth."""
    if isinstance(value, dict):
        return {redact_setting("", name): redact_setting(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_setting(key, item) for item in value]
    is_index = key.rpartition(".")[2] == "token" and isinstance(value, int) and value < 10**6
    if is_secret_name(key) and value not in (None, "") and not isinstance(value, bool) and not is_index:
        return MARK
    return redact_structured(value, named_marks=True) if isinstance(value, str) else value


def lost_a_secret(key: str, stored: Any) -> bool:
    """Whether a stored value has a mark in the place of a secret. Stars that a user wrote elsewhere are not one."""
    text = json.dumps(stored)
    if MARK not in text:
        return False
    refilled = json.loads(text.replace(MARK, "a:b"))
    return bool(NAMED_MARK.search(text)) or redact_setting(key, refilled) != refilled


def require_secrets(run_id: str, settings: dict[str, Any], cure: str, prefix: str = "backend.") -> None:
    """Refuses stored settings that have lost a secret, so that nothing is given a mark for a password."""
    if lost := [prefix + key for key, value in settings.items() if lost_a_secret(prefix + key, value)]:
        raise UserError(f"Run {run_id} had a secret in {', '.join(lost)}, which the lake does not keep. {cure}")


def redact_table(table: pa.Table) -> pa.Table:
    """Takes secrets out of every text of every column, in lists and maps too."""
    for at, field in enumerate(table.schema):
        if _may_hold_a_secret(table.column(at)):
            table = table.set_column(at, field, _redact_column(field, table.column(at)))
    return table


def redact_data(data: Any) -> Any:
    """Nested lists and mappings on their way into an export. A text is treated as the column that its key names."""

    @cache
    def redact_text(key: str, text: str) -> str:
        return MARK if text and is_secret_name(key) else _redact_text(key, text)

    def visit(value: Any, key: str) -> Any:
        if isinstance(value, str):
            return redact_text(key, value)
        if isinstance(value, dict):
            return {visit(name, ""): visit(item, str(name)) for name, item in value.items()}
        return [visit(item, key) for item in value] if isinstance(value, list | tuple) else value

    return visit(data, "")


def _may_hold_a_secret(column: pa.ChunkedArray) -> bool:
    if "string" not in str(column.type):
        return False
    buffers = (buffer.to_pybytes() for chunk in column.chunks for buffer in chunk.buffers() if buffer)
    return may_hold_a_secret(b"\0".join(buffers))


def _redact_column(field: pa.Field, column: pa.ChunkedArray) -> pa.Array:
    @cache  # Most columns repeat a few values.
    def redact_text(text: str) -> str:
        return _redact_text(field.name, text)

    def redact_cell(value: Any) -> Any:
        if value is None:
            return None
        if pa.types.is_map(field.type):
            return [(redact_structured(key), _redact_entry(f"{field.name}.{key}", item)) for key, item in value]
        return list(map(redact_cell, value)) if isinstance(value, list) else redact_text(value)

    return pa.array(list(map(redact_cell, column.to_pylist())), field.type)


def _redact_entry(key: str, value: Any) -> Any:
    return redact_setting(key, value) if isinstance(value, str) else value


def _redact_text(column: str, text: str) -> str:
    if column in _FREE_TEXT_COLUMNS:
        return redact(text)
    if column in _IDENTIFIERS:
        return redact_urls(text)
    if column == "args":
        return _STRING_ARGUMENT.sub(_redact_argument, redact_urls(text))
    if column in _JSON_COLUMNS:
        with contextlib.suppress(ValueError):  # A query may give any text this name.
            return json.dumps(redact_setting("", json.loads(text)))
    if column == "command":
        key, _, value = text.partition("=")
        if value and is_secret_name(key):
            return f"{key}={MARK}"
    return redact_structured(text)


def _redact_argument(found: re.Match[str]) -> str:
    """Redacts one string among a case's arguments. To a kernel, `token` is no secret."""
    name, literal = found[1] or "", found[2]
    if name != "token" and is_secret_name(name) and len(literal) > 2:
        return f"'{name}': '{MARK}'"
    return found[0].removesuffix(literal) + redact_structured(literal, named_marks=True)
