"""Each kind of value catches the careless formulas that it is there for, and lets the sound ones pass."""

import math

import pytest
import torch
import torch.nn.functional as F

import orchestrator
from harness import formulas, mutants
from harness.formulas import CARELESS, SOUND
from harness.helpers import case, measure
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.inputs.rounds import first_round, later_rounds
from orchestrator.operators.recipes import norm
from orchestrator.operators.recipes.attention import _backward_formula, _forward_formula

aten = torch.ops.aten
CPU = torch.device("cpu")
DTYPES = ["f16", "bf16", "f32", "f64"]
OFFSET = "(on values far from zero with a small spread)"
LOGITS = "(on logits past the range of an f32 exponential)"
IRRELEVANT = "(with NaN in inputs that must not reach the result)"

# In these arguments, @ stands for the dtype.
X, C, Q = "T([24, 33], @)", "T([6], @)", "T([2, 2, 48, 32], @)"
IMAGES = "T([8, 6, 15, 15], @)"
CENTRING = {
    "native_layer_norm.default": "T([16, 768], @), [768], T([768], @), T([768], @), 1e-05",
    "native_group_norm.default": f"{IMAGES}, {C}, {C}, 8, 6, 225, 2, 1e-05",
    "native_batch_norm.default": f"{IMAGES}, {C}, {C}, {C}, {C}, True, 0.1, 1e-05",
    "native_batch_norm_backward.default": f"{IMAGES}, {IMAGES}, {C}, {C}, {C}, {C}, {C}, True, 1e-05, {[True] * 3}",
    "var_mean.correction": "T([12, 900], @), [1]",
    "std.correction": "T([3000], @)",
}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu.default"
ATTENTION_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward.default"
MASKED = f"(({Q}, {Q}, {Q}), {{'attn_mask': T([48, 48], @), 'scale': 0.1}})"
GRADIENTS = f"{Q}, {Q}, {Q}, {Q}, {Q}, T([2, 2, 48], f32), 0.0, True"
BAGS = "T([30, 8], @), T([40], i64), T([6], i64), False"


def overload(op):
    packet, name = op.split(".")
    return getattr(getattr(aten, packet), name)


def run(op, args, dtype, kernel, device="cpu"):
    return measure(op, args.replace("@", dtype), kernel, device)


def assert_caught(row, cause):
    assert row.status == "incorrect", row.reason
    assert cause in row.reason


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", CENTRING)
def test_a_variance_that_cancels_is_caught(op, dtype):
    assert_caught(run(op, CENTRING[op], dtype, CARELESS[overload(op)]["cancellation: mean of squares"]), OFFSET)


SOUND_CASES = [
    *CENTRING.items(),
    ("native_layer_norm.default", "T([300, 3], @), [3], None, None, 1e-12"),
    ("native_batch_norm.default", f"{IMAGES}, {C}, {C}, {C}, {C}, False, 0.1, 1e-05"),
    ("_softmax.default", f"{X}, 1, False"),
    ("_softmax.default", "T([3000, 5], @), 0, False"),
    (ATTENTION, f"{Q}, {Q}, {Q}"),
    (ATTENTION, f"{Q}, {Q}, {Q}, 0.0, True"),
    (ATTENTION, MASKED),
    (ATTENTION_BACKWARD, GRADIENTS),
    ("mm.default", "T([9, 700], @), T([700, 12], @)"),
    *((f"{op}.default", X) for op in ("sigmoid", "silu", "tanh")),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_whose_maximum_starts_from_a_finite_stand_in_is_caught(dtype):
    def kernel(*args):
        return formulas.flash_attention(*args, start=-1e4)

    assert_caught(run(ATTENTION, f"{Q}, {Q}, {Q}", dtype, kernel), LOGITS)


def test_attention_that_divides_by_zero_on_a_fully_masked_row_is_caught(monkeypatch):
    monkeypatch.setattr(formulas, "_zero_where_masked", lambda out, logits: out)
    assert_caught(run(ATTENTION, MASKED, "f32", formulas.attention), "got nan, expected 0")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "args"), SOUND_CASES)
