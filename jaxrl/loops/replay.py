"""The replay loop: step the environments, store what happened, and learn from samples."""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.algorithms.registry import Algorithm
from jaxrl.blocks import replay
from jaxrl.blocks.configs import ReplayConfig
from jaxrl.envs.task import Episodes, Task
from jaxrl.loops.carry import Carry, Loop, Pace, Report, count, episode_sums, repeat, scalars


def pace(task: Task, config: ReplayConfig) -> Pace:
    """An iteration steps all environments once, or until an update is due."""
    rounds, updates = _schedule(config)
    warm_up = math.ceil(config.learning_starts / config.num_envs) * config.num_envs
    return Pace(rounds * config.num_envs, float(updates), warm_up)


def start(
    key: jax.Array, carry: Carry, algorithm: Algorithm, task: Task, config: ReplayConfig
) -> Carry:
    """Fill the ring until learning starts, so that iterations need not ask whether it has."""

    def warm_up(index: Any, carry: Carry) -> Carry:
        round_key = jax.random.fold_in(key, index)
        carry, episodes = _collect(round_key, carry, algorithm, task, config, carry.step)
        carry = carry.replace(unlogged=carry.unlogged + episode_sums(episodes))
        return count(carry, Report(config.num_envs, episodes, 0, {}))

    _, extras = jax.eval_shape(lambda: algorithm.act(key, carry.state, carry.envs.obs, config))
    carry = carry.replace(
        memory=replay.init(task.spec, config.buffer_size, config.num_envs, extras)
    )
    return jax.lax.fori_loop(0, pace(task, config).warm_up // config.num_envs, warm_up, carry)


def iterate(
    key: jax.Array, carry: Carry, algorithm: Algorithm, task: Task, config: ReplayConfig
) -> tuple[Carry, Report]:
    """Collect, then make the updates that `replay_ratio` has earned."""
    collect_key, learn_key, extra_key = jax.random.split(key, 3)
    rounds, updates = _schedule(config)

    def collect(progress: tuple[Carry, Any], key: jax.Array) -> tuple[Any, Episodes]:
        carry, step = progress
        carry, episodes = _collect(key, carry, algorithm, task, config, step)
        return (carry, step + config.num_envs), episodes

    (carry, _), episodes = repeat(collect, (carry, carry.step), collect_key, rounds)

    def learn(state: Any, key: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        sample_key, update_key = jax.random.split(key)
        batch = replay.sample(
            sample_key, carry.memory, config.batch_size, config.n_step, config.gamma
        )
        state, metrics = algorithm.update(update_key, state, batch, config)
        return state, scalars(metrics)

    whole, part = divmod(updates, 1)
    state, made, sums = carry.state, jnp.int32(whole), {}
    if whole:
        state, metrics = repeat(learn, state, learn_key, whole)
        sums = jax.tree.map(jnp.sum, metrics)
    if part:  # a fraction of an update in each iteration is one more in some of them
        phase = carry.iteration % part.denominator
        due = (phase + 1) * part.numerator % part.denominator < part.numerator
        learned, metrics = learn(state, extra_key)
        state = jax.tree.map(lambda new, old: jnp.where(due, new, old), learned, state)
        sums = {name: sums.get(name, 0) + jnp.where(due, x, 0) for name, x in metrics.items()}
        made += due
    return carry.replace(state=state), Report(rounds * config.num_envs, episodes, made, sums)


def _collect(
    key: jax.Array, carry: Carry, algorithm: Algorithm, task: Task, config: ReplayConfig, step: Any
) -> tuple[Carry, Episodes]:
    act_key, env_key = jax.random.split(key)
    action, extras = algorithm.act(act_key, carry.state, carry.envs.obs, config, step=step)
    envs, transition, episodes = task.step(env_key, carry.envs, action)
    ring = replay.add(carry.memory, transition.replace(extras=extras))
    return carry.replace(envs=envs, memory=ring), episodes


def _schedule(config: ReplayConfig) -> tuple[int, Fraction]:
    """Steps of all environments in an iteration, and its updates: more than half of one."""
    per_round = Fraction(config.replay_ratio).limit_denominator(10**7) * config.num_envs
    rounds = max(1, int(1 / per_round))
    return rounds, (per_round * rounds).limit_denominator(2**15)  # its square must fit an int32


LOOP = Loop(pace, start, iterate)
