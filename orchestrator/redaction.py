"""Takes secrets out of text, and leaves a mark where each one was.

A secret is found by its value, if an environment variable that is named like a secret holds it, or by its context:
the name that it is assigned to, a URL's credentials, a private key's armour, or the prefix of a well-known token.
Text is redacted before it is shortened, since a cut can part a secret from what identifies it.
"""

import base64
import json
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus, unquote

MARK = "***"
# Where no context shows that a setting has lost a secret, it gets a name between two marks: `***HF_TOKEN***`.
NAMED_MARK = re.compile(r"\*\*\*\w+\*\*\*")

_KEY_KINDS = "api|secret|access|private|license|auth|account|signing|encryption|ssh|deploy|subscription|master"
_SERVICES = "db|database|user|admin|root|smtp|mail|ftp|proxy|mysql|pg|postgres|redis"
_AFTER_A_SERVICE = "|".join(f"(?<={name}[_-])" for name in _SERVICES.split("|"))
_SECRET_WORD = rf"""(?: pass(?:word|wd|phrase)s? | secrets? | credentials? | token | authorization | cookie
    | (?:{_KEY_KINDS})[_-]?keys? (?:_id|_base)? | (?<=[_;-])pwd | (?<=[_-])pat | (?=pass)(?:{_AFTER_A_SERVICE})pass
    | (?-i:(?<=[A-Z]_)(?:PASS|AUTH)) ) (?:_[0-9]+)?"""
_SECRET_NAME = re.compile(rf"(?ix) {_SECRET_WORD} \Z")
# In a language model or a parser, a token is no secret.
_TOKEN_KINDS = (
    "pad|eos|bos|unk|sep|cls|mask|special|start|end|stop|first|last|next|prev|previous|current|cur|per|n|num|max|min|"
    "input|output|image|video|audio|draft|expert|unexpected|expected|unknown|unrecognized|invalid|illegal|bad|stray"
)
_ORDINARY_TOKEN = re.compile(rf"(?i)(?<![a-z])(?:{_TOKEN_KINDS})[ _-]?token\Z")
_ASSIGNMENT = re.compile(
    rf"""(?ix) (?P<word> {_SECRET_WORD} | (?<=[?&])sig | (?<=[?&_])key | signature )
    (?P<operator> :\ str\ =\  | (?:\\*['"]\]?)? [ \t]* (?: => | =(?!=) | :(?!:) ) [ \t]* | \\*['"],\ ? | [ \t]+ )"""
)
_NAME_AT_END = re.compile(r"[\w.-]*\Z")
_QUOTED = re.compile(r"""b?('{3}|"{3}|\\*['"])((?:(?!\1)(?:\\.|[^\n]))*)""")
_QUOTED_LIST = re.compile(r"""\[()(?=\\*['"])([^\]\n]*)""")
_BARE = re.compile(r"""()((?:[^\s'"]|['"](?=\w))*[^\s'",;)\]}\\])""")
_IN_QUERY = re.compile(r"""()([^\s&'"]+)""")
_REST_OF_LINE = re.compile(r"""()([^\n'"]*[^\s'"])""")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|negotiate) +")
# What follows a name in source code, in a case's arguments or in a setting that is not set.
_NO_VALUE = re.compile(
    r"""(?x) (?i:none|null|true|false|str|int) (?![^\s,;)\]}]) | [{(\[] (?:[\s'"{(\[\])}]|T\(|\d+[,\])]) | \$\{
    | \[\*{3}\] | (?:T|tensor)\( | (?:os|self|torch|tl)\.\w"""
)
_EXPRESSION = re.compile(r"[A-Za-z_][\w.]*(?:[(\[]|\ (?:[-+*/%@&]|//)\ )")
_RANDOM_LOOKING = re.compile(r"(?=[^\d]*\d)[\w+/=.~-]{16,}")

# A password may hold `/`, as AWS's keys do. Digits before a `/` are a port, and an `@` in a path is no credential.
_USER_AND_PASSWORD = re.compile(
    r"""(?x) (?: (?<=s3://)[^\s/:]*: | (?<=://)(?<!file://)[^\s/:"\[]*:(?!//|\d{1,5}/) )
    (?:(?!://)[^\s@])* @ (?!sha256:) (?:[^\s/"',]*@)?"""
)
# A name with no password is usually a token. Under a few schemes, as in ssh://git@host, it is part of the address.
_NAMES_A_PLACE = "".join(f"(?<!{name}://)" for name in ("ssh", "sftp", "file", "abfs", "abfss", "wasb", "wasbs", "hf"))
_TOKEN_AS_USER = re.compile(rf"""(?<=://){_NAMES_A_PLACE}[^\s/:?#"',]+@(?!sha256:)""")
_PRIVATE_KEY = re.compile(r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----).+?(?=-----END |\Z)")
_KNOWN_TOKEN = re.compile(
    r"""(?x) \b (?: (?:gh[opsur]|hf)_[A-Za-z0-9]{30,}
    | (?:github_pat_|glpat-|xox[abprs]-|sk-(?=[\w-]{0,60}\d))[\w-]{20,}
    | A[KS]IA[A-Z0-9]{16}\b | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]* | (?<=Bearer\ )(?=[\w+/.~-]*\d)[\w+/=.~-]{8,}
    | (?<=Basic\ )(?=[\w+/]*[\d=])(?:[A-Za-z0-9+/]{4}){3,}(?:[\w+/]{2}==|[\w+/]{3}=)?(?![\w+/]) )"""
)
# Each pattern needs one of its signs in the text, and looking for those is far quicker than running the pattern.
_SIGNS = (
    "://|passw|passp|_pass|-pass|secret|credential|token|auth|cookie|key|pwd|_pat|-pat|sig|"
    "ghp_|gho_|ghs_|ghu_|ghr_|hf_|glpat-|xox|sk-|akia|asia|eyj|bearer|basic "
)
_ANY_SIGN = re.compile(_SIGNS)

