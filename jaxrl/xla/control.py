"""Loops, in the forms that stay fast under `vmap` and on accelerators.

An accelerator waits for the host whenever it tests a condition, but not in a loop of known length.
So there, loops of unknown length test theirs once in `BLOCK` passes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.xla import staging
from jaxrl.xla.platforms import by_platform

PyTree = Any
type Record[S] = Callable[[S, Any, Any], S]

BLOCK = 32


def scan[S](body: Callable[[S, Any], tuple[S, Any]], carry: S, xs: PyTree) -> tuple[S, Any]:
    """`lax.scan`, with as few kernels in each pass as can be."""
    return by_platform(lambda: jax.lax.scan(body, carry, xs), lambda: staging.scan(body, carry, xs))


def unrolled[S](body: Callable[[S, Any], tuple[S, Any]], carry: S, xs: PyTree) -> tuple[S, Any]:
    """`lax.scan`, for a few elementwise passes that an accelerator can fuse into one kernel."""
    run = functools.partial(jax.lax.scan, body, carry, xs)
    return by_platform(run, lambda: run(unroll=True))


def recurrence(term: jax.Array, factor: jax.Array, reverse: bool = False) -> jax.Array:
    """`x_t = term_t + factor_t * x_{t-1}` along the first axis, from 0. `reverse` runs backward."""

    def step(previous: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (now[0] + now[1] * previous,) * 2

    def joined(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        return second[0] + second[1] * first[0], second[1] * first[1]

    return by_platform(
        lambda: jax.lax.scan(step, jnp.zeros(term.shape[1:]), (term, factor), reverse=reverse)[1],
        lambda: jax.lax.associative_scan(joined, (term, factor), reverse)[0],
    )


def repeat(body: Callable[[Any, jax.Array], Any], carry: Any, key: jax.Array, count: int) -> Any:
    """`scan` over fresh keys. A single pass stays inline, where it can fuse with the rest."""
    if count > 1:
        return scan(body, carry, jax.random.split(key, count))
    return once(body, carry, key)


def once[S](body: Callable[[S, Any], tuple[S, Any]], carry: S, x: Any = None) -> tuple[S, Any]:
    """What a scan of one pass gives."""
    carry, output = body(carry, x)
    return carry, jax.tree.map(lambda x: jnp.asarray(x)[None], output)


def each(function: Callable[[Any], Any], xs: PyTree, pieces: int) -> Any:
    """`vmap` in less memory: rows fit a CPU's cache one at a time, and launch less in `pieces`."""
    run = functools.partial(jax.lax.map, function, xs)
    return by_platform(run, lambda: run(batch_size=max(1, len(jax.tree.leaves(xs)[0]) // pieces)))


def times[S](count: Any, body: Callable[[S, Any], tuple[S, Any]], record: Record[S], state: S) -> S:
    """`count` passes of a scan's `body`. With a plain number that is differentiable.

    After a pass or a block of them, `record(state, outputs, real)` takes in their stacked outputs.
    `real` says which of those passes were made.
    """

    def loop(count: Any, body: Callable[[S], S], state: S) -> S:
        return jax.lax.fori_loop(0, count, lambda _, state: body(state), state)

    def block(state: S, passes: Any = None) -> S:
        real = np.arange(BLOCK) < (BLOCK if passes is None else passes)
        state, outputs = staging.scan(body, state, jnp.arange(BLOCK), passes)
        return record(state, outputs, real)

    def in_blocks() -> S:
        whole, rest = count // BLOCK, count % BLOCK
        is_traced = isinstance(count, jax.Array)
        most = loop(whole, block, state) if is_traced or whole else state
        return block(most, rest) if is_traced or rest else most

    return by_platform(lambda: loop(count, recorded(body, record), state), in_blocks)


def recorded[S](body: Callable[[S, Any], tuple[S, Any]], record: Record[S]) -> Callable[[S], S]:
    """One pass of `times`."""
    return lambda state: record(*once(body, state), np.ones(1, bool))


def while_any[S](flags: Callable[[S], jax.Array], body: Callable[[S], S], state: S) -> S:
    """Passes until no flag is set, in any run of a `vmap`. Surplus ones must be harmless."""

    def block(state: S) -> S:
        return staging.scan(lambda state, _: (body(state), None), state, jnp.arange(BLOCK))[0]

    def loop(body: Callable[[S], S]) -> S:
        return jax.lax.while_loop(lambda state: _anywhere(flags(state)), body, state)

    return by_platform(lambda: loop(body), lambda: loop(block))


def refill[S](due: jax.Array, fresh: Callable[[jax.Array], S], batch: S, is_costly: bool) -> S:
    """`batch`, with `fresh(rows)` in the rows that are `due`. Few others are ever computed.

    That takes a loop of unknown length. So unless `fresh` is costly, an accelerator makes all rows.
    """

    def in_passes(width: int) -> S:
        def some(progress: tuple[jax.Array, S]) -> tuple[jax.Array, S]:
            left = progress[0]
            rows = jnp.argsort(~left)[:width] if width > 1 else left.argmax(keepdims=True)
            places = jnp.where(left[rows], rows, len(due))
            pair = jnp.zeros(width, bool), fresh(rows)
            return jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), progress, pair)

        return jax.lax.while_loop(lambda progress: _anywhere(progress[0]), some, (due, batch))[1]

    def at_once() -> S:
        choose = functools.partial(jax.vmap(jnp.where), due)
        return jax.tree.map(choose, fresh(jnp.arange(len(due))), batch)

    return by_platform(
        lambda: in_passes(-(-len(due) // 256)),
        lambda: in_passes(-(-len(due) // 32)) if is_costly else at_once(),
    )


def when[S](due: Any, change: Callable[[], S], state: S) -> S:
    """`change()` if it is `due`, or else `state`. Waiting for the host costs more than the work."""
    if due is True:
        return change()
    return by_platform(
        lambda: jax.lax.cond(due, change, lambda: state),
        lambda: optax.tree.where(due, change(), state),
    )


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
