"""A run, as typed properties over its rows of the table `runs`."""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from orchestrator.lake.upgrade import RunTraits, run_traits


@dataclass(frozen=True)
class Conditions:
    """What a run's times depend on, other than the code being timed."""

    gpu_name: str | None
    method_version: int
    cache: str | None = None  # The mode of a GPU's timing. With None, no mode stands in the way of a comparison.

    def mismatch(self, other: "Conditions") -> str | None:
        """Why times taken under these conditions and under the other cannot be compared, if they cannot."""
        if self.gpu_name != other.gpu_name:
            return f"GPU {self.gpu_name or 'none'} against {other.gpu_name or 'none'}"
        if self.method_version != other.method_version:
            return f"method version {self.method_version} against {other.method_version}"
        if self.cache and other.cache and self.cache != other.cache:
            return f"measure.cache={self.cache} against {other.cache}"
        return None


@dataclass(frozen=True)
class Run:
    events: list[dict[str, Any]]  # its rows of the table `runs` as they are stored, oldest first

    @property
    def start(self) -> dict[str, Any]:
        return self.events[0]

    @property
    def finish(self) -> dict[str, Any] | None:
        return self.events[-1] if self.events[-1]["event"] == "finish" else None

    @property
    def id(self) -> str:
        return self.start["run_id"]

    @property
    def parent_id(self) -> str | None:
        """The sweep whose suspects this run measured again."""
        return self.start["parent_run_id"]

    @property
    def started_at(self) -> datetime:
        return self.start["occurred_at"]

    @property
    def backend(self) -> str:
        return self.start["backend"]

    @property
    def backend_digest(self) -> str:
        return self.start["backend_digest"]

    @property
    def gpu_name(self) -> str | None:
        return self.start["gpu_name"]

    @cached_property
    def traits(self) -> RunTraits:
        return run_traits(self.start, self.config)

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self.gpu_name, self.start["method_version"], self.traits.cache)

    @property
    def suite(self) -> str:
        return self.start["suite"]

    @property
    def planned(self) -> int:
        """How many cases it set out to measure."""
        return self.start["cases"]

    @property
    def command(self) -> list[str]:
        return self.start["command"]

    @property
    def complete(self) -> bool:
        return self.finish is not None and self.finish["outcome"] == "complete"

    @cached_property
    def config(self) -> dict[str, Any]:
        return json.loads(self.start["config"])

    @property
    def changed_since(self) -> str | None:
        """The run whose results still held for the cases that this one left out, if it left any out."""
        return self.config.get("operators", {}).get("changed_since")

    @property
    def timed(self) -> bool:
        return self.traits.timed

    @property
    def environment(self) -> dict[str, Any]:
        return json.loads(self.start["environment"])

    @property
    def versions(self) -> dict[str, str | None]:
        return self.environment["versions"]

    @property
    def tags(self) -> dict[str, str]:
        return dict(self.events[-1]["tags"] or [])

    @property
    def branch(self) -> str | None:
        return self.tags.get("branch") or None
