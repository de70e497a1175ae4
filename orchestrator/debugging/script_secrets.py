"""Keeps a backend's secrets out of a script from `--repro`, which people share. It reads them from variables."""

import json
import re
from typing import Any

from orchestrator.lake.redaction import redact_setting


def settings_source(settings: dict[str, Any]) -> str:
    """A Python expression for a backend's settings."""

    def source(key: str, value: Any) -> str:
        if not _is_secret(key, value):
            return repr(value)
        text = f"os.environ[{_variable(key)!r}]"
        return text if isinstance(value, str) else f"__import__('json').loads({text})"

    return f"{{{', '.join(f'{key!r}: {source(key, value)}' for key, value in settings.items())}}}"


def variables(settings: dict[str, Any]) -> dict[str, str]:
    """The environment that the expression needs."""
    secrets = {key: value for key, value in settings.items() if _is_secret(key, value)}
    return {_variable(key): value if isinstance(value, str) else json.dumps(value) for key, value in secrets.items()}


def _is_secret(key: str, value: Any) -> bool:
    return repr(redact_setting(f"backend.{key}", value)) != repr(value)


def _variable(key: str) -> str:
    return "BACKEND_" + re.sub(r"\W", "_", key).upper()
