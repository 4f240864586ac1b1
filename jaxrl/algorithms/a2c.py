"""Advantage actor-critic (Mnih et al., 2016), with GAE (Schulman et al., 2016).

The actor follows `A(s, a) ∇ log π(a | s)` plus an entropy bonus. `gae_lambda` 0 makes the advantage
the TD error `r + gamma V(s') - V(s)`, and 1 makes it the n-step one, to the rollout's end.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl import rules
from jaxrl.algorithms.parts.configs import RolloutConfig
from jaxrl.algorithms.parts.contract import Algorithm, TrainState
from jaxrl.algorithms.parts.inputs import bind, completed, encoded, example
from jaxrl.algorithms.parts.policies import (
    PolicyConfig,
    descend_both,
    policy_network,
    value_network,
)
from jaxrl.algorithms.parts.sequences import memory_functions, with_memory
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.masks import with_flags
from jaxrl.core.memory import Seen, bare, for_network, on_obs
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_batch, merge_axes
from jaxrl.errors import InputError
from jaxrl.networks import normalization, optimizers
from jaxrl.networks.heads import Head
from jaxrl.networks.normalization import (
    Normalizer,
    NormalizerConfig,
)
from jaxrl.networks.optimizers import Learner, OptimizerConfig
from jaxrl.networks.recurrent import hidden_after
from jaxrl.networks.torsos import MLP
from jaxrl.networks.variables import apply
from jaxrl.rules.distributions import Distribution, choose


class Config(OptimizerConfig, NormalizerConfig, PolicyConfig, RolloutConfig):
    """A2C's settings."""

    takes_memory: ClassVar[bool] = True

    gae_lambda: float = setting(
        0.95, doc="From one-step (0) to n-step (1) advantages.", low=0, high=1
    )
    entropy_weight: float = setting(0.0, doc="The bonus for the policy's entropy.", low=0)
    normalize_advantages: bool = setting(False, doc="Standardize each batch's advantages.")
    shared_torso: bool = setting(
        False, doc="Put the critic's head on the policy's torso.", structural=True
    )

    def validate(self) -> None:
        super().validate()
        if self.shared_torso and self.critic_network is not None:
            raise InputError("With shared_torso the critic has no torso. Unset critic_network.")
        if self.shared_torso and self.critic_only:
            raise InputError(
                "With shared_torso the critic sees only what the actor does. Unset critic_only."
            )


class State(TrainState):
    """The normalizer is part of the state, so a saved policy acts as it did in training."""

    clocks = ("updates", "steps")

    policy: Learner
    critic: Learner
    normalizer: Normalizer
    updates: jax.Array
    steps: jax.Array
    spec: Spec = struct.field(pytree_node=False)

    def cut_episodes(self) -> "State":
        running = jax.tree.map(jnp.zeros_like, self.normalizer.running_return)
        return self.replace(normalizer=self.normalizer._replace(running_return=running))


class Metrics(NamedTuple):
    """`value_loss` is half the critic's mean squared error. The last two are PPO's."""

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    gradient_norm: jax.Array | None = None
    explained_variance: jax.Array | None = None
    approx_kl: jax.Array | None = None
    clip_fraction: jax.Array | None = None


class Samples(NamedTuple):
    """A rollout as `[samples, ...]`, with all that the losses hold fixed."""

    inputs: PyTree
    action: PyTree
    advantage: jax.Array
    target: jax.Array
    weight: jax.Array
    extras: PyTree


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A fresh policy and critic."""
    spec = bind(spec, config, Config)
    policy_key, critic_key = jax.random.split(key)
    inputs = example(spec, config)
    (_, features), policy = policy_network(spec, config).init_with_output(policy_key, inputs)
    critic = _critic_network(spec, config).init(
        critic_key, features if config.shared_torso else inputs
    )
    policy, critic = (optimizers.learner(params, config) for params in (policy, critic))
    normalizer = normalization.normalizer(bare(inputs), config)
    return State(policy, critic, normalizer, jnp.int32(0), jnp.int32(0), spec)


def outputs(
    params: PyTree, spec: Spec, inputs: PyTree, config: Config
) -> tuple[Distribution, jax.Array, jax.Array]:
    """The policy, the values and the policy's features, from both networks' `params`."""
    policy, features = apply(policy_network(spec, config), params[0], inputs)
    seen = features if config.shared_torso else for_network(1, inputs)
    return policy, apply(_critic_network(spec, config), params[1], seen)[:, 0], features


def distribution(state: State, obs: PyTree, config: Config) -> Distribution:
    """The policy's distribution over actions for a batch of observations."""
    inputs = _inputs(state, completed(state.spec, obs, config), config)
    return apply(policy_network(state.spec, config), state.policy.params, inputs)[0]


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


