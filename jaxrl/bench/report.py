"""A benchmark's report as tables, a picture, and a comparison with another."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxrl.bench.measure import FORMAT, PHASES
from jaxrl.errors import InputError

Report = dict[str, Any]
KEYS = ["workload", "seeds", "num_envs"]


def read(path: str | Path) -> Report:
    """A report that `jaxrl bench --out` saved."""
    try:
        report = json.loads(Path(path).read_text("utf-8-sig"))
        if report["format"] == 1:
            report = _without_warm_up(report)
        elif report["format"] != FORMAT:
            raise ValueError(f"it has format {report['format']}, and this jaxrl reads {FORMAT}")
        describe(report)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as the JSON of jaxrl bench: {error}") from error
    return report


def describe(report: Report) -> str:
    """Every figure, for a terminal."""
    table = pd.DataFrame(
        {
            **{key: row[key] for key in KEYS},
            "compile s": f"{row['compile_seconds']:.1f}",
            "steps/s": f"{row['steps_per_second']['median']:,.0f}",
            "spread": _relative(row["steps_per_second"]),
            "updates/s": f"{row['updates_per_second']['median']:,.0f}",
            "GFLOP/s": f"{row['flops'] / 1e9:,.0f}",
            "of peak": f"{row['flops'] / report['peak_flops']:.1%}",
            "peak MiB": f"{row['peak_bytes'] / 2**20:,.1f}",
        }
        for row in report["throughput"]
    )
    solve = report["solve"]
    took = (
        f", in {solve['seconds']['median']:.2f} s ({_relative(solve['seconds'])})"
        if solve["solved"]
        else ""
    )
    return "\n\n".join(
        [
            f"{_title(report)}. Matrix peak: {report['peak_flops'] / 1e9:,.0f} GFLOP/s.",
            table.to_string(index=False),
            f"Medians of {report['repeats']} repeats. The spread is half their range.",
            "Microseconds in one run's iteration:\n" + _microseconds(report).round(1).to_string(),
            f"{solve['solved']} of {report['repeats']} DQN seeds reached "
            f"{solve['threshold']} on CartPole{took}.",
        ]
    )


def compare(first: Report, second: Report) -> str:
    """The second report's speed as a multiple of the first's, on the work that both did."""
    both = _throughput(first).merge(_throughput(second), on=KEYS, suffixes=(" A", " B"))
    if both.empty:
        raise InputError("The two reports share no workload. Run jaxrl bench with the same ones.")
    both["B / A"] = both["median B"] / both["median A"]
    apart = (both["min B"] > both["max A"]) | (both["max B"] < both["min A"])
    both[""] = np.where(apart, "", "within the spread")
    shown = both[[*KEYS, "median A", "median B", "B / A", ""]]
    shown = shown.rename(columns={"median A": "A steps/s", "median B": "B steps/s"})
    table = shown.to_string(index=False, float_format=lambda x: f"{x:,.{0 if x > 1e3 else 2}f}")
    return f"A: {_title(first)}\nB: {_title(second)}\n\n{table}"


def draw(report: Report) -> Figure:
    """Scaling over seeds and over environments, and the parts of an iteration."""
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    over_seeds, over_envs, parts = figure.subplots(1, 3)
    for name, rows in _throughput(report).groupby("workload"):
        standard = rows[rows["num_envs"] == rows["num_envs"].iloc[0]]
        for axes, shown, x in (
            (over_seeds, standard, "seeds"),
            (over_envs, rows[rows["seeds"] == 1], "num_envs"),
        ):
            shown = shown.sort_values(x)
            spread = [shown["median"] - shown["min"], shown["max"] - shown["median"]]
            axes.errorbar(shown[x], shown["median"], spread, fmt="o-", capsize=3, label=name)
            axes.set(xscale="log", yscale="log", xlabel=x, ylabel="environment steps per second")
            axes.legend()
            if name == report["throughput"][0]["workload"]:
                axes.set_xticks(shown[x], map(str, shown[x]))
                axes.set_xticks([], minor=True)
    times = _microseconds(report)
    (100 * times.div(times.sum(axis=1), axis=0)).plot.barh(
        ax=parts, stacked=True, xlabel="% of an iteration"
    )
    figure.suptitle(_title(report))
    return figure


def _without_warm_up(report: Report) -> Report:
    """Format 1 counted the warm-up's steps. Each of its updates followed one step of each env."""
    for row in report["throughput"]:
        rates = row["updates_per_second"]
        row["steps_per_second"] = {name: row["num_envs"] * x for name, x in rates.items()}
    return report


def _throughput(report: Report) -> pd.DataFrame:
    return pd.DataFrame(
        {key: row[key] for key in KEYS} | row["steps_per_second"] for row in report["throughput"]
    )


def _microseconds(report: Report) -> pd.DataFrame:
    return 1e6 * pd.DataFrame(report["phases"]).T[list(PHASES)]


def _title(report: Report) -> str:
    units = "cores" if report["backend"] == "cpu" else "devices"
    timed = ", with each run's start in its time" if report["format"] == 1 else ""
    return (
        f"{report['device']}, {report['workers']} {units}, jax {report['versions']['jax']}{timed}"
    )


def _relative(spread: dict[str, float]) -> str:
    return f"±{(spread['max'] - spread['min']) / 2 / spread['median']:.0%}"
