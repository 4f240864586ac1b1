"""The host loop: waves of runs, advanced in chunks, with progress and checkpoints between."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.waiting import waiting
from jaxrl.errors import TooLargeError
from jaxrl.loops.carry import Setup
from jaxrl.loops.log import totals
from jaxrl.runtime import placement, processes, programs
from jaxrl.runtime.placement import Placement
from jaxrl.runtime.plan import Member, Plan
from jaxrl.runtime.progress import Callback, Progress
from jaxrl.runtime.wave import Wave
from jaxrl.storage import checkpoints, folder, tables
from jaxrl.storage.snapshot import Snapshot
from jaxrl.storage.tables import Tables
from jaxrl.xla.control import BLOCK

CHUNK_SECONDS = 1.0  # long enough to hide the host's work, short enough to answer Ctrl-C
SPLIT_STEPS = 100_000  # in a shorter run, workers for its environments cost more than they gain
# A closed terminal or a scheduler sends the later ones. A program may have its own use for those.
STOPS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Outcome(NamedTuple):
    """What one wave produced. `agents` is their stacked arrays, or the checkpoint with them."""

    tables: Tables
    agents: Any
    reached: int
    compile_seconds: float
    run_seconds: float


def stored(path: Path, index: dict[str, Any]) -> Outcome:
    """The outcome that a checkpoint holds."""
    seconds = index["compile_seconds"], index["run_seconds"]
    return Outcome(checkpoints.read_tables(path), path, index["reached"], *seconds)


def _described(manifest: dict[str, Any], run: int) -> dict[str, Any]:
    experiment = {key: x for key, x in manifest["experiment"].items() if key != "sweep"}
    seeds, config = experiment.pop("seeds"), experiment.pop("config")
    seeds = range(seeds) if isinstance(seeds, int) else seeds
    setting, seed = divmod(run, len(seeds))
    return experiment | config | manifest["labels"][setting] | {"seed": seeds[seed]}


def _whole_blocks(steps: float, iteration: int) -> int:
    """A chunk's length. An accelerator waits for the host in what is left after whole blocks."""
    unit = iteration * (BLOCK if steps >= BLOCK * iteration else 1)
    return max(1, int(steps // unit)) * unit


class Execution:
    """Trains whatever is left of a plan, and records it in `out` if there is one."""

    def __init__(
        self, plan: Plan, manifest: dict[str, Any], out: Path | None, callbacks: Sequence[Callback]
    ) -> None:
        self.plan, self.manifest, self.out, self.callbacks = plan, manifest, out, callbacks
        workers = placement.cores() if plan.setups[0].task.is_outside else placement.workers()
        self.pool, self.writer = ThreadPoolExecutor(workers), ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        self.stop_signal: int | None = None
        self.recent: dict[int, Any] = {}  # by point, the last two's episodes and total return
        self.steps_done = self.steps_timed = 0
        self.steps_total = len(plan.members) * plan.options.steps
        self.seconds_timed, self.unbilled_compile_seconds = 0.0, 0.0

    def run(self) -> dict[int, Outcome]:
        """The outcomes of all waves, by their numbers, from every process."""
        outcomes: dict[int, Outcome] = {}
        try:
            with self._deferred_signals():
                for group in self.plan.groups():
                    outcomes |= self._run_group(group)
        finally:
            self.pool.shutdown(cancel_futures=True)
            self.writer.shutdown()
        return dict(sorted(outcomes.items()))

    def _run_group(self, group: list[Member]) -> dict[int, Outcome]:
        @functools.cache  # a group that an earlier process finished is never compiled
        def placed() -> Placement:
            with waiting("Compiling"):
                result = placement.place(self.plan, group, saves=self.out is not None)
            self.unbilled_compile_seconds += result.compile_seconds
            return result

        by_run, waves = {member.run: member for member in group}, self.manifest["waves"]
        if not any(runs[0] in by_run for runs in waves):
            size, runs = min(processes.on_each(lambda: placed().wave_runs)), list(by_run)
            waves += [runs[first : first + size] for first in range(0, len(runs), size)]
            if (out := self.out) is not None:
                processes.on_first(lambda: folder.write_manifest(out, self.manifest))

        planned = {
            n: [by_run[r] for r in runs] for n, runs in enumerate(waves) if runs[0] in by_run
        }
        shares = processes.on_each(lambda: self._run_own_waves(planned, placed))
        return {number: outcome for share in shares for number, outcome in share.items()}

    def _run_own_waves(
        self, waves: dict[int, list[Member]], placed: Callable[[], Placement]
    ) -> dict[int, Outcome]:
        steps, outcomes, left = self.plan.options.steps, {}, {}
        for number, members in waves.items():  # first the totals, so that progress is true
            if processes.owner(number) != jax.process_index():
                self.steps_total -= len(members) * steps
                continue
            saved = folder.last_good(self.out, number, steps) if self.out else None
            self.steps_done += len(members) * saved[1]["reached"] if saved else 0
            if saved and saved[1]["reached"] >= steps and saved[1].get("steps", steps) == steps:
                outcomes[number] = stored(*saved)
            else:
                left[number] = saved
        cores = placement.cores() if steps >= SPLIT_STEPS else 1
        for number, saved in left.items():
            members = waves[number]
            with self.plan.setups[members[0].setting].task.session(len(members), cores):
                outcomes[number] = self._run_wave(number, members, placed(), saved)
        began = time.perf_counter()
        self._await_write()
        for number in list(left)[-1:]:  # no other wave hides the last write
            seconds = outcomes[number].run_seconds + time.perf_counter() - began
            outcomes[number] = outcomes[number]._replace(run_seconds=seconds)
        return outcomes

    def _run_wave(
        self, number: int, members: list[Member], placed: Placement, saved: Any
    ) -> Outcome:
        options, setup = self.plan.options, self.plan.setups[members[0].setting]
        if len(members) > placed.most_runs:
            raise TooLargeError(
                f"This experiment trains {len(members):,} runs at once, and there is memory for "
                f"{int(placed.most_runs):,}."
            )
        began = last_save = time.perf_counter()
        before = saved[1] if saved else {"compile_seconds": 0, "run_seconds": 0, "reached": 0}
        compile_seconds = before["compile_seconds"] + self.unbilled_compile_seconds
        self.unbilled_compile_seconds = 0

        def seconds() -> dict[str, float]:
            run_seconds = before["run_seconds"] + time.perf_counter() - began
            return {"compile_seconds": compile_seconds, "run_seconds": run_seconds}

        wave = Wave(self.plan, members, placed, self.pool, saved and self._read(setup, *saved))
        self.recent = {}
        reported, chunk = before["reached"], setup.pace.steps
        while not wave.finished:
            chunk_began, start = time.perf_counter(), wave.reached
            with self._saving_on_error(number, wave, seconds):
                wave.advance(chunk)
            now = time.perf_counter()
            # Chunk length cannot change a run, so it is free to follow the clock.
            pace = (wave.reached - start) / (now - chunk_began)
            chunk = _whole_blocks(pace * CHUNK_SECONDS, setup.pace.steps)
            with self._saving_on_error(number, wave, seconds):
                self._report(wave, reported, now - began)
            reported = wave.reached
            if self.writing and self.writing.done():
                self._await_write()  # a full disk stops the run now, not at the next checkpoint
            due = self.stop_signal or now - last_save >= options.checkpoint_seconds
            if self.out and due and not wave.finished:
                self._save(number, wave, seconds())
                last_save = time.perf_counter()
                self._stop_if_asked()

        snapshot, result = self._save(number, wave, seconds())
        self._stop_if_asked()
        self.seconds_timed += time.perf_counter() - began
        agents: Any = checkpoints.agent_arrays(snapshot)
        if self.out and jax.process_count() > 1:  # every process can read them there
            agents = folder.checkpoint(self.out, number, wave.reached)
        return Outcome(result, agents, wave.reached, **seconds())

    @contextlib.contextmanager
    def _saving_on_error(
        self, number: int, wave: Wave, seconds: Callable[[], Any]
    ) -> Iterator[None]:
        """An environment's or a callback's error, or a closed pipe, must not cost the work."""
        try:
            yield
        except BaseException:
            if self.out and wave.is_intact:
                self._save(number, wave, seconds())
                self._await_write()
            raise

    def _read(self, setup: Setup, path: Path, index: dict[str, Any]) -> Snapshot:
        self._await_write()  # so that the host holds one wave at a time
        return checkpoints.read(path, index, *programs.layout(setup, self.plan.shape(setup)))

    def _report(self, wave: Wave, since: int, wave_seconds: float) -> None:
        new_steps = (wave.reached - since) * len(wave.members)
        self.steps_done += new_steps
        self.steps_timed += new_steps
        if not self.callbacks:
            return
        log, scores = wave.recent(since)
        episodes, returns = (totals(log)[name].sum(0) for name in ("episodes", "train_return"))
        for point in np.flatnonzero(episodes)[-2:]:
            self.recent[int(log.ends[0, point])] = episodes[point], returns[point]
        self.recent = dict(sorted(self.recent.items())[-2:])
        ended, total = np.sum([(0, 0), *self.recent.values()], 0)
        progress = Progress(  # it holds nothing of the wave, whose memory a callback would keep
            self.steps_done,
            self.steps_total,
            self.steps_timed / (self.seconds_timed + wave_seconds),
            total / ended if ended else np.nan,
            functools.partial(tables.curves, wave.members, log, scores, (since, wave.reached)),
            self.manifest["id"],
            functools.partial(_described, self.manifest),
            tuple(member.run for member in wave.members if wave.finished),
        )
        for callback in self.callbacks:
            callback(progress)

    def _save(self, number: int, wave: Wave, seconds: dict[str, float]) -> tuple[Snapshot, Tables]:
        """Copy a wave to the host. Any checkpoint is written while training goes on."""
        self._await_write()
        snapshot = wave.snapshot(whole=self.out is not None)
        steps = self.plan.options.steps
        result = tables.tabulate(wave.members, snapshot, steps)
        if self.out:
            facts, kept = {**seconds, "steps": steps}, self.manifest["experiment"]["steps"]
            self.writing = self.writer.submit(
                folder.save, self.out, number, snapshot, result, facts, kept
            )
        return snapshot, result

    def _await_write(self) -> None:
        if self.writing:
            self.writing.result()

    def _stop_if_asked(self) -> None:
        if self.stop_signal:
            self._await_write()
            raise (
                KeyboardInterrupt
                if self.stop_signal == signal.SIGINT
                else SystemExit(128 + self.stop_signal)
            )

    @contextlib.contextmanager
    def _deferred_signals(self) -> Iterator[None]:
        """Let a signal to stop wait for a checkpoint. A second one takes effect at once."""
        able = self.out and threading.current_thread() is threading.main_thread()
        handlers = {x: signal.getsignal(x) for x in signal.Signals if able and x.name in STOPS}
        handlers = {
            x: handler
            for x, handler in handlers.items()
            if handler == signal.SIG_DFL or (callable(handler) and x.name in STOPS[:2])
        }

        def restore() -> None:
            for number, handler in handlers.items():
                signal.signal(number, handler)

        def defer(number: int, frame: Any) -> None:
            self.stop_signal = number
            restore()
            if "SIGHUP" in [x.name for x in handlers]:  # a terminal and its shell each send one
                signal.signal(signal.SIGHUP, lambda *_: None)

        for number in handlers:
            signal.signal(number, defer)
        try:
            yield
        finally:
            restore()
        self._stop_if_asked()
