"""One method on several tasks: an ordinary experiment for each, in the folders of one folder."""

import contextlib
import dataclasses
import functools
import json
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from jaxrl.analysis.result import Suite
from jaxrl.core.settings import checked_flag
from jaxrl.core.waiting import shown
from jaxrl.envs import suites
from jaxrl.envs.adapt import make_task, resolved
from jaxrl.envs.suites import Reference
from jaxrl.errors import InputError, about
from jaxrl.experiment import config_file, manifests, single
from jaxrl.experiment.planning import Sweep, make_plan, suite_plans
from jaxrl.runtime import placement, processes
from jaxrl.runtime.plan import Plan
from jaxrl.runtime.progress import Callback
from jaxrl.storage import folder

INDEX = "suite.json"


def train_suite(
    envs: Any,
    config: Any,
    steps: int | None = None,
    seeds: int | Iterable[int] = 1,
    *,
    sweep: Sweep | None = None,
    references: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Suite:
    """`train` on each of several environments.

    Args:
        envs: "classic", "classic-continuous" or "minatar"; a list of environments; or a dict of
            them by label.
        config: An algorithm's name, for each environment's own preset; a function from an
            environment to a config or a preset; or one of those for all.
        steps: For each run of every task. By default each preset's own.
        references: `{task: (random, reference)}` returns, where none ship or in place of those.
    """
    with shown(checked_flag("progress", progress)):
        plans = plans_for(envs, config, seeds, sweep, steps, **options)
        return start(plans, references_for(plans, references), out, progress, callback)


def labelled(envs: Any) -> dict[str, Any]:
    """Environments by the labels that their results go under."""
    if isinstance(envs, str):
        return suites.named(envs)
    if not isinstance(envs, Mapping | list | tuple) or not envs:
        raise InputError("A suite is a name such as 'classic', or a list or dict of environments.")
    if isinstance(envs, Mapping):
        return {str(label): resolved(env) for label, env in envs.items()}
    found = {make_task(env).name: env for env in map(resolved, envs)}
    if len(found) < len(envs):
        raise InputError("Two of these environments have one name. Give a dict of them by label.")
    return found


def plans_for(
    envs: Any, config: Any, seeds: Any, sweep: Any, steps: Any, **options: Any
) -> dict[str, Plan]:
    """Each task's plan, by its label."""
    if isinstance(seeds, Iterable) and not isinstance(seeds, str):
        seeds = [*seeds]  # the first task would use up an iterator
    return suite_plans(
        labelled(envs),
        lambda env: make_plan(env, _own(config, env), seeds, sweep, steps, **options),
    )


def references_for(plans: Mapping[str, Plan], given: Any) -> dict[str, Reference]:
    """Those `given`, and those that ship for the other tasks."""
    shipped = {label: suites.shipped(config_file.from_plan(x)) for label, x in plans.items()}
    return {label: x for label, x in shipped.items() if x} | suites.checked_references(given, plans)


def start(
    plans: Mapping[str, Plan], references: Any, out: Any, progress: bool, callback: Callback | None
) -> Suite:
    """Train new plans. All their folders are made first, so that a resume knows them all."""
    path = None if out is None else folder.locate(out)
    for plan in plans.values():
        processes.on_each(functools.partial(placement.check_fit, plan, saves=path is not None))
    with contextlib.ExitStack() as stack:

        def create(path: Path) -> None:
            stack.enter_context(folder.created(path))
            described = {label: manifests.describe(plan) for label, plan in plans.items()}
            for own, manifest in zip(_folders(path, plans), described.values(), strict=True):
                with folder.created(own):
                    folder.write_manifest(own, manifest)
            tasks = {label: x["experiment"] for label, x in described.items()}
            folder.write_file(path / folder.CONFIG, as_toml(tasks, references))
            index = {"format": folder.FORMAT, "tasks": [*plans], "references": references}
            folder.write_file(path / INDEX, json.dumps(index))

        if path is not None:
            processes.on_first(lambda: create(path))
        return Suite(carry_out(plans, path, progress, callback), references)


def carry_out(
    plans: Mapping[str, Plan], path: Path | None, progress: bool, callback: Any
) -> dict[str, Any]:
    """Each task's result, from as far as its folder has got."""
    folders: Any = _folders(path, plans) if path else [None] * len(plans)
    return {
        label: single.carry_out(plan, own, progress, announced(label, progress, callback))
        for (label, plan), own in zip(plans.items(), folders, strict=True)
    }


def announced(part: str, progress: bool, callback: Callback | None) -> Callback | None:
    """Say that a part of the work begins, and name it in what its `callback` receives."""
    if progress and part:
        print(part, file=sys.stderr, flush=True)
    if not callable(callback):
        return callback
    return lambda now: callback(dataclasses.replace(now, part=f"{part}/{now.part}".strip("/")))


def as_toml(tasks: Mapping[str, Any], references: Mapping[str, Reference]) -> str:
    """A config file for a suite, from that of each task."""
    algorithm = next(iter(tasks.values()))["algorithm"]  # which chooses the command's flags
    # A shipped reference must lapse if a flag changes its task.
    own = {k: [*x] for k, x in references.items() if x != suites.shipped(tasks[k])}
    return tomli_w.dumps(
        {
            "algorithm": algorithm,
            "suite": tasks,
            "references": own,
        }
    )


def resume(path: Path, steps: Any, *, progress: bool, callback: Any, **given: Any) -> Suite:
    """See `jaxrl.resume`."""
    index, results = folder.read_index(path / INDEX, "tasks", "references"), {}
    single.check_callback(callback)
    with contextlib.ExitStack() as stack:
        processes.on_first(lambda: stack.enter_context(folder.locked(path)))
        parts = _parts(path, index, given.pop("env"), given.pop("config"))
        if (steps := index.get("extending_to") if steps is None else steps) is not None:
            for label, (own, objects) in parts.items():  # so that none is extended if one cannot be
                with about(label):
                    manifest = folder.read_manifest(own)
                    plan = single.resumed_plan(own, manifest, steps, **objects, **given)
                steps = plan.options.steps
            _write_index(path, index | {"extending_to": steps})
        for label, (own, objects) in parts.items():
            feedback: Any = {"progress": progress, "callback": announced(label, progress, callback)}
            results[label] = single.resume(own, steps, **objects, **feedback, **given)
        _write_index(path, {key: x for key, x in index.items() if key != "extending_to"})
    return Suite(results, suites.checked_references(index["references"], results))


def load(path: Path, *, env: Any, config: Any, sweep: Any) -> Suite:
    """See `jaxrl.load`."""
    index = folder.read_index(path / INDEX, "tasks", "references")
    results: dict[str, Any] = dict.fromkeys(index["tasks"])
    for label, (own, objects) in _parts(path, index, env, config).items():
        with contextlib.suppress(single.NotStartedError):
            result = single.load(own, **objects, sweep=sweep)
            if result.experiment["steps"] >= index.get("extending_to", 0):
                results[label] = result
    return Suite(results, suites.checked_references(index["references"], results))


def objects_for(experiments: Mapping[str, Any], envs: Any, config: Any) -> dict[str, Any]:
    """Each stored task's `env` and `config`, from those that were passed again for the suite."""
    given = dict.fromkeys(experiments) if envs is None else labelled(envs)
    if given.keys() != experiments.keys():
        raise InputError(f"This suite's tasks are {', '.join(experiments)}. Pass the same again.")
    return {
        label: {
            "env": given[label],
            "config": _own(config, given[label] or config_file.to_env(x))
            if callable(config)
            else config,
        }
        for label, x in experiments.items()
    }


def _write_index(path: Path, index: dict[str, Any]) -> None:
    processes.on_first(lambda: folder.write_file(path / INDEX, json.dumps(index)))


def _parts(path: Path, index: Any, envs: Any, config: Any) -> dict[str, tuple[Path, Any]]:
    folders = dict(zip(index["tasks"], _folders(path, index["tasks"]), strict=True))
    experiments = {label: folder.read_manifest(own)["experiment"] for label, own in folders.items()}
    return {
        label: (folders[label], x) for label, x in objects_for(experiments, envs, config).items()
    }


def _own(config: Any, env: Any) -> Any:
    return config(env) if callable(config) and not isinstance(config, type) else config


def _folders(path: Path, labels: Iterable[str]) -> list[Path]:
    """Labels are users' text, so only their letters and digits reach a path."""
    return [path / f"{i:02d}-{re.sub(r'[^A-Za-z0-9]+', '-', x)[:60]}" for i, x in enumerate(labels)]
