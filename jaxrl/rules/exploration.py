"""ε-greedy action selection."""

from typing import Any

import jax
import jax.numpy as jnp


def epsilon_greedy(key: jax.Array, q: jax.Array, epsilon: Any) -> jax.Array:
    """With chance `epsilon` any action, or else a best one. Ties break at random.

    An action whose value is minus infinity is never taken (Sutton and Barto, 2.2).

    >>> epsilon_greedy(jax.random.key(0), jnp.array([[1.0, 3.0, 2.0]]), 0.0).tolist()
    [1]
    """
    noise = jax.random.uniform(key, (*q.shape[:-1], 1 + q.shape[-1]))
    # A GPU may compute `q` twice with different rounding, so that none equals the maximum.
    first_best = jnp.arange(q.shape[-1]) == q.argmax(-1, keepdims=True)
    best = first_best | (q >= q.max(-1, keepdims=True))
    eligible = ((noise[..., :1] < epsilon) & (q > -jnp.inf)) | best
    return jnp.where(eligible, noise[..., 1:], -1).argmax(-1)


def epsilon_greedy_value(q: jax.Array, epsilon: Any) -> jax.Array:
    """The mean of `q` over the actions that `epsilon_greedy` takes (Sutton and Barto, 6.6).

    >>> epsilon_greedy_value(jnp.array([[0.0, 4.0]]), 0.5).tolist()
    [3.0]
    """
    return (1 - epsilon) * q.max(-1) + epsilon * q.mean(-1, where=q > -jnp.inf)
