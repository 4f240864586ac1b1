"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018).

The critics move toward `r + gamma * min Q̄(s', a')`, where `a'` is the target actor's action plus
clipped noise. Every `policy_delay` updates the actor climbs the first critic, and the targets move.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.algorithms.parts import twin_critics
from jaxrl.algorithms.parts.contract import Algorithm, TrainState
from jaxrl.algorithms.parts.inputs import actor_inputs, actor_torso, bind, example
from jaxrl.algorithms.parts.q_heads import with_range
from jaxrl.algorithms.parts.twin_critics import Critics, TwinConfig
from jaxrl.algorithms.parts.twin_critics import Fit as Metrics
from jaxrl.algorithms.parts.twin_critics import loss as critic_loss
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_batch
from jaxrl.networks import optimizers
from jaxrl.networks.heads import NEAR_ZERO, Head
from jaxrl.networks.normalization import (
    Moments,
    reward_moments,
    reward_scale,
    with_scaled_rewards,
)
from jaxrl.networks.optimizers import Learner
from jaxrl.networks.variables import apply, followed
from jaxrl.xla.control import when

__all__ = [
    "Config",
    "Metrics",
    "State",
    "act",
    "actions",
    "critic_loss",
    "init",
    "policy_loss",
    "td_target",
    "update",
    "value",
]


class Config(TwinConfig):
    """TD3's settings. Noise is in units where the action's bounds are -1 and 1."""

    exploration_std: float = setting(0.1, doc="The noise on actions taken.", low=0)
    smoothing_std: float = setting(0.2, doc="The noise on the target's action.", low=0)
    smoothing_clip: float = setting(0.5, doc="The most of that noise.", low=0)
    policy_delay: int = setting(2, doc="Critic updates for each of the actor.", low=1)


class State(TrainState):
    """The actor with its target, and the critics with theirs."""

    clocks = ("updates",)

    policy: Learner
    target_policy: PyTree
    critics: Critics
    updates: jax.Array
    spec: Spec = struct.field(pytree_node=False)
    reward_moments: Moments | None = None


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Fresh networks, with their targets equal to them."""
    spec = bind(spec, config, Config)
    policy_key, critics_key = jax.random.split(key)
    params = _network(spec, config).init(policy_key, example(spec, config))
    policy = optimizers.learner(params, config)
    critics = twin_critics.init(critics_key, spec, config)
    return State(
        policy, jax.tree.map(jnp.copy, params), critics, jnp.int32(0), spec, reward_moments(config)
    )


def actions(
    params: PyTree, spec: Spec, obs: PyTree, config: Config, noise: Any = None
) -> jax.Array:
    """The actor's actions, plus any `noise`, within the bounds."""
    unit = jnp.tanh(apply(_network(spec, config), params, actor_inputs(spec, obs, config)))
    unit = unit.reshape(-1, *spec.action.shape)
    return spec.bounded_actions.from_unit(unit if noise is None else jnp.clip(unit + noise, -1, 1))


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = None, greedy: Any = False
) -> tuple[jax.Array, None]:
    """Noisy actions, or uniform ones at a `step` before `learning_starts`."""
    shape = (len(jax.tree.leaves(obs)[0]), *state.spec.action.shape)
    noise = jnp.where(greedy, 0, config.exploration_std) * jax.random.normal(key, shape)
    action = actions(state.policy.params, state.spec, obs, config, noise)
    return twin_critics.or_uniform(key, state.spec, action, config, step, greedy), None


@explains_misuse
def value(state: State, obs: PyTree, config: Config) -> jax.Array:
    """The first critic's estimate for the actor's action."""
    return _first_q(state.policy.params, state, obs, config) * reward_scale(state.reward_moments)


def td_target(key: jax.Array, state: State, batch: Transition, config: Config) -> jax.Array:
    """What both critics should predict."""
    noise = config.smoothing_std * jax.random.normal(key, batch.action.shape)
    noise = jnp.clip(noise, -config.smoothing_clip, config.smoothing_clip)
    action = actions(state.target_policy, state.spec, batch.next_obs, config, noise)
    return twin_critics.backup(state.critics, state.spec, batch, action, config)


def policy_loss(params: PyTree, state: State, batch: Transition, config: Config) -> jax.Array:
    """Minus the mean of `Q_1(s, π(s))`."""
    return -jnp.mean(batch.weights * _first_q(params, state, batch.obs, config))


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
    """One step for the critics on a `[batch, ...]`, and one for the actor if it is due."""
    check_batch(batch, state.spec, "batch")
    state, batch = with_scaled_rewards(state, batch, config.gamma)
    state = state.replace(critics=twin_critics.fitted(state.critics, batch, config))
    critic_key, actor_key = jax.random.split(jax.random.fold_in(key, 2))  # for dropout
    step, target = config.step_at(state.updates), td_target(key, state, batch, config)
    critics, metrics = twin_critics.learn(
        critic_key, state.critics, state.spec, batch, target, config, step, critic_loss
    )
    state = state.replace(critics=critics, updates=state.updates + 1)

    def improve_actor() -> State:
        policy, *_ = optimizers.descend(
            actor_key,
            state.policy,
            lambda x: (policy_loss(x, state, batch, config), None),
            config,
            step,
        )
        target_policy = followed(policy.params, state.target_policy, config.tau)
        return state.replace(
            policy=policy, target_policy=target_policy, critics=twin_critics.sync(critics, config)
        )

    return when(state.updates % config.policy_delay == 0, improve_actor, state), metrics


def _network(spec: Spec, config: Config) -> Head:
    return Head(actor_torso(spec, config), math.prod(spec.bounded_actions.shape), NEAR_ZERO)


def _first_q(params: PyTree, state: State, obs: PyTree, config: Config) -> jax.Array:
    action = actions(params, state.spec, obs, config)
    first, config = state.critics.online.params[:1], with_range(config, state.critics.bound)
    return twin_critics.values(first, state.spec, obs, action, config)[0]


ALGORITHM = Algorithm("td3", Config, init, act, update, value, priority="td_error")
