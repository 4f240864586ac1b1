"""Proximal policy optimization (Schulman et al., 2017).

A2C's actor and critic make several passes over each rollout. The actor climbs
`min(ρ A, clip(ρ, 1 - ε, 1 + ε) A)`, where `ρ = π(a | s) / π_old(a | s)`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import rules
from jaxrl.algorithms import a2c
from jaxrl.algorithms.a2c import (
    Metrics,
    Samples,
    State,
    advantages,
    distribution,
    first_memory,
    init,
    outputs,
    remember,
    value,
)
from jaxrl.algorithms.parts.contract import Algorithm, own_updates
from jaxrl.algorithms.parts.minibatches import MinibatchConfig, run_epochs
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import setting
from jaxrl.core.spaces import PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition
from jaxrl.errors import InputError
from jaxrl.rules.distributions import choose

__all__ = [
    "Config",
    "Metrics",
    "State",
    "act",
    "advantages",
    "distribution",
    "first_memory",
    "init",
    "loss",
    "outputs",
    "remember",
    "update",
    "value",
]


class Config(a2c.Config, MinibatchConfig):
    """PPO's settings."""

    clip_range: float = setting(0.2, doc="How far the ratio ρ may move from 1.", low=0)
    target_kl: float | None = setting(
        None, doc="Skip a rollout's remaining updates once approx_kl passes this.", low=0
    )
    rollout_length: int = setting(
        64, doc="Steps of each environment in a rollout.", low=1, static=True
    )
    normalize_advantages: bool = setting(True, doc="Standardize each minibatch's advantages.")
    max_grad_norm: float | None = setting(
        0.5, doc="Each network's largest gradient norm.", low=1e-12
    )


@explains_misuse
def act(
    key: jax.Array, state: State, obs: PyTree, config: Config, step: Any = 0, greedy: Any = False
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Sampled, unclipped actions, and their log-probabilities as `extras`."""
    policy = distribution(state, obs, config)
    action = choose(key, policy, greedy)
    return action, {"log_prob": policy.log_prob(action)}


def loss(params: PyTree, spec: Spec, samples: Samples, config: Config) -> tuple[jax.Array, Metrics]:
    """A2C's loss, with the clipped objective for the actor."""
    seen = {}

    def clipped(log_prob: jax.Array, advantage: jax.Array) -> jax.Array:
        log_ratio = log_prob - samples.extras["log_prob"]
        seen["approx_kl"] = rules.approximate_kl(log_ratio)
        seen["clip_fraction"] = jnp.mean(jnp.abs(jnp.expm1(log_ratio)) > config.clip_range)
        return rules.clipped_surrogate(log_ratio, advantage, config.clip_range)

    total, metrics = a2c.actor_critic_loss(params, spec, samples, config, clipped)
    return total, metrics._replace(**seen)


@explains_misuse
def update(
    key: jax.Array,
    state: State,
    batch: Transition,
    config: Config,
    *,
    advantages: Callable[..., Any] = advantages,
    loss: Callable[..., Any] = loss,
) -> tuple[State, Metrics]:
    """`epochs` shuffled passes over a `[time, env, ...]` rollout with `act`'s extras."""
    samples, normalizer = a2c.prepare(state, batch, config, advantages)
    if jnp.shape((batch.extras or {}).get("log_prob", 0)) != batch.reward.shape:
        raise InputError("ppo needs batch.extras['log_prob'] as [time, env], which act returns.")

    def learn(progress: tuple[State, Any], minibatch: Samples) -> tuple[Any, Metrics]:
        old, stopped = progress
        new, metrics = a2c.learn(old, minibatch, config, loss, key)
        if config.target_kl is None:
            return (new, stopped), metrics
        kl: Any = metrics["approx_kl"] if isinstance(metrics, dict) else metrics.approx_kl
        stopped |= kl > config.target_kl
        return (optax.tree.where(stopped, old, new), stopped), metrics

    (state, _), metrics = run_epochs(key, learn, (state, jnp.bool_(False)), samples, config)
    return state.replace(normalizer=normalizer, steps=state.steps + batch.reward.size), metrics


ALGORITHM = Algorithm(
    "ppo",
    Config,
    init,
    act,
    update,
    value,
    count_updates=own_updates,
    first_memory=first_memory,
    remember=remember,
)
