"""Metrics summed on the device into a fixed number of points, however long the run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.loops.carry import Carry, Report, episode_sums
from jaxrl.xla.in_place import put_unread

COUNTERS = ("step", "episodes", "updates")
FEW_POINTS = 256  # comparing with so many is quicker than bisecting them


class Log(struct.PyTreeNode):
    """Point i covers the iterations that start before step `ends[i]` and in no earlier point."""

    ends: jax.Array
    counters: jax.Array  # [points, 3], after the point's last iteration; 0 if it has none
    sums: jax.Array  # [points, 2, columns]: each sum, and its rounding error
    names: tuple[str, ...] = struct.field(pytree_node=False)


def begin(carry: Carry, ends: Any, names: tuple[str, ...]) -> tuple[Carry, Log]:
    """An empty log for the algorithm's metrics `names`, and the carry whose sums it took over."""
    counters = jnp.zeros((len(ends), 3), jnp.int32).at[0].set(_counters(carry))
    sums = jnp.zeros((len(ends), 2, 4 + len(names))).at[0, 0, :3].set(carry.unlogged)
    return carry.replace(unlogged=jnp.zeros(3)), Log(jnp.asarray(ends), counters, sums, names)


def add(log: Log, counters: jax.Array, reports: Report, real: Any) -> Log:
    """Log stacked reports in turn where they are `real`, given the `COUNTERS` after each."""
    method = "compare_all" if len(log.ends) <= FEW_POINTS else "scan_unrolled"
    points = jnp.searchsorted(log.ends[:-1], counters[:, 0] - reports.steps, "right", method=method)
    metrics = [jnp.float32(reports.updates), *(reports.metrics[name] for name in log.names)]
    rows = jnp.concatenate([jax.vmap(episode_sums)(reports.episodes), jnp.stack(metrics, 1)], 1)

    # Each report has a copy of its point, and all copies of one point get the same additions.
    latest, (total, error) = log.counters[points], jnp.unstack(log.sums[points], axis=1)
    for point, after, row, counts in zip(points, counters, rows, real, strict=True):
        # Kahan's summation: a plain float32 sum of a million terms can be off by a percent.
        new_total, here = total + (row - error), (counts & (points == point))[:, None]
        error = jnp.where(here, (new_total - total) - (row - error), error)
        total, latest = jnp.where(here, new_total, total), jnp.where(here, after, latest)
    return log.replace(
        counters=put_unread(log.counters, points, latest),
        sums=put_unread(log.sums, points, jnp.stack([total, error], 1)),
    )


def means(log: Log) -> dict[str, Any]:
    """Each point's counters and means, on the host or the device. A mean of nothing is NaN."""
    xp: Any = np if isinstance(log.sums, np.ndarray) else jnp
    episodes, returns, lengths, updates, *metrics = xp.moveaxis(log.sums[..., 0, :], -1, 0)

    def mean(total: Any, count: Any) -> Any:
        return xp.where(count > 0, total / xp.maximum(count, 1), xp.nan)

    return {
        **dict(zip(COUNTERS, xp.moveaxis(log.counters, -1, 0), strict=True)),
        "train_return": mean(returns, episodes),
        "episode_length": mean(lengths, episodes),
        **{name: mean(total, updates) for name, total in zip(log.names, metrics, strict=True)},
    }


def _counters(carry: Carry) -> jax.Array:
    return jnp.stack([getattr(carry, name) for name in COUNTERS])
