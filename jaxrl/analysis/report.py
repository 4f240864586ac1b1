"""Results in words and tables: one experiment's summary, and a comparison of several."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxrl.analysis import stats
from jaxrl.analysis.record import Record
from jaxrl.errors import InputError


class Entry(NamedTuple):
    """The runs of one setting of one experiment."""

    label: str
    result: Record
    rows: pd.DataFrame


def entries(results: Mapping[str, Record]) -> list[Entry]:
    """Every setting of every experiment, labelled with both."""
    given = results.values() if isinstance(results, Mapping) else ()
    if not given or not all(isinstance(result, Record) for result in given):
        raise InputError("Give results with their labels, as in {'double': a, 'max': b}.")
    return [
        Entry(
            ", ".join(filter(None, [name, *(f"{k}={text(x)}" for k, x in label.items())])),
            result,
            rows,
        )
        for name, result in results.items()
        for label, rows in result.settings()
    ]


def comparable_scores(everything: list[Entry]) -> list[np.ndarray]:
    """Each entry's scores, after checking that all measure the same thing on the same task."""
    in_full = all(entry.result.task for entry in everything)
    for entry in everything:
        first, other = (_measure(x.result, in_full) for x in (everything[0], entry))
        if first != other:
            raise InputError(f"These scores do not compare: {first}, and {other}.")
    return [entry.result.scores()[entry.rows.index].to_numpy() for entry in everything]


def _measure(result: Record, in_full: bool) -> str:
    how = "evaluation" if result.experiment["eval_episodes"] else "training"
    if in_full and result.task:
        return (
            f"{how} returns on {result.environment}, made as {' in '.join(result.task['layers'])}"
        )
    given = dict(result.experiment.get("env_arguments", {}))
    wrappers = "".join(f" in {name}" for name in given.pop("classes", [])[-2::-1])
    arguments = "".join(f", {name}={x}" for name, x in sorted(given.items()))
    is_published = "published" in result.environment
    wrappers = wrappers.removeprefix(" in StickyActions") if is_published else wrappers
    return f"{how} returns on {result.environment}{wrappers}{arguments}"


def differing_parameters(everything: list[Entry]) -> list[dict[str, Any]]:
    """Each entry's values of the environment parameters in which the experiments differ."""
    in_full = all(entry.result.task for entry in everything)

    def own(result: Record) -> dict[str, Any]:
        return (
            result.task["params"]
            if in_full and result.task
            else result.experiment.get("env_params", {})
        )

    each = [own(entry.result) for entry in everything]
    names = dict.fromkeys(name for params in each for name in params)
    differing = [name for name in names if len({text(x.get(name)) for x in each}) > 1]
    return [
        {
            f"env.{x}": entry.rows.iloc[0].get(f"env.{x}", params.get(x, "default"))
            for x in differing
        }
        for entry, params in zip(everything, each, strict=True)
    ]


def compare_results(results: Mapping[str, Record], threshold: float | None) -> pd.DataFrame:
    """See `compare`."""
    everything = entries(results)
    scores = comparable_scores(everything)
    rows: list[dict[str, Any]] = []
    parameters = differing_parameters(everything)
    for entry, own, differing in zip(everything, scores, parameters, strict=True):
        row = {
            "label": entry.label,
            **differing,
            "steps": entry.result.experiment["steps"],
            "greedy": entry.result.experiment["greedy"],
            "capped": int(entry.rows.get("eval_capped", pd.Series()).sum()),
            "runs": len(own),
            "diverged": int(entry.rows["diverged"].sum()),
        }
        row |= zip(columns_of("iqm"), stats.iqm(own), strict=True)
        if rows:
            better = stats.probability_of_improvement(own, scores[0])
            row |= zip(columns_of("p_better"), better, strict=True)
        if threshold is not None:
            steps = entry.result.steps_to(threshold)[entry.rows.index]
            row |= {"reached": int(np.isfinite(steps).sum()), "median_steps": steps.median()}
        rows.append(row)
    return pd.DataFrame(rows)


