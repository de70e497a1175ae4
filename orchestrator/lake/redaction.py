"""Takes secrets out of what is stored or printed, and leaves a mark where each one was.

A secret is the credentials of a URL, or the value of a setting or parameter that is named like one.
"""

import json
import re
from typing import Any

import pyarrow as pa

from orchestrator.errors import UserError

MARK = "***"

_NAME = r"(?:password|passwd|secret|(?:api|secret|access)[_-]?key|(?:access|api|auth|hf|private|session)[_-]?token)"
_SECRET_KEY = re.compile(rf"(?i).*{_NAME}")
_SECRET_OVERRIDE = re.compile(rf"(?is)\A([+\w.-]*{_NAME}=).+")
_SECRET_ASSIGNMENT = re.compile(
    rf"""(?ix) ( (?: {_NAME}= | [?&](?:token|sig|[\w-]*signature)= ) ['"]? | {_NAME}['"]:\ ?['"] )
    ( (?<=")[^"\n]+ | (?<=')[^'\n]+ | [^\s&'"]+ )"""
)
_AUTHORIZATION = re.compile(r"""(?i)(authorization['"]?: ?['"]?(?:bearer|basic|token) )[^\s'"]+""")
# A password may hold `/`, as AWS's keys do. Digits before a `/` are a port, and an `@` in a path is no credential.
_USER_AND_PASSWORD = re.compile(
    r"""(?x) (?: (?<=s3://)[^\s/:]*: | (?<=://)(?<!file://)[^\s/:"\[]*:(?!//|\d{1,5}/) )
    (?:(?!://)[^\s@])* @ (?!sha256:) (?:[^\s/"',]*@)?"""
)
# A name with no password is usually a token. Under a few schemes, as in ssh://git@host, it is part of the address.
_NAMES_A_PLACE = "".join(f"(?<!{name}://)" for name in ("ssh", "sftp", "file", "abfs", "abfss", "wasb", "wasbs", "hf"))
_TOKEN_AS_USER = re.compile(rf"""(?<=://){_NAMES_A_PLACE}[^\s/:?#"',]+@(?!sha256:)""")
# Long messages are shortened with `...`, which can leave either half of a URL's credentials on its own.
_CUT_CREDENTIALS = re.compile(r"(?<=://)[^\s/:]*:[^\s@]*(?= \.\.\. )|(?:(?<=\A\.\.\.)|(?<= \.\.\. ))[^\s@]+(?=@)")

_JSON_COLUMNS = ("config", "environment")
_SHORTENED_COLUMNS = ("reason", "traceback", "printed", "notes", "findings")
# Every secret has one of these in or beside it, so nearly all columns are passed over without a look at their rows.
_SIGNS = (b"://", b"passw", b"secret", b"key", b"token", b"sig", b"authorization", b"@")


def redact(text: str) -> str:
    if ":" not in text and "=" not in text:  # Each pattern needs one, and most texts have neither.
        return text
    text = _USER_AND_PASSWORD.sub(f"{MARK}@", text)
    text = _TOKEN_AS_USER.sub(f"{MARK}@", text)
    text = _AUTHORIZATION.sub(rf"\1{MARK}", text)
    return _SECRET_ASSIGNMENT.sub(rf"\1{MARK}", text)


def redact_setting(key: str, value: Any) -> Any:
    """A value of the config as the lake stores it. It may be a list or a mapping, to any depth."""
    if isinstance(value, dict):
        return {redact_setting("", name): redact_setting(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_setting(key, item) for item in value]
    if _SECRET_KEY.fullmatch(key) and value not in (None, "") and not isinstance(value, bool):
        return MARK
    return redact(value) if isinstance(value, str) else value


def lost_a_secret(key: str, stored: Any) -> bool:
    """Whether a stored value has a mark in the place of a secret. Stars that a user wrote elsewhere are not one."""
    text = json.dumps(stored)
    refilled = json.loads(text.replace(MARK, "a:b"))
    return MARK in text and redact_setting(key, refilled) != refilled


def require_secrets(run_id: str, backend: dict[str, Any], cure: str) -> None:
    """Before a backend is built from a run's stored settings, so that it never gets a mark for a password."""
    if lost := [f"backend.{key}" for key, value in backend.items() if lost_a_secret(key, value)]:
        raise UserError(f"Run {run_id} had a secret in {', '.join(lost)}, which the lake does not keep. {cure}")


def redact_table(table: pa.Table) -> pa.Table:
    """Every text of every column, in lists and maps too."""
    for at, field in enumerate(table.schema):
        if _may_hold_a_secret(table.column(at)):
            values = [_redact_cell(field, value) for value in table.column(at).to_pylist()]
            table = table.set_column(at, field, pa.array(values, field.type))
    return table


def _may_hold_a_secret(column: pa.ChunkedArray) -> bool:
    if "string" not in str(column.type):
        return False
    buffers = (buffer.to_pybytes().lower() for chunk in column.chunks for buffer in chunk.buffers() if buffer)
    return any(sign in buffer for buffer in buffers for sign in _SIGNS)


def _redact_cell(field: pa.Field, value: Any) -> Any:
    if value is None:
        return None
    if pa.types.is_map(field.type):
        return [(redact(key), redact_setting(f"{field.name}.{key}", item)) for key, item in value]
    if isinstance(value, list):
        return [_redact_cell(field, item) for item in value]
    if field.name in _JSON_COLUMNS:
        return json.dumps(redact_setting("", json.loads(value)))
    if field.name == "command":
        value = _SECRET_OVERRIDE.sub(rf"\1{MARK}", value)
    value = redact(value)
    return _CUT_CREDENTIALS.sub(MARK, value) if field.name in _SHORTENED_COLUMNS else value
