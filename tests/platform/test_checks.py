"""The checks of the set-up, and `doctor`, which makes them all."""

import json
import os
import socket
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from harness.helpers import ROOT
from orchestrator.actors import readiness
from orchestrator.actors.doctor_probe import DoctorProbe, Examination
from orchestrator.backends.inductor import InductorBackend
from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.config import MeasureConfig
from orchestrator.errors import UserError
from orchestrator.platform import checks, cores
from orchestrator.platform.findings import SetupFinding, Severity
from orchestrator.platform.ray_version import TRIED, check_ray
from orchestrator.workflows import doctor
from tests.platform.stand_ins import FakeGpu, install


def leave_room(monkeypatch, folder, megabytes, files=10**6):
    real = os.statvfs
    little = SimpleNamespace(f_bavail=megabytes, f_frsize=1 << 20, f_blocks=10**4, f_files=10**7, f_favail=files)
    monkeypatch.setattr(os, "statvfs", lambda path: little if str(path) == str(folder) else real(path))


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "fault"),
    [
        ((13, 0), "12.6", None),
        ((12, 2), "12.8", None),
        ((12, 9), "13.0", "to 580 or later, or install a PyTorch built for CUDA 12"),
        ((11, 8), "12.6", "to 525 or later."),
        (None, "13.0", "libcuda.so.1 cannot be loaded"),
        ((13, 0), None, "a build without CUDA"),
    ],
)
def test_the_driver_is_held_against_the_major_version_of_torchs_cuda(monkeypatch, driver, torch_cuda, fault):
    install(monkeypatch, [], driver, torch_cuda)
    found = checks.check_driver()
    assert found.level is (Severity.FAULT if fault else Severity.OK)
    assert (fault or "supports CUDA") in str(found)


def test_torchs_build_is_read_without_importing_it(monkeypatch):
    import torch

    monkeypatch.delitem(sys.modules, "torch.version")
    assert checks.torch_build() == (torch.__version__, torch.version.cuda)


@pytest.mark.parametrize(
    ("error", "check", "cure"),
    [
        ("CUDA error: no kernel image is available for execution on the device", "driver", "not built for the GPU"),
        ("Error 802: system not yet initialized", "driver", "nvidia-fabricmanager"),
        ("CUDA error: uncorrectable ECC error encountered", "GPU", "would retire it"),
    ],
)
def test_a_fault_in_the_set_up_is_told_from_a_gpus(monkeypatch, error, check, cure):
    monkeypatch.setattr(readiness, "self_test", lambda *_: error)
    monkeypatch.setattr("ray.get_gpu_ids", lambda: [3])
    (found,) = DoctorProbe(None, MeasureConfig(), "cuda", 1).gpu().findings
    assert (found.check, found.level, cure in found.cure) == (check, Severity.FAULT, True)


