"""From the spaces that an environment declares to jaxrl's.

They are told apart by their attributes, since every suite has its own classes.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, PyTree, Space
from jaxrl.errors import InputError


def action_space(declared: Any) -> PyTree:
    """The space that an agent chooses from, or a dict or tuple of them."""
    if isinstance(declared, MultiDiscrete):
        return declared
    if isinstance(parts := getattr(declared, "spaces", declared), Mapping):
        return {name: action_space(part) for name, part in parts.items()}
    if isinstance(parts, tuple | list):
        return tuple(map(action_space, parts))
    space = _space(declared)
    if space is None:
        raise InputError(
            "The action space must be a Discrete, Box, MultiDiscrete or MultiBinary, or a Dict or "
            f"Tuple of those, not {declared!r}."
        )
    if isinstance(space, Box) and not hasattr(declared, "low"):
        low, high = (bound.astype(int) for bound in space.bounds)
        return MultiDiscrete(high - low + 1, low, space.dtype)
    return space


def observation_space(declared: Any, obs: PyTree, binary: bool, read: Any = None) -> PyTree:
    """Shapes and dtypes come from `obs`. Declarations only supply bounds and counts."""
    if isinstance(obs, jax.ShapeDtypeStruct):
        if binary or obs.dtype == bool:
            return Box(0, 1, obs.shape, bool)
        space = (read or _space)(declared)
        if space is None or space.shape != obs.shape:
            return Box(-np.inf, np.inf, obs.shape, obs.dtype)
        return (
            space
            if isinstance(space, Discrete)
            else Box(space.low, space.high, obs.shape, obs.dtype)
        )

    def child(path: Any, part: PyTree) -> PyTree:
        parts = getattr(declared, "spaces", {})
        parts = parts if isinstance(parts, dict) else dict(enumerate(parts))
        by_name = {str(name): space for name, space in parts.items()}
        name = jax.tree_util.keystr(path, simple=True)
        return observation_space(by_name.get(name), part, binary, read)

    return jax.tree.map_with_path(child, obs, is_leaf=lambda part: part is not obs)


def _space(declared: Any) -> Space | None:
    start, dtype = np.asarray(getattr(declared, "start", 0)), getattr(declared, "dtype", None)
    if hasattr(declared, "nvec"):
        counts = np.asarray(declared.nvec)
        return Box(start, start + counts - 1, counts.shape, dtype or np.int32)
    if hasattr(declared, "n") and np.size(getattr(declared, "shape", ())):
        return Box(0, 1, declared.shape, dtype or np.int32)
    if hasattr(declared, "n"):
        return Discrete(int(declared.n), int(start))
    if hasattr(declared, "low"):
        return Box(declared.low, declared.high, declared.shape, dtype or np.float32)
    return None
