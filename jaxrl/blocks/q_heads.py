"""What a Q-network predicts for an action: its mean return, or a distribution over returns.

A distribution's atoms lie along a leading axis, so indexing actions works alike for every head.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.blocks.settings import Settings, is_traced, setting
from jaxrl.errors import InputError


class HeadConfig(Settings):
    """The choice of head, and its loss."""

    head: Literal["scalar", "c51", "quantile"] = setting(
        "scalar", doc="Predict the mean return, or its distribution.", wiring=True
    )
    loss: Literal["huber", "mse"] = setting(
        "huber", doc="The penalty on an error, for scalar and quantile heads."
    )
    atoms: int = setting(
        51, doc="For c51 and quantile: points in a distribution.", low=2, static=True, wiring=True
    )
    value_min: float = setting(-10.0, doc="For c51: the lowest return that it can represent.")
    value_max: float = setting(10.0, doc="For c51: the highest.")

    def validate(self) -> None:
        super().validate()
        ends = self.value_min, self.value_max
        if not any(map(is_traced, ends)) and np.any(ends[0] >= ends[1]):
            raise InputError(f"value_min ({ends[0]}) must be below value_max ({ends[1]}).")

    @property
    def q_head(self) -> "Scalar":
        """The chosen head's functions."""
        return {"scalar": Scalar, "c51": C51, "quantile": Quantile}[self.head](self)

    def error_penalty(self, error: jax.Array) -> jax.Array:
        """The chosen loss."""
        return jnp.asarray(optax.huber_loss(error)) if self.loss == "huber" else error**2


@dataclasses.dataclass(frozen=True)
class Scalar:
    """The mean return itself."""

    config: HeadConfig

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def mean(self, output: jax.Array) -> jax.Array:
        return output

    def backup(self, next_output: jax.Array, reward: Any, discount: Any) -> jax.Array:
        return reward + discount * next_output

    def penalty(self, output: jax.Array, target: jax.Array) -> jax.Array:
        return self.config.error_penalty(target - output)

    def priority(self, output: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.abs(target - output)


class _Distribution(Scalar):
    @property
    def shape(self) -> tuple[int, ...]:
        return (self.config.atoms,)

    def priority(self, output: jax.Array, target: jax.Array) -> jax.Array:
        return self.penalty(output, target)


class Quantile(_Distribution):
    """Evenly spaced quantiles of the return (Dabney et al., 2018)."""

    def mean(self, output: jax.Array) -> jax.Array:
        return output.mean(0)

    def penalty(self, output: jax.Array, target: jax.Array) -> jax.Array:
        """Summed over quantiles, and averaged over the target's. With `mse` they are expectiles."""
        error = target[:, None] - output
        level = _leading((np.arange(len(output)) + 0.5) / len(output), output)
        tilted = jnp.where(error < 0, 1 - level, level) * self.config.error_penalty(error)
        return tilted.sum(1).mean(0)


class C51(_Distribution):
    """Logits over evenly spaced returns (Bellemare et al., 2017). Targets are logits too."""

    def mean(self, output: jax.Array) -> jax.Array:
        return (jax.nn.softmax(output, 0) * self._support(output)).sum(0)

    def backup(self, next_output: jax.Array, reward: Any, discount: Any) -> jax.Array:
        """Move each atom, and share its probability between the two fixed ones around it."""
        low, high, last = self.config.value_min, self.config.value_max, len(next_output) - 1
        moved = jnp.clip(reward + discount * self._support(next_output), low, high)
        chance, position = jnp.broadcast_arrays(
            jax.nn.softmax(next_output, 0), (moved - low) / (high - low) * last
        )
        below = jnp.clip(jnp.int32(position), 0, last - 1)
        _, *sample = np.indices(below.shape, sparse=True)
        mass = jnp.zeros_like(chance).at[below, *sample].add(chance * (below + 1 - position))
        mass = mass.at[below + 1, *sample].add(chance * (position - below))
        return jnp.log(jnp.maximum(mass, 0) + 1e-30)

    def penalty(self, output: jax.Array, target: jax.Array) -> jax.Array:
        """The Kullback-Leibler divergence, which is the cross-entropy less a constant."""
        return (jnp.exp(target) * (target - jax.nn.log_softmax(output, 0))).sum(0)

    def _support(self, like: jax.Array) -> jax.Array:
        return _leading(jnp.linspace(self.config.value_min, self.config.value_max, len(like)), like)


def _leading(vector: Any, like: jax.Array) -> jax.Array:
    return jnp.float32(vector).reshape(-1, *[1] * (like.ndim - 1))
