"""Transitions as a ring stores them: flat, with `bool` as bits and large observations as frames."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl.replay.frames as frames
from jaxrl.core.spaces import Discrete, PyTree
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition
from jaxrl.errors import InputError


def encoded(batch: Transition, spec: Spec, framed: Collection[int]) -> Transition:
    """The leaves of an observation whose numbers are in `framed` are `[batch, frames, size]`."""

    def encode(leaf: int, space: Any, x: Any) -> jax.Array:
        x = jnp.asarray(x)  # as everywhere in JAX, 64 bits become 32
        if not np.can_cast(x.dtype, space.dtype):
            raise InputError(
                f"Storing {x.dtype} observations as {space.dtype} could lose information. "
                "Convert them yourself, or change the dtype in the Spec."
            )
        x = frames.split(space, x) if leaf in framed else x.reshape(len(x), -1)
        return jnp.packbits(x, axis=-1) if space.dtype == bool else x.astype(space.dtype)

    is_index = isinstance(spec.action, Discrete) and spec.action.n <= 2**24  # exact as a float
    action = jnp.asarray(batch.action, jnp.float32) if is_index else batch.action
    return map_observations(encode, batch, spec).replace(action=action)


def decoded(batch: Transition, spec: Spec) -> Transition:
    """`encoded` observations in their own shapes again."""

    def decode(leaf: int, space: Any, x: jax.Array) -> jax.Array:
        if space.dtype == bool:
            count = math.prod(space.shape) // math.prod(x.shape[1:-1])
            x = jnp.unpackbits(x, axis=-1, count=count).astype(bool)
        return frames.joined(space, x) if x.ndim == 3 else x.reshape(len(x), *space.shape)

    return map_observations(decode, batch, spec)


def map_observations(convert: Any, batch: Transition, spec: Spec) -> Transition:
    """With `convert(number, space, array)` for each leaf of `obs` and `next_obs`."""
    spaces, structure = jax.tree.flatten(spec.obs)

    def converted(obs: PyTree) -> PyTree:
        return jax.tree.unflatten(
            structure, map(convert, range(len(spaces)), spaces, jax.tree.leaves(obs))
        )

    return batch.replace(obs=converted(batch.obs), next_obs=converted(batch.next_obs))
