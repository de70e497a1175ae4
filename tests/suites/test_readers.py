import bz2
import contextlib
import csv
import io
import json
import lzma
import random
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import UserError, notation, suites
from orchestrator.config import OperatorsConfig, SuiteConfig
from orchestrator.notation import Symbol, TensorSpec
from orchestrator.suites import readers
from orchestrator.suites.formats.child import ChildParser

ROWS = [
    ("aten.relu.default", "Zoo/café", "((T([2, 3], f16),), {})", 1234),
    ("aten._to_copy.default", "Zoo/two", "((T([4], f32, stride=(2,)),), {'dtype': f16, 'device': 'cuda'})", 1),
    ("aten.add.Tensor", "Zoo/two", "((T([4], f16), -1), {})", 3),
]
HEADERS = ("operator name", "used in model", "args", "count")
WANTED = sorted((notation.case_id(op, notation.parse(args)), op, (model,), n) for op, model, args, n in ROWS)
RECORDS = [dict(zip(("op_name", "model", "args", "count"), row, strict=True)) for row in ROWS]


def load(path, **options):
    return suites.load(SuiteConfig("file", str(path), **options), OperatorsConfig()).cases


def essence(cases):
    return sorted((case.id, case.op, case.models, case.calls) for case in cases)


def table(rows=(HEADERS, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def arrow(new_writer, table=None, **options):
    table, sink = pa.table(FRAME) if table is None else table, io.BytesIO()
    with new_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


def retyped(kind):
    return pa.table({name: pa.array(FRAME[name].tolist(), kind if name != "count" else None) for name in FRAME})


CLEAN = table()
FRAME = pd.DataFrame(RECORDS)
LABELS = json.dumps({"info": {"features": {"model": {"names": ["Zoo/two", "Zoo/café"], "_type": "ClassLabel"}}}})
SAVED = {
    "BOM and CRLF": table(lineterminator="\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": table(delimiter="\t").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "semicolons": "sep=;\n" + table(delimiter=";"),
    "a title and empty rows": 'My "ops, v2\n,,,\n' + CLEAN.replace("\n", "\n\n,,,\n"),
    "stray spaces": table([[f" {cell}\u00a0" for cell in row] for row in (HEADERS, *ROWS)]),
    "other headers": table([("Count", "ARGS", "In_Models", "Op Name", "notes"), *((*row[::-1], "x") for row in ROWS)]),
    "other names": CLEAN.replace("aten.relu.default", "torch.ops.aten.relu").replace("aten.add", "aten::add"),
    "short names": CLEAN.replace("aten.", "").replace(".default", ""),
    "typography": CLEAN.replace("'cuda'", "\u2018cuda\u2019").replace("-1", "\u22121"),
    "formatted counts": CLEAN.replace("1234", '"1,234"').replace(",3\n", ",3.0\n"),
    "two files joined": table([HEADERS, ROWS[0], HEADERS, *ROWS[1:]]),
    "joined, with other columns": table([HEADERS, ROWS[0]])
    + table([HEADERS[::-1], ROWS[1][::-1]])
    + table([(HEADERS[3], *HEADERS[:3]), (ROWS[2][3], *ROWS[2][:3])], delimiter=";"),
    "Markdown": "\n".join(f"| {' | '.join(map(str, row))} |" for row in (HEADERS, ["---"] * 4, *ROWS)),
    "JSON": json.dumps(RECORDS, indent=1),
    "JSON in an envelope": json.dumps({"features": [], "rows": [{"row_idx": 0, "row": row} for row in RECORDS]}),
    "JSON Lines": "\n\n".join(map(json.dumps, RECORDS)),
    **{f"pandas JSON, {by}": FRAME.to_json(orient=by) for by in ("columns", "index", "split", "table")},
    "JSON by columns": json.dumps(FRAME.to_dict("list")),
    "JSON for each model": "\n".join(
        json.dumps({"model": model, "rows": rows.drop(columns="model").to_dict("records")})
        for model, rows in FRAME.groupby("model")
    ),
    "Parquet": FRAME.to_parquet(),
    "Parquet, delta": FRAME.to_parquet(use_dictionary=False, column_encoding={"args": "DELTA_BYTE_ARRAY"}),
    "Parquet, lists": FRAME.assign(model=[[model] for model in FRAME.model]).to_parquet(row_group_size=2),
    "Parquet, bytes": retyped(pa.binary()).to_pandas().to_parquet(),
    "Arrow stream": arrow(pa.ipc.new_stream),
    "Arrow file, lz4": arrow(pa.ipc.new_file, compression="lz4"),
    "Arrow, views": arrow(pa.ipc.new_file, retyped(pa.string_view()), compression="zstd"),
    "Arrow, dictionaries": arrow(pa.ipc.new_stream, retyped(pa.dictionary(pa.int8(), pa.string()))),
    "Arrow, class labels": arrow(
        pa.ipc.new_stream,
        pa.table(FRAME.assign(model=[1, 0, 0])).replace_schema_metadata({"huggingface": LABELS}),
    ),
    "pasted": "Datasets:\noperator name\nstringclasses 180\n|---|\n"
    + "".join(f"{cell}\n|\n" for row in ROWS for cell in row)
    + "Subsets and Splits",
}


def write(folder, content, name="rows.txt"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_cases(tmp_path, form):
    assert essence(load(write(tmp_path, SAVED[form]))) == WANTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["ÄÖÜßéñ", "µ×²™°", "模型", "✓→😀", "€…€"])  # noqa: RUF001
def test_unicode_is_never_taken_for_windows_1252(tmp_path, name, encoding):
    text = f"{name}\n" + table([HEADERS, ("relu", name, ROWS[0][2], 1)])
    assert load(write(tmp_path, text.encode(encoding)))[0].models == (name,)


def test_joined_files_of_two_encodings_are_refused_and_never_garbled(tmp_path):
    joined = CLEAN.encode() + table([("relu", "Zoo/naïve", ROWS[0][2], 1)]).encode("cp1252")
    with pytest.raises(UserError, match="line 2: it mixes UTF-8"):
        load(write(tmp_path, joined))


def test_a_windows_file_gets_no_warning(tmp_path, caplog):
    assert load(write(tmp_path, SAVED["Windows-1252"]))[0].models == ("Zoo/café",)
    assert not caplog.text


def test_the_nearest_partition_folder_wins_and_its_value_stays_text(tmp_path):
    write(tmp_path, FRAME.drop(columns="model").to_csv(), "model=outer/day=1/model=007/0.csv")
    assert [case.models for case in load(tmp_path)] == [("007",)] * 3


@pytest.mark.parametrize("kind", ["parquet", "csv", "arrow"])
@pytest.mark.parametrize("by", [["model"], ["op_name", "model", "count"]])
def test_a_partitioned_dataset_has_the_columns_that_its_folders_name(tmp_path, kind, by):
    ds.write_dataset(pa.table(FRAME), tmp_path, format=kind, partitioning=by, partitioning_flavor="hive")
    (tmp_path / "_SUCCESS").touch()
    assert essence(load(tmp_path)) == essence(load(tmp_path / "**")) == WANTED
    assert [case.models for case in load(tmp_path / "**/model=Zoo%2Fcaf*")] == [("Zoo/café",)]


def test_partitions_with_no_value_or_no_rows_add_no_model(tmp_path):
    write(tmp_path, FRAME.drop(columns="model").to_parquet(), "model=__HIVE_DEFAULT_PARTITION__/0.parquet")
    write(tmp_path, FRAME[:0].to_parquet(), "model=empty/0.parquet")
    assert [case.models for case in load(tmp_path)] == [()] * 3


def test_a_folder_that_datasets_saved_counts_each_row_once(tmp_path):
    for name in ("data-00000-of-00001.arrow", "data-00000-of-00002.arrow", "cache-1f.arrow"):
        write(tmp_path, SAVED["Arrow stream"], f"train/{name}")
    write(tmp_path, '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}', "train/state.json")
    write(tmp_path, '{"citation": ""}', "train/dataset_info.json")
    write(tmp_path, '{"splits": ["train"]}', "dataset_dict.json")
    assert essence(load(tmp_path)) == WANTED


def test_operator_logs_are_read_from_a_folder_or_a_glob_and_named_after_their_files(tmp_path):
    log = f"Operator: aten.relu.default\ncnt: 2, {ROWS[0][2]}\n"
    for name in ("timm_train/a_training.txt", "b.log", ".hidden/c.txt", "README.md"):
        write(tmp_path, log, name)
    assert [(case.models, case.calls) for case in load(tmp_path)] == [(("TIMM/a", "b"), 4)]
    assert [case.models for case in load(tmp_path / "**/a*.txt")] == [("TIMM/a",)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("relu", "rleu"),
            "rows.txt, line 2: PyTorch has no operator aten.rleu.default. Did you mean aten.relu",
        ),
        (CLEAN.replace("aten.relu", "atn.relu"), "Did you mean aten.relu.default"),
        (CLEAN.replace("add.Tensor", "add"), "line 4: PyTorch has no operator aten.add.default. It needs one of"),
        ("title\n\n" + CLEAN.replace("[4], f16", "[4], f61"), "line 6: character"),
        (CLEAN.replace("1234", "1.000"), "line 2: the count 1.000 could be 1 or 1000"),
        (CLEAN.replace("1234", "-2"), "line 2: the count '-2'"),
        (CLEAN.replace('"', ""), "line 2: it has 8 cells under 4 headers"),
        (CLEAN + "Total,,,1238\n", "line 5: the args is missing"),
        (CLEAN.replace("count", "op"), "both 'operator name' and 'op'"),
        (CLEAN.replace("args", "shapes"), "no header names"),
        (CLEAN.splitlines()[0], "holds no rows"),
        ("", "it is empty"),
        (b"PK\x03\x04...", "Excel"),
        *((pa.compress(CLEAN.encode(), codec, asbytes=True), "unpack it") for codec in ("gzip", "zstd", "lz4")),
        *((codec.compress(CLEAN.encode()), "unpack it") for codec in (bz2, lzma)),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        *((SAVED[form] * 2, "files joined") for form in ("Parquet", "Arrow stream", "Arrow file, lz4")),
        (CLEAN.encode() + CLEAN.encode("utf-16"), "line 5: it is not text"),
        (CLEAN.encode("utf-16-le"), "UTF-16 with a byte order mark"),
        (CLEAN.encode().replace(b"Zoo/c", b"Zo\xf6/c"), "line 2: it mixes UTF-8"),
        (CLEAN.encode().replace(b"Zoo/c", b"Zo\x81/c"), "it is not text in UTF-8"),
        (table(ROWS) + CLEAN, "line 1: this row has no header"),
        ('{"op": ["relu", "neg"], "args": ["((), {})"]}', "do not have the same rows"),
        ('{"op": "relu", "models": []}', "it needs"),
        (FRAME.to_json(orient="values"), "record 1: a record must be an object"),
        (FRAME.assign(model=[{"name": "a"}] * 3).to_parquet(), "its column 'model' is struct"),
        (SAVED["Arrow stream"][:-20], "damaged Arrow"),
        (SAVED["Parquet"][:-20], "damaged Parquet"),
        (SAVED["JSON Lines"][:-5], "line 5: it is not valid JSON"),
        ('[{"op": "relu", "args": [1]}]', "record 1: the args is not text"),
        ("[" * 100_000, "nests too deeply"),
        (CLEAN + 'relu,m,"' + "x" * 500_000, "line 5"),
        ("Operator: aten.relu.default\ncnt: 1, ((), {})\ncnt 2", "line 3: expected"),
        ("aten.relu.default\nm\n((), {})\naten.neg.default\nm", "line 4: aten.neg.default has no arguments"),
        ("op,args\naten.from_file,\"(('/etc/passwd',), {})\"", "not allowed: it touches files"),
        ("op,args\naten.save,\"((T([1], f32), 'made'), {})\"", "not allowed"),
        ('op,args\nprim.Print.default,"((), {})"', "not allowed"),
        ('op,args\ndebugprims.load_tensor,"((), {})"', "not allowed"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, content, message):
    with pytest.raises(UserError) as error:
        load(write(tmp_path, content))
    assert message in str(error.value)


def test_every_bad_row_is_counted_and_an_unknown_operator_can_be_excluded(tmp_path):
    with pytest.raises(UserError, match="and 4 more"):
        load(write(tmp_path, CLEAN + "relu,m,oops,1\n" * 9))
    path = str(write(tmp_path, CLEAN.replace("relu", "removed")))
    assert len(suites.load(SuiteConfig("file", path), OperatorsConfig(exclude=["removed"])).cases) == 2


@pytest.mark.xdist_group("corpus")
def test_the_traces_and_the_corpus_agree_and_so_do_the_pasted_pages_and_the_sample(corpus, corpus_cases):
    folder = Path(corpus).parent
    if not (folder / "traces").is_dir():
        pytest.skip("the corpus has no traces beside it")
    rows = essence(corpus_cases)
    assert (len(rows), essence(load(folder / "traces"))) == (18_208, rows)
    assert essence(load(folder / "pasted")) == essence(suites.load(SuiteConfig(), OperatorsConfig()).cases)


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.integers(0, 50), max_size=4)))
    stride = draw(st.none() | st.tuples(*[st.integers(0, 999)] * len(shape)))
    return TensorSpec(shape, draw(st.sampled_from(list(notation.DTYPES))), stride, draw(st.integers(0, 3)))


