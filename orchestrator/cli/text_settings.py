"""Settings whose values are text, and how that text gets past Hydra and OmegaConf unchanged.

Hydra's grammar refuses `~/k` and `/lake/run=1`, and reads `1.10` as 1.1. OmegaConf fills in `${...}`, and takes `???`
for a missing value. A *label*, which is a tag or the backend's name, may be any text at all.
"""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf.errors import GrammarParseError
from omegaconf.grammar_parser import parse as parse_interpolations

from orchestrator.cli.arguments import storable
from orchestrator.config import Config
from orchestrator.errors import UserError


def _setting_types(schema: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(schema).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _setting_types(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


_TYPES = dict(_setting_types(Config))
LISTS = {key for key, kind in _TYPES.items() if kind == list[str]}
_TEXTS = {key for key, kind in _TYPES.items() if kind in (str, str | None)} | {"backend.path", "backend.variant"}
_PLACES = {"lake.uri", "suite.path", "backend.path", "cluster.address", "resume", "baseline"}
_INTERPOLATED = {"oc", "now", *(field.name for field in fields(Config))}
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*+'" r'|"(?:[^"\\]|\\.)*+"', re.DOTALL)
_ONLY_QUESTION_MARKS = re.compile(r"\\*\?\?\?")


def is_label(key: str) -> bool:
    return key.startswith("tags.") or key == "backend.name"


def is_text(key: str) -> bool:
    return key in _TEXTS or is_label(key)


def may_hold_commas(key: str) -> bool:
    """Without --multirun, a comma in these is part of the value."""
    return key in _PLACES or key in LISTS or is_label(key)


def require_unicode(key: str, override: str) -> str:
    """The lake holds only Unicode. A label's other bytes are spelled out; any other value would change its meaning."""
    if storable(override) != override and not is_label(key):
        raise UserError(f"'{storable(override)}' is not UTF-8, so it cannot be stored. Rename the file, or link to it.")
    return storable(override)


def choices(key: str, value: str) -> list[str]:
    """The values that commas separate under --multirun. A list in brackets is one value, and so is a sentence."""
    if value.startswith("[") or (is_label(key) and ", " in value):
        return [value]
    if value.startswith(("'", '"')):
        quoted = _QUOTED.findall(value)
        return quoted if ",".join(quoted) == value else [value]
    return re.split(r",(?![^{}]*\})", value) if "${" in value else value.split(",")


def unquoted(value: str) -> str:
    """Quotes around the whole are Hydra's, and any others are part of the text."""
    if not _QUOTED.fullmatch(value):
        return value
    # In Hydra's quotes, backslashes escape only the quote itself and the backslashes before one.
    return re.sub(rf"(\\+)(?={value[0]})", lambda run: run[1][: len(run[1]) // 2], value)[1:-1]


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def as_hydra_value(key: str, value: str) -> str:
    if key in _TEXTS and value != "null":
        return quoted(unquoted(value))
    if key in LISTS and not re.search("['\"]", value):  # brackets are optional
        items = value[1:-1] if value.startswith("[") and value.endswith("]") else value
        return f"[{','.join(quoted(item.strip()) for item in items.split(',') if item.strip())}]"
    return value


def label_for_omegaconf(value: str) -> str:
    text = unquoted(value)
    return text if _is_interpolation(text) else escaped_label(text)


def _is_interpolation(text: str) -> bool:
    """`${oc.env:USER}` and `run-${seed}` are. `${HOME}`, and a sentence that mentions either, are not."""
    names = set(re.findall(r"\$\{(\w*)", text))
    around = text[: text.find("${")] + text[text.rfind("}") :]
    if not names or not names <= _INTERPOLATED or re.search(r"\s", around):
        return False
    try:
        parse_interpolations(text)
    except GrammarParseError:
        return False
    return True


def escaped(value: Any) -> Any:
    """What OmegaConf resolves back into `value`, so that text which is final is not interpolated a second time."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(?<!\\)(\\*+)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def escaped_label(text: str) -> str:
    """OmegaConf has no escape for `???`, so it gains a backslash here, which `restored_label` takes off."""
    return "\\" + text if _ONLY_QUESTION_MARKS.fullmatch(text) else escaped(text)


def restored_label(text: str) -> str:
    return text[1:] if _ONLY_QUESTION_MARKS.fullmatch(text) else text
