"""`--sanitize`, `measure.sanitize` and `--profile`, with NVIDIA's own tools."""

import pytest

from harness.helpers import case, kernels, rows, run, suite
from orchestrator.debugging import alone, sanitizer

# A sum of each row in shared memory. Without its barrier it is right only because one warp happens to come last.
RACY = '''
import triton
import triton.language as tl
from torch.cuda import _compile_kernel

SOURCE = """
extern "C" __global__ void row_sums(float* out, const float* x) {
    __shared__ float parts[64];
    parts[threadIdx.x] = x[blockIdx.x * 64 + threadIdx.x];
    if (threadIdx.x == 0) {
        __nanosleep(200000);
        float total = 0;
        for (int at = 0; at < 64; at++) total += ((volatile float*) parts)[at];
        out[blockIdx.x] = total;
    }
}"""
row_sums = _compile_kernel(SOURCE, "row_sums", nvcc_options=["-lineinfo"])


@triton.jit
def negated(out, x, count):
    index = tl.arange(0, 1024)
    tl.store(out + index, -tl.load(x + index, index < count), index < count)


@triton.jit
def absolute(out, x, count):
    index = tl.arange(0, 1024)
    tl.store(out + index, tl.abs(tl.load(x + index)), index < count)
'''
BODIES = {
    "sum__dim_IntList": "out = x.new_empty(len(x))\nrow_sums((len(x), 1, 1), (64, 1, 1), [out, x])\nreturn out",
    "neg": "out = torch.empty_like(x)\nnegated[(1,)](out, x, len(x))\nreturn out",
    "abs": "out = torch.empty_like(x)\nabsolute[(1,)](out, x, len(x))\nreturn out",
}
RACE, CLEAN, OVERREAD = (
    case("sum.dim_IntList", "T([8, 64], f32), [1]"),
    *(case(op, "T([1000], f32)") for op in ("neg", "abs")),
)


@pytest.fixture
def job(tmp_path):
    if not alone.find_tool("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    return *kernels(tmp_path, RACY, **BODIES), *suite(tmp_path, [RACE, CLEAN, OVERREAD])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("found", "said"), [(RACE, "racecheck: Race"), (OVERREAD, "tl.abs(tl.load(x + index))")], ids=["race", "read"]
)
def test_sanitize_prints_each_finding_with_its_line(job, tmp_path, found, said):
    result = run(tmp_path, "debug", found.id, "--sanitize", *job)
    assert (result.returncode, said in result.stdout) == (5, True), result.stdout + result.stderr


@pytest.mark.gpu
def test_a_sweep_stores_the_findings(job, tmp_path):
    result = run(tmp_path, *job, "measure.sanitize=1", "cluster.gpus=1")
    found = {row["case_id"]: row for row in rows(tmp_path)}
    race, clean, overread = (found[one.id] for one in (RACE, CLEAN, OVERREAD))
    assert (result.returncode, clean["status"], clean["findings"]) == (5, "passed", []), clean["printed"]
    assert (race["status"], race["speedup"], race["findings"][0][:9]) == ("incorrect", None, "racecheck")
    assert (overread["status"], "out-of-bounds access, past the end" in overread["reason"]) == ("crashed", True)


@pytest.mark.gpu
def test_profile_lists_both_sides_kernels(job, tmp_path):
    result = run(tmp_path, "debug", CLEAN.id, "--profile", *job)
    lines = {line.split()[0]: line for line in result.stdout.splitlines() if line.strip()}
    assert (result.returncode, "negated" in lines["candidate"], "1x1x1" in lines["candidate"]) == (0, True, True)
    assert "elementwise" in lines["reference"]
    assert ("occupancy" in lines["side"]) == bool(alone.find_tool("ncu")), result.stderr


def test_both_need_a_gpu_and_a_missing_tool_is_named(in_process, tmp_path, monkeypatch):
    for flag in ("--sanitize", "--profile"):
        code, _, err = in_process("debug", CLEAN.id, flag, "cluster=cpu", *suite(tmp_path, [CLEAN]))
        assert (code, "need a GPU" in err) == (2, True)
    monkeypatch.setattr(alone, "find_tool", lambda name: None)
    with pytest.raises(sanitizer.UserError, match="comes with NVIDIA's CUDA toolkit"):
        sanitizer.require_tool()


def test_a_finding_in_a_file_known_by_name_alone_has_its_source_line(tmp_path):
    output = "========= Invalid __global__ read of size 16 bytes\n=========     at right+0x70 in impl.py:2\n"
    for name in ("other", "right"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "impl.py").write_text(f"def {name}(x):\n    tl.load(x)  # {name}\n")
        output += f"{alone.SOURCE}{tmp_path / name / 'impl.py'}\n"
    assert [finding.source for finding in sanitizer.parse("memcheck", output)] == ["tl.load(x)  # right"]
