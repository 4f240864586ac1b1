"""The unit of experience."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core.memory import Memory
from jaxrl.core.settings import is_traced
from jaxrl.core.spaces import Box, Discrete, PyTree, batch_shape, zeros
from jaxrl.core.spec import Spec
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
        next_action: The action then taken, for SARSA. It is ignored where the episode ended.
        mask: In a batch of whole episodes, which steps are real and not padding.
        memory: With a `Recurrent` network, the `Memory` that came with `obs`.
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
    next_action: Any = None
    mask: Any = None
    memory: Any = None

    @property
    def weights(self) -> Any:
        """`weight`, with its default."""
        return 1.0 if self.weight is None else self.weight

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
    for name in ("reward", "terminated", "truncated", "steps", "weight", "mask"):
        if isinstance(getattr(batch, name), list | tuple):
            raise InputError(f"batch.{name} must be an array, not a list. Use np.asarray.")
    leading = batch_shape("batch.obs", spec.obs, batch.obs, axes)
    found = {
        "next_obs": batch_shape("batch.next_obs", spec.obs, batch.next_obs, axes),
        "action": batch_shape("batch.action", spec.action, batch.action, axes),
    }
    if batch.next_action is not None:
        found["next_action"] = batch_shape(
            "batch.next_action", spec.action, batch.next_action, axes
        )
    found |= {
        name: np.shape(getattr(batch, name)) for name in ("reward", "terminated", "truncated")
    }
    for name in ("steps", "weight", "mask"):
        if getattr(batch, name) is not None:
            found[name] = np.shape(getattr(batch, name))
    if isinstance(batch.memory, Memory):
        found["memory"] = np.shape(batch.memory.fresh)
    if batch.mask is not None and "episode" not in axes:
        raise InputError("batch.mask is for whole episodes. Here, pass only the real samples.")
    for name, shape in found.items():
        if shape != leading:
            raise InputError(
                f"batch.{name} has leading shape {list(shape)}, but batch.obs has {list(leading)}. "
                f"Give every field the axes [{', '.join(axes)}]."
            )
    if 0 in leading:
        raise InputError("The batch is empty. Give it at least one transition.")
    jax.tree.map(_check_actions, spec.action, batch.action)
    return leading


def check_episodes(batch: Transition, spec: Spec) -> Transition:
    """A checked `[time, episode]` batch, with zeros for whatever its padding held."""
    check_batch(batch, spec, "time", "episode")
    if batch.mask is None or batch.weight is not None or batch.steps is not None:
        raise InputError(
            "A batch of episodes needs a mask of their real steps, and takes no weight or steps."
        )
    mask = jnp.asarray(batch.mask, bool)
    return masked(batch.replace(mask=mask), mask)


def without_blank_obs(episodes: Transition) -> Transition:
    """Each episode's observations and actions repeated over its padding, for statistics."""
    time, count = episodes.mask.shape
    real = jnp.arange(time)[:, None] % jnp.maximum(episodes.mask.sum(0), 1), jnp.arange(count)
    obs, action = jax.tree.map(lambda x: x[real], (episodes.obs, episodes.action))
    return episodes.replace(obs=obs, action=action)


def masked(steps: Transition, mask: jax.Array) -> Transition:
    """`steps` with zeros wherever `mask`, over their leading axes, is false."""

    def cleared(x: jax.Array) -> jax.Array:
        return jnp.where(
            mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, jnp.zeros_like(x)
        )

    return jax.tree.map(cleared, steps)


def next_actions(batch: Transition) -> jax.Array:
    """`batch.next_action`, for algorithms that cannot do without."""
    if batch.next_action is None:
        raise InputError("This algorithm needs batch.next_action, the action taken at next_obs.")
    return batch.next_action


def merge_axes(rollout: PyTree) -> PyTree:
    """`[time, env, ...]` as `[time * env, ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), rollout)


def blank(spec: Spec, *shape: int) -> Transition:
    """Transitions of zeros."""
    obs, flag = zeros(spec.obs, *shape), jnp.zeros(shape, bool)

    def chosen(space: Any) -> jax.Array:  # a box's numbers are not yet rounded
        return jnp.zeros((*shape, *space.shape), jnp.float32 if isinstance(space, Box) else "int32")

    action = jax.tree.map(chosen, spec.action)
    return Transition(obs, action, jnp.zeros(shape), obs, flag, flag)


def _check_actions(space: Any, action: Any) -> None:
    if isinstance(space, Box):
        return
    if not jnp.issubdtype(action.dtype, jnp.integer):
        raise InputError(f"batch.action must hold integers, not {action.dtype}.")
    count = space.n if isinstance(space, Discrete) else np.reshape(space.counts, space.shape)
    if not is_traced(action) and np.any((np.asarray(action) < 0) | (np.asarray(action) >= count)):
        raise InputError(f"batch.action must hold actions from 0 to {count - 1}.")
