"""Secrets leave text before it is cut, and honest text stays as it is. Every secret here is made up."""

import base64
import json
from urllib.parse import quote, quote_plus

import pytest

from orchestrator.actors import flight_recorder
from orchestrator.engine.checking import tracebacks
from orchestrator.errors import describe
from orchestrator.redaction import may_hold_a_secret, redact, redact_structured, shorten

SECRET = "Zq8vXw3kLp0madeUp7Rt"


@pytest.mark.parametrize("secret", ["x", "hunter2", SECRET, "p@ss/w+rd=&#1"])
@pytest.mark.parametrize(
    "form",
    [
        *("GITHUB_TOKEN=%s", "export CI_JOB_TOKEN='%s'; make", "CI_JOB_TOKEN: %s", "tags.token=%s", "token = %s"),
        *("password: %s", "Password:%s\nuser: me", "PGPASSWORD=%s psql", "DB_PASS=%s", "MYSQL_PWD=%s", "GH_PAT=%s"),
        *('{"token": "%s"}', '{"accessToken":"%s","n":1}', '{\\"token\\": \\"%s\\"}', "{'client_secret': b'%s'}"),
        *("--token %s --fast", "--api-key=%s", "['login', '--password', '%s']", "[('HF_TOKEN', '%s')]"),
        *("os.environ['NPM_TOKEN'] = '%s'", "connect(password=%s, port=1)", "aws_secret_access_key = %s"),
        *("Authorization: Bearer %s", "authorization: %s", "X-Api-Key: %s", "PRIVATE-TOKEN: %s", "Cookie: a=b; id=%s"),
        *("AccountKey=%s", "SECRET_KEY_BASE=%s", "API_KEY_2=%s", ":passphrase => '%s'", "credentials=%s"),
        *("db_pass=%s", "--db-pass %s", "Server=db;Pwd=%s", 'password: str = "%s"', "secret = '''%s'''"),
    ],
)
def test_the_value_of_a_name_like_a_secrets_is_removed(form, secret):
    text, stored = form % secret, form.replace("a=b; id=", "") % "***"
    assert (redact(text), redact(stored)) == (stored, stored)
    assert may_hold_a_secret(text.encode())


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("password: two words\nuser: me", "password: ***\nuser: me"),
        ('{"password": "a\\"b", "n": 1}', '{"password": "***", "n": 1}'),
        ("{'api_keys': ['one', 'two'], 'n': 1}", "{'api_keys': [***], 'n': 1}"),
        (f"OPENAI_KEY={SECRET} python", "OPENAI_KEY=*** python"),
        ("sent Basic dXNlcjpodW50ZXIyMQ== twice", "sent Basic *** twice"),
        (f"invalid token: {SECRET}", "invalid token: ***"),
        (f"sent Bearer {SECRET} twice", "sent Bearer *** twice"),
        (f"401 for {'ghp_' + 'a1' * 18}.", "401 for ***."),
        ("-----BEGIN RSA PRIVATE KEY-----\nab\ncd\n-----END RSA", "-----BEGIN RSA PRIVATE KEY-----***-----END RSA"),
        ("-----BEGIN PRIVATE KEY-----\\nab\\ncd", "-----BEGIN PRIVATE KEY-----***"),
    ],
)
def test_other_forms_of_secret_are_removed(text, stored):
    assert (redact(text), redact(stored)) == (stored, stored)
    assert may_hold_a_secret(text.encode())