_SECRET_VARIABLE = re.compile(rf"(?ix) {_SECRET_WORD} (?:s?\Z|_) | (?:\A|_) (?:pass|auth|webhook|webhook_url|dsn) \Z")
_ABOUT_A_SECRET = re.compile(
    r"""(?ix) (?: _(?:file|path|dir|name|type|user|username|mode|endpoint|ur[il]) | tokens
    | _(?:len|length|size|count|limit|budget|ttl|timeout) ) \Z"""
)
_PASSWORD_IN_URL = re.compile(r"://[^\s/:]*:([^\s/]+)@")
_SWITCH_VALUES = {"enabled", "disabled", "default", "required", "optional", "always"}
_MIN_LENGTH = 6  # A shorter value would match honest text everywhere.
_LONG = 12  # A shorter value counts only as a whole word.
_LONGEST_WORD = 200  # That a cut leaves out whole, and does not split.


def redact(text: str) -> str:
    """For free text: a message, a traceback, or what a kernel printed."""
    return _redact_by_context(_VARIABLES.remove(text, plain_words=True))


def redact_structured(text: str, named_marks: bool = False) -> str:
    """For text that may hold names, paths and commands, which a password such as `triton` must not spoil.

    It differs from `redact` in leaving a variable's value alone if that is a short word or number.
    """
    return _redact_by_context(_VARIABLES.remove(text, named=named_marks), named_marks)


def redact_variables(text: str) -> str:
    """Takes out only the values of the environment's secret variables, other than short words and numbers."""
    return _VARIABLES.remove(text)


def redact_urls(text: str) -> str:
    return _TOKEN_AS_USER.sub(f"{MARK}@", _USER_AND_PASSWORD.sub(f"{MARK}@", text)) if "://" in text else text


def shorten(text: str, head: int = 0, tail: int = 0, gap: str = "...") -> str:
    """Redacts the text, and then keeps at most its first `head` and its last `tail` characters.

    A cut splits no word, which could be a secret that only another process knows, and could then no longer find.
    """
    text = redact(text)
    if len(text) <= head + tail:
        return text
    start, end = text[: head + 1], text[len(text) - tail - 1 :]
    split_start, split_end = (len(re.split(r"\s", part, maxsplit=1)[0]) for part in (start[::-1], end))
    start = start[: len(start) - split_start] if 0 < split_start <= min(head, _LONGEST_WORD) else start[:-1]
    end = end[split_end:] if 0 < split_end <= min(tail, _LONGEST_WORD) else end[1:]
    return start.rstrip(" ") + gap + end.lstrip(" ")


def is_secret_name(name: str) -> bool:
    """Whether a setting or a parameter of this name holds a secret."""
    return bool(_SECRET_NAME.search(name)) and not _ORDINARY_TOKEN.search(name)


def may_hold_a_secret(data: bytes) -> bool:
    """A quick test of many texts at once. If it is false, no function here changes any of them."""
    lowered = data.lower()
    has_sign = any(sign in lowered for sign in _SIGNS.encode().split(b"|"))
    return has_sign or any(spelling.encode() in data for spelling in _VARIABLES.spellings())


def _redact_by_context(text: str, named_marks: bool = False) -> str:
    if not _ANY_SIGN.search(text.lower()):
        return text
    text = _PRIVATE_KEY.sub(rf"\1{MARK}", redact_urls(text))
    text = _KNOWN_TOKEN.sub(f"{MARK}token{MARK}" if named_marks else MARK, text)
    parts, done = [], 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() >= done and (span := _assigned_secret(text, assignment)):
            parts += [text[done : span[0]], MARK]
            done = span[1]
    return "".join([*parts, text[done:]])


