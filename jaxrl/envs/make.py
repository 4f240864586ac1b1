"""Environments by name, and changes to their parameters."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnax
import jax
import numpy as np
from gymnax.environments.classic_control import cartpole

from jaxrl.core.environment import Recipe
from jaxrl.core.settings import MAX_COUNT, checked_flag, checked_number, is_traced
from jaxrl.envs import adapters, textbook
from jaxrl.envs.adapters import Arguments
from jaxrl.envs.wrappers import StickyActions, WithoutVelocity, layers
from jaxrl.errors import InputError, unknown

NO_LIMIT = MAX_COUNT  # as `max_steps_in_episode`
MAX_SIZE = 4_096  # of a built-in task's board or count, which its constructor allocates

VELOCITIES = {
    "AcrobotNoVel-v1": (4, 5),
    "CartPoleNoVel-v1": (1, 3),
    "MountainCarNoVel-v0": (1,),
    "MountainCarContinuousNoVel-v0": (1,),
    "PendulumNoVel-v1": (2,),
}


class EnvPair(tuple[Any, Any]):
    """`(env, params)`. `recipe` is how a config file would ask for it, if one can."""

    recipe: dict[str, Any] | None = None


for _name, _task in textbook.TASKS.items():
    gymnax.register(_name, _task)


def env_names(suite: str | None = None) -> list[str]:
    """The built-in names, or a `suite`'s. MNISTBandit is left out, because it downloads data."""
    if suite is not None:
        return adapters.names(suite)
    return [name for name in (*gymnax.registered_envs, *VELOCITIES) if name != "MNISTBandit-bsuite"]


def make_env(
    name: str,
    params: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] = (),
    published_protocol: bool = False,
    **arguments: Any,
) -> Any:
    """An `(env, params)` pair with gymnax's interface, or for another suite an `Environment`.

    Args:
        name: One of `env_names()`, or `suite/name`.
        params: Changes to the default parameters. Those derived from them follow.
        wrappers: Functions from an environment to a wrapped one, innermost first.
        published_protocol: For MinAtar, the rules of its paper: all six actions, sticky actions
            with probability 0.1, and no time limit except Freeway's own.
        **arguments: For the environment's constructor.
    """
    if params is not None and not isinstance(params, Mapping):
        raise InputError("params must map names to values. Use (env, params) for a whole object.")
    if not isinstance(wrappers, Sequence) or not all(map(callable, wrappers)):
        raise InputError("wrappers must list wrapper classes, such as [ClipReward] or dqn_2013().")
    if isinstance(name, str) and "/" in name:
        if wrappers or published_protocol:
            raise InputError(f"Wrappers and published_protocol are for gymnax tasks, not {name}.")
        task = adapters.make(name, arguments)
        recipe: Any = Recipe(**task.recipe or {}, env_params=dict(params or {}))
        return task.with_params(change_params(task.params, params or {})).replace(recipe=recipe)
    if name == "MNISTBandit-bsuite":
        raise InputError(f"{name} downloads data. Pass gymnax.make({name!r}) to allow that.")
    if name not in env_names():
        raise unknown("environment", name, env_names())
    arguments = _checked_arguments(name, arguments)
    published_protocol = checked_flag("published_protocol", published_protocol)
    recipe = {"env": name, "env_params": dict(params or {}), "env_arguments": arguments}
    recipe = None if wrappers else {**recipe, "published_protocol": published_protocol}
    if published_protocol:
        if not name.endswith("-MinAtar"):
            raise InputError(f"published_protocol is for MinAtar games, not for {name}.")
        arguments = {"use_minimal_action_set": False, **arguments}
        wrappers = [StickyActions, *wrappers]
        if name != "Freeway-MinAtar":
            params = {"max_steps_in_episode": NO_LIMIT, **(params or {})}
    env, defaults = _construct(name, Arguments(repr(sorted(arguments.items())), arguments))
    for wrap in wrappers:
        env = wrap(env)
        if not hasattr(env, "step"):
            raise InputError(f"The wrapper {wrap!r} must turn an environment into another.")
    pair = EnvPair((env, change_params(defaults, params or {})))
    pair.recipe = recipe
    return pair


def _checked_arguments(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments in the types of their defaults. gymnax checks few of them."""
    accepted = inspect.signature(
        type(layers(_construct(name, Arguments("[]", {}))[0])[-1])
    ).parameters

    def checked(argument: str, value: Any) -> Any:
        label = f"{name}'s argument {argument}"
        default = accepted[argument].default if argument in accepted else None
        if isinstance(default, bool):
            return checked_flag(label, value)
        if isinstance(default, int) and not argument.endswith("seed"):
            return checked_number(label, value, int, min(default, 1), MAX_SIZE)
        return (
            checked_number(label, value, type(default))
            if isinstance(default, int | float)
            else value
        )

    return {argument: checked(argument, value) for argument, value in arguments.items()}


@functools.cache  # gymnax compiles per environment object
def _construct(name: str, arguments: Arguments) -> tuple[Any, Any]:
    if name in VELOCITIES:
        env, params = _construct(name.replace("NoVel", ""), arguments)
        return WithoutVelocity(env, VELOCITIES[name]), params
    with jax.ensure_compile_time_eval():  # a cached object must not hold a caller's tracers
        try:
            return gymnax.make(name, **arguments.values)
        except (TypeError, ValueError, LookupError, AssertionError) as error:
            accepted = inspect.signature(type(gymnax.make(name)[0]))
            cause = str(error) or f"it refuses {arguments.values}"
            raise InputError(f"Cannot make {name}: {cause}. Its arguments: {accepted}.") from error


def change_params(params: Any, changes: Mapping[str, Any]) -> Any:
    """`params` with checked changes, and with the parameters that derive from them updated."""
    if not changes:
        return params
    if params is None:
        raise InputError("This task has no parameters. Give its constructor arguments instead.")
    names = [field.name for field in dataclasses.fields(params)]
    for name in changes:
        if name not in names:
            raise unknown("environment parameter", name, names)
    changes = {name: _like(params, name, value) for name, value in changes.items()}
    params = dataclasses.replace(params, **changes)
    if isinstance(params, cartpole.EnvParams):
        if {"masscart", "masspole"} & changes.keys():
            params = dataclasses.replace(params, total_mass=params.masscart + params.masspole)
        if {"masspole", "length"} & changes.keys():
            params = dataclasses.replace(params, polemass_length=params.masspole * params.length)
    return dataclasses.replace(params, **changes)


def _like(params: Any, name: str, value: Any) -> Any:
    """`value` in the type of the parameter that it replaces, so that nothing compiles again."""
    old, label = getattr(params, name), f"Environment parameter {name}"
    if name == "max_steps_in_episode" and str(value) in ("None", "inf"):
        value = NO_LIMIT
    if is_traced(value):
        return value
    if isinstance(old, bool):
        return checked_flag(label, value)
    if isinstance(old, int | float):
        # A default written as `10` may still be declared a float.
        declared = {field.name: field.type for field in dataclasses.fields(params)}[name]
        kind = float if isinstance(old, float) or declared in (float, "float") else int
        return checked_number(label, value, kind, 1 if name == "max_steps_in_episode" else None)
    if isinstance(old, jax.Array | np.ndarray):
        new = np.asarray(value)
        if new.shape != old.shape or not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise InputError(f"{label} must be {old.dtype} of shape {old.shape}, not {value!r}.")
        return new.astype(old.dtype)
    return value
