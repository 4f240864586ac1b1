"""Loops, in the forms that stay fast under `vmap` and on accelerators.

An accelerator waits for the host whenever it tests a condition, but not in a loop of known length.
So there, loops of unknown length test theirs once in `BLOCK` passes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxrl.blocks.spaces import PyTree

S = TypeVar("S")

BLOCK = 32


def repeat(body: Callable[[Any, jax.Array], Any], carry: Any, key: jax.Array, count: int) -> Any:
    """`lax.scan` over fresh keys. A single pass stays inline, where it can fuse with the rest."""
    if count > 1:
        return jax.lax.scan(body, carry, jax.random.split(key, count))
    carry, output = body(carry, key)
    return carry, jax.tree.map(lambda x: x[None], output)


def times(count: Any, body: Callable[[S], S], state: S) -> S:
    """`count` passes. With a plain number this is a `scan`, and differentiable."""

    def passes(count: Any, body: Callable[[S], S], state: S) -> S:
        return jax.lax.fori_loop(0, count, lambda _, state: body(state), state)

    if isinstance(count, jax.Array) and jax.default_backend() != "cpu":
        state = passes(count // BLOCK, lambda state: passes(BLOCK, body, state), state)
        count %= BLOCK
    return passes(count, body, state)


def while_any(flags: Callable[[S], jax.Array], body: Callable[[S], S], state: S) -> S:
    """Passes until no flag is set, in any run of a `vmap`. Surplus ones must be harmless."""
    block = body if jax.default_backend() == "cpu" else lambda state: times(BLOCK, body, state)
    return jax.lax.while_loop(lambda state: _anywhere(flags(state)), block, state)


# Given a condition that differs between runs, `vmap` would copy the loop's state on every pass.
@jax.custom_batching.custom_vmap
def _anywhere(flags: jax.Array) -> jax.Array:
    return flags.any()


_anywhere.def_vmap(lambda size, batched, flags: (_anywhere(flags), False))


@jax.custom_batching.custom_vmap
def shared(value: PyTree) -> PyTree:
    """`value`, which every run of a `vmap` is known to have alike.

    Indexing by one value for all runs is a slice, where one for each would be a scatter.
    """
    return value


@shared.def_vmap
def _first_run(size: int, batched: Any, value: PyTree) -> tuple[PyTree, PyTree]:
    first = jax.tree.map(lambda x, is_batched: x[0] if is_batched else x, value, batched[0])
    return shared(first), jax.tree.map(lambda _: False, first)
