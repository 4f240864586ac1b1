"""The parallelised Q-network (Gallici et al., 2025).

Q(λ) on rollouts of many environments. Layer normalization keeps it stable without replay or a
target network.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl import rules
from jaxrl.algorithms.parts.configs import EpsilonConfig
from jaxrl.algorithms.parts.contract import Algorithm, TrainState, with_metrics
from jaxrl.algorithms.parts.inputs import bind, encoded, example, torso
from jaxrl.algorithms.parts.minibatches import MinibatchConfig, run_epochs
from jaxrl.algorithms.parts.sequences import memory_functions, with_memory
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.masks import only_legal
from jaxrl.core.memory import Seen
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_batch, merge_axes
from jaxrl.networks import optimizers
from jaxrl.networks.heads import Head
from jaxrl.networks.normalization import (
    Moments,
    RewardScaleConfig,
    reward_moments,
    reward_scale,
    with_scaled_rewards,
)
from jaxrl.networks.optimizers import Learner, OptimizerConfig
from jaxrl.networks.recurrent import hidden_after
from jaxrl.networks.variables import apply
from jaxrl.xla.control import each


class Config(EpsilonConfig, RewardScaleConfig, OptimizerConfig, MinibatchConfig):
    """PQN's settings. The default network has layer normalization, and your own should too."""

    takes_memory: ClassVar[bool] = True
    default_layer_norm: ClassVar[bool] = True

    num_envs: int = setting(32, doc="Parallel environments.", low=1, static=True)
    td_lambda: float = setting(0.65, doc="The λ of Q(λ); 0 is one-step Q-learning.", low=0, high=1)


class State(TrainState):
    """The one Q-network."""

    clocks = ("updates", "steps")

    q: Learner
    updates: jax.Array
    steps: jax.Array
    spec: Spec = struct.field(pytree_node=False)
    reward_moments: Moments | None = None


class Metrics(NamedTuple):
    """`loss` is half the mean squared error."""

    loss: jax.Array
    q_value: jax.Array
    gradient_norm: jax.Array | None = None


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A fresh network."""
    spec = bind(spec, config, Config)
    params = _network(spec, config).init(key, example(spec, config))
    return State(
        optimizers.learner(params, config), jnp.int32(0), jnp.int32(0), spec, reward_moments(config)
    )


@explains_misuse
def q_values(state: State, obs: PyTree, config: Config) -> jax.Array:
    """Action values, `[batch, actions]`. Illegal actions have minus infinity."""
    return _q(state.q.params, state.spec, obs, config) * reward_scale(state.reward_moments)


@explains_misuse
def value(state: State, obs: PyTree, config: Config) -> jax.Array:
    """The estimate for the best action."""
    return q_values(state, obs, config).max(-1)


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, None]:
    """ε-greedy actions."""
    return rules.epsilon_greedy(
        key, q_values(state, obs, config), config.epsilon(step, greedy)
    ), None


def loss(
    params: PyTree, spec: Spec, batch: Transition, target: jax.Array, config: Config
) -> tuple[jax.Array, Metrics]:
    """Half the mean of `(target - Q(s, a))²`."""
    q = rules.value_of(_q(params, spec, batch.obs, config), batch.action)
    total = jnp.mean(batch.weights * (target - q) ** 2) / 2
    return total, Metrics(total, q.mean())


@explains_misuse
def update(
    key: jax.Array,
    state: State,
    batch: Transition,
    config: Config,
    *,
    loss: Callable[..., Any] = loss,
) -> tuple[State, Metrics]:
    """`epochs` shuffled passes toward the λ-returns of a `[time, env, ...]` rollout."""
    shape = check_batch(batch, state.spec, "time", "env")
    batch = with_memory(_hidden_after, state, batch, config)
    state, batch = with_scaled_rewards(state, batch, config.gamma)
    next_value = each(
        lambda obs: _q(state.q.params, state.spec, obs, config).max(-1),
        batch.next_obs,
        config.minibatches,
    )
    targets = rules.lambda_returns(
        batch.reward, batch.discount(config.gamma), next_value, batch.done, config.td_lambda
    )

    def learn(state: State, samples: tuple[Transition, jax.Array]) -> tuple[State, Metrics]:
        q, metrics, norm = optimizers.descend(
            jax.random.fold_in(key, state.updates + 2),  # for dropout
            state.q,
            lambda params: loss(params, state.spec, *samples, config),
            config,
            state.steps,
        )
        return state.replace(q=q, updates=state.updates + 1), with_metrics(
            metrics, gradient_norm=norm
        )

    state, metrics = run_epochs(key, learn, state, (merge_axes(batch), targets.ravel()), config)
    return state.replace(steps=state.steps + shape[0] * shape[1]), metrics


def _network(spec: Spec, config: Config) -> Head:
    return Head(torso(spec, config), spec.num_actions)


def _q(params: PyTree, spec: Spec, obs: PyTree, config: Config) -> jax.Array:
    return only_legal(apply(_network(spec, config), params, encoded(spec, obs, config)), spec, obs)


def _hidden_after(state: State, seen: Seen, config: Config) -> PyTree:
    inputs = encoded(state.spec, seen, config)
    return (hidden_after(_network(state.spec, config), state.q.params, inputs),)


first_memory, remember = memory_functions(_hidden_after)
ALGORITHM = Algorithm(
    "pqn", Config, init, act, update, value, first_memory=first_memory, remember=remember
)
