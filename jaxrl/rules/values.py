"""Targets and losses for value functions. A distribution's atoms lie along the first axis."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax


def value_of(q: jax.Array, action: jax.Array) -> jax.Array:
    """`q[..., action]`, as a masked sum: the gradient of a gather would be a slow scatter.

    >>> value_of(jnp.array([[1, 2], [3, 4]]), jnp.array([1, 0])).tolist()
    [2, 3]
    """
    chex.assert_shape(q, (..., *jnp.shape(action), None))
    return jnp.where(jnp.arange(q.shape[-1]) == action[..., None], q, 0).sum(-1)


def td_target(reward: jax.Array, discount: jax.Array, next_value: jax.Array) -> jax.Array:
    """`reward + discount * next_value` (Sutton, 1988). `next_value` may have more leading axes.

    >>> td_target(jnp.ones(2), jnp.array([0.5, 0.0]), jnp.array([4.0, 4.0])).tolist()
    [3.0, 1.0]
    """
    chex.assert_equal_shape([reward, discount])
    chex.assert_shape(next_value, (..., *reward.shape))
    return reward + discount * next_value


def double_q_value(chooser: jax.Array, valuer: jax.Array) -> jax.Array:
    """What one estimate says of the other's best action (van Hasselt, 2010).

    >>> double_q_value(jnp.array([[1.0, 2.0]]), jnp.array([[7.0, 5.0]])).tolist()
    [5.0]
    """
    chex.assert_shape(valuer, (..., *chooser.shape))
    return value_of(valuer, chooser.argmax(-1))


def categorical_projection(chance: jax.Array, moved: jax.Array, low: Any, high: Any) -> jax.Array:
    """Share each `moved` atom's chance between its neighbours on a grid (Bellemare et al., 2017).

    >>> chance, moved = jnp.array([0.5, 0.5, 0.0]), jnp.array([0.5, 9.0, 1.0])
    >>> categorical_projection(chance, moved, low=0, high=2).tolist()
    [0.25, 0.25, 0.5]
    """
    chex.assert_equal_shape([chance, moved])
    last = len(chance) - 1
    position = (jnp.clip(moved, low, high) - low) / (high - low) * last
    below = jnp.clip(jnp.int32(position), 0, last - 1)
    _, *sample = np.indices(below.shape, sparse=True)
    mass = jnp.zeros_like(chance).at[below, *sample].add(chance * (below + 1 - position))
    return mass.at[below + 1, *sample].add(chance * (position - below))


def quantile_loss(
    quantiles: jax.Array, target: jax.Array, penalty: Callable[..., Any] = optax.huber_loss
) -> jax.Array:
    """Summed over `quantiles`, and averaged over the `target`'s atoms (Dabney et al., 2018).

    >>> float(quantile_loss(jnp.array([0.0, 4.0]), jnp.array([1.0, 1.0]), jnp.abs))
    1.0
    """
    chex.assert_equal_rank([quantiles, target])
    error = target[:, None] - quantiles
    levels = (np.arange(len(quantiles), dtype=np.float32) + 0.5) / len(quantiles)
    level = levels.reshape(-1, *[1] * (quantiles.ndim - 1))
    return (jnp.where(error < 0, 1 - level, level) * penalty(error)).sum(1).mean(0)


def explained_variance(target: jax.Array, value: jax.Array) -> jax.Array:
    """1 for a perfect critic, and 0 for a constant one or where the targets do not vary.

    >>> float(explained_variance(jnp.array([0.0, 4.0]), jnp.array([1.0, 3.0])))
    0.75
    """
    chex.assert_equal_shape([target, value])
    total = target.var()
    return jnp.where(total > 0, 1 - (target - value).var() / jnp.where(total > 0, total, 1), 0)
