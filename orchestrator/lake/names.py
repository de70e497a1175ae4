"""Parses the names that users give runs, such as `latest@branch:main`. `Reader.find` looks them up."""

import re
from dataclasses import dataclass

from orchestrator.errors import UserError, suggestion
from orchestrator.lake.runs import Run

LATEST, PREVIOUS, ACCEPTED = "latest", "previous", "accepted"


@dataclass(frozen=True)
class RunName:
    """A name as typed: `latest@branch:main` is the word `latest` and one filter."""

    word: str
    filters: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "RunName":
        word, *parts = re.split(r"@(?=[\w.-]+:)", text)
        filters = dict(part.removeprefix("tags.").split(":", 1) for part in parts)
        if "@" in word or not all(filters.values()) or len(filters) < len(parts):
            raise UserError(f"Cannot read '{text}'. Filters are written latest@KEY:VALUE, with each KEY once.")
        if filters and word not in (LATEST, PREVIOUS, ACCEPTED, ""):
            hint = suggestion(word, [LATEST, PREVIOUS, ACCEPTED])
            raise UserError(f"In '{text}', filters can follow only latest, previous or accepted.{hint}")
        if word == ACCEPTED and set(filters) - {"branch"}:
            raise UserError(f"In '{text}', the only filter of accepted is branch.")
        return cls(word, filters)

    @classmethod
    def of_filters(cls, words: list[str]) -> "RunName":
        """Filters that stand alone, each with or without its `@`."""
        return cls.parse("".join("@" + word.removeprefix(f"{LATEST}@").removeprefix("@") for word in words))

    def __str__(self) -> str:
        return self.word + "".join(f"@{key}:{value}" for key, value in self.filters.items())

    @property
    def relative(self) -> bool:
        """Whether it counts back from the newest run."""
        return self.word in (LATEST, PREVIOUS)

    def admits(self, run: Run) -> bool:
        return all(_has(run, key, value) for key, value in self.filters.items())


def _has(run: Run, key: str, value: str) -> bool:
    if key == "backend":
        return run.backend == value
    if key == "gpu":  # whole words of the model's name, so that H100 needs no quotes and A10 is not A100
        return f" {_words(value)} " in f" {_words(run.gpu_name or 'CPU')} "
    if key == "suite":
        return value in (run.suite, run.suite.rpartition("/")[2], run.config["suite"]["name"])
    return run.tags.get(key) == value


def _words(text: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", text.lower()))
