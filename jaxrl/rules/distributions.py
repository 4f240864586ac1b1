"""Distributions over actions, batched over any leading axes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.rules.values import value_of


class Categorical(NamedTuple):
    """A softmax over discrete actions.

    >>> round(float(Categorical(jnp.zeros(2)).entropy()), 3)
    0.693
    """

    logits: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.logits)

    def mode(self) -> jax.Array:
        return self.logits.argmax(-1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return value_of(jax.nn.log_softmax(self.logits), action)

    def entropy(self) -> jax.Array:
        log_probs = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_probs) * log_probs).sum(-1)


class Gaussian(NamedTuple):
    """A diagonal Gaussian over `[batch, ...]` actions. Samples are not clipped to any bounds.

    >>> zero = jnp.zeros((1, 1))
    >>> round(float(Gaussian(zero, zero).log_prob(zero)[0]), 3)
    -0.919
    """

    mean: jax.Array
    log_std: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return self._summed(-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi))

    def entropy(self) -> jax.Array:
        return self._summed(self.log_std + 0.5 * math.log(2 * math.pi * math.e))

    def _summed(self, terms: jax.Array) -> jax.Array:
        return jnp.broadcast_to(terms, self.mean.shape).reshape(len(self.mean), -1).sum(1)


Distribution = Categorical | Gaussian


def tanh_log_slope(u: jax.Array) -> jax.Array:
    """`log(1 - tanh²u)`, which squashing takes from a log-probability (Haarnoja et al., 2018).

    >>> [round(x, 3) for x in tanh_log_slope(jnp.array([1.0, 50.0])).tolist()]
    [-0.868, -98.614]
    """
    return 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))  # this form cannot overflow


def choose(key: jax.Array, policy: Distribution, greedy: bool | jax.Array) -> jax.Array:
    """The most likely action if `greedy`, or else a sample."""
    return jnp.where(greedy, policy.mode(), policy.sample(key))
