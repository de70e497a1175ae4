"""NVML, CUPTI and FlagGems, as they are on machines other than an idle H100."""

import os
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from harness.helpers import measure
from orchestrator.backends.flag_gems import FlagGemsBackend
from orchestrator.engine.timing import cupti
from orchestrator.engine.timing.cupti import Activity, Cupti, CuptiError
from orchestrator.engine.timing.gpu import GpuMonitor, GpuState, nvml_uuid
from orchestrator.platform import cuda_driver
from tests.platform.stand_ins import A100_40, SLICE, FakeGpu, fail, install

POWER_CAP = 0x4


@pytest.mark.parametrize("visible", ["its UUID", "0"])
def test_a_mig_slice_keeps_its_flags(monkeypatch, visible):
    part = FakeGpu(SLICE, computing=[1, 2])
    (whole,) = install(monkeypatch, [FakeGpu(A100_40, slices=[FakeGpu(SLICE), part], reasons=POWER_CAP)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible.replace("its UUID", part.uuid))
    monkeypatch.setattr(cuda_driver, "uuid_of", lambda index: part.suffix)
    assert (uuid := nvml_uuid(0, SLICE.name, whole.suffix)) == part.uuid
    assert GpuMonitor(uuid).state() == GpuState(1410, 1410, 251.5, 400.0, throttled=True, shared=True)


@pytest.mark.parametrize(
    "gone", ["nvmlDeviceGetCurrentClocksThrottleReasons", "nvmlDeviceGetCurrentClocksEventReasons"]
)
def test_throttling_is_seen_through_whichever_call_exists(monkeypatch, gone):
    (gpu,) = install(monkeypatch, [FakeGpu(reasons=POWER_CAP)])
    monkeypatch.setattr(pynvml, gone, fail(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND))
    assert GpuMonitor(gpu.uuid).state().throttled
    monkeypatch.delattr(pynvml, gone)
    assert GpuMonitor(gpu.uuid).state().throttled


@pytest.mark.parametrize("tail", ["", " (deleted)"])
def test_cupti_is_found_under_a_path_with_spaces(tmp_path, tail):
    library = "/home/a b/my  env/lib/libcupti.so.13"
    mapped = ["", "[heap]", "/libcupti.so notes/libc.so.6", library + tail]
    (tmp_path / "maps").write_text("".join(f"7f00-7f01 r-xp 00000000 fe:00 1234      {path}\n" for path in mapped))
    assert cupti.loaded_library(tmp_path / "maps") == library


class FakeCupti:
    """Its clock is the time of day, until a profiler swaps it for a counter of 2.5 GHz."""

    def __init__(self, monkeypatch):
        self.now_ns, self.swapped = 10**15, False
        monkeypatch.setattr(cupti, "loaded_library", lambda: "libcupti.so")
        monkeypatch.setattr(cupti.ctypes, "CDLL", lambda path: self)
        clocks = SimpleNamespace(monotonic_ns=lambda: self.now_ns, time_ns=lambda: self.now_ns + 18 * 10**17)
        monkeypatch.setattr(cupti, "time", clocks)

    def ticks(self):
        return self.now_ns * 5 // 2 if self.swapped else cupti.time.time_ns()

    def cuptiGetTimestamp(self, pointer):
        pointer._obj.value = self.ticks()

    def __getattr__(self, name):
        return lambda *args: 0

    def time_a_kernel(self, client, ns):
        start = self.ticks()
        self.now_ns += ns
        client._records.append(Activity(0, start, self.ticks(), 1))
        (record,) = client.take()
        return record.end_ns - record.start_ns


def test_times_stay_in_nanoseconds_once_a_profiler_has_swapped_cuptis_clock(monkeypatch):
    library, client = FakeCupti(monkeypatch), Cupti()
    client.start()
    assert library.time_a_kernel(client, 4000) == 4000
    library.swapped = True
    with pytest.raises(CuptiError, match="clock changed"):
        library.time_a_kernel(client, 4000)
    client.start()
    assert library.time_a_kernel(client, 4000) == 4000


@pytest.mark.gpu
def test_a_real_profiler_does_not_change_later_times():
    def cold():
        return measure("neg", "T([8192, 8192], f32)", device="cuda", timing=True, cache="cold")

    before = cold()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        torch.ones(8, device="cuda").neg().tolist()
    after = cold()
    assert (before.timer, after.timer) == ("cupti", "cupti")
    assert after.reference_us == pytest.approx(before.reference_us, rel=0.2)


def test_flag_gems_gets_a_tuning_file_for_each_gpu_unless_the_user_names_one(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "flag_gems", SimpleNamespace(__version__="5", _FULL_CONFIG=[]))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def database(uuid, **given):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", {"TRITON_CACHE_DIR": str(tmp_path)} | given)
            patch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=uuid))
            FlagGemsBackend()
            return os.environ["FLAGGEMS_DB_URL"]

    assert database("a") == database("a") != database("b")
    assert database("a").startswith(f"sqlite:///{tmp_path}/")
    assert database("a", FLAGGEMS_DB_URL="postgresql://db") == "postgresql://db"
