"""The rollout loop: a fixed number of steps in every environment, then one call of `update`."""

from typing import Any

import jax

from jaxrl.loops.carry import ACTIONS, Carry, Loop, Pace, Report, Setup, learn, stream
from jaxrl.xla.control import repeat


def pace(setup: Setup) -> Pace:
    """An iteration is one rollout."""
    config = setup.config
    return Pace(config.num_envs * config.rollout_length, config.updates_per_iteration)


def start(key: jax.Array, carry: Carry, setup: Setup) -> Carry:
    """An algorithm that needs `next_action` always has its next actions chosen, as its memory."""
    if not setup.config.needs_next_action:
        return carry
    return carry.replace(memory=_act(key, carry, setup, carry.envs.obs, carry.step))


def iterate(key: jax.Array, carry: Carry, setup: Setup) -> tuple[Carry, Report]:
    """Collect a `[time, env]` rollout, and learn from it."""
    config, (collect_key, update_key) = setup.config, jax.random.split(key)

    def collect(progress: Any, key: jax.Array) -> tuple[Any, Any]:
        envs, chosen, step = progress
        act_key, env_key = jax.random.split(key)
        action, extras = _act(act_key, carry, setup, envs.obs, step) if chosen is None else chosen
        envs, transition, episodes = setup.task.step(env_key, envs, action)
        step += config.num_envs
        if chosen is not None:
            chosen = _act(act_key, carry, setup, envs.obs, step)
            transition = transition.replace(next_action=chosen[0])
        return (envs, chosen, step), (transition.replace(extras=extras), episodes)

    progress = (carry.envs, carry.memory, carry.step)
    (envs, chosen, _), (rollout, episodes) = repeat(
        collect, progress, collect_key, config.rollout_length
    )
    state, updates, sums, _ = learn(update_key, carry.state, rollout, setup)
    report = Report(pace(setup).steps, episodes, updates, sums)
    return carry.replace(state=state, envs=envs, memory=chosen), report


def _act(key: jax.Array, carry: Carry, setup: Setup, obs: Any, step: Any) -> tuple[Any, Any]:
    config = setup.config
    if config.noise_period is not None:  # the same key gives the same noise
        key = stream(carry.key, ACTIONS, step // config.num_envs // config.noise_period)
    return setup.algorithm.act(key, carry.state, obs, config, step=step)


LOOP = Loop(pace, start, iterate)
