"""Which of this machine's GPUs embedded Ray is given. Neither the GPUs nor Ray are real."""

import contextlib
import os

import pynvml
import pytest

from orchestrator.actors import cluster
from orchestrator.config import ClusterConfig
from orchestrator.errors import Exit, UserError
from orchestrator.platform import cuda_driver
from orchestrator.platform.gpu_models import GpuModel
from orchestrator.platform.gpus import all_gpus
from tests.platform.stand_ins import A100_40, A100_80, H100, SLICE, FakeGpu, fail, install

STRANGER = 2**22 + 1  # No process has this id.


@pytest.fixture
def take(monkeypatch):
    """Begins a command that lasts until the test ends, and returns the UUIDs that its Ray would see."""
    monkeypatch.setattr(cluster, "_start_embedded", lambda *_, **__: None)

    def begin(model=None, interrupted=lambda: False, **settings):
        before = dict(os.environ)
        config = ClusterConfig(**{"wait_s": 0.01} | settings)
        demand = commands.enter_context(cluster.connect(config, interrupted, model))
        seen = os.environ.pop("CUDA_VISIBLE_DEVICES").split(",")
        os.environ.update(before)
        assert (demand.workers, demand.device) == (len(seen), "cuda")
        return seen

    with contextlib.ExitStack() as commands:
        begin.end_all = commands.close
        yield begin


def numbers(uuids):
    by_uuid = {gpu.uuid: gpu.number for gpu in all_gpus()}
    return [by_uuid[uuid] for uuid in uuids]


def test_gpus_that_somebody_trains_on_are_left_alone(take, monkeypatch):
    install(monkeypatch, [FakeGpu(computing=[STRANGER] * (index % 2)) for index in range(8)])
    with pytest.raises(UserError, match=rf"needs 8 x A100.* others are using GPU 1 \(process {STRANGER}\), GPU 3"):
        take(gpus=8, gpu_type="A100")
    assert numbers(take()) == [0, 2, 4, 6]
    assert numbers(take(share_gpus=True)) == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("gpu", "free"),
    [
        ({"used": 30 << 30}, False),  # by a process in another container
        ({"used": 600 << 20}, True),
        ({"used": 2 << 30, "drawing": ["Xorg"]}, True),
        ({"used": 2 << 30, "computing": [os.getppid()]}, True),
    ],
)
def test_what_counts_as_in_use(take, monkeypatch, gpu, free):
    install(monkeypatch, [FakeGpu(**gpu), FakeGpu()])
    assert numbers(take()) == [0, 1][not free :]


def test_two_commands_never_take_the_same_gpu_and_neither_falls_back_to_the_cpu(take, monkeypatch):
    install(monkeypatch, [FakeGpu() for _ in range(4)])
    assert numbers(take(gpus=1)) == [0]
    with pytest.raises(UserError, match="another orchestrator command"):
        take(gpus=4)
    assert numbers(take(share_gpus=True)) == [1, 2, 3]
    with pytest.raises(UserError, match="another orchestrator command"):
        take()
    take.end_all()
    assert numbers(take(gpus=4)) == [0, 1, 2, 3]


def test_a_command_waits_for_a_gpu_and_can_be_interrupted(take, monkeypatch):
    (gpu,) = install(monkeypatch, [FakeGpu(computing=[STRANGER])])
    with pytest.raises(UserError) as stopped:
        take(wait_s=600, interrupted=lambda: True)
    assert stopped.value.code is Exit.INTERRUPTED
    assert numbers(take(wait_s=600, interrupted=gpu.computing.clear)) == [0]


def test_a_run_takes_one_model_and_can_pick_it(take, monkeypatch):
    small, large, other, hopper = install(monkeypatch, [FakeGpu(m) for m in (A100_40, A100_80, A100_40, H100)])
    for settings, expected in [
        ({"gpu_type": "A100"}, [large]),
        ({"gpus": 2}, [small, other]),
        ({"gpu_memory_gb": 40}, [small, other]),
        ({"gpu_type": "A100-40G"}, [small, other]),
        ({"gpu_type": "H100"}, [hopper]),
        ({"model": A100_40.name}, [small, other]),
    ]:
        assert take(**settings) == [gpu.uuid for gpu in expected]
        take.end_all()
    with pytest.raises(UserError, match=r"2 x NVIDIA A100-SXM4-40GB \(40 GiB\), and a run takes one model"):
        take(gpus=3, gpu_type="A100", wait_s=600)


@pytest.mark.parametrize(
    ("name", "mib", "gpu_type", "gb", "not_type", "not_gb"),
    [
        ("Tesla T4", 14930, "T4", 16, "T40", 12),
        ("NVIDIA A10G", 22516, "A10G", 24, "A10", 20),
        ("NVIDIA A100 80GB PCIe", 81038, "A100-80G", 80, "A100-40G", 40),
        ("NVIDIA H100 NVL", 95830, "H100", 94, "H100-80G", 80),
        ("NVIDIA H200", 143771, "H200", 141, "H20", 180),
        ("NVIDIA GeForce RTX 4090", 24564, "GeForce-RTX-4090", 24, "RTX-4080", 32),
    ],
)
def test_a_gpu_answers_to_its_type_and_to_the_size_it_is_sold_as(name, mib, gpu_type, gb, not_type, not_gb):
    model = GpuModel(name, mib << 20)
    assert model.is_type(gpu_type) and model.has_size(gb)
    assert not model.is_type(not_type) and not model.has_size(not_gb)


def test_only_visible_devices_are_taken(take, monkeypatch):
    gpus = install(monkeypatch, [FakeGpu() for _ in range(8)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"7, {gpus[2].uuid[:12]},-1,3")
    assert numbers(take()) == [7, 2]


@pytest.mark.parametrize("visible", ["", "-1", "9"])
def test_hidden_gpus_are_not_given_to_ray(monkeypatch, visible):
    install(monkeypatch, [FakeGpu()])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    given = []
    monkeypatch.setattr(cluster, "_start_embedded", lambda stack, device, gpus, **_: given.append(gpus))
    monkeypatch.setattr(cluster.waiting, "pool_in_embedded_ray", lambda config: None)
    with cluster.connect(ClusterConfig()):
        assert given == [0]


@pytest.mark.parametrize("second", [H100, A100_80], ids=["different", "identical"])
def test_cuda_is_asked_how_it_numbers_the_gpus(take, monkeypatch, second):
    _, fast = install(monkeypatch, [FakeGpu(A100_80), FakeGpu(second)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(cuda_driver, "uuid_of", [fast.suffix].__getitem__)
    assert take() == [fast.uuid]


def test_each_mig_slice_is_a_gpu(take, monkeypatch):
    slices = [FakeGpu(SLICE), FakeGpu(SLICE, computing=[STRANGER]), FakeGpu(SLICE)]
    install(monkeypatch, [FakeGpu(A100_40, slices=slices)])
    assert take() == [slices[0].uuid, slices[2].uuid]


def test_an_old_driver_is_refused_before_any_worker_starts(take, monkeypatch):
    install(monkeypatch, [FakeGpu() for _ in range(8)], driver=(12, 4))
    with pytest.raises(UserError, match=r"supports CUDA 12\.4.* built for 13\.0.* 580 or later.* built for CUDA 12"):
        take()


def test_a_broken_driver_is_not_taken_for_a_machine_without_gpus(take, monkeypatch):
    install(monkeypatch, [FakeGpu()])
    monkeypatch.setattr(pynvml, "nvmlInit", fail(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    with pytest.raises(UserError, match="restart the machine"):
        take()
