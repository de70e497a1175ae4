"""`check(..., edge=True)`: which shapes and layouts a kernel is given, and what is said of them."""

import re
from functools import partial
from itertools import pairwise

import pytest
import torch
import triton
import triton.language as tl

from orchestrator import Unsupported, check
from orchestrator.engine.inputs import neighbours, search
from orchestrator.engine.inputs.constants import constants_of


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    """The longest axes, the powers of two and the random search are slow, so only tests that name them get them."""
    if "longest" not in request.node.name:
        monkeypatch.setattr(neighbours, "_LONGEST", 0)
    if "power_of_two" not in request.node.name:
        monkeypatch.setattr(neighbours, "_POWERS", [])
    if "at_once" not in request.node.name:
        monkeypatch.setattr(search, "_SAMPLE_RATIO", 0)


def given_to_kernel(reference, args, **settings):
    """The first arguments of each shape and layout that an honest kernel gets."""
    calls = {}

    def kernel(*args):
        key = repr([(one.shape, one.stride()) if torch.is_tensor(one) else one for one in args])
        calls.setdefault(key, [one.clone() if torch.is_tensor(one) else one for one in args])
        return reference(*args)

    assert check(kernel, reference, args, edge=True, **settings)
    return list(calls.values())


def scaled_sum(x, weight):
    return (x * weight).sum(-1)


def test_a_dropped_tail_is_reported_at_the_smallest_shape_with_the_given_values():
    def whole_blocks(x, weight):
        width = x.shape[1] // 8 * 8 or x.shape[1]
        return scaled_sum(x[:, :width], weight[:width])

    args = torch.rand(6, 32), torch.rand(32)
    assert check(whole_blocks, scaled_sum, args)
    result = check(whole_blocks, scaled_sum, args, edge=True)
    assert (result.status, result.reason.startswith("with x [6, 31], weight [31]: output")) == ("incorrect", True)
    assert torch.equal(result.inputs[0], args[0][:, :31])


def test_a_kernel_that_fails_on_the_given_shapes_is_shown_a_smaller_one():
    result = check(lambda x, weight: x.sum(-1), scaled_sum, (torch.rand(6, 32), torch.rand(32)), edge=True)
    assert (result.inputs[0].shape, result.reason.endswith("The given shapes fail too")) == ((6, 1), True)


def test_one_input_at_a_time_gets_another_layout():
    def shares_strides(x, y):
        return x * 2 + y.as_strided(y.shape, x.stride()) if x.is_contiguous() else x * 2 + y

    result = check(shares_strides, lambda x, y: x * 2 + y, "T([4, 24], f32), T([4, 24], f32)", edge=True)
    assert result.reason.startswith("with y [4, 24] padded to strides (40, 1): ")
    assert result.inputs[1].stride() == (40, 1)


def test_a_broadcast_dimension_is_expanded():
    args = torch.randn(3, 5, 8), torch.randn(1, 5, 8)
    result = check(lambda x, cos: x * cos[0] + x, lambda x, cos: x * cos + x, args, edge=True)
    assert result.reason.startswith("with cos [1, 5, 8] broadcast to [3, 5, 8]")


@pytest.mark.parametrize("careful", [True, False])
def test_incoming_gradients_are_strided(careful):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + x

        @staticmethod
        def backward(ctx, grad):
            return 2 * (grad if careful else grad.as_strided(grad.shape, (grad.shape[1], 1)))

    result = check(Double.apply, lambda x: x * 2, (torch.randn(4, 24),), backward=True, edge=True)
    assert "the incoming gradients expanded" in result.edges if careful else "gradients padded: " in result.reason


def test_a_kernel_passes_on_what_it_does_not_decline_and_gets_the_next_size_instead():
    def vectorised(x, weight):
        if x.shape[1] % 4:
            raise Unsupported("needs a multiple of 4")
        return scaled_sum(x, weight)

    result = check(vectorised, scaled_sum, (torch.rand(6, 32), torch.rand(32)), edge=True)
    assert result.passed
    assert "x [6, 33], weight [33]: needs a multiple of 4" in result.declined
    assert "x [6, 36], weight [36]" in result.edges
    assert "7 declined" in repr(result)


