"""Running means and variances, as part of a train state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.settings import Settings, setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.transition import Transition
from jaxrl.errors import InputError
from jaxrl.networks.torsos import features_of
from jaxrl.xla.control import recurrence

CLIP = 10.0  # standard deviations
MOST_MEAN = 5.0  # of normalized returns, since a critic is slow to reach larger values


class Moments(NamedTuple):
    """Of everything seen so far. Before any data they leave values unchanged."""

    mean: jax.Array
    variance: jax.Array
    seen: jax.Array

    @property
    def std(self) -> jax.Array:
        return jnp.sqrt(self.variance + 1e-8)


def init(example: jax.Array) -> Moments:
    """Moments for values like those in the batch `example`."""
    return Moments(jnp.zeros(example.shape[1:]), jnp.ones(example.shape[1:]), jnp.float32(0))


def update(moments: Moments, batch: jax.Array, where: Any = None) -> Moments:
    """Merge in a batch, or its rows `where` a column of flags is true (Chan et al., 1979)."""
    count = len(batch) if where is None else where.sum()
    seen = moments.seen + count
    share, shift = count / seen, jnp.mean(batch, 0, where=where) - moments.mean
    within = (1 - share) * moments.variance + share * jnp.var(batch, 0, where=where)
    variance = within + share * (1 - share) * shift**2
    return Moments(moments.mean + share * shift, variance, seen)


def standardize(moments: Moments, x: jax.Array) -> jax.Array:
    """`x` in standard deviations from the mean, clipped."""
    return jnp.clip((x - moments.mean) / moments.std, -CLIP, CLIP)


def _standardize_each(moments: Sequence[Moments], inputs: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(inputs)
    return jax.tree.unflatten(structure, map(standardize, moments, leaves))


class Standardized(nn.Module):
    """A torso whose inputs are standardized by the moments of all that it has been trained on."""

    torso: nn.Module

    @nn.compact
    def __call__(self, inputs: PyTree, train: bool) -> jax.Array:
        leaves = jax.tree.leaves(inputs)
        stored = self.variable("moments", "inputs", lambda: tuple(map(init, leaves)))
        standard = _standardize_each(stored.value, inputs)
        if train:  # afterwards, so that an update sees the statistics that acted
            stored.value = tuple(map(update, stored.value, leaves))
        return features_of(self.torso, standard)


class RewardScaleConfig(Settings):
    """For algorithms that can learn from rewards of any size."""

    normalize_rewards: bool = setting(
        False, doc="Divide rewards by the running spread of the discounted return.", structural=True
    )


def reward_moments(config: RewardScaleConfig) -> Moments | None:
    """Of rewards and their discounts, for an algorithm that sees no episode in order."""
    return init(jnp.zeros((1, 2))) if config.normalize_rewards else None


def reward_scale(moments: Moments | None) -> Any:
    """What rewards are divided by: the spread of returns, were rewards independent."""
    if moments is None:
        return 1.0
    discount = jnp.minimum(moments.mean[1], 0.999)
    return _spread(moments.variance[0] / (1 - discount**2), moments.mean[0] / (1 - discount))


def with_scaled_rewards(state: Any, batch: Transition, gamma: Any) -> tuple[Any, Transition]:
    """A state whose `reward_moments` have seen a batch, and the batch with its rewards scaled."""
    if state.reward_moments is None:
        return state, batch
    pairs = jnp.stack([jnp.ravel(batch.reward), batch.discount(gamma).ravel()], 1)
    real = None if batch.mask is None else jnp.reshape(batch.mask, (-1, 1))
    state = state.replace(reward_moments=update(state.reward_moments, pairs, real))
    return state, batch.replace(reward=batch.reward / reward_scale(state.reward_moments))


def _spread(variance: jax.Array, mean: jax.Array) -> jax.Array:
    square = jnp.maximum(variance, (mean / MOST_MEAN) ** 2)
    return jnp.sqrt(jnp.where(square > 0, square, 1))


class NormalizerConfig(RewardScaleConfig):
    """For algorithms that keep a `Normalizer`, so that a whole rollout has the same statistics."""


class Normalizer(NamedTuple):
    """The statistics of observations and returns, or None for those that are off."""

    obs: list[Moments] | None
    returns: Moments | None
    running_return: jax.Array | None  # of each environment's episode so far

    @property
    def reward_scale(self) -> Any:
        """What rewards are divided by. Returns that hardly vary are scaled by their mean."""
        if self.returns is None:
            return 1.0
        return _spread(self.returns.variance, self.returns.mean)

    def standardize(self, inputs: PyTree) -> PyTree:
        """A network's inputs, standardized if that is on."""
        return _standardize_each(self.obs, inputs) if self.obs else inputs


def normalizer(inputs: PyTree, config: Any) -> Normalizer:
    """A normalizer for batches like `inputs` that has seen nothing."""
    obs = [*map(init, jax.tree.leaves(inputs))] if config.normalize_obs else None
    running = jnp.zeros(config.num_envs) if config.normalize_rewards else None
    return Normalizer(obs, None if running is None else init(running), running)


def observe(old: Normalizer, inputs: PyTree, rollout: Transition, config: Any) -> Normalizer:
    """Merge in a `[time, env]` rollout, whose observations are the batch `inputs`."""
    obs = [*map(update, old.obs, jax.tree.leaves(inputs))] if old.obs else None
    if old.returns is None or old.running_return is None:
        return old._replace(obs=obs)
    if rollout.reward.shape[1] != config.num_envs:
        raise InputError(
            f"normalize_rewards needs rollouts of num_envs ({config.num_envs}) environments."
        )

    kept = jnp.where(jnp.roll(rollout.done, 1, 0), 0.0, config.gamma)
    rewards = jnp.float32(rollout.reward).at[0].add(config.gamma * old.running_return)
    seen = recurrence(rewards, kept)
    running = jnp.where(rollout.done[-1], 0, seen[-1])
    return Normalizer(obs, update(old.returns, seen.ravel()), running)
