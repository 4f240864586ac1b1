"""From a task and a config to a `Setup`, with every check that needs no compiling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.algorithms import registry
from jaxrl.algorithms.parts.configs import Config, EpisodeConfig, ReplayConfig, RolloutConfig
from jaxrl.algorithms.parts.contract import Algorithm
from jaxrl.core.environment import Environment
from jaxrl.core.settings import MAX_COUNT, checked_number
from jaxrl.errors import InputError, TooLargeError
from jaxrl.loops import episodes, replay, rollout
from jaxrl.loops.carry import Setup
from jaxrl.networks.optimizers import OptimizerConfig

LOOPS = {ReplayConfig: replay.LOOP, RolloutConfig: rollout.LOOP, EpisodeConfig: episodes.LOOP}


def make_setup(task: Environment, config: Config, log_episodes: int = 0) -> Setup:
    """A setup with the algorithm and the loop that the config's class chooses."""
    algorithm = registry.find(config)
    loop = next((loop for base, loop in LOOPS.items() if isinstance(config, base)), None)
    if loop is None:
        bases = ", ".join(base.__name__ for base in LOOPS)
        raise InputError(f"A Config chooses its training loop by extending one of: {bases}.")
    horizon = task.time_limit if loop is episodes.LOOP else 0
    if horizon is None:
        raise InputError(
            f"{algorithm.name} learns from whole episodes, and {task.name} has no episode limit. "
            "Give it one as a plain number (in gymnax, max_steps_in_episode), or use an algorithm "
            "that learns within episodes, such as a2c or sarsa."
        )
    log_episodes = checked_number("log_episodes", log_episodes, int, low=0)
    if config.values_each_action:
        task = task.replace(spec=task.spec.combined())
    return Setup(task, config, algorithm, loop, horizon, log_episodes)


def checked_steps(setup: Setup, steps: Any) -> int:
    """`steps`, after every check on a run that needs no compiling."""
    steps = checked_number("steps", steps, int, low=1)
    _check_fit(setup.algorithm, setup.task.spec, *jax.tree.flatten(shapes(setup.config))[::-1])
    pace, iterations = setup.pace, setup.iterations(steps)
    calls = iterations * pace.updates
    if calls < 1:
        enough = pace.warm_up + math.ceil(1 / pace.updates) * pace.steps
        raise InputError(
            f"steps ({steps}) is too few for learning to start. "
            f"Raise steps to at least {enough}, or lower learning_starts."
        )
    decay = setup.config.decay_steps if isinstance(setup.config, OptimizerConfig) else None
    if isinstance(decay, int) and decay <= pace.warm_up:
        raise InputError(f"decay_steps ({decay}) is over before learning_starts. Raise it.")
    if max(steps + pace.steps, calls * setup.config.updates_per_call) > MAX_COUNT:
        raise TooLargeError(
            f"A run counts at most {MAX_COUNT:,} steps and updates.", "Lower steps.", "Lower steps."
        )
    return steps


def shapes(tree: Any) -> Any:
    """`tree`, with each array's shape and type in its place."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), tree)


def _check_fit(algorithm: Algorithm, spec: Any, structure: Any, leaves: list[Any]) -> None:
    if any(leaf.shape for leaf in leaves):
        raise InputError("A run takes one number for each setting. Use vmap or sweep= for more.")
    _trace_init(algorithm, spec, structure, tuple(leaves))


@functools.lru_cache(maxsize=256)
def _trace_init(algorithm: Algorithm, spec: Any, structure: Any, leaves: tuple[Any, ...]) -> None:
    """An algorithm's `init` is where it refuses a spec that it cannot work on."""
    config = jax.tree.unflatten(structure, leaves)
    jax.eval_shape(lambda config: algorithm.init(jax.random.key(0), spec, config), config)
