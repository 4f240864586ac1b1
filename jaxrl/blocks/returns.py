"""Sums of rewards over time. Time is the leading axis."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxrl.blocks.transition import Transition
from jaxrl.xla.control import recurrence


def powers(gamma: Any, count: int) -> jax.Array:
    """`gamma**t` for t from 0. Integer exponents keep its derivative finite at `gamma` 0."""
    return jnp.float32(gamma) ** jnp.arange(count)


def to_go(reward: jax.Array, gamma: Any) -> jax.Array:
    """`G_t = r_t + gamma * G_{t+1}`."""
    return backward(reward, jnp.broadcast_to(gamma, reward.shape))


def lambda_returns(
    rollout: Transition, next_value: jax.Array, gamma: Any, td_lambda: Any
) -> jax.Array:
    """`G_t = r_t + gamma * ((1 - λ) * next_value_t + λ * G_{t+1})`. Less `V(s_t)`, this is GAE.

    At a time limit and at the rollout's end, all the weight goes to `next_value`.
    """
    chex.assert_equal_shape([rollout.reward, next_value])
    discount = rollout.discount(gamma)
    is_last = jnp.arange(len(discount))[:, None] == len(discount) - 1
    trace = jnp.where(rollout.done | is_last, 0.0, td_lambda)
    return backward(rollout.reward + discount * (1 - trace) * next_value, discount * trace)


def backward(term: jax.Array, factor: jax.Array) -> jax.Array:
    """`x_t = term_t + factor_t * x_{t+1}`, with nothing after the last step."""
    return recurrence(jnp.float32(term), jnp.float32(factor), reverse=True)


def n_step(reward: jax.Array, stop: jax.Array, gamma: Any) -> tuple[jax.Array, jax.Array]:
    """The discounted sum of a window up to and including its first `stop`, and how many steps."""
    chex.assert_equal_shape([reward, stop])
    time = jnp.arange(len(reward)).reshape(-1, *[1] * (reward.ndim - 1))
    last = jnp.where(stop, time, len(reward) - 1).min(0)
    discounts = powers(gamma, len(reward)).reshape(time.shape)
    return jnp.where(time <= last, discounts * reward, 0).sum(0), last + 1
