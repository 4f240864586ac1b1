"""Hints that spread one run's batches over several devices. Without a mesh they do nothing."""

from typing import Any

import chex
import jax
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

AXIS = "batch"

over = jax.make_user_context(None)  # `with over(mesh)`, which is part of the key of JAX's caches


def is_spread() -> bool:
    """Whether a run is being traced for several devices."""
    return over.value is not None


def spread(tree: Any, axis: int = 0) -> Any:
    """Each array split along an axis between the devices, if it divides evenly."""

    def split(x: jax.Array) -> jax.Array:
        if x.ndim <= axis or x.shape[axis] % over.value.size:
            return x
        return jax.lax.with_sharding_constraint(
            x, NamedSharding(over.value, PartitionSpec(*[None] * axis, AXIS))
        )

    return jax.tree.map(split, tree) if is_spread() else tree


def gathered(tree: Any) -> Any:
    """Each array whole on every device."""
    if not is_spread():
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(over.value, PartitionSpec()))


def lowered(function: Any, *arguments: Any) -> Any:
    """`function.lower(*arguments)`. XLA's partitioner fails on `mulhi`, which Philox keys need."""
    if not is_spread():
        return function.lower(*arguments)
    rules: Any = ((jax.lax.mulhi_p, mlir.lower_fun(_high_word, multiple_results=False)),)
    parameters = mlir.LoweringParameters(override_lowering_rules=rules)
    return function.trace(*arguments).lower(_private_parameters=parameters)


def _high_word(x: jax.Array, y: jax.Array) -> jax.Array:
    chex.assert_type([x, y], "uint32")
    with jax.enable_x64(True):
        return (x.astype("uint64") * y.astype("uint64") >> 32).astype("uint32")
