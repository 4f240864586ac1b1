"""The networks of algorithms that learn a stochastic policy, and their gradient step."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.algorithms.parts.configs import CriticConfig
from jaxrl.algorithms.parts.contract import with_metrics
from jaxrl.algorithms.parts.inputs import actor_torso, torso
from jaxrl.core.settings import setting
from jaxrl.core.spec import Spec
from jaxrl.networks import optimizers
from jaxrl.networks.heads import Head, Policy
from jaxrl.networks.variables import gradients


class PolicyConfig(CriticConfig):
    """A policy's spread, and its critic's pace."""

    scored_greedily: ClassVar[bool] = False

    initial_std: float = setting(
        1.0, doc="A Gaussian policy's first spread, where the bounds are -1 and 1.", low=1e-6
    )
    learn_std: bool = setting(
        True, doc="Learn that spread, or else keep it fixed.", structural=True
    )
    critic_rate_scale: float = setting(
        1.0, doc="The critic's learning rate, as a multiple of the policy's.", low=0
    )


def policy_network(spec: Spec, config: PolicyConfig) -> Policy:
    """From inputs to a distribution over actions, and the features that it came from."""
    return Policy(actor_torso(spec, config), spec, config.initial_std, config.learn_std)


def value_network(spec: Spec, config: PolicyConfig) -> Head:
    """From inputs to a state value."""
    return Head(torso(spec, config, config.critic_network), 1)


def descend_both(
    key: jax.Array, state: Any, loss: Callable[..., Any], config: Any
) -> tuple[Any, Any]:
    """One step of a state's policy and critic down a `loss` of both, and its metrics."""
    grads, params, metrics = gradients(key, loss, (state.policy.params, state.critic.params))
    policy = optimizers.step(state.policy._replace(params=params[0]), grads[0], config, state.steps)
    critic = state.critic._replace(params=params[1])
    critic = optimizers.step(critic, grads[1], config, state.steps, config.critic_rate_scale)
    norm = jnp.hypot(*(optimizers.norm(one, config) for one in grads))
    state = state.replace(policy=policy, critic=critic, updates=state.updates + 1)
    return state, with_metrics(metrics, gradient_norm=norm)
