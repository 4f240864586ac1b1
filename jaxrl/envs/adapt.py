"""From a name or an `(env, params)` pair to a checked `Task`, with the spec that it really has."""

import dataclasses
import functools
from typing import Any, cast

import jax
import numpy as np
from gymnax.environments import bsuite, environment, minatar, misc

from jaxrl.core.environment import Environment, Envs
from jaxrl.core.masks import fitting_actions
from jaxrl.core.settings import is_traced
from jaxrl.core.spaces import SMALL_COUNT, Box, Discrete, PyTree, Space, zeros
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition
from jaxrl.envs import adapters, declared
from jaxrl.envs.finite import known_states
from jaxrl.envs.make import NO_LIMIT, make_env
from jaxrl.envs.task import Task
from jaxrl.envs.wrappers import TRANSPARENT, FrameStack, layers
from jaxrl.errors import InputError

Env = Any  # a name, an `Environment`, a gymnax `(env, params)` pair, or another suite's object

# These emit only 0 and 1, as floats. Declared bounds cannot be trusted to tell.
_BINARY = (
    bsuite.Catch,
    bsuite.DeepSea,
    minatar.MinAsterix,
    minatar.MinBreakout,
    minatar.MinFreeway,
    minatar.MinSeaquest,
    minatar.MinSpaceInvaders,
    misc.Snake,
)


def make_task(env: Env) -> Environment:
    """The environment for a name, a gymnax `(env, params)` pair or another suite's object."""
    if isinstance(env := resolved(env), Environment):
        return env
    if jax.config.read("jax_enable_x64"):
        raise InputError("gymnax's environments break in 64-bit mode. Turn jax_enable_x64 off.")
    raw, params = _checked_pair(env)
    known = _without_tracers(raw, params)
    try:
        with jax.ensure_compile_time_eval():
            declared_obs, action = raw.observation_space(known), raw.action_space(known)
        action = declared.action_space(action)
        shapes, structure = jax.tree.flatten(jax.eval_shape(lambda: known))
        obs = _observed(raw, Spec(Discrete(1), action), structure, tuple(shapes))
    except AttributeError as error:
        if error.obj is not None and type(error.obj) is not type(known):
            raise
        raise InputError(f"params are not this environment's: {error}. See make_env.") from error
    obs = declared.observation_space(declared_obs, obs, _is_binary(raw))
    task = Task(known, Spec(obs, fitting_actions(obs, action), known_states(raw, known)), raw)
    task = _with_stacked_frames(_with_true_byte_ranges(task))
    _refuse_inherited_limit(task)
    _refuse_unwrapped_final_observation(task)
    return task if known is params else task.with_params(params)


def resolved(env: Env) -> Any:
    """An `Environment`, or else what should be a gymnax pair."""
    if isinstance(env, str):
        return make_env(env)
    return env if isinstance(env, Environment) else adapters.adapt(env) or env


def remade(task: Environment, params: Any) -> Environment:
    """`task` under other parameters, with the spaces that they give it."""
    return make_task((task.env, params)) if isinstance(task, Task) else task.with_params(params)


def _checked_pair(pair: Any) -> tuple[Any, Any]:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and hasattr(pair[0], "step")
    if not is_pair or any(isinstance(x, type) for x in pair):
        raise InputError(
            "env must be a name, a gymnax (env, params) pair, an Environment or an environment of "
            f"one of the suites in jaxrl list, not {pair!r}."
        )
    env, params = pair
    if not callable(getattr(env, "action_space", None)):
        raise InputError("In an (env, params) pair, env must follow gymnax's interface.")
    params = getattr(env, "default_params", None) if params is None else params
    if getattr(params, "max_steps_in_episode", NO_LIMIT) is None:
        params = dataclasses.replace(cast(Any, params), max_steps_in_episode=NO_LIMIT)
    return env, params


def _without_tracers(env: Any, params: Any) -> Any:
    """Spaces need values, so defaults stand in for parameters that are traced."""
    if not any(map(is_traced, jax.tree.leaves(params))):
        return params
    defaults = env.default_params if type(env.default_params) is type(params) else type(params)()
    return jax.tree.map(lambda x, default: default if is_traced(x) else x, params, defaults)


def env_spec(env: Env) -> Spec:
    """The `Spec` of an environment, with the shapes and dtypes that it really emits."""
    return make_task(env).spec


