"""The panels of a figure. Lines are interquartile means, and bands their 95% intervals."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator

from jaxrl.analysis import stats
from jaxrl.analysis.record import Record
from jaxrl.analysis.report import (
    Entry,
    number,
    text,
)
from jaxrl.errors import InputError

MAX_LINES = 10  # one for each colour
HIGHLIGHTS = 4  # among more lines than that
MAX_TICKS = 12
POOLED = ", other swept values pooled"


def curves(axes: Axes, everything: list[Entry], metric: str, task: str = "") -> None:
    tracks = [on_common_steps(entry, metric) for entry in everything]
    if all(np.isnan(values).all() for _, values in tracks):
        raise InputError(f"There is no {metric} to draw: it was not logged, or every run diverged.")
    drawn = []
    for entry, (steps, values) in zip(everything, tracks, strict=True):
        # A diverged run has the lowest return. Other metrics have no worst.
        kept = values if metric.endswith("return") else values[:, ~np.isnan(values).any(0)]
        lost = int(entry.rows["diverged"].sum())
        note = f" ({lost} of {len(entry.rows)} diverged)" if lost and entry.label else ""
        if kept.size:
            drawn.append((entry.label + note, steps, np.where(np.isnan(kept), -np.inf, kept)))
    title = f"interquartile mean of {len(everything[0].rows)} runs, 95% interval"
    if len({len(entry.rows) for entry in everything}) > 1:
        title = "interquartile means, 95% intervals"
    if len(drawn) > MAX_LINES:
        title += f"\nin colour, the {HIGHLIGHTS} of {len(drawn)} settings with the highest curves"
        middles = [stats.iqm(values, resamples=0).value for *_, values in drawn]
        order = np.argsort([-middle.mean() for middle in middles], kind="stable")
        for index in order[HIGHLIGHTS:]:
            axes.plot(drawn[index][1], middles[index], color="0.7", linewidth=0.8)
        drawn = [drawn[index] for index in order[:HIGHLIGHTS]]
    bands(axes, [(label, x, stats.iqm(values, resamples=500)) for label, x, values in drawn])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    title = f"{task}\n{title}".strip()
    axes.set(xlabel="environment steps", ylabel=metric.replace("_", " "), title=title)


def on_common_steps(entry: Entry, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and `[steps, runs]` values interpolated to them. Diverged runs are NaN."""
    entry.result.check_metric(metric)
    healthy, points = entry.rows["run"][~entry.rows["diverged"]], entry.result.curves
    logged = points[points["run"].isin(healthy) & np.isfinite(points[metric])]
    steps = np.unique(logged["step"] if len(logged) else points["step"])
    spans = logged.groupby("run")["step"].agg(["min", "max"])
    if len(spans) and spans["min"].max() <= spans["max"].min():  # where every run has values
        steps = steps[(steps >= spans["min"].max()) & (steps <= spans["max"].min())]
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, 200).astype(int))]
    values = [np.interp(steps, one["step"], one[metric]) for _, one in logged.groupby("run")]
    values += [np.full(len(steps), np.nan)] * (len(entry.rows) - len(values))
    return steps, np.stack(values, 1)


def profile(axes: Axes, labelled: list[tuple[str, np.ndarray]], score: str) -> None:
    if len(labelled) > MAX_LINES:
        raise InputError(f"A profile shows up to {MAX_LINES} settings. Use a sensitivity plot.")
    earned = [x for _, own in labelled for x in own.ravel() if x != -np.inf]
    low, high = min(earned, default=0), max(earned, default=0)
    margin = 0.02 * (high - low or 1)
    thresholds = np.linspace(low - margin, high + margin, 200)
    bands(
        axes, [(x, thresholds, stats.performance_profile(own, thresholds)) for x, own in labelled]
    )
    axes.set(xlabel=score, ylabel="share of runs above it", title="performance profile")


