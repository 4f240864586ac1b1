"""Consecutive steps from the ring, for networks with memory."""

import jax
import jax.numpy as jnp

from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import checked_number, is_traced
from jaxrl.core.transition import Transition
from jaxrl.errors import InputError
from jaxrl.replay.ring import Ring, take

PEAK_SHARE = 0.9


@explains_misuse
def sample_sequences(key: jax.Array, ring: Ring, batch_size: int, length: int) -> Transition:
    """`[length, batch]` steps, drawn uniformly. A sequence may cross the ends of episodes."""
    starts = jax.random.randint(key, (batch_size,), 0, (ring.filled - length + 1) * ring.num_envs)
    oldest = ring.oldest * ring.num_envs
    return take_sequences(ring, (oldest + starts) % (ring.rows * ring.num_envs), length)


@explains_misuse
def take_sequences(ring: Ring, index: jax.Array, length: int) -> Transition:
    """The sequences from flat positions `index`. One that would pass the newest row ends there."""
    length = checked_number("length", length, int, low=1)
    if length > (ring.rows if is_traced(ring.filled) else int(ring.filled)):
        raise InputError(f"The ring does not hold {length} steps of each environment.")
    oldest, (row, env) = ring.oldest, jnp.divmod(index, ring.num_envs)
    first = oldest + jnp.minimum((row - oldest) % ring.rows, ring.filled - length)
    rows = (first + jnp.arange(length)[:, None]) % ring.rows
    steps = take(ring, (rows * ring.num_envs + env).ravel())
    # Under `jit`, a ring that holds too little can only show as NaN.
    steps = steps.replace(reward=jnp.where(ring.filled < length, jnp.nan, steps.reward))
    return jax.tree.map(lambda x: x.reshape(*rows.shape, *x.shape[1:]), steps)


def sequence_errors(errors: jax.Array, batch_size: int) -> jax.Array:
    """For priorities: mostly each sequence's largest error (Kapturowski et al., 2019)."""
    errors = jnp.abs(errors).reshape(-1, batch_size)
    return PEAK_SHARE * errors.max(0) + (1 - PEAK_SHARE) * errors.mean(0)