@functools.lru_cache(maxsize=256)
def _observed(env: Any, actions: Spec, structure: Any, shapes: tuple[Any, ...]) -> PyTree:
    """The shapes and dtypes that `env` emits, after checking the form of its `step`."""

    def first_step(params: Any) -> Any:
        key = jax.random.key(0)
        return env.step(
            key, env.reset(key, params)[1], actions.applied(zeros(actions.action)), params
        )

    step = jax.eval_shape(first_step, jax.tree.unflatten(structure, shapes))
    if len(step) == 5:
        raise InputError(
            "This environment's step returns five values, so its done may be a termination or a "
            "time limit. Say which, by wrapping it as "
            "jaxrl.FiveValueAdapter(env, time_limit=..., resets_on_done=...)."
        )
    if len(step) != 6 or "final_observation" not in step[-1]:
        raise InputError(
            "step must return (obs, state, reward, terminated, truncated, info), with "
            "info['final_observation'], as in gymnax 1.1."
        )
    return step[0]


def _is_binary(env: Any) -> bool:
    # Exact types, since a subclass may emit anything.
    *wrappers, core = layers(env)
    return type(core) in _BINARY and all(type(x) in (*TRANSPARENT, FrameStack) for x in wrappers)


def _with_true_byte_ranges(task: Task) -> Task:
    """Bytes that are declared to be small go to a network unscaled, so see that they are."""

    def is_small(space: Space) -> bool:
        return isinstance(space, Box) and space.dtype == np.uint8 and space.scale == 1

    def checked(space: Any, *seen: np.ndarray) -> Space:
        is_wrong = is_small(space) and np.max(seen, initial=0) >= SMALL_COUNT
        return Box(0, 255, space.shape, space.dtype) if is_wrong else space

    if not any(map(is_small, jax.tree.leaves(task.spec.obs))):
        return task
    step = _first_step(task)[1]
    obs = jax.tree.map(checked, task.spec.obs, step.obs, step.next_obs)
    return task.replace(spec=dataclasses.replace(task.spec, obs=obs))


def _with_stacked_frames(task: Task) -> Task:
    shown = next((x for x in layers(task.env) if type(x) not in TRANSPARENT), None)
    if not isinstance(shown, FrameStack):
        return task
    obs = dataclasses.replace(task.spec.obs, frames=shown.frames)
    return task.replace(spec=dataclasses.replace(task.spec, obs=obs))


def _refuse_inherited_limit(task: Task) -> None:
    """gymnax's base parameters cut every episode after one step, unless a subclass says not to."""
    field = getattr(task.params, "__dataclass_fields__", {}).get("max_steps_in_episode")
    inherited = environment.EnvParams.__dataclass_fields__["max_steps_in_episode"]
    if field is not inherited or task.time_limit != 1:
        return
    if not _first_step(task)[1].terminated[0]:
        raise InputError(
            f"{task.name} inherits max_steps_in_episode = 1, which cuts every episode after "
            "one step. Declare max_steps_in_episode in its EnvParams."
        )


def _refuse_unwrapped_final_observation(task: Task) -> None:
    """A wrapper that changes `obs` alone would have every transition end in another's units."""
    owners = {
        getattr(getattr(type(x), "step", None), "__module__", __name__) for x in layers(task.env)
    }
    if all(owner.startswith(("gymnax.", "jaxrl.")) for owner in owners):
        return
    envs, step = _first_step(task)
    pairs = zip(jax.tree.leaves(envs.obs), jax.tree.leaves(step.next_obs), strict=True)
    if not (step.terminated | step.truncated)[0] and not all(
        np.allclose(*pair, equal_nan=True) for pair in pairs
    ):
        raise InputError(
            "Within an episode, step's info['final_observation'] must equal its obs, because "
            "transitions end in it. Have your wrapper change both."
        )


def _first_step(task: Task) -> tuple[Envs, Transition]:
    with jax.core.eval_context():  # real values, even inside a caller's `jit`
        return jax.device_get(_step_once(task, jax.random.key(0)))


@jax.jit
def _step_once(task: Task, key: jax.Array) -> tuple[Envs, Transition]:
    envs, step, _ = task.step(key, task.reset(key, 1), zeros(task.spec.action, 1))
    return envs._replace(state=None), step
