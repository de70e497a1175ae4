"""Flags and KEY=VALUE overrides, in any order."""

import argparse
import re
import sys
from typing import NoReturn

from orchestrator.config import LakeConfig
from orchestrator.errors import UserError
from orchestrator.platform.paths import user_path

_RUN_NAMES = """A run is named by its id, a unique prefix of it, latest or previous. The last two take filters, as in
latest@branch:main@gpu:H100, where a key is a tag, backend, gpu or suite."""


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

    def add_formats(self, csv: bool = True) -> None:
        formats = self.add_mutually_exclusive_group()
        formats.add_argument("--json", action="store_true", help="print JSON")
        if csv:
            formats.add_argument("--csv", action="store_true", help="print CSV")

    def add_file_flags(self) -> None:
        self.add_argument("--html", metavar="FILE", help="also write a self-contained page")
        self.add_argument("--markdown", metavar="FILE", help="also write Markdown for a pull request; - is stdout")
        self.add_argument("--junit", metavar="FILE", help="also write JUnit XML; - is stdout")

    def add_overrides(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        self.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with more options for the config groups")


class ReadingParser(Parser):
    """For the verbs that only read a lake. Their one setting does not need Hydra, which is slow to import."""

    def __init__(self, verb: str, description: str, words: str = "", csv: bool = False) -> None:
        super().__init__(verb, description, _RUN_NAMES)
        self._words = words
        self.add_argument("words", nargs="*", metavar=f"{words} lake.uri=URI".strip())
        self.add_formats(csv)

    def read(self, argv: list[str], at_least: int = 0, at_most: float = float("inf")) -> argparse.Namespace:
        args = self.parse_intermixed_args(argv)
        args.lake = LakeConfig().uri
        args.words = [storable(word) for word in args.words]  # as a tag was when it was stored
        for word in [word for word in args.words if re.match(r"\+*[\w.]+=", word)]:
            key, _, value = word.partition("=")
            if key.lstrip("+") != "lake.uri" or not value:
                raise UserError(f"'{word}' is not a setting of this command. Its only one is lake.uri=URI.")
            if word not in argv:
                raise UserError(f"'{word}' is not UTF-8. Rename the folder, or link to it.")
            args.lake = value[1:-1] if value[0] == value[-1] and value[0] in "'\"" else value
            args.words.remove(word)
        if not at_least <= len(args.words) <= at_most:
            self.error(f"expected {self._words or 'no argument'}, and got {len(args.words)} arguments")
        return args


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def storable(word: str) -> str:
    """A word of the command line, with any byte that is not UTF-8 spelled out, as in `caf\\xe9`."""
    return word.encode(errors="surrogateescape").decode(errors="backslashreplace")


def write_output(file: str, text: str) -> None:
    if file == "-":
        sys.stdout.write(text)
        return
    try:
        path = user_path(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except BrokenPipeError:  # The reader has seen enough, which changes no verdict.
        return
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from None
    print(f"Wrote {file}", file=sys.stderr)
