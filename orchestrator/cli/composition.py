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
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from orchestrator.config import Config, validate
from orchestrator.errors import UserError, suggestion

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # in a wheel, or a checkout
GROUPS = ("backend", "cluster", "suite", "operators", "measure")

# Hydra's grammar would refuse `~/k` or `/lake/run=1`, and read `007` as 7, so these values are taken as typed.
_VERBATIM = re.compile(r"lake\.uri|suite\.path|backend\.path|cluster\.address|resume|baseline|tags\..+")
_LISTS = re.compile(r"operators\.(include|exclude|models|cases)|plugins")

ConfigStore.instance().store(name="schema", node=Config)


def options(group: str, config_dir: str | None = None) -> list[str]:
    folders = [CONF, *([Path(config_dir).expanduser()] if config_dir else [])]
    return sorted({file.stem for folder in folders for file in (folder / group).glob("*.yaml")})


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def expand(overrides: list[str], multirun: bool) -> list[list[str]]:
    """The overrides of each job."""
    choices = []
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise UserError(f"'{override}' is not an override. Settings are written KEY=VALUE.")
        key, _, value = override.partition("=")
        if _VERBATIM.fullmatch(key_of(override)) or _LISTS.fullmatch(key_of(override)):
            several = multirun and value[:1] not in "['\""
            choices.append([f"{key}={item}" for item in value.split(",")] if several else [override])
            continue
        try:
            parsed = OverridesParser.create().parse_override(override)
        except HydraException as error:
            raise UserError(f"Cannot parse '{override}': {str(error).splitlines()[0]}. Quote the value.") from None
        if not parsed.is_sweep_override():
            choices.append([override])
        elif not multirun:
            raise UserError(f"'{override}' has several values. Add --multirun to run each in turn.")
        elif isinstance(glob := parsed._value, Glob):
            choices.append([f"{key}={option}" for option in glob.filter(options(key))])
        elif parsed.is_interval_sweep():
            raise UserError(f"'{override}' is a continuous interval. List the values, or use range().")
        else:
            choices.append([f"{key}={item}" for item in parsed.sweep_string_iterator()])
    return [list(job) for job in itertools.product(*choices)]


def composed(overrides: list[str], config_dir: str | None) -> DictConfig:
    """As Hydra leaves it: values may be missing, and interpolations are unresolved."""
    for override in overrides:
        _require_known(override, config_dir)
    search = [f"hydra.searchpath=[{_quoted(f'file://{_user_folder(config_dir)}')}]"] if config_dir else []
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return compose("config", [*map(_for_hydra, overrides), *search])
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from None


def resolve(overrides: list[str], config_dir: str | None, stored: dict[str, Any] | None = None) -> Config:
    """With `stored`, the overrides are laid over that config instead of the defaults."""
    if stored is None:
        return typed(composed(overrides, config_dir))
    groups = [override for override in overrides if key_of(override) in GROUPS]
    dotted = [override for override in overrides if key_of(override).startswith("backend.")]
    given = composed([o for o in overrides if o not in dotted] + [f"++{o.lstrip('+')}" for o in dotted], config_dir)
    config = OmegaConf.create(stored)
    for key in map(key_of, [*groups, *overrides]):
        if key.partition(".")[0] in given:
            value = OmegaConf.select(given, key)
            if isinstance(value, DictConfig):  # a new option keeps the stored values that it leaves missing
                kept = config[key]
                value = {name: kept.get(name) if OmegaConf.is_missing(value, name) else value[name] for name in value}
            OmegaConf.update(config, key, value, merge=False)
    return typed(config)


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
        # Merging again catches the keys that `+key=value` slips past the schema.
        found = OmegaConf.to_object(
            OmegaConf.merge(Config, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
        )
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default. Add {error.full_key}=... to the command.") from None
    except OmegaConfBaseException as error:
        raise UserError(_explain(error)) from None
    assert isinstance(found, Config)
    validate(found)
    return found


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in config.items():
        found |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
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
    name = key_of(override)
    if not equals or key.startswith("~"):
        return override
    if name.startswith("tags."):  # a tag is always a new key
        key = f"++{name}"
    elif name == "backend.name":
        key = "++backend.name"
    if _VERBATIM.fullmatch(name) and value != "null" and not value.startswith(("'", '"')):
        value = _quoted(value)
    elif _LISTS.fullmatch(name) and not re.search("['\"]", value):  # brackets are optional
        items = value[1:-1] if value.startswith("[") and value.endswith("]") else value
        value = f"[{','.join(_quoted(item.strip()) for item in items.split(',') if item.strip())}]"
    return f"{key}={value}"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _user_folder(config_dir: str) -> Path:
    folder = Path(config_dir).expanduser().resolve()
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
    return f"{key}: {message}." if key else f"{message}."
