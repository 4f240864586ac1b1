"""Large observations, cut into frames that consecutive transitions share.

Frames lie in a ring of their own, and a transition holds their slots. A frame is shared only after
comparing it, so what is read is exactly what was added. A step within an episode adds one frame,
and an episode's start one or two more. When those outrun the spare slots, the oldest rows go early.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.spaces import Box, Space
from jaxrl.xla.products import stored

LARGE = 2**10  # bytes in an observation. Sharing smaller ones would cost more time than it is worth
SPARE = 0.1  # slots for the starts of episodes, for each transition


class Trail(NamedTuple):
    """What the writing of one observation's frames has left."""

    cursor: jax.Array  # the slot to write next
    last: jax.Array  # the newest row's `next_obs`, as `[num_envs, frames, size]`
    last_slots: jax.Array  # where that is, or -1
    oldest: jax.Array  # for each row, the first written slot that it needs


def slot_count(space: Space, rows: int, num_envs: int) -> int | None:
    """How many frames to keep for a ring, or None if its table had better hold them."""
    if not isinstance(space, Box):
        return None
    size = space.width / 8 if space.dtype == bool else space.width * space.dtype.itemsize
    most = 2 * space.frames  # that a step adds. A row needs those of `frames` rows before it.
    each = max(math.ceil(rows * (1 + SPARE)) + space.frames, (space.frames + 2) * most)
    return each * num_envs if size >= LARGE and each < rows * most else None


def init(example: jax.Array, rows: int) -> Trail:
    """The trail before any step like `example`, which is `[num_envs, frames, size]`."""
    nowhere = jnp.full(example.shape[:2], -1, jnp.int32)
    return Trail(jnp.int32(0), jnp.zeros_like(example), nowhere, jnp.zeros(rows, jnp.int32))


def split(space: Box, obs: jax.Array) -> jax.Array:
    """A batch of observations as `[batch, frames, size]`."""
    if not space.channels_first:
        obs = jnp.moveaxis(obs.reshape(len(obs), -1, space.frames, _depth(space)), 2, 1)
    return obs.reshape(len(obs), space.frames, -1)


def joined(space: Box, frames: jax.Array) -> jax.Array:
    """The inverse of `split`."""
    if not space.channels_first:
        frames = jnp.moveaxis(stored(frames).reshape(*frames.shape[:2], -1, _depth(space)), 1, 2)
    return frames.reshape(len(frames), *space.shape)


def write(
    store: jax.Array, trail: Trail, row: jax.Array, obs: jax.Array, next_obs: jax.Array
) -> tuple[jax.Array, Trail, jax.Array]:
    """Store a row's new frames. Also returns the slots of `obs` and then of `next_obs`."""
    envs, depth = obs.shape[:2]
    continues = (_same(obs, trail.last) & (trail.last_slots >= 0)).all(1, keepdims=True)
    is_padding = jnp.pad(_same(obs[:, 1:], obs[:, :-1]), ((0, 0), (1, 0)))
    is_moved = _same(next_obs[:, :-1], obs[:, 1:]).all(1, keepdims=True)
    is_kept = is_moved & (jnp.arange(depth) < depth - 1)
    is_new = jnp.concatenate([~continues & ~is_padding, ~is_kept], 1)

    # A frame that is not new counts as the new one before it, which is right for padding.
    counts = jax.lax.associative_scan(jnp.add, jnp.int32(is_new).ravel())
    latest = (trail.cursor + counts - 1).reshape(envs, -1) % len(store)
    first = jnp.where(continues, trail.last_slots, latest[:, :depth])
    second = jnp.where(is_kept, jnp.roll(first, -1, 1), latest[:, depth:])
    slots, cursor = jnp.concatenate([first, second], 1), (trail.cursor + counts[-1]) % len(store)

    frames = jnp.concatenate([obs, next_obs], 1)
    store = store.at[jnp.where(is_new, slots, len(store))].set(frames, mode="drop")
    oldest = (cursor + ((slots - cursor) % len(store)).min()) % len(store)
    return store, Trail(cursor, next_obs, second, trail.oldest.at[row].set(oldest)), slots


def overwritten(store: jax.Array, before: Trail, after: Trail, rows: jax.Array) -> jax.Array:
    """Which of these earlier rows lost a frame to the last `write`."""
    written = (after.cursor - before.cursor) % len(store)
    return (after.oldest[rows] - before.cursor) % len(store) < written


def reach(trail: Trail) -> int:
    """The most rows that one `write` can overwrite: it adds 2k rows' worth, and k rows share."""
    return 3 * trail.last.shape[1]


def _depth(space: Box) -> int:
    return space.shape[-1] // space.frames


def _same(one: jax.Array, other: jax.Array) -> jax.Array:
    """Frame by frame, and by their bits, so that NaN equals itself and -0 does not equal 0."""
    bits = f"uint{8 * one.dtype.itemsize}"
    one, other = (jax.lax.bitcast_convert_type(x, bits) for x in (one, other))
    return (one ^ other).max(-1, initial=0) == 0
