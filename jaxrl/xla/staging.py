"""A scan that launches few kernels, for accelerators.

Each pass launches its own kernels, however little they compute. So the body is cut in three:

- What depends only on the inputs and on counters is computed before the loop, for all passes at
  once. That is keys, random draws, schedules, sample positions and fresh episodes.
- What no later pass needs, such as metrics, is computed after it, for all passes at once.
- The rest stays, and its small arrays travel joined together, so that one kernel writes them all.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.xla import packing
from jaxrl.xla.graph import Graph, Operation, Value, paired, trace, within
from jaxrl.xla.rewrites import ELEMENTWISE
from jaxrl.xla.spreading import is_spread

Arrays = dict[Value, Any]

STACKED_SIZE = 2**11  # keeping more elements than this for every pass costs more than a launch
PACKED_SIZE = 64  # larger parts of a carry are mostly weights, which a kernel would cut out again
COUNTER_UNROLL = 32
FREE = {"broadcast_in_dim", "iota"}  # cheaper to repeat than to store
UNMAPPABLE = {"pure_callback", "ffi_call", "pallas_call", "custom_partitioning"}


class _Stages(NamedTuple):
    """The values that pass between the stages."""

    counters: list[Value]  # the part of the carry that is known in advance
    moving: list[Value]  # the part that is not
    constant: list[Value]  # computed once
    ahead: list[Value]  # computed before the loop, for each pass
    left: list[Value]  # kept from each pass, to compute the outputs from


def scan(body: Callable[[Any, Any], Any], carry: Any, xs: Any, passes: Any = None) -> Any:
    """`lax.scan(body, carry, xs)`. With `passes` it stops early, and later outputs mean nothing."""
    carry, xs = jax.tree.map(jnp.asarray, (carry, xs))
    graph = trace(body, ELEMENTWISE, carry, jax.tree.map(lambda x: x[0], xs))
    (before, each), (after, ys) = graph.inputs, graph.outputs
    start, successor, inputs = paired(before, carry), paired(before, after), paired(each, xs)
    stages, length = _cut(graph, successor), len(jax.tree.leaves(xs)[0])
    fixed = {x: start[x] for x in start if successor[x] == x}
    fixed |= graph.run({x: x for x in stages.constant}, fixed)

    def tick(now: Arrays, _: None) -> tuple[Arrays, Arrays]:
        return graph.run({x: successor[x] for x in now}, fixed | now), now

    def for_all_passes(wanted: Any, stacked: Arrays) -> Any:
        return jax.vmap(lambda one: graph.run(wanted, fixed | one))(stacked)

    def one_pass(now: Arrays, ahead: Arrays) -> tuple[Arrays, Arrays]:
        wanted = {x: successor[x] for x in now}, {x: x for x in stages.left}
        return graph.run(wanted, fixed | ahead | now, effects=True)

    first = {x: start[x] for x in stages.counters}
    last, ticks = jax.lax.scan(tick, first, length=length, unroll=COUNTER_UNROLL)
    if passes is not None:
        last = {x: jnp.append(ticks[x], last[x])[passes] for x in last}
    ahead = for_all_passes({x: x for x in stages.ahead}, inputs | ticks)
    moving, kept = {x: start[x] for x in stages.moving}, {x: graph.types[x] for x in stages.left}
    moving, left = _packed_scan(one_pass, moving, ahead, kept, length, passes)
    if passes is not None:  # outputs made from zeros could have derivatives that are not finite
        left = {x: rows[jnp.clip(passes - 1, 0, jnp.arange(length))] for x, rows in left.items()}
    outputs = for_all_passes(ys, inputs | ticks | ahead | left)
    return jax.tree.map((fixed | last | moving).__getitem__, before), outputs


def _cut(graph: Graph, successor: dict[Value, Value]) -> _Stages:
    each, ys = jax.tree.leaves(graph.inputs[1]), jax.tree.leaves(graph.outputs[1])
    changing = {x for x in successor if successor[x] != x}
    counters = _counters(graph, successor, changing)
    moving = sorted(changing - counters)
    late = graph.downstream(moving, _must_stay)
    varying = late | graph.downstream([*counters, *each])

    limit = max(STACKED_SIZE, 2 * sum(graph.types[y].size for y in ys))
    small = {x for x, kind in enumerate(graph.types) if kind.size <= limit}
    free = {x for one in graph.operations if one.name in FREE for x in one.outputs}
    early = (small - late - free - graph.constants.keys()) | {*each, *successor.keys() - changing}

    carried = [successor[x] for x in moving]
    in_loop = [*graph.needed(carried, early)[0], *filter(_must_stay, graph.operations)]
    made = late & {*moving, *(x for one in in_loop for x in one.outputs)}
    large = {
        x
        for one in graph.operations
        if not small.issuperset(late & {*one.inputs})
        for x in one.outputs
    }
    # An output waits until after the loop, but for its steps that would keep something large.
    _, left = graph.needed(ys, made | (late & (large | set(ys) - small)))

    _, read = graph.needed([*carried, *left], early, effects=True)
    constant, ahead = [x for x in read if x not in varying], [x for x in read if x in varying]
    return _Stages(sorted(counters), moving, constant, ahead, left)


def _counters(graph: Graph, successor: dict[Value, Value], changing: set[Value]) -> set[Value]:
    """The integers in the carry whose next values follow from such integers alone."""
    each = jax.tree.leaves(graph.inputs[1])
    counters = {x for x in changing if graph.types[x].dtype == "int32" and not graph.types[x].shape}
    while True:
        unknown = graph.downstream([*each, *changing - counters], _must_stay)
        if not (lost := {x for x in counters if successor[x] in unknown}):
            return counters
        counters -= lost


def _must_stay(operation: Operation) -> bool:
    """Whether `vmap` would refuse an operation or change it, as it does the draws of rbg keys."""
    return any(
        one.effects
        or one.primitive.name in UNMAPPABLE
        or any("rbg" in str(x.aval.dtype) for x in one.invars)
        for one in within(operation.equation)
    )


def _packed_scan(
    body: Callable[..., Any], carry: Arrays, xs: Arrays, y_types: Arrays, length: int, passes: Any
) -> tuple[Arrays, Arrays]:
    def packable(types: Arrays, size: float) -> Arrays:
        size *= not is_spread()  # joining arrays that lie on several devices would move them
        return {x: kind for x, kind in types.items() if kind.size <= size and packing.joins(kind)}

    def packed(arrays: Arrays, joined: Collection[Value]) -> Any:
        apart = {x: array for x, array in arrays.items() if x not in joined}
        return packing.pack({x: arrays[x] for x in joined}), apart

    def packed_body(now: Any, x: Arrays) -> Any:
        new, y = body(packing.unpack(now[0], in_carry) | now[1], x)
        return packed(new, in_carry), packed(y, in_outputs)

    def store(index: Any, progress: Any) -> Any:
        now, y = packed_body(progress[0], jax.tree.map(lambda x: x[index], xs))
        return now, jax.tree.map(lambda all_, one: all_.at[index].set(one), progress[1], y)

    in_carry = packable(jax.tree.map(jax.typeof, carry), PACKED_SIZE)
    in_outputs = packable(y_types, STACKED_SIZE)
    if passes is None:
        end, ys = jax.lax.scan(packed_body, packed(carry, in_carry), xs, length)
    else:
        one = jax.eval_shape(lambda y: packed(y, in_outputs), y_types)
        ys = jax.tree.map(lambda y: jnp.zeros((length, *y.shape), y.dtype), one)
        end, ys = jax.lax.fori_loop(0, passes, store, (packed(carry, in_carry), ys))
    return packing.unpack(end[0], in_carry) | end[1], packing.unpack(ys[0], in_outputs) | ys[1]
