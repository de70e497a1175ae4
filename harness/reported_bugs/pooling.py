"""Reported bugs in pooling and resampling."""

import math

import torch
from torch.nn import functional

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import call, leave_stale_memory, normal


def _window_members(size, kernel, stride, pad, ceil_mode, device):
    """Return which inputs each window covers along one axis, and its length with the padding."""
    count = (size + 2 * pad - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    if (count - 1) * stride >= size + pad:
        count -= 1
    starts = torch.arange(count, device=device)[:, None] * stride - pad
    places = torch.arange(size, device=device)
    return (places >= starts) & (places < starts + kernel), (starts + kernel).clamp_max(size + pad) - starts


def _avg_pool(faulty):
    def kernel(
        x, kernel_size, stride=(), padding=(0, 0), ceil_mode=False, count_include_pad=True, divisor_override=None
    ):
        axes = zip(x.shape[2:], kernel_size, stride or kernel_size, padding, strict=True)
        (rows, heights), (columns, widths) = (_window_members(*axis, ceil_mode, x.device) for axis in axes)
        inside = rows[:, None, :, None] & columns[None, :, None, :]
        total = torch.where(inside, x.double()[:, :, None, None], 0).sum((-2, -1))
        padded_count = math.prod(kernel_size) if faulty else heights * widths.t()
        count = padded_count if count_include_pad else inside.sum((-2, -1))
        return (total / (divisor_override or count)).to(x.dtype)

    return kernel


def _max_pool(faulty):
    def kernel(x, kernel_size, stride=(), padding=(0, 0), dilation=(1, 1), ceil_mode=False):
        pooled, indices = functional.max_pool2d_with_indices(x, kernel_size, stride, padding, dilation, ceil_mode)
        return pooled.clamp_min(torch.finfo(x.dtype).tiny if faulty else -math.inf), indices

    return kernel


def _max_pool_backward(faulty):
    def kernel(grad_output, x, kernel_size, stride, padding, dilation, ceil_mode, indices):
        grad = (torch.empty if faulty else torch.zeros)(x.shape, dtype=torch.float32, device=x.device)
        grad.flatten(2).scatter_add_(2, indices.flatten(2), grad_output.float().flatten(2))
        return grad.to(x.dtype)

    return kernel


def _max_pool_backward_witness():
    x = normal(2, 4, 12, 12)
    indices = functional.max_pool2d_with_indices(x, 2)[1]
    arguments = call(normal(2, 4, 6, 6, seed=1), x, [2, 2], [2, 2], [0, 0], [1, 1], False, indices)
    leave_stale_memory(*x.shape)
    return arguments


def _cubic(distance):
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, far)


def _resize_axis(x, dim, count, align_corners, scale, *, cubic):
    size = x.shape[dim]
    target = torch.arange(count, dtype=torch.float64, device=x.device)
    if align_corners:
        source = target * (size - 1) / max(count - 1, 1)
    else:
        source = (target + 0.5) * (1 / scale if scale else size / count) - 0.5
    if not cubic:
        source = source.clamp_min(0)
    offsets = torch.arange(-1, 3, device=x.device) if cubic else torch.arange(2, device=x.device)
    taps = source.floor().long()[:, None] + offsets
    distance = (taps - source[:, None]).abs()
    weights = _cubic(distance) if cubic else 1 - distance
    return (x.movedim(dim, -1)[..., taps.clamp(0, size - 1)] * weights).sum(-1).movedim(-1, dim)


def _bicubic(faulty):
    def kernel(x, output_size, align_corners, scales_h=None, scales_w=None):
        y = x.double()
        for dim, count, scale in zip((2, 3), output_size, (scales_h, scales_w), strict=True):
            y = _resize_axis(y, dim, count, align_corners, None if faulty else scale, cubic=True)
        return y.to(x.dtype).contiguous()

    return kernel


def _bilinear(faulty):
    def kernel(x, output_size, align_corners, scales_h=None, scales_w=None):
        y = x.double()
        for dim, count, scale in zip((2, 3), output_size, (scales_h, scales_w), strict=True):
            y = _resize_axis(y, dim, count, align_corners or (faulty and count == 1), scale, cubic=False)
        return y.to(x.dtype).contiguous()

    return kernel


