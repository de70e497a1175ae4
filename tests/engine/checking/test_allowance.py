"""What a fused kernel may do otherwise than its reference: round as low precision does, break ties, and quantise."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import orchestrator


def causal(scores):
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)


def attention(q, k, v):
    return causal(q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def attention_in_f32(q, k, v):
    return attention(q.float(), k.float(), v.float()).to(q.dtype)


def builtin_attention_in_f32(q, k, v):
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True).to(q.dtype)


class Flash(torch.autograd.Function):
    """FlashAttention's arithmetic: rounded factors, f32 sums, and a backward pass that starts from the saved output."""

    @staticmethod
    def scores(q, k, kind):
        scale = q.shape[-1] ** -0.5 * (1.02 if kind == "scale" else 1)
        if kind == "scaled_query":
            return causal((q * (1.44 * scale)).float() @ k.float().mT / 1.44)
        scores = q.float() @ k.float().mT * scale
        if kind == "dropped_key":
            scores[..., -1, -1] = -torch.inf
        return causal(scores.roll(1, -2)).roll(-1, -2).nan_to_num(neginf=-1e30) if kind == "mask" else causal(scores)

    @staticmethod
    def forward(ctx, kind, q, k, v):
        scores, total = Flash.scores(q, k, kind), 0
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        for block, values in zip(weights.to(q.dtype).split(16, -1), v.split(16, -2), strict=True):
            total = total + block.float() @ values.float()
            total = total.to(q.dtype).float() if kind == "accumulator" else total
        out = total / weights.sum(-1, keepdim=True)
        out[..., -1, :] *= 1.04 if kind == "last_row" else 1
        out, ctx.kind = out.to(q.dtype), kind
        ctx.save_for_backward(q, k, v, out, scores.logsumexp(-1, keepdim=True))
        return out

    @staticmethod
    def backward(ctx, grad):
        (q, k, v, out, lse), grad, half = ctx.saved_tensors, grad.float(), grad.dtype
        weights = (Flash.scores(q, k, ctx.kind) - (lse.to(half) if ctx.kind == "rounded_lse" else lse)).exp()
        slopes = (weights * (grad @ v.float().mT - (grad * out).sum(-1, keepdim=True))).to(half).float()
        dq, dk = (one * q.shape[-1] ** -0.5 for one in (slopes @ k.float(), slopes.mT @ q.float()))
        dk[..., -1, :] *= ctx.kind != "last_key"
        return None, dq.to(half), dk.to(half), (weights.to(half).float().mT @ grad).to(half)


def check_flash(kind, reference, dtype="bf16", tokens=128, **settings):
    return orchestrator.check(
        partial(Flash.apply, kind), reference, f"T([1, 2, {tokens}, 64], {dtype})," * 3, **settings
    )


@pytest.mark.parametrize(
    ("kind", "reference", "dtype"),
    [
        ("plain", attention_in_f32, "bf16"),
        ("plain", attention, "f16"),
        ("plain", builtin_attention_in_f32, "f16"),
        ("scaled_query", attention_in_f32, "bf16"),
    ],
)
def test_flash_attention_passes_in_both_directions(kind, reference, dtype, device):
    result = check_flash(kind, reference, dtype, backward=True, device=device)
    assert (result.reason, "weak" in result.flags) == (None, False)


@pytest.mark.parametrize("kind", ["scale", "dropped_key", "mask", "last_row", "accumulator"])
@pytest.mark.parametrize("reference", [attention, attention_in_f32])
def test_a_small_fault_in_attention_fails(kind, reference, device):
    assert check_flash(kind, reference, tokens=384, device=device).status == "incorrect"


def test_logits_may_be_rounded_before_their_bias_if_the_reference_rounds_them_after():
    def reference(x, v, w):
        return (F.linear(F.gelu(x + v), w, v) / 16).softmax(-1)

    def kernel(x, v, w):
        logits = F.gelu(x.float() + v).half() @ w.T
        return ((logits.float() + v) / 16).softmax(-1).half()

    args = "T([256, 512], f16), T([512], f16), T([512, 512], f16)"
    orchestrator.check(kernel, reference, args, seed=0, backward=True, device="cpu").raise_for_status()


