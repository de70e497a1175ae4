"""Dense and grouped convolutions, as products of matrices that are views of the operands.

Inside, an image is [batch, group, channel, row, column], and a weight is [group, output, input, row, column]. An
operand is used as it lies if it needs no padding and can be read in vectors. Otherwise it is staged first.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from orchestrator.backends.triton.kernels.convolution.contraction import Matrices, contract
from orchestrator.backends.triton.kernels.convolution.staging import padded_channels, staged
from orchestrator.backends.triton.kernels.convolution.window import ConvWindow, Windows
from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.lib.common import cdiv, require

_POINT = ConvWindow(1), ConvWindow(1)


def forward(out: Tensor, image: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> None:
    """[pixel, tap and input] times [tap and input, output]."""
    patches = _patches(_grouped(image, groups), windows, out.shape[2:], summed=True)
    filters = weight.unflatten(0, (groups, -1))
    if not _can_stay(_filter_matrices(filters), patches):
        filters = _staged_for(patches, filters, 0, 0, *weight.shape[2:])
    target = _grouped(out, groups).permute(1, 0, 3, 4, 2)[..., None, None]
    contract("forward", target, patches, _filter_matrices(filters), _by_group(bias, groups))


def weight_gradient(out: Tensor, grad: Tensor, image: Tensor, windows: Windows, groups: int) -> None:
    """[tap and input, pixel] times [pixel, output]."""
    patches = _patches(_grouped(image, groups), windows, grad.shape[2:], summed=False)
    grads = _patches(_grouped(grad, groups), _POINT, grad.shape[2:], summed=False)
    target = out.unflatten(0, (groups, -1)).permute(0, 3, 4, 2, 1)[..., None, None]
    if _lines_up(target.shape[1:4], patches.shape[4:]):
        contract("weight_gradient", target, patches.transposed(), grads)
    else:
        padded = out.new_empty((groups, *patches.shape[4:], *target.shape[4:]))
        contract("weight_gradient", padded, patches.transposed(), grads)
        copy(target, padded[:, :, :, : target.shape[3]])


@dataclass(frozen=True)
class _Reversal:
    """Along one axis, the convolution that takes the outputs' gradient to the inputs'.

    The inputs come in blocks of `phases`, which is the stride. Each place in a block counts as a channel of its own,
    and the taps that do not reach it as zeros.
    """

    window: ConvWindow  # Over the outputs' gradient, with a step for each block.
    phases: int
    zeros: int  # How many go before the weight's first tap, to make `window.taps` whole blocks of taps.

    @classmethod
    def of(cls, given: ConvWindow) -> "_Reversal":
        if given.stride == 1:
            return cls(replace(given, padding=given.reach - 1 - given.padding), 1, 0)
        require(given.dilation == 1 or given.taps == 1, "a stride together with a dilation in this gradient")
        before, after = (given.taps - 1 - given.padding) // given.stride, cdiv(given.padding, given.stride)
        return cls(ConvWindow(before + after + 1, padding=before), given.stride, after * given.stride - given.padding)


def input_gradient(
    out: Tensor, grad: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int
) -> None:
    """[block of pixels, tap and output] times [tap and output, input and place in the block]."""
    down, across = map(_Reversal.of, windows)
    blocks = cdiv(out.shape[2], down.phases), cdiv(out.shape[3], across.phases)
    patches = _patches(_grouped(grad, groups), (down.window, across.window), blocks, summed=True)
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2)
    size = down.window.taps * down.phases, across.window.taps * across.phases
    if size != (1, 1) or not _can_stay(_filter_matrices(filters), patches):
        filters = _staged_for(patches, filters, down.zeros, across.zeros, *size)
    whole = (*out.shape[:2], blocks[0] * down.phases, blocks[1] * across.phases)
    target = out if whole == out.shape else out.new_empty(whole)
    by_block = _grouped(target, groups).unflatten(4, (-1, across.phases)).unflatten(3, (-1, down.phases))
    mirrored = _mirrored_filter_matrices(filters, down.phases, across.phases)
    contract("input_gradient", by_block.permute(1, 0, 3, 5, 2, 4, 6), patches, mirrored, _by_group(bias, groups))
    if target is not out:
        copy(out, target[:, :, : out.shape[2], : out.shape[3]])


def for_both_gradients(grad: Tensor, windows: Windows) -> Tensor:
    """The outputs' gradient, staged once if the two products would each stage it in the same way."""
    direct = _window_matrices(_grouped(grad, 1), _POINT, grad.shape[2:])
    pointwise = all(window.taps == 1 and not window.padding for window in windows)
    if not pointwise or _reads_well(direct, direct.columns) or padded_channels(grad.shape[1]) != grad.shape[1]:
        return grad
    return staged(_grouped(grad, 1), 0, 0, *grad.shape[2:])[:, 0]


