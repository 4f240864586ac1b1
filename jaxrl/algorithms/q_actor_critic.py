"""Actor-critic with a learned action value (Sutton et al., 2000).

The actor follows `Q(s, a) ∇ log π(a | s)`, and `Q` learns by semi-gradient SARSA.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl import rules
from jaxrl.algorithms.parts.configs import RolloutConfig
from jaxrl.algorithms.parts.contract import Algorithm
from jaxrl.algorithms.parts.inputs import bind, encoded, example, torso
from jaxrl.algorithms.parts.policies import PolicyConfig, descend_both, policy_network
from jaxrl.algorithms.reinforce import State, act, distribution
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spaces import Box, PyTree, zeros
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_batch, merge_axes, next_actions
from jaxrl.networks import optimizers
from jaxrl.networks.heads import ActionValue
from jaxrl.networks.normalization import RewardScaleConfig, reward_moments, with_scaled_rewards
from jaxrl.networks.optimizers import OptimizerConfig
from jaxrl.networks.variables import apply

__all__ = ["Config", "Metrics", "State", "act", "init", "update"]


class Config(RewardScaleConfig, OptimizerConfig, PolicyConfig, RolloutConfig):
    """The Q actor-critic's settings."""

    td_lambda: float = setting(0.0, doc="SARSA(λ) within a rollout; 0 is one-step.", low=0, high=1)
    entropy_weight: float = setting(0.0, doc="The bonus for the policy's entropy.", low=0)

    @property
    def needs_next_action(self) -> bool:
        return True


class Metrics(NamedTuple):
    """`value_loss` is half the critic's mean squared error."""

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    gradient_norm: jax.Array | None = None


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A fresh policy and critic."""
    spec = bind(spec, config, Config)
    policy_key, critic_key = jax.random.split(key)
    inputs = example(spec, config)
    policy = policy_network(spec, config).init(policy_key, inputs)
    critic = ActionValue(torso(spec, config, config.critic_network), spec).init(
        critic_key, inputs, zeros(spec.action, 1)
    )
    policy, critic = (optimizers.learner(params, config) for params in (policy, critic))
    return State(policy, critic, jnp.int32(0), jnp.int32(0), spec, reward_moments(config))


def action_values(
    params: PyTree, spec: Spec, obs: PyTree, action: jax.Array, config: Config
) -> jax.Array:
    """`Q(s, a)` for a batch. An action beyond its bounds has the value of the bound."""
    critic = ActionValue(torso(spec, config, config.critic_network), spec)
    action = spec.action.applied(action) if isinstance(spec.action, Box) else action
    return apply(critic, params, encoded(spec, obs, config), action)


def loss(
    params: PyTree, spec: Spec, batch: Transition, q: jax.Array, target: jax.Array, config: Config
) -> tuple[jax.Array, Metrics]:
    """The actor's and the critic's losses on a `[batch]`, with `q` and `target` held fixed."""
    policy_params, critic_params = params
    policy = distribution(policy_params, spec, batch.obs, config)
    policy_loss = -jnp.mean(batch.weights * q * policy.log_prob(batch.action))
    error = target - action_values(critic_params, spec, batch.obs, batch.action, config)
    value_loss, entropy = jnp.mean(batch.weights * error**2) / 2, policy.entropy().mean()
    total = policy_loss + value_loss - config.entropy_weight * entropy
    return total, Metrics(policy_loss, value_loss, entropy)


@explains_misuse
def update(
    key: jax.Array,
    state: State,
    batch: Transition,
    config: Config,
    *,
    loss: Callable[..., Any] = loss,
) -> tuple[State, Metrics]:
    """One step for both networks on a `[time, env, ...]` rollout with `next_action`."""
    shape, spec = check_batch(batch, state.spec, "time", "env"), state.spec
    state, batch = with_scaled_rewards(state, batch, config.gamma)
    assert state.critic is not None
    flat = merge_axes(batch)
    # After a time limit no action is taken, so a sample from the policy stands in.
    stand_in, _ = act(key, state, flat.next_obs, config)
    next_action = jax.tree.map(
        lambda *x: jax.vmap(jnp.where)(flat.done, *x), stand_in, next_actions(flat)
    )
    q = action_values(state.critic.params, spec, flat.obs, flat.action, config)
    next_q = action_values(state.critic.params, spec, flat.next_obs, next_action, config)
    target = rules.lambda_returns(
        batch.reward,
        batch.discount(config.gamma),
        next_q.reshape(shape),
        batch.done,
        config.td_lambda,
    )

    def objective(params: PyTree) -> tuple[jax.Array, Metrics]:
        return loss(params, spec, flat, q, target.ravel(), config)

    state, metrics = descend_both(jax.random.fold_in(key, 2), state, objective, config)
    return state.replace(steps=state.steps + q.size), metrics


ALGORITHM = Algorithm("q_actor_critic", Config, init, act, update)
