"""Real git repositories."""

import os
import subprocess


def git(folder, *argv):
    settings = {"GIT_CONFIG_GLOBAL": os.devnull, "EMAIL": "test@example.com"}
    command = ["git", "-C", folder, "-c", "user.name=Test", *argv]
    return subprocess.run(command, env=os.environ | settings, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, subject="change"):
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "-m", subject)
    return git(folder, "rev-parse", "HEAD")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