@pytest.mark.parametrize("seed", [0, 6, 36])
def test_a_lone_sum_that_cancels_may_err_as_eager_usually_does(seed):
    def reference(x, y):
        return ((y - x * (x * y).mean() / x.square().mean()) * x).sum()

    def kernel(x, y, bias=0.0):
        x, y = x.flip(0), y.flip(0)
        return ((y - x * (x * y).mean() / x.square().mean()) * x).cumsum(0)[-1] + bias * x.norm() * y.norm()

    args = "T([4096], f32), T([4096], f32)"
    orchestrator.check(kernel, reference, args, seed=seed, device="cpu").raise_for_status()
    assert not orchestrator.check(partial(kernel, bias=1e-5), reference, args, seed=seed, device="cpu")


def blocked_attention(rounded, blocks, q, k, v):
    """Online softmax over `blocks` of keys. `rounded` says what else than the probabilities is kept in q's type."""

    def kept(name, values):
        return values.to(q.dtype).float() if name in rounded else values

    scores = causal(q.float() @ k.float().mT * q.shape[-1] ** -0.5)
    top, weight, total = scores[..., :1], 0, 0
    for block, values in zip(scores.tensor_split(blocks, -1), v.tensor_split(blocks, -2), strict=True):
        earlier, top = top, top.maximum(block.amax(-1, keepdim=True))
        weights, decay = (block - top).exp(), (earlier - top).exp()
        part, share = weights.to(q.dtype).float() @ values.float(), weights.sum(-1, keepdim=True)
        part = kept("partial outputs", part / share.clamp(min=1e-30)) * share if "outputs" in rounded else part
        total, weight = kept("accumulator", total * decay + kept("partial sums", part)), weight * decay + share
    return (total / kept("denominator", weight)).to(q.dtype)


@pytest.mark.parametrize(
    ("reference", "dtype", "blocks"),
    [
        (attention, "bf16", 4),
        (attention_in_f32, "f16", 4),
        (builtin_attention_in_f32, "bf16", 4),
        (attention_in_f32, "bf16", 8),
        (attention, "f16", 15),
    ],
)
def test_attention_whose_accumulator_is_rounded_a_few_times_fails(reference, dtype, blocks, device):
    kernel, args = partial(blocked_attention, "accumulator", blocks), f"T([1, 2, 256, 64], {dtype})," * 3
    assert orchestrator.check(kernel, reference, args, device=device).status == "incorrect"
    orchestrator.check(kernel, reference, args, device=device, tolerance="2x").raise_for_status()


@pytest.mark.parametrize("reference", [attention, builtin_attention_in_f32])
@pytest.mark.parametrize(
    ("rounded", "blocks", "dtype"),
    [("partial outputs", 2, "bf16"), ("partial sums", 8, "f16"), ("partial sums, denominator", 1, "bf16")],
)
def test_split_k_attention_may_round_its_partial_results(reference, rounded, blocks, dtype, device):
    kernel, args = partial(blocked_attention, rounded, blocks), f"T([1, 2, 256, 64], {dtype})," * 3
    orchestrator.check(kernel, reference, args, device=device).raise_for_status()


def test_a_backward_pass_may_add_the_gradients_of_grouped_heads_in_half_precision(device):
    def grouped(attend, q, k, v):
        return torch.cat([attend(head, k, v) for head in q.split(1, 1)], 1)

    def reference(q, k, v):
        return attention(q.float(), k.float(), v.float()).to(q.dtype)

    args = "T([1, 8, 128, 64], bf16)," + "T([1, 1, 128, 64], bf16)," * 2
    kernel = partial(grouped, partial(Flash.apply, "plain"))
    orchestrator.check(kernel, reference, args, backward=True, device=device).raise_for_status()


LONG_SUMS = {
    "product": (lambda x, y: x.float() @ y.float().T, "T([128, 528], bf16)," * 2),
    "sum": (lambda x, y: (x.float() + y.float()).sum(-1), "T([8192, 132], bf16)," * 2),
}


@pytest.mark.parametrize("name", LONG_SUMS)
@pytest.mark.parametrize(("accumulator", "status"), [(torch.float32, "passed"), (torch.bfloat16, "incorrect")])
def test_a_long_sum_may_round_its_parts_but_not_its_running_total(name, accumulator, status):
    part_of, args = LONG_SUMS[name]

    def kernel(x, y):
        total = torch.zeros((), dtype=accumulator)
        for blocks in zip(x.chunk(6, -1), y.chunk(6, -1), strict=True):
            total = (total.float() + part_of(*blocks).bfloat16().float()).to(accumulator)
        return total.bfloat16()

    assert orchestrator.check(kernel, lambda x, y: part_of(x, y).bfloat16(), args, device="cpu").status == status


