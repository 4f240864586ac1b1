"""Tuned settings for known environments, and defaults for each kind of environment.

Each algorithm has a TOML file here. An environment takes the first table whose name matches its
own, as a shell pattern, or else the first that names its kind. Keys above the tables apply to all.
"""

import dataclasses
import fnmatch
import tomllib
from collections.abc import Container
from fractions import Fraction
from importlib import resources
from typing import Any, NamedTuple

import jax

from jaxrl.algorithms import VARIANTS, registry
from jaxrl.algorithms.parts.configs import Config
from jaxrl.core.environment import Environment
from jaxrl.core.masks import without_mask
from jaxrl.core.settings import MAX_COUNT, checked_number
from jaxrl.core.spaces import Box
from jaxrl.envs.adapt import Env, make_task
from jaxrl.envs.identity import identity
from jaxrl.errors import InputError
from jaxrl.networks import notation
from jaxrl.networks.features import is_finite

DEFAULT_STEPS = 100_000


class Preset(NamedTuple):
    """A config and how to run it. `source` says, in words, where the settings came from."""

    config: Any
    steps: int
    greedy: bool | None
    source: str
    durations: tuple[tuple[str, Fraction], ...] = ()  # schedules' lengths, as shares of a run
    by_task: tuple[
        tuple[Any, "Preset"], ...
    ] = ()  # from tuning on a suite: by each task's identity

    def lasting(self, steps: int | None) -> "Preset":
        """For so many steps. Schedules stretch, so that a longer run does not stop learning."""
        steps = self.steps if steps is None else checked_number("steps", steps, int, low=1)
        longer = {
            name: max(getattr(self.config, name), min(int(share * steps), MAX_COUNT))
            for name, share in self.durations
        }
        return self._replace(
            config=self.config.replace(**longer) if longer else self.config, steps=steps
        )


def preset(algorithm: str, env: Env, steps: int | None = None, **changes: Any) -> Preset:
    """The shipped settings of an algorithm for an environment, with any `changes` to its config.

    For more `steps` than the preset's own, its schedules stretch to match, so that learning does
    not stop early. Fewer steps give the start of the preset's run.
    """
    if not isinstance(algorithm, str):
        raise InputError(f"preset takes an algorithm's name, such as 'dqn', not {type(algorithm)}.")
    found, task = registry.find(algorithm), make_task(env)
    owner = found
    while (parent := registry.parent_of(owner)) is not None:
        owner = parent
    source, table = _table(algorithm if algorithm in VARIANTS else owner.name, task)
    own = {name for cls in {*found.Config.__mro__} - {*owner.Config.__mro__} for name in vars(cls)}
    table = {name: x for name, x in table.items() if name not in own}  # a variant's defaults stand
    own_steps, greedy = table.pop("steps", DEFAULT_STEPS), table.pop("greedy", None)
    source = source.replace("the ", f"{algorithm}'s ", 1) if algorithm in VARIANTS else source
    table |= {"num_envs": task.lanes} if task.lanes else {}
    config = found.Config(**{**notation.read(table, found.Config), **changes})
    source += ", with changes" if changes else ""
    shares = durations(config, own_steps, fixed=changes)
    return Preset(config, own_steps, greedy, source, shares).lasting(steps)


def durations(
    config: Config, steps: int, fixed: Container[str] = ()
) -> tuple[tuple[str, Fraction], ...]:
    """The length of each schedule that is not `fixed`, as a share of `steps`."""
    return tuple(
        (field.name, Fraction(length, steps))
        for field in dataclasses.fields(config)
        if field.metadata.get("duration") and field.name not in fixed
        if (length := getattr(config, field.name)) is not None
    )


def resolve(config: Config | Preset | str, env: Env, steps: int | None) -> Preset:
    """What to train with, given an algorithm's name, a preset or a config, and perhaps `steps`."""
    if isinstance(config, str):
        return preset(config, env, steps)
    if isinstance(config, Preset):
        if config.by_task:
            task = identity(make_task(env))
            if not (own := [x for its, x in config.by_task if its == task]):
                raise InputError(
                    f"This preset was tuned on other tasks than {make_task(env).name}. Use "
                    "jaxrl.preset(algorithm, env, **tuning.changes)."
                )
            config = own[0]
        return config.lasting(steps)
    name = registry.find(config).name
    if steps is None:
        raise InputError(f"Give steps with a config of your own, or use the preset: {name!r}.")
    return Preset(config, steps, None, "your config")


def _table(algorithm: str, task: Environment) -> tuple[str, dict[str, Any]]:
    file = resources.files(__name__) / f"{algorithm}.toml"
    tables = tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}
    common = {key: tables.pop(key) for key in [*tables] if not isinstance(tables[key], dict)}
    names = task.name, task.name.removeprefix("gymnasium/")  # classic control is the same there
    for pattern, table in tables.items():
        if any(fnmatch.fnmatchcase(name, pattern) for name in names):
            return f"the preset for {pattern}", common | table
    entries = jax.tree.leaves(without_mask(task.spec, task.spec.obs))
    is_continuous = all(isinstance(x, Box) for x in jax.tree.leaves(task.spec.action))
    is_kind = {
        "finite states": is_finite(task.spec),
        "image observations": any(isinstance(x, Box) and x.image_size for x in entries),
        "continuous actions": is_continuous,
        "discrete actions": not is_continuous,
    }
    for kind, table in tables.items():
        if is_kind.get(kind):
            return f"the defaults for {kind}", common | table
    return "the algorithm's defaults", common
