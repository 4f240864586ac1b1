"""The episode loop: a fixed number of whole episodes, then one call of `update`.

An environment that finishes takes the next episode from a queue, so few stand idle. Every episode
that starts is played to its end, so the batch does not favour short ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.environment import Envs, Episodes
from jaxrl.core.transition import Transition, masked
from jaxrl.loops.actor import Actor
from jaxrl.loops.carry import Carry, Loop, Pace, Report, Setup, learn
from jaxrl.xla.control import while_any


class _Play(NamedTuple):
    passes: jax.Array  # the same in every run of a `vmap`, unlike `busy_passes`
    busy_passes: jax.Array
    envs: Envs
    episode: jax.Array  # of each environment; past the batch's last one when it is idle
    batch: Transition
    totals: Any  # each episode's return and `info`, as of its latest step


def pace(setup: Setup) -> Pace:
    """An iteration is one batch of episodes, whose length is only known afterwards."""
    return Pace(setup.config.batch_episodes * setup.horizon, 1, varies=True)


def iterate(key: jax.Array, carry: Carry, setup: Setup) -> tuple[Carry, Report]:
    """Play a `[time, episode]` batch with a mask, and learn from it."""
    task, config, horizon = setup.task, setup.config, setup.horizon
    count, lanes = config.batch_episodes, min(config.num_envs, config.batch_episodes)
    task = task.replace(shared_luck=config.shared_luck)
    reset_key, play_key, update_key = jax.random.split(key, 3)
    with jax.ensure_compile_time_eval():  # so that `act_in_episode` can see the order, as CEM does
        in_order = jnp.arange(lanes)

    def step(key: jax.Array, envs: Envs, episode: jax.Array) -> tuple[Envs, Transition, Episodes]:
        actor = Actor(setup.replace(task=task), carry.state, episode=episode)
        envs, transition, so_far = actor.step(key, envs, carry.step)
        # An episode that outlasts its own time limit cannot be stored. NaN marks the run diverged.
        overruns = ~so_far.ended & (so_far.lengths >= horizon)
        reward = jnp.where(overruns, jnp.nan, transition.reward)
        transition = transition.replace(reward=reward, mask=jnp.ones(lanes, bool))
        return envs, transition, so_far._replace(ended=so_far.ended | overruns)

    def from_the_queue(play: _Play, key: jax.Array) -> _Play:
        time, episode = play.envs.episode_length, play.episode
        envs, transition, so_far = step(key, play.envs, episode)
        batch = jax.tree.map(
            lambda all_, x: all_.at[time, episode].set(x, mode="drop"), play.batch, transition
        )
        now = so_far.returns, so_far.info
        totals = jax.tree.map(lambda old, x: old.at[episode].set(x, mode="drop"), play.totals, now)
        ended = (episode < count) & so_far.ended
        episode = jnp.where(ended, episode.max() + jnp.cumsum(ended), episode)
        return play._replace(envs=envs, episode=episode, batch=batch, totals=totals)

    def all_at_once(play: _Play, key: jax.Array) -> _Play:
        """The same where each episode has its own environment, so that nothing is looked up."""
        envs, transition, so_far = step(key, play.envs, in_order)
        busy = play.episode < count
        batch = jax.tree.map(
            lambda all_, x: all_.at[play.passes].set(x, mode="drop"),
            play.batch,
            masked(transition, busy),
        )
        now = so_far.returns, so_far.info
        totals = jax.tree.map(lambda old, x: jnp.where(busy, x.T, old.T).T, play.totals, now)
        episode = jnp.where(so_far.ended, count, play.episode)
        return play._replace(envs=envs, episode=episode, batch=batch, totals=totals)

    def play_step(play: _Play) -> _Play:
        advance = from_the_queue if lanes < count else all_at_once
        return advance(play, jax.random.fold_in(play_key, play.passes))._replace(
            passes=play.passes + 1, busy_passes=play.busy_passes + (play.episode < count).any()
        )

    envs = task.reset(reset_key, lanes, carry.step // lanes)
    _, one_step, so_far = jax.eval_shape(step, key, envs, in_order)
    empty = jax.tree.map(lambda x: jnp.zeros((horizon, count, *x.shape[1:]), x.dtype), one_step)
    totals = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:])), (so_far.returns, so_far.info))
    play = _Play(jnp.int32(0), jnp.int32(0), envs, in_order, empty, totals)
    play = while_any(lambda play: play.episode < count, play_step, play)

    task.end(play.envs.state)
    lengths = play.batch.mask.sum(0)
    state, updates, sums, _ = learn(update_key, carry, play.batch, setup)
    sums["idle_share"] = updates * (1 - lengths.sum() / (play.busy_passes * lanes))
    episodes = Episodes(jnp.ones(count, bool), play.totals[0], lengths, play.totals[1])
    return carry.replace(state=state), Report(lengths.sum(), episodes, updates, sums)


def _unchanged(key: jax.Array, carry: Carry, setup: Setup) -> Carry:
    return carry


LOOP = Loop(pace, _unchanged, iterate, _unchanged)
