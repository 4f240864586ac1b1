"""REINFORCE (Williams, 1992; Sutton and Barto, 13.3 and 13.4).

Each episode estimates the gradient as `Σ_t c_t (G_t - b_t) ∇ log π(a_t | s_t)`. With reward to go,
`G_t` is the return from step t and `c_t = gamma**t`. Otherwise it is the whole return, and c is 1.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl import rules
from jaxrl.algorithms.parts.configs import EpisodeConfig
from jaxrl.algorithms.parts.contract import Algorithm, TrainState
from jaxrl.algorithms.parts.inputs import actor_inputs, bind, encoded, example
from jaxrl.algorithms.parts.policies import PolicyConfig, policy_network, value_network
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_episodes, merge_axes, without_blank_obs
from jaxrl.errors import InputError
from jaxrl.networks import optimizers
from jaxrl.networks.normalization import (
    Moments,
    RewardScaleConfig,
    reward_moments,
    with_scaled_rewards,
)
from jaxrl.networks.optimizers import Learner, OptimizerConfig
from jaxrl.networks.variables import apply, gradients, observed, others_of
from jaxrl.rules import returns
from jaxrl.rules.distributions import Distribution, choose


class Config(RewardScaleConfig, OptimizerConfig, PolicyConfig, EpisodeConfig):
    """REINFORCE's settings."""

    batch_episodes: int = setting(16, doc="Episodes in each update.", low=1, static=True)
    reward_to_go: bool = setting(True, doc="Credit an action with only the rewards after it.")
    discount_weights: bool = setting(
        True, doc="With reward to go, weight step t by gamma**t, as the exact gradient does."
    )
    baseline: Literal["none", "mean", "optimal", "value"] = setting(
        "mean", doc="What is subtracted from the return."
    )

    def validate(self) -> None:
        super().validate()
        _check_enough(self.batch_episodes, self)


class State(TrainState):
    """`critic` exists for the `value` baseline alone."""

    clocks = ("updates", "steps")

    policy: Learner
    critic: Learner | None
    updates: jax.Array
    steps: jax.Array
    spec: Spec = struct.field(pytree_node=False)
    reward_moments: Moments | None = None


class Metrics(NamedTuple):
    """`gradient_variance` is over episodes, summed over parameters. One episode gives NaN."""

    gradient_norm: jax.Array
    gradient_variance: jax.Array
    value_loss: jax.Array | None


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A fresh policy, close to uniform."""
    spec = bind(spec, config, Config)
    policy_key, critic_key = jax.random.split(key)
    inputs, critic = example(spec, config), None
    if config.baseline == "value":
        critic = optimizers.learner(value_network(spec, config).init(critic_key, inputs), config)
    policy = optimizers.learner(policy_network(spec, config).init(policy_key, inputs), config)
    return State(policy, critic, jnp.int32(0), jnp.int32(0), spec, reward_moments(config))


def distribution(params: PyTree, spec: Spec, obs: PyTree, config: PolicyConfig) -> Distribution:
    """The policy's distribution over actions for a batch of observations."""
    return apply(policy_network(spec, config), params, actor_inputs(spec, obs, config))[0]


@explains_misuse
def act(
    key: jax.Array,
    state: State,
    obs: PyTree,
    config: PolicyConfig,
    step: Any = 0,
    greedy: Any = False,
) -> tuple[jax.Array, None]:
    """Sampled actions. Continuous ones are unclipped, and `update` needs them that way."""
    return choose(key, distribution(state.policy.params, state.spec, obs, config), greedy), None


