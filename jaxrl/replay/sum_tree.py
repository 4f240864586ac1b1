"""Sampling in proportion to changing weights, in time logarithmic in their number.

The tree is a tuple of levels, from the root's children down to the weights. Nodes are wide, because
one vectorized pass over 16 children costs less than four passes over two.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.rules.values import value_of
from jaxrl.xla.in_place import put

FAN_OUT = 16

Tree = tuple[jax.Array, ...]


def init(size: int) -> Tree:
    """`size` weights of zero."""
    groups = -(-size // FAN_OUT)
    level = jnp.zeros(groups * FAN_OUT)
    return (level,) if groups == 1 else (*init(groups), level)


def assign(tree: Tree, index: jax.Array, weights: jax.Array) -> Tree:
    """Set some weights. Sums are formed anew from their children, so rounding cannot build up."""
    level = put(tree[-1], index, weights)
    if len(tree) == 1:
        return (level,)
    return (*assign(tree[:-1], index // FAN_OUT, _children(level, index // FAN_OUT).sum(1)), level)


def find(tree: Tree, fractions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The positions at these fractions of the way through the total, and their weights.

    Looking the weights up afterwards would make XLA copy the tree before the next `assign`.
    """
    if len(fractions) == 1:  # XLA would delay the read of one row, and copy the tree for it
        node, weight = find(tree, jnp.repeat(fractions, 2))
        return node[:1], weight[:1]
    node, left = jnp.zeros(len(fractions), jnp.int32), fractions * tree[0].sum()
    earlier = np.triu(np.ones((FAN_OUT, FAN_OUT), np.float32), 1)
    for level in tree:
        children = _children(level, node)
        before = jnp.dot(children, earlier, precision="highest")
        # Asking for a positive weight keeps rounding from ever choosing an empty slot.
        child = jnp.where((before <= left[:, None]) & (children > 0), np.arange(FAN_OUT), 0).max(1)
        left -= value_of(before, child)
        node = node * FAN_OUT + child
    return node, value_of(children, child)


def _children(level: jax.Array, node: jax.Array) -> jax.Array:
    return level.reshape(-1, FAN_OUT).at[node].get(mode="promise_in_bounds")
