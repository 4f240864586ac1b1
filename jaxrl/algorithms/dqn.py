"""Deep Q-learning (Mnih et al., 2013 and 2015).

`Q(s, a)` moves toward `r + gamma**k * v(s')`, where `Config.target` chooses the estimate `v`.
"""

from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl.blocks import optimizers
from jaxrl.blocks.configs import ReplayConfig
from jaxrl.blocks.dense import Dense
from jaxrl.blocks.exploration import EpsilonConfig, epsilon_greedy, value_of
from jaxrl.blocks.networks import flatten
from jaxrl.blocks.optimizers import Learner, OptimizerConfig
from jaxrl.blocks.settings import setting
from jaxrl.blocks.spaces import PyTree, Spec, zeros
from jaxrl.blocks.transition import Transition, check_batch


class Config(EpsilonConfig, OptimizerConfig, ReplayConfig):
    """DQN's settings. They combine freely."""

    target: Literal["max", "double", "clipped", "two_estimators"] = setting(
        "double", doc="How the next state is valued."
    )
    target_period: int = setting(100, doc="Updates between target syncs.", low=1)
    tau: float = setting(1.0, doc="Polyak weight of a sync; 1 is a hard copy.", low=0, high=1)
    dueling: bool = setting(False, doc="Split Q into a state value and advantages.")
    loss: Literal["huber", "mse"] = setting("huber", doc="The penalty on a TD error.")


class State(struct.PyTreeNode):
    """`params` holds one network, or two for the `clipped` and `two_estimators` targets."""

    params: tuple[PyTree, ...]
    target_params: tuple[PyTree, ...]
    opt_state: optax.OptState
    updates: jax.Array
    spec: Spec = struct.field(pytree_node=False)


class Metrics(NamedTuple):
    """`td_error` is each sample's target minus its Q-value."""

    loss: jax.Array
    q_value: jax.Array
    td_error: jax.Array


class QNetwork(nn.Module):
    """Action values on top of any torso."""

    torso: nn.Module
    num_actions: int
    dueling: bool

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        features = flatten(self.torso(inputs))
        q = Dense(self.num_actions, name="q")(features)
        if self.dueling:
            return Dense(1, name="value")(features) + q - q.mean(-1, keepdims=True)
        return q


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Fresh networks, with their targets equal to them."""
    count = 2 if config.target in ("clipped", "two_estimators") else 1
    inputs = config.inputs(spec, zeros(spec.obs, 1))
    params = tuple(_network(spec, config).init(k, inputs) for k in jax.random.split(key, count))
    target_params = jax.tree.map(jnp.copy, params)  # aliases could not be donated
    return State(
        params, target_params, optimizers.learner(params, config).opt_state, jnp.int32(0), spec
    )


def q_values(state: State, obs: PyTree, config: Config) -> jax.Array:
    """Action values, `[batch, actions]`. Two networks give their mean."""
    return _each_q(state.params, state.spec, obs, config).mean(0)


def value(state: State, obs: PyTree, config: Config) -> jax.Array:
    """The discounted return that the greedy policy expects."""
    return q_values(state, obs, config).max(-1)


def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, PyTree]:
    """ε-greedy actions. With `two_estimators`, `extras` says which network will learn from each."""
    action = epsilon_greedy(key, q_values(state, obs, config), config.epsilon(step, greedy))
    if config.target == "two_estimators":
        # Tossed once, here: a toss at each replay would show both networks the same noise.
        return action, {
            "learner": jax.random.bernoulli(jax.random.fold_in(key, 1), 0.5, action.shape)
        }
    return action, None


def td_targets(state: State, batch: Transition, config: Config) -> jax.Array:
    """What each network should predict for each sample, `[networks, batch]`."""
    online = _each_q(state.params, state.spec, batch.next_obs, config)
    frozen = _each_q(state.target_params, state.spec, batch.next_obs, config)
    match config.target:
        case "max":
            next_value = frozen.max(-1)
        case "double":
            next_value = value_of(frozen, online.argmax(-1))
        case "two_estimators":
            next_value = value_of(frozen[::-1], online.argmax(-1))
        case "clipped":
            next_value = value_of(frozen, online.argmax(-1)).min(0)
    target = batch.reward + batch.discount(config.gamma) * next_value
    return jnp.broadcast_to(target, online.shape[:2])


def loss(
    params: PyTree, state: State, batch: Transition, targets: jax.Array, config: Config
) -> tuple[jax.Array, Metrics]:
    """The weighted mean penalty on `targets - Q(s, a)`."""
    q = value_of(_each_q(params, state.spec, batch.obs, config), batch.action)
    error = targets - q
    penalty = optax.huber_loss(error) if config.loss == "huber" else error**2
    share = _shares(batch, len(params), config)
    total = jnp.mean((share * penalty).sum(0) * batch.weights)
    return total, Metrics(total, q.mean(), (share * error).sum(0))


def update(
    key: jax.Array, state: State, batch: Transition, config: Config
) -> tuple[State, Metrics]:
    """One gradient step on a `[batch, ...]` of transitions, then a target sync if one is due."""
    check_batch(batch, state.spec, "batch")
    targets = td_targets(state, batch, config)
    grads, metrics = jax.grad(loss, has_aux=True)(state.params, state, batch, targets, config)
    return apply_gradients(state, grads, config), metrics


def apply_gradients(state: State, grads: PyTree, config: Config) -> State:
    """The second half of `update`, for use with a loss of your own."""
    step, updates = config.step_at(state.updates), state.updates + 1
    params, opt_state = optimizers.step(Learner(state.params, state.opt_state), grads, config, step)
    tau = jnp.where(updates % config.target_period == 0, config.tau, 0.0)
    target_params = optimizers.track(state.target_params, params, tau)
    return State(params, target_params, opt_state, updates, state.spec)


def _network(spec: Spec, config: Config) -> QNetwork:
    return QNetwork(config.torso(spec), spec.num_actions, config.dueling)


def _each_q(params: tuple[PyTree, ...], spec: Spec, obs: PyTree, config: Config) -> jax.Array:
    network, inputs = _network(spec, config), config.inputs(spec, obs)
    return jnp.stack([jnp.asarray(network.apply(one, inputs)) for one in params])


def _shares(batch: Transition, networks: int, config: Config) -> Any:
    """How much of each sample each network learns from."""
    if config.target != "two_estimators":
        return 1 / networks
    alternating = jnp.arange(len(batch.reward)) % 2  # for data that did not come from `act`
    learner = (batch.extras or {}).get("learner", alternating)
    return jnp.arange(2)[:, None] == learner
