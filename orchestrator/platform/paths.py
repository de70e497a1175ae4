"""Checks the paths that users type, and the folders that are walked for them."""

import os
from pathlib import Path

from orchestrator.errors import UserError
from orchestrator.redaction import redact


def user_path(typed: str | os.PathLike[str]) -> Path:
    """Expands `~`. The path need not exist, but it is refused if the system cannot even look for it."""
    path = Path(typed)
    try:
        path = path.expanduser()
    except RuntimeError:
        if not os.path.lexists(path.parts[0]):  # A file may well be called ~old.csv.
            raise UserError(f"{typed} starts with the home folder of a user who does not exist.") from None
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:  # a name that is too long, a loop of links, a folder that may not be entered
        raise UserError(f"Cannot use the path {redact(str(typed))[:300]}: {error.strerror}.") from None
    except ValueError:
        raise UserError(f"Cannot use the path {str(typed)!a}: it has a character that no path may have.") from None
    return path


def state_folder() -> Path:
    """Where this user's commands keep what later ones need."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "orchestrator")  # noqa: PTH111


def reraise(error: OSError) -> None:
    """The `onerror` of `os.walk`, which otherwise skips a folder that it cannot list, and says nothing."""
    raise error
