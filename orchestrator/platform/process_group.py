"""One rank's part in a case that spans GPUs: the default process group, and a channel for the ranks to agree on."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from orchestrator.platform import interconnect
from orchestrator.records import Rank

_NEVER = timedelta(days=1)  # The workers keep the time, and end a group that hangs.


def enter(rank: Rank, device: str) -> None:
    """Sets the process up as `torchrun` does, with all of the group's GPUs on its node in view. CUDA must not be up."""
    here, neighbours = rank.here, rank.on_this_node
    visible = list(dict.fromkeys(str(seat.gpu) for seat in neighbours))
    numbers = {"RANK": rank.number, "WORLD_SIZE": len(rank.seats), "LOCAL_WORLD_SIZE": len(neighbours)}
    numbers["LOCAL_RANK"] = visible.index(str(here.gpu)) if device == "cuda" else rank.number - rank.first_on_node
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # Its watchdog would abort the ranks beside one that crashed.
    interface = "lo" if rank.nodes == 1 else _interface_with(here.address)
    # Without the `=`, NCCL takes a name for a prefix.
    for name, value in {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}.items():
        os.environ[name] = value if rank.nodes == 1 else os.environ.get(name) or value
    if device != "cuda":
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    if rank.shares_gpus:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank.number}", NCCL_IB_DISABLE="1")
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.cuda.set_device(numbers["LOCAL_RANK"])


class ProcessGroup:
    """Its channel is a gloo group of its own, so a kernel's collectives never meet the check's."""

    def __init__(self, rank: Rank, device: str, patience_s: float, report_wait: Callable[[bool], None]) -> None:
        """Returns once every rank has joined. `report_wait` hears when this one waits for the others.

        No clock of the worker's runs during such a wait, so it ends by itself after `patience_s`.
        """
        self.rank, self.size, self._report_wait = rank.number, len(rank.seats), report_wait
        self.shares_gpu = device == "cuda" and rank.shares_gpus
        # Ranks on one GPU run in time slices, and gloo between hosts would only time the network.
        self.can_be_timed = not self.shares_gpu if device == "cuda" else rank.nodes == 1
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=_store(rank), rank=self.rank, world_size=self.size, timeout=_NEVER)
        self._channel = dist.new_group(
            backend="gloo", timeout=timedelta(seconds=min(patience_s, _NEVER.total_seconds()))
        )
        self._token = torch.zeros(1, device=device)
        self.align()  # NCCL connects in its first collective.
        self._token.item()
        link = "shared GPU" if self.shares_gpu else interconnect.between_gpus() if device == "cuda" else "gloo"
        network = interconnect.between_nodes() if device == "cuda" and rank.nodes > 1 else "TCP"
        self.interconnect = interconnect.describe(self.gather(link), self.gather(network), rank.nodes)

    def align(self) -> None:
        """What follows starts on all ranks together. On a GPU it is the stream that waits, and not the host."""
        dist.all_reduce(self._token)

    def decided(self, value: Any, by: int = 0) -> Any:
        """The value that one rank passed."""
        box = [value]
        self._waiting(lambda: dist.broadcast_object_list(box, by, self._channel, torch.device("cpu")))
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of the ranks."""
        values: list[Any] = [None] * self.size
        self._waiting(lambda: dist.all_gather_object(values, value, self._channel))
        return values

    def _waiting(self, exchange: Callable[[], object]) -> None:
        self._report_wait(True)
        exchange()
        self._report_wait(False)


def _store(rank: Rank) -> dist.Store:
    """On one node the ranks meet in a file, which opens no port."""
    if rank.nodes == 1:
        return dist.FileStore(rank.store_file, len(rank.seats))
    host = rank.seats[0]
    if rank.number:
        return dist.TCPStore(host.address, host.port, timeout=_NEVER)
    # Left to itself, the store would listen on every address.
    family = socket.AF_INET6 if ":" in host.address else socket.AF_INET
    listener = socket.create_server((host.address, host.port), family=family).detach()
    return dist.TCPStore(host.address, host.port, is_master=True, timeout=_NEVER, master_listen_fd=listener)


def _interface_with(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in {one.address for one in own}), "lo")