def advantages(
    rollout: Transition, value: jax.Array, next_value: jax.Array, config: Config
) -> tuple[jax.Array, jax.Array]:
    """GAE and the critic's targets. All arrays are `[time, env]`."""
    discount = rollout.discount(config.gamma)
    target = rules.lambda_returns(
        rollout.reward, discount, next_value, rollout.done, config.gae_lambda
    )
    return target - value, target


def prepare(
    state: State, batch: Transition, config: Config, advantages: Callable[..., Any] = advantages
) -> tuple[Samples, Normalizer]:
    """A rollout's advantages and value targets, and the normalizer once it has seen the rollout."""
    shape = check_batch(batch, state.spec, "time", "env")
    flat = merge_axes(with_memory(_hidden_after, state, batch, config))
    normalizer = normalization.observe(
        state.normalizer, bare(encoded(state.spec, flat.obs, config)), batch, config
    )
    # Observations keep the statistics that they were acted on with.
    values = [_critic(state, obs, config).reshape(shape) for obs in (flat.obs, flat.next_obs)]
    scaled = batch.replace(reward=batch.reward / normalizer.reward_scale)
    advantage, target = advantages(scaled, *values, config)
    chex.assert_shape([advantage, target], shape)
    inputs, weight = _inputs(state, flat.obs, config), jnp.broadcast_to(flat.weights, target.size)
    samples = Samples(inputs, flat.action, advantage.ravel(), target.ravel(), weight, flat.extras)
    return samples, normalizer


def actor_critic_loss(
    params: PyTree,
    spec: Spec,
    samples: Samples,
    config: Config,
    objective: Callable[..., jax.Array],
) -> tuple[jax.Array, Metrics]:
    """The losses of both networks, where the actor climbs `objective(log_prob, advantage)`."""
    (policy, values, _), advantage = (
        outputs(params, spec, samples.inputs, config),
        samples.advantage,
    )
    if config.normalize_advantages:
        advantage = rules.standardized_advantages(advantage)
    policy_loss = -jnp.mean(samples.weight * objective(policy.log_prob(samples.action), advantage))
    error = samples.target - values
    value_loss, entropy = jnp.mean(samples.weight * error**2) / 2, policy.entropy().mean()
    total = policy_loss + value_loss - config.entropy_weight * entropy
    explained = rules.explained_variance(*jax.lax.stop_gradient((samples.target, values)))
    return total, Metrics(policy_loss, value_loss, entropy, explained_variance=explained)


def loss(params: PyTree, spec: Spec, samples: Samples, config: Config) -> tuple[jax.Array, Metrics]:
    """`-A log π(a | s) + (target - V(s))² / 2 - entropy_weight * entropy`, as a mean."""
    return actor_critic_loss(params, spec, samples, config, jnp.multiply)


def learn(
    state: State, samples: Samples, config: Config, loss: Any = loss, key: Any = None
) -> tuple[State, Metrics]:
    """One step for both networks down a `loss`. `key` and the update's number drive dropout."""
    key = jax.random.fold_in(jax.random.key(0) if key is None else key, state.updates + 2)
    return descend_both(key, state, lambda x: loss(x, state.spec, samples, config), config)


@explains_misuse
def update(
    key: jax.Array,
    state: State,
    batch: Transition,
    config: Config,
    *,
    advantages: Callable[..., Any] = advantages,
    loss: Callable[..., Any] = loss,
) -> tuple[State, Metrics]:
    """One step on a `[time, env, ...]` rollout."""
    samples, normalizer = prepare(state, batch, config, advantages)
    state, metrics = learn(state, samples, config, loss, key)
    return state.replace(normalizer=normalizer, steps=state.steps + batch.reward.size), metrics


def _inputs(state: State, obs: PyTree, config: Config) -> PyTree:
    def standardized(inputs: PyTree) -> PyTree:
        return with_flags(state.spec, state.normalizer.standardize(inputs), inputs)

    return on_obs(standardized, encoded(state.spec, obs, config))


def _critic_network(spec: Spec, config: Config) -> Head:
    return Head(MLP(()), 1) if config.shared_torso else value_network(spec, config)


def _critic(state: State, obs: PyTree, config: Config) -> jax.Array:
    params = state.policy.params, state.critic.params
    return outputs(params, state.spec, _inputs(state, obs, config), config)[1]


def _hidden_after(state: State, seen: Seen, config: Config) -> PyTree:
    spec, inputs = state.spec, _inputs(state, seen, config)
    actor = hidden_after(policy_network(spec, config), state.policy.params, inputs)
    if config.shared_torso:
        return (actor,)
    critic = value_network(spec, config)
    return actor, hidden_after(critic, state.critic.params, for_network(1, inputs))


first_memory, remember = memory_functions(_hidden_after)
ALGORITHM = Algorithm(
    "a2c", Config, init, act, update, value, first_memory=first_memory, remember=remember
)
