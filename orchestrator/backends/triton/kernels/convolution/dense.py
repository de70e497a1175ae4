"""Dense and grouped convolutions, as products of matrices that are views of the operands.

Inside, an image is [batch, group, channel, row, column], and a weight is [group, output, input, row, column]. An
operand is used as it lies if it needs no padding and can be read in vectors. Otherwise it is staged first.
"""

import itertools
import math
from dataclasses import dataclass

from torch import Tensor

from orchestrator.backends.triton.kernels.convolution import mapped
from orchestrator.backends.triton.kernels.convolution.contraction import Matrices, contract
from orchestrator.backends.triton.kernels.convolution.staging import staged
from orchestrator.backends.triton.kernels.convolution.window import ConvWindow, Windows
from orchestrator.backends.triton.kernels.fills import zero
from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.lib.common import cdiv

_POINT = ConvWindow(1), ConvWindow(1)
_NARROW = 64  # Columns of a product that cost little more than one.


def forward(out: Tensor, image: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> None:
    """[pixel, tap and input] times [tap and input, output]."""
    if windows == _POINT and groups == 1 and mapped.pointwise("forward", out, image, weight[:, :, 0, 0], bias):
        return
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
    if mapped.weight_gradient(out, grads, patches):
        return
    target = out.unflatten(0, (groups, -1)).permute(0, 3, 4, 2, 1)[..., None, None]
    if _lines_up(target.shape[1:4], patches.shape[4:]):
        contract("weight_gradient", target, patches.transposed(), grads)
    else:
        padded = out.new_empty((groups, *patches.shape[4:], *target.shape[4:]))
        contract("weight_gradient", padded, patches.transposed(), grads)
        copy(target, padded[:, :, :, : target.shape[3]])


@dataclass(frozen=True)
class _Reversal:
    """Along one axis, the convolution that takes the outputs' gradient to the gradient of some of the inputs.

    These come in blocks of `phases`. Each place in a block counts as a channel of its own, and the taps that do not
    reach it as zeros.
    """

    window: ConvWindow  # Over the outputs' gradient, with a step for each block.
    inputs: slice
    taps: slice
    phases: int = 1
    zeros: int = 0  # How many go before the weight's first tap, to make `window.taps` whole blocks of taps.

    @classmethod
    def in_blocks(cls, given: ConvWindow) -> "_Reversal":
        """All the inputs, in blocks of the stride. The window must have no dilation."""
        before, after = (given.taps - 1 - given.padding) // given.stride, cdiv(given.padding, given.stride)
        window = ConvWindow(before + after + 1, padding=before)
        return cls(window, slice(None), slice(None), given.stride, after * given.stride - given.padding)

    @classmethod
    def by_phase(cls, given: ConvWindow, length: int) -> list["_Reversal"]:
        """One for each place within a stride that some tap reaches, with those taps alone."""
        found, common = [], math.gcd(given.stride, given.dilation)
        for phase in range(min(given.stride, length)):
            shifts = {tap: tap * given.dilation - given.padding - phase for tap in range(given.taps)}
            if taps := [tap for tap, shift in shifts.items() if shift % given.stride == 0]:
                window = ConvWindow(len(taps), 1, shifts[taps[-1]] // given.stride, given.dilation // common)
                own_taps = slice(taps[0], None, given.stride // common)
                found.append(cls(window, slice(phase, None, given.stride), own_taps))
        return found


def input_gradient(
    out: Tensor, grad: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int
) -> Tensor:
    """[block of pixels, tap and output] times [tap and output, input and place in the block].

    With a stride, blocks multiply by zeros, but read the gradient only once. Otherwise each phase has a launch.
    It returns `grad`, or a staged copy that will serve the weight's gradient too.
    """
    is_pointwise = windows == _POINT and groups == 1 and out.shape[2:] == grad.shape[2:]
    if is_pointwise and mapped.pointwise("input_gradient", out, grad, weight[:, :, 0, 0].T, bias):
        return grad
    filters, phases = weight.unflatten(0, (groups, -1)).transpose(1, 2), windows[0].stride * windows[1].stride
    has_no_zeros = all(window.taps == window.stride and not window.padding for window in windows)
    is_dilated = any(window.dilation > 1 for window in windows)
    in_blocks = phases > 1 and not is_dilated and (has_no_zeros or filters.shape[1] * phases <= _NARROW)
    method = _in_blocks if in_blocks else _by_phase
    read = method(out, _grouped(grad, groups), filters, _by_group(bias, groups), windows)
    return read[:, 0] if read.shape[1:] == (1, *grad.shape[1:]) else grad


def _in_blocks(out: Tensor, grad: Tensor, filters: Tensor, bias: Tensor | None, windows: Windows) -> Tensor:
    down, across = map(_Reversal.in_blocks, windows)
    blocks = cdiv(out.shape[2], down.phases), cdiv(out.shape[3], across.phases)
    patches = _patches(grad, (down.window, across.window), blocks, summed=True)
    size = down.window.taps * down.phases, across.window.taps * across.phases
    filters = _staged_for(patches, filters, down.zeros, across.zeros, *size)
    whole = (*out.shape[:2], blocks[0] * down.phases, blocks[1] * across.phases)
    target = out if whole == out.shape else out.new_empty(whole)
    _contract_reversed(target, patches, filters, bias, down, across)
    if target is not out:
        copy(out, target[:, :, : out.shape[2], : out.shape[3]])
    return _unpadded(patches, (down.window, across.window), grad)


def _by_phase(out: Tensor, grad: Tensor, filters: Tensor, bias: Tensor | None, windows: Windows) -> Tensor:
    """The gradient is staged once, with the most padding that any phase needs."""
    axes = list(map(_Reversal.by_phase, windows, out.shape[2:]))
    if any(len(axis) < min(one.stride, size) for axis, one, size in zip(axes, windows, out.shape[2:], strict=True)):
        zero(out) if bias is None else copy(out, bias.flatten()[:, None, None].expand(out.shape))
    if not all(axes):
        return grad
    blocks = tuple(cdiv(size, one.stride) for size, one in zip(out.shape[2:], windows, strict=True))
    cover = _covering(axes[0]), _covering(axes[1])
    patches = _patches(grad, cover, blocks, summed=True)
    if filters.shape[3:] != (1, 1) or not _can_stay(_filter_matrices(filters), patches):
        filters = _staged_for(patches, filters, 0, 0, *filters.shape[3:])
    for down, across in itertools.product(*axes):
        target = out[:, :, down.inputs, across.inputs]
        top, left = cover[0].padding - down.window.padding, cover[1].padding - across.window.padding
        own = _window_matrices(patches.start[..., top:, left:], (down.window, across.window), target.shape[2:])
        _contract_reversed(target, own, filters[..., down.taps, across.taps], bias, down, across)
    return _unpadded(patches, cover, grad)


def _unpadded(patches: Matrices, windows: Windows, image: Tensor) -> Tensor:
    """As much of an image as its patches were taken from."""
    top, left = (window.padding for window in windows)
    return image if min(top, left) < 0 else patches.start[..., top : top + image.shape[3], left : left + image.shape[4]]


def _covering(phases: list[_Reversal]) -> ConvWindow:
    before = max(one.window.padding for one in phases)
    return ConvWindow(before + max(one.window.reach - one.window.padding for one in phases), padding=before)


def _contract_reversed(
    out: Tensor, patches: Matrices, filters: Tensor, bias: Tensor | None, down: _Reversal, across: _Reversal
) -> None:
    by_block = _grouped(out, len(filters)).unflatten(4, (-1, across.phases)).unflatten(3, (-1, down.phases))
    mirrored = _mirrored_filter_matrices(filters, down.phases, across.phases)
    contract("input_gradient", by_block.permute(1, 0, 3, 5, 2, 4, 6), patches, mirrored, bias)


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