def _assigned_secret(text: str, assignment: re.Match[str]) -> tuple[int, int] | None:
    """Where the secret lies that follows a name such as `GITHUB_TOKEN=`, unless what follows is honest text."""
    word, operator, at = assignment["word"].lower(), assignment["operator"], assignment.end()
    before = text[max(0, assignment.start() - 80) : assignment.end("word")]
    name = found[0] if (found := _NAME_AT_END.search(before)) else ""
    lead = before.removesuffix(name)
    in_query, is_option = lead.endswith(("?", "&")), name.startswith("--")
    if word == "signature" and not in_query:
        return None
    if operator.isspace() and not is_option:
        return None
    if "," in operator and not (is_option or name.isupper()):  # As in a list of arguments, or of the environment.
        return None
    if is_option and text.startswith(("-", "'-", '"-'), at):
        return None

    value = _QUOTED.match(text, at) or (_QUOTED_LIST.match(text, at) if word != "token" else None)
    if not value:
        if _NO_VALUE.match(text, at) or (operator == " = " and _EXPRESSION.match(text, at)):
            return None
        starts_line = not lead.rpartition("\n")[2].strip()
        is_phrase = word == "cookie" or (starts_line and operator.startswith(":") and word.startswith("pass"))
        value = (_IN_QUERY if in_query else _REST_OF_LINE if is_phrase else _BARE).match(text, at)
    if not (value and value[2]):
        return None
    if scheme := _SCHEME.match(text, value.start(2)):
        value = value if value[1] else _BARE.match(text, scheme.end())
        return (scheme.end(), value.end(2)) if value and value.end(2) > scheme.end() else None
    if word == "key" and not in_query and not (name.isupper() and _RANDOM_LOOKING.fullmatch(value[2])):
        return None  # Such as SORT_KEY=name, or a cache_key.
    if word == "token" and not _RANDOM_LOOKING.match(value[2]):
        is_number = name == "token" and not (value[1] or in_query) and re.fullmatch(r"-?\d{1,6}(\.\d+)?", value[2])
        if is_number or _ORDINARY_TOKEN.search(before):
            return None
    return value.span(2)


class _SecretVariables:
    """The values of the environment's secret variables. It follows changes to the environment."""

    def __init__(self) -> None:
        self._known: tuple[dict[bytes, bytes], dict[str, str]] = {}, {}

    def spellings(self) -> dict[str, str]:
        """Each spelling of each value, longest first, and the name of its variable."""
        environment = os.environ._data  # type: ignore[attr-defined]  # Its public view takes 100 times as long.
        if environment != self._known[0]:
            self._known = dict(environment), _secret_spellings(dict(os.environ))
        return self._known[1]

    def remove(self, text: str, plain_words: bool = False, named: bool = False) -> str:
        for spelling, variable in self.spellings().items():
            if spelling not in text:
                continue
            mark = f"{MARK}{variable}{MARK}" if named else MARK
            if len(spelling) >= _LONG:
                text = text.replace(spelling, mark)
            elif plain_words or not (spelling.isalpha() or spelling.isdigit()):
                text = re.sub(rf"(?:(?<![A-Za-z0-9])|(?<=\\[nt])){re.escape(spelling)}(?![A-Za-z0-9])", mark, text)
        return text


_VARIABLES = _SecretVariables()


def _secret_spellings(environment: dict[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in environment.items():
        for secret in _secrets_in_variable(name, value.encode(errors="replace").decode().strip()):
            if len(secret) >= _MIN_LENGTH and secret.lower() not in _SWITCH_VALUES and secret.strip("*"):
                found |= dict.fromkeys(_spellings(secret), re.sub(r"\W", "_", name))
    return {spelling: found[spelling] for spelling in sorted(found, key=len, reverse=True)}


def _secrets_in_variable(name: str, value: str) -> Iterator[str]:
    if password := _PASSWORD_IN_URL.search(value):
        yield from (password[1], unquote(password[1]))
    for assignment in _ASSIGNMENT.finditer(value) if _ANY_SIGN.search(value.lower()) else ():  # A connection string.
        if span := _assigned_secret(value, assignment):
            yield value[slice(*span)].partition(";")[0]
    is_key = name.upper().endswith("_KEY") and _RANDOM_LOOKING.fullmatch(value)  # Unlike SORT_KEY=name.
    is_named = _SECRET_VARIABLE.search(name) and not _ORDINARY_TOKEN.search(name)
    names_a_place = _ABOUT_A_SECRET.search(name) and "WEBHOOK" not in name.upper()
    if (is_key or is_named) and not names_a_place and not (value.startswith("/") and os.path.lexists(value)):
        yield value
        yield from (line.strip() for line in value.splitlines() if not line.startswith("-----"))


def _spellings(secret: str) -> set[str]:
    """As it is, and as a URL, JSON, Python's `repr` and base64 write it."""
    escaped = json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret), repr(secret.encode())[1:]
    encoded = quote(secret), quote(secret, safe=""), quote_plus(secret), base64.b64encode(secret.encode()).decode()
    return {secret, *encoded, *(text[1:-1] for text in escaped)}
