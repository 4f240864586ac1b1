"""Distributions over actions, batched over any leading axes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.rules.values import value_of


class Categorical(NamedTuple):
    """A softmax over discrete actions. One whose logit is minus infinity is never taken.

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
        return -(jnp.exp(log_probs) * jnp.where(log_probs == -jnp.inf, 0, log_probs)).sum(-1)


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


class Independent(NamedTuple):
    """Actions of several parts: a pytree of distributions, each over `[batch, ...]`.

    >>> coins = Independent({"flips": Categorical(jnp.zeros((1, 3, 2)))})
    >>> round(float(coins.entropy()[0]), 3)
    2.079
    """

    parts: Any

    def sample(self, key: jax.Array) -> Any:
        parts, structure = jax.tree.flatten(self.parts, _is_part)
        keys = jax.tree.unflatten(structure, jax.random.split(key, len(parts)))
        return self._each(lambda part, key: part.sample(key), keys)

    def mode(self) -> Any:
        return self._each(lambda part: part.mode())

    def log_prob(self, action: Any) -> jax.Array:
        return _total(self._each(lambda part, x: part.log_prob(x), action))

    def entropy(self) -> jax.Array:
        return _total(self._each(lambda part: part.entropy()))

    def _each(self, function: Any, *others: Any) -> Any:
        return jax.tree.map(function, self.parts, *others, is_leaf=_is_part)


def _is_part(node: Any) -> bool:
    return isinstance(node, Categorical | Gaussian)


def _total(terms: Any) -> jax.Array:
    return jnp.stack([x.reshape(len(x), -1).sum(1) for x in jax.tree.leaves(terms)]).sum(0)


Distribution = Categorical | Gaussian | Independent


def tanh_log_slope(u: jax.Array) -> jax.Array:
    """`log(1 - tanh²u)`, which squashing takes from a log-probability (Haarnoja et al., 2018).

    >>> [round(x, 3) for x in tanh_log_slope(jnp.array([1.0, 50.0])).tolist()]
    [-0.868, -98.614]
    """
    return 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))  # this form cannot overflow


def choose(key: jax.Array, policy: Distribution, greedy: bool | jax.Array) -> Any:
    """The most likely action if `greedy`, or else a sample."""
    return jax.tree.map(lambda *x: jnp.where(greedy, *x), policy.mode(), policy.sample(key))
