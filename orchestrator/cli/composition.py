"""From command-line overrides to typed configs, through Hydra's compose API.

`@hydra.main` is not used: it makes output folders, ignores exit codes, and cannot share one Ray among a sweep's jobs.
"""

import itertools
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import (
    GrammarParseError,
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)
from yaml import YAMLError

from orchestrator.cli import text_settings
from orchestrator.config import Config, flattened, validate
from orchestrator.errors import UserError, suggestion
from orchestrator.platform.paths import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # in a wheel, or a checkout
GROUPS = ("backend", "cluster", "suite", "operators", "measure")

_MAX_CHOICES = 10_000
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|str)\(.*\)")

ConfigStore.instance().store(name="schema", node=Config)


def options(group: str, config_dir: str | None = None) -> list[str]:
    folders = [CONF, *([user_path(config_dir)] if config_dir else [])]
    return sorted({file.stem for folder in folders for file in (folder / group).glob("*.yaml")})


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def expand(overrides: list[str], multirun: bool) -> list[list[str]]:
    """The overrides of each job."""
    return [list(job) for job in itertools.product(*(_choices(override, multirun) for override in overrides))]


def _choices(override: str, multirun: bool) -> list[str]:
    name = key_of(override)
    override = text_settings.require_unicode(name, override)
    if "=" not in override and not override.startswith("~"):
        raise UserError(f"'{override}' is not an override. Settings are written KEY=VALUE.")
    key, _, value = override.partition("=")
    if text_settings.may_hold_commas(name) and not multirun:
        return [override]
    if text_settings.may_hold_commas(name) or (text_settings.is_text(name) and not _SWEEP_FUNCTION.fullmatch(value)):
        values = text_settings.choices(name, value)
    else:
        values = _hydra_choices(override) or [value]
    if values == [value]:
        return [override]
    if not multirun:
        raise UserError(f"'{override}' has several values. Add --multirun to run each in turn.")
    return [f"{key}={item}" for item in values]


def _hydra_choices(override: str) -> list[str] | None:
    """The values of a sweep in Hydra's grammar, or None if the override is not one."""
    try:
        parsed = OverridesParser.create().parse_override(override)
    except (HydraException, RecursionError) as error:
        raise UserError(f"Cannot parse '{override}': {str(error).splitlines()[0]}. Quote the value.") from None
    if not parsed.is_sweep_override():
        return None
    if parsed.is_interval_sweep():
        raise UserError(f"'{override}' is a continuous interval. List the values, or use range().")
    glob = parsed._value
    values = glob.filter(options(key_of(override))) if isinstance(glob, Glob) else parsed.sweep_string_iterator()
    if not 0 < len(found := list(itertools.islice(values, _MAX_CHOICES + 1))) <= _MAX_CHOICES:
        raise UserError(f"'{override}' has {f'more than {_MAX_CHOICES:,} values' if found else 'no value'}.")
    return found


def composed(overrides: list[str], config_dir: str | None) -> DictConfig:
    """As Hydra leaves it: values may be missing, and interpolations are unresolved."""
    for override in overrides:
        _require_known(override, config_dir)
    for_hydra = [_for_hydra(override) for override in overrides if not _sets_label(override)]
    if config_dir:
        for_hydra.append(f"hydra.searchpath=[{text_settings.quoted(f'file://{_user_folder(config_dir)}')}]")
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            config = compose("config", for_hydra)
        _set_labels(config, overrides)
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError) as error:
        raise UserError(_explain(error)) from None
    return config


def resolve(overrides: list[str], config_dir: str | None, stored: dict[str, Any] | None = None) -> Config:
    """With `stored`, the overrides are laid over that config instead of the defaults."""
    if stored is None:
        return typed(composed(overrides, config_dir))
    return laid_over(stored, overrides, config_dir)[0]


def laid_over(stored: dict[str, Any], overrides: list[str], config_dir: str | None) -> tuple[Config, set[str]]:
    """A stored config with the overrides applied, and the keys whose values came from the overrides."""
    settings = [override for override in overrides if not _sets_label(override)]
    groups = [override for override in settings if key_of(override) in GROUPS]
    dotted = [override for override in settings if key_of(override).startswith("backend.")]
    given = composed([o for o in settings if o not in dotted] + [f"++{o.lstrip('+')}" for o in dotted], config_dir)
    config, given_keys = _from_stored(stored), set()
    try:
        for key in map(key_of, [*groups, *settings]):
            if key.partition(".")[0] in given:
                value = OmegaConf.select(given, key)
                value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
                given_keys |= {at for at, leaf in flattened({key: value}).items() if leaf != MISSING}
                if isinstance(value, dict):  # a new option keeps the stored values that it leaves missing
                    kept = OmegaConf.select(config, key) or {}
                    value = {at: kept.get(at) if item == MISSING else item for at, item in value.items()}
                OmegaConf.update(config, key, text_settings.escaped(value), merge=False)
        _set_labels(config, overrides)
    except OmegaConfBaseException as error:
        raise UserError(_explain(error)) from None
    return typed(config), given_keys


