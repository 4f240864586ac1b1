"""What the loops share: the carry between iterations, and the report of one iteration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.blocks.spaces import PyTree
from jaxrl.envs.task import Envs, Episodes


class Carry(struct.PyTreeNode):
    """Everything that a run's future depends on.

    Attributes:
        state: The algorithm's train state.
        memory: What the loop keeps between iterations, such as the replay ring.
        key: Never changes. Each iteration derives its own, so chunking cannot change a run.
        unlogged: The warm-up's episode sums, until a logged point takes them.
    """

    state: Any
    envs: Envs
    memory: PyTree
    key: jax.Array
    iteration: jax.Array
    step: jax.Array
    episodes: jax.Array
    updates: jax.Array
    unlogged: jax.Array


class Report(NamedTuple):
    """One iteration's work. `metrics` holds sums over its updates."""

    steps: Any
    episodes: Episodes
    updates: Any
    metrics: dict[str, jax.Array]


class Pace(NamedTuple):
    """How a loop spends environment steps."""

    steps: int  # in each iteration
    updates: float  # in each iteration
    warm_up: int = 0  # steps before the first iteration


class Loop(NamedTuple):
    """A way to interleave acting and learning.

    Attributes:
        pace: `(task, config) -> Pace`.
        start: `(key, carry, algorithm, task, config) -> carry`, ready for its first iteration.
        iterate: The same arguments, to `(carry, Report)`.
    """

    pace: Callable[..., Pace]
    start: Callable[..., Carry]
    iterate: Callable[..., tuple[Carry, Report]]


def scalars(metrics: Any) -> dict[str, jax.Array]:
    """Those of an algorithm's metrics, a named tuple or a dict, that can be logged."""
    named = metrics if isinstance(metrics, dict) else metrics._asdict()
    return {name: jnp.float32(x) for name, x in named.items() if x is not None and jnp.ndim(x) == 0}


def episode_sums(episodes: Episodes) -> jax.Array:
    """How many episodes ended, their total return and their total length."""
    columns = jnp.stack([jnp.ones(episodes.ended.shape), episodes.returns, episodes.lengths], -1)
    return jnp.where(episodes.ended[..., None], columns, 0).reshape(-1, 3).sum(0)


def count(carry: Carry, report: Report) -> Carry:
    """Add a report to the run's counters."""
    return carry.replace(
        step=carry.step + report.steps,
        episodes=carry.episodes + report.episodes.ended.sum(),
        updates=carry.updates + report.updates,
    )


def repeat(body: Callable[[Any, jax.Array], Any], carry: Any, key: jax.Array, times: int) -> Any:
    """`lax.scan` over fresh keys. A single pass stays inline, where it can fuse with the rest."""
    if times > 1:
        return jax.lax.scan(body, carry, jax.random.split(key, times))
    carry, output = body(carry, key)
    return carry, jax.tree.map(lambda x: x[None], output)


@jax.custom_batching.custom_vmap
def anywhere(flags: jax.Array) -> jax.Array:
    """`flags.any()`, over the other runs of a `vmap` too.

    It suits a `while_loop` whose surplus passes change nothing. Given a condition that differs
    between runs, `vmap` would instead copy the loop's whole state on every pass.
    """
    return flags.any()


anywhere.def_vmap(lambda size, batched, flags: (anywhere(flags), False))
