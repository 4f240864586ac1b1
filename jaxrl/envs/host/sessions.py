"""The open batches of one task, under numbers that a compiled loop can carry."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrl.envs.host.simulators import Maker, Outcome
from jaxrl.envs.host.workers import Local, Remote

SMALLEST_SHARE = 4  # environments that are worth the trip to another process
MOST_SHARES = 8  # one thread serves them all in turn
CLOSED = "These environments are closed, or another run has taken them. Start again from init."


class Session:
    """Within `kept`, workers are reused, and an error waits for the loop to return."""

    def __init__(self, maker: Maker, can_split: bool) -> None:
        self.error: BaseException | None = None
        self._maker, self._can_split = maker, can_split
        self._open: dict[int, list[tuple[Any, slice]]] = {}
        self._idle: list[Remote] = []
        self._handles, self._lock = itertools.cycle(range(1, 2**24)), threading.Condition()
        self._users, self._busy, self._runs, self._cores = 0, 0, 1, 1

    @contextlib.contextmanager
    def kept(self, runs: int, cores: int) -> Iterator[None]:
        """While `runs` share `cores`. Afterwards all is closed, and any error is raised."""
        with self._lock:
            self._users, self._runs, self._cores = self._users + 1, runs, cores
        try:
            yield
            if self.error is not None:
                raise self.error
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._close_all()

    def guarded(
        self, work: Callable[[Any], Any], instead: Callable[[], Any]
    ) -> Callable[[Any], Any]:
        """`work` as a callback. An error that passed through XLA would cost a run its arrays."""

        def callback(argument: Any) -> Any:
            try:
                with self._working():
                    return work(argument) if self.error is None else instead()
            except BaseException as error:
                with self._lock:
                    if not self._users:
                        self._close_all()
                        raise
                    self.error = self.error or error
                return instead()

        return callback

    def open(self, seeds: np.ndarray, logged: tuple[str, ...]) -> tuple[int, Outcome]:
        """A new batch's handle and first observations. How it is split cannot change them."""
        most = min(self._cores // self._runs, len(seeds) // SMALLEST_SHARE, MOST_SHARES)
        count = max(1, most) if self._can_split else 1
        edges = [len(seeds) * i // count for i in range(count + 1)]
        with self._lock:
            if self._maker.is_lent:  # the one object cannot be in two batches
                self._open.clear()
            shares = self._open[handle := next(self._handles)] = []
            for rows in itertools.starmap(slice, itertools.pairwise(edges)):
                is_local = self._runs == 1 and not shares
                shares.append((Local() if is_local else self._remote(), rows))
        _each(shares, "open", lambda rows: (self._maker, rows.stop - rows.start, logged))
        return handle, _joined(_each(shares, "reset", lambda rows: (seeds[rows],)))

    def step(self, handle: int, actions: np.ndarray) -> Outcome:
        return _joined(_each(self._shares(handle), "step", lambda rows: (actions[rows],)))

    def close(self, handle: int) -> None:
        shares = self._shares(handle)
        _each(shares, "close", lambda rows: ())
        with self._lock:
            del self._open[handle]
            self._idle += [worker for worker, _ in shares if isinstance(worker, Remote)]

    def first_env(self, handle: int) -> Any:
        """Of a lone run's batch."""
        return self._shares(handle)[0][0].simulator.envs[0]

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            self._busy += 1
        try:
            yield
        finally:
            with self._lock:
                self._busy -= 1
                self._lock.notify_all()

    def _close_all(self) -> None:
        """Once no step is under way, as one can be after Ctrl-C."""
        self.error = RuntimeError(CLOSED)
        self._lock.wait_for(lambda: not self._busy)
        workers = [worker for shares in self._open.values() for worker, _ in shares] + self._idle
        self._open, self._idle, self.error, self._runs, self._cores = {}, [], None, 1, 1
        with contextlib.ExitStack() as stack:
            for worker in workers:
                stack.callback(worker.stop)

    def _remote(self) -> Remote:
        return self._idle.pop() if self._idle else Remote()

    def _shares(self, handle: int) -> list[tuple[Any, slice]]:
        if handle not in self._open:
            raise RuntimeError(CLOSED)
        return self._open[handle]


def _each(shares: list[tuple[Any, slice]], method: str, arguments: Any) -> list[Any]:
    for worker, rows in shares:
        worker.ask(method, *arguments(rows))
    return [worker.answer() for worker, _ in shares]  # a local one works while the others do


def _joined(outcomes: list[Outcome]) -> Outcome:
    if len(outcomes) == 1:
        return outcomes[0]
    numbers, obs = zip(*outcomes, strict=True)
    return Outcome(np.concatenate(numbers), [*map(np.concatenate, zip(*obs, strict=True))])
