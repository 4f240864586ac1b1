"""The rollout loop: a fixed number of steps in every environment, then one call of `update`."""

from typing import Any

import jax

from jaxrl.loops.actor import Actor
from jaxrl.loops.carry import ACTIONS, Carry, Loop, Pace, Report, Setup, learn, stream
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
        memory=_actor(carry, setup, carry.step).choose(key, carry.envs.obs, carry.step)
    )


def iterate(key: jax.Array, carry: Carry, setup: Setup) -> tuple[Carry, Report]:
    """Collect a `[time, env]` rollout, and learn from it."""
    config, (collect_key, update_key) = setup.config, jax.random.split(key)

    def collect(progress: Any, key: jax.Array) -> tuple[Any, Any]:
        envs, chosen, step = progress
        envs, transition, episodes = _actor(carry, setup, step).step(key, envs, step, chosen)
        step += config.num_envs
        if chosen is not None:  # with the key that a step leaves unused if its actions are chosen
            chosen = _actor(carry, setup, step).choose(jax.random.split(key)[0], envs.obs, step)
            transition = transition.replace(next_action=chosen[0])
        return (envs, chosen, step), (transition, episodes)

    progress = (carry.envs, carry.memory, carry.step)
    (envs, chosen, _), (rollout, episodes) = repeat(
        collect, progress, collect_key, config.rollout_length
    )
    state, updates, sums, _ = learn(update_key, carry, rollout, setup)
    report = Report(pace(setup).steps, episodes, updates, sums)
    return carry.replace(state=state, envs=envs, memory=chosen), report


def _actor(carry: Carry, setup: Setup, step: Any) -> Actor:
    config, held = setup.config, None
    if config.noise_period is not None:  # the same key gives the same noise
        held = stream(carry.key, ACTIONS, step // config.num_envs // config.noise_period)
    return Actor(setup, carry.state, noise_key=held)


LOOP = Loop(pace, start, iterate, start)
