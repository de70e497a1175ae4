"""Takes GPUs of this machine for one command, leaving alone those that others are using."""

import contextlib
import socket
from dataclasses import dataclass, field

from orchestrator.platform.gpu_models import distinct
from orchestrator.platform.gpus import GpuInfo, other_user


@dataclass
class GpuClaim:
    cards: list[GpuInfo] = field(default_factory=list)
    busy: dict[GpuInfo, str] = field(default_factory=dict)  # Each card that was left alone, and who has it.
    locks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def left_alone(self) -> str:
        return ", ".join(f"GPU {card.number} ({user})" for card, user in self.busy.items())


def claim(cards: list[GpuInfo], count: int | None, share: bool, preferred: str | None = None) -> GpuClaim:
    """`count` cards of one model, or else none. Without a count, every free card of one model.

    `preferred` is the name of the only model to take, if the machine has it. Close `locks` to give the cards back.
    """
    busy: dict[GpuInfo, str] = {}
    models = distinct([card.model for card in cards])
    for model in [model for model in models if model.name == preferred] or models:
        found = GpuClaim(busy=busy)
        for card in (card for card in cards if card.model.same_as(model)):
            if len(found.cards) == count:
                break
            if user := _take(card, share, found.locks):
                busy[card] = user
            else:
                found.cards.append(card)
        if len(found.cards) >= (count or 1):
            return found
        found.locks.close()
    return GpuClaim(busy=busy)


def _take(card: GpuInfo, share: bool, locks: contextlib.ExitStack) -> str | None:
    """Locks a card, or says who has it.

    The lock is a name among Linux's abstract sockets, which nothing listens on. Unlike a file, it is the same for every
    user and every TMPDIR, and it goes when its process does.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0orchestrator-{card.uuid}")
        except OSError:
            return "another orchestrator command"
        if not share and (user := other_user(card)):
            return user
        locks.push(stack.pop_all())
    return None
