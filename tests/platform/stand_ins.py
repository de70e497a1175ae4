"""NVML and the CUDA driver, for a machine that has neither."""

import secrets
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from orchestrator.platform import checks, cuda_driver
from orchestrator.platform.gpu_models import GpuModel

A100_40 = GpuModel("NVIDIA A100-SXM4-40GB", 40960 << 20)
A100_80 = GpuModel("NVIDIA A100-SXM4-80GB", 81920 << 20)
H100 = GpuModel("NVIDIA H100 80GB HBM3", 81559 << 20)
SLICE = GpuModel("NVIDIA A100-SXM4-40GB MIG 3g.20gb", 19968 << 20)


@dataclass
class FakeGpu:
    model: GpuModel = A100_80
    computing: list = field(default_factory=list)
    drawing: list = field(default_factory=list)
    used: int = 0
    reasons: int = 0
    cores: int = 0  # Those of its NUMA node, as a mask.
    slices: list = field(default_factory=list)
    suffix: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def uuid(self):
        return f"{'MIG' if self.model is SLICE else 'GPU'}-{self.suffix}"


def fail(code):
    def function(*args):
        raise pynvml.NVMLError(code)

    return function


def install(monkeypatch, gpus, driver=(13, 0), torch_cuda="13.0"):
    """A handle is the GPU itself. As in NVML, a slice cannot be asked for clocks."""
    by_uuid = {one.uuid: one for gpu in gpus for one in (gpu, *gpu.slices)}

    def of_whole(answer):
        return lambda gpu, *_: fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)() if gpu.model is SLICE else answer(gpu)

    functions = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(gpus),
        "DeviceGetHandleByIndex": gpus.__getitem__,
        "DeviceGetHandleByUUID": lambda uuid: by_uuid.get(uuid) or fail(pynvml.NVML_ERROR_NOT_FOUND)(),
        "DeviceGetUUID": lambda gpu: gpu.uuid,
        "DeviceGetName": lambda gpu: gpu.model.name,
        "DeviceGetMemoryInfo": lambda gpu, *_: SimpleNamespace(total=gpu.model.memory_bytes, used=gpu.used),
        "DeviceGetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu.computing],
        "DeviceGetGraphicsRunningProcesses": lambda gpu: gpu.drawing,
        "DeviceGetMigMode": lambda gpu: [int(bool(gpu.slices))] * 2,
        "DeviceGetMaxMigDeviceCount": lambda gpu: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda gpu, at: (
            gpu.slices[at] if at < len(gpu.slices) else fail(pynvml.NVML_ERROR_NOT_FOUND)()
        ),
        "DeviceIsMigDeviceHandle": lambda gpu: gpu.model is SLICE,
        "DeviceGetDeviceHandleFromMigDeviceHandle": lambda part: next(gpu for gpu in gpus if part in gpu.slices),
        "DeviceGetCpuAffinityWithinScope": of_whole(lambda gpu: [gpu.cores % 2**64, gpu.cores >> 64]),
        "DeviceGetPowerUsage": of_whole(lambda gpu: 251_500),
        "DeviceGetEnforcedPowerLimit": of_whole(lambda gpu: 400_000),
        "DeviceGetClockInfo": of_whole(lambda gpu: 1410),
        "DeviceGetCurrentClocksEventReasons": of_whole(lambda gpu: gpu.reasons),
        "DeviceGetCurrentClocksThrottleReasons": of_whole(lambda gpu: gpu.reasons),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function, raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("ORCHESTRATOR_SHARE_GPUS", raising=False)
    monkeypatch.setattr(cuda_driver, "version", lambda: driver)
    monkeypatch.setattr(cuda_driver, "uuid_of", lambda index: None)
    monkeypatch.setattr(checks, "torch_build", lambda: ("2.14.1", torch_cuda))
    return gpus
