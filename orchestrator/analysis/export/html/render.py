"""Fills in a template, with the style sheet, the scripts and the plotting library inside the page."""

import base64
import functools
import gzip
import hashlib
import importlib.util
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from orchestrator.analysis.export.html.plot import Plot
from orchestrator.analysis.export.html.table import cases_link
from orchestrator.analysis.formatting import counted, printable, share, times
from orchestrator.analysis.scope import flag_meaning
from orchestrator.errors import UserError
from orchestrator.lake.redaction import redact_data

_SCRIPTS = ("common.js", "formats.js", "tables.js", "filters.js", "cases.js", "plots.js", "start.js")
_JSON: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False, "default": vars}


def render(template: str, plots: Mapping[str, Sequence[Plot]] | None = None, **context: Any) -> str:
    scripts = [Markup("\n".join(map(_static, _SCRIPTS))), *(_bokeh() if plots and any(plots.values()) else ())]
    # Behind the escaping, a second guard: the browser fetches nothing, and runs no script but these.
    allowed = " ".join(f"'{_digest(script)}'" for script in scripts)
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}"
    page = {"style": Markup(_static("page.css")), "scripts": scripts, "policy": policy, "plots": plots}
    return _environment().get_template(template).render(context | page) + "\n"


@functools.cache
def _environment() -> jinja2.Environment:
    """Makes the one Jinja environment, which keeps the templates that it has compiled."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"share": share, "times": times, "whole": "{:,.0f}".format, "moment": _moment}
    environment.filters |= {"packed": _packed, "counted": counted, "flag_meaning": flag_meaning}
    environment.globals["cases_link"] = cases_link
    environment.policies |= {"json.dumps_function": _json, "json.dumps_kwargs": {}}
    return environment


def _shown(value: object) -> str:
    return value if isinstance(value, Markup) else "" if value is None else printable(value)


def _moment(when: datetime) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _json(data: object) -> str:
    return json.dumps(redact_data(json.loads(json.dumps(data, **_JSON))), **_JSON)


def _packed(data: object) -> Markup:
    """Compresses the data that a page needs only later, which is most of it."""
    return Markup(base64.b64encode(gzip.compress(_json(data).encode(), 5, mtime=0)).decode())


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def _bokeh() -> list[Markup]:
    """BokehJS, from the installed package, whose Python side is slow to import and is not needed."""
    spec = importlib.util.find_spec("bokeh")
    if not (spec and spec.origin):
        raise UserError("A page's plots need the package bokeh, which is not installed.")
    folder = Path(spec.origin).parent / "server/static/js"
    return [Markup((folder / name).read_text(encoding="utf-8")) for name in ("bokeh.min.js", "bokeh-api.min.js")]


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
