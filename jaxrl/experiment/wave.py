"""Runs that advance together, chunk by chunk, and what the host knows about them."""

import dataclasses
import functools
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.blocks.settings import MAX_COUNT
from jaxrl.experiment import programs
from jaxrl.experiment.placement import Placement, on_cpu
from jaxrl.experiment.plan import Member, Plan
from jaxrl.experiment.programs import Programs
from jaxrl.loops.carry import Carry
from jaxrl.loops.log import Log

Scores = dict[int, dict[str, np.ndarray]]  # by the step of the evaluation; a value for each run


class Snapshot(NamedTuple):
    """A wave on the host. Arrays have a leading axis of runs, and keys are their raw data."""

    reached: int  # every run has taken this many steps
    carry: Carry
    log: Log
    scores: Scores


@dataclasses.dataclass
class _Batch:
    programs: Programs
    setups: Any
    carry: Any = None
    log: Any = None


class Wave:
    """The batches of one wave on their devices."""

    def __init__(
        self,
        plan: Plan,
        members: list[Member],
        placement: Placement,
        pool: Executor,
        restored: Snapshot | None,
    ) -> None:
        self.members, self._options, self._pool = members, plan.options, pool
        setup = plan.setups[members[0].setting]
        self.ends, evaluated = plan.points(setup)
        self._evaluations, self._pace = self.ends[evaluated].tolist(), setup.pace
        self.reached = restored.reached if restored else setup.pace.warm_up
        # Extending a run drops its old final evaluation, as the longer run would never have had it.
        kept = restored.scores if restored else {}
        self.scores: Scores = {step: kept[step] for step in self._evaluations if step in kept}

        shape = plan.shape(setup)
        ends = np.pad(self.ends, (0, shape.points - len(self.ends)), "edge")
        setups = programs.stacked([plan.setups[member.setting] for member in members])
        seeds = np.array([member.seed for member in members], np.uint32)

        def load(index: int) -> _Batch:
            first, stop = index * placement.width, (index + 1) * placement.width
            rows: Any = slice(first, stop)  # a view, since a restored wave may fill the host
            if stop > len(members):  # the last batch is filled up with copies of the last run
                rows = np.minimum(np.arange(first, stop), len(members) - 1)
            slot = index % len(placement.devices)

            def put(tree: Any) -> Any:
                return jax.device_put(
                    jax.tree.map(lambda x: x[rows], tree), placement.devices[slot]
                )

            batch = _Batch(placement.programs[slot], put(setups))
            if restored:
                carry = jax.tree.map(
                    with_keys, programs.layout(setup, shape)[0], put(restored.carry)
                )
                batch.carry, batch.log = carry, put(log)
            else:
                batch.carry, batch.log = batch.programs.start(batch.setups, put(seeds), ends)
            jax.block_until_ready(batch.log)
            return batch

        log = _lengthened(restored.log, ends) if restored else None
        self._batches = list(pool.map(load, range(-(-len(members) // placement.width))))

    @property
    def finished(self) -> bool:
        """Whether every run has taken all its steps, and had its evaluations."""
        return self.reached >= self._options.steps and len(self.scores) == len(self._evaluations)

    def advance(self, steps: int) -> None:
        """Take about `steps` more steps in each run, but stop to make an evaluation."""
        due = self._evaluations[len(self.scores) : len(self.scores) + 1]
        stop = min([self.reached + steps, self._options.steps, *due])

        def train(batch: _Batch) -> Any:
            span = np.int32(self.reached), np.int32(stop)
            batch.carry, batch.log = batch.programs.advance(
                batch.setups, batch.carry, batch.log, *span
            )
            jax.block_until_ready(batch.log.sums)
            if stop in due:
                cap = np.int32(self._options.eval_max_steps)
                return jax.device_get(batch.programs.score(batch.setups, batch.carry, cap))
            return None

        scores = list(self._pool.map(train, self._batches))
        self.reached = stop
        if stop in due:
            self.scores[stop] = self._joined(scores)

    def recent(self, since: int) -> tuple[Log, Scores]:
        """The part of the log and the scores that steps after `since` can have changed."""
        span = since - self._pace.steps, self.reached + self._pace.steps
        first, last = np.searchsorted(self.ends, np.clip(span, 0, MAX_COUNT).astype("i4"), "right")
        window = slice(max(first - 1, 0), last + 1)
        scores = {x: self.scores[x] for x in self.ends[window].tolist() if x in self.scores}
        logs = (jax.tree.map(lambda x: np.asarray(x)[:, window], x.log) for x in self._batches)
        return self._joined(list(logs)), scores

    def snapshot(self, whole: bool) -> Snapshot:
        """A copy on the host. Only a `whole` one has the replay and environments to resume from."""
        left_out = {} if whole else {"memory": None, "envs": None}
        carry, log = self._joined([(x.carry.replace(**left_out), x.log) for x in self._batches])
        return Snapshot(self.reached, carry, log, dict(self.scores))

    def _joined(self, batches: list[Any]) -> Any:
        return jax.tree.map(functools.partial(_on_host, len(self.members)), *batches)


def _on_host(runs: int, *batches: Any) -> np.ndarray:
    """The batches' first `runs` rows, with no second copy of them all on the way."""
    if len(batches) == 1 and not on_cpu():  # a CPU's arrays are views, which training overwrites
        return _without_keys(batches[0])[:runs]
    kind, width = (
        jax.random.key_data(batches[0]) if is_key(batches[0]) else batches[0],
        len(batches[0]),
    )
    whole = np.empty((runs, *kind.shape[1:]), kind.dtype)
    for first, batch in zip(range(0, runs, width), batches, strict=True):
        whole[first : first + width] = _without_keys(batch)[: runs - first]
    return whole


def is_key(x: Any) -> bool:
    """Whether an array, or its shape, holds typed random keys, which NumPy cannot."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _without_keys(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not on_cpu():
        x = jax.device_put(
            x, may_alias=True
        )  # an array keeps its host copy for as long as it lives
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def with_keys(like: Any, x: jax.Array) -> jax.Array:
    """`x`, as typed random keys again if `like` says that it held them."""
    return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x


def _lengthened(log: Log, ends: np.ndarray) -> Log:
    """A restored log with the points of a run that may have been extended."""

    def pad(x: Any) -> Any:
        x = x[:, : len(ends)]  # an extension that was called off had more
        return np.pad(x, [(0, len(ends) - x.shape[1]) if i == 1 else (0, 0) for i in range(x.ndim)])

    ends_of_each = np.broadcast_to(ends, (len(log.sums), len(ends)))
    return log.replace(ends=ends_of_each, counters=pad(log.counters), sums=pad(log.sums))
