"""Names what carries the data between ranks, as far as the machine and NCCL's settings show it."""

import os
from pathlib import Path

import pynvml

from orchestrator.platform import gpus, nvml


def describe(links: list[str | None], networks: list[str], nodes: int) -> str:
    """Joins every rank's `between_gpus` and `between_nodes`, as in `NVLink, 2 nodes on InfiniBand`."""
    within = "+".join(sorted(set(filter(None, links))))
    across = f"{nodes} nodes on {'+'.join(sorted(set(networks)))}" if nodes > 1 else ""
    return ", ".join(filter(None, [within, across])) or "one GPU"


def between_gpus() -> str | None:
    """How the first of the visible GPUs reaches the others, if there are any."""
    handles = [nvml.handle_of(gpu.uuid) for gpu in gpus.visible_gpus()]
    if len(handles) < 2:
        return None
    first, *others = handles
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        return "host memory"
    index = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    statuses = nvml.ask(lambda: {pynvml.nvmlDeviceGetP2PStatus(first, other, index) for other in others})
    if statuses is None:
        return "unknown link"
    return "NVLink" if statuses == {pynvml.NVML_P2P_STATUS_OK} else "PCIe"


def between_nodes(root: Path = Path("/")) -> str:
    """NCCL uses RDMA if it can open a port that is up. A container may list ports whose device files it lacks."""
    if os.environ.get("NCCL_IB_DISABLE") == "1" or not any(root.glob("dev/infiniband/uverbs*")):
        return "TCP"
    ports = root.glob("sys/class/infiniband/*/ports/*")
    layers = {(port / "link_layer").read_text().strip() for port in ports if "ACTIVE" in (port / "state").read_text()}
    return "InfiniBand" if "InfiniBand" in layers else "RoCE" if layers else "TCP"
