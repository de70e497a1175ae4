"""Starts Ray or attaches to it, and finds out whether the pool that was asked for is there."""

import contextlib
import ipaddress
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.config import ClusterConfig
from orchestrator.errors import UserError, describe

_TYPE = "accelerator_type:"
_MAX_CPU_WORKERS = 8
_MAX_TEMP_PATH = 43  # Ray adds up to 64 bytes to name its sockets, and the system's limit is 107


@dataclass(frozen=True)
class Demand:
    """What each worker asks of Ray, and how many there are."""

    workers: int
    gpus: bool  # each holds one of Ray's GPUs
    gpu_type: str | None
    simulated: bool
    grows: bool  # takes on GPUs that become free

    @property
    def device(self) -> str:
        return "cuda" if self.gpus and not self.simulated else "cpu"


def address_of(config: ClusterConfig) -> str | None:
    # A simulation attaches only where it is told to: it must not take up the real GPUs of an ambient cluster.
    address = config.address or (None if config.simulate else os.environ.get("RAY_ADDRESS"))
    return None if address in (None, "", "local") else address


@contextlib.contextmanager
def connect(config: ClusterConfig) -> Iterator[Demand]:
    address = address_of(config)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # or under `uv run`, Ray builds a new environment for workers
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # the pool reports the deaths of workers, with their causes
    with contextlib.ExitStack() as stack:
        if address:
            _attach(address, stack)
        else:
            _start_embedded(config, stack)
        yield _demand(config, embedded=not address)


def _import_ray(*, loopback: bool) -> Any:
    # Despite its name, this is what keeps Ray on Linux from swapping 127.0.0.1 for the host's routable address.
    if loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    import ray._private.ray_constants as constants
    import ray._private.worker

    if loopback:
        constants.ENABLE_RAY_CLUSTER = False  # in case the program imported Ray before us
    # Ray prints a long notice for each dead actor, whatever log_to_driver says.
    ray._private.worker.listen_error_messages = lambda *args, **kwargs: None
    return ray


def import_offline_ray() -> Any:
    """Ray, set so that the nodes this process starts listen on loopback only and contact nothing outside."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray = _import_ray(loopback=True)
    from ray._private.node import Node

    # The API server probes cloud metadata addresses even with the dashboard and usage statistics off.
    if not hasattr(Node, "start_api_server"):
        raise UserError(f"Ray {ray.__version__} cannot be kept off the network. Install the version in pyproject.toml.")
    Node.start_api_server = lambda self, **kwargs: None  # type: ignore[method-assign]
    # The autoscaler has nothing to scale and no log is shown, yet each costs over a second of CPU as workers start.
    Node.start_monitor = Node.start_log_monitor = lambda self: None  # type: ignore[method-assign]
    # Ray runs workers at nice 15, where any busy process on the machine stalls them, in the middle of a timing too.
    os.environ.setdefault("RAY_worker_niceness", "0")
    return ray


def _start_embedded(config: ClusterConfig, stack: contextlib.ExitStack) -> None:
    # A token for this run alone; otherwise Ray leaves one in the home folder.
    stack.enter_context(_environment(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_TOKEN))
    ray = import_offline_ray()
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent.encode()) + 13 <= _MAX_TEMP_PATH else "/tmp")
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stack.callback(ray.shutdown)
    resources: dict[str, Any] = {"num_gpus": 0} if config.device == "cpu" else {}
    if config.simulate:
        resources = {"num_gpus": config.gpus, "resources": {_TYPE + config.gpu_type: 1} if config.gpu_type else {}}
        stack.enter_context(_environment(CUDA_VISIBLE_DEVICES=None))  # Ray refuses more GPUs than it lists
    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
        include_dashboard=False,
        object_store_memory=300 << 20,
        num_cpus=0,  # workers ask for none, and Ray would start an idle process for each
        log_to_driver=False,
        logging_level=logging.ERROR,
        **resources,
    )


_TOKEN = secrets.token_hex(32)  # one for the process, since Ray caches the first it sees


def _attach(address: str, stack: contextlib.ExitStack) -> None:
    if "://" in address:
        raise UserError(
            f"cluster.address={address} is not a Ray head's HOST:PORT. Ray Client and job addresses do not work here."
        )
    loopback = False
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:  # Ray itself would keep trying for minutes
            with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
                loopback = ipaddress.ip_address(connection.getpeername()[0]).is_loopback
        except (OSError, ValueError, OverflowError) as error:
            raise UserError(
                f"No Ray cluster answers at {address} ({describe(error)}). Set cluster.address to a head's HOST:PORT, "
                "or unset it and RAY_ADDRESS to run on this machine."
            ) from None
    ray = _import_ray(loopback=loopback)
    stack.callback(ray.shutdown)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray has no common type for a refused token, another version and a missing local node
        raise UserError(f"Cannot attach to the Ray cluster at {address}: {describe(error)}") from None


def gpus_by_type() -> tuple[Counter[str | None], Counter[str | None]]:
    """The cluster's GPUs: all of them, and those that nobody holds."""
    import ray
    from ray._private.state import available_resources_per_node

    available = available_resources_per_node()
    total: Counter[str | None] = Counter()
    free: Counter[str | None] = Counter()
    for node in ray.nodes():
        if node["Alive"] and (count := int(node["Resources"].get("GPU", 0))):
            kind = next((key.removeprefix(_TYPE) for key in node["Resources"] if key.startswith(_TYPE)), None)
            total[kind] += count
            free[kind] += int(available.get(node["NodeID"], {}).get("GPU", 0))
    return total, free


def _demand(config: ClusterConfig, *, embedded: bool) -> Demand:
    total, free = gpus_by_type()
    where = "This machine" if embedded else "The cluster"
    found = " and ".join(f"{count} x {kind or 'GPU'}" for kind, count in total.items()) or "no GPU"
    if config.device == "cpu" or (config.device == "auto" and not (total or config.gpus or config.gpu_type)):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return Demand(config.cpu_workers or min(cores, _MAX_CPU_WORKERS), False, None, False, False)
    if not config.gpu_type and len(total) > 1:
        raise UserError(
            f"{where} has {found}, and a run takes one model. Add cluster.gpu_type={next(filter(None, total))}."
        )
    kind = config.gpu_type or next(iter(total), None)
    wanted = config.gpus or max(free[kind], 1)
    if wanted > free[kind]:
        busy = f", and {total[kind] - free[kind]} of them are in use by other jobs" if total[kind] > free[kind] else ""
        usable = next(
            ((name, count) for name, count in free.most_common() if count and (name == kind or not free[kind])), None
        )
        instead = "cluster=local" if embedded else "cluster=cpu"
        if usable and not embedded:
            instead = f"cluster.gpus={usable[1]}" + (f" cluster.gpu_type={usable[0]}" if usable[0] else "")
        raise UserError(
            f"The run needs {wanted} x {kind or 'GPU'}. {where} has {found}{busy}. Use {instead} to run on what "
            "is there, cluster.address=HOST:PORT for another cluster, or cluster.simulate=true to try the pool on CPU."
        )
    return Demand(wanted, True, kind, config.simulate, grows=not config.gpus)


@contextlib.contextmanager
def _environment(**values: str | None) -> Iterator[None]:
    def apply(settings: dict[str, str | None]) -> None:
        for name, value in settings.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)
