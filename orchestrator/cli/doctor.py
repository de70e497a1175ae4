"""`doctor`: whether this machine, the pool and the lake can run a sweep, and the cure for whatever cannot."""

from dataclasses import asdict, replace

from orchestrator.analysis.formatting import counted
from orchestrator.cli import composition, terminal
from orchestrator.cli.arguments import Parser
from orchestrator.errors import Exit
from orchestrator.lake.store import redact
from orchestrator.platform.findings import SetupFinding, Severity
from orchestrator.workflows.doctor import diagnose

_STYLES = {Severity.OK: "", Severity.WARNING: "yellow", Severity.FAULT: "red"}


def main(argv: list[str]) -> Exit:
    parser = Parser("doctor", "Check that this machine, the pool and the lake can run a sweep with these settings.")
    parser.add_overrides()
    parser.add_formats()
    args = parser.parse_intermixed_args(argv)
    (overrides,) = composition.expand(args.overrides, multirun=False)
    findings = diagnose(composition.resolve(overrides, args.config_dir))
    findings = [replace(finding, found=redact(finding.found)) for finding in findings]
    ready = all(finding.level is not Severity.FAULT for finding in findings)
    if args.json:
        terminal.show_json({"ready": ready, "findings": [asdict(finding) for finding in findings]})
    elif args.csv:
        terminal.show_records(list(map(asdict, findings)), as_json=False)
    else:
        _show(findings)
    return Exit.CLEAN if ready else Exit.USAGE


def _show(findings: list[SetupFinding]) -> None:
    for finding in findings:
        terminal.say(f"{finding.level:<9}{finding.check:<10}{finding.found}.", _STYLES[finding.level])
        if finding.cure:
            terminal.say(f"{'':<19}{finding.cure}.")
    levels = [finding.level for finding in findings]
    faults, warnings = levels.count(Severity.FAULT), levels.count(Severity.WARNING)
    verdict = f"Not ready: {counted(faults, 'fault')}" if faults else "Ready for a sweep"
    terminal.say(f"\n{verdict}{', with ' + counted(warnings, 'warning') if warnings else ''}.", "bold")
