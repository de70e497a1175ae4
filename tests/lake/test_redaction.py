"""No secret reaches the lake, and nothing else is altered on the way."""

import json

import pyarrow as pa
import pytest

from harness.lakes import Synthetic, cases
from orchestrator.errors import UserError
from orchestrator.lake import schema
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import (
    lost_a_secret,
    redact,
    redact_data,
    redact_setting,
    redact_table,
    require_secrets,
)
from orchestrator.lake.store import Store

URL, STORED = "https://ci:hunter2@git.example/x.git", "https://***@git.example/x.git"


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        (URL, STORED),
        (f"clone of '{URL}' failed; write to me@example.org", f"clone of '{STORED}' failed; write to me@example.org"),
        (f"[{URL},{URL}]", f"[{STORED},{STORED}]"),
        (f"[http://a,{URL}]", f"[http://a,{STORED}]"),
        (f"['{URL}@v1','a@b']", f"['{STORED}@v1','a@b']"),
        ("s3://KEY:a/b+c@bucket/lake", "s3://***@bucket/lake"),
        ("postgres://me@corp.example:p@ss@db:5432/x", "postgres://***@db:5432/x"),
        ("s3://KEY:12/b@bucket/lake", "s3://***@bucket/lake"),
        ("nats://token@queue", "nats://***@queue"),
        ("{'Authorization': 'Bearer a.b', 'api_key': 'c d'}", "{'Authorization': 'Bearer ***', 'api_key': '***'}"),
        ("redis://:12345@cache", "redis://***@cache"),
        ("amqp://u:p#s?w'd@[::1]:5672", "amqp://***@[::1]:5672"),
        ("git+https://ghp_abc@git.example:8443/x@main", "git+https://***@git.example:8443/x@main"),
        ("https://h/x?a=1&token=abc&b=2", "https://h/x?a=1&token=***&b=2"),
        ("https://h/x?X-Amz-Signature=abc", "https://h/x?X-Amz-Signature=***"),
        ("connect(user='me', password='a b')", "connect(user='me', password='***')"),
    ],
)
def test_a_secret_leaves_a_mark_and_the_rest_stays(text, stored):
    assert (redact(text), redact(stored)) == (stored, stored)
    assert lost_a_secret("backend.url", stored)


@pytest.mark.parametrize(
    "text",
    [
        "file:///data/me@corp/l",
        "https://git.example/x.git@main",
        "http://host:8080/@scope/package",
        "http://[::1]:80/a@b",
        "hf://datasets/owner/name@revision",
        "ssh://git@git.example/x.git",
        "docker://ubuntu:22.04@sha256:abc",
        "http://host:80 is down, says me@example.org",
        "latest@branch:main",
        "pad_token=0 max_tokens=5",
        "a***b",
    ],
)
def test_what_only_looks_like_a_secret_is_left_alone(text):
    assert redact(text) == text
    assert not lost_a_secret("backend.url", text)


def filled(field):
    kind = field.type
    if field.name in ("config", "environment"):
        return json.dumps({"backend": {"mirrors": [{"url": URL}], "api_key": "hunter2", "n": 1}})
    if pa.types.is_map(kind):
        return {URL: URL, "db_password": "hunter2"} if kind.item_type == pa.string() else {URL: 1}
    return {pa.string(): URL, pa.list_(pa.string()): ["a", URL]}.get(kind)


@pytest.mark.parametrize("table", schema.SCHEMAS)
def test_every_text_of_every_table_is_covered(table):
    rows = schema.build(table, [{}, {field.name: filled(field) for field in schema.SCHEMAS[table]}])
    stored = redact_table(rows)
    assert "hunter2" not in str(stored.to_pylist())
    assert str(stored.to_pylist()).count(STORED) == str(rows.to_pylist()).count(URL) > 0


def test_a_written_run_holds_no_secret(tmp_path):
    failure = {"status": "error", "reason": f"OSError: {URL}", "printed": "GITHUB_TOKEN=hunter2"}
    command = [f"tags.repo={URL}", "+backend.api_key=hunter2 hunter2"]
    Synthetic(tmp_path).add(cases(1), lambda row: failure, tags={"repo": URL, "token": "12"}, command=command)
    reader = Reader(Store(str(tmp_path)))
    run, (row,) = reader.find("latest"), reader.read("measurements").to_pylist()
    assert (run.tags, run.command) == (
        {"repo": STORED, "token": "***"},
        [f"tags.repo={STORED}", "+backend.api_key=***"],
    )
    assert (row["reason"], row["printed"]) == (f"OSError: {STORED}", "GITHUB_TOKEN=***")


def test_a_setting_that_is_named_like_a_secret_is_one():
    given = {"hf_token": "abc", "password": 1234, "use_auth_token": True, "api_key": None, "key": "k", "urls": [URL]}
    stored = redact_setting("backend", given)
    assert stored == given | {"hf_token": "***", "password": "***", "urls": [STORED]}
    assert [key for key in stored if lost_a_secret(f"backend.{key}", stored[key])] == ["hf_token", "password", "urls"]
    require_secrets("r1", given, "")
    with pytest.raises(UserError, match=r"secret in backend\.hf_token, backend\.password, backend\.urls,"):
        require_secrets("r1", stored, "")


@pytest.mark.parametrize("value", ["aten.relu.default", "c0123456789abcdef", "T([64, 1000], f16)", "passed", "reflect"])
def test_no_variable_changes_what_identifies_a_case(value, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", value)
    args = "((T([64, 1000], f16), 'reflect'), {'token': 'x', 'key': T([2]), 'pad_token': 3, 'secret': T([2])})"
    row = {"case_id": "c0123456789abcdef", "op": "aten.relu.default", "args": args, "status": "passed"}
    table = schema.build("measurements", [row])
    assert (redact_table(table), redact_data([row])) == (table, [row])


@pytest.mark.parametrize(("value", "in_environment"), [("madeUp0secret", True), ("hf_" + "a1" * 17, False)])
def test_a_secret_under_an_ordinary_name_is_removed_and_missed(value, in_environment, monkeypatch):
    if in_environment:
        monkeypatch.setenv("MY_TOKEN", value)
    setting, args = redact_setting("backend.login", f"me/{value}"), redact_data({"args": f"(('{value}',), {{}})"})
    monkeypatch.delenv("MY_TOKEN", raising=False)
    assert value not in setting + args["args"]
    assert lost_a_secret("backend.login", setting) and lost_a_secret("", args["args"])


def test_a_lake_is_shown_by_a_uri_that_opens_it(tmp_path):
    uri = f"file://{tmp_path}/me@corp/l"
    assert Store(uri).shown == uri
