"""Writes to large arrays that XLA makes without copying them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.xla.platforms import by_platform
from jaxrl.xla.spreading import is_spread


def put(stored: jax.Array, index: jax.Array, rows: Any) -> jax.Array:
    """`stored` with `rows` at `index`, which must be in range.

    XLA folds a write of one row into the reads after it, and then copies the whole array to keep
    its old contents for them. Writing that row twice prevents it.
    """
    if len(index) == 1:
        index = jnp.repeat(index, 2)
    return stored.at[index].set(rows, mode="promise_in_bounds")


def put_run(stored: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """`put`, for consecutive positions. Under `vmap`, a GPU would check a slice's bounds apart."""
    if len(index) == 1 or is_spread():  # for a slice, each device would fetch the whole array
        return put(stored, index, rows)
    return by_platform(
        lambda: jax.lax.dynamic_update_slice_in_dim(stored, rows, index[0], 0),
        lambda: stored.at[index].set(rows, mode="promise_in_bounds", unique_indices=True),
    )