def episode_gradients(state: State, batch: Transition, config: Config, key: Any = None) -> PyTree:
    """Each episode's estimate of the gradient of the expected return, `[episodes, ...]`."""
    batch = _checked(batch, state)
    time, episodes = batch.mask.shape
    _check_enough(episodes, config)
    gains, weights = rules.discounted_returns(batch.reward, config.gamma), jnp.float32(batch.mask)
    if not config.reward_to_go:
        gains = jnp.broadcast_to(gains[0], gains.shape)
    elif config.discount_weights:
        weights *= returns.powers(config.gamma, time)[:, None]

    def scores(weights: jax.Array) -> PyTree:
        """`Σ_t weight_t ∇ log π(a_t | s_t)` for each episode."""

        def of_episode(key: jax.Array, obs: PyTree, action: jax.Array, weight: jax.Array) -> PyTree:
            def weighted(params: PyTree) -> tuple[jax.Array, None]:
                log_prob = distribution(params, state.spec, obs, config).log_prob(action)
                return (weight * log_prob).sum(), None

            return gradients(key, weighted, state.policy.params)[0]

        keys = jax.random.split(jax.random.key(0) if key is None else key, episodes)  # for dropout
        return jax.vmap(of_episode, (0, 1, 1, 1))(keys, batch.obs, batch.action, weights)

    match config.baseline:
        case "none":
            return scores(weights * gains)
        case "mean":
            running = jnp.float32(batch.mask) if config.reward_to_go else jnp.ones(gains.shape)
            return scores(weights * (gains - _ratio_of_others(running * gains, running)))
        case "optimal":  # E[u·h] / E[u·u], where the estimate is h - b u
            h, u = scores(weights * gains), scores(weights)
            baseline = _ratio_of_others(
                jax.vmap(optax.tree.vdot)(u, h), jax.vmap(optax.tree.vdot)(u, u)
            )
            return jax.vmap(optax.tree.add_scale)(h, -baseline, u)
        case "value":
            assert state.critic is not None
            return scores(
                weights * (gains - _values(state.critic.params, state.spec, batch, config))
            )


def value_loss(
    params: PyTree, spec: Spec, batch: Transition, gains: Any, config: Config
) -> jax.Array:
    """Half the critic's mean squared error on the returns to go."""
    return jnp.mean((gains - _values(params, spec, batch, config)) ** 2, where=batch.mask) / 2


@explains_misuse
def update(
    key: jax.Array,
    state: State,
    batch: Transition,
    config: Config,
    *,
    extra_loss: Callable[..., Any] | None = None,
) -> tuple[State, Metrics]:
    """One step up the mean gradient of `[time, episode, ...]` with a `mask`.

    Any `extra_loss(params, spec, batch, config)` is descended at the same time.
    """
    batch = _checked(batch, state)
    state, batch = with_scaled_rewards(state, batch, config.gamma)
    policy_key, critic_key = jax.random.split(key)
    estimates = episode_gradients(state, batch, config, policy_key)
    downhill = jax.tree.map(lambda x: -x.mean(0), estimates)
    variance = optax.tree.sum(jax.tree.map(lambda x: x.var(0, ddof=1), estimates))
    if extra_loss is not None:
        extra = gradients(
            key, lambda x: (extra_loss(x, state.spec, batch, config), None), state.policy.params
        )
        downhill = optax.tree.add(downhill, extra[0])
    inputs = encoded(state.spec, merge_axes(batch.obs), config)
    params = observed(key, policy_network(state.spec, config), state.policy.params, inputs)
    policy = optimizers.step(state.policy._replace(params=params), downhill, config, state.steps)
    critic, fit = state.critic, None
    if critic is not None:
        gains = rules.discounted_returns(batch.reward, config.gamma)
        critic, fit, _ = optimizers.descend(
            critic_key,
            critic,
            lambda x: (value_loss(x, state.spec, batch, gains, config),) * 2,
            config,
            state.steps,
            config.critic_rate_scale,
        )
    counters = {"updates": state.updates + 1, "steps": state.steps + batch.mask.sum()}
    metrics = Metrics(optax.tree.norm(downhill), variance, fit)
    return state.replace(policy=policy, critic=critic, **counters), metrics


def _checked(batch: Transition, state: State) -> Transition:
    batch = check_episodes(batch, state.spec)
    learners = [x for x in (state.policy, state.critic) if x is not None]
    return without_blank_obs(batch) if any(others_of(x.params) for x in learners) else batch


def _values(params: PyTree, spec: Spec, batch: Transition, config: Config) -> jax.Array:
    inputs = encoded(spec, merge_axes(batch.obs), config)
    return apply(value_network(spec, config), params, inputs).reshape(batch.mask.shape)


def _ratio_of_others(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """`Σ top / Σ bottom` over the other episodes. An episode's own sample would bias it."""
    others = 1 - jnp.eye(top.shape[-1])
    top, bottom = (jnp.dot(x, others, precision="highest") for x in (top, bottom))
    return top / jnp.where(bottom > 0, bottom, 1)


def _check_enough(episodes: int, config: Config) -> None:
    if episodes < 2 and config.baseline in ("mean", "optimal"):
        raise InputError(
            f"The {config.baseline} baseline comes from a batch's other episodes, so it needs two. "
            "Raise batch_episodes, or choose the baseline none or value."
        )


ALGORITHM = Algorithm("reinforce", Config, init, act, update)
