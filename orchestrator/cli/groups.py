"""The config groups, and the files that hold their options."""

from pathlib import Path

from orchestrator.platform.paths import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # in a wheel, or a checkout
GROUPS = ("backend", "cluster", "suite", "operators", "measure")


def options(group: str, config_dir: str | None = None) -> list[str]:
    folders = [CONF, *([user_path(config_dir)] if config_dir else [])]
    return sorted({file.stem for folder in folders for file in (folder / group).glob("*.yaml")})