def test_sound_formulas_pass(op, args, dtype):
    args = args.replace("f32", "f64") if dtype == "f64" else args
    rows = {name: run(op, args, dtype, kernel) for name, kernel in SOUND[overload(op)].items()}
    assert {name: row.reason for name, row in rows.items() if row.status != "passed"} == {}
    assert rows


EVERY_FAMILY = {
    "mul.Tensor": f"{X}, {X}",
    "div.Tensor": f"{X}, {X}",
    "rsqrt.default": X,
    "relu.default": X,
    "gelu.default": X,
    "silu_backward.default": f"{X}, {X}",
    "ge.Scalar": f"{X}, 0",
    "cat.default": f"[{X}, {X}]",
    "embedding.default": f"{X}, T([50], i64)",
    "index_add.default": f"{X}, 0, T([24], i64), {X}",
    "addmm.default": f"T([33], @), {X}, T([33, 33], @)",
    "convolution.default": f"{IMAGES}, T([6, 6, 3, 3], @), {C}, [1, 1], [0, 0], [1, 1], False, [0, 0], 1",
    "sum.dim_IntList": f"{X}, [1]",
    "amax.default": f"{X}, [1]",
    "avg_pool2d.default": f"{IMAGES}, [3, 3]",
    "native_layer_norm.default": CENTRING["native_layer_norm.default"],
    "_log_softmax_backward_data.default": f"{X}, {X}, 1, @",
    "mse_loss.default": f"{X}, {X}",
    ATTENTION: f"{Q}, {Q}, {Q}",
    "hypot.default": f"{X}, {X}",  # It has no rule.
}


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64"])
@pytest.mark.parametrize("op", EVERY_FAMILY)
def test_a_kernel_with_a_narrower_types_range_is_caught_at_both_ends(op, dtype):
    large, small = (
        run(op, EVERY_FAMILY[op], dtype, mutants.with_inputs(overload(op), set(), change))
        for change in (mutants.saturated, mutants.flushed)
    )
    if op != "ge.Scalar":  # A large value keeps its sign.
        assert_caught(large, "(on huge values)")
    if op != "hypot.default":  # One tensor at a time is tiny, and the other hides it.
        assert small.status == "incorrect"


def test_log_softmax_is_judged_closely_on_huge_logits_and_has_a_masked_row_too():
    def finite_start(x, dim, _):
        shifted = x - x.amax(dim, keepdim=True).clamp(min=-1e30)
        return shifted - shifted.exp().sum(dim, keepdim=True).log()

    def one_subtraction(x, dim, _):
        top = x.amax(dim, keepdim=True)
        return x - (top + (x - top).exp().sum(dim, keepdim=True).log())

    for kernel in (mutants.with_inputs(aten._log_softmax.default, set(), mutants.saturated), finite_start):
        assert_caught(run("_log_softmax.default", f"{X}, 1, False", "f32", kernel), "(on huge values)")
    assert run("_log_softmax.default", f"{X}, 1, False", "f32", one_subtraction).reason is None


def test_rounding_through_a_64_bit_integer_is_caught():
    def kernel(x):
        return torch.where(x.isfinite(), x.long().to(x.dtype), x)

    assert_caught(run("trunc.default", X, "f32", kernel), "(on huge values)")


