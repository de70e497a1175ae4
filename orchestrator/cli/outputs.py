"""The files that a sweep or a comparison leaves for CI: --json, --markdown, --junit and --html."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.analysis.export import comparison, junit
from orchestrator.cli.arguments import write_output
from orchestrator.cli.terminal import show_json
from orchestrator.errors import Exit, UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import Results
from orchestrator.platform.paths import user_path

if TYPE_CHECKING:
    from orchestrator.workflows.outcome import Outcome


@dataclass(frozen=True)
class Outputs:
    json: bool
    html: str | None
    markdown: str | None
    junit: str | None
    takes_stdout: bool

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Outputs":
        """Refuses now what could otherwise fail only after a long sweep."""
        files = [file for file in (args.html, args.markdown, args.junit) if file is not None]
        on_stdout = files.count("-") + args.json + getattr(args, "csv", False)
        if on_stdout > 1:
            raise UserError("Only one output can go to stdout.")
        if len(set(files)) < len(files):
            raise UserError("Two outputs cannot go to one file.")
        for file in set(files) - {"-"}:
            _require_writable(file)
        return cls(args.json, args.html, args.markdown, args.junit, bool(on_stdout))

    def write(self, outcomes: list["Outcome"], multirun: bool) -> None:
        """The jobs of a --multirun share each output but the page."""
        if self.markdown:
            write_output(self.markdown, "\n".join(map(_markdown, outcomes)))
        if self.junit:
            write_output(self.junit, junit.document([_junit(outcome) for outcome in outcomes]))
        if self.json:
            show_json([_as_data(outcome) for outcome in outcomes] if multirun else _as_data(outcomes[0]))
        if self.html:
            for number, outcome in enumerate(outcomes):
                path = Path(self.html)
                numbered = len(outcomes) > 1 and self.html != "-"
                write_output(str(path.with_stem(f"{path.stem}-{number}")) if numbered else self.html, _page(outcome))


def _require_writable(file: str) -> None:
    path = user_path(file).absolute()
    nearest = next(found for found in (path, *path.parents) if os.access(found, os.F_OK))
    if path.is_dir():
        raise UserError(f"Cannot write {file or 'a file with no name'}: it is a folder.")
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise UserError(f"Cannot write {file}: {nearest} is not a place that can be written to.")


def _results(outcome: "Outcome") -> Results:
    return Reader(outcome.store).results([outcome.summary.run]) if outcome.summary else {}


def _markdown(outcome: "Outcome") -> str:
    if outcome.comparison:
        return comparison.markdown(outcome.comparison)
    return comparison.markdown_alone(outcome.headline, outcome.run_id, outcome.notes, _results(outcome))


def _junit(outcome: "Outcome") -> junit.Report:
    if outcome.comparison:
        return junit.of_comparison(outcome.comparison)
    if outcome.unchanged and outcome.code is Exit.CLEAN and not outcome.summary:  # Some CI refuses an empty report.
        return junit.Report(outcome.headline, [junit.JUnitCase("sweep", "unchanged", "skipped", outcome.notes[0])])
    return junit.of_sweep(outcome.run_id or "", outcome.code, [outcome.headline, *outcome.notes], _results(outcome))


def _as_data(outcome: "Outcome") -> dict[str, Any]:
    summary = outcome.summary
    data: dict[str, Any] = {"run_id": summary.run.id if summary else None, "base": None, "notes": outcome.notes}
    data |= {"changed_since": outcome.changed_since, "unchanged": outcome.unchanged}
    data |= comparison.as_data(outcome.comparison) if outcome.comparison else {}
    figures = {name: getattr(summary, name, None) for name in ("state", "total", "failures")}
    return data | figures | {"exit_code": int(outcome.code), "headline": outcome.headline}


def _page(outcome: "Outcome") -> str:
    from orchestrator.analysis.export import html
    from orchestrator.analysis.forecast.impact import model_impact

    reader, summary = Reader(outcome.store), outcome.summary
    if outcome.comparison:
        return html.comparison_page(reader, outcome.comparison)
    if not summary:
        return html.notice_page(outcome.headline, outcome.notes)
    notices = [" ".join([outcome.headline, *outcome.notes])] if outcome.notes else []
    return html.report_page(reader, summary, model_impact(reader, summary.run), notices)
