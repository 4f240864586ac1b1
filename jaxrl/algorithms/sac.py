"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018 and 2019).

The critics move toward `r + gamma * (min Q̄(s', a') - α log π(a' | s'))`. The actor, a Gaussian
squashed into the bounds, climbs `min Q(s, a) - α log π(a | s)`, and α steers its entropy.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl import rules
from jaxrl.algorithms.parts import twin_critics
from jaxrl.algorithms.parts.contract import Algorithm, TrainState, with_metrics
from jaxrl.algorithms.parts.inputs import actor_inputs, actor_torso, bind, example
from jaxrl.algorithms.parts.q_heads import with_range
from jaxrl.algorithms.parts.twin_critics import Critics, Fit, TwinConfig
from jaxrl.algorithms.parts.twin_critics import loss as critic_loss
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_batch
from jaxrl.networks import optimizers
from jaxrl.networks.heads import Head
from jaxrl.networks.normalization import Moments, reward_moments, with_scaled_rewards
from jaxrl.networks.optimizers import Learner
from jaxrl.networks.variables import apply
from jaxrl.rules.distributions import Gaussian, choose
from jaxrl.xla.control import when

__all__ = [
    "Config",
    "Metrics",
    "State",
    "act",
    "critic_loss",
    "init",
    "policy_loss",
    "sample",
    "td_target",
    "update",
]

LOG_STD_RANGE = (-20, 2)


class Config(TwinConfig):
    """SAC's settings. Entropy is that of actions scaled to [-1, 1]."""

    scored_greedily: ClassVar[bool] = False

    initial_temperature: float = setting(1.0, doc="The first weight α of entropy.", low=1e-12)
    target_entropy: float = setting(-1.0, doc="The entropy to hold, for each action dimension.")
    policy_delay: int = setting(1, doc="Critic updates for each of the actor.", low=1, static=True)

    def structure(self) -> tuple[tuple[str, str], ...]:
        return (*super().structure(), ("policy_delay above 1", str(self.policy_delay > 1)))


class State(TrainState):
    """The actor, the critics, and the logarithm of α."""

    clocks = ("updates",)

    policy: Learner
    critics: Critics
    log_temperature: Learner
    updates: jax.Array
    spec: Spec = struct.field(pytree_node=False)
    reward_moments: Moments | None = None
    latest: tuple[jax.Array, jax.Array] | None = None  # a delayed actor's last loss and entropy


class Metrics(NamedTuple):
    """`loss` and `gradient_norm` are the critics'. The actor's figures are from its last step."""

    loss: jax.Array
    q_value: jax.Array
    td_error: jax.Array
    policy_loss: jax.Array
    entropy: jax.Array
    temperature: jax.Array
    gradient_norm: jax.Array | None = None


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Fresh networks."""
    spec = bind(spec, config, Config)
    policy_key, critics_key = jax.random.split(key)
    policy = _network(spec, config).init(policy_key, example(spec, config))
    log_temperature = optimizers.learner(jnp.log(jnp.float32(config.initial_temperature)), config)
    critics = twin_critics.init(critics_key, spec, config)
    return State(
        optimizers.learner(policy, config),
        critics,
        log_temperature,
        jnp.int32(0),
        spec,
        reward_moments(config),
        (jnp.float32(0), jnp.float32(0)) if config.policy_delay > 1 else None,
    )


def sample(
    key: jax.Array, params: PyTree, spec: Spec, obs: PyTree, config: Config, greedy: Any = False
) -> tuple[jax.Array, jax.Array]:
    """Actions within the bounds, differentiable in `params`, and their log-probabilities."""
    mean, log_std = jnp.split(
        apply(_network(spec, config), params, actor_inputs(spec, obs, config)), 2, -1
    )
    gaussian = Gaussian(mean, jnp.clip(log_std, *LOG_STD_RANGE))
    u = choose(key, gaussian, greedy)
    action = spec.bounded_actions.from_unit(jnp.tanh(u).reshape(-1, *spec.action.shape))
    return action, gaussian.log_prob(u) - rules.tanh_log_slope(u).sum(-1)


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = None, greedy: Any = False
) -> tuple[jax.Array, None]:
    """The policy's actions, or uniform ones at a `step` before `learning_starts`."""
    action, _ = sample(key, state.policy.params, state.spec, obs, config, greedy)
    return twin_critics.or_uniform(key, state.spec, action, config, step, greedy), None


