"""Arrays joined into one for each dtype, so that a single kernel writes them all.

Integers and booleans join the floats by value. Their bits would not survive a TPU's flushing of
denormals, and floats as bits would lose their derivatives.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

Packed = dict[str, jax.Array]  # by dtype; the last axis holds the leaves' elements in turn

HALF = 16  # an int32 takes two floats, each with so many bits


def pack(tree: Any, axes: int = 0, xp: Any = jnp) -> Packed:
    """The leaves of `tree`, which share their first `axes` axes. `xp` may be NumPy."""
    parts: dict[str, list[jax.Array]] = {}
    for leaf in jax.tree.leaves(tree):
        x = xp.reshape(leaf, (*leaf.shape[:axes], math.prod(leaf.shape[axes:])))
        group = _group(x)
        halves = [x >> HALF, x & (2**HALF - 1)] if x.dtype == "int32" else [x]
        parts.setdefault(group, []).extend(half.astype(group) for half in halves)
    return {group: xp.concatenate(arrays, -1) for group, arrays in parts.items()}


def unpack(packed: Packed, like: Any, rows: Any = None) -> Any:
    """The tree again, given the shapes of its leaves without the shared axes.

    `rows`, which must be in range, selects along the first of those.
    """
    ends = dict.fromkeys(packed, 0)

    def take(leaf: Any) -> jax.Array:
        group = _group(leaf)
        start, ends[group] = ends[group], ends[group] + leaf.size
        columns = slice(start, ends[group])
        x = jnp.asarray(packed[group])
        x = x[..., columns] if rows is None else x.at[rows, columns].get(mode="promise_in_bounds")
        return x.astype(leaf.dtype).reshape((*x.shape[:-1], *leaf.shape))

    return jax.tree.map(
        lambda leaf: (take(leaf) << HALF) + take(leaf) if leaf.dtype == "int32" else take(leaf),
        like,
    )


def joins(leaf: Any) -> bool:
    """Whether a leaf goes with the floats."""
    return leaf.dtype in ("float32", "int32", "bool")


def _group(leaf: Any) -> str:
    return "float32" if joins(leaf) else str(leaf.dtype)
