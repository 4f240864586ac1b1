"""Dyna with a learned neural model (after Sutton, 1990).

Each update fits a model of the next observation, the reward and termination to a real batch. DQN
then learns from that batch, and from `planning_steps` batches that the model imagines.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl import rules
from jaxrl.algorithms import dqn
from jaxrl.algorithms.parts.contract import Algorithm, TrainState, with_metrics
from jaxrl.algorithms.parts.inputs import bind
from jaxrl.core import masks
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spaces import Box, PyTree, zeros
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_batch
from jaxrl.errors import InputError
from jaxrl.networks import normalization, optimizers
from jaxrl.networks.adapters import as_module
from jaxrl.networks.heads import Head
from jaxrl.networks.normalization import (
    Moments,
)
from jaxrl.networks.optimizers import Learner
from jaxrl.networks.torsos import MLP, columns, flatten
from jaxrl.networks.variables import apply
from jaxrl.xla.control import scan


class Config(dqn.Config):
    """DQN's settings, and the model's."""

    takes_memory: ClassVar[bool] = False

    planning_steps: int = setting(4, doc="Imagined batches for each real one.", low=1, static=True)
    horizon: int = setting(5, doc="Model steps in an imagined transition.", low=1, static=True)
    model_network: Any = setting(MLP((64, 64), "silu"), doc="The model's torso.", structural=True)
    model_rate_scale: float = setting(1.0, doc="Its learning rate, as a multiple of DQN's.", low=0)

    def validate(self) -> None:
        super().validate()
        if self.n_step > 1:
            raise InputError(
                "dyna's model learns from single steps. Set horizon instead of n_step."
            )

    def step_at(self, updates: Any) -> Any:
        return super().step_at(updates / (1 + self.planning_steps))

    @property
    def updates_per_call(self) -> int:
        return 1 + self.planning_steps


class State(TrainState):
    """The model reads observations and predicts `[change of observation, reward]`, standardized."""

    agent: dqn.State
    model: Learner
    obs_moments: Moments
    effect_moments: Moments

    @property
    def updates(self) -> jax.Array:
        """DQN's updates, real and imagined."""
        return self.agent.updates


class Metrics(NamedTuple):
    """DQN's metrics on the real batch, and the model's loss."""

    loss: jax.Array
    q_value: jax.Array
    td_error: jax.Array
    model_loss: jax.Array
    gradient_norm: jax.Array | None = None


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A fresh agent and model."""
    spec = bind(spec, config, Config)
    entries = jax.tree.leaves(masks.without_mask(spec, spec.obs))
    if not all(isinstance(x, Box) and len(x.shape) == 1 and x.dtype.kind == "f" for x in entries):
        raise InputError(
            "dyna models vectors of floats. Use dyna_q for finitely many states, or dqn."
        )
    agent_key, model_key = jax.random.split(key)
    agent, obs = dqn.init(agent_key, spec, config), _vector(spec, zeros(spec.obs, 1))
    params = _model(spec, config).init(model_key, jnp.zeros((1, obs.size + spec.num_actions)))
    moments = normalization.init(obs), normalization.init(jnp.zeros((1, obs.size + 1)))
    return State(agent, optimizers.learner(params, config), *moments)


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, PyTree]:
    """DQN's actions."""
    return dqn.act(key, state.agent, obs, config, step, greedy)


@explains_misuse
def value(state: State, obs: PyTree, config: Config) -> jax.Array:
    """DQN's estimate of the return."""
    return dqn.value(state.agent, obs, config)


def model_loss(params: PyTree, state: State, batch: Transition, config: Config) -> jax.Array:
    """The squared error of the standardized effect, plus the cross-entropy of termination."""
    spec = state.agent.spec
    effect, logit = _predict(params, state, _vector(spec, batch.obs), batch.action, config)
    error = effect - (_effect(spec, batch) - state.effect_moments.mean) / state.effect_moments.std
    ending = optax.sigmoid_binary_cross_entropy(logit, jnp.float32(batch.terminated))
    return jnp.mean(batch.weights * ((error**2).mean(1) + ending))


