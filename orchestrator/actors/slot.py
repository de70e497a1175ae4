"""The driver's record of each worker, and of each place for an engine process on it."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from orchestrator.actors.messages import Place, Request
from orchestrator.platform.gpus import label_of
from orchestrator.scheduling.scheduler import Shard


class Phase(Enum):
    STARTING = auto()
    IDLE = auto()
    RUNNING = auto()


@dataclass(eq=False)
class EngineSlot:
    number: int  # No two in a pool's life have the same.
    is_builder: bool = False  # Its process has no use of the GPU.
    phase: Phase = Phase.STARTING
    call: Any = None
    work: Shard | Request | None = None
    failed_starts: float = 0.0  # In a row.


@dataclass(eq=False)
class WorkerSlot:
    """Without a `place`, it is waiting for a GPU. With no engines, it only holds one, so that Ray offers it no more."""

    number: int
    actor: Any = None
    place: Place | None = None
    call: Any = None  # For its place, or a ping.
    heard: float = field(default_factory=time.monotonic)  # When it was made, or last answered.
    unwanted: bool = False  # Its GPU is of another model than the pool's.
    received: list[Any] = field(default_factory=list)  # The calls that brought it the job.
    engines: list[EngineSlot] = field(default_factory=list)

    @property
    def on_gpu(self) -> int:
        """How many of its slots are for measuring."""
        return sum(not engine.is_builder for engine in self.engines)

    @property
    def gpu(self) -> str:
        assert self.place
        return f"{self.place.node}/{self.place.gpu or f'cpu{self.number}'}"

    @property
    def name(self) -> str:
        assert self.place
        return f"{label_of(self.place.gpu) if self.place.gpu else f'worker {self.number}'} of {self.place.host}"
