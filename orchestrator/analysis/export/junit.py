"""JUnit XML, which has a failure or an error exactly when the exit code is not 0."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree import ElementTree

from orchestrator.analysis.export.comparison import explanation, label
from orchestrator.analysis.formatting import printable, short_args
from orchestrator.analysis.regression.compare import CaseChange, Comparison
from orchestrator.analysis.regression.verdicts import ChangeKind
from orchestrator.errors import Exit
from orchestrator.lake.results import CaseResult, Results
from orchestrator.records import FAILURES, Status

_UNDECIDED = (ChangeKind.INCONCLUSIVE, ChangeKind.MISSING, ChangeKind.NOT_COMPARABLE)
_ELEMENTS: dict[str, str | None] = {Status.PASSED: None, Status.CHECK_FAILED: "error"}
_ELEMENTS |= dict.fromkeys(FAILURES, "failure")


class JUnitCase(NamedTuple):
    suite: str
    name: str
    element: str | None  # failure, error or skipped; None is a pass
    message: str

    @classmethod
    def of(cls, case: CaseChange | CaseResult, element: str | None, message: str) -> "JUnitCase":
        return cls(case.op, f"{case.case_id} {short_args(case.args)}", element, message)


@dataclass(frozen=True)
class Report:
    title: str
    entries: list[JUnitCase]


def of_comparison(comparison: Comparison) -> Report:
    def element(case: CaseChange) -> str | None:
        return "failure" if case.alarm else "skipped" if case.still_failing or case.verdict in _UNDECIDED else None

    entries = [JUnitCase.of(case, element(case), f"{label(case)}: {explanation(case)}") for case in comparison.cases]
    return Report(comparison.title, entries + _whole(comparison.exit_code, [comparison.headline, *comparison.notes]))


def of_sweep(title: str, code: Exit, messages: list[str], results: Results) -> Report:
    """Reports a sweep that was not compared with anything."""
    entries = [
        JUnitCase.of(one, _ELEMENTS.get(one.status, "skipped"), f"{one.status}: {one.reason}")
        for one in results.values()
    ]
    return Report(title, entries + _whole(code, messages))


def _whole(code: Exit, messages: list[str]) -> list[JUnitCase]:
    """Adds an error if the job compared or measured nothing, since it would otherwise look green."""
    decided = code in (Exit.CLEAN, Exit.FAILED, Exit.REGRESSION)
    return [] if decided else [JUnitCase("comparison", "complete", "error", " ".join(messages))]


def document(reports: list[Report]) -> str:
    root = ElementTree.Element("testsuites", name=printable("; ".join(report.title for report in reports)))
    for number, report in enumerate(reports):
        suites = defaultdict(list)
        for entry in report.entries:
            suites[f"#{number} {entry.suite}" if len(reports) > 1 else entry.suite].append(entry)
        for name, entries in suites.items():
            _add_suite(root, printable(name), entries)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _add_suite(root: ElementTree.Element, name: str, entries: list[JUnitCase]) -> None:
    suite = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(entries)))
    for entry in entries:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=printable(entry.name))
        if entry.element:  # some CI services show the attribute, and others the text
            message = printable(entry.message)
            ElementTree.SubElement(case, entry.element, message=message).text = message
    for element, attribute in (("failure", "failures"), ("error", "errors"), ("skipped", "skipped")):
        suite.set(attribute, str(sum(entry.element == element for entry in entries)))
