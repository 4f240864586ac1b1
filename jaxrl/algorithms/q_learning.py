"""Online Q-learning and Double Q-learning (Sutton and Barto, sections 6.5 and 6.7).

`Q(s, a)` moves toward `r + gamma * max Q(s', ·)`. In the double form a coin picks one of two
estimates to update, and the other values its best action.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl import rules
from jaxrl.algorithms.parts.configs import EpsilonConfig, OnlineConfig
from jaxrl.algorithms.parts.contract import Algorithm, TrainState
from jaxrl.algorithms.parts.estimators import (
    DECLARATIONS,
    Estimator,
    EstimatorConfig,
    Metrics,
)
from jaxrl.algorithms.parts.inputs import bind
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_batch
from jaxrl.networks.optimizers import Learner


class Config(EpsilonConfig, EstimatorConfig, OnlineConfig):
    """Q-learning's settings."""

    double: bool = setting(
        False, doc="Keep two estimates, against maximization bias.", structural=True
    )


class State(TrainState):
    """`estimates` has one entry, or two for Double Q-learning."""

    clocks = ("updates", "steps")

    estimates: tuple[Learner, ...]
    updates: jax.Array
    steps: jax.Array
    spec: Spec = struct.field(pytree_node=False)


def estimator(spec: Spec, config: EstimatorConfig) -> Estimator:
    """The functions of an action-value estimate."""
    return Estimator(spec, spec.num_actions, config)


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Fresh estimates."""
    spec = bind(spec, config, Config)
    estimates = map(estimator(spec, config).init, jax.random.split(key, 1 + config.double))
    return State(tuple(estimates), jnp.int32(0), jnp.int32(0), spec)


@explains_misuse
def q_values(state: State, obs: PyTree, config: EstimatorConfig) -> jax.Array:
    """Action values, `[batch, actions]`. Two estimates give their mean."""
    return _each_q(state, obs, config).mean(0)


@explains_misuse
def value(state: State, obs: PyTree, config: EstimatorConfig) -> jax.Array:
    """The estimate for the best action."""
    return q_values(state, obs, config).max(-1)


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Any, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, None]:
    """ε-greedy actions, with ties broken at random."""
    return rules.epsilon_greedy(
        key, q_values(state, obs, config), config.epsilon(step, greedy)
    ), None


def learn(
    state: State, batch: Transition, config: EstimatorConfig, coin: Any = None, key: Any = None
) -> tuple[State, jax.Array]:
    """One step on a `[batch]`, and its TD errors. `coin` says which of two estimates learns."""
    next_q = _each_q(state, batch.next_obs, config)
    next_value = next_q.max(-1) if coin is None else rules.double_q_value(next_q, next_q[::-1])
    targets = rules.td_target(batch.reward, batch.discount(config.gamma), next_value)
    estimates, error = [], jnp.zeros(len(batch.reward))
    for index, (estimate, target) in enumerate(zip(state.estimates, targets, strict=True)):
        turn = 1.0 if coin is None else jnp.float32(coin == index)
        estimate, own_error = estimator(state.spec, config).move_toward(
            estimate, batch.obs, batch.action, target, turn * batch.weights, state.steps, key
        )
        estimates.append(estimate)
        error += turn * own_error
    return state.replace(estimates=tuple(estimates), updates=state.updates + 1), error


@explains_misuse
def update(
    key: jax.Array, state: State, batch: Transition, config: Config
) -> tuple[State, Metrics]:
    """Learn from a `[time, env, ...]` rollout."""
    shape = check_batch(batch, state.spec, "time", "env")
    coins = jax.random.bernoulli(key, 0.5, shape) if config.double else None
    state, metrics = estimator(state.spec, config).sweep(
        lambda state, sample: learn(
            state, sample[0], config, sample[1], jax.random.fold_in(key, 1)
        ),
        state,
        batch,
        coins,
    )
    return state.replace(steps=state.steps + batch.reward.size), metrics


def _each_q(state: State, obs: PyTree, config: EstimatorConfig) -> jax.Array:
    q = estimator(state.spec, config)
    return jnp.stack([q.action_values(estimate.params, obs) for estimate in state.estimates])


ALGORITHM = Algorithm("q_learning", Config, init, act, update, value, **DECLARATIONS)
