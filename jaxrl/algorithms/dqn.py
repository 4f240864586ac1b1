"""Deep Q-learning (Mnih et al., 2013 and 2015).

`Q(s, a)` moves toward `r + gamma**k * v(s')`, where `Config.target` chooses the estimate `v`.
With the options that the `rainbow` presets turn on, this is Rainbow (Hessel et al., 2018).
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl import rules
from jaxrl.algorithms.parts.configs import EpsilonConfig, SequenceConfig
from jaxrl.algorithms.parts.contract import Algorithm, TrainState, with_metrics
from jaxrl.algorithms.parts.inputs import bind, encoded, example, torso
from jaxrl.algorithms.parts.q_heads import HeadConfig, first_bound, q_head, widened
from jaxrl.algorithms.parts.sequences import memory_functions, replayed
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.masks import legal, only_legal
from jaxrl.core.memory import Seen, for_network
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition
from jaxrl.errors import InputError
from jaxrl.networks import noisy, optimizers
from jaxrl.networks.layers import Dense
from jaxrl.networks.normalization import (
    Moments,
    reward_moments,
    reward_scale,
    with_scaled_rewards,
)
from jaxrl.networks.optimizers import Learner, OptimizerConfig
from jaxrl.networks.recurrent import hidden_after
from jaxrl.networks.torsos import features_of
from jaxrl.networks.variables import apply, followed, gradients


class Config(EpsilonConfig, HeadConfig, OptimizerConfig, SequenceConfig):
    """DQN's settings. They combine freely."""

    target: Literal["max", "double", "clipped", "two_estimators"] = setting(
        "double", doc="How the next state is valued."
    )
    target_period: int = setting(100, doc="Updates between target syncs.", low=1)
    tau: float = setting(1.0, doc="Polyak weight of a sync; 1 is a hard copy.", low=0, high=1)
    dueling: bool = setting(
        False, doc="Split Q into a state value and advantages.", structural=True
    )
    noisy: bool = setting(
        False, doc="Explore by learned noise on the dense layers' weights.", structural=True
    )
    noise_scale: float = setting(0.5, doc="That noise's first scale.", low=0)

    @property
    def networks(self) -> int:
        return 2 if self.target in ("clipped", "two_estimators") else 1

    def structure(self) -> tuple[tuple[str, str], ...]:
        return (*super().structure(), ("networks (from target)", str(self.networks)))


class State(TrainState):
    """`params` holds one network, or two for the `clipped` and `two_estimators` targets."""

    clocks = ("updates",)

    params: tuple[PyTree, ...]
    target_params: tuple[PyTree, ...]
    opt_state: optax.OptState
    updates: jax.Array
    spec: Spec = struct.field(pytree_node=False)
    value_bound: jax.Array | None = None  # of c51's returns, unless the config sets their range
    reward_moments: Moments | None = None


class Metrics(NamedTuple):
    """For each sample, `td_error` is its target minus its Q-value, and `priority` its surprise."""

    loss: jax.Array
    q_value: jax.Array
    td_error: jax.Array
    priority: jax.Array
    gradient_norm: jax.Array | None = None


