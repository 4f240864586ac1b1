"""Tabular Dyna-Q and Dyna-Q+ (Sutton and Barto, 8.2 and 8.3).

Each real step brings a Q-learning update, a model update, and then `planning_steps` Q-learning
updates on transitions that the model imagines.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxrl.algorithms import q_learning
from jaxrl.algorithms.parts import tabular_model
from jaxrl.algorithms.parts.configs import EpsilonConfig, OnlineConfig
from jaxrl.algorithms.parts.contract import Algorithm
from jaxrl.algorithms.parts.estimators import (
    DECLARATIONS,
    EstimatorConfig,
    Metrics,
)
from jaxrl.algorithms.parts.inputs import bind
from jaxrl.algorithms.parts.tabular_model import Imagined, Model
from jaxrl.algorithms.q_learning import act, estimator, q_values, value
from jaxrl.core import masks
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_batch
from jaxrl.errors import InputError
from jaxrl.networks.features import Table

__all__ = ["Config", "Metrics", "State", "act", "init", "q_values", "update", "value"]


class Config(EpsilonConfig, EstimatorConfig, OnlineConfig):
    """Dyna-Q's settings."""

    network: Table = setting(Table(), doc="Always a table.", structural=True)
    planning_steps: int = setting(
        10, doc="Imagined updates for each real step.", low=0, static=True
    )
    model: Literal["counts", "last_outcome"] = setting(
        "counts",
        doc="counts suits stochastic tasks, and last_outcome changing ones.",
        structural=True,
    )
    outcomes: int = setting(
        8,
        doc="For counts: how many next states of a pair are kept apart.",
        low=1,
        high=256,
        static=True,
    )
    kappa: float | None = setting(
        None, doc="Dyna-Q+: planning adds kappa * sqrt(steps since a pair was tried).", low=0
    )

    @property
    def updates_per_call(self) -> int:
        return super().updates_per_call * (1 + self.planning_steps)


class State(q_learning.State):
    """Q-learning's state and the model."""

    model: Model


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A table of zeros and an empty model."""
    spec = bind(spec, config, Config)
    table = estimator(spec, config).init(key)
    slots = config.outcomes if config.model == "counts" else 1
    model = tabular_model.init(len(table.params), spec.num_actions, slots, masks.is_masked(spec))
    return State((table,), jnp.int32(0), jnp.int32(0), spec, model)


def plan(key: jax.Array, state: State, config: Config) -> State:
    """Q-learning on imagined transitions, one after another."""
    model, (table,) = state.model, state.estimates
    offered = state.spec.offered_actions(len(model.seen))
    # Dyna-Q+ imagines untried actions too.
    untried = offered if model.legal is None else offered & model.legal
    imagined = tabular_model.sample(
        key, model, config.planning_steps, None if config.kappa is None else untried
    )
    if config.kappa is not None:
        untried_for = model.clock - model.last_tried[imagined.state, imagined.action]
        imagined = imagined._replace(reward=imagined.reward + config.kappa * jnp.sqrt(untried_for))
    rate = estimator(state.spec, config).step_size(state.steps)

    # `q_learning.learn` on the table's own rows. This is the hot loop, so it skips all lookups.
    def backup(q: jax.Array, one: Imagined) -> tuple[jax.Array, None]:
        start, action, end = (jnp.uint32(x) for x in (one.state, one.action, one.next_state))
        next_q = q.at[end].get(mode="promise_in_bounds")
        if not offered.all():
            next_q = jnp.where(jnp.asarray(offered)[end], next_q, -jnp.inf)
        if one.next_legal is not None:
            next_q = jnp.where(one.next_legal, next_q, -jnp.inf)
        target = one.reward + jnp.where(one.terminated, 0, config.gamma) * next_q.max()
        entry = q.at[start, action]
        change = rate * (target - entry.get(mode="promise_in_bounds"))
        return entry.add(change, mode="promise_in_bounds"), None

    q, _ = jax.lax.scan(backup, table.params, imagined, unroll=config.planning_steps <= 8)
    return state.replace(
        estimates=(table._replace(params=q),), updates=state.updates + config.planning_steps
    )


@explains_misuse
def update(
    key: jax.Array, state: State, batch: Transition, config: Config
) -> tuple[State, Metrics]:
    """Learn from each step of a `[time, env, ...]` rollout in turn."""
    shape = check_batch(batch, state.spec, "time", "env")
    if batch.steps is not None:
        raise InputError("Dyna-Q's model learns from single steps: leave out batch.steps.")

    def real_step(state: Any, sample: tuple[Transition, jax.Array]) -> tuple[State, jax.Array]:
        real, keys = sample
        model_key, plan_key = jax.random.split(keys[0])
        state, error = q_learning.learn(state, real, config)
        one = jax.tree.map(lambda x: x[0], real)
        start, end = (config.network.row(state.spec, obs) for obs in (one.obs, one.next_obs))
        legal = [masks.legal(state.spec, obs) for obs in (real.obs, real.next_obs)]
        legal = jax.tree.map(lambda x: x[0], legal)
        seen = Imagined(start, one.action, one.reward, end, one.terminated, *legal)
        model = tabular_model.observe(model_key, state.model, seen, config.model != "counts")
        state = state.replace(model=model, steps=state.steps + 1)
        return plan(plan_key, state, config) if config.planning_steps else state, error

    return estimator(state.spec, config).sweep(
        real_step, state, batch, jax.random.split(key, shape)
    )


ALGORITHM = Algorithm("dyna_q", Config, init, act, update, value, **DECLARATIONS)
