"""Two action-value networks with Polyak targets, as SAC and TD3 share them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.algorithms.parts.configs import CriticConfig, ReplayConfig
from jaxrl.algorithms.parts.contract import with_metrics
from jaxrl.algorithms.parts.inputs import encoded, example, torso
from jaxrl.algorithms.parts.q_heads import HeadConfig, first_bound, q_head, widened, with_range
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree, zeros
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition
from jaxrl.networks import optimizers
from jaxrl.networks.heads import ActionValue
from jaxrl.networks.optimizers import Learner, OptimizerConfig
from jaxrl.networks.variables import apply, followed


class TwinConfig(HeadConfig, OptimizerConfig, CriticConfig, ReplayConfig):
    """For off-policy actor-critics with continuous actions."""

    num_envs: int = setting(1, doc="Parallel environments.", low=1, static=True)
    replay_ratio: float = setting(
        1.0, doc="Gradient updates per environment step.", low=1e-6, high=1e4, static=True
    )
    loss: Literal["huber", "mse"] = setting(
        "mse", doc="The penalty on an error, for a scalar head."
    )
    tau: float = setting(0.005, doc="The Polyak weight of each target update.", low=0, high=1)
    max_grad_norm: float | None = setting(None, doc="The norm to clip gradients to.", low=1e-12)


def or_uniform(
    key: jax.Array, spec: Spec, action: jax.Array, config: TwinConfig, step: Any, greedy: Any
) -> jax.Array:
    """`action`, or a uniform one while exploring before `learning_starts`. None is no step."""
    if step is None:
        return action
    warming_up = jnp.logical_and(step < config.learning_starts, jnp.logical_not(greedy))
    return jnp.where(warming_up, spec.action.sample(key, len(action)), action)


class Critics(NamedTuple):
    """Both networks' weights, as pairs. `bound` is that of c51's returns, if it is fitted."""

    online: Learner
    target: PyTree
    bound: jax.Array | None = None


class Fit(NamedTuple):
    """`td_error` is each sample's target minus the critics' mean. The norm is theirs too."""

    loss: jax.Array
    q_value: jax.Array
    td_error: jax.Array
    gradient_norm: jax.Array | None = None


def init(key: jax.Array, spec: Spec, config: TwinConfig) -> Critics:
    """Two fresh networks, with their targets equal to them."""
    inputs = example(spec, config), zeros(spec.bounded_actions, 1)
    params = tuple(_network(spec, config).init(one, *inputs) for one in jax.random.split(key))
    target = jax.tree.map(jnp.copy, params)
    return Critics(optimizers.learner(params, config), target, first_bound(config))


def outputs(
    params: PyTree, spec: Spec, obs: PyTree, action: jax.Array, config: TwinConfig
) -> jax.Array:
    """Each network's `Q(s, a)`: `[networks, batch]`, after any axis of atoms."""
    network, inputs = _network(spec, config), encoded(spec, obs, config)
    return jnp.stack([apply(network, one, inputs, action) for one in params], -2)


def values(
    params: PyTree, spec: Spec, obs: PyTree, action: jax.Array, config: TwinConfig
) -> jax.Array:
    """Their means, `[networks, batch]`. For c51, give the config `with_range`."""
    return q_head(config).mean(outputs(params, spec, obs, action, config))


def fitted(critics: Critics, batch: Transition, config: TwinConfig, bonus: Any = 0) -> Critics:
    """With a range that holds the returns of a batch's rewards, give or take a `bonus` on each."""
    if critics.bound is None:
        return critics
    batch = batch.replace(reward=jnp.abs(batch.reward) + bonus)
    return critics._replace(bound=widened(critics.bound, batch, config.gamma))


def backup(
    critics: Critics, spec: Spec, batch: Transition, action: jax.Array, config: TwinConfig
) -> jax.Array:
    """The TD target from whichever target network thinks less of `action` at `next_obs`."""
    head = q_head(config, critics.bound)
    both = outputs(critics.target, spec, batch.next_obs, action, config)
    lower = head.lower(both[..., 0, :], both[..., 1, :])
    return head.backup(lower, batch.reward, batch.discount(config.gamma))


def loss(
    params: PyTree, spec: Spec, batch: Transition, target: jax.Array, config: TwinConfig
) -> tuple[jax.Array, Fit]:
    """The penalty on the error, as a mean over samples and both networks."""
    head, q = q_head(config), outputs(params, spec, batch.obs, batch.action, config)
    total = jnp.mean(batch.weights * head.penalty(q, jnp.expand_dims(target, -2)))
    return total, Fit(total, head.mean(q).mean(), head.mean(target) - head.mean(q).mean(0))


def learn(
    key: jax.Array,
    critics: Critics,
    spec: Spec,
    batch: Transition,
    target: jax.Array,
    config: TwinConfig,
    step: Any,
    loss: Callable[..., Any],
) -> tuple[Critics, Any]:
    """One step of both online networks toward `target`, and the metrics of their `loss`."""
    ranged = with_range(config, critics.bound)
    online, fit, norm = optimizers.descend(
        key, critics.online, lambda params: loss(params, spec, batch, target, ranged), config, step
    )
    return critics._replace(online=online), with_metrics(fit, gradient_norm=norm)


def sync(critics: Critics, config: TwinConfig) -> Critics:
    """Move the targets toward the online networks."""
    return critics._replace(target=followed(critics.online.params, critics.target, config.tau))


def _network(spec: Spec, config: TwinConfig) -> ActionValue:
    return ActionValue(torso(spec, config, config.critic_network), spec, config.atom_axes)