# Any that UTF-8 can hold. For its own `text`, Hypothesis would first spend seconds on tables of Unicode.
CHARACTERS = st.one_of(st.integers(0, 127), st.integers(128, 0xD7FF), st.integers(0xE000, 0x10FFFF)).map(chr)
TEXT = st.lists(CHARACTERS).map("".join)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63),
    st.floats(allow_nan=False),
    TEXT.filter(lambda text: text not in notation.DTYPES),
    st.sampled_from([Symbol("bf16"), Symbol("channels_last")]),
    tensors(),
)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=4), max_leaves=8)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(VALUES, max_size=4), st.dictionaries(TEXT, VALUES, max_size=3))
def test_whatever_is_spelled_is_read_back(positional, keywords):
    assert notation.parse(notation.spell((positional, keywords))) == (positional, keywords)


def test_a_footer_whose_statistics_contradict_its_schema_is_refused(tmp_path):
    optional, required = b"\x25\x02\x18\x04args", b"\x25\x00\x18\x04args"
    with pytest.raises(UserError, match="damaged Parquet"):
        load(write(tmp_path, SAVED["Parquet"].replace(optional, required)))


@pytest.fixture
def one_child(monkeypatch):
    """Every suite is parsed by the same child while that lives, since starting one takes far longer than a file."""
    with contextlib.closing(ChildParser()) as child:
        monkeypatch.setattr(readers, "ChildParser", lambda: SimpleNamespace(records=child.records, close=lambda: None))
        yield


@pytest.mark.parametrize("form", SAVED)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, one_child, form):
    chance = random.Random(form)
    original = write(tmp_path, SAVED[form]).read_bytes()
    refused = 0
    for _ in range(40):
        data = bytearray(original)
        at = chance.randrange(len(data))
        data[at : at + chance.randrange(3)] = chance.choice([b"", b'"', b"\n", b",", b"\0", b"(", b"[", b"\xff", b"-"])
        try:
            assert load(write(tmp_path, bytes(data)))
        except UserError:
            refused += 1
    assert refused
