"""Objectives for policies."""

from typing import Any

import chex
import jax
import jax.numpy as jnp


def clipped_surrogate(log_ratio: jax.Array, advantage: jax.Array, clip_range: Any) -> jax.Array:
    """`min(ρ A, clip(ρ, 1 - ε, 1 + ε) A)`, which PPO climbs (Schulman et al., 2017).

    >>> clipped_surrogate(jnp.log(jnp.array([2.0, 2.0])), jnp.array([1.0, -1.0]), 0.5).tolist()
    [1.5, -2.0]
    """
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = jnp.exp(log_ratio)
    return jnp.minimum(
        ratio * advantage, jnp.clip(ratio, 1 - clip_range, 1 + clip_range) * advantage
    )


def approximate_kl(log_ratio: jax.Array) -> jax.Array:
    """The mean of `ρ - 1 - log ρ`, an unbiased estimate of `KL(old, new)` that is never negative.

    >>> round(float(approximate_kl(jnp.array([0.0, 1.0]))), 3)
    0.359
    """
    return jnp.mean(jnp.expm1(log_ratio) - log_ratio)


def standardized_advantages(advantage: jax.Array) -> jax.Array:
    """With mean 0 and spread 1. Advantages that are all alike, as one alone is, keep their sign.

    >>> standardized_advantages(jnp.array([1.0, 5.0])).tolist()
    [-1.0, 1.0]
    """
    mean, variance = advantage.mean(), advantage.var()
    are_alike = variance <= (1e-5 * mean) ** 2  # their differences are rounding
    spread = jnp.sqrt(jnp.where(are_alike, mean**2, variance) + 1e-16)
    return jnp.where(are_alike, advantage, advantage - mean) / spread
