"""Policy evaluation: gradient Monte Carlo, TD(0) and n-step TD (Sutton and Barto, 9.3 and 9.4).

For each step of each episode in turn, `w += α (target - v(s)) ∇v(s)`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl import rules
from jaxrl.algorithms.parts.configs import EpisodeConfig
from jaxrl.algorithms.parts.contract import Algorithm, TrainState
from jaxrl.algorithms.parts.estimators import (
    DECLARATIONS,
    Estimator,
    EstimatorConfig,
)
from jaxrl.algorithms.parts.inputs import bind
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.masks import uniform
from jaxrl.core.settings import setting
from jaxrl.core.spaces import Box, Combinations, Discrete, PyTree, batch_shape
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, check_episodes
from jaxrl.errors import InputError
from jaxrl.networks.optimizers import Learner
from jaxrl.xla.control import while_any


class Config(EstimatorConfig, EpisodeConfig):
    """Prediction's settings."""

    scored_greedily: ClassVar[bool] = False

    method: Literal["td", "monte_carlo"] = setting("td", doc="Bootstrap, or use whole returns.")
    n_step: int = setting(1, doc="For td: rewards summed before bootstrapping.", low=1)
    num_envs: int = setting(1, doc="Parallel environments.", low=1, static=True)
    batch_episodes: int = setting(1, doc="Episodes played between updates.", low=1, static=True)
    policy: Callable[[jax.Array, PyTree], jax.Array] | None = setting(
        None, doc="In Python: (key, one observation) -> action. By default, uniformly random."
    )
    true_values: tuple[float, ...] | None = setting(
        None, doc="The value of each state of a Discrete observation, for the value error."
    )
    state_weights: tuple[float, ...] | None = setting(
        None, doc="Each state's weight μ in the value error. By default they are equal."
    )

    def validate(self) -> None:
        super().validate()
        if self.policy is not None and not callable(self.policy):
            raise InputError(
                f"policy must be a function (key, obs) -> action, not {self.policy!r}."
            )


class State(TrainState):
    """The estimate of the policy's state values."""

    clocks = ("updates",)

    estimate: Learner
    updates: jax.Array
    spec: Spec = struct.field(pytree_node=False)


class Metrics(NamedTuple):
    """`value_error` is `Σ μ(s) (v(s) - v̂(s))²` after the update, given `true_values`."""

    loss: jax.Array
    value_error: jax.Array | None


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """A fresh estimate."""
    spec = bind(spec, config, Config)
    for name in ("true_values", "state_weights"):
        given = getattr(config, name)
        if given is not None and not (isinstance(spec.obs, Discrete) and spec.obs.n == len(given)):
            raise InputError(f"{name} needs a number for each state of a Discrete observation.")
    boxes = [x for x in jax.tree.leaves(spec.action) if isinstance(x, Box)]
    if config.policy is None and not all(box.bounded.all() for box in boxes):
        raise InputError("A uniform policy needs actions with finite bounds. Give a policy.")
    return State(Estimator(spec, 1, config).init(key), jnp.int32(0), spec)


@explains_misuse
def value(state: State, obs: PyTree, config: Config) -> jax.Array:
    """The estimated values of a batch of states."""
    return Estimator(state.spec, 1, config).values(state.estimate.params, obs)[:, 0]


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, None]:
    """The actions of the policy under evaluation, which never changes."""
    (count,) = batch_shape("obs", state.spec.obs, obs, ("batch",))
    if config.policy is None:
        return uniform(key, state.spec, obs), None
    actions = jax.vmap(config.policy)(jax.random.split(key, count), obs)

    def from_zero(space: Any, x: Any) -> jax.Array:
        if isinstance(space, Box):
            return jnp.float32(x)
        if isinstance(space, Combinations):
            parts = from_zero(space.parts, x).reshape(count, -1).T
            return jnp.ravel_multi_index(tuple(parts), space.parts.counts, "clip")
        return jnp.int32(x) - np.reshape(space.start, space.shape)

    return jax.tree.map(from_zero, state.spec.action, actions), None


def value_error(state: State, config: Config) -> jax.Array:
    """The mean squared distance from `true_values`, weighted by `state_weights`."""
    truth = np.array(config.true_values)
    errors = truth - value(state, state.spec.obs.start + jnp.arange(len(truth)), config)
    weights = np.array(config.state_weights or np.ones(len(truth)))
    return (weights / weights.sum() * errors**2).sum()


@explains_misuse
def update(
    key: jax.Array, state: State, batch: Transition, config: Config
) -> tuple[State, Metrics]:
    """Learn from `[time, episode, ...]` with a `mask`, in the order that online learning would."""
    batch = check_episodes(batch, state.spec)
    empty_last = jnp.argsort(~batch.mask.any(0))
    batch = jax.tree.map(lambda x: x[:, empty_last], batch)
    lengths, first = batch.mask.sum(0), state.updates
    to_go = jnp.pad(rules.discounted_returns(batch.reward, config.gamma), ((0, 1), (0, 0)))

    def unfinished(progress: Any) -> jax.Array:
        return progress[0].updates - first < lengths.sum()

    def learn(progress: Any) -> Any:
        (state, time, episode, total), real = progress, unfinished(progress)

        def at(time: jax.Array) -> Transition:
            return jax.tree.map(lambda x: x[time, episode][None], batch)

        target = to_go[time, episode]
        if config.method == "td":
            steps = jnp.minimum(config.n_step, lengths[episode] - time)
            last, discount = at(time + steps - 1), config.gamma**steps
            bootstrap = jnp.where(last.terminated, 0, value(state, last.next_obs, config))
            target += discount * (bootstrap - to_go[time + steps, episode])
        estimate, error = Estimator(state.spec, 1, config).move_toward(
            state.estimate,
            at(time).obs,
            jnp.zeros(1, int),
            target,
            real,
            state.updates,
            jax.random.fold_in(key, state.updates),
        )
        state = state.replace(estimate=estimate, updates=state.updates + real)
        total += jnp.where(real, error[0] ** 2 / 2, 0)
        ends = time + 1 == lengths[episode]
        return state, jnp.where(ends, 0, time + 1), episode + ends, total

    state, _, _, total = while_any(
        unfinished, learn, (state, jnp.int32(0), jnp.int32(0), jnp.float32(0))
    )
    error = None if config.true_values is None else value_error(state, config)
    return state, Metrics(total / lengths.sum(), error)


ALGORITHM = Algorithm("prediction", Config, init, act, update, value, **DECLARATIONS)