def bands(axes: Axes, lines: list[tuple[str, np.ndarray, stats.Estimate]]) -> None:
    handles = []
    for _, x, estimate in lines:
        handles += axes.plot(x, estimate.value, marker="o" if len(x) < 5 else None)
    for handle, (_, x, (value, low, high)) in zip(handles, lines, strict=True):
        low = _open_below(axes, np.where(value == -np.inf, np.nan, low))
        axes.fill_between(x, low, high, color=handle.get_color(), alpha=0.15, lw=0)
    legend(axes, handles, [label for label, *_ in lines])


def legend(axes: Axes, handles: list[Any], labels: list[str]) -> None:
    if any(labels):  # set afterwards, because a legend skips labels that start with an underscore
        for shown, label in zip(
            axes.legend(handles, ["x"] * len(labels)).texts, labels, strict=True
        ):
            shown.set_text(label)


def _open_below(axes: Axes, low: np.ndarray) -> np.ndarray:
    """Lower bounds, where those that diverged runs leave open run off the picture."""
    if not np.any(low == -np.inf):
        return low
    bottom, top = axes.get_ylim()
    axes.set_ylim(bottom, auto=False)
    return np.maximum(low, bottom - (top - bottom))


def sensitivity(axes: Axes, result: Record, name: str) -> None:
    is_numeric = result.runs[name].dtype.kind in "if"
    groups = list(result.scores().groupby(result.runs[name], sort=is_numeric))
    values = [value for value, _ in groups]
    middle, low, high = np.array([stats.iqm(scores) for _, scores in groups]).T
    x = np.array(values, float) if is_numeric else np.arange(len(values))
    (line,) = axes.plot(x, middle, "o-" if is_numeric and len(x) <= MAX_TICKS else "o")
    shown = np.isfinite(middle)
    axes.update_datalim(
        np.c_[np.r_[x, x], np.nan_to_num(np.r_[low, high], nan=np.nan, neginf=np.nan)]
    )
    axes.update_datalim(np.c_[x, 0 * x], updatey=False)
    axes.autoscale_view()
    axes.vlines(x[shown], _open_below(axes, low[shown]), high[shown], color=line.get_color())
    for at in x[~shown]:
        axes.text(
            at,
            0.03,
            "over a quarter diverged",
            rotation=90,
            ha="center",
            transform=axes.get_xaxis_transform(),
        )
    if is_numeric and x.min() > 0 and x.max() / x.min() >= 10:
        log_scale(axes)
    if len(x) <= MAX_TICKS or not is_numeric:
        _ticks(axes.xaxis, x, values)
    pooled = POOLED if len(result.swept) > 1 else ""
    axes.set(xlabel=name, ylabel="final score", title=f"interquartile mean, 95% interval{pooled}")


def heatmap(axes: Axes, result: Record, across: str, up: str) -> None:
    keys = [result.runs[name] for name in (up, across)]
    keys = [key if key.dtype.kind in "if" else key.map(text) for key in keys]
    cells: pd.DataFrame = (
        result.scores().groupby(keys).agg(lambda x: stats.iqm(x, 0).value).unstack()
    )
    image = axes.imshow(cells, origin="lower", aspect="auto")
    for (row, column), value in np.ndenumerate(cells.to_numpy()):
        if not np.isnan(value) and cells.size <= MAX_TICKS**2:
            colour = "black" if value == -np.inf or np.asarray(image.norm(value)) > 0.6 else "white"
            axes.text(column, row, number(value), ha="center", va="center", color=colour)
    _ticks(axes.xaxis, range(cells.shape[1]), cells.columns)
    _ticks(axes.yaxis, range(cells.shape[0]), cells.index)
    axes.grid(False)
    axes.figure.colorbar(image, ax=axes)
    pooled = POOLED if len(result.swept) > 2 else ""
    axes.set(xlabel=across, ylabel=up, title=f"final score, interquartile mean{pooled}")


def log_scale(axes: Axes) -> None:
    """Its usual labels are TeX, which these figures show as it is typed."""
    axes.set_xscale("log")
    axes.minorticks_off()
    low, high = axes.dataLim.intervalx
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")


def _ticks(axis: Any, positions: Any, values: Any) -> None:
    labels = [text(value).replace("), ", "),\n") for value in values]
    axis.set_ticks(positions, labels, parse_math=False, fontsize="small")
