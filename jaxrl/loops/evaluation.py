"""Scoring a policy on fresh episodes, on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.environment import Envs
from jaxrl.loops.actor import Actor, seen
from jaxrl.loops.carry import Setup
from jaxrl.xla.control import while_any


class _Play(NamedTuple):
    time: jax.Array
    envs: Envs
    running: jax.Array
    returns: jax.Array
    discounted: jax.Array


def evaluate(
    key: jax.Array, setup: Setup, state: Any, step: Any, episodes: int, max_steps: Any, greedy: bool
) -> dict[str, jax.Array]:
    """Play exactly `episodes` episodes, each to its end or to `max_steps`.

    Returns:
        `eval_return`, the mean return in the environment's own rewards. `eval_capped`, how many
        episodes `max_steps` cut short. `eval_discounted`, the mean discounted return in the rewards
        that the agent learns from, and `eval_predicted`, its own estimate of that, if it has one.
    """
    algorithm, config, actor = setup.algorithm, setup.config, Actor(setup, state, greedy)
    reset_key, play_key = jax.random.split(key)
    start = actor.reset(reset_key, episodes, step // config.num_envs)

    def counting(play: _Play) -> jax.Array:
        return play.running & (play.time < max_steps)

    def play_step(play: _Play) -> _Play:
        key = jax.random.fold_in(play_key, play.time)
        envs, transition, so_far = actor.step(key, play.envs, step)
        counts, reward = counting(play), config.gamma**play.time * transition.reward
        return _Play(
            time=play.time + 1,
            envs=envs,
            running=play.running & ~(counts & so_far.ended),
            returns=jnp.where(counts, so_far.returns, play.returns),
            discounted=play.discounted + jnp.where(counts, reward, 0),
        )

    zeros = jnp.zeros(episodes)
    first = _Play(jnp.int32(0), start, jnp.ones(episodes, bool), zeros, zeros)
    last = while_any(counting, play_step, first)
    scores = {
        "eval_return": last.returns.mean(),
        "eval_capped": last.running.sum(dtype=jnp.float32),
        "eval_discounted": last.discounted.mean(),
    }
    if algorithm.value is not None:
        scores["eval_predicted"] = algorithm.value(state, seen(start), config).mean()
    return scores