@pytest.mark.parametrize("kind", ["rounded_lse", "last_key"])
def test_a_fault_in_attentions_backward_pass_fails(kind):
    assert "the gradient of" in check_flash(kind, attention_in_f32, backward=True).reason


def test_a_product_of_exact_factors_in_f32_is_allowed_no_half_precision():
    def logits(x, weight):
        return (x.float() @ weight.float().T).softmax(-1)

    args = "T([64, 32], bf16), T([16, 32], bf16)"
    assert not orchestrator.check(lambda x, weight: (x @ weight.T).float().softmax(-1), logits, args)


def decaying_state(q, k, v):
    state, outputs = 0, []
    for query, key, value in zip(q.float(), k.float(), v.float(), strict=True):
        state = state * 0.9 + key[:, None] * value
        outputs.append((query[:, None] * state).sum(0))
    return torch.stack(outputs).to(q.dtype), state


def test_a_recurrence_may_be_computed_with_matrix_products():
    def chunked(decay, q, k, v):
        age = torch.arange(len(q))[:, None] - torch.arange(len(q))
        scores = (q.float() @ k.float().T * decay**age).tril().to(q.dtype)
        return scores @ v, (k * decay ** age[-1, :, None]).to(k.dtype).float().T @ v.float()

    args = "T([32, 32], bf16)," * 3
    orchestrator.check(partial(chunked, 0.9), decaying_state, args).raise_for_status()
    assert not orchestrator.check(partial(chunked, 0.895), decaying_state, args)


ORDERS = {
    "lowest": lambda count: torch.arange(count),
    "highest": lambda count: torch.arange(count).flip(0),
    "by_lanes": lambda count: torch.arange(count).view(-1, 4).T.flatten(),
}


def best(scores, k, order):
    order = ORDERS[order](scores.shape[-1]).to(scores.device)
    return order[scores[:, order].argsort(stable=True, descending=True)[:, :k]]


def route(logits):
    weights, experts = logits.float().softmax(-1).topk(8)
    return weights / weights.sum(-1, keepdim=True), experts.int()


@pytest.mark.parametrize("order", ORDERS)
def test_a_router_may_break_ties_in_any_order(order, device):
    def kernel(logits):
        experts = best(logits, 8, order)
        return logits.float().gather(1, experts).softmax(-1), experts.int()

    orchestrator.check(kernel, route, "T([128, 128], bf16)", device=device).raise_for_status()


def test_a_router_that_repeats_an_expert_among_ties_fails():
    def kernel(logits):
        top = logits.topk(8).values
        return top.float().softmax(-1), (logits[:, None] == top[..., None]).byte().argmax(-1).int()

    assert "output 1" in orchestrator.check(kernel, route, "T([128, 128], bf16)").reason


def tokens_by_expert(chosen, experts):
    return F.one_hot(chosen, experts).sum((0, 1))


