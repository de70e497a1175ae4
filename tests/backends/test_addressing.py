import math

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.backends.triton.kernels import batch_norm, matmul
from orchestrator.backends.triton.lib.addressing import blocks_in, divisor, offsets, quotient, walk

LIMIT = 2**31 - 1
COUNT = 64


@triton.jit
def _quotients(values, by, WIDE: tl.constexpr, COUNT: tl.constexpr):
    at = values + tl.arange(0, COUNT)
    tl.store(at, quotient(tl.load(at), by, WIDE))


@triton.jit
def _offsets(values, found, COUNT: tl.constexpr):
    at = values + tl.arange(0, COUNT)
    tl.store(at, offsets(tl.load(at), found))


def run(kernel, device, wide, values, *args):
    tensor = torch.tensor((values * COUNT)[:COUNT], dtype=torch.int64 if wide else torch.int32, device=device)
    kernel[(1,)](tensor, *args, COUNT)
    return tensor.tolist()[: len(values)]


near_powers_of_two = st.builds(lambda power, off: 2**power + off, st.integers(1, 30), st.integers(-1, 1))


@settings(deadline=None, derandomize=True)
@given(by=st.integers(1, LIMIT) | near_powers_of_two, wide=st.booleans())
def test_quotients_are_exact_up_to_the_largest_position(triton_device, by, wide):
    top = 2**50 if wide else LIMIT
    values = [0, 1, by - 1, by, top // by * by - 1, top // by * by, top]
    assert run(_quotients, triton_device, wide, values, divisor(by, wide), wide) == [value // by for value in values]


@st.composite
def views(draw):
    wide = draw(st.booleans())
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 12, 49, 196]), max_size=4))
    room = (2**40 if wide else LIMIT) // max(len(shape), 1)
    strides = [draw(st.sampled_from([0, 1, 8, 196, room // size, room // size // 8 * 8])) for size in shape]
    return tuple(shape), tuple(strides), wide, draw(st.sampled_from([1, 4, 8]))


@settings(deadline=None, derandomize=True, max_examples=200)
@given(view=views(), random=st.randoms(use_true_random=True))
def test_offsets_follow_any_strides_even_where_their_terms_wrap_around(triton_device, view, random):
    shape, strides, wide, _ = view
    count = math.prod(shape)
    positions = [0, count - 1, *(random.randrange(count) for _ in range(30))]

    def expected(position):
        return sum(position // math.prod(shape[dim + 1 :]) % shape[dim] * strides[dim] for dim in range(len(shape)))

    assert run(_offsets, triton_device, wide, positions, walk(*view)) == list(map(expected, positions))


@triton.jit(do_not_specialize=["count"])
def _blocks(values, count, COUNT: tl.constexpr):
    tl.store(values, blocks_in(count, COUNT))


@pytest.mark.parametrize("count", [1, COUNT, COUNT + 1, LIMIT, LIMIT + 2])
def test_blocks_are_counted_without_overflow(triton_device, count):
    assert run(_blocks, triton_device, True, [0], count) == [-(-count // COUNT)]


def test_vectors_whose_strides_pass_32_bits_are_read_and_written_in_place(triton_device):
    # Only the three elements are ever touched, so the host does not have to find the memory.
    far = torch.empty(2**31 + 1, dtype=torch.float16, device=triton_device)[:: 2**30]
    far.copy_(torch.tensor([1.0, 2.0, 3.0]))
    zeros = far.new_zeros(3, 3)
    assert matmul.addmm(far, zeros, zeros).tolist() == [[1, 2, 3]] * 3
    out, *_ = batch_norm.batch_norm(zeros, None, far, far, far.new_ones(3), True, 0.5, 1e-5)
    assert (out.tolist(), far.tolist()) == ([[1, 2, 3]] * 3, [0.5, 1, 1.5])
