"""From command-line overrides to typed configs, through Hydra's compose API.

`@hydra.main` is not used: it makes output folders, ignores exit codes, and cannot share one Ray among a sweep's jobs.
"""

import contextlib
import itertools
import json
import re
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException
from omegaconf import MISSING, BooleanNode, DictConfig, FloatNode, IntegerNode, OmegaConf, StringNode
from omegaconf.errors import (
    GrammarParseError,
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
    ValidationError,
)
from yaml import YAMLError

from orchestrator.cli import text_settings
from orchestrator.cli.groups import CONF, GROUPS, options
from orchestrator.config import DIRECTORY_BACKEND, Config, TuneConfig, flattened
from orchestrator.errors import UserError, suggestion
from orchestrator.operators.problems import files as problem_files
from orchestrator.platform.paths import user_path

_MAX_CHOICES = 10_000
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|str)\(.*\)")
_NODES: dict[type, Any] = {bool: BooleanNode, int: IntegerNode, float: FloatNode, str: StringNode}


def _writable_schema() -> DictConfig:
    """OmegaConf makes a frozen dataclass read-only, and Hydra has to write to it."""
    schema: DictConfig = OmegaConf.structured(Config)
    for node in (schema, *filter(OmegaConf.is_config, schema.values())):
        OmegaConf.set_readonly(node, None)
    return schema


ConfigStore.instance().store(name="schema", node=_writable_schema())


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
    """Composes the config, and then sets its text. Values may be missing, and interpolations are unresolved."""
    for override in overrides:
        _require_known(override, config_dir)
    texts = [override for override in overrides if _sets_text(override)]
    for_hydra = [override for override in overrides if override not in texts]
    if config_dir:
        for_hydra.append(f"hydra.searchpath=[{text_settings.quoted(f'file://{_user_folder(config_dir)}')}]")
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            config = _untyped(OmegaConf.to_container(compose("config", for_hydra)))
        for override in texts:
            text_settings.set_text(config, override)
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError) as error:
        raise UserError(_explain(error)) from None
    return config


def resolve(overrides: list[str], config_dir: str | None, stored: dict[str, Any] | None = None) -> Config:
    """The config of one job. With `stored`, the overrides are laid over that config instead of the defaults."""
    if stored is None:
        return settle(composed(overrides, config_dir))
    return laid_over(stored, overrides, config_dir)[0]


def laid_over(stored: dict[str, Any], overrides: list[str], config_dir: str | None) -> tuple[Config, set[str]]:
    """A stored config with the overrides applied, and the keys whose values came from the overrides."""
    labels = [override for override in overrides if _sets_text(override) and text_settings.is_label(key_of(override))]
    settings = [override for override in overrides if override not in labels]
    groups = [override for override in settings if key_of(override) in GROUPS]
    dotted = [override for override in settings if key_of(override).startswith("backend.")]
    given = composed([o for o in settings if o not in dotted] + [f"++{o.lstrip('+')}" for o in dotted], config_dir)
    config, given_keys = _untyped(text_settings.verbatim({"backend": {}, "tags": {}} | stored)), set()
    try:
        for key in map(key_of, [*groups, *settings]):
            if key.partition(".")[0] in given:
                value = OmegaConf.select(given, key)
                value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
                given_keys |= {at for at, leaf in flattened({key: value}).items() if leaf != MISSING}
                if isinstance(value, dict):  # a new option keeps the stored values that it leaves missing
                    kept = OmegaConf.select(config, key) or {}
                    value = {at: kept.get(at) if item == MISSING else item for at, item in value.items()}
                OmegaConf.update(config, key, text_settings.verbatim(value), merge=False)
        for override in labels:  # last, so that `${...}` in one can name a stored setting
            text_settings.set_text(config, override)
    except OmegaConfBaseException as error:
        raise UserError(_explain(error)) from None
    return settle(config), given_keys


def _untyped(values: Any) -> DictConfig:
    """A config with no schema, which can hold `verbatim` text."""
    return DictConfig(values, flags={"allow_objects": True})


def _sets_text(override: str) -> bool:
    return text_settings.is_set_after_hydra(key_of(override)) and not override.startswith("~")


def resolve_only(overrides: list[str], config_dir: str | None, groups: tuple[str, ...]) -> Config:
    """Makes the config of a verb that takes only some groups of settings, and refuses the others."""
    (overrides,) = expand(overrides, multirun=False)
    for override in overrides:
        if key_of(override).partition(".")[0] not in groups:
            _require_known(override, config_dir)
            raise UserError(f"'{override}' is not a setting of this command, which takes {', '.join(groups)}.")
    config = resolve(overrides, config_dir)
    if config.operators.changed_since:
        raise UserError("operators.changed_since is only for a sweep, and for `plan`.")
    return config


