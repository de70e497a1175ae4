"""The name of what lies between ranks, on machines that are made of files and a stand-in for NVML."""

from types import SimpleNamespace

import pynvml
import pytest

from orchestrator.platform import gpus, interconnect, nvml


@pytest.mark.parametrize(
    ("ports", "has_device", "disabled", "name"),
    [
        ([("4: ACTIVE", "InfiniBand"), ("4: ACTIVE", "Ethernet")], True, "0", "InfiniBand"),
        ([("1: DOWN", "InfiniBand"), ("4: ACTIVE", "Ethernet")], True, "0", "RoCE"),
        ([("1: DOWN", "InfiniBand")], True, "0", "TCP"),
        ([("4: ACTIVE", "InfiniBand")], False, "0", "TCP"),
        ([("4: ACTIVE", "InfiniBand")], True, "1", "TCP"),
    ],
)
def test_only_a_port_that_nccl_can_use_names_the_network(tmp_path, monkeypatch, ports, has_device, disabled, name):
    monkeypatch.setenv("NCCL_IB_DISABLE", disabled)
    for at, (state, layer) in enumerate(ports):
        (port := tmp_path / f"sys/class/infiniband/mlx5_{at}/ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "link_layer").write_text(f"{layer}\n")
    if has_device:
        (tmp_path / "dev/infiniband/uverbs0").mkdir(parents=True)

    assert interconnect.between_nodes(tmp_path) == name


@pytest.mark.parametrize(
    ("statuses", "disabled", "name"),
    [
        ([0, 0], "0", "NVLink"),
        ([0, 5], "0", "PCIe"),
        ([0, None], "0", "unknown link"),
        ([0, 0], "1", "host memory"),
        ([], "0", None),
    ],
)
def test_nvlink_is_named_only_if_it_reaches_every_gpu(monkeypatch, statuses, disabled, name):
    def status(first, other, index):
        if other is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return other

    monkeypatch.setenv("NCCL_P2P_DISABLE", disabled)
    monkeypatch.setattr(gpus, "visible_gpus", lambda: [SimpleNamespace(uuid=one) for one in [0, *statuses]])
    monkeypatch.setattr(nvml, "handle_of", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetP2PStatus", status)

    assert interconnect.between_gpus() == name


def test_nodes_with_one_gpu_each_have_only_a_network():
    assert interconnect.describe([None, None], ["RoCE", "RoCE"], 2) == "2 nodes on RoCE"
    assert interconnect.describe(["NVLink", "NVLink", None], ["TCP"] * 3, 2) == "NVLink, 2 nodes on TCP"
    assert interconnect.describe(["PCIe", "PCIe"], ["InfiniBand"] * 2, 1) == "PCIe"