CARELESS_CASES = [
    ("_softmax.default", "T([24, 3000], f32), 1, False", "overflow: one maximum for all rows", "wrong"),
    ("_softmax.default", "T([24, 33], bf16), 1, False", "range: the maximum starts at -1e30", "(on huge values)"),
    ("_softmax.default", "T([24, 33], f16), 1, False", "range: subnormal probabilities flushed", "nearly equal"),
    *(
        (ATTENTION, f"{Q}, {Q}, {Q}".replace("@", dtype), name, LOGITS if "overflow" in name else "the log-sum-exp")
        for name in CARELESS[formulas.ATTENTION]
        for dtype in DTYPES[:3]
    ),
    (ATTENTION_BACKWARD, GRADIENTS, "overflow: a quotient of exponentials", LOGITS),
    *(
        (f"{op}.default", "T([9], f16)", "overflow: a quotient of exponentials", "nan")
        for op in ("sigmoid", "silu", "tanh")
    ),
    ("hardswish.default", X, "range: a product in the input's type", "(on huge values)"),
    ("sum.default", X, "range: infinity becomes NaN", "(on infinite values)"),
    ("norm.ScalarOpt_dim", f"{X}, 2, [1]", "range: an epsilon", "(on zeros)"),
    *(
        (op, args, "irrelevant input read: multiplied by 0", cause)
        for op, args, cause in [
            ("addmm.default", f"((T([33], @), {X}, T([33, 33], @)), {{'beta': 0}})", IRRELEVANT),
            ("nll_loss_forward.default", f"{X}, T([24], i64), None, 1, -100", IRRELEVANT),
            ("embedding_dense_backward.default", "T([24, 33], f32), T([24], i64), 9, 3, False", IRRELEVANT),
            ("where.self", f"T([24, 1], b8), {X}, T([33], @)", "got nan"),
            ("threshold_backward.default", f"{X}, {X}, 0", "got nan"),
            ("tril.default", X, "got nan"),
            ("fill_.Scalar", f"{X}, 2", IRRELEVANT),
            ("zero_.default", X, IRRELEVANT),
            ("zeros_like.default", X, IRRELEVANT),
            ("copy_.default", f"{X}, {X}", "got nan"),
        ]
    ),
    ("_embedding_bag.default", f"{BAGS}, 0", "saved output: no offset2bag", "(offset2bag)"),
]


@pytest.mark.parametrize(("op", "args", "name", "cause"), CARELESS_CASES)
def test_a_careless_formula_is_caught_for_its_cause(op, args, name, cause):
    assert_caught(run(op, args, "f16", CARELESS[overload(op)][name]), cause)


def test_a_running_maximum_that_cannot_stay_infinite_is_caught():
    def kernel(*args, **kwargs):
        return formulas.flash_attention(*args, **kwargs, start=-math.inf)

    assert_caught(run(ATTENTION, MASKED, "f16", kernel), LOGITS)


def test_running_statistics_must_not_reach_the_output_in_training(device):
    def kernel(x, weight, bias, mean, *rest):
        unused = 0 * mean.view(-1, 1, 1)
        out, *saved = aten.native_batch_norm(x, weight, bias, mean, *rest)
        return out + unused, *saved

    op = "native_batch_norm.default"
    assert_caught(run(op, CENTRING[op], "f16", kernel, device), IRRELEVANT)


@pytest.mark.parametrize(("length", "status"), [(0, "passed"), (6, "incorrect"), (1, "incorrect")])
def test_statistics_in_eval_mode_are_empty_or_right_where_the_backward_reads_them(length, status, device, monkeypatch):
    def kernel(x, *rest):
        return aten.native_batch_norm(x, *rest)[0], x.new_zeros(length), x.new_ones(length)

    monkeypatch.setattr(norm, "_backward_reads_statistics", lambda call: True)  # As on a GPU.
    op, args = "native_batch_norm.default", f"{IMAGES}, {C}, {C}, {C}, {C}, False, 0.1, 1e-05"
    assert run(op, args, "f32", kernel, device).status == status
    assert run(op, args, "f32", SOUND[overload(op)]["another formula: two_pass"], device).reason is None


def test_a_function_that_is_one_operator_gets_that_operators_rounds():
    result = orchestrator.check(
        lambda *args: formulas.addmm_scaling_bias(*args, beta=0),
        lambda *args: torch.addmm(*args, beta=0),
        "T([5], f32), T([4, 3], f32), T([3, 5], f32)",
    )
    assert_caught(result, IRRELEVANT)


