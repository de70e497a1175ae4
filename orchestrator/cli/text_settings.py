"""Reads the settings whose values are text. They are set after Hydra has composed the rest.

Hydra's grammar refuses `~/k` and `/lake/run=1`, reads `1.10` as 1.1, and takes the dot in `tags.git.sha` for nesting.
A *label*, which is a tag or the backend's name, may be any text at all, even `${` or `???`.
"""

import re
from collections import UserString
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig
from omegaconf.errors import GrammarParseError
from omegaconf.grammar_parser import parse as parse_interpolations

from orchestrator.cli.arguments import storable
from orchestrator.config import Config
from orchestrator.errors import UserError
from orchestrator.notation import mapped


def _setting_types(schema: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(schema).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _setting_types(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


_TYPES = dict(_setting_types(Config))
_LISTS = {key for key, kind in _TYPES.items() if kind == list[str]}
_TEXTS = {key for key, kind in _TYPES.items() if kind in (str, str | None)}
_TEXTS |= {"backend.path", "backend.variant", "backend.tuned"}
_PLACES = {"lake.uri", "suite.path", "backend.path", "cluster.address", "resume", "baseline", "operators.changed_since"}
_PLACES |= {"backend.tuned"}
_INTERPOLATED = {"oc", "now", *(field.name for field in fields(Config))}
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*+'" r'|"(?:[^"\\]|\\.)*+"', re.DOTALL)


def is_label(key: str) -> bool:
    return key.startswith("tags.") or key == "backend.name"


def is_text(key: str) -> bool:
    return key in _TEXTS or is_label(key)


def is_set_after_hydra(key: str) -> bool:
    return is_text(key) or key in _LISTS


def may_hold_commas(key: str) -> bool:
    """Whether a comma in this setting is part of its value, unless there is --multirun."""
    return key in _PLACES or key in _LISTS or is_label(key)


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


def set_text(config: DictConfig, override: str) -> None:
    """Applies an override of a text setting to the composed config."""
    written_key, _, value = override.partition("=")
    key = written_key.lstrip("+")
    if key == "tags.":
        raise UserError(f"'{override}' names no tag. A tag is written tags.NAME=TEXT.")
    group, _, name = key.partition(".")
    parent, name = (config[group], name) if name else (config, group)
    if group == "backend" and written_key == key and name not in ("name", "tuned", *parent):
        raise UserError(no_backend_setting(key))
    parent[name] = _value_of(key, value)


def no_backend_setting(key: str) -> str:
    return f"This backend has no setting '{key}'. backend=directory has backend.path; +{key}=... adds an argument."


def _value_of(key: str, value: str) -> Any:
    if key in _LISTS:
        return _items(value)
    if value == "null" and not key.startswith("tags."):
        if _TYPES.get(key) is str:
            raise UserError(f"{key} cannot be null.")
        return None
    text = unquoted(value)
    return verbatim(text) if is_label(key) and not _is_interpolation(text) else text


def _items(value: str) -> Any:
    """Splits a list. Its brackets are optional, unless it has quotes, which Hydra's grammar reads."""
    if "'" in value or '"' in value:
        return OverridesParser.create().parse_override(f"items={value}").value()
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    return [item.strip() for item in value.split(",") if item.strip()]


def _is_interpolation(text: str) -> bool:
    """Whether a label is interpolated: `run-${seed}` is, and `${HOME}` or a whole sentence is not."""
    names = set(re.findall(r"\$\{(\w*)", text))
    around = text[: text.find("${")] + text[text.rfind("}") :]
    if not names or not names <= _INTERPOLATED or re.search(r"\s", around):
        return False
    try:
        parse_interpolations(text)
    except GrammarParseError:
        return False
    return True


def verbatim(value: Any) -> Any:
    """Marks all text in `value` as final. OmegaConf looks for `${...}` and `???` in a str, but not in a UserString."""
    return mapped(value, str, UserString)


def plain(value: Any) -> Any:
    """Undoes `verbatim`."""
    return mapped(value, UserString, str)
