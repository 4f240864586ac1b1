"""What a Q-network predicts for an action: its mean return, or a distribution over returns.

A distribution's atoms lie along a leading axis, so indexing actions works alike for every head.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl import rules
from jaxrl.core.settings import is_traced, setting
from jaxrl.core.transition import Transition
from jaxrl.errors import InputError
from jaxrl.networks.normalization import RewardScaleConfig

NARROWEST = 1e-5  # half of a range of returns, before any reward
HORIZON = 1_000


class HeadConfig(RewardScaleConfig):
    """The choice of head, and its loss."""

    head: Literal["scalar", "c51", "quantile"] = setting(
        "scalar", doc="Predict the mean return, or its distribution.", structural=True
    )
    loss: Literal["huber", "mse"] = setting(
        "huber", doc="The penalty on an error, for a scalar head."
    )
    atoms: int = setting(
        51,
        doc="For c51 and quantile: points in a distribution.",
        low=2,
        high=2**14,
        static=True,
        structural=True,
    )
    value_min: float | None = setting(
        None, doc="For c51: the lowest return. By default it follows the rewards seen."
    )
    value_max: float | None = setting(None, doc="For c51: the highest, likewise.")

    @property
    def atom_axes(self) -> tuple[int, ...]:
        """The shape of one action's output."""
        return () if self.head == "scalar" else (self.atoms,)

    def validate(self) -> None:
        super().validate()
        low, high = self.value_min, self.value_max
        if low is None or high is None or is_traced(low) or is_traced(high):
            return
        if np.any(low >= high):
            raise InputError(f"value_min ({low}) must be below value_max ({high}).")


def first_bound(config: HeadConfig) -> jax.Array | None:
    """What a state knows of the returns at first, if its head needs that."""
    is_given = config.value_min is not None or config.value_max is not None
    if config.head == "c51" and is_given and config.normalize_rewards:
        raise InputError(
            "normalize_rewards changes the units of returns. Set value_min and value_max to none."
        )
    is_fitted = config.head == "c51" and (config.value_min is None or config.value_max is None)
    return jnp.float32(NARROWEST) if is_fitted else None


def q_head(config: HeadConfig, bound: Any = None) -> "Scalar":
    """The chosen head's functions, for returns within a state's `bound` of 0."""
    if config.head != "c51":
        return {"scalar": Scalar, "quantile": Quantile}[config.head](config)
    if bound is None and (config.value_min is None or config.value_max is None):
        raise InputError(
            "This state has no range of returns. Set the value_min and value_max it had."
        )
    low: Any = -bound if config.value_min is None else config.value_min
    high: Any = bound if config.value_max is None else config.value_max
    if config.value_max is None:
        high = jnp.maximum(high, low + NARROWEST * (1 + jnp.abs(low)))
    elif config.value_min is None:
        low = jnp.minimum(low, high - NARROWEST * (1 + jnp.abs(high)))
    return C51(config, low, high)


def with_range[H: HeadConfig](config: H, bound: jax.Array | None) -> H:
    """`config` with a state's range of returns filled in, for functions that get no state."""
    if bound is None:
        return config
    head: Any = q_head(config, bound)
    return config.replace(value_min=head.low, value_max=head.high)


def widened(bound: jax.Array, batch: Transition, gamma: Any) -> jax.Array:
    """A bound that also holds for every return that a batch's rewards allow.

    A reward that does not end its episode may recur for ever. Undiscounted, it may `HORIZON` times.
    The bound is the same both ways, so that values start near 0, as a scalar head's do.
    """
    discount = batch.discount(gamma)
    most = batch.reward / jnp.where(discount < 1, 1 - discount, 1 / HORIZON)
    return jnp.maximum(bound, jnp.abs(most).max())


@dataclasses.dataclass(frozen=True)
class Scalar:
    """The mean return itself."""

    config: HeadConfig

    def mean(self, output: jax.Array) -> jax.Array:
        return output

    def lower(self, one: jax.Array, other: jax.Array) -> jax.Array:
        """Sample by sample, the output with the lower mean."""
        return jnp.where(self.mean(other) < self.mean(one), other, one)

    def backup(self, next_output: jax.Array, reward: Any, discount: Any) -> jax.Array:
        return rules.td_target(reward, discount, next_output)

    def penalty(self, output: jax.Array, target: jax.Array) -> jax.Array:
        error = target - output
        return jnp.asarray(optax.huber_loss(error)) if self.config.loss == "huber" else error**2

    def priority(self, output: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.abs(target - output)


class _Distribution(Scalar):
    def priority(self, output: jax.Array, target: jax.Array) -> jax.Array:
        return self.penalty(output, target)


class Quantile(_Distribution):
    """Evenly spaced quantiles of the return (Dabney et al., 2018)."""

    def mean(self, output: jax.Array) -> jax.Array:
        return output.mean(0)

    def penalty(self, output: jax.Array, target: jax.Array) -> jax.Array:
        """Always Huber's. Squared errors would give expectiles, whose mean is not the return's."""
        target = jnp.broadcast_to(target, output.shape)
        return rules.quantile_loss(output, target)


@dataclasses.dataclass(frozen=True)
class C51(_Distribution):
    """Logits over evenly spaced returns (Bellemare et al., 2017). Targets are logits too."""

    low: Any
    high: Any

    def mean(self, output: jax.Array) -> jax.Array:
        is_illegal = output[0] == -jnp.inf
        chance = jax.nn.softmax(jnp.where(is_illegal, 0, output), 0)
        return jnp.where(is_illegal, -jnp.inf, (chance * self._support(output)).sum(0))

    def backup(self, next_output: jax.Array, reward: Any, discount: Any) -> jax.Array:
        moved = rules.td_target(
            reward, discount, jnp.broadcast_to(self._support(next_output), next_output.shape)
        )
        mass = rules.categorical_projection(
            jax.nn.softmax(next_output, 0), moved, self.low, self.high
        )
        return jnp.log(jnp.maximum(mass, 0) + 1e-30)

    def penalty(self, output: jax.Array, target: jax.Array) -> jax.Array:
        """The Kullback-Leibler divergence, which is the cross-entropy less a constant."""
        return (jnp.exp(target) * (target - jax.nn.log_softmax(output, 0))).sum(0)

    def _support(self, like: jax.Array) -> jax.Array:
        return _leading(jnp.linspace(self.low, self.high, len(like)), like)


def _leading(vector: Any, like: jax.Array) -> jax.Array:
    return jnp.float32(vector).reshape(-1, *[1] * (like.ndim - 1))