def tune_config(overrides: list[str]) -> TuneConfig:
    """From overrides of `tune.*`. A keyword's values are a list, or a sweep in Hydra's grammar."""
    settings: dict[str, Any] = {"space": {}}
    for override in overrides:
        name, keyword = key_of(override).removeprefix("tune."), key_of(override).removeprefix("tune.space.")
        texts = _hydra_choices(override)
        parse = OverridesParser.create().parse_override
        values = [parse(f"value={text}").value() for text in texts or [override.partition("=")[2]]]
        if name.partition(".")[0] != "space":
            settings[name] = values if texts else values[0]
            continue
        values = values[0] if not texts and isinstance(values[0], list) else values
        if not keyword.isidentifier() or not values or "" in values:
            raise UserError(f"'{override}' is not a keyword with its values, as in tune.space.block=128,256.")
        settings["space"][keyword] = list({json.dumps(value): value for value in values}.values())
    return TuneConfig(**_typed_fields(TuneConfig, settings, "tune."))


def settle(config: DictConfig, absolute_paths: bool = False) -> Config:
    """Makes the final config: resolved, typed, validated and frozen.

    A new sweep asks for `absolute_paths` to its code, so that it can be resumed from any folder.
    """
    try:
        values = text_settings.plain(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default. Add {error.full_key}=... to the command.") from None
    except OmegaConfBaseException as error:
        raise UserError(_explain(error)) from None
    settings = _typed_fields(Config, values, "")
    if not settings.get("backend", {}).get("_target_"):
        raise UserError("backend._target_ is missing. It names the backend's class.")
    if absolute_paths:
        _make_paths_absolute(settings)
    return Config(**settings)


def _typed_fields(schema: type, values: dict[str, Any], prefix: str) -> dict[str, Any]:
    kinds = get_type_hints(schema)
    for name in values:
        if name not in kinds:  # from a config file, or from a lake
            raise UserError(f"There is no setting '{prefix}{name}'.{suggestion(str(name), kinds)}")
    return {name: _typed(kinds[name], value, prefix + name) for name, value in values.items()}


def _typed(kind: Any, value: Any, key: str) -> Any:
    """Converts a resolved value to its field's type. OmegaConf's own merge would interpolate it a second time."""
    if kind is Any or (value is None and type(None) in get_args(kind)):
        return value
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return kind(**_typed_fields(kind, value, f"{key}."))
    if get_origin(kind) is list and isinstance(value, list):
        return [_typed(get_args(kind)[0], item, key) for item in value]
    if get_origin(kind) is dict and isinstance(value, dict):
        return {name: _typed(get_args(kind)[1], item, f"{key}.{name}") for name, item in value.items()}
    if key.startswith("tags.") and isinstance(value, dict | list):
        raise UserError(f"{key} is not text. A tag is written tags.NAME=TEXT, and NAME may hold dots.")
    for scalar, node in _NODES.items():
        if kind in (scalar, scalar | None) and not isinstance(value, dict | list | None):
            with contextlib.suppress(ValidationError):
                return node(MISSING).validate_and_convert(value)
    raise UserError(f"{key} cannot be {value!r}.")


def _make_paths_absolute(settings: dict[str, Any]) -> None:
    def absolute(path: object) -> str:
        return str(user_path(str(path)).absolute())

    backend, suite = settings["backend"], settings["suite"]
    if backend["_target_"] == DIRECTORY_BACKEND:
        backend["path"] = absolute(backend["path"])
    if backend.get("tuned"):
        backend["tuned"] = absolute(backend["tuned"])
    if suite.path and (suite.name == "problems" or problem_files.of_suite(suite.name, suite.path)):
        settings["suite"] = replace(suite, path=absolute(suite.path))
    settings["plugins"] = [absolute(name) if name.endswith(".py") else name for name in settings.get("plugins", [])]


def _require_known(override: str, config_dir: str | None) -> None:
    key, value = key_of(override), override.partition("=")[2]
    if key in GROUPS:
        if value and value not in (known := options(key, config_dir)):
            raise UserError(f"There is no {key}={value}. The options are {', '.join(known)}.{suggestion(value, known)}")
    elif not (key.startswith(("backend.", "tags.", "hydra.", "hydra/")) or (config_dir and options(key, config_dir))):
        known = [*flattened(asdict(Config())), *GROUPS]
        if key not in known:
            meant = next((name for name in known if name.endswith(f".{key}")), key)
            hint = suggestion(meant, known)
            raise UserError(f"There is no setting '{key}'.{hint or ' --cfg job lists them all.'}")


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
    key = getattr(source, "full_key", None) or getattr(error, "full_key", None)
    message = str(source).splitlines()[0].rstrip(".")
    if key and key.startswith("backend.") and "not in struct" in message:
        return text_settings.no_backend_setting(key)
    if isinstance(source, GrammarParseError | InterpolationResolutionError):
        message += ". ${KEY} is another setting, ${oc.env:NAME} an environment variable, and \\${ a plain ${"
    return f"{key}: {message}." if key else f"{message}."
