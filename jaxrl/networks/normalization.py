"""Running means and variances, as part of a train state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.settings import Settings, setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.transition import Transition
from jaxrl.errors import InputError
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


def update(moments: Moments, batch: jax.Array) -> Moments:
    """Merge in a batch (Chan et al., 1979)."""
    seen = moments.seen + len(batch)
    share, shift = len(batch) / seen, batch.mean(0) - moments.mean
    within = (1 - share) * moments.variance + share * batch.var(0)
    variance = within + share * (1 - share) * shift**2
    return Moments(moments.mean + share * shift, variance, seen)


def standardize(moments: Moments, x: jax.Array) -> jax.Array:
    """`x` in standard deviations from the mean, clipped."""
    return jnp.clip((x - moments.mean) / moments.std, -CLIP, CLIP)


class NormalizerConfig(Settings):
    """What a `Normalizer` tracks."""

    normalize_obs: bool = setting(
        False, doc="Standardize observations by their running moments.", wiring=True
    )
    normalize_rewards: bool = setting(
        False, doc="Divide rewards by the running spread of the discounted return.", wiring=True
    )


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
        square = jnp.maximum(self.returns.variance, (self.returns.mean / MOST_MEAN) ** 2)
        return jnp.sqrt(jnp.where(square > 0, square, 1))

    def standardize(self, inputs: PyTree) -> PyTree:
        """A network's inputs, standardized if that is on."""
        if not self.obs:
            return inputs
        leaves, structure = jax.tree.flatten(inputs)
        return jax.tree.unflatten(structure, map(standardize, self.obs, leaves))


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