def test_a_compiler_and_headers_are_required_only_of_backends_that_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("CC", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    triton, eager = SimpleNamespace(uses_triton=True), SimpleNamespace(uses_triton=False)
    code, inductor = SourceBundle({"_target_": "a.B"}), InductorBackend
    readiness.require_compiler(code, eager, "cuda")
    readiness.require_compiler(code, triton, "cpu")
    with pytest.raises(UserError, match=rf"On {socket.gethostname()}: There is no C compiler.*apt install gcc"):
        readiness.require_compiler(code, triton, "cuda")
    with pytest.raises(UserError, match=r"no C\+\+ compiler"):
        readiness.require_compiler(code, inductor, "cpu")
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr("sysconfig.get_paths", lambda scheme: {"include": str(tmp_path)})
    with pytest.raises(UserError, match=r"There is no \S+/Python\.h.*apt install python3\.\d+-dev\.$"):
        readiness.require_compiler(code, inductor, "cuda")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ("4:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(
    ("count", "workers", "device", "enough"),
    [
        (1, 8, "cuda", False),
        (1, 1, "cuda", False),
        (8, 8, "cuda", False),
        (9, 8, "cuda", True),
        (1, 1, "cpu", True),
        (2, 3, "cpu", False),
    ],
)
def test_each_worker_needs_a_core(monkeypatch, count, workers, device, enough):
    monkeypatch.setattr(checks, "usable_cores", lambda: count)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    found = checks.check_cores(workers, device)
    assert found.level is (Severity.OK if enough else Severity.WARNING)
    assert ("--cpus-per-gpu" in found.cure) == (device == "cuda" and not enough)


@pytest.mark.parametrize(("megabytes", "files", "said"), [(0, 10**6, "has 0 MB free"), (5000, 3, "only 3 more files")])
def test_a_full_temporary_folder_is_named_before_ray_starts(here, monkeypatch, tmp_path, megabytes, files, said):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    leave_room(monkeypatch, tmp_path, megabytes, files)
    monkeypatch.setattr("orchestrator.actors.cluster._start_embedded", lambda *_, **__: pytest.fail("Ray was started"))
    result = here("backend=eager", "operators=softmax")
    assert (result.returncode, said in result.stderr, "set TMPDIR" in result.stderr) == (2, True, True)


def test_a_workers_full_compile_cache_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    leave_room(monkeypatch, tmp_path, 1)
    with pytest.raises(UserError, match="set TRITON_CACHE_DIR"):
        readiness.require_node("cpu")


def test_only_embedded_ray_has_to_be_a_version_that_was_tried(monkeypatch):
    assert f'"ray>={TRIED[0]},<2.{int(TRIED[-1][2:]) + 1}"' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(metadata, "version", lambda name: "2.580.0")
    assert (check_ray(embedded=True).level, check_ray(embedded=False).level) == (Severity.FAULT, Severity.WARNING)


def test_the_lake_is_tried_and_nothing_is_left_in_it(tmp_path):
    assert doctor.check_lake(str(tmp_path / "new/lake")).level is Severity.OK
    assert not list(tmp_path.iterdir())
    assert doctor.check_lake(str(tmp_path)).level is Severity.OK
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    (tmp_path / "file").touch()
    assert [doctor.check_lake(str(tmp_path / path)).level for path in ("file", "file/lake")] == [Severity.FAULT] * 2


def test_a_finding_is_told_once_with_its_hosts_and_versions_are_compared():
    full = SetupFinding("space", Severity.FAULT, "It is full")
    found = [Examination(host, [full], versions={"torch": host == "a", "python": 3}) for host in "aab"]
    assert [finding.found for finding in doctor.merged(found)] == ["On a, b: It is full"]
    assert [finding.found for finding in doctor.differing_versions(found)] == [
        "The nodes differ in torch: True on a, False on b"
    ]


def test_doctor_tells_every_fault_once_without_starting_ray(in_process, monkeypatch):
    install(monkeypatch, [FakeGpu() for _ in range(8)], driver=(12, 2))
    code, printed, _ = in_process("doctor", "cluster=8xA100", "lake.uri=/dev/null/lake", "--json")
    report = json.loads(printed)
    faults = [finding for finding in report["findings"] if finding["level"] == "fault"]
    assert (code, report["ready"], [fault["check"] for fault in faults]) == (2, False, ["lake", "driver"])
    assert all(fault["cure"] for fault in faults)


def test_doctor_tries_the_backend_on_the_pool(sweep, tmp_path):
    (tmp_path / "broken.py").write_text("import a_package_that_is_missing")
    result = sweep("doctor", "cluster=8xA100", "cluster.simulate=true", "backend=eager", "plugins=[broken.py]")
    faults = [line for line in result.stdout.splitlines() if line.startswith("fault")]
    assert (result.returncode, len(faults)) == (2, 1)
    assert "backend" in faults[0] and "a_package_that_is_missing" in faults[0]
    assert "8 x simulated A100" in result.stdout and "Not ready: 1 fault" in result.stdout


@pytest.mark.gpu
def test_doctor_finds_a_real_gpu_ready(here):
    result = here("doctor", "cluster.gpus=1", "measure.timer=cupti", "--json")
    levels = {finding["check"]: finding["level"] for finding in json.loads(result.stdout)["findings"]}
    assert result.returncode == 0, result.stdout
    assert {levels[check] for check in ("driver", "compiler", "CUPTI", "backend")} == {"ok"}
