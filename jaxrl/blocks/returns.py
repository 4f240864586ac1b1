"""Sums of rewards over time. Time is the leading axis."""

from typing import Any

import jax
import jax.numpy as jnp


def n_step(reward: jax.Array, stop: jax.Array, gamma: Any) -> tuple[jax.Array, jax.Array]:
    """The discounted sum of a window up to and including its first `stop`, and how many steps."""
    time = jnp.arange(len(reward)).reshape(-1, *[1] * (reward.ndim - 1))
    last = jnp.where(stop, time, len(reward) - 1).min(0)
    discounts = jnp.cumprod(jnp.where(time > 0, gamma, 1.0), 0)
    return jnp.where(time <= last, discounts * reward, 0).sum(0), last + 1
