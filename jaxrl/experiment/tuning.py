"""A study: batches of trials as sweeps, then the best few again, then the winner on fresh seeds."""

import contextlib
import dataclasses
import functools
import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from jaxrl.analysis import stats
from jaxrl.analysis.result import Suite
from jaxrl.analysis.study import Tuning
from jaxrl.core.settings import checked_flag, checked_number
from jaxrl.core.waiting import shown
from jaxrl.envs.adapt import make_task
from jaxrl.envs.identity import identity
from jaxrl.envs.suites import SUITES, checked_references
from jaxrl.errors import InputError
from jaxrl.experiment import config_file, manifests, sampling, search_spaces, single, suites
from jaxrl.experiment.planning import make_plan
from jaxrl.experiment.search_spaces import Range, Space
from jaxrl.networks import notation
from jaxrl.presets import Preset, durations
from jaxrl.runtime import placement, processes
from jaxrl.runtime.plan import Plan
from jaxrl.runtime.progress import Callback
from jaxrl.storage import checkpoints, folder

INDEX, BEST, CONFIRMATION = "study.json", "best.toml", "confirmation"
# Far from the seeds that `train` counts from, so that a later comparison is on fresh ones too.
SEARCH_SEEDS, FINALIST_SEEDS, CONFIRMATION_SEEDS = 10**9, 2 * 10**9, 3 * 10**9
FINALISTS, MOST_TRIALS = 4, 100_000


