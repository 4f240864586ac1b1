"""Scoring a policy on fresh episodes, on the device."""

import functools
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
    lanes = setup.task.lanes or episodes
    play = functools.partial(_play, Actor(setup, state, greedy), step, lanes, max_steps)
    if lanes == episodes:
        each = play(key)
    else:
        each = jax.lax.map(play, jax.random.split(key, -(-episodes // lanes)))
        each = {name: x.ravel()[:episodes] for name, x in each.items()}
    # XLA would multiply by a constant's rounded reciprocal, and 100 returns of 500 average less.
    count = jax.lax.optimization_barrier(jnp.float32(episodes))
    return {name: x.sum() / (1 if name == "eval_capped" else count) for name, x in each.items()}


def _play(actor: Actor, step: Any, episodes: int, max_steps: Any, key: jax.Array) -> Any:
    algorithm, config = actor.setup.algorithm, actor.setup.config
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
    actor.setup.task.end(last.envs.state)
    scores = {
        "eval_return": last.returns,
        "eval_capped": jnp.float32(last.running),
        "eval_discounted": last.discounted,
    }
    if algorithm.value is not None:
        scores["eval_predicted"] = algorithm.value(actor.state, seen(start), config)
    return scores
