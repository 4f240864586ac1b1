"""One method's results on several tasks, and their normalized scores."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import pandas as pd

from jaxrl.analysis import report, stats
from jaxrl.analysis.report import Entry
from jaxrl.envs.suites import Reference, checked_references
from jaxrl.errors import InputError


class SuiteRecord:
    """What a suite can say without drawing."""

    def __init__(self, results: Mapping[str, Any], references: Mapping[str, Reference]) -> None:
        self.results, self.references = dict(results), dict(references)

    def __repr__(self) -> str:
        return f"<Suite of {', '.join(self.results)}>"

    def with_references(self, references: Mapping[str, Any]) -> Self:
        """The same, under your own `{task: (random, reference)}` returns."""
        given = checked_references(references, self.results)
        return type(self)(self.results, self.references | given)

    def normalized(self, task: str, returns: Any) -> Any:
        """A task's returns, where random actions get 0 and the reference gets 1."""
        if missing := [name for name in self.results if name not in self.references]:
            raise InputError(
                f"There is no random and reference score for {', '.join(missing)}. Give them as "
                f"references={{'{missing[0]}': (RANDOM, REFERENCE)}}, to with_references, or with "
                "--reference."
            )
        random, score, _ = self.references[task]
        return (returns - random) / (score - random)

    def scores(self) -> np.ndarray:
        """Normalized, `[environments, runs]`. A diverged run has minus infinity."""
        return np.stack([self.normalized(name, x.scores()) for name, x in self.finished().items()])

    def finished(self) -> dict[str, Any]:
        """`results`, after checking that they all are."""
        if left := [name for name, x in self.results.items() if x is None or x.unfinished]:
            raise InputError(f"{', '.join(left)} has unfinished runs. Resume the suite first.")
        return self.results

    def table(self) -> pd.DataFrame:
        """Each task's own table, in its own returns."""
        tables = {name: x.table() for name, x in self.finished().items()}
        return pd.concat(tables, names=["task"]).reset_index("task").reset_index(drop=True)

    def summary(self) -> str:
        """Each task's returns, and then the aggregates."""
        lines = []
        try:
            lines += [
                "returns (interquartile mean, 95% interval):",
                report.format_table(self.table()),
            ]
            table = compare_suites({"": self}).drop(columns=["tasks", "runs", "steps", "diverged"])
        except InputError as error:
            return "\n".join([*lines, str(error)])
        lines.append("normalized, from random (0) to the reference (1), with 95% intervals:")
        shown = report.with_intervals(table if len(table) > 1 else table.drop(columns="label"))
        return "\n".join([*lines, report.format_table(shown)])


class Method(NamedTuple):
    """One setting of one suite: its runs on each task, and their normalized scores."""

    label: str
    suite: SuiteRecord
    entries: dict[str, Entry]
    scores: np.ndarray


def are_suites(results: Any) -> bool:
    """Whether labelled results are suites. They cannot mix with single results."""
    kinds = (
        {isinstance(x, SuiteRecord) for x in results.values()}
        if isinstance(results, Mapping)
        else {}
    )
    if len(kinds) > 1:
        raise InputError("Give only suites or only single results. A suite's are in .results.")
    return True in kinds


def methods(suites: Mapping[str, SuiteRecord]) -> list[Method]:
    """Every setting of every suite, after checking that their scores measure the same."""
    first = next(iter(suites.values()))
    for suite in suites.values():
        if suite.finished().keys() != first.results.keys():
            raise InputError(f"These suites have different tasks: {first} and {suite}.")
    by_task = {}
    for task in first.results:
        everything = report.entries({label: x.results[task] for label, x in suites.items()})
        scores = report.comparable_scores(everything)
        if len({(x.normalized(task, 0), x.normalized(task, 1)) for x in suites.values()}) > 1:
            raise InputError(f"These suites have different references for {task}.")
        for name in report.differing_parameters(everything)[0]:
            raise InputError(f"These suites' {task} differ in {name}, so scores do not compare.")
        by_task[task] = list(zip(everything, scores, strict=True))
    return [
        Method(
            own[0][0].label,
            first,
            {task: entry for task, (entry, _) in zip(by_task, own, strict=True)},
            np.stack(
                [first.normalized(task, x) for task, (_, x) in zip(by_task, own, strict=True)]
            ),
        )
        for own in zip(*by_task.values(), strict=True)
    ]


def compare_suites(suites: Mapping[str, SuiteRecord]) -> pd.DataFrame:
    """See `compare`."""
    rows: list[dict[str, Any]] = []
    for method in (everything := methods(suites)):
        tasks, runs = method.scores.shape
        row = {"label": method.label, "tasks": tasks, "runs": runs}
        row["steps"] = sum(x.result.experiment["steps"] for x in method.entries.values())
        row["diverged"] = sum(int(x.rows["diverged"].sum()) for x in method.entries.values())
        for name in get_args(stats.Aggregate):
            row |= zip(report.columns_of(name), stats.aggregate(method.scores, name), strict=True)
        if rows:
            better = stats.probability_of_improvement(method.scores, everything[0].scores)
            row |= zip(report.columns_of("p_better"), better, strict=True)
        rows.append(row)
    return pd.DataFrame(rows)
