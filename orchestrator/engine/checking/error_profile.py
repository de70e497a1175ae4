"""The RMS error of a result, as a whole and in each row and column. Rounding spreads over it, and a fault gathers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.engine.checking.error_bound import EAGER_MULTIPLE

ENOUGH_FOR_A_MEAN, _ENOUGH_IN_A_LINE = 256, 16  # In elements.
_LINE_MULTIPLE = 5.0  # One row's error may come from a single rounding, so it varies more than that of the whole.
_NEIGHBOURS = 8
_BAND_MULTIPLE = 2.25  # A result that is rounded five times errs this many times as much as one that is rounded once.
_LEAST_ROUNDING = 12**-0.5 / 2  # In `eps`: the RMS error of one rounding, just under a power of two.


@dataclass(frozen=True)
class ErrorProfile:
    """A row runs along the last dimension, and a column across all the others."""

    whole: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, result: Tensor, truth: Tensor | None = None) -> "ErrorProfile":
        """With no `truth`, it is the size of the values themselves. Elements that are not finite count as 0."""
        error = result if truth is None else result.to(truth.dtype) - truth
        error = torch.atleast_2d(error.nan_to_num(0.0, 0.0, 0.0)).flatten(0, -2)
        norms = (torch.linalg.vector_norm(error, dim=dim, dtype=torch.float64) for dim in (1, 0))
        rows, columns = (norm / count**0.5 for norm, count in zip(norms, reversed(error.shape), strict=True))
        return cls(rows.square().mean().sqrt(), rows, columns)

    def at_least(self, other: "ErrorProfile") -> "ErrorProfile":
        return ErrorProfile(*map(torch.maximum, vars(self).values(), vars(other).values()))

    def excess(self, honest: "ErrorProfile", values: "ErrorProfile", dtype: torch.dtype, multiple: float) -> str | None:
        """Says where this error is well above an honest one, and above one `eps` of the values, if anywhere."""
        info, counts = torch.finfo(dtype), (len(self.columns), len(self.rows))
        if counts[0] * counts[1] < ENOUGH_FOR_A_MEAN:
            return None
        allowed = torch.maximum(EAGER_MULTIPLE * honest.whole, info.eps * values.whole.clamp(min=info.tiny))
        if self.whole > multiple * allowed:
            return f"Its RMS error is {self.whole:.2g}, where rounding explains {honest.whole:.2g}"
        for kind, count in zip(("rows", "columns"), counts, strict=True):
            error, usual, size = (getattr(one, kind) for one in (self, honest, values))
            usual = torch.max_pool1d(usual[None], 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS)[0].maximum(honest.whole)
            is_over = error > multiple * torch.maximum(_LINE_MULTIPLE * usual, info.eps * size).maximum(allowed)
            if count >= _ENOUGH_IN_A_LINE and is_over.any():
                at = int((error / usual).nan_to_num(0.0).masked_fill(~is_over, -1).argmax())
                where = f"{kind.removesuffix('s')} {at:,} of {len(error):,}"
                return f"Its RMS error in {where} is {error[at]:.2g}, where rounding explains {usual[at]:.2g}"
        return None

    def drift(self, honest: "ErrorProfile", values: "ErrorProfile", dtype: torch.dtype, multiple: float) -> str | None:
        """Says where a band of rows errs as a sum does that is rounded at every step, if anywhere."""
        band, info = min(len(self.rows), 2 * _NEIGHBOURS + 1), torch.finfo(dtype)
        if band * len(self.columns) < ENOUGH_FOR_A_MEAN:
            band = len(self.rows)

        def band_rms(rows: Tensor) -> Tensor:
            return torch.avg_pool1d(rows[None] ** 2, band, 1)[0].sqrt()

        error, usual, size = (band_rms(one.rows) for one in (self, honest, values))
        # If a few of its rows make a band's error, then that varies nearly as much as one row's does.
        evenness = ((usual**2 / band_rms(honest.rows**2)) ** 2).nan_to_num(1.0)  # From 1 / band to 1.
        rows_that_count = (2 * _NEIGHBOURS + 1) * evenness
        allowed = (_LINE_MULTIPLE / rows_that_count.sqrt()).clamp(min=_BAND_MULTIPLE)
        usual = usual.maximum(_LEAST_ROUNDING * info.eps * size.clamp(min=info.tiny)).maximum(honest.whole)
        at = int((error / (allowed * usual)).argmax())
        if band * len(self.columns) < ENOUGH_FOR_A_MEAN or error[at] <= multiple * allowed[at] * usual[at]:
            return None
        return f"Its RMS error from row {at:,} on is {error[at]:.2g}, where rounding explains {usual[at]:.2g}"
