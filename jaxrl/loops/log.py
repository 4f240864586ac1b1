"""Metrics summed on the device into a fixed number of points, however long the run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.loops.carry import OWN_COLUMNS, Carry, Report, episode_sums
from jaxrl.xla.in_place import put

COUNTERS = ("step", "episodes", "updates")
SAMPLES = " samples"  # ends the name of a count, for a metric that not every update has
FEW_POINTS = 256  # comparing with so many is quicker than bisecting them


class Log(struct.PyTreeNode):
    """Point i covers the iterations that start before step `ends[i]` and in no earlier point."""

    ends: jax.Array
    counters: jax.Array  # [points, 3], after the point's last iteration; 0 if it has none
    sums: jax.Array  # [points, 2, columns]: each sum, and its rounding error
    names: tuple[str, ...] = struct.field(pytree_node=False)  # of the algorithm's metrics
    info: tuple[str, ...] = struct.field(pytree_node=False)  # of the environment's


def begin(
    carry: Carry, ends: Any, names: tuple[str, ...], info: tuple[str, ...]
) -> tuple[Carry, Log]:
    """An empty log for the algorithm's metrics `names`, and the carry whose sums it took over."""
    counters = jnp.zeros((len(ends), 3), jnp.int32).at[0].set(_counters(carry))
    sums = jnp.zeros((len(ends), 2, 4 + len(info) + len(names)))
    sums = sums.at[0, 0, : len(carry.unlogged)].set(carry.unlogged)
    info = tuple(f"info/{name}" if name in {*OWN_COLUMNS, *names} else name for name in info)
    return carry.replace(unlogged=jnp.zeros_like(carry.unlogged)), Log(
        jnp.asarray(ends), counters, sums, names, info
    )


def add(log: Log, steps: jax.Array, totals: jax.Array, reports: Report, real: Any) -> Log:
    """Log stacked reports in turn where they are `real`, given the counters after each."""
    counters = jnp.c_[steps, totals]  # `steps` came apart, as the runs of a `vmap` may share it
    method = "compare_all" if len(log.ends) <= FEW_POINTS else "scan_unrolled"
    points = jnp.searchsorted(log.ends[:-1], steps - reports.steps, "right", method=method)
    metrics = [jnp.float32(reports.updates), *(reports.metrics[name] for name in log.names)]
    rows = jnp.concatenate([jax.vmap(episode_sums)(reports.episodes), jnp.stack(metrics, 1)], 1)

    if len(rows) == 1:  # slices, which a CPU's joined kernels can hold, and gathers they cannot
        sums = _added(jax.lax.dynamic_index_in_dim(log.sums, points[0]), rows[0])
        return log.replace(
            counters=jax.lax.dynamic_update_index_in_dim(log.counters, counters, points[0], 0),
            sums=jax.lax.dynamic_update_index_in_dim(log.sums, sums, points[0], 0),
        )
    # Each report has a copy of its point, and all copies of one point get the same additions.
    latest, sums = log.counters[points], log.sums[points]
    for point, after, row, counts in zip(points, counters, rows, real, strict=True):
        here = (counts & (points == point))[:, None]
        latest, sums = (
            jnp.where(here, after, latest),
            jnp.where(here[:, None], _added(sums, row), sums),
        )
    return log.replace(counters=put(log.counters, points, latest), sums=put(log.sums, points, sums))


def _added(sums: jax.Array, row: jax.Array) -> jax.Array:
    """Kahan's summation: a plain float32 sum of a million terms can be off by a percent."""
    total, error = sums[:, 0], sums[:, 1]
    new_total = total + (row - error)
    return jnp.stack([new_total, (new_total - total) - (row - error)], 1)


def totals(log: Log) -> dict[str, Any]:
    """Each point's sums, by name."""
    names = "episodes", "train_return", "episode_length", *log.info, "updates", *log.names
    return {name: log.sums[..., 0, column] for column, name in enumerate(names)}


def means(log: Log) -> dict[str, Any]:
    """Each point's counters and means, on the host or the device. A mean of nothing is NaN."""
    xp: Any = np if isinstance(log.sums, np.ndarray) else jnp
    total = totals(log)

    def mean(total: Any, count: Any) -> Any:
        return xp.where(count > 0, total / xp.maximum(count, 1), xp.nan)

    return {
        **dict(zip(COUNTERS, xp.moveaxis(log.counters, -1, 0), strict=True)),
        "train_return": mean(total["train_return"], total["episodes"]),
        "episode_length": mean(total["episode_length"], total["episodes"]),
        **{name: mean(total[name], total["episodes"]) for name in log.info},
        **{
            name: mean(total[name], total.get(name + SAMPLES, total["updates"]))
            for name in log.names
            if not name.endswith(SAMPLES)
        },
    }


def _counters(carry: Carry) -> jax.Array:
    return jnp.stack([getattr(carry, name) for name in COUNTERS])
