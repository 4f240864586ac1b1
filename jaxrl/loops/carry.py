"""What the loops share: the carry between iterations, and the report of one iteration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.algorithms.parts.contract import Algorithm
from jaxrl.core.environment import Environment, Envs, Episodes
from jaxrl.core.spaces import PyTree
from jaxrl.core.transition import Transition
from jaxrl.xla.spreading import gathered

# The independent random streams of a run.
AGENT, RESET, START, ITERATIONS, EVALUATION, ACTIONS, RESCORING = range(7)
# Of the logged columns, which an algorithm's metric must not overwrite.
OWN_COLUMNS = {
    *("run", "step", "episodes", "updates", "train_return", "idle_share"),
    *("episode_length", "episode_lengths", "episode_returns"),
    *("eval_return", "eval_capped", "eval_discounted", "eval_predicted"),
}


class Setup(struct.PyTreeNode):
    """What a run trains, on what. Its leaves are the numbers that a sweep can vary.

    Attributes:
        horizon: For the episode loop, the steps that a batch has room for.
        log_episodes: How many of the first episodes are recorded one by one.
    """

    task: Environment
    config: Any
    algorithm: Algorithm = struct.field(pytree_node=False)
    loop: "Loop" = struct.field(pytree_node=False)
    horizon: int = struct.field(pytree_node=False)
    log_episodes: int = struct.field(pytree_node=False)

    @property
    def pace(self) -> "Pace":
        """The steps and updates in an iteration, and the steps before the first."""
        return self.loop.pace(self)

    def iterations(self, steps: Any) -> Any:
        """How many iterations it takes to reach `steps`, or the fewest if the pace varies."""
        return -((self.pace.warm_up - steps) // self.pace.steps)


class Carry(struct.PyTreeNode):
    """Everything that a run's future depends on.

    Attributes:
        state: The algorithm's train state.
        memory: What the loop keeps between iterations, such as the replay ring.
        key: Never changes. Each iteration derives its own, so chunking cannot change a run.
        unlogged: The warm-up's episode sums, until a logged point takes them.
        history: The return and length of each of the first episodes, or None.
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
    history: jax.Array | None


class Report(NamedTuple):
    """One iteration's work. `metrics` holds sums over its updates."""

    steps: Any
    episodes: Episodes
    updates: Any
    metrics: dict[str, jax.Array]


class Pace(NamedTuple):
    """How a loop spends environment steps."""

    steps: int  # in each iteration
    updates: float  # calls of `update` in each iteration
    warm_up: int = 0  # steps before the first iteration
    varies: bool = False  # then `steps` is only the most


class Loop(NamedTuple):
    """A way to interleave acting and learning.

    Attributes:
        pace: `setup -> Pace`.
        start: `(key, carry, setup) -> carry`, ready for its first iteration.
        iterate: The same arguments, to `(carry, Report)`.
        restart: Like `start`, for a run under way whose episodes have all been replaced.
    """

    pace: Callable[..., Pace]
    start: Callable[..., Carry]
    iterate: Callable[..., tuple[Carry, Report]]
    restart: Callable[..., Carry]


def stream(key: jax.Array, purpose: int, index: Any = 0) -> jax.Array:
    """The key for one use in a run, which no other use can change."""
    return jax.random.fold_in(jax.random.fold_in(key, purpose), index)


def learn(key: jax.Array, carry: Carry, batch: Transition, setup: Setup) -> tuple[Any, ...]:
    """Call `update`. Returns the state, the updates made, their scalar metrics' sums, and all."""
    state = carry.state
    new_state, metrics = setup.algorithm.update(key, state, batch, setup.config)
    counted = setup.algorithm.count_updates
    made = counted(new_state) - counted(state) if counted else setup.config.updates_per_call
    named = metrics if isinstance(metrics, dict) else metrics._asdict()
    scheduled = setup.algorithm.schedules(setup.task.spec, setup.config, carry.step)
    sums = {
        f"metric_{name}" if name in OWN_COLUMNS else name: made * jnp.float32(x)
        for name, x in (scheduled | named).items()
        if x is not None and jnp.ndim(x) == 0
    }
    return gathered(new_state), made, sums, named


def episode_sums(episodes: Episodes) -> jax.Array:
    """How many episodes ended, their total return and the totals of their lengths and `info`."""
    columns = jnp.stack([jnp.ones(episodes.ended.shape), episodes.returns, episodes.lengths], -1)
    if episodes.info is not None:
        columns = jnp.concatenate([columns, episodes.info], -1)
    return jnp.where(episodes.ended[..., None], columns, 0).reshape(-1, columns.shape[-1]).sum(0)


def count(carry: Carry, reports: Report, real: Any) -> tuple[Carry, jax.Array]:
    """Count the episodes and updates of stacked reports, where they are `real`.

    Also returns those two counters as they stood after each report.
    """
    ended, returns, lengths = (x.reshape(len(real), -1) for x in reports.episodes[:3])
    ended &= real[:, None]
    history = carry.history
    if history is not None:
        ranks = jax.lax.associative_scan(jnp.add, jnp.int32(ended.ravel()))  # `cumsum` crashes XLA
        rows = jnp.where(ended.ravel(), carry.episodes + ranks - 1, len(history))
        history = history.at[rows].set(jnp.c_[returns.ravel(), lengths.ravel()], mode="drop")
    added = jnp.stack([ended.sum(1), real * reports.updates], 1)
    upto = np.tri(len(real), dtype=np.int32)[..., None]
    totals = jnp.stack([carry.episodes, carry.updates]) + (upto * added).sum(1)
    return carry.replace(history=history, episodes=totals[-1, 0], updates=totals[-1, 1]), totals
