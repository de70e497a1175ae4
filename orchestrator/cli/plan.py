"""`plan`: what a sweep would run, without starting Ray."""

from collections import Counter
from dataclasses import asdict

from orchestrator import suites
from orchestrator.analysis.formatting import counted
from orchestrator.backends.loading.source_bundle import backend_name, collect_sources
from orchestrator.cli import composition, terminal, variants
from orchestrator.cli.arguments import Parser
from orchestrator.errors import Exit
from orchestrator.lake.store import Store
from orchestrator.workflows.changed_since import only_changed
from orchestrator.workflows.sweep import SweepRequest


def main(argv: list[str]) -> Exit:
    parser = Parser("plan", "Show what a sweep would run, without starting Ray. --json lists every case.")
    parser.add_overrides()
    parser.add_formats()
    args = parser.parse_intermixed_args(argv)
    (overrides,) = composition.expand(args.overrides, multirun=False)
    config = composition.resolve(overrides, args.config_dir)
    code = collect_sources(config.backend, config.plugins, config.suite)  # so that a plan fails where its sweep would
    plan = suites.load(config.suite, config.operators)
    if config.operators.changed_since:
        requests = variants.separate_runs([SweepRequest(config, [], plan, code, Store(config.lake.uri))])
        kept = {case.id for request in requests for case in only_changed(request).plan.cases}
        plan = suites.SweepPlan.of([row for row in plan.rows if row.case_id in kept])
    cases, calls = Counter(case.op for case in plan.cases), Counter[str]()
    for case in plan.cases:
        calls[case.op] += case.calls or 0
    models = len({row.model for row in plan.rows} - {None})
    if args.json:
        fields = ("op", "args", "family", "models", "calls")
        listed = [{"case_id": case.id} | {name: getattr(case, name) for name in fields} for case in plan.cases]
        totals = {"rows": len(plan.rows), "operators": len(cases), "models": models}
        terminal.show_json({"config": asdict(config), **totals, "cases": listed})
        return Exit.CLEAN
    families = {case.op: case.family for case in plan.cases}
    headers = ["operator", "family", "cases", "calls"]
    if args.csv:
        terminal.show_csv(headers, [(op, families[op], cases[op], calls[op]) for op in sorted(cases)])
        return Exit.CLEAN
    table = [(op, families[op], f"{cases[op]:,}", f"{calls[op]:,}") for op in sorted(cases)]
    terminal.show_table(headers, table, text_columns=(0, 1))
    terminal.say(
        f"\n{counted(len(plan.cases), 'case')} from {counted(len(plan.rows), 'row')}: "
        f"{counted(len(cases), 'operator')}, {counted(models, 'model')}. Backend {backend_name(config.backend)}."
    )
    return Exit.CLEAN
