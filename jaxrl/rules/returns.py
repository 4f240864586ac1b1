"""Sums of rewards over time."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxrl.xla.control import recurrence


def powers(gamma: Any, count: int) -> jax.Array:
    """`gamma**t` for t from 0. Integer exponents keep its derivative finite at `gamma` 0."""
    return jnp.float32(gamma) ** jnp.arange(count)


def discounted_returns(reward: jax.Array, discount: Any) -> jax.Array:
    """`G_t = r_t + discount_t * G_{t+1}` (Sutton and Barto, 3.3). `discount` may be one number.

    >>> discounted_returns(jnp.array([1.0, 2.0, 4.0]), 0.5).tolist()
    [3.0, 4.0, 4.0]
    """
    chex.assert_shape(jnp.asarray(discount), reward.shape if jnp.ndim(discount) else ())
    discount = jnp.broadcast_to(jnp.float32(discount), reward.shape)
    return recurrence(jnp.float32(reward), discount, reverse=True)


def lambda_returns(
    reward: jax.Array, discount: jax.Array, next_value: jax.Array, done: jax.Array, td_lambda: Any
) -> jax.Array:
    """`G_t = r_t + discount_t * ((1 - λ) * next_value_t + λ * G_{t+1})` (Sutton, 1988).

    Where an episode is `done`, and at the last step, all the weight goes to `next_value`. Less
    `V(s_t)`, this is the generalized advantage estimate (Schulman et al., 2016).

    >>> ones = jnp.ones(3)
    >>> lambda_returns(ones, ones, 10 * ones, jnp.array([False, True, False]), 0.5).tolist()
    [11.5, 11.0, 11.0]
    """
    chex.assert_equal_shape([reward, discount, next_value, done])
    trace = jnp.where(done | (_time(reward) == len(reward) - 1), 0.0, td_lambda)
    return discounted_returns(reward + discount * (1 - trace) * next_value, discount * trace)


def n_step_returns(reward: jax.Array, stop: jax.Array, gamma: Any) -> tuple[jax.Array, jax.Array]:
    """A window's discounted sum through its first `stop`, and its steps (Sutton and Barto, 7.1).

    >>> total, steps = n_step_returns(jnp.ones(3), jnp.array([False, True, False]), 0.5)
    >>> float(total), int(steps)
    (1.5, 2)
    """
    chex.assert_equal_shape([reward, stop])
    time = _time(reward)
    last = jnp.where(stop, time, len(reward) - 1).min(0)
    discounts = powers(gamma, len(reward)).reshape(time.shape)
    return jnp.where(time <= last, discounts * reward, 0).sum(0), last + 1


def _time(like: jax.Array) -> jax.Array:
    return jnp.arange(len(like)).reshape(-1, *[1] * (like.ndim - 1))
