"""Recurrent cells. Each runs over whole `[time, batch]` sequences, and forgets where `fresh`.

A cell takes its arrays before the first step, or None at the very start. It returns its arrays
after every step, and its outputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.networks.layers import Dense
from jaxrl.xla.control import once, recurrence
from jaxrl.xla.products import fast_product, kept_on_cpu

Hidden = tuple[jax.Array, ...]
Gates = Callable[[Hidden, jax.Array, jax.Array], Hidden]


def gru(hidden: Hidden, given: jax.Array, recalled: jax.Array) -> Hidden:
    """Cho et al. (2014), with the reset applied after the product."""
    (keep, reset, new), (old_keep, old_reset, old_new) = (
        jnp.split(x, 3, -1) for x in (given, recalled)
    )
    keep = _keeping(keep + old_keep)
    return (keep * hidden[0] + (1 - keep) * jnp.tanh(new + _gate(reset + old_reset) * old_new),)


def lstm(hidden: Hidden, given: jax.Array, recalled: jax.Array) -> Hidden:
    """Hochreiter and Schmidhuber (1997), with a forget gate."""
    keep, write, new, show = jnp.split(given + recalled, 4, -1)
    cell = _keeping(keep) * hidden[1] + (1 - _keeping(-write)) * jnp.tanh(new)
    return _gate(show) * jnp.tanh(cell), cell


class Gated(nn.Module):
    """A cell whose `gates` read a product of its input, and one of its last output."""

    size: int
    gates: Gates
    products: int
    arrays: int

    @nn.compact
    def __call__(self, hidden: Hidden | None, x: jax.Array, fresh: jax.Array) -> Any:
        given = Dense(self.products * self.size, name="input")(x)
        shape = self.size, self.products * self.size
        kernel = self.param("recurrent", nn.initializers.lecun_normal(), shape)
        hidden = hidden or (jnp.zeros((x.shape[1], self.size)),) * self.arrays
        if len(x) == 1:
            step = functools.partial(_step, self.gates, kernel)
            after = once(step, hidden, (given[0], fresh[0]))[1][0]
        else:
            after = _unrolled(self.gates, kernel, hidden, given, fresh)
        return after, after[0]


class MinGRU(nn.Module):
    """Feng et al. (2024). Its gates read the input alone, so time needs only a linear scan."""

    size: int

    @nn.compact
    def __call__(self, hidden: Hidden | None, x: jax.Array, fresh: jax.Array) -> Any:
        keep, new = jnp.split(Dense(2 * self.size, name="input")(x), 2, -1)
        keep = _keeping(keep)
        term, factor = (1 - keep) * new, jnp.where(fresh[..., None], 0, keep)
        if hidden is not None:
            term = term.at[0].add(factor[0] * hidden[0])
        after = term if len(x) == 1 else recurrence(term, factor)
        return (after,), after


class Own(nn.Module):
    """A user's cell, with the interface of `flax.linen.RNNCellBase`."""

    cell: Any

    @nn.compact
    def __call__(self, hidden: Hidden | None, x: jax.Array, fresh: jax.Array) -> Any:
        first = self.cell.initialize_carry(jax.random.key(0), x.shape[1:])
        blank, structure = jax.tree.flatten(first)

        def step(cell: Any, hidden: Hidden, now: Any) -> Any:
            carry = jax.tree.unflatten(structure, _forgotten(hidden, now[1], blank))
            carry, output = cell(carry, now[0])
            return tuple(jax.tree.leaves(carry)), (tuple(jax.tree.leaves(carry)), output)

        scan = nn.scan(step, variable_broadcast=True, split_rngs={"params": False, "dropout": True})
        return scan(self.cell, hidden or tuple(blank), (x, fresh))[1]


CELLS: dict[str, Callable[..., nn.Module]] = {
    "gru": functools.partial(Gated, gates=gru, products=3, arrays=1),
    "lstm": functools.partial(Gated, gates=lstm, products=4, arrays=2),
    "mingru": MinGRU,
}


def _gate(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)  # the sigmoid, without a division


def _keeping(x: jax.Array) -> jax.Array:
    """A gate whose units start with memories of every length (Gu et al., 2020)."""
    share = (np.arange(x.shape[-1], dtype=np.float32) + 0.5) / x.shape[-1]
    return _gate(x + np.log(share / (1 - share)))


def _forgotten(hidden: Hidden, fresh: jax.Array, blank: Any = None) -> Hidden:
    pairs = zip(hidden, blank or [0] * len(hidden), strict=True)
    return tuple(jnp.where(fresh.reshape(-1, *[1] * (x.ndim - 1)), new, x) for x, new in pairs)


def _step(gates: Gates, kernel: jax.Array, hidden: Hidden, now: Any) -> tuple[Hidden, Any]:
    given, fresh = now
    before = _forgotten(hidden, fresh)
    recalled = before[0] @ kernel
    after = gates(before, given, recalled)
    return after, (after, before, recalled)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unrolled(gates: Gates, kernel: Any, hidden: Hidden, given: Any, fresh: Any) -> Hidden:
    return jax.lax.scan(functools.partial(_step, gates, kernel), hidden, (given, fresh))[1][0]


@_unrolled.defjvp
def _unrolled_jvp(gates: Gates, primals: Any, tangents: Any) -> tuple[Hidden, Hidden]:
    """The same derivative, arranged for the loop that reverse mode derives from it.

    That loop keeps one product a step. The kernel's gradient is one large product after it, and
    gates are computed again, which costs less than storing them.
    """
    (kernel, hidden, given, fresh), (dkernel, dhidden, dgiven, _) = primals, tangents
    step = functools.partial(_step, gates, kernel)
    after, before, recalled = jax.lax.scan(step, hidden, (given, fresh))[1]
    rows, transposed = before[0].reshape(-1, len(kernel)), kept_on_cpu(kernel.T)
    direct = jax.jvp(functools.partial(fast_product, rows), [kernel], [dkernel])[1]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def slope(dhidden: Hidden, now: Any) -> tuple[Hidden, Hidden]:
        inputs, fresh, dgiven, direct = now
        dbefore = _forgotten(dhidden, fresh)
        drecalled = jnp.einsum("bi,oi->bo", dbefore[0], transposed) + direct
        return (jax.jvp(gates, inputs, (dbefore, dgiven, drecalled))[1],) * 2

    each = (before, given, recalled), fresh, dgiven, direct.reshape(given.shape)
    return after, jax.lax.scan(slope, dhidden, each)[1]
