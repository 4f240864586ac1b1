"""Runs that advance together, chunk by chunk, and what the host knows about them."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np

from jaxrl.core.settings import MAX_COUNT
from jaxrl.loops.carry import RESCORING, Carry, stream
from jaxrl.loops.log import Log
from jaxrl.runtime import meshes, programs
from jaxrl.runtime.keeping import offered
from jaxrl.runtime.placement import Placement, on_cpu
from jaxrl.runtime.plan import Member, Plan
from jaxrl.runtime.programs import Programs
from jaxrl.storage import checkpoints
from jaxrl.storage.snapshot import BEST, Kept, Scores, Snapshot, is_key, with_keys


@dataclasses.dataclass
class _Batch:
    programs: Programs
    runs: slice  # of the wave
    put: Callable[[Any], Any]  # from the wave's arrays to its own, on its device
    setups: Any
    carry: Any = None
    log: Any = None


class Wave:
    """The batches of one wave on their devices. Each holds a window of the log, the host all."""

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
        self._task, self.is_intact = setup.task, True  # which it is not within a chunk
        self.ends, evaluated = plan.points(setup)
        self._evaluations, self._pace = self.ends[evaluated].tolist(), setup.pace
        self.reached = restored.reached if restored else setup.pace.warm_up
        # Extending a run drops its old final evaluation, as the longer run would never have had it.
        kept = restored.scores if restored else {}
        self.scores: Scores = {step: kept[step] for step in self._evaluations if step in kept}
        self.kept = restored.kept if restored else Kept({}, {})

        shape = plan.shape(setup)
        carry_like, log_like = programs.layout(setup, shape)
        self._log = _host_log(log_like, len(members), self.ends, restored and restored.log)
        self._window = slice(0, 0 if restored else shape.points)
        self._points = shape.points
        setups = programs.stacked([plan.setups[member.setting] for member in members])
        seeds = np.array([member.seed for member in members], np.uint32)

        starts = None
        if plan.starts and not restored:
            each = (plan.starts[member.run % len(plan.starts)] for member in members)
            states = (checkpoints.fitted("start_from", one, carry_like.state) for one in each)
            starts = jax.tree.map(lambda *xs: np.concatenate(xs), *states)

        def load(index: int) -> _Batch:
            first, stop = index * placement.width, (index + 1) * placement.width
            rows: Any = slice(first, stop)  # a view, since a restored wave may fill the host
            if stop > len(members):  # the last batch is filled up with copies of the last run
                rows = np.minimum(np.arange(first, stop), len(members) - 1)
            slot = index % len(placement.devices)

            put = functools.partial(_put, rows, placement.devices[slot])
            batch = _Batch(placement.programs[slot], slice(first, stop), put, put(setups))
            if restored:
                batch.carry = jax.tree.map(with_keys, carry_like, put(restored.carry))
                self._reopen(batch)
            else:
                ends = _padded(self._log, self._window).ends[0]
                like = None if starts is None else carry_like.state
                arguments = put(seeds), jax.tree.map(with_keys, like, put(starts)), ends
                batch.carry, batch.log = batch.programs.start(batch.setups, *arguments)
                self._fetch_log(batch, slice(0, 1))
            jax.block_until_ready(batch.carry)
            return batch

        self._batches = list(pool.map(load, range(-(-len(members) // placement.width))))
        if (error := self._task.error()) is not None:
            raise error

    @property
    def finished(self) -> bool:
        """Whether every run has taken all its steps, and had its evaluations."""
        return self.reached >= self._options.steps and len(self.scores) == len(self._evaluations)

    def advance(self, steps: int) -> None:
        """Take about `steps` more steps in each run, but stop to make an evaluation.

        An environment's error is raised with the runs as they were, but for more real replay.
        """
        due = self._evaluations[len(self.scores) : len(self.scores) + 1]
        first = self._point_at(self.reached)
        window = None
        if first >= self._window.stop:
            self._window = slice(first, first + self._points)
            window = _padded(self._log, self._window)
        full = int(self.ends[self._window][-1])
        stop = min([self.reached + steps, full, *due])

        def train(batch: _Batch) -> Any:
            if window is not None:
                batch.log = batch.put(window)
            span = np.int32(self.reached), np.int32(stop)
            batch.carry, batch.log = batch.programs.advance(
                batch.setups, batch.carry, batch.log, *span
            )
            self._fetch_log(batch, slice(first, self._point_at(stop - 1) + 1))
            return self._score(batch, batch.carry) if stop in due else None

        undo, self.is_intact = self._undoing() if self._task.is_outside else None, False
        scores = list(self._pool.map(train, self._batches))
        self.reached = stop
        if stop in due:
            self.scores[stop] = self._joined(scores)
            self._keep(stop)
            if self._task.is_single and not self.finished:  # the evaluation has used them
                self._reopen(self._batches[0])
        self.is_intact = True
        if undo is not None and (error := self._task.error()) is not None:
            undo()
            raise error

    def recent(self, since: int) -> tuple[Log, Scores]:
        """The part of the log and the scores that steps after `since` can have changed."""
        span = since - self._pace.steps, self.reached + self._pace.steps
        first, last = np.searchsorted(self.ends, np.clip(span, 0, MAX_COUNT).astype("i4"), "right")
        window = slice(max(first - 1, 0), last + 1)
        scores = {x: self.scores[x] for x in self.ends[window].tolist() if x in self.scores}
        return jax.tree.map(lambda x: x[:, window].copy(), self._log), scores

    def snapshot(self, whole: bool) -> Snapshot:
        """A copy on the host. Only a `whole` one has the replay and environments to resume from."""
        left_out = {} if whole else {"memory": None, "envs": None}
        carry = self._joined([batch.carry.replace(**left_out) for batch in self._batches])
        return Snapshot(
            self.reached, carry, jax.tree.map(np.copy, self._log), dict(self.scores), self.kept
        )

    def _reopen(self, batch: _Batch) -> None:
        if batch.programs.reopen is not None:
            batch.carry = jax.block_until_ready(batch.programs.reopen(batch.setups, batch.carry))

    def _undoing(self) -> Callable[[], None]:
        """A way back to now. Replay is too large to copy, so it stays as it will be."""
        known = jax.tree.map(np.copy, self._log), self.reached, dict(self.scores), self.kept
        carries = [
            jax.device_put(x.carry.replace(memory=None), may_alias=False) for x in self._batches
        ]

        def undo() -> None:
            for batch, carry in zip(self._batches, carries, strict=True):
                batch.carry = carry.replace(memory=batch.carry.memory)
            self._log, self.reached, self.scores, self.kept = known

        return undo

    def _score(self, batch: _Batch, carry: Carry) -> Any:
        cap = np.int32(self._options.eval_max_steps)
        return jax.device_get(batch.programs.score(batch.setups, carry, cap))

    def _keep(self, step: int) -> None:
        if (which := self._options.keep_agents) == "last":
            return
        agents = self._joined([batch.carry.state for batch in self._batches])
        self.kept = offered(self.kept, which, step, agents, self.scores[step]["eval_return"])
        if which == BEST and self.finished:
            scores = self._joined(list(self._pool.map(self._score_best, self._batches)))
            self.kept = self.kept._replace(best=self.kept.best | scores)

    def _score_best(self, batch: _Batch) -> Any:
        """On new episodes, since those that chose an agent flatter it."""
        state, step = batch.put((self.kept.agents[BEST], np.int32(self.kept.best["kept_step"])))
        key = jax.vmap(stream, (0, None))(batch.carry.key, RESCORING)
        state = jax.tree.map(with_keys, batch.carry.state, state)
        return self._score(batch, batch.carry.replace(state=state, step=step, key=key))

    def _point_at(self, step: int) -> int:
        """The point of an iteration that starts at a step."""
        return int(np.searchsorted(self.ends[:-1], np.int32(step), "right"))

    def _fetch_log(self, batch: _Batch, points: slice) -> None:
        for name in ("counters", "sums"):
            target = getattr(self._log, name)[batch.runs, points]
            held = np.asarray(getattr(batch.log, name))[:, points.start - self._window.start :]
            target[:] = held[: len(target), : target.shape[1]]

    def _joined(self, batches: list[Any]) -> Any:
        return jax.tree.map(functools.partial(_on_host, len(self.members)), *batches)


def _put(rows: Any, device: Any, tree: Any) -> Any:
    return meshes.put(device, jax.tree.map(lambda x: x[rows], tree))


def _on_host(runs: int, *batches: Any) -> np.ndarray:
    """The batches' first `runs` rows, with no second copy of them all on the way."""
    if len(batches) == 1 and not on_cpu():  # a CPU's arrays are views, which training overwrites
        return _without_keys(batches[0])[:runs]
    first, width = batches[0], len(batches[0])
    kind = jax.random.key_data(first) if is_key(first) else first
    whole = np.empty((runs, *kind.shape[1:]), kind.dtype)
    for row, batch in zip(range(0, runs, width), batches, strict=True):
        whole[row : row + width] = _without_keys(batch)[: runs - row]
    return whole


def _without_keys(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not on_cpu():
        # A second handle, since an array keeps its host copy for as long as it lives.
        x = jax.device_put(x, may_alias=True)
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def _host_log(like: Log, runs: int, ends: np.ndarray, restored: Log | None) -> Log:
    """A log of all points. A restored one may be of a shorter or a longer run."""
    log = jax.tree.map(lambda x: np.zeros((runs, len(ends), *x.shape[1:]), x.dtype), like)
    if restored:
        points = min(len(ends), restored.sums.shape[1])
        log.counters[:, :points] = restored.counters[:, :points]
        log.sums[:, :points] = restored.sums[:, :points]
    log.ends[:] = ends
    return log


def _padded(log: Log, window: slice) -> Log:
    """A window of a log. Points beyond the last lie out of any run's reach."""
    places = np.minimum(np.arange(window.start, window.stop), log.ends.shape[1] - 1)
    return jax.tree.map(lambda x: x[:, places], log)
