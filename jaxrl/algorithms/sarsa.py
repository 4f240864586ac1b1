"""Semi-gradient SARSA: one-step, n-step and expected (Sutton and Barto, 6.6, 10.1 and 10.2).

`Q(s, a)` moves toward n rewards plus `gamma**n * Q(s', a')`, where `a'` is the action then taken.
Expected SARSA averages over the ε-greedy policy's actions instead.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import rules
from jaxrl.algorithms import q_learning
from jaxrl.algorithms.parts.configs import EpsilonConfig, OnlineConfig
from jaxrl.algorithms.parts.contract import Algorithm
from jaxrl.algorithms.parts.estimators import (
    DECLARATIONS,
    EstimatorConfig,
    Metrics,
)
from jaxrl.algorithms.parts.inputs import bind
from jaxrl.algorithms.parts.sequences import n_step_transitions
from jaxrl.algorithms.q_learning import act, estimator, q_values, value
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, blank, check_batch, next_actions
from jaxrl.errors import InputError

__all__ = ["Config", "Metrics", "State", "act", "init", "q_values", "update", "value"]


class Config(EpsilonConfig, EstimatorConfig, OnlineConfig):
    """SARSA's settings."""

    n_step: int = setting(1, doc="Rewards summed before bootstrapping.", low=1, static=True)
    expected: bool = setting(False, doc="Bootstrap from the policy's mean action value.")

    @property
    def needs_next_action(self) -> bool:
        return not self.expected


class State(q_learning.State):
    """`waiting` holds each environment's last `n_step - 1` steps, whose targets are incomplete."""

    waiting: Transition | None

    def cut_episodes(self) -> "State":
        if self.waiting is None:
            return self
        truncated = self.waiting.truncated.at[-1].set(True)
        return self.replace(waiting=self.waiting.replace(truncated=truncated))


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A fresh estimate."""
    spec = bind(spec, config, Config)
    waiting = None
    if config.n_step > 1:  # placeholders, which weigh nothing and end their own episodes
        empty = blank(spec, config.n_step - 1, config.num_envs)
        waiting = empty.replace(
            terminated=~empty.terminated, weight=empty.reward, next_action=empty.action
        )
    estimate = estimator(spec, config).init(key)
    return State((estimate,), jnp.int32(0), jnp.int32(0), spec, waiting)


def learn(
    state: State, batch: Transition, config: Config, key: Any = None
) -> tuple[State, jax.Array]:
    """One step on a `[batch]` of n-step transitions, and their TD errors."""
    next_q = q_values(state, batch.next_obs, config)
    next_value = rules.epsilon_greedy_value(next_q, config.epsilon(state.steps))
    if not config.expected:  # after a time limit no action is taken, so the mean stands in
        next_value = jnp.where(batch.done, next_value, rules.value_of(next_q, batch.next_action))
    target = rules.td_target(batch.reward, batch.discount(config.gamma), next_value)
    estimate, error = estimator(state.spec, config).move_toward(
        state.estimates[0], batch.obs, batch.action, target, batch.weight, state.steps, key
    )
    error = jnp.where(batch.weights > 0, error, 0)
    return state.replace(estimates=(estimate,), updates=state.updates + 1), error


@explains_misuse
def update(
    key: jax.Array, state: State, batch: Transition, config: Config
) -> tuple[State, Metrics]:
    """Learn from a `[time, env, ...]` rollout with `next_action`, which continues the last one."""
    check_batch(batch, state.spec, "time", "env")
    batch = batch.replace(next_action=batch.action if config.expected else next_actions(batch))
    if state.waiting is not None:
        batch, waiting = _complete(state.waiting, batch, config)
        state = state.replace(waiting=waiting)
    state, metrics = estimator(state.spec, config).sweep(
        lambda state, sample: learn(state, sample[0], config, key), state, batch
    )
    return state.replace(steps=state.steps + batch.reward.size), metrics


def _complete(
    waiting: Transition, batch: Transition, config: Config
) -> tuple[Transition, Transition]:
    """The n-step transitions that `batch` completes, and the steps that now wait."""
    time, envs = batch.reward.shape
    if envs != config.num_envs or batch.steps is not None:
        raise InputError(
            f"n-step SARSA needs single steps of num_envs ({config.num_envs}) environments."
        )

    def joined(old: jax.Array, new: Any) -> jax.Array:
        return jnp.concatenate([old, jnp.asarray(new, old.dtype)])

    batch = batch.replace(
        weight=jnp.broadcast_to(batch.weights, (time, envs)), extras=None, mask=None
    )
    steps = jax.tree.map(joined, waiting, batch)
    complete, _ = n_step_transitions(steps, config.n_step, config.gamma)
    return complete, jax.tree.map(lambda x: x[time:], steps)


ALGORITHM = Algorithm("sarsa", Config, init, act, update, value, **DECLARATIONS)
