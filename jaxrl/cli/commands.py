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
from jaxrl.analysis import comparison, report
from jaxrl.analysis.result import Result, Suite
from jaxrl.analysis.study import Tuning
from jaxrl.cli import train_flags
from jaxrl.core.settings import checked_number
from jaxrl.core.waiting import shown
from jaxrl.envs import adapters
from jaxrl.envs.make import env_names
from jaxrl.errors import InputError
from jaxrl.experiment import api, config_file, search_spaces, single, suites, tuning
from jaxrl.networks import notation
from jaxrl.runtime import progress, tracking
from jaxrl.runtime.plan import RESUMABLE_OPTIONS

CACHE_BYTES = 2**30


def train(arguments: list[str]) -> None:
    document, flags = train_flags.parse(arguments)
    _prepare(flags)
    source = notation.read({"start_from": document.get("start_from")})["start_from"]
    with shown(not flags.quiet):
        feedback = flags.out, not flags.quiet, _logger(flags)
        if "suite" in document:
            plans = config_file.to_plans(document)
            result: Any = suites.start(
                plans, suites.references_for(plans, document["references"]), *feedback
            )
        elif document["references"]:
            raise InputError("References are for a suite.")
        else:
            result = single.start(config_file.to_plan(document), *feedback, source)
        _report(result, flags)


def tune(arguments: list[str]) -> None:
    document, flags = train_flags.parse(arguments, "tune")
    _prepare(flags)
    if "start_from" in document:
        raise InputError("A study cannot start from trained agents.")
    seeds = document.pop("seeds", 4)
    with shown(not flags.quiet):
        plans = (
            config_file.to_plans(document)
            if "suite" in document
            else {"": config_file.to_plan(document)}
        )
        space = search_spaces.read(document["space"], type(next(iter(plans.values())).config))
        space = space or search_spaces.default_space([*plans.values()])
        space = {name: x for name, x in space.items() if name not in flags.fixed}
        search = space, document.get("trials", 64), seeds, notation.parse(flags.batch)
        feedback = flags.out, not flags.quiet, _logger(flags)
        _report(tuning.start(plans, *search, document["references"], *feedback), flags)


def resume(flags: argparse.Namespace) -> None:
    _prepare(flags)
    steps = None if flags.steps is None else notation.parse(flags.steps)
    given = {name: getattr(flags, name) for name in RESUMABLE_OPTIONS}
    options = {name: notation.parse(str(x)) for name, x in given.items() if x is not None}
    feedback: Any = {"progress": not flags.quiet, "callback": _logger(flags)}
    _report(api.resume(flags.folder, steps, **feedback, **options), flags)


def evaluate(flags: argparse.Namespace) -> None:
    _cache_compilations()
    if not isinstance(result := api.load(flags.folder), Result):
        raise InputError(
            f"{flags.folder} holds several experiments. Name one of the folders in it."
        )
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

    path = flags.out or Path(flags.folders[0]).expanduser() / "plot.png"
    found = _load(flags.folders)
    if len(found) == 1 and isinstance(study := found[flags.folders[0]], Tuning):
        study.plot(path)
    else:
        results = _comparable(found, flags.reference)
        results = results if len(results) > 1 else {"": results.popitem()[1]}
        plots.plot(results, path, flags.kind, flags.metric)
    print(path)


def compare(flags: argparse.Namespace) -> None:
    table = comparison.compare(_comparable(_load(flags.folders), flags.reference), flags.threshold)
    if flags.out:
        comparison.save_table(table, flags.out)
    if flags.json:
        print(json.dumps(_records(table)))
        return
    print(report.format_table(report.with_intervals(table) if "tasks" in table else table))
    print("iqm: interquartile mean. p_better: chance of beating a run of the first row.")
    print("Intervals are 95%. Diverged runs rank below all others.")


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
    "tune": tune,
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
    loggers = [tracking.tensorboard(flags.tensorboard)] if flags.tensorboard else []
    loggers += [tracking.wandb(flags.wandb)] if flags.wandb else []

    def log(now: progress.Progress) -> None:
        for logger in loggers:
            logger(now)

    return log if loggers else None


def _report(result: Any, flags: argparse.Namespace) -> None:
    if jax.process_index():
        return
    try:
        print(json.dumps(_plain(result)) if flags.json else result.summary())
    finally:  # even if nobody is reading
        if flags.plot:
            is_raw = isinstance(result, Suite) and len(result.references) < len(result.results)
            result.plot(flags.plot, **({"kind": "tasks"} if is_raw else {}))


def _plain(result: Any) -> dict[str, Any]:
    if isinstance(result, Tuning):
        tables = {name: _records(getattr(result, name)) for name in ("trials", "finalists")}
        facts = {name: getattr(result, name) for name in ("changes", "importance", "budget")}
        return {**tables, **facts, "confirmation": _plain(result.confirmation)}
    if isinstance(result, Suite):
        is_normalized = len(result.references) == len(result.results)
        aggregates = _records(comparison.compare({"": result})) if is_normalized else None
        tasks = {name: _plain(x) for name, x in result.results.items()}
        return {"tasks": tasks, "references": result.references, "aggregates": aggregates}
    totals = ("steps", "updates", "compile_seconds", "run_seconds", "steps_per_second")
    document = {"runs": _records(result.runs), **{name: getattr(result, name) for name in totals}}
    return {**document, "backend": jax.default_backend()}


def _load(folders: list[str]) -> dict[str, Any]:
    if len({Path(folder).resolve() for folder in folders}) < len(folders):
        raise InputError("A folder is named twice. Give each one once.")
    return {folder: api.load(folder) for folder in folders}


def _comparable(found: dict[str, Any], reference_flags: Any) -> dict[str, Any]:
    """A study stands for its winner, on fresh seeds."""
    found = {name: x.confirmation if isinstance(x, Tuning) else x for name, x in found.items()}
    if not (references := train_flags.references(reference_flags)):
        return found
    if not all(isinstance(x, Suite) for x in found.values()):
        raise InputError("References are for suites.")
    return {name: x.with_references(references) for name, x in found.items()}


def _records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return [_finite(row) for row in table.to_dict("records")]


def _finite(row: dict[Any, Any]) -> dict[Any, Any]:
    """JSON has no NaN or infinity."""
    return {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in row.items()}
