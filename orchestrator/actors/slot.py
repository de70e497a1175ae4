"""One place in the pool: the worker that fills it now, and the answer that is awaited from it."""

import time
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from orchestrator.actors.worker import Place
from orchestrator.platform.gpus import label_of


class Phase(Enum):
    PLACING = auto()  # waits for a GPU, for as long as that takes
    STARTING = auto()
    IDLE = auto()
    RUNNING = auto()
    EXAMINING = auto()  # the worker is dead, and its node is being asked why
    PARKED = auto()  # holds a retired or unwanted GPU, so that Ray does not offer it again


@dataclass
class WorkerSlot:
    number: int
    actor: Any = None
    phase: Phase = Phase.PLACING
    call: Any = None
    since: float = 0.0
    deadline: float = float("inf")
    place: Place | None = None
    joined: bool = False
    fresh: bool = True

    def expect(self, phase: Phase, call: Any = None, within_s: float = float("inf")) -> None:
        self.phase, self.call, self.since = phase, call, time.monotonic()
        self.deadline = self.since + within_s

    @property
    def gpu(self) -> str:
        assert self.place
        return f"{self.place.node}/{self.place.gpu or f'cpu{self.number}'}"

    @property
    def name(self) -> str:
        assert self.place
        return f"{label_of(self.place.gpu) if self.place.gpu else f'worker {self.number}'} of {self.place.host}"