def imagine(key: jax.Array, state: State, start: PyTree, config: Config) -> Transition:
    """From real observations: a random action, then greedy ones, for `horizon` model steps."""
    first_key, ending_key = jax.random.split(key)
    spec = state.agent.spec
    first = masks.uniform(first_key, spec, start)

    def step(so_far: tuple[jax.Array, jax.Array], noise: jax.Array) -> tuple[Any, Any]:
        obs, action = so_far
        effect, logit = _predict(state.model.params, state, obs, action, config)
        effect = state.effect_moments.mean + effect * state.effect_moments.std
        obs = obs + effect[:, :-1]
        action = dqn.q_values(state.agent, _as_obs(spec, obs), config).argmax(-1)
        return (obs, action), (effect[:, -1], noise < jax.nn.sigmoid(logit))

    noise = jax.random.uniform(ending_key, (config.horizon, len(first)))
    (end, _), (rewards, endings) = scan(step, (_vector(spec, start), first), noise)
    reward, steps = rules.n_step_returns(rewards, endings, config.gamma)
    return Transition(
        start, first, reward, _as_obs(spec, end), endings.any(0), jnp.zeros(len(first), bool), steps
    )


@explains_misuse
def update(
    key: jax.Array,
    state: State,
    batch: Transition,
    config: Config,
    *,
    model_loss: Callable[..., Any] = model_loss,
    **changes: Any,
) -> tuple[State, Metrics]:
    """Learn from a real `[batch, ...]` of single steps, then plan from its observations.

    `changes` go to `dqn.update`.
    """
    spec = state.agent.spec
    check_batch(batch, spec, "batch")
    if batch.steps is not None:
        raise InputError("dyna's model learns from single steps: leave out batch.steps.")
    state = state.replace(
        obs_moments=normalization.update(state.obs_moments, _vector(spec, batch.obs)),
        effect_moments=normalization.update(state.effect_moments, _effect(spec, batch)),
    )
    model, fit, _ = optimizers.descend(
        jax.random.fold_in(key, 2),
        state.model,
        lambda params: (model_loss(params, state, batch, config),) * 2,
        config,
        config.step_at(state.updates),
        config.model_rate_scale,
    )
    real_key, plan_key = jax.random.split(key)
    agent, real = dqn.update(real_key, state.agent, batch, config, **changes)

    def plan(state: State, key: jax.Array) -> tuple[State, None]:
        imagine_key, update_key = jax.random.split(key)
        imagined = imagine(imagine_key, state, batch.obs, config)
        return state.replace(
            agent=dqn.update(update_key, state.agent, imagined, config, **changes)[0]
        ), None

    keys = jax.random.split(plan_key, config.planning_steps)
    state, _ = scan(plan, state.replace(agent=agent, model=model), keys)
    if not isinstance(real, dqn.Metrics):
        return state, with_metrics(real, model_loss=fit)
    return state, Metrics(real.loss, real.q_value, real.td_error, fit, real.gradient_norm)


def _model(spec: Spec, config: Config) -> Head:
    return Head(
        as_module(config.model_network), sum(x.width for x in jax.tree.leaves(spec.obs)) + 2
    )


def _vector(spec: Spec, obs: PyTree) -> jax.Array:
    """What the model predicts. That includes any mask, as 0 and 1."""
    return jnp.float32(flatten(masks.with_flags(spec, obs, obs)))


def _as_obs(spec: Spec, vector: jax.Array) -> PyTree:
    spaces, structure = jax.tree.flatten(spec.obs)
    each = columns(vector, spaces)
    obs = jax.tree.unflatten(
        structure, map(lambda x, space: x.reshape(-1, *space.shape), each, spaces)
    )
    return {**obs, masks.MASK: obs[masks.MASK] > 0.5} if masks.is_masked(spec) else obs


def _effect(spec: Spec, batch: Transition) -> jax.Array:
    return flatten([_vector(spec, batch.next_obs) - _vector(spec, batch.obs), batch.reward])


def _predict(
    params: PyTree, state: State, obs: Any, action: Any, config: Config
) -> tuple[Any, Any]:
    spec = state.agent.spec
    inputs = [
        normalization.standardize(state.obs_moments, obs),
        jax.nn.one_hot(action, spec.num_actions),
    ]
    outputs = apply(_model(spec, config), params, flatten(inputs))
    return outputs[:, :-1], outputs[:, -1]


ALGORITHM = Algorithm("dyna", Config, init, act, update, value, priority="td_error")
