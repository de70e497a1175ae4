"""Decides whether the code that a stored run names may be run. A lake is data, and anyone may have written it.

Built-in backends always may. Any other code must have been named by this user, in this command or in a sweep of
theirs. Each sweep leaves an empty file for each setting that names code, called by the setting's hash, in the user's
state folder.
"""

import hashlib
import importlib.util
import itertools
import json
import logging
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config import BUILT_IN_BACKENDS, DIRECTORY_BACKEND, Config, flattened, holds_target
from orchestrator.errors import UserError
from orchestrator.lake.runs import Run
from orchestrator.operators.problems import files as problem_files
from orchestrator.platform.paths import state_folder
from orchestrator.platform.source_files import is_installed

log = logging.getLogger(__name__)

_ADDRESS = "cluster.address"
_CLASS = "backend._target_"
_PLACES = (_CLASS, "backend.path", "plugins", "suite.path")
_SETTINGS = "|".join(field.name for field in fields(Config))
_OVERRIDE = re.compile(rf"(\+*((?:{_SETTINGS})(?:\.[\w.-]+)?))=.*", re.DOTALL)
_NAMES_CODE = re.compile(r"plugins\b|backend\.path\b|cluster\.address\b|.*_target_")


class _Setting(NamedTuple):
    key: str
    value: Any
    identity: Any  # What the value means on this machine, with paths and modules resolved.
    covered_by: str | None = None  # Whoever names that setting accepts this one with it.


def remember(config: Mapping[str, Any], command: Sequence[str] = ()) -> None:
    """Records that this user named a sweep's code and cluster, and typed its command."""
    identities = [setting.identity for setting in _code_settings(config)]
    identities += [_command_identity(config, command)] if _risky_words(command) else []
    try:
        for record in filter(Path.is_absolute, map(_record_of, identities)):
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.touch()
    except OSError as error:
        advice = "To resume, debug or apply this run you will have to name it again. XDG_STATE_HOME moves the record."
        log.warning("Cannot record in %s that this code is yours: %s. %s", error.filename, error.strerror, advice)


def require_named(run: Run, config: Mapping[str, Any], given: Collection[str], advice: str | None = None) -> None:
    """Refuses a config that came from the lake, unless this user named all of its code.

    `given` has the keys that the user has just set, and `advice` says how to set one, if not by an override.
    """
    unnamed = {
        setting.key: setting.value
        for setting in _code_settings(config)
        if setting.key not in given and setting.covered_by not in given and not _is_recorded(setting.identity)
    }
    if not unnamed:
        return
    overrides = shlex.join(f"{_printable(key)}={_spelled(value)}" for key, value in unnamed.items())
    what = "a cluster" if set(unnamed) == {_ADDRESS} else "code"
    elsewhere = f" {_ADDRESS}=null does without that cluster." if _ADDRESS in unnamed else ""
    raise UserError(
        f"Run {run.id} names {what} that you have not named on this machine, so it was not used: {overrides}. "
        f"If you trust it, {advice or 'add that to the command'}.{elsewhere}"
    )


def repeatable_command(run: Run) -> list[str]:
    """The run's command, to offer for pasting. In someone else's, each setting that could run code is left blank."""
    risky = _risky_words(run.command)
    if not risky or _is_recorded(_command_identity(run.config, run.command)):
        return run.command
    matches = ((word, _OVERRIDE.fullmatch(word)) for word in run.command)
    return [f"{match[1]}=???" if word in risky else word for word, match in matches if match]


def _risky_words(command: Sequence[str]) -> list[str]:
    """All but the overrides that are known to be only data. A brace starts an interpolation or a nested setting."""
    runs_problems = any(re.match(r"\+*suite.*(problems|\bedge\b)", word, re.DOTALL) for word in command)

    def is_data(word: str) -> bool:
        if not (match := _OVERRIDE.fullmatch(word)) or "{" in word or not word.isprintable():
            return False
        return not _NAMES_CODE.match(match[2]) and not (runs_problems and match[2] == "suite.path")

    return [word for word in command if not is_data(word)]


def _command_identity(config: Mapping[str, Any], command: Sequence[str]) -> Any:
    """A relative path in a command means the user's own code only together with where that code was."""
    places = [setting.identity for setting in _code_settings(config) if setting.key in _PLACES]
    config_dirs = [_real_path(word) for flag, word in itertools.pairwise(command) if flag == "--config-dir"]
    return "command", _risky_words(command), places, config_dirs


def _code_settings(config: Mapping[str, Any]) -> list[_Setting]:
    found = _backend_settings(config.get("backend") or {})
    for plugin in map(str, config.get("plugins") or ()):
        place = _real_path(plugin) if plugin.endswith(".py") else _module_place(plugin)
        found.append(_Setting("plugins", config["plugins"], ("plugin", place)))
    suite = config.get("suite") or {}
    name, path = suite.get("name"), suite.get("path")
    if path and (name == "problems" or problem_files.of_suite(name, str(path))):
        found.append(_Setting("suite.path", path, ("problems", _real_path(path))))
    if address := (config.get("cluster") or {}).get("address"):  # The driver sends code there, and unpickles replies.
        found.append(_Setting(_ADDRESS, address, (_ADDRESS, address)))
    return found


def _backend_settings(backend: Mapping[str, Any]) -> list[_Setting]:
    """A user's class may do anything with its arguments, so they count. A built-in one takes them as data."""
    if not (target := backend.get("_target_")):
        return []
    is_class, found = target not in BUILT_IN_BACKENDS, []
    leaves = flattened(dict(backend), "backend.")
    classes = sorted((key, _module_place(value)) for key, value in leaves.items() if key.endswith("._target_"))
    if is_class:
        found.append(_Setting(_CLASS, target, ("class", _module_place(target))))
    if target == DIRECTORY_BACKEND:
        path = backend.get("path")
        found.append(_Setting("backend.path", path, ("folder", _real_path(path))))
    for name, argument in backend.items():
        is_built = holds_target(argument)
        if is_built or (is_class and name not in ("_target_", "name")):
            for key, value in flattened({name: argument}, "backend.").items():
                found.append(_Setting(key, value, (classes, key, value), None if is_built else _CLASS))
    return found


def _real_path(path: object) -> str:
    try:
        return os.path.realpath(Path(str(path)).expanduser())
    except (ValueError, RuntimeError):  # It has a character that no path may have, or an unknown user's home.
        return ascii(path)


def _module_place(dotted: object) -> tuple[str, str | None]:
    """A name with the file that it would import, since one name means other code in another folder."""
    top = str(dotted).partition(".")[0]
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() else None  # A top-level name imports nothing.
    except ValueError:  # It is imported, and has no spec.
        spec = None
    place = next(iter(spec.submodule_search_locations or []), spec.origin) if spec else None
    return str(dotted), _real_path(place) if place and Path(place).is_absolute() and not is_installed(place) else None


def _record_of(identity: Any) -> Path:
    name = hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()
    return state_folder() / "trusted" / name


def _is_recorded(identity: Any) -> bool:
    """A relative state folder does not count: it would lie in the current folder, which may have come with the lake."""
    record = _record_of(identity)
    return record.is_absolute() and os.access(record, os.F_OK)


def _spelled(value: Any) -> str:
    """As an override gives it."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{_spelled(key)}:{_spelled(item)}' for key, item in value.items())}}}"
    return _printable(value).replace("${", "\\${") if isinstance(value, str) else json.dumps(value, default=str)


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)
