"""From the arrays of older checkpoints to today's."""

from typing import Any

import jax
import numpy as np

from jaxrl.blocks.replay import Ring
from jaxrl.errors import InputError
from jaxrl.loops.carry import Carry
from jaxrl.xla import packing

Arrays = dict[str, np.ndarray]


def loop_arrays(saved: Arrays, written_format: int, carry: Carry) -> Arrays:
    """A checkpoint's `loop` arrays in the current format, given the shapes of one run's carry."""
    if written_format == 1 and isinstance(carry.memory, Ring):
        return _with_joined_ring(saved, carry.memory)
    return saved


def _with_joined_ring(saved: Arrays, ring: Ring) -> Arrays:
    """Format 1 had an array for each field of a transition."""

    def field(path: Any, kind: jax.ShapeDtypeStruct) -> np.ndarray:
        name = jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "_")
        if f"carry.memory.data.{name}" not in saved:
            raise InputError(f"This run was saved with another env or config: it lacks {name}.")
        return saved.pop(f"carry.memory.data.{name}").astype(kind.dtype, copy=False)

    table = packing.pack(jax.tree.map_with_path(field, jax.tree.unflatten(*ring.fields)), 2, np)
    return saved | {f"carry.memory.table.{dtype}": x for dtype, x in table.items()}
