"""Takes GPUs of this machine for one command, leaving alone those that others are using."""

import contextlib
import socket
from dataclasses import dataclass, field

from orchestrator.platform.gpu_models import distinct
from orchestrator.platform.gpus import GpuInfo, other_user


@dataclass
class GpuClaim:
    gpus: list[GpuInfo] = field(default_factory=list)
    busy: dict[GpuInfo, str] = field(default_factory=dict)  # Each GPU that was left alone, and who has it.
    locks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def left_alone(self) -> str:
        return ", ".join(f"GPU {gpu.number} ({user})" for gpu, user in self.busy.items())


def claim(gpus: list[GpuInfo], count: int | None, share: bool, preferred: str | None = None) -> GpuClaim:
    """`count` GPUs of one model, or else none. Without a count, every free GPU of one model.

    `preferred` is the name of the only model to take, if the machine has it. Close `locks` to give the GPUs back.
    """
    busy: dict[GpuInfo, str] = {}
    models = distinct([gpu.model for gpu in gpus])
    for model in [model for model in models if model.name == preferred] or models:
        found = GpuClaim(busy=busy)
        for gpu in (gpu for gpu in gpus if gpu.model.same_as(model)):
            if len(found.gpus) == count:
                break
            if user := _take(gpu, share, found.locks):
                busy[gpu] = user
            else:
                found.gpus.append(gpu)
        if len(found.gpus) >= (count or 1):
            return found
        found.locks.close()
    return GpuClaim(busy=busy)


def _take(gpu: GpuInfo, share: bool, locks: contextlib.ExitStack) -> str | None:
    """Locks a GPU, or says who has it.

    The lock is a name among Linux's abstract sockets, which nothing listens on. Unlike a file, it is the same for every
    user and every TMPDIR, and it goes when its process does.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0orchestrator-{gpu.uuid}")
        except OSError:
            return "another orchestrator command"
        if not share and (user := other_user(gpu)):
            return user
        locks.push(stack.pop_all())
    return None
