"""The answers of a process that has run a submission. They travel as JSON, since a pickle could run code."""

import base64
import json
from dataclasses import asdict, is_dataclass
from datetime import datetime
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from orchestrator.actors.messages import TaskResult

MAX_BYTES = 256 << 20
_PARSERS: dict[type, Any] = {bytes: base64.b64decode, datetime: datetime.fromisoformat}
_fields_of = cache(get_type_hints)


def encoded(result: TaskResult) -> bytes:
    def spelled(value: Any) -> Any:
        if isinstance(value, bytes):
            return base64.b64encode(value).decode()
        return value.isoformat() if isinstance(value, datetime) else value.item()

    return json.dumps(asdict(result), default=spelled).encode()


def decoded(data: bytes) -> TaskResult | None:
    """None unless it is a result, with the declared type in every field."""
    try:
        return _typed(TaskResult, json.loads(data))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None


def _typed(kind: Any, value: Any) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _typed(next(one for one in inner if one is not NoneType), value)
    if origin is dict:
        return {_typed(str, name): _typed(inner[1], item) for name, item in value.items()}
    if origin:
        return origin(_typed(inner[0], item) for item in value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _typed(_fields_of(kind)[name], item) for name, item in value.items()})
    if kind is str:
        return value.encode(errors="replace").decode()
    return _PARSERS.get(kind, kind)(value)
