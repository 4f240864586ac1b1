"""Starting, resuming and opening an experiment on one task."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrl.algorithms.parts.configs import Config
from jaxrl.analysis.result import Result
from jaxrl.core.settings import checked_flag, checked_number
from jaxrl.core.waiting import shown, waiting
from jaxrl.envs.adapt import Env
from jaxrl.errors import InputError, TooLargeError
from jaxrl.experiment import manifests
from jaxrl.experiment.planning import Sweep, make_plan
from jaxrl.experiment.starts import starting_from
from jaxrl.networks.notation import CUSTOM
from jaxrl.networks.optimizers import OptimizerConfig
from jaxrl.presets import Preset
from jaxrl.runtime import placement, processes
from jaxrl.runtime.execute import Execution, Outcome, stored
from jaxrl.runtime.plan import RESUMABLE_OPTIONS, Plan
from jaxrl.runtime.progress import Callback, display
from jaxrl.storage import folder, tables

FRESH_EPISODES = (
    "This environment runs outside JAX, so its state was not stored. Agents, replay and counters "
    "go on from their checkpoints, in fresh episodes."
)


class NotStartedError(InputError):
    """A folder has no checkpoint to show."""


def train(
    env: Env,
    config: Config | Preset | str,
    steps: int | None = None,
    seeds: int | Iterable[int] = 1,
    *,
    sweep: Sweep | None = None,
    out: str | Path | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    start_from: Any = None,
    **options: Any,
) -> Result:
    """Train every seed of every swept setting, on all local cores or accelerators.

    Args:
        env: An environment's name, a gymnax `(env, params)` pair, or another suite's object.
        config: An algorithm's `Config`, a `Preset`, or an algorithm's name for its preset.
        steps: Environment steps in each run. A preset supplies its own.
        seeds: A count, for seeds 0 to n - 1, or a list.
        sweep: A grid, `{"gamma": [0.9, 0.99], "env.gravity": [9.8, 3.7]}`, or a list of settings.
        out: A new folder for the config, the metrics and checkpoints.
        progress: Whether to show progress on standard error.
        callback: Called on the host with a `Progress` after each chunk of training.
        start_from: A result or a run folder, whose run i starts run i; or one state for all runs.
            Schedules start again, and the environment's parameters may differ.
        **options: `eval_episodes`, `eval_every`, `greedy` and the other fields of `Options`.
    """
    with shown(checked_flag("progress", progress)):
        plan = make_plan(env, config, seeds, sweep, steps, **options)
        return start(plan, out, progress, callback, start_from)


def start(
    plan: Plan,
    out: str | Path | None,
    progress: bool,
    callback: Callback | None,
    start_from: Any = None,
) -> Result:
    """Train a new plan."""
    check_callback(callback)
    is_path = isinstance(start_from, str | os.PathLike)
    if start_from is not None:
        plan = starting_from(plan, load(start_from) if is_path else start_from)
    path = None if out is None else folder.locate(out)
    with waiting("Tracing"):
        processes.on_each(lambda: placement.check_fit(plan, saves=path is not None))
    manifest = manifests.describe(plan)
    if plan.starts:
        source = os.fspath(start_from) if is_path else CUSTOM + type(start_from).__name__
        manifest["experiment"]["start_from"], manifest["starts"] = source, len(plan.starts)
    with contextlib.ExitStack() as stack:

        def create(path: Path) -> None:
            stack.enter_context(folder.created(path))
            folder.write_starts(path, plan.starts)
            folder.write_manifest(path, manifest)

        if path is not None:
            processes.on_first(functools.partial(create, path))
        return _execute(plan, manifest, path, progress, callback)


def resume(
    path: str | Path,
    steps: int | None = None,
    *,
    env: Env | None = None,
    config: Config | None = None,
    sweep: Sweep | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Result:
    """See `jaxrl.resume`."""
    check_callback(callback)
    path = folder.locate(path)
    folder.read_manifest(path)  # so that no lock file lands in some other folder
    with contextlib.ExitStack() as stack:
        stack.enter_context(shown(checked_flag("progress", progress)))
        processes.on_first(lambda: stack.enter_context(folder.locked(path)))
        manifest = folder.read_manifest(path)
        plan = resumed_plan(path, manifest, steps, env=env, config=config, sweep=sweep, **options)
        steps, before = plan.options.steps, manifest["experiment"]["steps"]
        if plan.setups[0].task.is_outside and (steps > before or "finished" not in manifest):
            warnings.warn(FRESH_EPISODES, stacklevel=2)
        manifest = processes.on_each(lambda: folder.reopen(path, manifest, steps))[0]
        processes.on_first(lambda: folder.write_manifest(path, manifest))
        with _resuming():
            return _execute(plan, manifest, path, progress, callback)


def resumed_plan(
    path: Path, manifest: Any, steps: Any, *, env: Any, config: Any, sweep: Any, **options: Any
) -> Plan:
    """The plan that takes a folder on to `steps`, or the reason for none. It writes nothing."""
    before = manifest["experiment"]["steps"]
    steps = manifest.get("extending_to", before) if steps is None else steps
    steps = checked_number("steps", steps, int, low=before)
    with _resuming():
        plan = manifests.replan(folder.lasting(manifest, steps), env, config, sweep)
        plan = dataclasses.replace(
            plan, options=plan.options.replace(**options), starts=folder.read_starts(path, manifest)
        )
        if steps > before:
            _refuse_spent_rates(plan, before)
        with waiting("Tracing"):
            processes.on_each(lambda: placement.check_fit(plan, saves=True))
    processes.on_each(lambda: folder.check_resumable(path, manifest))
    return plan


@contextlib.contextmanager
def _resuming() -> Iterator[None]:
    """A folder's sizes are fixed, so a lack of memory has other remedies."""
    try:
        yield
    except TooLargeError as error:
        raise TooLargeError(error.problem, error.on_resume) from None