def test_with_edges_a_kernel_may_decline_special_values_and_is_still_checked_on_all_others():
    def declining(is_refused, scale=1):
        def kernel(x):
            if is_refused(x):
                raise Unsupported("not these")
            return x.softmax(-1) * (scale if len(x) == 1 else 1)

        return kernel

    def judged(kernel, edge=True):
        return check(kernel, lambda x: x.softmax(-1) * 1, (torch.randn(6, 40),), edge=edge)

    def is_masked(x):
        return x.isinf().any()

    result = judged(declining(is_masked))
    assert result.passed and "-inf" in result.declined[0]
    assert judged(declining(is_masked, scale=2)).status == "incorrect"
    assert judged(declining(is_masked), edge=False).status == "unsupported"
    assert judged(declining(lambda x: x.max() > 8)).status == "unsupported"


def test_a_size_that_the_reference_refuses_gives_way_to_the_nearest_that_it_takes():
    calls = given_to_kernel(lambda x: x.reshape(len(x), -1, 16).amax(-1), (torch.randn(3, 64),))
    assert {x.shape[-1] for (x,) in calls} == {16, 48, 64, 80, 65 * 64}


@pytest.mark.parametrize("reference", ["mm", torch.mm, lambda a, b: (a @ b).relu()])
def test_axes_that_share_a_size_by_chance_are_told_apart(reference):
    function = torch.mm if reference == "mm" else reference
    args = torch.randn(8, 8), torch.randn(8, 8)
    result = check(lambda a, b: function(a[:, : len(a)], b[: len(a)]), reference, args, edge=True)
    assert result.status == "incorrect"


def test_tensors_that_only_the_kernel_needs_alike_stay_alike():
    def attention(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    calls = given_to_kernel(attention, [torch.randn(2, 8, 8) for _ in range(3)])
    assert all(q.shape == k.shape and v.shape[:-1] == q.shape[:-1] for q, k, v in calls)
    assert all(v.shape[-1] >= q.shape[-1] for q, _, v in calls)
    assert {(2, 9, 8), (2, 8, 9)} <= {q.shape for q, _, _ in calls}


def test_lengths_stay_within_their_pages_though_the_reference_would_not_complain():
    def paged_sum(cache, table, lengths):
        return torch.stack([cache[table[b]].flatten(0, 1)[:n].sum(0) for b, n in enumerate(lengths.tolist())])

    args = torch.randn(12, 8, 5), torch.randperm(9).view(3, 3), torch.tensor([24, 3, 17])
    calls = given_to_kernel(paged_sum, args)
    assert all(lengths.max() <= table.shape[1] * cache.shape[1] for cache, table, lengths in calls)
    assert {1, 2, 3} <= {len(lengths) for _, _, lengths in calls}


def test_offsets_and_counts_still_cover_their_tokens():
    def by_offsets(x, offsets):
        return torch.stack([x[low:high].sum(0) for low, high in pairwise(offsets)])

    calls = given_to_kernel(by_offsets, (torch.randn(20, 6), torch.tensor([0, 7, 11, 20])))
    assert {int(offsets[-1]) - len(x) for x, offsets in calls} == {0}
    args = torch.randn(20, 6), torch.tensor([7, 4, 9])
    calls = given_to_kernel(lambda x, counts: by_offsets(x, torch.cat([counts[:1] * 0, counts.cumsum(0)])), args)
    assert {int(counts.sum()) - len(x) for x, counts in calls} == {0}
    assert {5, 6, 7} <= {x.shape[1] for x, _ in calls}


def test_slots_are_cut_and_never_repeated():
    def store(cache, key, slots):
        cache[slots] = key
        return cache * 2

    calls = given_to_kernel(store, (torch.randn(16, 6), torch.randn(4, 6), torch.tensor([15, 2, 9, 4])))
    assert {len(slots) for _, _, slots in calls} == {1, 3, 4}
    assert {len(cache) for cache, _, _ in calls} == {16, 17, 17 * 16}


def test_a_python_int_that_states_a_size_follows_it_or_holds_it():
    calls = given_to_kernel(lambda x, width: x.reshape(len(x), width) * 2, (torch.randn(3, 12), 12))
    assert {(x.shape[-1], width) for x, width in calls} == {(size, size) for size in (1, 11, 12, 13, 65 * 12)}
    calls = given_to_kernel(lambda x, width: x.sum(-1) / width, (torch.randn(3, 12), 12))
    assert {x.shape[-1] for x, _ in calls} == {12}


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("_softmax", "T([6, 40], f32), 1, False"),
        ("native_layer_norm", "T([6, 40], f32), [40], T([40], f32), T([40], f32), 1e-5"),
        (
            "native_layer_norm_backward",
            "T([4, 6, 8], f32), T([4, 6, 8], f32), [8], T([4, 6, 1], f32), T([4, 6, 1], f32), T([8], f32), "
            "T([8], f32), [True, True, True]",
        ),
        ("embedding", "T([50, 8], f32), T([3, 5], i64)"),
        ("topk", "T([6, 40], f32), 5"),
    ],
)
def test_an_operator_gets_sizes_and_layouts(op, args):
    result = check(getattr(torch.ops.aten, op).default, op, args, edge=True)
    assert result.passed
    assert any("transposed" in edge for edge in result.edges)
    assert any("41]" in edge or "9]" in edge for edge in result.edges)