def _grouped(image: Tensor, groups: int) -> Tensor:
    return image.unflatten(1, (groups, image.shape[1] // groups))


def _by_group(bias: Tensor | None, groups: int) -> Tensor | None:
    return None if bias is None else bias.unflatten(0, (groups, -1))


def _patches(image: Tensor, windows: Windows, outputs: tuple[int, ...], summed: bool) -> Matrices:
    """A row for each output pixel, and a column for each tap and channel. With `summed`, the sum runs over those."""
    if all(window.taps == 1 and not window.padding for window in windows):  # Do not stage what a stride skips.
        image, windows = image[..., :: windows[0].stride, :: windows[1].stride], _POINT
    height, width = ((count - 1) * one.stride + one.reach for one, count in zip(windows, outputs, strict=True))
    if not any(window.padding for window in windows) and height <= image.shape[3] and width <= image.shape[4]:
        direct = _window_matrices(image, windows, outputs)
        if _reads_well(direct, direct.columns if summed else direct.rows):
            return direct
    return _window_matrices(staged(image, windows[0].padding, windows[1].padding, height, width), windows, outputs)


def _reads_well(matrices: Matrices, terms: int) -> bool:
    """Only loads of 4 bytes or more run ahead of the products. A short sum takes less time than a launch anyway."""
    return matrices.vector * matrices.start.itemsize >= 4 or terms <= 64


def _can_stay(filters: Matrices, patches: Matrices) -> bool:
    return _lines_up(filters.shape[1:4], patches.shape[4:]) and _reads_well(filters, filters.rows)


def _staged_for(patches: Matrices, filters: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """Where the image is read as it lies, the channels that staging adds must not come between the taps."""
    copy = staged(filters, top, left, height, width)
    return copy if patches.shape[4:6] == (1, 1) else copy[:, :, : patches.shape[6]]


def _lines_up(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Channels that staging has added to one side only are harmless at the end, and not between taps."""
    return one[2] == other[2] or one[:2] == (1, 1)


def _window_matrices(image: Tensor, windows: Windows, outputs: tuple[int, ...]) -> Matrices:
    (down, across), (batch, group, channel, row, column) = windows, image.stride()
    shape = image.shape[1], len(image), *outputs, down.taps, across.taps, image.shape[2]
    pixels = batch, row * down.stride, column * across.stride
    return Matrices(image, shape, (group, *pixels, row * down.dilation, column * across.dilation, channel))


def _filter_matrices(filters: Tensor) -> Matrices:
    return Matrices.of(filters.permute(0, 3, 4, 2, 1)[..., None, None])


def _mirrored_filter_matrices(filters: Tensor, down: int, across: int) -> Matrices:
    """The blocks of `down` by `across` taps are taken from the last to the first."""
    (groups, inputs, outputs, height, width), (group, input, output, row, column) = filters.shape, filters.stride()
    shape = groups, height // down, width // across, outputs, inputs, down, across
    strides = group, -row * down, -column * across, output, input, row, column
    return Matrices(filters[..., -down:, -across:], shape, strides)