def _from_stored(stored: dict[str, Any]) -> DictConfig:
    config = text_settings.escaped(stored)
    config["tags"] = {key: text_settings.escaped_label(text) for key, text in stored.get("tags", {}).items()}
    if isinstance(name := stored.get("backend", {}).get("name"), str):
        config["backend"]["name"] = text_settings.escaped_label(name)
    return DictConfig(config)


def _sets_label(override: str) -> bool:
    return text_settings.is_label(key_of(override)) and not override.startswith("~")


def _set_labels(config: DictConfig, overrides: list[str]) -> None:
    """These go around Hydra, which would take the dot in `tags.git.sha` for nesting."""
    for override in filter(_sets_label, overrides):
        group, _, name = key_of(override).partition(".")
        if not name:
            raise UserError(f"'{override}' names no tag. A tag is written tags.NAME=TEXT.")
        value = override.partition("=")[2]
        unset = group == "backend" and value == "null"
        with open_dict(config):
            config[group][name] = None if unset else text_settings.label_for_omegaconf(value)


def resolve_only(overrides: list[str], config_dir: str | None, groups: tuple[str, ...]) -> Config:
    """For a verb that some groups of settings mean nothing to. It refuses those, where ignoring them would mislead."""
    (overrides,) = expand(overrides, multirun=False)
    for override in overrides:
        if key_of(override).partition(".")[0] not in groups:
            _require_known(override, config_dir)
            raise UserError(f"'{override}' is not a setting of this command, which takes {', '.join(groups)}.")
    return resolve(overrides, config_dir)


def typed(config: DictConfig) -> Config:
    try:
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        # Merging again catches the keys that `+key=value` slips past the schema.
        found = OmegaConf.to_object(OmegaConf.merge(Config, text_settings.escaped(values)))
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default. Add {error.full_key}=... to the command.") from None
    except OmegaConfBaseException as error:
        raise UserError(_explain(error)) from None
    assert isinstance(found, Config)
    for key, text in found.tags.items():
        if not isinstance(text, str):
            raise UserError(f"tags.{key} is not text. A tag is written tags.NAME=TEXT, and NAME may hold dots.")
        found.tags[key] = text_settings.restored_label(text)
    if isinstance(name := found.backend.get("name"), str):
        found.backend["name"] = text_settings.restored_label(name)
    validate(found)
    return found


def _require_known(override: str, config_dir: str | None) -> None:
    key, value = key_of(override), override.partition("=")[2]
    if key in GROUPS:
        if value and value not in (known := options(key, config_dir)):
            raise UserError(f"There is no {key}={value}. The options are {', '.join(known)}.{suggestion(value, known)}")
    elif not (key.startswith(("backend.", "tags.", "hydra.", "hydra/")) or (config_dir and options(key, config_dir))):
        known = [*flattened(asdict(Config())), *GROUPS]
        if key not in known:
            hint = next(
                (f" Did you mean {name}?" for name in known if name.endswith(f".{key}")), suggestion(key, known)
            )
            raise UserError(f"There is no setting '{key}'.{hint or ' --cfg job lists them all.'}")


def _for_hydra(override: str) -> str:
    key, equals, value = override.partition("=")
    return f"{key}={text_settings.as_hydra_value(key_of(override), value)}" if equals and key[0] != "~" else override


def _user_folder(config_dir: str) -> Path:
    folder = user_path(text_settings.require_unicode("--config-dir", config_dir)).resolve()
    if not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    for group in GROUPS:
        for name in options(group):
            if (twin := folder / group / f"{name}.yaml").is_file() and folder != CONF:
                raise UserError(f"{twin} has the name of a built-in option, so Hydra would ignore it. Rename it.")
    return folder


def _explain(error: BaseException) -> str:
    cause = error.__cause__ or error.__context__ or error
    if isinstance(error, YAMLError):
        return f"A config file is not valid YAML: {' '.join(str(error).split())}."
    source = cause if isinstance(cause, OmegaConfBaseException) else error
    key, message = getattr(source, "full_key", None), str(source).splitlines()[0].rstrip(".")
    if key and key.startswith("backend.") and "not in struct" in message:
        return f"This backend has no setting '{key}'. backend=directory has backend.path; +{key}=... adds an argument."
    if isinstance(source, GrammarParseError | InterpolationResolutionError):
        message += ". ${KEY} is another setting, ${oc.env:NAME} an environment variable, and \\${ a plain ${"
    return f"{key}: {message}." if key else f"{message}."