SUMMARIES = {
    "counts": tokens_by_expert,
    "offsets": lambda chosen, experts: tokens_by_expert(chosen, experts).cumsum(0).int(),
    "padded": lambda chosen, experts: (tokens_by_expert(chosen, experts) + 3) // 4 * 4,
    "by_rank": lambda chosen, experts: F.one_hot(chosen // 4, experts // 4).amax(1).sum(0),
    "by_sequence": lambda chosen, experts: F.one_hot(chosen.view(4, -1), experts).sum(1),
    "load": lambda chosen, experts: tokens_by_expert(chosen, experts) / len(chosen),
}
ROUTERS = {
    "by_lanes": lambda logits: best(logits, 2, "by_lanes"),
    "by_row": lambda logits: torch.cat([best(rows, 2, at) for rows, at in zip(logits.chunk(3), ORDERS, strict=True)]),
}


def check_counts(summary, router, logits="T([2048, 32], bf16)", spoil=lambda counts: counts, **settings):
    def kernel(logits):
        return spoil(SUMMARIES[summary](router(logits), logits.shape[1]))

    def reference(logits):
        return SUMMARIES[summary](logits.topk(2).indices, logits.shape[1])

    return orchestrator.check(kernel, reference, logits, **settings)


@pytest.mark.parametrize("summary", SUMMARIES)
@pytest.mark.parametrize("router", ROUTERS)
def test_counts_of_tokens_may_follow_any_way_of_breaking_ties(summary, router, device):
    check_counts(summary, ROUTERS[router], device=device).raise_for_status()


@pytest.mark.parametrize("seed", range(4))
def test_counts_of_tokens_may_follow_ties_among_groups_of_experts(seed):
    def count(choose, logits):
        scores = logits.float().sigmoid()
        groups = scores.view(-1, 8, 8).amax(-1)
        kept = torch.zeros_like(groups).scatter(1, choose(groups, 3), 1).repeat_interleave(8, 1)
        return choose(scores * kept, 4).flatten().bincount(minlength=64)

    kernel, reference = partial(count, partial(best, order="by_lanes")), partial(count, lambda *a: torch.topk(*a)[1])
    orchestrator.check(kernel, reference, "T([1024, 64], bf16)", seed=seed, device="cpu").raise_for_status()


def test_counts_of_tokens_may_follow_scores_that_are_rounded_otherwise(device):
    def count(choose, x, router):
        return tokens_by_expert(choose(x @ router.T), len(router))

    def kernel(x, router):
        return count(ROUTERS["by_lanes"], x.float(), router.float())

    reference = partial(count, lambda logits: logits.topk(2).indices)
    orchestrator.check(kernel, reference, "T([2048, 32], bf16), T([32, 32], bf16)", device=device).raise_for_status()


@pytest.mark.parametrize(
    ("summary", "router", "spoil"),
    [
        ("counts", lambda logits: ROUTERS["by_lanes"](logits)[:-1], torch.clone),
        ("offsets", lambda logits: ROUTERS["by_lanes"](logits)[:-1], torch.clone),
        ("counts", lambda logits: (logits >= logits.topk(2).values[:, -1:]).nonzero()[:, 1:], torch.clone),
        ("counts", lambda logits: best(logits.to(torch.float8_e4m3fn).float(), 2, "lowest"), torch.clone),
        ("counts", ROUTERS["by_lanes"], lambda counts: counts + (torch.arange(32) == 5)),
        ("counts", ROUTERS["by_lanes"], lambda counts: counts.roll(1)),
        ("padded", ROUTERS["by_lanes"], lambda counts: counts - (torch.arange(32) == 5).long()),
    ],
    ids=["last_token", "last_offset", "every_tie", "coarse_scores", "one_more", "shifted", "unaligned"],
)
def test_a_wrong_count_of_tokens_fails(summary, router, spoil):
    assert check_counts(summary, router, spoil=spoil, device="cpu").status == "incorrect"


def test_a_count_that_takes_a_worse_expert_for_one_token_fails():
    def router(logits):
        chosen = best(logits, 8, "by_lanes")
        chosen[-1, 1] = chosen[-1, -1]
        return chosen[:, :2]

    assert check_counts("counts", router, "T([256, 64], bf16)").status == "incorrect"


def test_tokens_that_are_sorted_by_expert_are_not_taken_for_counts():
    def tokens(logits):
        return logits.topk(2).indices.flatten().argsort() // 2

    def swapped(logits):
        order = tokens(logits)
        order[[100, 400]] = order[[400, 100]]
        return order

    assert orchestrator.check(swapped, tokens, "T([256, 4], f32)").status == "incorrect"


MIXTURE = "T([256, 32], bf16), T([16, 32], bf16), T([16, 32], bf16)"


def mixture(x, router, experts, choose=lambda logits: logits.topk(2).indices, dtype=None):
    logits = x.to(dtype) @ router.to(dtype).T / 8
    chosen = choose(logits)
    weights = logits.gather(1, chosen).float().softmax(-1)
    return (weights[..., None] * (x[:, None].float() * experts[chosen]).tanh()).sum(1).to(x.dtype)


@pytest.mark.parametrize(("order", "dtype"), [("lowest", None), ("by_lanes", None), ("highest", torch.float32)])
def test_a_layer_may_break_ties_that_its_output_does_not_show(order, dtype, device):
    kernel = partial(mixture, choose=partial(best, k=2, order=order), dtype=dtype)
    result = orchestrator.check(kernel, mixture, MIXTURE, device=device)
    assert (result.reason, "weak" in result.flags) == (None, False)


def test_a_layer_that_takes_a_worse_expert_for_one_token_fails():
    def choose(logits):
        chosen = best(logits, 3, "lowest")
        chosen[-1, 1] = chosen[-1, 2]
        return chosen[:, :2]

    assert not orchestrator.check(partial(mixture, choose=choose), mixture, MIXTURE)


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_kernel_that_keeps_every_tied_score_fails(dtype):
    def keep_best(logits):
        return torch.zeros_like(logits).scatter(1, logits.topk(8).indices, 1) * logits

    def by_threshold(logits):
        return logits * (logits >= logits.topk(8).values[:, -1:])

    assert not orchestrator.check(by_threshold, keep_best, f"T([128, 128], {dtype})")


def quantised_product(x, weight, kind, quantise=lambda x, scale: x / scale):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
    steps = quantise(x.float(), scale)
    steps = steps.round() if kind == "int8" else steps.to(torch.float8_e4m3fn).float()
    return steps @ weight.float().T * scale


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_quantisation_inside_a_function_may_be_a_step_off_only_at_the_edge_of_a_step(kind, device):
    def check(quantise):
        args = f"T([256, 256], bf16), T([32, 256], bf16), '{kind}'"
        return orchestrator.check(partial(quantised_product, quantise=quantise), quantised_product, args, device=device)

    check(lambda x, scale: x * (1 / scale)).raise_for_status()
    assert not check(lambda x, scale: (x / scale).trunc())


@pytest.mark.parametrize("count", [1 << 12, 1 << 14, 1 << 16])
def test_a_constant_in_place_of_a_loss_is_not_blamed_on_precision(count):
    def loss(x, y):
        return (x - y).square().mean()

    result = orchestrator.check(lambda x, y: torch.tensor(2.0), loss, f"T([{count}], f32)," * 2)
    assert result.status == "incorrect" and "match" not in result.reason


def test_a_product_that_is_rounded_once_is_not_called_an_accumulator():
    def normalised(x, weight):
        return F.layer_norm(x.float() @ weight.float(), [256]).to(x.dtype)

    result = orchestrator.check(
        lambda x, weight: F.layer_norm(x @ weight, [256]), normalised, "T([256, 256], bf16)," * 2
    )
    assert "rounded to bf16 before it is used" in result.reason


def test_a_backward_pass_may_start_from_the_rounded_output(device):
    def in_f32(x):
        return x.float().softmax(-1).to(x.dtype)

    orchestrator.check(
        lambda x: x.softmax(-1), in_f32, "T([256, 512], bf16)", backward=True, device=device
    ).raise_for_status()


def pairwise_sum(terms):
    """As `tl.sum` adds: each thread's elements in order, and then a tree."""
    terms = sum(terms.unflatten(-1, (-1, 4)).unbind(-1))
    while terms.shape[-1] > 1:
        terms = terms[..., ::2] + terms[..., 1::2]
    return terms


@pytest.mark.parametrize(
    ("row_sum", "dtype", "status"),
    [
        (lambda terms: terms.sum(-1, keepdim=True), "f16", "passed"),
        (pairwise_sum, "bf16", "passed"),
        (lambda terms: sum(terms.split(1, -1)), "bf16", "incorrect"),
    ],
    ids=["once", "pairwise", "in_order"],
)
def test_a_softmaxs_backward_pass_may_round_its_row_sum(row_sum, dtype, status):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.softmax(-1))
            return y

        @staticmethod
        def backward(ctx, grad):
            (y,) = ctx.saved_tensors
            return y * (grad - row_sum(grad * y))

    args = f"T([256, 512], {dtype})"
    for reference in (lambda x: x.softmax(-1), lambda x: x.float().softmax(-1).to(x.dtype)):
        assert orchestrator.check(Softmax.apply, reference, args, backward=True, seed=5).status == status


def test_a_kernel_is_not_held_to_the_noise_of_a_reference_in_f32():
    def cancelled(x, dtype=torch.float32):
        wide = x.to(dtype)
        return ((wide * 0.3 + 700) - 700 - wide * 0.3).to(x.dtype)

    result = orchestrator.check(partial(cancelled, dtype=torch.float64), cancelled, "T([64, 64], bf16)")
    assert (result.reason, "weak" in result.flags) == (None, True)


def test_a_state_that_is_never_written_is_not_blamed_on_a_narrow_range():
    def step(x, state):
        state.mul_(0.5).add_(x)
        return x + 1

    result = orchestrator.check(lambda x, state: x + 1, step, "T([8, 64], bf16)," * 2)
    assert result.status == "incorrect" and "narrowed" not in result.reason
