"""Dense convolutions take several routes by their shapes. Small integers make every route's answer exact."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter
from orchestrator.backends.triton import TritonBackend

aten = torch.ops.aten


def pairs(*values):
    return st.lists(st.sampled_from(values), min_size=2, max_size=2)


WINDOWS = st.tuples(pairs(1, 2, 3, 4), pairs(1, 2, 2, 3), pairs(0, 1, 3), pairs(1, 1, 1, 2))
POINTWISE = st.just(([1, 1], [1, 1], [0, 0], [1, 1]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=16, derandomize=True, deadline=None)
@given(
    window=WINDOWS | POINTWISE,
    channels=pairs(3, 8, 64, 72),
    plane=pairs(1, 5, 8, 8),
    batch=st.sampled_from([3, 3, 56]),
    groups=st.sampled_from([1, 1, 1, 2]),
    transposed=st.booleans(),
    formats=pairs(torch.contiguous_format, torch.channels_last),
)
def test_a_dense_convolution_and_its_gradients_are_eagers(
    triton_device, window, channels, plane, batch, groups, transposed, formats
):
    speed_up_interpreter()
    taps, stride, padding, dilation = window
    plane = plane if batch == 3 else [min(size, 3) for size in plane]
    reach = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    for size, span, step, pad in zip(plane, reach, stride, padding, strict=True):
        assume((size - 1) * step + span > 2 * pad if transposed else size + 2 * pad >= span)
    generator, (outputs, inputs) = torch.Generator().manual_seed(0), channels

    def drawn(*shape):
        return torch.randint(-1, 2, shape, generator=generator).double()

    def ours(op, *args):
        halves = [one.to(triton_device, torch.float16) if torch.is_tensor(one) else one for one in args]
        return TritonBackend().kernel(op)(*halves)

    image = drawn(batch, groups * inputs, *plane).to(memory_format=formats[0])
    weight = drawn(groups * inputs, outputs, *taps) if transposed else drawn(groups * outputs, inputs, *taps)
    bias, options = drawn(groups * outputs), (stride, padding, dilation, transposed, [0, 0], groups)
    wanted = aten.convolution(image, weight, bias, *options)
    assert torch.equal(ours(aten.convolution.default, image, weight, bias, *options).cpu(), wanted.half())
    backward = drawn(*wanted.shape).to(memory_format=formats[1]), image, weight, [len(bias)], *options, [True] * 3
    gradients = zip(
        ours(aten.convolution_backward.default, *backward), aten.convolution_backward(*backward), strict=True
    )
    assert all(torch.equal(got.cpu(), expected.half()) for got, expected in gradients)
