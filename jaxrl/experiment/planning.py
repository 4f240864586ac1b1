"""From what a user asks for to a checked plan."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl import presets
from jaxrl.algorithms.parts.configs import Config
from jaxrl.core.settings import MAX_COUNT, checked_number, field_types
from jaxrl.envs.adapt import Env, make_task, remade, resolved
from jaxrl.envs.make import change_params
from jaxrl.errors import InputError, TooLargeError, about
from jaxrl.loops.carry import Setup
from jaxrl.loops.setups import checked_steps, make_setup
from jaxrl.loops.whole import LOG_POINTS
from jaxrl.runtime.plan import ENV_PREFIX, Options, Plan

Sweep = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]]

MAX_RUNS = 1_000_000
MAX_POINTS = 100_000


def make_plan(
    env: Env,
    config: Config | str | presets.Preset,
    seeds: int | Iterable[int] = 1,
    sweep: Sweep | None = None,
    steps: int | None = None,
    **options: Any,
) -> Plan:
    """Check everything that can be checked before compiling."""
    env = resolved(env)
    chosen = presets.resolve(config, env, steps)
    for name in options.keys() & vars(chosen.config).keys():
        raise InputError(f"{name} belongs to the config. Pass jaxrl.preset(name, env, {name}=...).")
    checked = Options(steps=chosen.steps, **options)
    greedy = [checked.greedy, chosen.greedy, chosen.config.scored_greedily]
    checked = checked.replace(
        greedy=next(choice for choice in greedy if choice is not None),
        log_every=checked.log_every or math.ceil(checked.steps / LOG_POINTS),
    )
    if checked.keep_agents != "last":
        if not checked.eval_episodes:
            raise InputError(f"keep_agents={checked.keep_agents} needs eval_episodes above 0.")
        checked = checked.replace(eval_every=checked.eval_every or math.ceil(checked.steps / 10))
    if checked.steps / min(checked.log_every or 1, checked.eval_every or MAX_COUNT) > MAX_POINTS:
        most = MAX_POINTS * min(checked.log_every or 1, checked.eval_every or MAX_COUNT)
        raise TooLargeError(
            f"A run logs at most {MAX_POINTS:,} points.",
            "Raise log_every or eval_every.",
            f"This one can be extended to {most:,} steps.",
        )
    seeds = _seeds(seeds)
    settings = _settings(sweep, MAX_RUNS // len(seeds))
    base = make_setup(make_task(env).logging(checked.log_info), chosen.config, checked.log_episodes)
    setups = [_vary(base, setting) for setting in settings]
    for setup in setups:
        checked_steps(setup, checked.steps)
    plan = Plan(env, chosen.config, chosen.source, checked, seeds, settings, setups)
    label, copies = collections.Counter(map(repr, plan.labels())).most_common(1)[0]
    if copies > 1:
        raise InputError(f"sweep repeats {label}, whose runs would count twice. Remove the copy.")
    return plan


def _seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or not np.iterable(seeds):
        return list(range(checked_number("seeds", seeds, int, low=1, high=MAX_RUNS)))
    listed = itertools.islice(seeds, MAX_RUNS + 1)
    seeds = [checked_number("A seed", seed, int, low=0, high=2**32 - 1) for seed in listed]
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("seeds must be a count, or a list of different integers.")
    return seeds


def _settings(sweep: Any, most: int) -> list[dict[str, Any]]:
    """A grid or a list of settings, as a list."""
    if sweep is None or isinstance(sweep, Mapping):
        axes = {name: _axis(name, values) for name, values in (sweep or {}).items()}
        count = math.prod(map(len, axes.values()))
        settings: Any = (dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values()))
    elif isinstance(sweep, Sequence) and sweep and all(isinstance(x, Mapping) for x in sweep):
        count, settings = len(sweep), map(dict, sweep)
    else:
        raise InputError(
            "sweep must map names to lists of values, as in {'gamma': [0.9, 0.99]}, "
            "or list settings, as in [{'gamma': 0.9}, {'gamma': 0.99}]."
        )
    if count > most:
        raise InputError(
            f"An experiment has at most {MAX_RUNS:,} runs. Sweep fewer, or use fewer seeds."
        )
    return list(settings)


def _axis(name: str, values: Any) -> list[Any]:
    listed = [] if isinstance(values, str | Mapping) or not np.iterable(values) else list(values)
    if not listed:
        raise InputError(f"sweep needs a list of values for {name}, not {values!r}.")
    return listed


def _vary(base: Setup, setting: dict[str, Any]) -> Setup:
    of_config = {name: x for name, x in setting.items() if not name.startswith(ENV_PREFIX)}
    of_env = {n.removeprefix(ENV_PREFIX): x for n, x in setting.items() if n not in of_config}
    for name in of_config:
        if name in ("seed", "seeds", *field_types(Options)):
            raise InputError(f"{name} cannot be swept: it is the same for every setting.")
        if hasattr(base.task.params, name) and not hasattr(base.config, name):
            raise InputError(f"{name} belongs to the environment. Sweep it as {ENV_PREFIX}{name}.")
    task = base.task
    if of_env:  # made again, because spaces can depend on parameters
        task = remade(task, change_params(task.params, of_env)).replace(logged=task.logged)
    return make_setup(task, base.config.replace(**of_config), base.log_episodes)


def suite_plans[T](tasks: Mapping[str, T], plan: Callable[[T], Plan]) -> dict[str, Plan]:
    """Every task's plan, so that none is refused after others have trained."""
    plans = {}
    for label, task in tasks.items():
        with about(label):
            plans[label] = plan(task)
    first, *others = plans.values()
    if any(x.setups[0].algorithm.name != first.setups[0].algorithm.name for x in others):
        raise InputError("A suite has one algorithm. Train a suite for each, and compare them.")
    if any((x.settings, len(x.seeds)) != (first.settings, len(first.seeds)) for x in others):
        raise InputError("Every task of a suite needs the same sweep, and as many seeds.")
    return plans
