"""Distributions over actions, batched over any leading axes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.blocks.exploration import value_of


class Categorical(NamedTuple):
    """A softmax over discrete actions."""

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
    """A diagonal Gaussian over `[batch, ...]` actions. Samples are not clipped to any bounds."""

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


def choose(key: jax.Array, policy: Distribution, greedy: bool | jax.Array) -> jax.Array:
    """The most likely action if `greedy`, or else a sample."""
    return jnp.where(greedy, policy.mode(), policy.sample(key))
