"""ε-greedy action selection."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.blocks import schedules
from jaxrl.blocks.settings import Settings, setting


class EpsilonConfig(Settings):
    """A linear schedule for the chance of a random action."""

    epsilon_start: float = setting(1.0, doc="Chance of a random action at first.", low=0, high=1)
    epsilon_end: float = setting(0.05, doc="That chance after epsilon_steps.", low=0, high=1)
    epsilon_steps: int = setting(
        20_000, doc="Environment steps over which it falls.", low=0, duration=True
    )

    def epsilon(self, step: Any, greedy: Any = False) -> jax.Array:
        """The chance of a random action at an environment step."""
        scheduled = schedules.linear(self.epsilon_start, self.epsilon_end, self.epsilon_steps, step)
        return jnp.where(greedy, 0.0, scheduled)


def epsilon_greedy(key: jax.Array, q: jax.Array, epsilon: Any) -> jax.Array:
    """With chance `epsilon` any action, or else a best one. Ties break at random.

    An action whose value is minus infinity is never taken.
    """
    noise = jax.random.uniform(key, (*q.shape[:-1], 1 + q.shape[-1]))
    # A GPU may compute `q` twice with different rounding, so that none equals the maximum.
    first_best = jnp.arange(q.shape[-1]) == q.argmax(-1, keepdims=True)
    best = first_best | (q >= q.max(-1, keepdims=True))
    eligible = ((noise[..., :1] < epsilon) & (q > -jnp.inf)) | best
    return jnp.where(eligible, noise[..., 1:], -1).argmax(-1)


def epsilon_greedy_value(q: jax.Array, epsilon: Any) -> jax.Array:
    """The mean of `q` over the actions that `epsilon_greedy` takes."""
    return (1 - epsilon) * q.max(-1) + epsilon * q.mean(-1, where=q > -jnp.inf)


def value_of(q: jax.Array, action: jax.Array) -> jax.Array:
    """`q[..., action]`, as a masked sum: the gradient of a gather would be a slow scatter."""
    return jnp.where(jnp.arange(q.shape[-1]) == action[..., None], q, 0).sum(-1)