def test_a_lone_target_is_ignored_too(device):
    def kernel(scores, target, weight, reduction, ignore):
        return aten.nll_loss_forward(scores, target.clamp(min=0), weight, reduction, ignore)

    row = run("nll_loss_forward.default", "T([1, 9], @), T([1], i64), None, 2, -100", "f32", kernel, device)
    assert_caught(row, IRRELEVANT)


def test_grid_coordinates_go_far_outside(device):
    def kernel(x, grid, *rest):
        return aten.grid_sampler_2d(x, grid.clamp(-1.2, 1.2), *rest)

    assert_caught(
        run("grid_sampler_2d.default", f"{IMAGES}, T([8, 4, 4, 2], @), 0, 2, False", "f32", kernel, device), "wrong"
    )


@pytest.mark.parametrize(
    ("mode", "position", "name"), [(1, 1, "offset2bag"), (1, 2, "bag_size"), (2, 3, "max_indices")]
)
def test_what_an_embedding_bags_backward_reads_is_compared(mode, position, name, device):
    kernel = formulas.embedding_bag_without(position)
    assert_caught(run("_embedding_bag.default", f"{BAGS}, {mode}", "f32", kernel, device), name)


@pytest.mark.parametrize("last_offset", [False, True])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_an_embedding_bag_written_bag_by_bag_passes(mode, last_offset, device):
    def kernel(table, indices, offsets, *_):
        bags = indices.tensor_split(offsets[1 : len(offsets) - last_offset].tolist())
        owners = torch.cat([torch.full_like(bag, at) for at, bag in enumerate(bags)])
        bags = [bag[bag != 3].flip(0) for bag in bags]
        reduce = [torch.sum, torch.mean, torch.amax][mode]
        out = [reduce(table[bag].float(), 0) if len(bag) else table.new_zeros(8) for bag in bags]
        winners = [bag[table[bag].argmax(0)] if len(bag) else bag.new_full([8], -1) for bag in bags]
        return torch.stack(out).to(table.dtype), owners, indices.new_tensor(list(map(len, bags))), torch.stack(winners)

    row = run("_embedding_bag.default", f"{BAGS}, {mode}, False, None, {last_offset}, 3", "f16", kernel, device)
    assert (row.status, row.reason) == ("passed", None)


@pytest.mark.parametrize(
    ("op", "args", "formula"),
    [
        (ATTENTION, MASKED, _forward_formula),
        (ATTENTION, f"T([2, 4, 20, 32], @), {Q}, {Q}, 0.0, True", _forward_formula),
        (ATTENTION_BACKWARD, GRADIENTS, _backward_formula),
    ],
)
def test_the_formula_that_stands_for_attention_in_a_wider_precision_is_eagers(op, args, formula):
    prepared = prepare(case(op, args.replace("@", "f32")), CPU)
    operands, first = Operands.allocate(prepared, CPU), first_round(0, op)
    for round in (first, later_rounds(prepared, 999, 0, op, first)[-1]):
        operands.fill(round)
        call = operands.bind()
        for got, wanted in zip(formula(call), call.run(call.op), strict=True):
            torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3 * wanted.abs().max())


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["flash", "efficient", "cudnn"])
def test_the_log_sum_exp_of_each_cuda_form_is_compared_without_its_padding(form):
    op = f"_scaled_dot_product_{form}_attention.default"
    args = ", ".join(["T([2, 2, 40, 64], @)"] * 3 + ([] if form == "flash" else ["None", "True"]))

    def kernel(q, k, v, *rest, factor=1.0):
        _, sums, *others = overload(op)(q, k, v, *rest)
        out, own = formulas.flash_attention(q, k, v)
        sums.fill_(math.nan).flatten(2)[..., :40] = own * factor
        return out, sums, *others

    assert run(op, args, "bf16", kernel, "cuda").reason is None
    assert_caught(run(op, args, "bf16", lambda *args: kernel(*args, factor=formulas.LOG2_E), "cuda"), "log-sum-exp")


