"""Advantage actor-critic (Mnih et al., 2016), with GAE (Schulman et al., 2016).

The actor follows `A(s, a) ∇ log π(a | s)` plus an entropy bonus. `gae_lambda` 0 makes the advantage
the TD error `r + gamma V(s') - V(s)`, and 1 makes it the n-step one, to the rollout's end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl import rules
from jaxrl.algorithms.parts.configs import RolloutConfig
from jaxrl.algorithms.parts.contract import Algorithm, TrainState
from jaxrl.algorithms.parts.inputs import bind, encoded, example
from jaxrl.algorithms.parts.policies import PolicyConfig, policy_network, value_network
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree, Spec
from jaxrl.core.transition import Transition, check_batch, merge_axes
from jaxrl.networks import normalization, optimizers
from jaxrl.networks.normalization import Normalizer, NormalizerConfig
from jaxrl.networks.optimizers import Learner, OptimizerConfig
from jaxrl.rules.distributions import Distribution, choose


class Config(OptimizerConfig, NormalizerConfig, PolicyConfig, RolloutConfig):
    """A2C's settings."""

    gae_lambda: float = setting(
        0.95, doc="From one-step (0) to n-step (1) advantages.", low=0, high=1
    )
    entropy_weight: float = setting(0.0, doc="The bonus for the policy's entropy.", low=0)
    normalize_advantages: bool = setting(False, doc="Standardize each batch's advantages.")


class State(TrainState):
    """The normalizer is part of the state, so a saved policy acts as it did in training."""

    clocks = ("updates", "steps")

    policy: Learner
    critic: Learner
    normalizer: Normalizer
    updates: jax.Array
    steps: jax.Array
    spec: Spec = struct.field(pytree_node=False)


class Metrics(NamedTuple):
    """`value_loss` is half the critic's mean squared error."""

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array


class Samples(NamedTuple):
    """A rollout as `[samples, ...]`, with all that the losses hold fixed."""

    inputs: PyTree
    action: jax.Array
    advantage: jax.Array
    target: jax.Array
    weight: jax.Array
    extras: PyTree


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A fresh policy and critic."""
    spec = bind(spec, config, Config)
    policy_key, critic_key = jax.random.split(key)
    inputs = example(spec, config)
    policy = optimizers.learner(policy_network(spec, config).init(policy_key, inputs), config)
    critic = optimizers.learner(value_network(spec, config).init(critic_key, inputs), config)
    normalizer = normalization.normalizer(inputs, config)
    return State(policy, critic, normalizer, jnp.int32(0), jnp.int32(0), spec)


def distribution(state: State, obs: PyTree, config: Config) -> Distribution:
    """The policy's distribution over actions for a batch of observations."""
    return policy_network(state.spec, config).apply(
        state.policy.params, _inputs(state, obs, config)
    )


@explains_misuse
def value(state: State, obs: PyTree, config: Config) -> jax.Array:
    """The critic's estimate of the discounted return, in the environment's rewards."""
    return _critic(state, obs, config) * state.normalizer.reward_scale


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, PyTree]:
    """Sampled actions. Continuous ones are unclipped, and `update` needs them that way."""
    return choose(key, distribution(state, obs, config), greedy), None


def prepare(state: State, batch: Transition, config: Config) -> tuple[Samples, Normalizer]:
    """A rollout's advantages and value targets, and the normalizer once it has seen the rollout."""
    shape, flat = check_batch(batch, state.spec, "time", "env"), merge_axes(batch)
    normalizer = normalization.observe(
        state.normalizer, encoded(state.spec, flat.obs, config), batch, config
    )
    # Observations keep the statistics that they were acted on with.
    values, next_values = (_critic(state, obs, config) for obs in (flat.obs, flat.next_obs))
    scaled = batch.replace(reward=batch.reward / normalizer.reward_scale)
    target = rules.lambda_returns(
        scaled.reward,
        scaled.discount(config.gamma),
        next_values.reshape(shape),
        scaled.done,
        config.gae_lambda,
    )
    inputs, weight = _inputs(state, flat.obs, config), jnp.broadcast_to(flat.weights, values.shape)
    target = target.ravel()
    return Samples(inputs, flat.action, target - values, target, weight, flat.extras), normalizer


def actor_critic_loss(
    params: PyTree,
    spec: Spec,
    samples: Samples,
    config: Config,
    objective: Callable[..., jax.Array],
) -> tuple[jax.Array, Metrics]:
    """The losses of both networks, where the actor climbs `objective(log_prob, advantage)`."""
    policy_params, critic_params = params
    policy, advantage = (
        policy_network(spec, config).apply(policy_params, samples.inputs),
        samples.advantage,
    )
    if config.normalize_advantages:
        advantage = rules.standardized_advantages(advantage)
    policy_loss = -jnp.mean(samples.weight * objective(policy.log_prob(samples.action), advantage))
    error = samples.target - value_network(spec, config).apply(critic_params, samples.inputs)[:, 0]
    value_loss, entropy = jnp.mean(samples.weight * error**2) / 2, policy.entropy().mean()
    total = policy_loss + value_loss - config.entropy_weight * entropy
    return total, Metrics(policy_loss, value_loss, entropy)


def loss(params: PyTree, spec: Spec, samples: Samples, config: Config) -> tuple[jax.Array, Metrics]:
    """`-A log π(a | s) + (target - V(s))² / 2 - entropy_weight * entropy`, as a mean."""
    return actor_critic_loss(params, spec, samples, config, jnp.multiply)


def learn(
    state: State, samples: Samples, config: Config, loss: Any = loss
) -> tuple[State, Metrics]:
    """One step for both networks down a `loss`."""
    params = state.policy.params, state.critic.params
    grads, metrics = jax.grad(loss, has_aux=True)(params, state.spec, samples, config)
    policy = optimizers.step(state.policy, grads[0], config, state.steps)
    critic = optimizers.step(state.critic, grads[1], config, state.steps, config.critic_rate_scale)
    return state.replace(policy=policy, critic=critic, updates=state.updates + 1), metrics


@explains_misuse
def update(
    key: jax.Array, state: State, batch: Transition, config: Config
) -> tuple[State, Metrics]:
    """One step on a `[time, env, ...]` rollout."""
    samples, normalizer = prepare(state, batch, config)
    state, metrics = learn(state, samples, config)
    return state.replace(normalizer=normalizer, steps=state.steps + batch.reward.size), metrics


def _inputs(state: State, obs: PyTree, config: Config) -> PyTree:
    return state.normalizer.standardize(encoded(state.spec, obs, config))


def _critic(state: State, obs: PyTree, config: Config) -> jax.Array:
    return value_network(state.spec, config).apply(
        state.critic.params, _inputs(state, obs, config)
    )[:, 0]


ALGORITHM = Algorithm("a2c", Config, init, act, update, value)
