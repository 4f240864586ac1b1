"""What each command does."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from jaxrl.algorithms import registry
from jaxrl.analysis import report
from jaxrl.analysis.result import Result
from jaxrl.cli import train_flags
from jaxrl.core.settings import checked_number
from jaxrl.core.waiting import shown
from jaxrl.envs import adapters
from jaxrl.envs.make import env_names
from jaxrl.errors import InputError
from jaxrl.experiment import api, config_file
from jaxrl.networks import notation
from jaxrl.runtime import progress
from jaxrl.runtime.plan import RESUMABLE_OPTIONS

CACHE_BYTES = 2**30


def train(arguments: list[str]) -> None:
    document, flags = train_flags.parse(arguments)
    _prepare(flags)
    source = notation.read({"start_from": document.get("start_from")})["start_from"]
    with shown(not flags.quiet):
        plan = config_file.to_plan(document)
        _report(api.start(plan, flags.out, not flags.quiet, _logger(flags), source), flags)


def resume(flags: argparse.Namespace) -> None:
    _prepare(flags)
    steps = None if flags.steps is None else notation.parse(flags.steps)
    given = {name: getattr(flags, name) for name in RESUMABLE_OPTIONS}
    options = {name: notation.parse(str(x)) for name, x in given.items() if x is not None}
    feedback: Any = {"progress": not flags.quiet, "callback": _logger(flags)}
    _report(api.resume(flags.folder, steps, **feedback, **options), flags)


def evaluate(flags: argparse.Namespace) -> None:
    _cache_compilations()
    result = api.load(flags.folder)
    episodes = checked_number("--episodes", notation.parse(flags.episodes), int, low=1)
    greedy = result.experiment["greedy"] if flags.greedy is None else flags.greedy
    scores = result.evaluate(flags.run, episodes, flags.seed, greedy)
    if flags.gif:
        result.save_gif(flags.gif, flags.run, flags.seed, greedy)
    row = result.runs.set_index("run").loc[flags.run]
    steps, diverged = int(row.get("kept_step", row["steps"])), bool(row["diverged"])
    if flags.json:
        about = {"run": flags.run, "steps": steps, "diverged": diverged, "episodes": episodes}
        print(json.dumps(_finite({**about, "greedy": greedy, **scores})))
    else:
        how = f"{episodes:,} episodes, {'greedy' if greedy else 'sampled'} actions"
        print(f"{result.title}, run {flags.run} after {steps:,} steps: {how}")
        print("\n".join(f"{name}: {report.number(score)}" for name, score in scores.items()))
    if diverged:
        print(f"Run {flags.run} diverged, so these scores mean nothing.", file=sys.stderr)


def plot(flags: argparse.Namespace) -> None:
    from jaxrl.analysis import plots  # matplotlib is slow to import

    results = _load(flags.folders)
    path = flags.out or Path(flags.folders[0]).expanduser() / "plot.png"
    plots.plot(
        results if len(results) > 1 else {"": results.popitem()[1]}, path, flags.kind, flags.metric
    )
    print(path)


def compare(flags: argparse.Namespace) -> None:
    table = report.compare(_load(flags.folders), flags.threshold)
    if flags.json:
        print(json.dumps(_records(table)))
        return
    print(report.format_table(table))
    print("iqm: interquartile mean. p_better: chance of beating a run of the first row.")
    print("low and high bound 95% intervals. Diverged runs rank below all others.")


def bench(flags: argparse.Namespace) -> None:
    from jaxrl.cli.bench import bench

    bench(flags)


def list_names(flags: argparse.Namespace) -> None:
    if flags.suite:
        print(*env_names(flags.suite), sep="\n")
        return
    print("Algorithms:", *(name.replace("_", "-") for name in registry.names()), sep="\n  ")
    print("Environments:", *sorted(env_names()), sep="\n  ")
    print("Other suites, as SUITE/NAME. For their names: jaxrl list SUITE")
    for suite in adapters.PACKAGES:
        status = "installed" if adapters.is_installed(suite) else adapters.install_command(suite)
        print(f"  {suite:12}{status}")


COMMANDS: dict[str, Callable[[Any], None]] = {
    "train": train,
    "resume": resume,
    "eval": evaluate,
    "plot": plot,
    "compare": compare,
    "bench": bench,
    "list": list_names,
}


def _prepare(flags: argparse.Namespace) -> None:
    """Refuse now what would fail after training, and turn on the compilation cache."""
    if flags.plot:
        from jaxrl.analysis import plots

        plots.check_path(Path(flags.plot).expanduser(), to_be_made=getattr(flags, "out", None))
    _cache_compilations()


def _cache_compilations() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxrl"))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _logger(flags: argparse.Namespace) -> progress.Callback | None:
    return progress.tensorboard(flags.tensorboard) if flags.tensorboard else None


def _report(result: Result, flags: argparse.Namespace) -> None:
    try:
        print(_as_json(result) if flags.json else result.summary())
    finally:  # even if nobody is reading
        if flags.plot:
            result.plot(flags.plot)


def _as_json(result: Result) -> str:
    totals = ("steps", "updates", "compile_seconds", "run_seconds", "steps_per_second")
    document = {"runs": _records(result.runs), **{name: getattr(result, name) for name in totals}}
    return json.dumps({**document, "backend": jax.default_backend()})


def _load(folders: list[str]) -> dict[str, Result]:
    if len({Path(folder).resolve() for folder in folders}) < len(folders):
        raise InputError("A folder is named twice. Give each one once.")
    return {folder: api.load(folder) for folder in folders}


def _records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return [_finite(row) for row in table.to_dict("records")]


def _finite(row: dict[Any, Any]) -> dict[Any, Any]:
    """JSON has no NaN or infinity."""
    return {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in row.items()}
