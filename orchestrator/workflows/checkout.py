"""A temporary clone of the git repository that holds some kernels. The user's own repository is only read."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import UserError

# In a git hook these point at the user's repository, and would turn the clone's commands on it.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


@dataclass(frozen=True)
class Commit:
    id: str
    author: str
    date: str
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:12]} {self.subject}"


class Checkout:
    def __init__(self, kernels: Path, folder: Path) -> None:
        """`kernels` is a file or a folder in the user's working tree. The clone goes in `folder`."""
        kernels = kernels.resolve()
        inside = kernels if kernels.is_dir() else kernels.parent
        self._origin = Path(
            _git(inside, "rev-parse", "--show-toplevel", problem=f"{kernels} is not in a git repository")
        )
        self._clone = folder / self._origin.name
        _git(folder, "clone", "--quiet", "--shared", "--no-checkout", str(self._origin), str(self._clone))
        self.kernels = self._clone / kernels.relative_to(self._origin)

    def resolve(self, revision: str) -> str:
        """In the user's repository, where HEAD and the branches mean what the user takes them to."""
        missing = f"{self._origin} has no commit '{revision}'"
        return _git(
            self._origin, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", problem=missing
        )

    def is_ancestor(self, older: str, newer: str) -> bool:
        return older != newer and not _git(self._clone, "rev-list", "-1", older, f"^{newer}")

    def between(self, good: list[str], bad: str) -> list[str]:
        """The commits that may be the first bad one, other than `bad`, those that best halve the rest first."""
        lines = _git(self._clone, "rev-list", "--bisect-all", bad, *(f"^{commit}" for commit in good)).splitlines()
        return [commit for line in lines if (commit := line.split()[0]) != bad]

    def parents(self, commit: str) -> list[str]:
        return _git(self._clone, "rev-parse", f"{commit}^@").split()

    def describe(self, commit: str) -> Commit:
        fields = _git(self._clone, "log", "-1", "--no-show-signature", "--format=%H%x00%an%x00%aI%x00%s", commit)
        return Commit(*fields.split("\0", 3))

    def switch(self, commit: str) -> None:
        _git(self._clone, "-c", f"core.hooksPath={os.devnull}", "checkout", "--quiet", "--force", "--detach", commit)


def _git(folder: Path, *arguments: str, problem: str = "git failed") -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _REDIRECTS}
    try:
        # In a session of its own, so that Ctrl-C reaches this process alone, which then stops in good order.
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise UserError(f"bisect needs git, which cannot be run: {error.strerror}.") from None
    if done.returncode:
        raise UserError(f"{problem} ({' '.join(done.stderr.split())}).")
    return done.stdout.strip()
