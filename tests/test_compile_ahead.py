import pytest

from tests.helpers import kernels, rows, run, suite, vectors

TUNED = """
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 512})], key=[])
@triton.jit
def negated(out, x, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, -tl.load(x + index, index < count), index < count)


def note(*, src, cache_hit, **_):
    if not cache_hit:
        with open(LOG, "a") as log:
            print("worker" if "ray" in sys.modules else "helper", file=log)


triton.knobs.compilation.listener = note
"""
BODY = """
out = torch.empty_like(x)
negated[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](out, x, len(x), len(x) % 3)
return out
"""


@pytest.mark.gpu
def test_every_build_of_a_users_kernel_is_made_once_and_before_any_timing(tmp_path):
    log = tmp_path / "builds"
    backend = kernels(tmp_path, f"LOG = '{log}'\n{TUNED}", neg=BODY)
    cases = suite(tmp_path, vectors("neg", range(1001, 1200, 2)))
    result = run(tmp_path, *backend, *cases, "cluster.gpus=1", env={"TRITON_CACHE_DIR": str(tmp_path / "cache")})
    assert (result.returncode, {row["status"] for row in rows(tmp_path)}) == (0, {"passed"}), result.stdout
    assert log.read_text().split() == ["helper"] * 6