class QNetwork(nn.Module):
    """`[*atoms, batch, actions]` on top of any torso. A scalar head has no `atoms`."""

    torso: nn.Module
    spec: Spec
    dueling: bool
    atoms: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        features = features_of(self.torso, inputs)

        def layer(name: str, width: int) -> jax.Array:
            output = Dense(math.prod(self.atoms) * width, name=name)(features)
            return jnp.moveaxis(output.reshape(-1, *self.atoms, width), 0, -2)

        q = layer("q", self.spec.num_actions)
        if self.dueling:
            q = layer("value", 1) + q - q.mean(-1, keepdims=True, where=legal(self.spec, inputs))
        return only_legal(q, self.spec, inputs)


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Fresh networks, with their targets equal to them."""
    spec = bind(spec, config, Config)
    inputs = example(spec, config)
    network, keys = _network(spec, config), jax.random.split(key, config.networks)
    params = tuple(
        noisy.init(network, k, inputs, config.noise_scale)
        if config.noisy
        else network.init(k, inputs)
        for k in keys
    )
    target_params = jax.tree.map(jnp.copy, params)  # aliases could not be donated
    opt_state = optimizers.learner(params, config).opt_state
    return State(
        params,
        target_params,
        opt_state,
        jnp.int32(0),
        spec,
        first_bound(config),
        reward_moments(config),
    )


@explains_misuse
def q_values(state: State, obs: PyTree, config: Config) -> jax.Array:
    """Action values, `[batch, actions]`, without any noise. Two networks give their mean."""
    head = q_head(config, state.value_bound)
    q = head.mean(outputs(state.params, state.spec, obs, config)).mean(0)
    return q * reward_scale(state.reward_moments)


@explains_misuse
def value(state: State, obs: PyTree, config: Config) -> jax.Array:
    """The discounted return that the greedy policy expects."""
    return q_values(state, obs, config).max(-1)


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, PyTree]:
    """ε-greedy actions. With `two_estimators`, `extras` says which network will learn from each."""
    params = _noised(jax.random.fold_in(key, 2), state.params, config, jnp.where(greedy, 0.0, 1.0))
    q = q_values(state.replace(params=params), obs, config)
    action = rules.epsilon_greedy(key, q, config.epsilon(step, greedy))
    if config.target != "two_estimators":
        return action, None
    # Tossed once, here: a toss at each replay would show both networks the same rewards.
    return action, {"learner": jax.random.bernoulli(jax.random.fold_in(key, 1), 0.5, action.shape)}


def outputs(params: tuple[PyTree, ...], spec: Spec, obs: PyTree, config: Config) -> jax.Array:
    """Each network's output: `[networks, batch, actions]`, after any axis of atoms.

    Illegal actions have minus infinity.
    """
    network, inputs = _network(spec, config), encoded(spec, obs, config)
    return jnp.stack([apply(network, x, for_network(i, inputs)) for i, x in enumerate(params)], -3)


def td_targets(state: State, batch: Transition, config: Config) -> jax.Array:
    """What each network should predict for each sample: `[networks, batch]`, after any atoms."""
    head = q_head(config, state.value_bound)
    online = outputs(state.params, state.spec, batch.next_obs, config)
    frozen = outputs(state.target_params, state.spec, batch.next_obs, config)
    chooser = head.mean(frozen if config.target == "max" else online)
    valuer = jnp.flip(frozen, -3) if config.target == "two_estimators" else frozen  # by the other
    next_value = rules.double_q_value(chooser, valuer)
    if config.target == "clipped":  # the lower of the two, for both
        next_value = head.lower(next_value, jnp.flip(next_value, -2))
    return head.backup(next_value, batch.reward, batch.discount(config.gamma))


def loss(
    params: PyTree, state: State, batch: Transition, targets: jax.Array, config: Config
) -> tuple[jax.Array, Metrics]:
    """The weighted mean penalty on the difference between `targets` and `Q(s, a)`."""
    head, share = q_head(config, state.value_bound), _shares(batch, len(params), config)
    q = rules.value_of(outputs(params, state.spec, batch.obs, config), batch.action)
    if jnp.shape(targets) not in (q.shape, q.shape[-1:]):
        raise InputError(
            f"targets must have shape {list(q.shape)}, not {list(jnp.shape(targets))}."
        )
    total = jnp.mean(batch.weights * (share * head.penalty(q, targets)).sum(0))
    error, priority = head.mean(targets) - head.mean(q), head.priority(q, targets)
    return total, Metrics(
        total, head.mean(q).mean(), (share * error).sum(0), (share * priority).sum(0)
    )


@explains_misuse
def update(
    key: jax.Array,
    state: State,
    batch: Transition,
    config: Config,
    *,
    td_targets: Callable[..., Any] = td_targets,
    loss: Callable[..., Any] = loss,
) -> tuple[State, Metrics]:
    """One gradient step on a `[batch, ...]` of transitions, then a target sync if one is due.

    With memory the batch is `[time, batch, ...]`, as from `replay.sample_sequences`.
    """
    batch = replayed(batch, state.spec, config)
    state, batch = with_scaled_rewards(state, batch, config.gamma)
    choice_key, target_key, loss_key = jax.random.split(key, 3)  # for noisy layers alone
    noised = state.replace(
        params=_noised(choice_key, state.params, config),
        target_params=_noised(target_key, state.target_params, config),
    )
    targets = td_targets(noised, batch, config)

    def objective(params: PyTree) -> tuple[jax.Array, Metrics]:
        return loss(_noised(loss_key, params, config), state, batch, targets, config)

    grads, params, metrics = gradients(jax.random.fold_in(key, 3), objective, state.params)
    metrics = with_metrics(metrics, gradient_norm=optimizers.norm(grads, config))
    return _stepped(state.replace(params=params), grads, config, batch), metrics


def apply_gradients(
    state: State, grads: PyTree, config: Config, batch: Transition | None = None
) -> State:
    """The second half of `update`, for a loss of your own. c51 fits its range to `batch`."""
    if config.normalize_obs or config.normalize_rewards or "batch_stats" in state.params[0]:
        raise InputError("Statistics would never move. Give your loss to dqn.update, as loss=.")
    return _stepped(state, grads, config, batch)


def _stepped(state: State, grads: PyTree, config: Config, batch: Transition | None) -> State:
    if state.value_bound is not None:
        if batch is None:
            raise InputError("Give apply_gradients the batch too, or set value_min and value_max.")
        state = state.replace(value_bound=widened(state.value_bound, batch, config.gamma))
    step, updates = config.step_at(state.updates), state.updates + 1
    params, opt_state = optimizers.step(Learner(state.params, state.opt_state), grads, config, step)
    tau = jnp.where(updates % config.target_period == 0, config.tau, 0.0)
    target_params = followed(params, state.target_params, tau)
    return state.replace(
        params=params, target_params=target_params, opt_state=opt_state, updates=updates
    )


def _network(spec: Spec, config: Config) -> QNetwork:
    return QNetwork(torso(spec, config), spec, config.dueling, config.atom_axes)


def _noised(key: jax.Array, params: PyTree, config: Config, amount: Any = 1.0) -> PyTree:
    if not config.noisy:
        return params
    keys = jax.random.split(key, len(params))
    return tuple(noisy.perturbed(*pair, amount) for pair in zip(keys, params, strict=True))


def _shares(batch: Transition, networks: int, config: Config) -> Any:
    """How much of each sample each network learns from."""
    if config.target != "two_estimators":
        return 1 / networks
    alternating = jnp.arange(len(batch.reward)) % 2  # for data that did not come from `act`
    learner = (batch.extras or {}).get("learner", alternating)
    if jnp.shape(learner) != alternating.shape:
        raise InputError("batch.extras['learner'] must have the shape of batch.reward.")
    return jnp.arange(2)[:, None] == learner


def _hidden_after(state: State, seen: Seen, config: Config) -> PyTree:
    network, inputs = _network(state.spec, config), encoded(state.spec, seen, config)
    return tuple(
        hidden_after(network, x, for_network(i, inputs)) for i, x in enumerate(state.params)
    )


first_memory, remember = memory_functions(_hidden_after)
ALGORITHM = Algorithm(
    "dqn",
    Config,
    init,
    act,
    update,
    value,
    priority="priority",
    first_memory=first_memory,
    remember=remember,
)