def tune(
    env: Any,
    config: Any,
    space: Mapping[str, Any] | None = None,
    trials: int = 64,
    seeds: int = 4,
    *,
    steps: int | None = None,
    batch: int = 8,
    references: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Tuning:
    """Search for the settings with the best final score. This needs the `tune` extra.

    Args:
        env: An environment, or a suite: its name, or a list or dict of environments.
        config: What the trials change, as `train` or `train_suite` takes it.
        space: A `Range` or a list of choices for each setting. By default the algorithm's own.
        trials: How many settings to try.
        seeds: For each trial. Finalists get twice as many, and the winner four times.
        batch: Trials that train at once, before Optuna learns from them.
        references: As for `train_suite`.
        out: A new folder, which `resume` takes. The winner's config file is `best.toml` there.
    """
    is_suite = isinstance(env, list | Mapping) or (isinstance(env, str) and env in SUITES)
    with shown(checked_flag("progress", progress)):
        if is_suite:
            plans = suites.plans_for(env, config, 1, None, steps, **options)
        else:
            plans = {"": make_plan(env, config, 1, None, steps, **options)}
        return start(plans, space, trials, seeds, batch, references, out, progress, callback)


def start(
    plans: dict[str, Plan], space: Any, trials: Any, seeds: Any, batch: Any, references: Any,
    out: Any, progress: bool, callback: Callback | None,
) -> Tuning:  # fmt: skip
    """Begin a study. A lone task has the label ""."""
    sampling.optuna()
    each, is_suite = [*plans.values()], "" not in plans
    if len({json.dumps(identity(x.setups[0].task), sort_keys=True) for x in each}) < len(each):
        raise InputError("Two tasks of this study are the same environment. Leave one out.")
    if each[0].settings != [{}]:
        raise InputError("A study takes a space, and no sweep.")
    space = search_spaces.default_space(each) if space is None else space
    space = search_spaces.checked_space(space, each)
    for plan in each:
        processes.on_each(functools.partial(placement.check_fit, plan, saves=out is not None))
    references = suites.references_for(plans, references) if is_suite or references else {}
    if is_suite:
        Suite(plans, references).normalized(next(iter(plans)), 0)  # which refuses a missing one
    index = {
        "format": folder.FORMAT,
        "tasks": {label: manifests.describe(plan) for label, plan in plans.items()},
        "references": references,
        "space": search_spaces.write(space),
        "count": checked_number("trials", trials, int, 1, MOST_TRIALS),
        "seeds": checked_number("seeds", seeds, int, 1, MOST_TRIALS),
        "batch": checked_number("batch", batch, int, low=1),
        "trials": [],
        "budget": {"runs": 0, "steps": 0, "seconds": 0},
    }
    study = _Study(
        index, plans, space, None if out is None else folder.locate(out), progress, callback
    )
    with contextlib.ExitStack() as stack:
        if (path := study.path) is not None:
            processes.on_first(lambda: stack.enter_context(folder.created(path)))
        study.save()
        return study.finish()


def resume(
    path: Path,
    steps: Any,
    *,
    env: Any,
    config: Any,
    sweep: Any,
    progress: bool,
    callback: Any,
    **options: Any,
) -> Tuning:
    """See `jaxrl.resume`."""
    if steps is not None:
        raise InputError(
            "A study cannot be extended. Train its best.toml with more steps and decay_steps."
        )
    with contextlib.ExitStack() as stack:
        processes.on_first(lambda: stack.enter_context(folder.locked(path)))
        index = _read(path)
        plans, space = _objects(index, env, config, sweep)
        plans = {
            k: dataclasses.replace(x, options=x.options.replace(**options))
            for k, x in plans.items()
        }
        return _Study(index, plans, space, path, progress, callback).finish()


def load(path: Path, *, env: Any, config: Any, sweep: Any) -> Tuning:
    """See `jaxrl.load`."""
    index = _read(path)
    if "importance" not in index:
        done = f"{len(index['trials'])} of its {index['count']} trials"
        raise InputError(f"This study stopped after {done}. Finish it with: jaxrl resume {path}")

    def preset() -> Preset:
        return _Study(index, *_objects(index, env, config, sweep), None, False, None).preset()

    kind: Any = single if "" in index["tasks"] else suites
    winner = None if config is None and sweep is None else preset()
    return Tuning(index, kind.load(path / CONFIRMATION, env=env, config=winner, sweep=None), preset)


def _read(path: Path) -> dict[str, Any]:
    keys = "tasks", "references", "space", "count", "seeds", "batch", "trials", "budget"
    index = folder.read_index(path / INDEX, *keys)
    return index | {"references": checked_references(index["references"], index["tasks"])}


def _objects(index: Any, env: Any, config: Any, space: Any) -> tuple[dict[str, Plan], Space]:
    tasks = index["tasks"]
    given: Any = {"": {"env": env, "config": config}}
    if "" not in tasks:
        given = suites.objects_for({k: x["experiment"] for k, x in tasks.items()}, env, config)
    plans = {label: manifests.replan(x, **given[label], sweep=None) for label, x in tasks.items()}
    if space is None:
        return plans, search_spaces.read(index["space"], type(next(iter(plans.values())).config))
    if json.dumps(search_spaces.write(space), sort_keys=True) != json.dumps(
        index["space"], sort_keys=True
    ):
        raise InputError(f"The space was {index['space']} in this study. Pass the same again.")
    return plans, {name: space[name] for name in index["space"]}


def _outcome(scores: Any) -> dict[str, Any]:
    """Of a trial's `[tasks, seeds]` scores, if it was trained. Its mean breaks ties."""
    if scores is None or not np.isfinite(scores).all():
        fate = "refused" if scores is None else "diverged" if np.isneginf(scores).any() else ""
        return {"score": -np.inf, "mean": -np.inf, "fate": fate}
    iqm = stats.aggregate(scores, resamples=0).value
    return {"score": float(iqm), "mean": float(scores.mean()), "fate": ""}


@dataclasses.dataclass
class _Study:
    index: dict[str, Any]
    plans: dict[str, Plan]
    space: Space
    path: Path | None
    progress: bool
    callback: Callback | None

    def finish(self) -> Tuning:
        index, trials, seeds = self.index, self.index["trials"], self.index["seeds"]
        config = next(iter(self.plans.values())).config
        domains = {
            name: (x.low, x.high, x.log, search_spaces.is_count(config, name))
            if isinstance(x, Range)
            else len(x)
            for name, x in self.space.items()
        }
        while (done := len(trials)) < index["count"]:
            points = sampling.ask(domains, trials, min(index["batch"], index["count"] - done))
            new = [{"trial": done + i, "point": point} for i, point in enumerate(points)]
            trials += self._scored(
                f"trials {done} to {done + len(new) - 1}", new, SEARCH_SEEDS, seeds
            )
            self.save()
        if "winner" not in index:
            ranked = sorted(trials, key=lambda x: (x["score"], x["mean"]), reverse=True)
            best = {json.dumps(x["point"]): x for x in ranked[::-1] if x["score"] > -np.inf}
            few = [x for x in ranked if x is best.get(json.dumps(x["point"]))][:FINALISTS]
            few = self._scored(
                "finalists", [{"trial": -1, "point": {}}, *few], FINALIST_SEEDS, 2 * seeds
            )
            winner = max(few, key=lambda x: (x["score"], x["mean"]))
            if winner["score"] == -np.inf:
                raise InputError("No finalist has a score: they diverged, or no episode ended.")
            index |= {"finalists": few, "winner": few.index(winner)}
            self.save()
        tuning = Tuning(
            index | {"importance": sampling.importances(domains, trials)},
            self._confirmed(),
            self.preset,
        )
        if (path := self.path) is not None:
            processes.on_first(
                lambda: folder.write_file(path / "trials.csv", checkpoints.as_csv(tuning.trials))
            )
            processes.on_first(lambda: tuning.plot(path / "plot.png") and None)
        index["importance"] = tuning.importance
        self.save()
        return tuning

    def save(self) -> None:
        """Once their scores are recorded, the trials' own folders can go."""

        def write(path: Path) -> None:
            folder.write_file(path / INDEX, json.dumps(self.index))
            stages = [] if "winner" not in self.index else [path / "finalists"]
            stages += [
                x
                for x in path.glob("trials *")
                if int(x.name.split()[1]) < len(self.index["trials"])
            ]
            for stage in stages:
                shutil.rmtree(stage, ignore_errors=True)

        if (path := self.path) is not None:
            processes.on_first(lambda: write(path))

    def preset(self) -> Preset:
        setting = self._setting(self.index["finalists"][self.index["winner"]])

        def tuned(plan: Plan) -> Preset:
            config, steps = plan.config.replace(**setting), plan.options.steps
            source = f"{plan.source}, tuned"
            return Preset(config, steps, plan.options.greedy, source, durations(config, steps))

        each = {label: tuned(plan) for label, plan in self.plans.items()}
        first = next(iter(each.values()))
        if "" in each:
            return first
        tasks = (identity(make_task(x.env)) for x in self.plans.values())
        return first._replace(by_task=tuple(zip(tasks, each.values(), strict=True)))

    def _setting(self, trial: dict[str, Any]) -> dict[str, Any]:
        pairs = trial["point"].items()
        return {
            name: x if isinstance(self.space[name], Range) else self.space[name][x]
            for name, x in pairs
        }

    def _plan(self, label: str, config: Any, sweep: Any, first: int, count: int) -> Plan:
        base, seeds = self.plans[label], range(first, first + count)
        plan = make_plan(base.env, config or base.config, seeds, sweep, **vars(base.options))
        return dataclasses.replace(plan, source=f"{base.source}, tuned")

    def _scored(self, stage: str, trials: list[Any], first: int, seeds: int) -> list[Any]:
        """Trials with their scores. Those that give a task the same config share its runs."""
        began, settings = time.perf_counter(), [*map(self._setting, trials)]
        configs = {i: own for i, x in enumerate(settings) if (own := self._configs(x))}
        plans, places = {}, {}
        for label in self.plans if configs else ():
            twins = [
                next(j for j in configs if configs[j][label] == x[label]) for x in configs.values()
            ]
            kept = sorted(set(twins))
            places[label] = [*map(kept.index, twins)]
            plans[label] = self._plan(label, None, [settings[i] for i in kept], first, seeds)
        by_task = [
            x.reshape(-1, seeds)[places[label]] for label, x in self._trained(stage, plans).items()
        ]
        scores = dict(zip(configs, map(np.stack, zip(*by_task, strict=True)), strict=True))
        self.index["budget"]["seconds"] += time.perf_counter() - began
        return [
            trial | {"setting": notation.write(setting)} | _outcome(scores.get(i))
            for i, (trial, setting) in enumerate(zip(trials, settings, strict=True))
        ]

    def _configs(self, setting: dict[str, Any]) -> dict[str, Any]:
        """A trial's config for each task, or none if its settings contradict each other."""
        try:
            return {x: self._plan(x, None, [setting], 0, 1).setups[0].config for x in self.plans}
        except InputError:
            return {}

    def _trained(self, stage: str, plans: dict[str, Plan]) -> dict[str, np.ndarray]:
        """Each task's scores, which in a suite are normalized."""
        callback = suites.announced(stage, self.progress, self.callback)
        results = suites.carry_out(plans, self.path and self.path / stage, self.progress, callback)
        for result in results.values():
            self.index["budget"]["runs"] += len(result.runs)
            self.index["budget"]["steps"] += int(result.runs["steps"].sum())
        scores = {label: x.scores().to_numpy() for label, x in results.items()}
        suite = Suite(results, self.index["references"])
        return scores if "" in scores else {k: suite.normalized(k, x) for k, x in scores.items()}

    def _confirmed(self) -> Any:
        seeds = CONFIRMATION_SEEDS, 4 * self.index["seeds"]
        plans = {label: self._plan(label, self.preset(), None, *seeds) for label in self.plans}
        references, path = self.index["references"], self.path and self.path / CONFIRMATION
        if (top := self.path) is not None:
            tasks = {label: config_file.from_plan(x) | {"seeds": 1} for label, x in plans.items()}
            text = tomli_w.dumps(tasks[""]) if "" in tasks else suites.as_toml(tasks, references)
            processes.on_first(lambda: folder.write_file(top / BEST, text))
        feedback = self.progress, suites.announced(CONFIRMATION, self.progress, self.callback)
        if "" in plans:
            return single.carry_out(plans[""], path, *feedback)
        if path is not None and all(processes.on_each((path / suites.INDEX).exists)):
            return Suite(suites.carry_out(plans, path, *feedback), references)
        if path is not None:  # a kill may have left it half made
            processes.on_first(lambda: shutil.rmtree(path, ignore_errors=True))
        return suites.start(plans, references, path, *feedback)
