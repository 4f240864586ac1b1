"""The unit of experience."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.blocks.settings import is_traced
from jaxrl.blocks.spaces import Discrete, PyTree, Spec, batch_shape
from jaxrl.errors import InputError


class Transition(struct.PyTreeNode):
    """Steps of experience, under any leading axes.

    Attributes:
        next_obs: The observation that the step led to, never that of the next episode.
        terminated: The episode ended for good, so `next_obs` is worth nothing.
        truncated: A time limit cut the episode, so `next_obs` keeps its value.
        steps: The k of `gamma**k`, where `reward` sums k steps. By default 1.
        weight: Each sample's weight in the loss. By default 1.
        extras: What `act` returned beside the action.
    """

    obs: PyTree
    action: Any
    reward: Any
    next_obs: PyTree
    terminated: Any
    truncated: Any
    steps: Any = None
    weight: Any = None
    extras: PyTree = None

    @property
    def done(self) -> jax.Array:
        """Whether the episode ended here, for either reason."""
        return jnp.logical_or(self.terminated, self.truncated)

    def discount(self, gamma: Any) -> jax.Array:
        """The weight of the value of `next_obs` in a TD target."""
        return jnp.where(self.terminated, 0.0, gamma if self.steps is None else gamma**self.steps)


def check_batch(batch: Transition, spec: Spec, *axes: str) -> tuple[int, ...]:
    """The sizes of a batch's leading `axes`. Refuses shapes that would silently broadcast."""
    if not isinstance(batch, Transition):
        raise InputError(f"The batch must be a jaxrl.Transition, not {type(batch).__name__}.")
    leading = batch_shape("batch.obs", spec.obs, batch.obs, axes)
    found = {
        "next_obs": batch_shape("batch.next_obs", spec.obs, batch.next_obs, axes),
        "action": batch_shape("batch.action", spec.action, batch.action, axes),
    }
    for name in ("reward", "terminated", "truncated", "steps", "weight"):
        value = getattr(batch, name)
        if value is not None and (np.ndim(value) or name not in ("steps", "weight")):
            found[name] = np.shape(value)
    for name, shape in found.items():
        if shape != leading:
            raise InputError(
                f"batch.{name} has leading shape {list(shape)}, but batch.obs has {list(leading)}. "
                f"Give every field the axes [{', '.join(axes)}]."
            )
    if 0 in leading:
        raise InputError("The batch is empty. Give it at least one transition.")
    if isinstance(spec.action, Discrete):
        _check_actions(batch.action, spec.action.n)
    return leading


def _check_actions(action: Any, count: int) -> None:
    if not jnp.issubdtype(action.dtype, jnp.integer):
        raise InputError(f"batch.action must hold integers, not {action.dtype}.")
    if (
        not is_traced(action)
        and not 0 <= np.asarray(action).min() <= np.asarray(action).max() < count
    ):
        raise InputError(f"batch.action must hold actions from 0 to {count - 1}.")
