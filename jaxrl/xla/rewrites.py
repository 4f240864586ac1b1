"""Small operations in elementwise forms, which fuse with their neighbours on an accelerator."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxrl.xla.graph import Forms, rewritten

FEW = 8  # terms in a reduction
SMALL = 2**11  # elements in an array that is written whole rather than in one place


def _terms(x: jax.Array, axes: tuple[int, ...]) -> list[jax.Array] | None:
    count = math.prod(x.shape[axis] for axis in axes)
    if not 0 < count <= FEW:
        return None
    places = np.ndindex(*(x.shape[axis] for axis in axes))
    chosen = (dict(zip(axes, place, strict=True)) for place in places)
    return [x[tuple(one.get(axis, slice(None)) for axis in range(x.ndim))] for one in chosen]


def _fold(combine: Callable[..., Any], x: jax.Array, *, axes: tuple[int, ...], **_: Any) -> Any:
    terms = _terms(x, axes)
    return terms and functools.reduce(combine, terms)


def _argmax(x: jax.Array, *, axes: tuple[int, ...], index_dtype: Any) -> Any:
    if not (terms := _terms(x, axes)):
        return None
    best, index = terms[0], jnp.zeros(terms[0].shape, index_dtype)
    for position, term in enumerate(terms[1:], 1):
        wins = ~(term <= best) & (best == best)  # as in `argmax`, the first NaN wins
        best, index = jnp.where(wins, term, best), jnp.where(wins, position, index)
    return index


def _set(
    x: jax.Array, index: jax.Array, new: jax.Array, *, dimension_numbers: Any, mode: Any, **_: Any
) -> Any:
    """`x.at[index].set(new)`, where each row of a batch has one element set."""
    numbers = dimension_numbers
    batch = numbers.operand_batching_dims
    leading = tuple(range(index.ndim - 1))
    is_single = batch == numbers.scatter_indices_batching_dims == leading
    is_single &= new.size == math.prod(index.shape[:-1]) and index.shape[-1] + len(batch) == x.ndim
    if not is_single or x.size > SMALL * new.size or mode == jax.lax.GatherScatterMode.CLIP:
        return None
    shape = (*index.shape[:-1], *[1] * index.shape[-1])
    hits = (
        jax.lax.broadcasted_iota(index.dtype, x.shape, axis) == index[..., i].reshape(shape)
        for i, axis in enumerate(numbers.scatter_dims_to_operand_dims)
    )
    return jnp.where(functools.reduce(jnp.logical_and, hits), new.reshape(shape), x)


def _unrolled_while(passes: int, *operands: Any, **loop: Any) -> list[Any]:
    tested, fixed = loop["cond_nconsts"], loop["cond_nconsts"] + loop["body_nconsts"]
    test, body = (core.jaxpr_as_fun(loop[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    state = list(operands[fixed:])
    for _ in range(passes):
        (goes_on,) = rewritten(test, ELEMENTWISE, *operands[:tested], *state)
        new = rewritten(body, ELEMENTWISE, *operands[tested:fixed], *state)
        state = [jnp.where(goes_on, *pair) for pair in zip(new, state, strict=True)]
    return state


def without_waits(function: Callable[[], Any], passes: int) -> Any:
    """`function()` with no condition to test under `vmap`, if its loops end within `passes`."""
    forms: Forms = {
        "while": functools.partial(_unrolled_while, passes),
        "custom_vmap_call": lambda *operands, call, **_: core.jaxpr_as_fun(call)(*operands),
    }
    return rewritten(function, forms)


ELEMENTWISE: Forms = {
    "reduce_sum": functools.partial(_fold, jnp.add),
    "reduce_max": functools.partial(_fold, jnp.maximum),
    "reduce_min": functools.partial(_fold, jnp.minimum),
    "reduce_or": functools.partial(_fold, jnp.bitwise_or),
    "reduce_and": functools.partial(_fold, jnp.bitwise_and),
    "argmax": _argmax,
    "scatter": _set,
}