def td_target(key: jax.Array, state: State, batch: Transition, config: Config) -> jax.Array:
    """What both critics should predict."""
    action, log_prob = sample(key, state.policy.params, state.spec, batch.next_obs, config)
    bonus = -batch.discount(config.gamma) * jnp.exp(state.log_temperature.params) * log_prob
    soft = batch.replace(reward=batch.reward + bonus)
    return twin_critics.backup(state.critics, state.spec, soft, action, config)


def policy_loss(
    params: PyTree, key: jax.Array, state: State, batch: Transition, config: Config
) -> tuple[jax.Array, jax.Array]:
    """The mean of `α log π(a | s) - min Q(s, a)`, and the policy's entropy."""
    action, log_prob = sample(key, params, state.spec, batch.obs, config)
    config = with_range(config, state.critics.bound)
    q = twin_critics.values(state.critics.online.params, state.spec, batch.obs, action, config)
    cost = jnp.exp(state.log_temperature.params) * log_prob - q.min(0)
    return jnp.mean(batch.weights * cost), -log_prob.mean()


@explains_misuse
def update(
    key: jax.Array,
    state: State,
    batch: Transition,
    config: Config,
    *,
    td_target: Callable[..., Any] = td_target,
    critic_loss: Callable[..., Any] = critic_loss,
    policy_loss: Callable[..., Any] = policy_loss,
) -> tuple[State, Metrics]:
    """One step for the critics on a `[batch, ...]`, and for the actor and α if they are due."""
    check_batch(batch, state.spec, "batch")
    state, batch = with_scaled_rewards(state, batch, config.gamma)
    (target_key, policy_key), step = jax.random.split(key), config.step_at(state.updates)
    critic_key, actor_key = jax.random.split(jax.random.fold_in(key, 2))  # for dropout
    temperature, size = jnp.exp(state.log_temperature.params), state.spec.bounded_actions.width
    most_bonus = temperature * size * jnp.maximum(math.log(2), -config.target_entropy)
    state = state.replace(critics=twin_critics.fitted(state.critics, batch, config, most_bonus))
    target = td_target(target_key, state, batch, config)
    critics, fit = twin_critics.learn(
        critic_key, state.critics, state.spec, batch, target, config, step, critic_loss
    )
    state = state.replace(critics=twin_critics.sync(critics, config))

    def objective(params: PyTree) -> Any:
        cost, entropy = policy_loss(params, policy_key, state, batch, config)
        return cost, (cost, entropy)

    def improve_actor() -> tuple[Learner, Learner, Any]:
        policy, (cost, entropy), _ = optimizers.descend(
            actor_key, state.policy, objective, config, step
        )
        # The gradient of `log α * (entropy - target)`: α falls while there is entropy to spare.
        spare = entropy - config.target_entropy * size
        return policy, optimizers.step(state.log_temperature, spare, config, step), (cost, entropy)

    due = state.latest is None or state.updates % config.policy_delay == 0
    policy, log_temperature, (cost, entropy) = when(
        due, improve_actor, (state.policy, state.log_temperature, state.latest)
    )
    own = {"policy_loss": cost, "entropy": entropy, "temperature": temperature}
    metrics = Metrics(**fit._asdict(), **own) if isinstance(fit, Fit) else with_metrics(fit, **own)
    state = state.replace(policy=policy, log_temperature=log_temperature, updates=state.updates + 1)
    return state.replace(latest=state.latest and (cost, entropy)), metrics


def _network(spec: Spec, config: Config) -> Head:
    return Head(actor_torso(spec, config), 2 * math.prod(spec.bounded_actions.shape))


ALGORITHM = Algorithm("sac", Config, init, act, update, priority="td_error")
