"""Fills in a template, with the style sheet and the script inside the page."""

import base64
import hashlib
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from orchestrator.analysis.html import units
from orchestrator.analysis.words import printable, share, times


def render(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"share": share, "times": times, "whole": units.whole, "moment": units.moment}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    style, script = _static("page.css"), _static("page.js")
    # Behind the escaping, a second guard: the browser fetches nothing, and runs no script but ours.
    policy = f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    return environment.get_template(template).render(context, style=style, script=script, policy=policy) + "\n"


def _shown(value: object) -> str:
    return value if isinstance(value, Markup) else "" if value is None else printable(value)


def _static(name: str) -> Markup:
    return Markup((resources.files(__package__) / "static" / name).read_text(encoding="utf-8"))


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
