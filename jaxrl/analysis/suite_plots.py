"""The pictures that Agarwal et al. (2021) recommend for several tasks."""

from typing import Any, get_args

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from jaxrl.analysis import panels, stats
from jaxrl.analysis.suite import Method
from jaxrl.errors import InputError, unknown

KINDS = ("auto", "aggregates", "curves", "profile", "improvement", "tasks")
POINTS = 50
TITLES = {"iqm": "IQM", "optimality_gap": "optimality gap (lower is better)"}


def chosen(everything: list[Method], kind: str, metric: str) -> list[Any]:
    """Each panel's function and arguments."""
    if kind not in KINDS:
        raise unknown("kind of plot for suites", kind, KINDS)
    if len(everything) > panels.MAX_LINES:
        raise InputError(f"A plot of suites shows up to {panels.MAX_LINES} settings.")
    if kind == "improvement" and len(everything) < 2:
        raise InputError("An improvement plot needs two suites, or one with a sweep.")
    labelled = [(x.label, x.scores) for x in everything]
    each: dict[str, list[Any]] = {
        "curves": [(_curves, everything, metric)],
        "profile": [(panels.profile, labelled, "normalized score")],
        "aggregates": [(_aggregates, everything)],
        "improvement": [(_improvement, everything)] * (len(everything) > 1),
    }
    return [panel for name in each if kind in (name, "auto") for panel in each[name]]


def _curves(axes: Axes, everything: list[Method], metric: str) -> None:
    """Tasks of different lengths meet at the same share of their longest run."""
    if not metric.endswith("return"):
        raise InputError(f"Only returns can be normalized. For {metric}, use the kind tasks.")
    longest = {
        task: max(x.entries[task].result.experiment["steps"] for x in everything)
        for task in everything[0].entries
    }
    unit = max(longest.values()) if len(set(longest.values())) == 1 else 1
    lines = []
    for method in everything:
        tracks = {task: panels.on_common_steps(x, metric) for task, x in method.entries.items()}
        if any(
            np.isnan(x).all() and not method.entries[task].rows["diverged"].all()
            for task, (_, x) in tracks.items()
        ):
            raise InputError(f"There is no {metric} to draw on some task: it was not logged.")
        shares = {task: steps / longest[task] for task, (steps, _) in tracks.items()}
        last = min(x[-1] for x in shares.values())
        grid = np.unique(np.linspace(min(max(x[0] for x in shares.values()), last), last, POINTS))
        scores = [
            method.suite.normalized(
                task, np.stack([np.interp(grid, shares[task], x) for x in runs.T], 1)
            )
            for task, (_, runs) in tracks.items()
        ]
        values = np.nan_to_num(np.stack(scores, 1), nan=-np.inf)
        lines.append((method.label, grid * unit, stats.aggregate(values, resamples=500)))
    panels.bands(axes, lines)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if unit > 1 else PercentFormatter(1))
    axes.set(
        xlabel="environment steps" if unit > 1 else "share of each task's steps",
        ylabel=f"normalized {metric.replace('_', ' ')}",
        title="sample efficiency: interquartile mean, 95% interval",
    )


def _aggregates(axes: Axes, everything: list[Method]) -> None:
    names = get_args(stats.Aggregate)
    handles = []
    for index, method in enumerate(everything):
        offset = (index + 1) / (len(everything) + 1) * 0.8 - 0.4
        found = [stats.aggregate(method.scores, name) for name in names]
        handles.append(_intervals(axes, np.arange(len(names)) + offset, found, f"C{index}"))
    panels.legend(axes, handles, [x.label for x in everything])
    axes.set_yticks(range(len(names)), [TITLES.get(x, x).replace(" (", "\n(") for x in names])
    axes.set(
        ylim=(len(names) - 0.5, -0.5),
        xlabel="normalized score",
        title="final scores, 95% intervals",
    )


def _improvement(axes: Axes, everything: list[Method]) -> None:
    first, *others = everything
    for index, method in enumerate(others):
        found = stats.probability_of_improvement(method.scores, first.scores)
        _intervals(axes, np.array([index]), [found], f"C{index + 1}")
    axes.axvline(0.5, color="0.3", linestyle=":")
    axes.set_yticks(range(len(others)), [x.label for x in others], parse_math=False)
    axes.set(
        xlim=(-0.02, 1.02),
        ylim=(len(others) - 0.5, -0.5),
        xlabel=f"chance that a run beats one of {first.label}",
        title="probability of improvement, 95% interval",
    )


def _intervals(axes: Axes, rows: np.ndarray, found: list[stats.Estimate], colour: str) -> Any:
    value, low, high = np.array(found, float).T
    for row in rows[np.isinf(value)]:
        axes.text(
            0.02, row, "diverged", color=colour, va="center", transform=axes.get_yaxis_transform()
        )
    is_open = np.isfinite(value) & (np.isinf(low) | np.isinf(high))
    left, right = (np.where(np.isinf(x), value, x) for x in (low, high))
    axes.hlines(rows, left, right, color=colour, lw=6, alpha=0.4)
    for row in rows[is_open]:  # diverged runs leave a bound open
        axes.axhline(row, color=colour, linestyle=":")
    return axes.plot(value, rows, "o", color=colour)[0]
