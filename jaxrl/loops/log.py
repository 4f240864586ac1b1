"""Metrics summed on the device into a fixed number of points, however long the run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.loops.carry import Carry, Report, episode_sums

COUNTERS = ("step", "episodes", "updates")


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


def add(log: Log, carry: Carry, report: Report) -> Log:
    """Log an iteration, which `carry` has already counted."""
    point = jnp.sum(log.ends[:-1] <= carry.step - report.steps)
    metrics = jnp.stack([jnp.float32(report.updates), *(report.metrics[n] for n in log.names)])
    row = jnp.concatenate([episode_sums(report.episodes), metrics])
    # Kahan's summation: a plain float32 sum of a million terms can be off by a percent.
    total, error = jax.lax.dynamic_index_in_dim(log.sums, point, keepdims=False)
    new_total = total + (row - error)
    compensated = jnp.stack([new_total, (new_total - total) - (row - error)])
    return log.replace(
        counters=jax.lax.dynamic_update_index_in_dim(log.counters, _counters(carry), point, 0),
        sums=jax.lax.dynamic_update_index_in_dim(log.sums, compensated, point, 0),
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
