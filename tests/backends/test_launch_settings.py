"""The heuristics must give something that can be launched for any shape, on any GPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.backends.triton.kernels import batch_norm, reduction, softmax
from orchestrator.backends.triton.lib import paces, product_tiles, tiling
from orchestrator.backends.triton.lib.common import cdiv

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@pytest.fixture(scope="module")
def as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        for module in (batch_norm, reduction, softmax):
            patch.setattr(module, "INTERPRETED", False)
        yield


@st.composite
def layouts(draw, longest=2**31):
    def count(most):
        return min(max(2 ** draw(st.integers(0, most.bit_length())) * draw(st.integers(4, 9)) // 8, 1), most)

    across, vector = draw(st.booleans()), draw(st.sampled_from([1, 2, 4, 8]))
    kept, reduced = count(2**26), count(longest)
    if across:
        kept = max(cdiv(kept, vector) * vector, 2)
    else:
        reduced = cdiv(reduced, vector) * vector
    return tiling.Layout(kept, reduced, across, vector, False, [], draw(st.sampled_from([20, 108, 132, 148, 304])))


def assert_fits(rows, lanes, depth, warps):
    assert all(size >= 1 and size.bit_count() == 1 for size in (rows, lanes, warps))
    assert warps <= 32 and 1 <= depth <= 32
    assert rows * lanes * depth <= 64 * 32 * warps  # elements for a thread, which keeps them in registers


@settings(max_examples=500, derandomize=True, deadline=None)
@given(layout=layouts(), training=st.booleans(), backward=st.booleans())
def test_sums_and_batch_norms_cover_their_terms(layout, training, backward):
    most = batch_norm._MAX_SPLITS if training or backward else 2**16 - 1
    for tile, most_splits in ((reduction._tile(layout), 2048), (batch_norm._tile(layout, training, backward), most)):
        assert_fits(*tile[:4])
        launch = tiling.launch(layout, tile)
        assert launch.grid[0] * tile.kept >= layout.kept
        assert launch.grid[1] * launch.counts[2] * tile.reduced >= layout.reduced
        assert launch.grid[1] <= most_splits


@settings(max_examples=500, derandomize=True, deadline=None)
@given(layout=layouts(longest=softmax._LONGEST_IN_REGISTERS), backward=st.booleans())
def test_softmax_rows_fit_in_registers(layout, backward):
    rows, lanes, warps = softmax._short_tile(layout, backward)
    assert_fits(rows, lanes, cdiv(layout.reduced, lanes), warps)


@pytest.mark.parametrize(("architecture", "shared_kib", "units"), [(80, 163, 108), (86, 99, 84), (90, 227, 132)])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(sizes=st.lists(st.sampled_from([1, 8, 24, 33, 200, 4096, 10**6]), min_size=4, max_size=4))
def test_every_product_has_a_tile_and_no_split_is_empty(architecture, shared_kib, units, sizes):
    product = product_tiles.Product(*sizes, None)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "architecture": architecture,
            "shared_bytes": shared_kib << 10,
            "multiprocessors": units,
        }.items():
            patch.setattr(product_tiles, name, lambda _, value=value: value)
        for kernel in paces.PACES.keys() - ({"mapped"} if architecture < 90 else set()):
            tile, splits, _ = product_tiles.quickest(product, kernel)
            steps = cdiv(product.k, tile.k)
            assert tile.fitting(None) and splits <= 512 and (splits - 1) * cdiv(steps, splits) < steps