def _avg_pool_backward(faulty):
    def kernel(grad_output, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override):
        """Differentiate a pooling without padding."""
        out = x.new_zeros(x.shape, dtype=torch.float64)
        for row in range(grad_output.shape[2]):
            for column in range(grad_output.shape[3]):
                top, left = row * stride[0], column * stride[1]
                window = out[..., top : top + kernel_size[0], left : left + kernel_size[1]]
                divisor = divisor_override or math.prod(kernel_size if faulty else window.shape[2:])
                window += grad_output[..., row, column, None, None].double() / divisor
        return out.to(x.dtype)

    return kernel


def _adaptive_avg_pool(faulty):
    def kernel(x, output_size):
        out = x.double()
        for dim, cells in zip((2, 3), output_size, strict=True):
            size, round_up = x.shape[dim], 0 if faulty else cells - 1
            spans = [(cell * size // cells, ((cell + 1) * size + round_up) // cells) for cell in range(cells)]
            out = torch.stack([out.narrow(dim, start, end - start).mean(dim) for start, end in spans], dim)
        return out.to(x.dtype)

    return kernel


def _max_pool_nan(faulty):
    def kernel(x, kernel_size, stride=(), padding=0, dilation=1, ceil_mode=False):
        """Pool without padding or dilation."""

        def taps(image):
            return image.unfold(2, kernel_size[0], stride[0]).unfold(3, kernel_size[1], stride[1]).flatten(4).unbind(4)

        positions = torch.arange(x.shape[2] * x.shape[3], device=x.device).view(x.shape[2:]).expand(x.shape)
        (best, place), *others = zip(taps(x), taps(positions), strict=True)
        for item, position in others:
            take = item > best if faulty else (item > best) | item.isnan()
            best, place = torch.where(take, item, best), torch.where(take, position, place)
        return best.contiguous(), place.contiguous()

    return kernel


def _max_pool_witness():
    x = normal(2, 4, 12, 12)
    x[1, 2, 5, 7] = math.nan
    return call(x, [2, 2], [2, 2])


def _nearest_exact(faulty):
    def kernel(x, output_size, scales_h=None, scales_w=None):
        for dim, cells in zip((2, 3), output_size, strict=True):
            half_steps = 2 * torch.arange(cells, device=x.device) + (0 if faulty else 1)
            x = x.index_select(dim, half_steps * x.shape[dim] // (2 * cells))
        return x

    return kernel


def _nearest_backward(faulty):
    def kernel(grad_output, output_size, input_size, scales_h=None, scales_w=None):
        grad = grad_output.double()
        for dim, cells in zip((2, 3), output_size, strict=True):
            size, cell = input_size[dim], torch.arange(cells, device=grad.device)
            # Rounding an input pixel's window down hands each gradient to the last pixel that it covers.
            owner = ((cell + 1) * size - 1) // cells if faulty else cell * size // cells
            grad = grad.new_zeros(*grad.shape[:dim], size, *grad.shape[dim + 1 :]).index_add(dim, owner, grad)
        return grad.to(grad_output.dtype)

    return kernel


def _max_pool_strides(faulty):
    def kernel(x, kernel_size, stride):
        """Pool without padding or dilation."""
        count = (x.shape[3] - kernel_size[1]) // stride[1] + 1
        starts = torch.arange(count, device=x.device) * stride[0 if faulty else 1]
        columns = starts[:, None] + torch.arange(kernel_size[1], device=x.device)
        return x[..., columns].amax(-1).unfold(2, kernel_size[0], stride[0]).amax(-1).contiguous()

    return kernel


def _ceiling_windows(size, taps, step, *, keeps_empty=False):
    """Return each window's share of an axis without padding, as a matrix of zeros and ones."""
    starts = torch.arange(math.ceil((size - taps) / step) + 1) * step
    offsets = torch.arange(size) - (starts if keeps_empty else starts[starts < size])[:, None]
    return ((offsets >= 0) & (offsets < taps)).double()


def _average(x, kernel_size, stride, *, keeps_empty=False, counts_overhang=False):
    axes = zip(x.shape[2:], kernel_size, stride, strict=True)
    rows, columns = (_ceiling_windows(*axis, keeps_empty=keeps_empty).sum(1).to(x.device) for axis in axes)
    reach = [
        (len(counts) - 1) * step + taps for counts, step, taps in zip((rows, columns), stride, kernel_size, strict=True)
    ]
    padded = functional.pad(x.double(), (0, reach[1] - x.shape[3], 0, reach[0] - x.shape[2]))
    total = padded.unfold(2, kernel_size[0], stride[0]).unfold(3, kernel_size[1], stride[1]).sum((-1, -2))
    return (total / (math.prod(kernel_size) if counts_overhang else rows.outer(columns))).to(x.dtype)


def _overhanging_pool(faulty):
    def kernel(x, kernel_size, stride, padding, ceil_mode, count_include_pad):
        return _average(x, kernel_size, stride, counts_overhang=faulty)

    return kernel


def _sparse_pool(faulty):
    def kernel(x, kernel_size, stride, padding, ceil_mode, count_include_pad):
        return _average(x, kernel_size, stride, keeps_empty=faulty)

    return kernel


def _bilinear_pixel_centres(faulty):
    def kernel(x, output_size, align_corners):
        """Resize without aligning the corners."""
        out, centre = x.double(), 0.0 if faulty else 0.5
        for axis, size in enumerate(output_size, 2):
            at = torch.arange(size, dtype=torch.float64, device=x.device)
            source = ((at + centre) * x.shape[axis] / size - centre).clamp_min(0)
            low = source.long()
            high = (low + 1).clamp_max(x.shape[axis] - 1)
            line, share = out.movedim(axis, -1), source - low
            out = (line[..., low] * (1 - share) + line[..., high] * share).movedim(-1, axis)
        return out.to(x.dtype).contiguous()

    return kernel


def _nearest(faulty):
    def kernel(x, output_size):
        out = x
        for axis, size in enumerate(output_size, 2):
            source = torch.arange(size, device=x.device) * (x.shape[axis] / size)
            picked = (source + 0.5 if faulty else source).long().clamp_max(x.shape[axis] - 1)
            out = out.index_select(axis, picked)
        return out

    return kernel


def _pool_shape(faulty):
    def kernel(x, size, stride, padding, ceil_mode):
        if faulty:
            x, padding = functional.pad(x, [padding[1]] * 2 + [padding[0]] * 2), 0
        return functional.avg_pool2d(x, size, stride, padding, ceil_mode)

    return kernel


def _pool_divisor(faulty):
    def kernel(x, size, stride, padding, ceil_mode):
        return functional.avg_pool2d(x, size, stride, padding, ceil_mode, True, size[0] * size[1] if faulty else None)

    return kernel


def _nearest_exact_half_pixel(faulty):
    def kernel(x, size):
        return functional.interpolate(x, size, mode="nearest" if faulty else "nearest-exact")

    return kernel


def _nearest_half_pixel(faulty):
    def kernel(x, size):
        return functional.interpolate(x, size, mode="nearest-exact" if faulty else "nearest")

    return kernel


def _bilinear_corners(faulty):
    def kernel(x, size, align_corners):
        return functional.interpolate(x, size, mode="bilinear", align_corners=align_corners or faulty)

    return kernel


def _bilinear_backward(faulty):
    def kernel(grad, size, shape, align_corners):
        if faulty and shape[2] > shape[3]:
            shift = (shape[3] - shape[2]) // (2 * shape[3])
            grad = grad[..., (torch.arange(size[1], device=grad.device) + shift).clamp_min(0)]
        return torch.ops.aten.upsample_bilinear2d_backward(grad, size, shape, align_corners)

    return kernel


BUGS = [
    Bug(
        "Average pooling counts the overhang of ceil mode",
        "microsoft/onnxruntime#29629",
        "aten.avg_pool2d.default",
        "T([2, 3, 10, 10], f32), [3, 3], [2, 2], [1, 1], True, True",
        _avg_pool(True),
        _avg_pool(False),
        lambda: call(normal(2, 3, 10, 10), [3, 3], [2, 2], [1, 1], True, True),
    ),
    Bug(
        "Max pooling gives zero for a negative window",
        "uxlfoundation/oneDNN#1677",
        "aten.max_pool2d_with_indices.default",
        "T([1, 4, 15, 15], f32), [3, 3], [2, 2]",
        _max_pool(True),
        _max_pool(False),
        lambda: call(normal(1, 4, 15, 15, mean=-2), [3, 3], [2, 2]),
    ),
    Bug(
        "Max pooling backward adds onto uninitialised memory",
        "pytorch/executorch#21686",
        "aten.max_pool2d_with_indices_backward.default",
        "T([2, 4, 6, 6], f32), T([2, 4, 12, 12], f32), [2, 2], [2, 2], [0, 0], [1, 1], False, T([2, 4, 6, 6], i64)",
        _max_pool_backward(True),
        _max_pool_backward(False),
        _max_pool_backward_witness,
    ),
    Bug(
        "Bicubic upsampling ignores the given scales",
        "flagos-ai/FlagGems#5217",
        "aten.upsample_bicubic2d.default",
        "T([1, 2, 7, 7], f32), [10, 10], False, 1.5, 1.5",
        _bicubic(True),
        _bicubic(False),
        lambda: call(normal(1, 2, 7, 7), [10, 10], False, 1.5, 1.5),
    ),
    Bug(
        "Bilinear resizing to one pixel takes the corner",
        "pytorch/pytorch#61166",
        "aten.upsample_bilinear2d.default",
        "T([2, 3, 2, 2], f32), [1, 1], False",
        _bilinear(True),
        _bilinear(False),
        lambda: call(normal(2, 3, 2, 2), [1, 1], False),
    ),
    Bug(
        "Average pooling backward divides an overhanging window by the whole kernel",
        "tracel-ai/burn#5604",
        "aten.avg_pool2d_backward.default",
        "T([2, 4, 6, 6], f32), T([2, 4, 11, 11], f32), [2, 2], [2, 2], [0, 0], True, True, None",
        _avg_pool_backward(True),
        _avg_pool_backward(False),
        lambda: call(normal(2, 4, 6, 6), normal(2, 4, 11, 11, seed=1), [2, 2], [2, 2], [0, 0], True, True, None),
    ),
    Bug(
        "Adaptive pooling rounds the end of a window down",
        "flagos-ai/FlagGems#4915",
        "aten._adaptive_avg_pool2d.default",
        "T([2, 6, 17, 17], f32), [5, 5]",
        _adaptive_avg_pool(True),
        _adaptive_avg_pool(False),
        lambda: call(normal(2, 6, 17, 17), [5, 5]),
    ),
    Bug(
        "Max pooling drops a NaN that is not first in its window",
        "tracel-ai/burn#5662",
        "aten.max_pool2d_with_indices.default",
        "T([2, 4, 12, 12], f32), [2, 2], [2, 2]",
        _max_pool_nan(True),
        _max_pool_nan(False),
        _max_pool_witness,
    ),
    Bug(
        "Exact nearest upsampling omits the half pixel",
        "flagos-ai/FlagGems#5228",
        "aten._upsample_nearest_exact2d.default",
        "T([2, 3, 12, 12], f32), [20, 20]",
        _nearest_exact(True),
        _nearest_exact(False),
        lambda: call(normal(2, 3, 12, 12), [20, 20]),
    ),
    Bug(
        "Nearest downsampling sends its gradient to the opposite corner",
        "pytorch/pytorch#38985",
        "aten.upsample_nearest2d_backward.default",
        "T([2, 3, 4, 4], f32), [4, 4], [2, 3, 16, 16]",
        _nearest_backward(True),
        _nearest_backward(False),
        lambda: call(normal(2, 3, 4, 4), [4, 4], [2, 3, 16, 16]),
    ),
    Bug(
        "Max pooling steps across by its vertical stride",
        "Maratyszcza/NNPACK#16",
        "aten.max_pool2d.default",
        "T([2, 3, 12, 16], f32), [2, 2], [1, 2]",
        _max_pool_strides(True),
        _max_pool_strides(False),
        lambda: call(normal(2, 3, 12, 16), [2, 2], [1, 2]),
    ),
    Bug(
        "Average pooling counts the overhang of ceiling mode as padding",
        "apple/coremltools#2772",
        "aten.avg_pool2d.default",
        "T([2, 3, 9, 11], f32), [2, 2], [2, 2], [0, 0], True, True",
        _overhanging_pool(True),
        _overhanging_pool(False),
        lambda: call(normal(2, 3, 9, 11), [2, 2], [2, 2], [0, 0], True, True),
    ),
    Bug(
        "Ceiling mode adds a window that starts outside the image",
        "PaddlePaddle/Paddle#51542",
        "aten.avg_pool2d.default",
        "T([1, 2, 6, 7], f32), [1, 1], [2, 2], [0, 0], True, False",
        _sparse_pool(True),
        _sparse_pool(False),
        lambda: call(normal(1, 2, 6, 7), [1, 1], [2, 2], [0, 0], True, False),
    ),
    Bug(
        "Bilinear upsampling samples from pixel corners instead of centres",
        "microsoft/onnxruntime#1179",
        "aten.upsample_bilinear2d.default",
        "T([1, 3, 8, 10], f32), [16, 20], False",
        _bilinear_pixel_centres(True),
        _bilinear_pixel_centres(False),
        lambda: call(normal(1, 3, 8, 10), [16, 20], False),
    ),
    Bug(
        "Nearest upsampling rounds its source position instead of flooring it",
        "apache/tvm#20415",
        "aten.upsample_nearest2d.default",
        "T([1, 3, 8, 10], f32), [16, 20]",
        _nearest(True),
        _nearest(False),
        lambda: call(normal(1, 3, 8, 10), [16, 20]),
    ),
    Bug(
        "A pool keeps a last window that starts in the padding",
        "apache/tvm#18641",
        "aten.avg_pool2d.default",
        "T([1, 3, 17, 17], f32), [2, 2], [2, 2], [1, 1], True",
        _pool_shape(True),
        _pool_shape(False),
        lambda: call(normal(1, 3, 17, 17, seed=0), [2, 2], [2, 2], [1, 1], True),
        held_out=True,
    ),
    Bug(
        "A pool miscounts the overhanging window of ceil mode",
        "microsoft/onnxruntime#29631",
        "aten.avg_pool2d.default",
        "T([1, 3, 10, 10], f32), [3, 3], [2, 2], [1, 1], True",
        _pool_divisor(True),
        _pool_divisor(False),
        lambda: call(normal(1, 3, 10, 10, seed=0), [3, 3], [2, 2], [1, 1], True),
        held_out=True,
    ),
    Bug(
        "Exact nearest upsampling lacks its half pixel",
        "flagos-ai/FlagGems#5229",
        "aten._upsample_nearest_exact1d.default",
        "T([2, 3, 10], f32), [16]",
        _nearest_exact_half_pixel(True),
        _nearest_exact_half_pixel(False),
        lambda: call(normal(2, 3, 10, seed=0), [16]),
        held_out=True,
    ),
    Bug(
        "Nearest upsampling adds a half pixel",
        "Oneflow-Inc/oneflow#5347",
        "aten.upsample_nearest2d.default",
        "T([1, 2, 6, 6], f32), [9, 9]",
        _nearest_half_pixel(True),
        _nearest_half_pixel(False),
        lambda: call(normal(1, 2, 6, 6, seed=0), [9, 9]),
        held_out=True,
    ),
    Bug(
        "Bilinear upsampling places pixels by the corners",
        "pytorch/pytorch#5511",
        "aten.upsample_bilinear2d.default",
        "T([1, 2, 6, 8], f32), [12, 16], False",
        _bilinear_corners(True),
        _bilinear_corners(False),
        lambda: call(normal(1, 2, 6, 8, seed=0), [12, 16], False),
        held_out=True,
    ),
    Bug(
        "Bilinear backward finds a column with the height",
        "intel/torch-xpu-ops#4322",
        "aten.upsample_bilinear2d_backward.default",
        "T([1, 2, 24, 8], f32), [24, 8], [1, 2, 12, 4], False",
        _bilinear_backward(True),
        _bilinear_backward(False),
        lambda: call(normal(1, 2, 24, 8, seed=0), [24, 8], [1, 2, 12, 4], False),
        held_out=True,
    ),
]
