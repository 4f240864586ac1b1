"""The replay loop: step the environments, store what happened, and learn from samples."""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import replay
from jaxrl.algorithms.parts.configs import ReplayConfig
from jaxrl.core.environment import Episodes
from jaxrl.errors import InputError
from jaxrl.loops.actor import Actor, explorer, seen
from jaxrl.loops.carry import Carry, Loop, Pace, Report, Setup, count, episode_sums, learn
from jaxrl.loops.log import SAMPLES
from jaxrl.networks.optimizers import OptimizerConfig, measuring_if
from jaxrl.replay.ring import cut
from jaxrl.rules import schedules
from jaxrl.xla.control import repeat, times
from jaxrl.xla.spreading import gathered, spread

NORM_PERIOD = 16  # iterations


def pace(setup: Setup) -> Pace:
    """An iteration steps all environments once, or until an update is due."""
    config = setup.config
    rounds, updates = _schedule(config)
    warm_up = math.ceil(config.warm_up / config.num_envs) * config.num_envs
    return Pace(rounds * config.num_envs, float(updates), warm_up)


def start(key: jax.Array, carry: Carry, setup: Setup) -> Carry:
    """Fill the ring until learning starts, so that iterations need not ask whether it has."""
    config = setup.config

    def warm_up(carry: Carry, _: Any) -> tuple[Carry, Report]:
        round_key = jax.random.fold_in(key, carry.step // config.num_envs)
        carry, episodes = _collect(round_key, carry, setup, carry.step)
        return carry.replace(step=carry.step + config.num_envs), Report(0, episodes, 0, {})

    def record(carry: Carry, reports: Report, real: Any) -> Carry:
        sums = jnp.where(real[:, None], jax.vmap(episode_sums)(reports.episodes), 0).sum(0)
        return count(carry, reports, real)[0].replace(unlogged=carry.unlogged + sums)

    actor, envs = Actor(setup, carry.state), carry.envs
    _, extras = jax.eval_shape(lambda: actor.choose(key, seen(envs), 0))
    ring = replay.init(
        setup.task.spec,
        config.buffer_size,
        config.num_envs,
        extras,
        config.prioritized,
        envs.memory,
        config.share_frames,
    )
    rounds = pace(setup).warm_up // config.num_envs
    return times(rounds, warm_up, record, carry.replace(memory=ring))


def iterate(key: jax.Array, carry: Carry, setup: Setup) -> tuple[Carry, Report]:
    """Collect, then make the updates that `replay_ratio` has earned."""
    collect_key, learn_key, extra_key = jax.random.split(key, 3)
    config = setup.config
    rounds, updates = _schedule(config)

    def collect(progress: tuple[Carry, Any], key: jax.Array) -> tuple[Any, Episodes]:
        carry, episodes = _collect(key, progress[0], setup, progress[1])
        return (carry, progress[1] + config.num_envs), episodes

    (carry, _), episodes = repeat(collect, (carry, carry.step), collect_key, rounds)

    whole, part = divmod(updates, 1)
    tallies = []
    if whole:
        carry, tally = repeat(lambda carry, key: _learn(key, carry, setup), carry, learn_key, whole)
        tallies.append(jax.tree.map(jnp.sum, tally))
    if part:  # a fraction of an update in each iteration is one more in some of them
        phase = carry.iteration % part.denominator
        due = (phase + 1) * part.numerator % part.denominator < part.numerator
        carry, tally = _learn(extra_key, carry, setup, due)
        tallies.append(tally)
    made, sums = jax.tree.map(lambda *terms: sum(terms), *tallies)
    return carry, Report(rounds * config.num_envs, episodes, made, sums)


def _collect(key: jax.Array, carry: Carry, setup: Setup, step: Any) -> tuple[Carry, Episodes]:
    envs, transition, episodes = explorer(carry, setup, step).step(key, carry.envs, step)
    ring = replay.add(carry.memory, gathered(transition))
    ring = ring.replace(table=spread(ring.table), stores=spread(ring.stores))
    return carry.replace(envs=envs, memory=ring), episodes


def _learn(key: jax.Array, carry: Carry, setup: Setup, due: Any = True) -> tuple[Carry, Any]:
    """One call of `update`, which leaves no trace unless it is `due`."""
    config, ring = setup.config, carry.memory
    sample_key, update_key = jax.random.split(key)
    batch, index = gathered(_sample(sample_key, ring, config, carry.step))
    state, made, sums, metrics = _learn_and_measure(update_key, carry, batch, setup)
    if config.prioritized:
        if metrics.get(setup.algorithm.priority) is None:
            raise InputError(
                "prioritized needs each sample's error among update's metrics. Name that metric "
                "with jaxrl.Algorithm(..., priority=...)."
            )
        error = jax.lax.stop_gradient(metrics[setup.algorithm.priority])
        if config.sequence_span:
            error = replay.sequence_errors(error, config.batch_size)
        ring = replay.set_priorities(ring, index, error, config.priority_exponent, where=due)
    tally = (jnp.int32(made), sums)
    if due is not True:
        state = jax.tree.map(lambda new, old: jnp.where(due, new, old), state, carry.state)
        tally = jax.tree.map(lambda x: jnp.where(due, x, 0), tally)
    return carry.replace(state=state, memory=ring), tally


def _sample(key: jax.Array, ring: replay.Ring, config: ReplayConfig, step: Any) -> tuple[Any, Any]:
    """A batch, and its positions if it was drawn by priority."""
    size, span, window = config.batch_size, config.sequence_span, (config.n_step, config.gamma)
    if not config.prioritized:
        if span:
            return replay.sample_sequences(key, ring, size, span), None
        return replay.sample(key, ring, size, *window), None
    beta = schedules.linear(config.importance_start, 1.0, config.importance_steps, step)
    batch, index = replay.sample_by_priority(key, ring, size, beta, *window)
    if span:
        weight = jnp.broadcast_to(batch.weight, (span, size))
        batch = replay.take_sequences(ring, index, span).replace(weight=weight)
    return batch, index


def _learn_and_measure(key: jax.Array, carry: Carry, batch: Any, setup: Setup) -> tuple[Any, ...]:
    """`learn`. Without clipping the gradient norm would cost up to a quarter, so it is sampled."""
    if not isinstance(setup.config, OptimizerConfig) or setup.config.max_grad_norm is not None:
        return learn(key, carry, batch, setup)
    due = carry.iteration % NORM_PERIOD == 0
    state, made, sums, metrics = learn(
        key, carry, batch, setup.replace(config=measuring_if(due, setup.config))
    )
    if "gradient_norm" in sums:
        sums["gradient_norm"] = jnp.where(due, sums["gradient_norm"], 0)
        sums["gradient_norm" + SAMPLES] = jnp.float32(due * made)
    return state, made, sums, metrics


def _schedule(config: ReplayConfig) -> tuple[int, Fraction]:
    """Steps of all environments in an iteration, and its updates: more than half of one."""
    per_round = Fraction(config.replay_ratio).limit_denominator(10**7) * config.num_envs
    rounds = max(1, int(1 / per_round))
    return rounds, (per_round * rounds).limit_denominator(2**15)  # its square must fit an int32


def restart(key: jax.Array, carry: Carry, setup: Setup) -> Carry:
    """Keep windows from running on into the new episodes."""
    return carry.replace(memory=cut(carry.memory))


LOOP = Loop(pace, start, iterate, restart)
