import math

import pytest
import torch

from orchestrator.notation import DTYPES, NotationError, Symbol, TensorSpec, case_id, parse, spell


def identity(args, op="aten.add.Tensor"):
    return case_id(op, parse(args))


def test_every_kind_of_value_is_read():
    args = (
        "((T([2, 3], f16, stride=(1, 2)), [None, T([], i64)], -inf, -1, 1e-05, True, f32), {'layout': torch.strided})"
    )
    tensor, index = TensorSpec((2, 3), "f16", (1, 2)), TensorSpec((), "i64")
    assert parse(args) == (
        [tensor, [None, index], -math.inf, -1, 1e-5, True, Symbol("f32")],
        {"layout": Symbol("strided")},
    )


@pytest.mark.parametrize(
    ("op", "args", "golden"),
    [
        ("aten.relu.default", "((T([2, 3], f16),), {})", "c07159c0e462ada1d"),
        (
            "aten._log_softmax_backward_data.default",
            "((T([8192, 50265], f16), T([8192, 50265], f16), 1, f16), {})",
            "c1b138f5a9b6113be",
        ),
        (
            "aten._to_copy.default",
            "((T([5], f32, stride=(4,), offset=1), [1.0, -inf]), "
            "{'dtype': torch.bool, 'device': 'cuda', 'layout': torch.strided})",
            "c18add656fc07f878",
        ),
    ],
)
def test_case_ids_never_change(op, args, golden):
    assert identity(args, op) == golden


@pytest.mark.parametrize(
    "spelling",
    [
        "((T([2,3],f16,stride=(1,2)),),{'dtype':f32,'device':'cpu'})",
        "((T([2, 3], 'f16', [1, 2]),), {'device': torch.device('cpu'), 'dtype': torch.float32})",
        "((T((2, 3), th.float16, stride=[1, 2]),), {'device': \"torch.device('cpu')\", 'dtype': 'f32'})",
        "  \"((T([2, 3], torch.half, (1, 2)),), {'device': 'cpu', 'dtype': torch.float})\" ",
    ],
)
def test_spellings_of_one_case_share_an_id(spelling):
    assert spell(parse(spelling)) == "((T([2, 3], f16, stride=(1, 2)),), {'device': 'cpu', 'dtype': f32})"


@pytest.mark.parametrize("short", DTYPES)
def test_each_dtype_is_pytorchs_by_either_name(short):
    name, itemsize = DTYPES[short]
    assert getattr(torch, name).itemsize == itemsize
    spellings = f"T([2], {short}), T([2], '{short}'), T([2], torch.{name}), T([2], '{name}'), torch.{name}"
    assert parse(f"(({spellings}), {{}})")[0] == [*[TensorSpec((2,), short)] * 4, Symbol(short)]


def test_a_string_that_looks_like_a_newer_dtype_stays_a_string_and_keeps_its_id():
    assert spell(parse("(('f8e5m2', f8e5m2), {})")) == "(('f8e5m2', f8e5m2), {})"


@pytest.mark.parametrize(
    ("printed", "plain"),
    [
        ("torch.Size([2]), T(torch.Size([2, 3]), f16), torch.Size([])", "[2], T([2, 3], f16), []"),
        ("float('-inf'), -float('inf'), float('nan'), float(1)", "-inf, -inf, nan, 1.0"),
        ("math.inf, -torch.inf, np.nan, -Infinity, NaN, +1", "inf, -inf, nan, -inf, nan, 1"),
        ("np.float64(1), np.float32(-inf), np.int64(-3), np.False_", "1.0, -inf, -3, False"),
        ("device(type='cuda', index=0), torch.device('cuda', 1), device(type='cpu')", "'cuda:0', 'cuda:1', 'cpu'"),
        ("1j, (-0-1j), -1j, (1.5-2j), 1+0j", "1j, -1j, -1j, (1.5-2j), (1+0j)"),
    ],
)
def test_values_are_read_as_python_numpy_and_pytorch_print_them(printed, plain):
    assert spell(parse(f"(({printed}), {{}})")) == spell(parse(f"(({plain}), {{}})")) == f"(({plain}), {{}})"


def test_equal_numbers_of_different_types_are_different_cases():
    assert len({identity(f"((T([2], f16), {value}), {{}})") for value in ("1", "1.0", "True")}) == 3


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("((open('made', 'w'),), {})", "not a tensor"),
        ("((T([2], f16).sum(),), {})", "not a tensor"),
        ("((2**2**40,), {})", "not a tensor"),
        ("((T([2], f17),), {})", "not a tensor, dtype, list or literal: f17"),
        ("((float('many'), ), {})", "not a tensor"),
        ("((np.load('made'), ), {})", "not a tensor"),
        ("((" + "-" * 100 + "1,), {})", "nest"),
        ("((T([-2], f16),), {})", "none negative"),
        ("((T([2, 2], f16, stride=(1,)),), {})", "for each dimension"),
        ("((T([2]),), {})", "T(shape, dtype)"),
        ("((T([2], f16),", "do not parse"),
        ("(T([2], f16),)", "must have the form"),
        ("((), {'a': 1, 'a': 2})", "distinct"),
        ("((T([2097152, 1048576], f16),), {})", "2^40"),
        ("((" + "[" * 30 + "]" * 30 + ",), {})", "nest"),
        ("((" + "1, " * 100_000 + "), {})", "the limit is 200,000"),
    ],
    ids=lambda text: text[:30],
)
def test_anything_else_is_refused_with_its_cause_and_never_run(args, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NotationError) as error:
        parse(args)
    assert cause in str(error.value)
    assert not list(tmp_path.iterdir())