def summary(result: Record, source: str, backend: str) -> str:
    """The text of `Result.summary`."""
    experiment, runs = result.experiment, result.runs
    count = f"{len(runs):,} runs" if len(runs) > 1 else "1 run"
    lines = [f"{result.title}, from {source}: {count} of {result.steps:,} steps"]
    if result.unfinished:
        advice = f"{result.unfinished} runs are unfinished. Resume the folder to score them."
        return f"{lines[0]}\n{advice}"

    how = "last training return (evaluation is off)"
    if experiment["eval_episodes"]:
        actions = "greedy" if experiment["greedy"] else "sampled"
        how = f"return on {experiment['eval_episodes']} episodes, {actions} actions"
        how += ", of each run's best agent, on new episodes" if "kept_step" in runs else ""
    table = result.table()
    if len(table) == 1:
        estimate = stats.Estimate(*table[["iqm", "low", "high"]].iloc[0])
        method = " (interquartile mean, 95% interval)" if len(runs) > 1 else ""
        lines.append(f"{how}: {estimate}{method}")
    else:
        table = table.assign(**{name: table[name].map(text) for name in result.swept})
        lines += [f"{how} (interquartile mean, 95% interval):", format_table(table)]

    if result.scores()[~runs["diverged"]].isna().any():
        lines.append("some runs have no score: no episode ended, or its return was not a number")
    if diverged := runs["diverged"].sum():
        fate = "so there is no score" if runs["diverged"].all() else "and rank below all others"
        lines.append(f"{diverged} of {len(runs)} runs diverged, {fate}")
    if "eval_capped" in runs and (capped := int(runs["eval_capped"].sum())):
        cap = experiment["eval_max_steps"]
        lines.append(f"{capped:,} evaluation episodes were cut short by eval_max_steps ({cap:,})")
    if result.swept and (idle := _changed_nothing(result)):
        causes = "it may belong to an option that is off, or the runs may be too short"
        lines.append(f"sweeping {', '.join(idle)} changed no logged number: {causes}")
    lines.append(
        f"compile time {result.compile_seconds:.1f} s, run time {result.run_seconds:.1f} s, "
        f"{result.steps_per_second:,.0f} steps per second on {backend}"
    )
    return "\n".join(lines)


def _changed_nothing(result: Record) -> list[str]:
    """The swept names for which runs that differ only in that name have the very same curves."""
    rows = pd.util.hash_pandas_object(result.curves.drop(columns="run"), index=False)
    runs = result.runs[["seed", *result.swept]].astype(str)
    curves = result.runs["run"].map(rows.groupby(result.curves["run"]).sum())

    def is_idle(name: str) -> bool:
        alike = curves.groupby([runs[other] for other in runs if other != name])
        return alike.size().max() > 1 and alike.nunique().max() == 1

    return [name for name in result.swept if is_idle(name)]


def columns_of(name: str) -> tuple[str, str, str]:
    """Those that hold a statistic and its interval."""
    stem = {"iqm": "", "p_better": "p_"}.get(name, f"{name}_")
    return name, f"{stem}low", f"{stem}high"


def with_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """A table in which each statistic and its interval are one column of text."""

    def shown(value: float, low: float, high: float) -> str | None:
        if np.isnan(value) or np.isinf(value):
            return None if np.isnan(value) else "diverged"
        size = max(abs(x) for x in (value, low, high) if np.isfinite(x))
        digits = max(0, 2 - int(np.floor(np.log10(size or 1))))
        interval = "" if np.isnan(low) else f" [{low:.{digits}f}, {high:.{digits}f}]"
        return f"{value:.{digits}f}{interval}"

    for name, *bounds in map(columns_of, map(str, table.columns)):
        if {*bounds} <= {*table.columns}:
            joined = [shown(*row) for row in table[[name, *bounds]].to_numpy(float)]
            table = table.assign(**{name: joined}).drop(columns=bounds)
    return table


def format_table(table: pd.DataFrame) -> str:
    """A table for a terminal."""
    return table.to_string(index=False, float_format=number, na_rep="-")


def number(value: float) -> str:
    """A measurement, with four digits or else all of its whole part."""
    if value == -np.inf:
        return "diverged"
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def text(value: Any) -> str:
    """A swept value, with the seven digits that the device tells apart."""
    return f"{value:.7g}" if isinstance(value, float) else str(value)