def carry_out(plan: Plan, path: Path | None, progress: bool, callback: Callback | None) -> Result:
    """`start`, or else finish the folder in which that was begun."""
    if path is None or not all(processes.on_each((path / folder.MANIFEST).exists)):
        return start(plan, path, progress, callback)
    options = {name: getattr(plan.options, name) for name in RESUMABLE_OPTIONS}
    given: Any = {"env": plan.env, "config": plan.config, "sweep": plan.settings}
    return resume(path, **given, progress=progress, callback=callback, **options)


def _refuse_spent_rates(plan: Plan, steps: int) -> None:
    for config in (setup.config for setup in plan.setups):
        if isinstance(config, OptimizerConfig) and config.decay(steps) == 0:
            raise InputError(
                f"More steps would learn nothing: decay_steps ({config.decay_steps:,}) is spent, "
                "and rate_after_decay is 0. Train anew with --config and the folder's config.toml, "
                "and with more steps and decay_steps."
            )


def load(
    path: str | Path,
    *,
    env: Env | None = None,
    config: Config | None = None,
    sweep: Sweep | None = None,
) -> Result:
    """See `jaxrl.load`."""
    path = folder.locate(path)
    manifest = folder.read_manifest(path)
    plan = functools.cache(lambda: manifests.replan(manifest, env, config, sweep))
    if (env, config, sweep) != (None, None, None):
        plan()
    waves = range(len(manifest["waves"]))
    if "finished" in manifest:
        steps, seconds = manifest["experiment"]["steps"], manifest["finished"]["seconds"]
        agents = {wave: folder.checkpoint(path, wave, steps) for wave in waves}
        return Result(manifest, folder.final_tables(path, manifest), agents, plan, **seconds)
    manifest = folder.lasting(
        manifest, manifest.get("extending_to", manifest["experiment"]["steps"])
    )
    saved = {wave: folder.last_good(path, wave, manifest["experiment"]["steps"]) for wave in waves}
    outcomes = {wave: stored(*found) for wave, found in saved.items() if found}
    if not outcomes:
        raise NotStartedError(f"{path} has no checkpoint yet. Train it with: jaxrl resume {path}")
    return _result(manifest, outcomes, plan)


def check_callback(callback: Any) -> None:
    """Refuse what cannot be called, before anything is written."""
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of a Progress, not {callback!r}.")


def _execute(
    plan: Plan,
    manifest: dict[str, Any],
    out: Path | None,
    progress: bool,
    callback: Callback | None,
) -> Result:
    with display() if checked_flag("progress", progress) else contextlib.nullcontext() as show:
        callbacks = [one for one in (show, callback) if one is not None]
        outcomes = Execution(plan, manifest, out, callbacks).run()
    manifest = folder.lasting(manifest, plan.options.steps)
    result = _result(manifest, outcomes, lambda: plan)
    if out is not None:
        seconds = {"compile_seconds": result.compile_seconds, "run_seconds": result.run_seconds}
        processes.on_first(lambda: folder.finish(out, manifest, result.tables, seconds))
    return result


def _result(manifest: dict[str, Any], outcomes: dict[int, Outcome], plan: Any) -> Result:
    def seconds(name: str) -> float:  # processes overlap, so the slowest one counts
        totals = [0.0] * jax.process_count()
        for wave, outcome in outcomes.items():
            totals[processes.owner(wave)] += getattr(outcome, name)
        return max(totals)

    done = [x for x in outcomes.values() if x.reached >= manifest["experiment"]["steps"]]
    return Result(
        manifest,
        tables.join(outcome.tables for outcome in outcomes.values()),
        {wave: outcome.agents for wave, outcome in outcomes.items()},
        plan,
        compile_seconds=seconds("compile_seconds"),
        run_seconds=seconds("run_seconds"),
        finished=sum(len(outcome.tables.runs) for outcome in done),
    )
