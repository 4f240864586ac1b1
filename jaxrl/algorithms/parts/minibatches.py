"""Several shuffled passes over one rollout."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.algorithms.parts.configs import RolloutConfig
from jaxrl.core.memory import Seen
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.errors import InputError
from jaxrl.xla.control import scan, unrolled
from jaxrl.xla.spreading import gathered, spread

SHUFFLE_ROUNDS = 32  # each halves the chance that two samples keep their distance


class MinibatchConfig(RolloutConfig):
    """For algorithms that reuse each rollout."""

    epochs: int = setting(4, doc="Passes over each rollout.", low=1, static=True)
    minibatches: int = setting(4, doc="Gradient updates in each pass.", low=1, static=True)

    def validate(self) -> None:
        super().validate()
        _minibatch_size(self.num_envs * self.rollout_length, self)

    @property
    def updates_per_call(self) -> int:
        return self.epochs * self.minibatches


def run_epochs[S](
    key: jax.Array,
    learn: Callable[[S, PyTree], tuple[S, Any]],
    state: S,
    samples: PyTree,
    config: MinibatchConfig,
) -> tuple[S, Any]:
    """Call `learn` on each minibatch of each pass over `samples`, and average its metrics.

    With memory, a minibatch holds whole sequences. They are cut only if environments are too few.
    """
    count, samples = len(jax.tree.leaves(samples)[0]), gathered(samples)  # any device may need any
    size = _minibatch_size(count, config)
    time = max((x.length for x in jax.tree.leaves(samples, _is_seen) if _is_seen(x)), default=1)
    if time == 1:
        orders = shuffles(key, config.epochs, count)
    else:
        envs = count // time
        length = time * math.gcd(envs, config.minibatches) // config.minibatches
        piece, env = jnp.divmod(shuffles(key, config.epochs, count // length), envs)
        starts = (piece * length * envs + env).reshape(-1, 1, size // length)
        orders = starts + envs * jnp.arange(length)[:, None]

    def at(rows: jax.Array, part: PyTree) -> PyTree:
        if not _is_seen(part) or part.length == 1:
            return jax.tree.map(
                lambda x: jnp.asarray(x).at[rows].get(mode="promise_in_bounds"), part
            )
        hidden = at(rows[: size // length], part.memory.hidden)  # only first rows' are read
        part = at(rows, part.replace(length=1))
        return part.replace(length=length, memory=part.memory.replace(hidden=hidden))

    def on_rows(state: S, rows: jax.Array) -> tuple[S, Any]:
        return learn(state, spread(jax.tree.map(lambda x: at(rows, x), samples, is_leaf=_is_seen)))

    state, metrics = scan(on_rows, state, orders.reshape(-1, size))
    return state, jax.tree.map(jnp.mean, metrics)


def shuffles(key: jax.Array, rows: int, count: int) -> jax.Array:
    """Rows of random orders of `count` positions, by swap-or-not (Hoang, Morris and Rogaway, 2012).

    Each round mirrors the positions about a random point, and tosses a coin for whether each pair
    swaps. That is elementwise, while `jax.random.permutation`'s sorts can take a third of a run.
    """
    mirror_key, coin_key = jax.random.split(key)
    shape = (SHUFFLE_ROUNDS, rows, 1)
    mirrors = jax.random.randint(mirror_key, shape, 0, count)
    rounds = mirrors, jax.random.bits(coin_key, shape, jnp.uint32)

    def swap(position: jax.Array, round_: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        mirror, salt = round_
        partner = mirror - position + jnp.where(position > mirror, count, 0)
        coin = jnp.uint32(jnp.maximum(position, partner)) + salt
        for odd in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's mixing
            coin = (coin ^ coin >> 15) * jnp.uint32(odd)
        return jnp.where(coin >> 31 == 1, partner, position), None

    return unrolled(swap, jnp.broadcast_to(jnp.arange(count), (rows, count)), rounds)[0]


def _is_seen(node: Any) -> bool:
    return isinstance(node, Seen)


def _minibatch_size(count: int, config: MinibatchConfig) -> int:
    if count % config.minibatches:
        raise InputError(
            f"minibatches ({config.minibatches}) must divide the {count} steps of a rollout, "
            "which is num_envs times rollout_length."
        )
    return count // config.minibatches