@pytest.mark.parametrize(
    "text",
    [
        *("max_tokens=128", "num_tokens: 5", "key=T([2,4])", "token=T([2, 4], i64)", "{'token': 3}", "sort key: name"),
        *("unexpected token: x", "error: expected ';' before '}' token", "Unexpected token: '<'", "eos_token='</s>'"),
        *("token = tokens[i]", "token = pid // n", "token: tl.constexpr", "password: str", "password=None"),
        *(
            "if token == 3:",
            "Token::Kind",
            "TOKENIZERS_PARALLELISM=false",
            "PWD=/home/me",
            "first pass: 3",
            "token_id=7",
        ),
        *(
            "--token --help",
            "--max-tokens 5",
            "the token is wrong",
            "signature: (x, y)",
            "signature=*fp32",
            "per_token=1",
        ),
        *("password = os.environ['PW']", "token=tensor([1, 2])", "token: [1, 2]", "('token', 'other')", "compat=1"),
        *("n_token=128", "ms/token: 1.25", "first_pass=1", "SORT_KEY=name", "cache_key=0123456789abcdef"),
        *("Basic Optimisations", "password: str = None", "token: ['a', 'b']"),
    ],
)
def test_honest_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "name", ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "db_password", "STRIPE_KEY", "SECRET_ONE", "TOKEN", "SMTP_PASS"]
)
def test_a_secret_variables_value_is_removed_wherever_it_is(name, monkeypatch):
    text = f"no login with {SECRET}, nor x{SECRET}y"
    assert redact(text) == text
    monkeypatch.setenv(name, SECRET)
    assert redact(text) == "no login with ***, nor x***y"
    assert may_hold_a_secret(text.encode())


def in_base64(text):
    return base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    "spell", [str, quote, quote_plus, json.dumps, repr, in_base64, lambda text: repr(text.encode())]
)
@pytest.mark.parametrize("value", ['made up/"é"\\&+1', "first-line-0\nsecond-line-1\n"])
def test_it_is_removed_in_each_spelling(value, spell, monkeypatch):
    monkeypatch.setenv("MY_SECRET", value)
    assert redact(spell(value.strip())).lstrip("b").strip("'\"") == "***"


def test_a_line_of_a_value_and_the_password_of_a_url_are_secrets_too(monkeypatch):
    monkeypatch.setenv("DEPLOY_KEY", "first-line-0\nsecond-line-1")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:hunter%402@db/x")
    monkeypatch.setenv("STORAGE", "AccountName=me;AccountKey=made0up1key==;Suffix=net")
    assert redact("second-line-1, hunter@2 and made0up1key==") == "***, *** and ***"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("USE_TOKEN", value) for value in ("1", "true", "false", "enabled", "")),
        *(("TOKENIZERS_PARALLELISM", "parallel"), ("MAX_TOKENS", "1048576"), ("SORT_KEY", "speedup")),
        *(
            ("HF_TOKEN_PATH", "some/where"),
            ("MAX_TOKEN_LEN", "131072"),
            ("PWD", "some/where"),
            ("APP_CREDENTIALS", __file__),
            ("PAD_TOKEN", "<|pad|>"),
        ),
    ],
)
def test_a_trivial_value_or_an_ordinary_variable_is_no_secret(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact(f"it is {value} here") == f"it is {value} here"


def test_a_short_password_goes_as_a_whole_word_and_spoils_no_name(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "triton")
    assert redact("login with triton, not tritonbench") == "login with ***, not tritonbench"
    assert redact_structured("backend=triton") == "backend=triton"


def printed(text, tmp_path):
    (tmp_path / "printed").write_text(text)
    return flight_recorder._tail(tmp_path / "printed")


CUTTERS = {
    "describe": (lambda text, _: describe(ValueError(text)), 300),
    "traceback": (lambda text, _: tracebacks.formatted(ValueError(text)), 10_000),
    "printed": (printed, 4000),
}


@pytest.mark.parametrize("cutter", CUTTERS)
@pytest.mark.parametrize("form", ["HF_TOKEN=%s&", "https://ci:%s@host/", "variable%s"])
def test_no_cut_leaves_a_part_of_a_secret(form, cutter, tmp_path, monkeypatch):
    if form.startswith("variable"):
        monkeypatch.setenv("CI_JOB_TOKEN", SECRET)
    cut, kept = CUTTERS[cutter]
    pieces = [SECRET[at : at + 4] for at in range(len(SECRET) - 3)]
    for near in range(kept - 50, kept + 1, 3):
        for before, after in ((near, 3 * kept), (3 * kept, near)):
            stored = cut("-" * before + form % SECRET + "-" * after, tmp_path)
            assert not [piece for piece in pieces if piece in stored]


def test_a_cut_splits_no_word_that_another_process_may_know_as_a_secret():
    assert shorten(f"one {SECRET} two {SECRET} three", head=10, tail=10) == "one...three"
    assert shorten("a" * 50, head=3, tail=2) == "aaa...aa"
