"""Legal actions, from the `action_mask` entry of a dict observation.

Where no action is legal, as in a terminal state, all count as legal. So nothing becomes NaN.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.memory import bare
from jaxrl.core.spaces import Box, Combinations, MultiDiscrete, PyTree
from jaxrl.core.spec import Spec
from jaxrl.errors import InputError

MASK = "action_mask"


def is_masked(spec: Spec) -> bool:
    """Whether observations say which actions are legal."""
    is_continuous = all(isinstance(x, Box) for x in jax.tree.leaves(spec.action))
    has_entry = isinstance(spec.obs, Mapping) and MASK in spec.obs
    return has_entry and spec.obeys_mask and not is_continuous


def of_parts(spec: Spec, obs: PyTree) -> list[Any]:
    """For each space in `spec.action`, its mask in raw or encoded observations, or None."""
    given = dict(jax.tree.leaves_with_path(bare(obs)[MASK])) if is_masked(spec) else {}
    return [given.get(path) for path, _ in jax.tree.leaves_with_path(spec.action)]


def check(spec: Spec) -> None:
    """Refuse a mask that does not fit the actions."""
    spaces = dict(jax.tree.leaves_with_path(spec.action))
    for path, mask in jax.tree.leaves_with_path(spec.obs[MASK]) if is_masked(spec) else ():
        name, space = MASK + jax.tree_util.keystr(path), spaces.get(path)
        if space is None or isinstance(space, Box):
            raise InputError(f"{name} has no discrete action in its place, in {spec.action}.")
        if mask.shape != space.mask_shape:
            raise InputError(
                f"{name} must have shape {list(space.mask_shape)}, with a flag for each "
                f"choice, not {list(mask.shape)}."
            )


def fitting_actions(obs: PyTree, action: PyTree) -> PyTree:
    """`action`, with its parts chosen together if the mask has a flag for each combination."""
    mask = obs.get(MASK) if isinstance(obs, Mapping) else None
    if isinstance(action, MultiDiscrete) and isinstance(mask, Box):
        is_joint = len(action.counts) > 1 and mask.shape == action.counts
        return Combinations(action, is_joint) if is_joint else action
    return action


def legal(spec: Spec, obs: PyTree) -> jax.Array | None:
    """`[batch, actions]` flags for one discrete action, or None without a mask."""
    return spec.action.legal(bare(obs)[MASK]) if is_masked(spec) else None


def only_legal(values: jax.Array, spec: Spec, obs: PyTree) -> jax.Array:
    """`[..., batch, actions]` values, with minus infinity for illegal actions."""
    return values if (flags := legal(spec, obs)) is None else jnp.where(flags, values, -jnp.inf)


def without_mask(spec: Spec, obs: PyTree) -> PyTree:
    """Observations, or their spaces, less any mask."""
    return {name: x for name, x in obs.items() if name != MASK} if is_masked(spec) else obs


def with_flags(spec: Spec, inputs: PyTree, obs: PyTree) -> PyTree:
    """A network's `inputs`, with the mask of `obs` as flat 0 and 1, however the rest is scaled."""
    if not is_masked(spec):
        return inputs
    return {
        **inputs,
        MASK: jax.tree.map(lambda x: jnp.float32(x != 0).reshape(len(x), -1), obs[MASK]),
    }


def uniform(key: jax.Array, spec: Spec, obs: PyTree) -> PyTree:
    """A random legal action for each observation."""
    count, (spaces, structure) = len(jax.tree.leaves(obs)[0]), jax.tree.flatten(spec.action)

    def draw(key: jax.Array, space: Any, mask: Any) -> jax.Array:
        if mask is None:
            return space.sample(key, count)
        return jax.random.categorical(key, space.scores(jnp.zeros((count, space.width)), mask))

    keys = jax.random.split(key, len(spaces)) if len(spaces) > 1 else [key]
    return jax.tree.unflatten(structure, map(draw, keys, spaces, of_parts(spec, obs)))
