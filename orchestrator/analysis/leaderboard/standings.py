"""The leaderboard of several runs: which is best at each case, operator and family."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import geometric_mean
from typing import Any

from orchestrator.analysis.formatting import case_axes, counted
from orchestrator.analysis.leaderboard.ranking import DEVICE_NOISE, EAGER, HOST_NOISE, CaseRanking, rank_cases
from orchestrator.analysis.summary import Summary, summarise
from orchestrator.errors import Exit, UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.operators.families import family
from orchestrator.records import FAILURES

TIE = "tie"
Group = dict[str, Any]  # The figures of an operator or a family, under the names that --json prints.


@dataclass(frozen=True)
class Leaderboard:
    summaries: dict[str, Summary]  # By label.
    cases: list[CaseRanking]  # By operator, and then along a problem's axes or by size.

    @property
    def runs(self) -> dict[str, Run]:
        return {label: summary.run for label, summary in self.summaries.items()}

    @cached_property
    def across_gpus(self) -> bool:
        return len({run.gpu_name for run in self.runs.values()}) > 1

    @cached_property
    def entrants(self) -> list[str]:
        """The runs' labels, and eager where it competes without a run."""
        return list(dict.fromkeys([*self.summaries, *(label for case in self.cases for label in case.entries)]))

    @cached_property
    def settings(self) -> dict[str, str]:
        """For each run, the words of its command that set it apart."""
        shared = set.intersection(*(set(run.command) for run in self.runs.values()))
        return {label: " ".join(word for word in run.command if word not in shared) for label, run in self.runs.items()}

    @cached_property
    def operators(self) -> list[Group]:
        return self._groups("op", [case.op for case in self.cases])

    @cached_property
    def families(self) -> list[Group]:
        return self._groups("family", [family(case.op) for case in self.cases])

    def wins(self, from_python: bool = False) -> dict[str, int]:
        """How many cases each entrant won alone, and how many were ties."""
        winners = (case.call_winners if from_python else case.winners for case in self.cases)
        return dict(Counter(map(outcome, filter(None, winners))).most_common())

    @property
    def unopposed(self) -> dict[str, int]:
        """How many of each entrant's wins on the device are of cases in which no other has a time."""
        return Counter(case.winners[0] for case in self.cases if len(case.timed) == 1)

    @property
    def opening(self) -> str:
        timed = [self.summaries.keys() & case.timed for case in self.cases]
        by_all, by_none = sum(len(labels) == len(self.summaries) for labels in timed), timed.count(set())
        devices = " and ".join(dict.fromkeys(run.gpu_name or "a CPU" for run in self.runs.values()))
        sentences = [
            f"These {len(self.summaries)} runs on {devices} checked {counted(len(self.cases), 'case')}: "
            f"{by_all:,} timed by every run, {len(timed) - by_all - by_none:,} by only some, and {by_none:,} by none.",
            "Only a kernel that passed and was timed can win, and a lead that noise could explain is a tie.",
        ]
        if self.wins() and not self.wins(from_python=True) and all(run.gpu_name for run in self.runs.values()):
            sentences.append("Times are the device's alone: not every run timed launching from Python.")
        if self.across_gpus:
            sentences.append(
                "The GPUs differ, so the shortest time wins, and each speedup is over its own GPU's eager."
            )
        return " ".join(sentences)

    @property
    def caveats(self) -> list[str]:
        return [f"{label}: {caveat}" for label, summary in self.summaries.items() for caveat in summary.caveats]

    def _groups(self, by: str, keys: list[str]) -> list[Group]:
        members = defaultdict(list)
        for key, case in zip(keys, self.cases, strict=True):
            members[key].append(case)
        groups: list[Group] = [{by: key, **self._group(members[key])} for key in sorted(members)]
        return [group for group in groups if group["timed"] or any(group["failed"].values())]

    def _group(self, cases: list[CaseRanking]) -> Group:
        """Works out a group's figures, over the cases that were timed by every run that timed any of them."""
        entries = {label: [case.entries.get(label) for case in cases] for label in self.summaries}
        timed = [label for label in self.summaries if any(label in case.timed for case in cases)]
        shared = [case for case in cases if timed and case.timed.issuperset(timed)]

        def means(name: str) -> dict[str, float]:
            values = {label: [getattr(case.entries[label], name) for case in shared] for label in timed}
            return {label: geometric_mean(found) for label, found in values.items() if found and all(found)}

        failed = {label: sum(bool(one and one.status in FAILURES) for one in found) for label, found in entries.items()}
        figures = {name: means(name) for name in ("speedup", "call_speedup", "time_us")}
        paces = {label: 1 / time_us for label, time_us in figures["time_us"].items()}
        scores = paces if self.across_gpus else figures["speedup"]
        best = self._best({label: score for label, score in scores.items() if not failed[label]})
        if best and shared:  # A run that no case could tell from its winner has not lost, whatever the means say.
            unbeaten = [label for label in shared[0].winners if all(label in case.winners for case in shared)]
            best += [label for label in unbeaten if label not in best and not failed.get(label)]
        verdict = {"failed": failed, "best": next(iter(best), None), "tied": best if len(best) > 1 else []}
        return {"cases": len(shared), "timed": sum(bool(case.winners) for case in cases)} | figures | verdict

    def _best(self, scores: dict[str, float]) -> list[str]:
        """The highest first, and then those within noise of it."""
        if scores and not self.across_gpus:
            scores = scores | {EAGER: 1.0}
        noise = DEVICE_NOISE if all(run.gpu_name for run in self.runs.values()) else HOST_NOISE
        ranked = sorted(scores, key=lambda label: -scores[label])
        return [label for label in ranked if scores[ranked[0]] <= (1 + noise) * scores[label]]


def outcome(winners: list[str]) -> str:
    return TIE if len(winners) > 1 else "".join(winners)


def spell_winners(winners: list[str]) -> str:
    return f"{TIE}: {', '.join(winners)}" if len(winners) > 1 else "".join(winners)


def best_of(group: Group) -> str:
    return spell_winners(group["tied"]) or group["best"] or ""


def build_leaderboard(reader: Reader, runs: list[Run], across_gpus: bool = False) -> Leaderboard:
    _require_comparable(runs, across_gpus)
    labelled = dict(zip(_labels(runs), runs, strict=True))
    cases = sorted(rank_cases(reader, labelled), key=_order)
    return Leaderboard({label: summarise(reader, run) for label, run in labelled.items()}, cases)


def _require_comparable(runs: list[Run], across_gpus: bool) -> None:
    for first, second in itertools.combinations((run.conditions for run in runs), 2):
        but_for_gpus = replace(first, gpu_name=second.gpu_name).mismatch(second)
        if why := but_for_gpus or (not across_gpus and first.mismatch(second)):
            cure = "" if but_for_gpus else " To compare the GPUs, add --across-gpus."
            raise UserError(f"These runs cannot be set side by side: {why}.{cure}", Exit.NOTHING)


def _labels(runs: list[Run]) -> list[str]:
    gpus_differ = len({run.gpu_name for run in runs}) > 1
    names = [f"{run.backend} on {run.gpu_name or 'CPU'}" if gpus_differ else run.backend for run in runs]
    unique = (names.count(name) == 1 and name != TIE for name in names)
    return [name if alone else f"{name} {run.id}" for name, alone, run in zip(names, unique, runs, strict=True)]


def _order(case: CaseRanking) -> tuple[Any, ...]:
    axes = [
        (name, "", value) if isinstance(value, int | float) else (name, str(value), 0)
        for name, value in case_axes(case.op, case.args).items()
    ]
    return case.op, axes, case.bytes or 0, case.case_id
