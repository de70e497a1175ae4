"""The kernels that make one pass. They go forwards: the inverse transform is that of the conjugate, conjugated."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.fft.butterflies import (
    Complex,
    as_matrix,
    as_sequence,
    root_of_unity,
    times,
    transformed,
    twiddled,
)
from orchestrator.backends.triton.kernels.fft.radices import Radix
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    Walk,
    block_of,
    needs_wide_offsets,
    offsets,
    packed,
    unpacked,
    walk,
)
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    can_overlap,
    cdiv,
    let_next_start,
    power_of_two,
    wait_for_previous,
)


class PassBuffer(NamedTuple):
    """What a pass reads or writes."""

    data: Any  # As integers, each of which holds one complex number.
    starts: Any  # The walk to each butterfly's first value.
    step: Any  # From one of its values to the next, packed.
    real_scale: Any
    imag_scale: Any
    WIDE: Any  # Triton 3.6 keeps the walk's constants inside a loop only if another constant follows them.


@triton.jit
def _load(side: PassBuffer, start: tl.tensor, index: tl.tensor, inside: tl.tensor) -> Complex:
    bits = tl.load(side.data + (start + index * unpacked(side.step, side.WIDE)), inside, 0)
    if bits.dtype == tl.int64:
        real, imag = (
            bits.to(tl.int32).to(tl.float32, bitcast=True),
            (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True),
        )
    else:
        real, imag = (
            bits.to(tl.int16).to(tl.float16, bitcast=True),
            (bits >> 16).to(tl.int16).to(tl.float16, bitcast=True),
        )
    return real.to(tl.float32), imag.to(tl.float32) * side.imag_scale


@triton.jit
def _store(side: PassBuffer, start: tl.tensor, index: tl.tensor, value: Complex, inside: tl.tensor) -> None:
    real, imag = value[0] * side.real_scale, value[1] * side.imag_scale
    if side.data.dtype.element_ty == tl.int64:
        bits = real.to(tl.uint32, bitcast=True).to(tl.int64) | imag.to(tl.int32, bitcast=True).to(tl.int64) << 32
    else:
        real, imag = real.to(tl.float16), imag.to(tl.float16)
        bits = real.to(tl.uint16, bitcast=True).to(tl.int32) | imag.to(tl.int16, bitcast=True).to(tl.int32) << 16
    tl.store(side.data + (start + index * unpacked(side.step, side.WIDE)), bits, inside)


@triton.jit
def _places(
    ROWS: tl.constexpr, USED_LANES: tl.constexpr, BLOCK: tl.constexpr, ALONG: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The butterfly, row and lane of each element of a stage's flattened [rows, threads], padded to powers of two.

    Neighbouring threads are lanes of one butterfly if ALONG, and otherwise the same lane of neighbouring butterflies.
    """
    LANES: tl.constexpr = triton.next_power_of_2(USED_LANES)
    element = tl.arange(0, triton.next_power_of_2(ROWS) * BLOCK * LANES)
    row, thread = element // (BLOCK * LANES), element % (BLOCK * LANES)
    first = tl.program_id(0).to(tl.int64 if WIDE else tl.int32) * BLOCK
    return first + (thread // LANES if ALONG else thread % BLOCK), row, thread % LANES if ALONG else thread // BLOCK


@triton.jit
def _exchanged(
    flat: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, WAS_ALONG: tl.constexpr, ALONG: tl.constexpr
) -> tl.tensor:
    """Rows become lanes and lanes rows, which the compiler does through shared memory."""
    LANES: tl.constexpr = flat.shape[0] // (ROWS * BLOCK)
    cube = (
        flat.reshape(ROWS, BLOCK, LANES).permute(2, 1, 0)
        if WAS_ALONG
        else flat.reshape(ROWS, LANES, BLOCK).permute(1, 2, 0)
    )
    return (cube if ALONG else cube.permute(0, 2, 1)).reshape(flat.shape)


@triton.jit(do_not_specialize=["count", "span"])
def _fast_pass(
    out: PassBuffer, source: PassBuffer, phases: tl.tuple, count: tl.tensor, span: tl.tensor, FIRST: tl.constexpr,
    SECOND: tl.constexpr, BLOCK: tl.constexpr, READS_ALONG: tl.constexpr, WRITES_ALONG: tl.constexpr,
    TWIDDLES: tl.constexpr, WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program has BLOCK of the `count` butterflies, whose radix is FIRST * SECOND. `span` is `done` times that.

    SECOND lanes each transform FIRST values of a butterfly. They exchange, and FIRST lanes each transform SECOND.
    """
    let_next_start(OVERLAP)
    # One load and one store: the compiler's time grows steeply with their number.
    butterfly, row, lane = _places(FIRST, SECOND, BLOCK, READS_ALONG, WIDE)
    start, inside = offsets(butterfly, source.starts), (butterfly < count) & (row < FIRST) & (lane < SECOND)
    wait_for_previous(OVERLAP)
    values = as_sequence(_load(source, start, row * SECOND + lane, inside), FIRST)
    butterfly, _, lane = _places(1, SECOND, BLOCK, READS_ALONG, WIDE)
    if TWIDDLES:
        phase = offsets(butterfly, phases)
        values = twiddled(values, root_of_unity(phase * lane, span), phase * SECOND, span)
    real, imag = as_matrix(twiddled(transformed(values), (1.0, 0.0), lane, FIRST * SECOND))
    real = _exchanged(real, triton.next_power_of_2(FIRST), BLOCK, READS_ALONG, WRITES_ALONG)
    imag = _exchanged(imag, triton.next_power_of_2(FIRST), BLOCK, READS_ALONG, WRITES_ALONG)
    result = as_matrix(transformed(as_sequence((real, imag), SECOND)))
    butterfly, row, lane = _places(SECOND, FIRST, BLOCK, WRITES_ALONG, WIDE)
    inside = (butterfly < count) & (row < SECOND) & (lane < FIRST)
    _store(out, offsets(butterfly, out.starts), row * FIRST + lane, result, inside)


@triton.jit(do_not_specialize=["count", "span", "radix"])
def _prime_pass(
    out: PassBuffer, source: PassBuffer, phases: tl.tuple, count: tl.tensor, span: tl.tensor, radix: tl.tensor,
    BLOCK: tl.constexpr, STEP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A matrix product, at a cost of `radix` for each value. A program has STEP frequencies of BLOCK butterflies."""
    butterfly = block_of(tl.program_id(0), BLOCK, WIDE)[:, None]
    frequency = block_of(tl.program_id(1), STEP, False)[None, :]
    start, phase = offsets(butterfly, source.starts), offsets(butterfly, phases)
    real, imag = tl.zeros([BLOCK, STEP], tl.float32), tl.zeros([BLOCK, STEP], tl.float32)
    step = tl.program_id(0) * 0
    while step * STEP < radix:
        time = block_of(step, STEP, False)
        value = _load(source, start, time[None, :], (butterfly < count) & (time[None, :] < radix))
        x, y = times(value, root_of_unity(phase * time[None, :], span))
        cos, sin = root_of_unity(time[:, None] * frequency % radix, radix)
        real += tl.dot(x, cos, input_precision="ieee") - tl.dot(y, sin, input_precision="ieee")
        imag += tl.dot(x, sin, input_precision="ieee") + tl.dot(y, cos, input_precision="ieee")
        step += 1
    inside = (butterfly < count) & (frequency < radix)
    _store(out, offsets(butterfly, out.starts), frequency, (real, imag), inside)


class Pass(NamedTuple):
    dim: int
    radix: Radix
    done: int  # The product of the radices before it, along this dimension.


class _Loop(NamedTuple):
    """One dimension of the grid of butterflies."""

    size: int
    source_step: int
    out_step: int
    phase_step: int = 0


def _loops(out: Tensor, source: Tensor, this: Pass) -> list[_Loop]:
    """In the order of the source's memory, outermost first."""
    dim, radix, done = this.dim, this.radix.size, this.done
    loops = [
        _Loop(*each) for at, each in enumerate(zip(out.shape, source.stride(), out.stride(), strict=True)) if at != dim
    ]
    loops += [
        _Loop(out.shape[dim] // (done * radix), done * source.stride(dim), done * radix * out.stride(dim)),
        _Loop(done, source.stride(dim), out.stride(dim), phase_step=1),
    ]
    loops = sorted((loop for loop in loops if loop.size > 1), key=lambda loop: -loop.source_step)
    return loops or [_Loop(1, 0, 0)]


def _side(tensor: Tensor, starts: Walk, step: int, scale: float, sign: float, wide: bool) -> PassBuffer:
    integers = tensor.view(torch.int64 if tensor.dtype is torch.complex64 else torch.int32)
    return PassBuffer(integers, starts, packed(step, wide), scale, scale * sign, tl.constexpr(wide))


def make_pass(out: Tensor, source: Tensor, this: Pass, scale: float, forward: bool, follows: bool) -> None:
    """`follows` says that the launch before this one is a pass too."""
    wide, radix, sign = needs_wide_offsets(out, source), this.radix, 1.0 if forward else -1.0
    loops = _loops(out, source, this)
    sizes, source_steps, out_steps, phase_steps = zip(*loops, strict=True)
    read_step, write_step = (
        out.shape[this.dim] // radix.size * source.stride(this.dim),
        this.done * out.stride(this.dim),
    )
    count = out.numel() // radix.size
    written = _side(out, walk(sizes, out_steps, wide), write_step, scale, sign, wide)
    read = _side(source, walk(sizes, source_steps, wide), read_step, 1.0, sign, wide)
    shared = written, read, walk(sizes, phase_steps, wide), count, this.done * radix.size
    if radix.is_large_prime:
        block, step = (256, 64) if INTERPRETED else (64, 32)
        enqueue(_prime_pass, (cdiv(count, block), cdiv(radix.size, step)))(
            *shared, radix.size, block, step, wide, num_warps=8
        )
        return
    reads_along, writes_along = read_step < loops[-1].source_step, write_step < loops[-1].out_step
    block, warps = _block(radix, count, reads_along and writes_along, out.device)
    overlap = can_overlap(out.device)
    enqueue(_fast_pass, (cdiv(count, block),))(
        *shared, *radix, block, reads_along, writes_along, this.done > 1, wide, overlap,
        num_warps=warps, launch_pdl=overlap and follows,
    )  # fmt: skip


def _block(radix: Radix, count: int, along: bool, device: torch.device) -> tuple[int, int]:
    """Butterflies and warps for a program. There is a thread for each lane of the first stage, which has fewer."""
    if INTERPRETED:
        return min(power_of_two(count), 1024), 1
    lanes = power_of_two(radix.second)
    block = max(64 // lanes, 1 if along else 4)  # Four values of c64 are the least that memory gives at a time.
    return block, block * lanes // 32
