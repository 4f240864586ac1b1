"""The ring, and its sampling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

import jaxrl.replay.frames as frames
import jaxrl.replay.sum_tree as sum_tree
from jaxrl.core.arguments import explains_misuse
from jaxrl.core.settings import checked_flag, checked_number, is_traced
from jaxrl.core.spaces import Discrete, PyTree, same_structure
from jaxrl.core.spec import Spec
from jaxrl.core.transition import Transition, blank, check_batch
from jaxrl.errors import InputError
from jaxrl.replay.encoding import decoded, encoded, map_observations
from jaxrl.rules import returns
from jaxrl.xla import packing
from jaxrl.xla.in_place import put_run

MIN_PRIORITY = 1e-6  # so that every transition can still be drawn


class Ring(struct.PyTreeNode):
    """Stored transitions. `data` shows them, flat as `[rows * num_envs, ...]`."""

    table: packing.Packed  # a transition's fields lie side by side, so storing it is one write
    stores: dict[int, jax.Array]  # the frames of an observation's large leaves, by their numbers
    trails: dict[int, frames.Trail]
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
        stored = _with_frames(self, _read(self, None))
        return map_observations(lambda _, __, x: x.reshape(len(x), -1), stored, self.spec)

    @property
    def oldest(self) -> jax.Array:
        """The first row that holds real transitions."""
        return (self.cursor - self.filled) % self.rows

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
    share_frames: bool = False,
) -> Ring:
    """An empty ring for `capacity` transitions, rounded up to a multiple of `num_envs`.

    Observations keep the dtype of their space, and `bool` takes one bit. To store `extras`, give
    an example for one step of all environments, as `act` returns it. Likewise for `memory`.

    Set `share_frames` if the steps that you add follow each other, as they do in `train`. Then
    large observations, and each of a `Box`'s `frames`, are stored once. Samples are exact either
    way, but such a ring holds fewer steps where they do not follow, or where episodes are short.
    """
    num_envs = checked_number("num_envs", num_envs, int, low=1)
    rows = math.ceil(checked_number("capacity", capacity, int, low=1) / num_envs)
    spaces = jax.tree.leaves(spec.obs) if checked_flag("share_frames", share_frames) else []
    slots = {i: n for i, x in enumerate(spaces) if (n := frames.slot_count(x, rows, num_envs))}
    step = jax.eval_shape(lambda: encoded(blank(spec, num_envs), spec, slots))
    leaves = jax.tree.leaves(step.obs)
    stores = {i: jnp.zeros((n, leaves[i].shape[2]), leaves[i].dtype) for i, n in slots.items()}
    trails = {i: frames.init(leaves[i], rows) for i in slots}

    example = map_observations(
        lambda i, _, x: trails[i].last_slots if i in slots else x, step, spec
    )
    example = jax.eval_shape(lambda x: x, example.replace(extras=extras, memory=memory))
    shapes, structure = jax.tree.flatten(example)
    fields = structure, tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in shapes)
    row = jax.eval_shape(packing.pack, fields[1])
    table = jax.tree.map(lambda x: jnp.zeros((rows * num_envs, *x.shape), x.dtype), row)
    prioritized = checked_flag("prioritized", prioritized)
    priorities = (sum_tree.init(rows * num_envs), jnp.float32(1)) if prioritized else (None, None)
    counters = jnp.int32(0), jnp.int32(0)
    return Ring(table, stores, trails, *counters, *priorities, spec, rows, num_envs, fields)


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

    before, index = ring.trails, _positions(ring, ring.cursor)
    ring, step = _with_slots(ring, encoded(step, ring.spec, ring.stores))
    ring = _written(
        ring, index, jax.tree.map(lambda kind, x: jnp.asarray(x, kind.dtype), like, step)
    )
    if ring.priorities is not None:
        ring = ring.replace(priorities=sum_tree.assign(ring.priorities, index, ring.max_priority))
    ring = ring.replace(
        cursor=(ring.cursor + 1) % ring.rows, filled=jnp.minimum(ring.filled + 1, ring.rows)
    )
    return _without_overwritten(ring, before) if before else ring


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
    index = jax.random.randint(key, (batch_size,), 0, ring.size)
    if ring.stores:  # any other ring is full, or starts at its first row
        index = (index + ring.oldest * ring.num_envs) % (ring.rows * ring.num_envs)
    return take(ring, index, n_step, gamma)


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
    if ring.stores:  # a row may have gone since it was drawn
        where &= (index // ring.num_envs - ring.oldest) % ring.rows < ring.filled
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
    return decoded(_with_frames(ring, batch), ring.spec)


def cut(ring: Ring) -> Ring:
    """Mark the newest row as truncated, since the next will not continue its episodes."""
    index = _positions(ring, (ring.cursor - 1) % ring.rows)
    row = packing.unpack(ring.table, jax.tree.unflatten(*ring.fields), index)
    return _written(ring, index, row.replace(truncated=jnp.ones_like(row.truncated)))


def _refuse_empty(ring: Ring) -> None:
    if not is_traced(ring.filled) and int(ring.filled) == 0:
        raise InputError("The replay ring is empty. Add transitions before sampling.")


def _tree(ring: Ring) -> sum_tree.Tree:
    if ring.priorities is None:
        raise InputError("This ring has no priorities. Make it with replay.init(prioritized=True).")
    return ring.priorities


def _positions(ring: Ring, rows: jax.Array) -> jax.Array:
    return (rows[..., None] * ring.num_envs + jnp.arange(ring.num_envs)).ravel()


def _written(ring: Ring, index: jax.Array, row: Transition) -> Ring:
    new = packing.pack(row, axes=1)
    return ring.replace(table={name: put_run(ring.table[name], index, new[name]) for name in new})


def _read(ring: Ring, index: Any) -> Transition:
    batch = packing.unpack(ring.table, jax.tree.unflatten(*ring.fields), index)
    is_index = isinstance(ring.spec.action, Discrete)
    return batch.replace(action=jnp.int32(batch.action)) if is_index else batch


def _with_slots(ring: Ring, step: Transition) -> tuple[Ring, Transition]:
    """The ring with a step's frames in it, and the step with their slots in their place."""
    (obs, structure), next_obs = jax.tree.flatten(step.obs), jax.tree.leaves(step.next_obs)
    stores, trails = dict(ring.stores), dict(ring.trails)
    for i in stores:
        stores[i], trails[i], slots = frames.write(
            stores[i], trails[i], ring.cursor, obs[i], next_obs[i]
        )
        obs[i], next_obs[i] = jnp.split(slots, 2, 1)
    step = step.replace(
        obs=jax.tree.unflatten(structure, obs), next_obs=jax.tree.unflatten(structure, next_obs)
    )
    return ring.replace(stores=stores, trails=trails), step


def _with_frames(ring: Ring, batch: Transition) -> Transition:
    def read(leaf: int, _: Any, x: jax.Array) -> jax.Array:
        return ring.stores[leaf].at[x].get(mode="promise_in_bounds") if leaf in ring.stores else x

    return map_observations(read, batch, ring.spec)


def _without_overwritten(ring: Ring, before: dict[int, frames.Trail]) -> Ring:
    """Drop the oldest rows, if the newest has taken any of their frames' slots."""
    order = jnp.arange(min(ring.rows, max(map(frames.reach, before.values()))))
    rows = (ring.oldest + order) % ring.rows
    each = [frames.overwritten(x, before[i], ring.trails[i], rows) for i, x in ring.stores.items()]
    is_lost = jnp.stack(each).any(0) & (order < ring.filled - 1)
    if ring.priorities is not None:
        index = _positions(ring, rows)
        kept = jnp.where(is_lost.repeat(ring.num_envs), 0, ring.priorities[-1][index])
        ring = ring.replace(priorities=sum_tree.assign(ring.priorities, index, kept))
    return ring.replace(filled=ring.filled - is_lost.sum())
