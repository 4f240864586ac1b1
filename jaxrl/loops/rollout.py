"""The rollout loop: a fixed number of steps in every environment, then one call of `update`."""

from typing import Any

import jax

from jaxrl.loops.actor import explorer
from jaxrl.loops.carry import Carry, Loop, Pace, Report, Setup, learn
from jaxrl.xla.control import repeat


def pace(setup: Setup) -> Pace:
    """An iteration is one rollout."""
    config = setup.config
    return Pace(config.num_envs * config.rollout_length, 1)


def start(key: jax.Array, carry: Carry, setup: Setup) -> Carry:
    """An algorithm that needs `next_action` always has its next actions chosen, as its memory."""
    if not setup.config.needs_next_action:
        return carry
    return carry.replace(
        memory=explorer(carry, setup, carry.step).choose(key, carry.envs.obs, carry.step)
    )


def iterate(key: jax.Array, carry: Carry, setup: Setup) -> tuple[Carry, Report]:
    """Collect a `[time, env]` rollout, and learn from it."""
    config, (collect_key, update_key) = setup.config, jax.random.split(key)

    def collect(progress: Any, key: jax.Array) -> tuple[Any, Any]:
        envs, chosen, step = progress
        envs, transition, episodes = explorer(carry, setup, step).step(key, envs, step, chosen)
        step += config.num_envs
        if chosen is not None:  # with the key that a step leaves unused if its actions are chosen
            chosen = explorer(carry, setup, step).choose(jax.random.split(key)[0], envs.obs, step)
            transition = transition.replace(next_action=chosen[0])
        return (envs, chosen, step), (transition, episodes)

    progress = (carry.envs, carry.memory, carry.step)
    (envs, chosen, _), (rollout, episodes) = repeat(
        collect, progress, collect_key, config.rollout_length
    )
    state, updates, sums, _ = learn(update_key, carry, rollout, setup)
    report = Report(pace(setup).steps, episodes, updates, sums)
    return carry.replace(state=state, envs=envs, memory=chosen), report


LOOP = Loop(pace, start, iterate, start)