def normalised_sum(x, residual, weight):
    return F.layer_norm(x.float() + residual.float(), weight.shape, weight.float()).to(x.dtype)


def attend(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def with_moments(moments):
    def kernel(x, residual, weight):
        return formulas.layer_norm(moments, x.float() + residual, weight.shape, weight, None, 1e-5)[0].to(x.dtype)

    return kernel


ROWS = "T([32, 768], @), T([32, 768], @), T([768], @)"
UNKNOWN_WRONG = {
    "cancels": (with_moments(formulas.mean_of_squares), normalised_sum, ROWS.replace("@", "f32"), OFFSET),
    "has f16's range": (
        lambda x: x.half().float().rad2deg().to(x.dtype),
        aten.rad2deg.default,
        "T([99], bf16)",
        "huge",
    ),
    "flushes": (lambda x: mutants.flushed(x).rad2deg(), aten.rad2deg.default, "T([99], bf16)", "tiny"),
    "overflows in logsumexp": (
        lambda x, dim: x.float().exp().sum(dim).log().half(),
        aten.logsumexp.default,
        "T([9, 20], f16), [1]",
        "large",
    ),
    "overflows in a loss": (
        lambda x, y: (x.float().exp().log1p() - x.float() * y).mean().half(),
        aten.binary_cross_entropy_with_logits.default,
        "T([99], f16), T([99], f16)",
        "large",
    ),
    "overflows in a softmax": (
        lambda x, dim: (x.float().exp() / x.float().exp().sum(dim, keepdim=True)).half(),
        aten.softmax.int,
        "T([9, 20], f16), 1",
        "huge",
    ),
}


@pytest.mark.parametrize("fault", UNKNOWN_WRONG)
def test_an_operator_with_no_rule_gets_the_general_kinds(fault):
    *arguments, cause = UNKNOWN_WRONG[fault]
    assert_caught(orchestrator.check(*arguments, device="cpu"), cause)


def refusing(x):
    if x.abs().max() > 80:
        raise ValueError("out of range")
    return x * 2 + x


def top_experts(x, last=False):
    weights, experts = (x.flip(-1) if last else x).float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    return weights[:, :2], (x.shape[-1] - 1 - experts if last else experts)[:, :2]


UNKNOWN_SOUND = {
    "welford": (with_moments(formulas.welford), normalised_sum, ROWS),
    "two passes": (with_moments(formulas.two_pass), normalised_sum, ROWS),
    "flash attention": (lambda *args: formulas.flash_attention(*args)[0], attend, f"{Q}, {Q}, {Q}"),
    "is finite where the reference overflows": (
        lambda x: F.softplus(x / 4),
        lambda x: (x.float() / 4).exp().log1p().to(x.dtype),
        X,
    ),
    "turns by large angles": (
        lambda x: (x.double() / 3).cos().to(x.dtype),
        lambda x: (x.float() / 3).cos().to(x.dtype),
        X,
    ),
    "has a tanh that is coarse near zero": (
        lambda x: (2 * (2 * x.double()).sigmoid() - 1).mul(3).to(x.dtype),
        lambda x: x.tanh() * 3,
        X,
    ),
    "takes values that the reference refuses": (lambda x: x * 3, refusing, X),
}


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("kind", UNKNOWN_SOUND)
def test_the_general_kinds_reject_no_sound_kernel(kind, dtype):
    kernel, reference, args = UNKNOWN_SOUND[kind]
    result = orchestrator.check(kernel, reference, args.replace("@", dtype), device="cpu")
    assert (result.status, result.reason) == ("passed", None)


def test_ties_that_only_the_general_kinds_make_may_be_broken_either_way():
    assert (
        orchestrator.check(lambda x: top_experts(x, last=True), top_experts, "T([50, 8], f32)", device="cpu").reason
        is None
    )
