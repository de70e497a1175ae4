"""Flags and KEY=VALUE overrides, in any order."""

import argparse
from typing import NoReturn

from orchestrator.errors import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, verb: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog=f"python -m orchestrator {verb}".strip(),
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def add_overrides(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        self.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with more options for the config groups")
