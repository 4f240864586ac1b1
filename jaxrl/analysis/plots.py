"""Figures of results and suites: which panels they get, and their files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jaxrl.analysis import panels, suite_plots
from jaxrl.analysis.record import Record
from jaxrl.analysis.report import (
    comparable_scores,
    differing_parameters,
    entries,
    text,
)
from jaxrl.analysis.suite import are_suites, methods
from jaxrl.errors import InputError, unknown

KINDS = ("auto", "curves", "sensitivity", "heatmap", "profile")

STYLE: Any = {
    "text.parse_math": False,  # labels are users' text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "axes.titlesize": "medium",
    "legend.fontsize": "small",
    "legend.framealpha": 0.6,
}


def plot(
    results: Mapping[str, Any],
    path: str | Path | None = None,
    kind: str = "auto",
    metric: str = "train_return",
) -> Figure:
    """Draw labelled results or suites, and save the figure if there is a `path`.

    Args:
        results: Experiments by their labels.
        path: Its suffix chooses the format.
        kind: `curves` of `metric`; the final score's `sensitivity` to each swept name; a `heatmap`
            over the first two; or a performance `profile`. `auto` takes those that apply.
            Suites have `aggregates`, `improvement` and each of the `tasks` instead of sweeps'.
        metric: A column of `Result.curves`.
    """
    if not are_suites(results):
        return draw(_of_results(results, kind, metric), _title([*results.values()], metric), path)
    each = [x for suite in results.values() for x in suite.finished().values()]
    if kind == "tasks":
        tasks = dict.fromkeys(task for suite in results.values() for task in suite.results)
        on = {
            task: {label: x.results[task] for label, x in results.items() if task in x.results}
            for task in tasks
        }
        chosen = [(panels.curves, entries(on[task]), metric, task) for task in tasks]
    else:
        chosen = suite_plots.chosen(methods(results), kind, metric)
    tasks = dict.fromkeys(x.environment for x in each)
    return draw(
        chosen,
        _title(each, metric, ", ".join(tasks) if len(tasks) < 6 else f"{len(tasks)} tasks"),
        path,
    )


def _of_results(results: Mapping[str, Record], kind: str, metric: str) -> list[Any]:
    if kind not in KINDS:
        raise unknown("kind of plot", kind, KINDS)
    everything, first = entries(results), next(iter(results.values()))
    if (
        len(tasks := dict.fromkeys(x.result.environment for x in everything)) > 1
        and kind in KINDS[:2]
    ):
        on = {task: [x for x in everything if x.result.environment == task] for task in tasks}
        return [(panels.curves, on[task], metric, task) for task in tasks]  # returns share no axis
    everything = [
        entry._replace(label=", ".join([entry.label, *(f"{k}={text(x)}" for k, x in own.items())]))
        for entry, own in zip(everything, differing_parameters(everything), strict=True)
    ]
    chosen: list[Any] = [(panels.curves, everything, metric)] if kind in ("auto", "curves") else []
    swept = first.swept if len(results) == 1 and not first.unfinished else []
    if kind in ("sensitivity", "heatmap") and len(swept) < 1 + (kind == "heatmap"):
        needed = "two swept names" if kind == "heatmap" else "a swept name"
        raise InputError(f"A {kind} plot needs one finished result with {needed}.")
    scored = bool(swept) and first.scores().notna().all() and not first.runs["diverged"].all()
    is_grid = len(swept) > 1 and all(
        first.runs[name].nunique() <= panels.MAX_TICKS for name in swept[:2]
    )
    if kind == "heatmap" or (kind == "auto" and scored and is_grid):
        chosen.append((panels.heatmap, first, *swept[:2]))
    if kind == "sensitivity" or (kind == "auto" and scored):
        chosen += [(panels.sensitivity, first, name) for name in swept]
    if kind == "profile":
        labelled = [*zip((x.label for x in everything), comparable_scores(everything), strict=True)]
        chosen.append((panels.profile, labelled, "final score"))
    return chosen


def _title(results: list[Record], metric: str, own: str = "") -> str:
    diverged = sum(int(result.runs["diverged"].sum()) for result in results)
    fate = "rank below all others" if metric.endswith("return") else f"have no {metric} curve"
    note = f" ({diverged} diverged runs {fate})" if diverged else ""
    return (own or ", ".join(dict.fromkeys(x.title for x in results))) + note


def draw(chosen: list[Any], title: str, path: str | Path | None, columns: int = 2) -> Figure:
    """A figure of panels, each a function of its axes followed by its other arguments."""
    with matplotlib.rc_context(STYLE):
        width, columns = 12.8 / columns, min(len(chosen), columns)
        rows = -(-len(chosen) // columns)
        figure = Figure(figsize=(width * columns, (1 + width / 2) * rows), layout="constrained")
        for index, (panel, *arguments) in enumerate(chosen):
            panel(figure.add_subplot(rows, columns, index + 1), *arguments)
        figure.suptitle(title, wrap=True)
        if path is not None:
            _save(figure, Path(path).expanduser())
    return figure


def check_path(path: Path, to_be_made: str | None = None) -> None:
    """Refuse a path that a figure cannot be saved to, once the folder `to_be_made` exists."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise InputError(f"Cannot save a plot as {path}. End its name with .png, .pdf or .svg.")
    made = Path(to_be_made or path.anchor).resolve()
    if not path.parent.is_dir() and not made.is_relative_to(path.parent.resolve()):
        raise InputError(f"Cannot save a plot as {path}: there is no folder {path.parent}.")


def _save(figure: Figure, path: Path) -> None:
    check_path(path)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise InputError(f"Cannot save a plot as {path}: {error.strerror}.") from error
