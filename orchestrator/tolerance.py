"""What `measure.tolerance` lets a kernel err by, beyond the check's own bound."""

import re
from dataclasses import dataclass

from orchestrator.errors import UserError


@dataclass(frozen=True)
class Tolerance:
    multiple: float = 1.0  # Of the bound. What has to be exact stays so.
    tf32: bool = False  # Whether matrix products may narrow their f32 operands to TF32.

    @classmethod
    def parse(cls, text: object) -> "Tolerance":
        """Takes `strict`, `tf32`, or a multiple of the bound such as `4x`."""
        if text in ("strict", "tf32"):
            return cls(tf32=text == "tf32")
        multiple = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)x", text) if isinstance(text, str) else None
        if not multiple or float(multiple[1]) < 1:
            raise UserError(
                f"measure.tolerance is {text!r}. Give strict, tf32, or a multiple of the bound from 1x up, such as 4x."
            )
        return cls(multiple=float(multiple[1]))
