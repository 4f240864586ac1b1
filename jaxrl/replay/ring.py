"""The ring, and its sampling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import jaxrl.replay.sum_tree as sum_tree
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import checked_flag, checked_number, is_traced
from jaxrl.core.spaces import Discrete, PyTree, Space, same_structure
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, blank, check_batch
from jaxrl.errors import InputError
from jaxrl.rules import returns
from jaxrl.xla import packing
from jaxrl.xla.in_place import put_run

MIN_PRIORITY = 1e-6  # so that every transition can still be drawn


class Ring(struct.PyTreeNode):
    """Stored transitions. `data` shows them, flat as `[rows * num_envs, ...]`."""

    table: packing.Packed  # a transition's fields lie side by side, so storing it is one write
    cursor: jax.Array  # the row to write next
    filled: jax.Array  # how many rows hold real transitions
    priorities: sum_tree.Tree | None
    max_priority: Any  # the highest so far, which new transitions get
    spec: Spec = struct.field(pytree_node=False)
    rows: int = struct.field(pytree_node=False)
    num_envs: int = struct.field(pytree_node=False)
    fields: Any = struct.field(pytree_node=False)  # one stored transition's shapes, flattened

    @property
    def data(self) -> Transition:
        """A copy of every position, with flat observations and with `bool` ones as bits."""
        return _read(self, None)

    @property
    def size(self) -> jax.Array:
        """How many transitions can be sampled."""
        return self.filled * self.num_envs


@explains_misuse
def init(
    spec: Spec,
    capacity: int,
    num_envs: int = 1,
    extras: PyTree = None,
    prioritized: bool = False,
    memory: PyTree = None,
) -> Ring:
    """An empty ring for `capacity` transitions, rounded up to a multiple of `num_envs`.

    Observations keep the dtype of their space, and `bool` takes one bit. To store `extras`, give
    an example for one step of all environments, as `act` returns it. Likewise for `memory`.
    """
    num_envs = checked_number("num_envs", num_envs, int, low=1)
    rows = math.ceil(checked_number("capacity", capacity, int, low=1) / num_envs)
    example = jax.eval_shape(
        lambda: _packed(blank(spec, 1), spec).replace(extras=extras, memory=memory)
    )
    shapes, structure = jax.tree.flatten(example)
    fields = structure, tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in shapes)
    row = jax.eval_shape(packing.pack, fields[1])
    table = jax.tree.map(lambda x: jnp.zeros((rows * num_envs, *x.shape), x.dtype), row)
    prioritized = checked_flag("prioritized", prioritized)
    priorities = (sum_tree.init(rows * num_envs), jnp.float32(1)) if prioritized else (None, None)
    return Ring(table, jnp.int32(0), jnp.int32(0), *priorities, spec, rows, num_envs, fields)


@explains_misuse
def add(ring: Ring, step: Transition) -> Ring:
    """Store one step of every environment, `[num_envs, ...]`, over the oldest row."""
    if check_batch(step, ring.spec, "num_envs") != (ring.num_envs,):
        raise InputError(
            f"This ring takes {ring.num_envs} transitions at a time, not {len(step.reward)}. "
            "Set num_envs in replay.init, or use replay.extend for many steps."
        )
    if any(x is not None for x in (step.steps, step.weight, step.next_action)):
        raise InputError("A ring stores plain steps: leave out steps, weight and next_action.")
    like = jax.tree.unflatten(*ring.fields)
    for name in ("extras", "memory"):
        if not same_structure(getattr(step, name), getattr(like, name)):
            raise InputError(f"{name} must match the example that was given to replay.init.")

    index = ring.cursor * ring.num_envs + jnp.arange(ring.num_envs)
    typed = jax.tree.map(lambda kind, x: jnp.asarray(x, kind.dtype), like, _packed(step, ring.spec))
    new = packing.pack(typed, axes=1)
    if ring.priorities is not None:
        ring = ring.replace(priorities=sum_tree.assign(ring.priorities, index, ring.max_priority))
    return ring.replace(
        table={name: put_run(x, index, new[name]) for name, x in ring.table.items()},
        cursor=(ring.cursor + 1) % ring.rows,
        filled=jnp.minimum(ring.filled + 1, ring.rows),
    )


@explains_misuse
def extend(ring: Ring, steps: Transition) -> Ring:
    """Store consecutive steps, `[time, num_envs, ...]`."""
    check_batch(steps, ring.spec, "time", "num_envs")
    return jax.lax.scan(lambda ring, step: (add(ring, step), None), ring, steps)[0]


@explains_misuse
def sample(
    key: jax.Array, ring: Ring, batch_size: int, n_step: int = 1, gamma: Any = None
) -> Transition:
    """Draw transitions uniformly, with replacement. See `take` for `n_step` and `gamma`."""
    _refuse_empty(ring)
    return take(ring, jax.random.randint(key, (batch_size,), 0, ring.size), n_step, gamma)


@explains_misuse
def sample_by_priority(
    key: jax.Array, ring: Ring, batch_size: int, beta: Any, n_step: int = 1, gamma: Any = None
) -> tuple[Transition, jax.Array]:
    """Draw one transition from each equal share of the total priority (Schaul et al., 2016).

    Returns:
        The batch, whose `weight` is `(size * probability) ** -beta` over the batch's largest, and
        its positions, for `set_priorities`.
    """
    _refuse_empty(ring)
    fractions = (jnp.arange(batch_size) + jax.random.uniform(key, (batch_size,))) / batch_size
    index, priority = sum_tree.find(_tree(ring), fractions)
    weight = (priority.min() / priority) ** beta
    return take(ring, index, n_step, gamma).replace(weight=weight), index


@explains_misuse
def set_priorities(
    ring: Ring, index: jax.Array, error: jax.Array, alpha: Any, where: Any = True
) -> Ring:
    """Give the transitions at `index` the priority `|error| ** alpha`, unless `where` is false."""
    if jnp.shape(error) != jnp.shape(index):
        raise InputError(f"error must have the shape of index, {list(jnp.shape(index))}.")
    tree = _tree(ring)
    new = jnp.where(where, (jnp.abs(error) + MIN_PRIORITY) ** alpha, tree[-1][index])
    highest = jnp.maximum(ring.max_priority, new.max())
    return ring.replace(priorities=sum_tree.assign(tree, index, new), max_priority=highest)


@explains_misuse
def take(ring: Ring, index: jax.Array, n_step: int = 1, gamma: Any = None) -> Transition:
    """The transitions at flat positions `index`, each spanning up to `n_step` steps.

    A window stops at its episode's end and at the newest row. Its rewards are summed with
    discount `gamma`, and `steps` says how long it really was.
    """
    at = functools.partial(_read, ring)
    batch = at(index)
    if checked_number("n_step", n_step, int, low=1) > 1:
        if gamma is None:
            raise InputError("n_step above 1 needs gamma, to discount the window's rewards.")
        capacity = ring.rows * ring.num_envs
        positions = (index + ring.num_envs * jnp.arange(n_step)[:, None]) % capacity
        window = at(positions)
        is_newest = positions // ring.num_envs == (ring.cursor - 1) % ring.rows
        reward, steps = returns.n_step_returns(window.reward, window.done | is_newest, gamma)
        last = at((index + ring.num_envs * (steps - 1)) % capacity)
        begun = {name: getattr(batch, name) for name in ("obs", "action", "extras", "memory")}
        batch = last.replace(**begun, reward=reward, steps=steps)
    return _map_observations(_unpack, batch, ring.spec)


def cut(ring: Ring) -> Ring:
    """Mark the newest row as truncated, since the next will not continue its episodes."""
    index = (ring.cursor - 1) % ring.rows * ring.num_envs + jnp.arange(ring.num_envs)
    row = packing.unpack(ring.table, jax.tree.unflatten(*ring.fields), index)
    new = packing.pack(row.replace(truncated=jnp.ones_like(row.truncated)), axes=1)
    return ring.replace(
        table={name: put_run(x, index, new[name]) for name, x in ring.table.items()}
    )


def _refuse_empty(ring: Ring) -> None:
    if not is_traced(ring.filled) and int(ring.filled) == 0:
        raise InputError("The replay ring is empty. Add transitions before sampling.")


def _tree(ring: Ring) -> sum_tree.Tree:
    if ring.priorities is None:
        raise InputError("This ring has no priorities. Make it with replay.init(prioritized=True).")
    return ring.priorities


def _map_observations(convert: Any, batch: Transition, spec: Spec) -> Transition:
    return batch.replace(
        obs=jax.tree.map(convert, spec.obs, batch.obs),
        next_obs=jax.tree.map(convert, spec.obs, batch.next_obs),
    )


def _packed(batch: Transition, spec: Spec) -> Transition:
    is_index = isinstance(spec.action, Discrete) and spec.action.n <= 2**24  # exact as a float
    action = jnp.asarray(batch.action, jnp.float32) if is_index else batch.action
    return _map_observations(_pack, batch, spec).replace(action=action)


def _read(ring: Ring, index: Any) -> Transition:
    batch = packing.unpack(ring.table, jax.tree.unflatten(*ring.fields), index)
    is_index = isinstance(ring.spec.action, Discrete)
    return batch.replace(action=jnp.int32(batch.action)) if is_index else batch


def _pack(space: Space, x: Any) -> jax.Array:
    x = jnp.asarray(x).reshape(len(x), -1)  # as everywhere in JAX, 64 bits become 32
    if not np.can_cast(x.dtype, space.dtype):
        raise InputError(
            f"Storing {x.dtype} observations as {space.dtype} could lose information. "
            "Convert them yourself, or change the dtype in the Spec."
        )
    return jnp.packbits(x, axis=1) if space.dtype == bool else x


def _unpack(space: Space, x: jax.Array) -> jax.Array:
    if space.dtype == bool:
        x = jnp.unpackbits(x, axis=1, count=math.prod(space.shape)).astype(bool)
    return x.reshape(len(x), *space.shape)
