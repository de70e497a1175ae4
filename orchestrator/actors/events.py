"""What the pool tells a sweep. It can be imported before Ray is."""

from dataclasses import dataclass

import pyarrow as pa

from orchestrator.records import Environment, Fault


@dataclass(frozen=True)
class Joined:
    slot: int
    gpu: str
    environment: Environment
    fresh: bool = True  # It has served no earlier run.


@dataclass(frozen=True)
class Answered:
    """A worker's call has ended: with rows, or with a fault, or both. Unless `stays`, the worker is gone."""

    slot: int
    table: pa.Table | None
    fault: Fault | None
    stays: bool