def test_an_index_out_of_range_in_the_reference_leaves_the_device_working(device):
    args = (torch.randn(4, 12, device=device),)

    def last_column(x):
        return x.index_select(1, torch.full([1], 11, device=x.device)) * 2

    assert {x.shape[1] for (x,) in given_to_kernel(last_column, args)} == {12, 13, 65 * 12}


def test_a_rotary_embedding_keeps_an_even_width_and_its_tables_alike():
    def rope(q, cos, sin):
        first, second = q.chunk(2, -1)
        return q * cos + torch.cat([-second, first], -1) * sin

    calls = given_to_kernel(rope, (torch.randn(3, 5, 8), torch.randn(1, 5, 8), torch.randn(1, 5, 8)))
    assert {q.shape[-1] for q, _, _ in calls} == {2, 6, 8, 10, 65 * 8}
    assert all(cos.shape == sin.shape for _, cos, sin in calls)


def decayed(x, gradient, decay, is_sorted=True):
    return x - (gradient + decay * x)


def attention(q, k, v, causal):
    k, v = (one.repeat_interleave(len(q) // len(k), 0) for one in (k, v))
    behind = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1] - torch.arange(k.shape[1])
    return (q @ k.mT).masked_fill((behind < 0) & causal, -torch.inf).softmax(-1) @ v


def at_most_16_in_a_group(bug, q, k, v, causal):
    group = len(q) // len(k)
    heads = (torch.arange(len(q)) // (min(group, 16) if bug else group)).clamp(max=len(k) - 1)
    return attention(q, k[heads], v[heads], causal)


def aligned_at_the_top(bug, q, k, v, causal):
    return attention(q, *(one[:, : q.shape[1] if bug and causal else None] for one in (k, v)), causal)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def rows_from_the_first_dimension(bug, x):
    return centred(x.reshape(len(x), -1) if bug else x).reshape(x.shape)


def heads():
    return *(torch.randn(2, 6, 4) for _ in range(3)), True


def rotated(bug, x, cos):
    width = cos.shape[-1]
    return torch.cat([x[:, :width] * cos, x[:, width:] * (not bug)], -1)


def dequantised(bug, packed, scales, group_size):
    nibbles = (packed[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    if bug:  # One scale for each tile of 64.
        return nibbles * scales[torch.arange(len(nibbles)) // 64 * 64 // group_size]
    return nibbles * scales.repeat_interleave(group_size, 0)


def packed_weights():
    return torch.randint(-(2**31), 2**31, [32, 3]).int(), torch.rand(2, 3), 128


def counted(bug, ids, num_experts):
    return (ids % 256 if bug else ids).flatten().bincount(minlength=num_experts)


def biased(bug, x, bias):
    return centred(x) if bias is None else centred(x + bias * (1 + bug))


def squared(bug, x):
    return (x * x if bug else x.float() * x.float()).mean(-1).sqrt().to(x.dtype)


def stepped(bug, p, g):
    is_taken_for_flat = bug and p.is_contiguous(memory_format=torch.channels_last)
    return 2 * g + (p.permute(0, 2, 3, 1).reshape(p.shape) if is_taken_for_flat else p)


def trust_ratio(bug, p, update):
    return p - update * (p.norm() / update.norm() if bug or p.norm() > 0 else 1)


def from_a_finite_maximum(bug, logits):
    top = logits.amax(-1, keepdim=True).clamp(min=-5e4 if bug else -1e38)
    return (logits - top).exp().sum(-1).log() + top[:, 0]


def packed_sums(bug, q, k, cu_seqlens_q, cu_seqlens_k):
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([q[a:b] + k[c : c + b - a if bug else d].sum(0) for (a, b), (c, d) in spans])


def both(kernel):
    return partial(kernel, False), kernel


def turned(bug, x, positions):
    return (x.float() * (positions.to(x.dtype) if bug else positions).float().sin()[:, None]).to(x.dtype)


def offset_turned(bug, x, offset):
    return turned(bug, x, torch.arange(len(x)) + offset)


def from_its_storage(bug, x):
    return 2 * (x.as_strided(x.shape, x.stride(), 0) if bug else x).sin()


def summed_along(bug, x, dim):
    return 2 * x.cumsum(max(dim, 0) if bug else dim)


def pooled(bug, x, kernel_size, stride):
    rows, columns = stride
    return 2 * torch.nn.functional.avg_pool2d(x, kernel_size, (columns, rows) if bug else stride)


def windowed(bug, scores, window):
    behind = torch.arange(scores.shape[0])[:, None] - torch.arange(scores.shape[1])
    return scores.masked_fill(behind.abs() > (window or 99 if bug else window), -torch.inf).softmax(-1)


def picked(bug, logits, target, ignore_index):
    is_ignored = target < 0 if bug else target == ignore_index
    return logits.gather(1, target.clamp(min=0)[:, None])[:, 0].masked_fill(is_ignored, 0)


def shifted_by(bug, x, shift):
    return x.sin() + (bug if shift is None else shift)


def half_products(bug, q, k):
    scores = q.float() @ k.float().mT
    return (scores.where(scores.half().isfinite() | (not bug), torch.nan) / 8).softmax(-1).to(q.dtype)


def decayed_sum(bug, x, mask):
    steps = mask.cumsum(-1) > 0 if bug else mask
    return (x * mask * 0.9 ** steps.cumsum(-1)).sum(-1)


def tiled_softmax(bug, scores, bias):
    is_spoiled = bias[:, :8].isneginf().all(-1, keepdim=True) & bug
    return (scores + bias).softmax(-1).masked_fill(is_spoiled, torch.nan)


def split_sum(bug, x, num_splits):
    return x.sin().sum(-1) * (num_splits if bug else 1)


def block_scaled(bug, x, scales):
    width = x.shape[-1]
    blocks = torch.arange(width).clamp(max=max(width // 16, 1) * 16 - 1 if bug and width > 32 else width) // 16
    return x * scales[blocks]


BUGS = {
    "bias of two documents": (
        *both(tiled_softmax),
        lambda: (torch.randn(12, 12), torch.full([12, 12], -torch.inf).triu(1)),
    ),
    "num_splits=2": (*both(split_sum), lambda: (torch.randn(40), 1)),
    "x [33], scales [3]": (*both(block_scaled), lambda: (torch.randn(32), torch.rand(2))),
    "offset=2054": (*both(offset_turned), lambda: (torch.randn(6, 40).bfloat16(), 5)),
    "every tensor at an offset": (*both(from_its_storage), lambda: (torch.randn(40),)),
    "dim=-1": (*both(summed_along), lambda: (torch.randn(6, 40), 1)),
    "stride=(3, 2)": (*both(pooled), lambda: (torch.randn(2, 9, 9), 3, (2, 2))),
    "window=0": (*both(windowed), lambda: (torch.randn(12, 12), 4)),
    "ignore_index=0": (*both(picked), lambda: (torch.randn(6, 40), torch.tensor([3, -100, 9, 9, 39, 1]), -100)),
    "shift=None": (*both(shifted_by), lambda: torch.randn(2, 40).unbind()),
    "q and k with an outlier channel": (*both(half_products), lambda: torch.randn(2, 6, 16).half().unbind()),
    "mask with a hole": (
        *both(decayed_sum),
        lambda: (torch.randn(2, 16), torch.arange(16) < torch.tensor([[16], [11]])),
    ),
    "positions 2,049 later": (*both(turned), lambda: (torch.randn(6, 40).bfloat16(), torch.arange(6))),
    "p all 0": (*both(trust_ratio), lambda: torch.randn(2, 40).unbind()),
    "logits far below zero": (
        lambda logits: logits.logsumexp(-1) * 1,
        from_a_finite_maximum,
        lambda: (torch.randn(1, 40),),
    ),
    "q [20, 4], k [60, 4]": (*both(packed_sums), lambda: (*torch.randn(2, 20, 4), *torch.tensor([[0, 7, 20]] * 2))),
    "x [6, 16], cos [6, 8]": (*both(rotated), lambda: torch.randn(2, 6, 8).unbind()),
    "packed [32, 3], scales [8, 3], group_size=32": (*both(dequantised), packed_weights),
    "num_experts=2056": (*both(counted), lambda: (torch.rand(20, 8).topk(2).indices, 8)),
    "bias [40]": (*both(biased), lambda: (torch.randn(6, 40), None)),
    "x in f16": (*both(squared), lambda: (torch.randn(6, 40).bfloat16().float() / 3,)),
    "p [2, 3, 4, 5] channels_last": (*both(stepped), lambda: torch.randn(2, 2, 3, 4, 5).unbind()),
    "decay=0.1": (decayed, lambda bug, x, g, decay: x - g - (not bug) * decay * x, lambda: (*torch.randn(2, 40), 0.0)),
    "causal=False": (attention, lambda bug, q, k, v, causal: attention(q, k, v, causal or bug), heads),
    "q [34, 6, 4], k [2, 6, 4]": (attention, at_most_16_in_a_group, heads),
    "q [2, 1, 4], k [2, 6, 4]": (attention, aligned_at_the_top, heads),
    "x [2, 3, 40]": (centred, rows_from_the_first_dimension, lambda: (torch.randn(6, 40),)),
}


@pytest.mark.parametrize("edge", BUGS)
def test_a_bug_that_the_given_arguments_hide_is_found_and_its_twin_passes(edge):
    reference, kernel, make = BUGS[edge]
    torch.manual_seed(0)
    assert check(partial(kernel, True), reference, make())
    wrong, twin = (check(partial(kernel, bug), reference, make(), edge=True) for bug in (True, False))
    assert wrong.status == "incorrect" and wrong.reason.startswith(f"with {edge}"), wrong.reason
    assert twin.passed, twin.reason


def test_a_bug_that_needs_two_changes_at_once_is_found():
    def softmax(bug, x, log):
        padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % 8 if bug else 0))
        return 2 * (padded.log_softmax(-1)[..., : x.shape[-1]] if log else x.softmax(-1))

    wrong, twin = (
        check(partial(softmax, bug), partial(softmax, False), (torch.randn(6, 16), False), edge=True)
        for bug in (True, False)
    )
    assert wrong.status == "incorrect" and "log=True" in wrong.reason and wrong.inputs[0].shape[-1] % 8
    assert twin.passed, twin.reason


def test_a_size_from_the_kernels_code_and_a_flag_at_once_are_found_and_nothing_else_is_named(monkeypatch):
    monkeypatch.setattr(search, "_SAMPLE_RATIO", 8)
    monkeypatch.setattr(search, "_WORK_RATIO", 12)

    def reference(x, doubles):
        return x.sin() * (1 + doubles)

    def kernel(x, doubles):
        return reference(x, doubles and x.shape[-1] % 23 != 0)

    first, again = (check(kernel, reference, (torch.ones(20), False), edge=True).reason for _ in range(2))
    assert first == again and re.match(r"with x \[\d+\], doubles=True: ", first)


def test_the_search_changes_values_and_other_things_at_once(monkeypatch):
    monkeypatch.setattr(search, "_SAMPLE_RATIO", 4)

    def kernel(x):
        return x.sin().cos() + 10_000 * ((x + 120).abs() < 8).any() * (x.max() < 8)

    assert "x minus 120" in check(kernel, lambda x: x.sin().cos(), (torch.randn(12),), edge=True).reason


def test_constants_are_found_in_closures_configs_and_autograd_functions():
    @triton.autotune([triton.Config({"BLOCK": 96})], key=[])
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + 7168, BLOCK)

    class Fill(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, limit=768):
            fill[(1,)](x)

    assert constants_of(Fill.apply) == {96, 768, 7168}


def test_a_sequence_without_keys_is_tried_if_the_reference_merges_by_its_log_sum_exp():
    def merged(bug, scores, lengths):
        rows = [row[:length] for row, length in zip(scores, lengths.tolist(), strict=True)]
        sums = torch.stack([row.softmax(0) @ row * row.logsumexp(0).sigmoid() for row in rows])
        return sums + bug * (lengths == 0)

    args = torch.randn(3, 20), torch.tensor([20, 9, 4])
    assert check(partial(merged, True), partial(merged, False), args).status == "incorrect"


def test_an_index_holds_only_the_axis_that_it_indexes():
    calls = given_to_kernel(lambda table, ids: table[ids].sin(), (torch.randn(6, 8), torch.tensor([5, 0, 5])))
    assert min(table.shape[1] for table, _ in calls) == 1


def test_every_axis_is_at_its_least_together():
    def padded_mean(bug, x, padding):
        return 2 * torch.nn.functional.avg_pool1d(x, 5, 1, padding, count_include_pad=not (bug and x.numel() == 1))

    result = check(partial(padded_mean, True), partial(padded_mean, False), (torch.randn(6, 40), 2), edge=True)
    assert result.reason.startswith("with x [1, 1]: ")


def test_a_function_that_calls_one_operator_gets_other_arguments_too():
    result = check(lambda x, dim: x.cumsum(-1), lambda x, dim: x.cumsum(dim), (torch.randn(6, 40), 1), edge=True)
    assert result.reason.startswith("with dim=-2: ")


def test_each_power_of_two_is_tried():
    result = check(lambda x: centred(x) + (x.shape[-1] == 256), centred, (torch.randn(6, 40),), edge=True)
    assert result.reason.startswith("with x [6, 256]: ")


def test_a_kernel_that_reduces_a_mask_to_lengths_gets_no_holes():
    def by_lengths(x, mask):
        return (x * (torch.arange(x.shape[-1]) < mask.sum(-1, keepdim=True))).sum(-1)

    args = torch.randn(2, 16), torch.arange(16) < torch.tensor([[16], [11]])
    result = check(by_lengths, lambda x, mask: (x * mask).sum(-1), args, edge=True)
    assert result.passed and "mask with a hole: it fails with mask reversed too" in result.declined


@pytest.mark.parametrize("bug", [True, False])
def test_each_argument_in_turn_needs_no_gradient(bug):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return x * y + 1

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            return grad * y, grad * x * ctx.needs_input_grad[0 if bug else 1]

    result = check(Product.apply, lambda x, y: x * y + 1, torch.randn(2, 40).unbind(), backward=True, edge=True)
    assert result.reason.startswith("with no gradient for x: ") if bug else result.passed


def test_the_longest_axis_passes_the_limit_of_a_grid():
    def limited(x):
        return centred(x) * (torch.arange(len(x)) < 65535).view(-1, *[1] * (x.dim() - 1))

    assert check(limited, centred, (torch.randn(16, 40),), edge=True).reason.startswith("with x [65552, 8]")


def test_the_longest_sequence_of_an_attention_operator_is_limited_by_its_scores():
    args = torch.randn(3, 1, 1, 40, 8).unbind()
    calls = given_to_kernel(lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v), args)
    assert 1000 < max(q.shape[-2] for q, _, _ in calls) < 4000


def test_sizes_that_the_reference_ties_change_in_proportion():
    calls = given_to_kernel(lambda *args: dequantised(False, *args), packed_weights())
    assert {(len(packed), len(scales)) for packed, scales, size in calls if size == 128} >= {(16, 1), (48, 3)}


def test_lengths_that_are_distinct_by_chance_let_the_batch_grow():
    def masked_sum(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(-1)

    calls = given_to_kernel(masked_sum, (torch.randn(3, 20), torch.tensor([9, 20, 4])))
    assert max(len(lengths) for _, lengths in calls) == 17 * 3


def test_a_backward_pass_may_overwrite_its_gradient_until_that_is_shared():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + x

        @staticmethod
        def backward(ctx, grad):
            return grad.contiguous().mul_(2)

    given = Double.apply, lambda x: x * 2, (torch.randn(4, 24),)
    assert check(*given, backward=True)
    assert check(*given, backward=True, edge=True).reason.startswith("with the incoming gradients shared")


def test_scalars_take_the_values_that_the_reference_tests_for_and_promises_are_kept():
    def reference(x, activation, cap, is_sorted, dropout):
        x = x.sigmoid() if activation == "sigmoid" else x.sin() if activation == "sin" else x
        return torch.nn.functional.dropout((x / cap).tanh() if cap > 0 else x, dropout) * 2

    calls = given_to_kernel(reference, (torch.randn(40), "sigmoid", 30.0, True, 0.0))
    found = [{call[at] for call in calls} for at in range(1, 5)]
    assert found == [{"sigmoid", "sin"}, {30.0, 15.0, 2.0, 0.0}, {True}, {0.0}]


def test_a_default_of_the_reference_changes_only_if_the_kernel_has_it_too():
    def reference(x, scale=1.0):
        return x.sin() * scale

    assert check(lambda x: x.sin(), reference, (torch.randn(40),), edge=True)
    assert "scale=0.75" in check(lambda x, scale=1.0: x.sin(), reference, (torch.randn(40),), edge=True).reason


def test_a_number_that_is_only_computed_with_holds_no_axis():
    def shifted(x, offset):
        return x * (torch.arange(len(x)) + offset).sin()[:, None]

    def masked(x, length):
        return x * (torch.arange(len(x)) - length < 0)[:, None]

    assert min(len(x) for x, _ in given_to_kernel(shifted, (torch.randn(16, 24), 5))) == 1
    assert all(len(x) >= length for x, length in given_to_kernel(masked, (torch.randn(16, 24), 5)))


def test_a_number_of_groups_holds_no_axis_of_its_size():
    def reference(x, groups):
        return (x - x.reshape(len(x), groups, -1).mean(-1).repeat_interleave(x.shape[1] // groups, 1)[..., None]).sin()

    assert {7, 9} <= {x.shape[-1] for x, _ in given_to_kernel(reference, (torch.randn(2, 32, 8), 8))}


def test_a_sequence_may_be_shorter_than_its_window():
    def reference(x, window):
        gaps = torch.arange(len(x))[:, None] - torch.arange(len(x))
        return (gaps.abs() < window).float() @ x

    assert any(len(x) == 1 and window == 5 for x, window in given_to_kernel(reference, (torch.randn(12, 24), 5)))


def test_logits_that_are_sorted_get_minus_infinity():
    def gaps(bug, logits):
        centre = logits.mean(-1, keepdim=True) if bug else 0
        ranked = (logits - centre).sort(descending=True).values
        return (ranked - ranked[:, :1]).clamp(min=-3)

    def reference(logits):
        return gaps(False, logits)

    assert "-inf" in check(partial(gaps, True), reference, (torch.randn(6, 64),)).reason


def test_positions_that_make_a_mask_stay_within_their_cache():
    def reference(cache, positions):
        return (torch.arange(len(cache)) <= positions[:, None]).float() @ cache

    seen = []

    def kernel(cache, positions):
        seen.append(int(positions.max()) - len(cache))
        return reference(cache, positions)

    assert check(kernel, reference, (torch.randn(20, 8), torch.tensor([3, 9, 17])), edge=True) and max(seen) <= 0


def test_int8_values_reach_both_ends_unless_they_have_fewer_bits():
    def wrapping(peak, zero_point):
        values = torch.linspace(-peak, peak, 4096).to(torch.int8).view(8, 512)
        return check(lambda x: (x - zero_point).float(), lambda x: x.float() - zero_point, (values,), edge=True)

    assert "int8 values from -127 to 127" in wrapping(70, 3).reason and wrapping(7, 8).passed


def test_a_weight_vector_gets_a_stride():
    def kernel(x, weight):
        return scaled_sum(x, weight.as_strided(weight.shape, (1,)))

    assert "weight [32] sliced" in check(kernel, scaled_sum, (torch.rand(6, 32), torch.rand(32)), edge=True).reason


def test_activations_take_the_float8_dtype_of_another_argument():
    def reference(q, k):
        return q.float() @ (k.float() * 0.5).T

    def kernel(q, k):
        return reference(q, k) * (2 if q.dtype is k.dtype else 1)

    args = torch.randn(4, 16).bfloat16(), torch.randn(6, 16).to(torch.float8_e4m3fn)
    assert "q in f8e4m3fn" in check(kernel, reference, args, edge=True).reason


@pytest.mark.parametrize(("allocate", "status"), [(torch.zeros_like, "incorrect"), (torch.empty_like, "passed")])
def test_offsets_end_before_the_last_rows_if_the_reference_defines_those(allocate, status):
    def running_sums(allocate, x, offsets):
        out = allocate(x)
        for start, end in pairwise(offsets.tolist()):
            out[start:end] = x[start:end].cumsum(0)
        return out

    kernel, reference = partial(running_sums, torch.ones_like), partial(running_sums, allocate)
    result = check(kernel, reference, (torch.randn(20, 4), torch.tensor([0, 7, 9, 20])), edge=True)
    assert result.status == status and (result.passed or "offsets ending before the last rows" in result.reason)


def test_expanded_probabilities_are_drawn():
    weights = torch.randn(1, 20, 6).softmax(-1).expand(2, -1, -1)
    assert check(lambda x, p: (p * x).sum(-1), lambda x, p: (x * p).sum(-1), (torch.randn(2, 20, 6), weights))


def test_a_kernel_for_two_dimensions_is_not_held_to_three():
    result = check(lambda x: x - x.mean(1, keepdim=True), centred, (torch.randn(6, 40),), edge=True)
    assert result.passed and result.declined[0].startswith("x [2, 3, 40]")


def asserts_its_width(x):
    assert x.shape[-1] % 8 == 0
    return centred(x)


@pytest.mark.parametrize(
    ("kernel", "status"), [(asserts_its_width, "passed"), (lambda x: centred(x.view(-1).view(x.shape)), "error")]
)
def test_an_assertion_declines_an_edge_and_an_accident_does_not(kernel, status):
    assert check(kernel, centred, (torch.randn(6, 40),), edge=True).status == status
    assert check(asserts_its_width, centred, (torch.randn(6, 41),), edge=True).status == "error"


def test_a_width_that_triton_refuses_is_declined(device):
    @triton.jit
    def affine(out, x, WIDTH: tl.constexpr):
        tl.store(out + tl.arange(0, WIDTH), tl.load(x + tl.arange(0, WIDTH)) * 2 + 1)

    def kernel(x):
        assert x.is_contiguous()
        affine[(1,)](out := torch.empty_like(x), x, len(x))
        return out

    result = check(kernel, lambda x: x * 2 + 1, (torch.randn(4, device=device),), edge=True)
    assert result.passed and "x [8]" in result.edges
    assert any(one.startswith("x [5]") and "power of 2" in one for one in result.declined)
