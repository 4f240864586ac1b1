"""What the contenders share: compiling, counting the work that was done, and timing.

A contender is a module with `prepare(work, steps, seeds)`, which compiles and returns a
`Prepared`, and with `NOTES`, which says by algorithm where its work differs from jaxrl's.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

PLAIN = "plain"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Counts(NamedTuple):
    """One seed's work, read from the state that training left."""

    parameters: int
    updates: int
    actor_updates: int | None = None  # where the actor is updated less often


Run = Callable[[], tuple[float, Counts]]  # trains every seed from scratch, in so many seconds


class Prepared(NamedTuple):
    compile_seconds: float
    run: Run  # in the plainest way, which for JAX is one `jit` of one `vmap`
    others: tuple[tuple[str, Run], ...] = ()  # by name, ways that may use the cores better


def adam_counts(state: Any) -> Counts:
    """The work recorded by every Adam optimizer within one seed's state."""

    def is_adam(node: Any) -> bool:
        return hasattr(node, "mu") and hasattr(node, "nu")

    adams = list(filter(is_adam, jax.tree.leaves(state, is_adam)))
    moments, counts = jax.tree.leaves([x.mu for x in adams]), [int(x.count) for x in adams]
    if not all(np.isfinite(x).all() for x in moments):
        raise FloatingPointError("training diverged")
    delayed = min(counts) if min(counts) < max(counts) else None
    return Counts(sum(x.size for x in moments), max(counts), delayed)


def vmapped(
    train: Callable[[jax.Array], Any],
    seeds: int,
    count: Callable[[Any], Counts] = adam_counts,
    threads: bool = True,
) -> Prepared:
    """`train(key)` under `jit` and `vmap`. On a CPU, also with a thread for each core."""
    keys, pool = jax.random.split(jax.random.key(0), seeds), ThreadPoolExecutor(CORES)

    def in_batches(width: int) -> tuple[Any, Run]:
        batches = list(keys.reshape(-1, width) if width > 1 else keys)
        program = pool.submit(
            jax.jit(jax.vmap(train) if width > 1 else train).lower(batches[0]).compile
        )

        def one(keys: jax.Array) -> Any:
            return jax.block_until_ready(program.result()(keys))

        def run() -> tuple[float, Counts]:
            began = time.perf_counter()
            state, *_ = pool.map(one, batches)
            seconds = time.perf_counter() - began
            return seconds, count(jax.tree.map(lambda x: x[0], state) if width > 1 else state)

        return program, run

    began = time.perf_counter()
    program, run = in_batches(seeds)
    size = program.result().memory_analysis()
    compile_seconds = time.perf_counter() - began
    needed = size.temp_size_in_bytes + size.output_size_in_bytes
    if needed > (jax.devices()[0].memory_stats() or {}).get("bytes_limit", np.inf):
        raise MemoryError(f"needs {needed / 2**30:,.0f} GiB of device memory")

    widths = {"a run in each thread": 1, "a vmap in each thread": seeds // CORES}
    is_shared = threads and jax.default_backend() == "cpu" and seeds > 1
    others = {k: in_batches(n) for k, n in widths.items() if is_shared and n and seeds % n == 0}
    for program, _ in others.values():
        program.result()
    return Prepared(compile_seconds, run, tuple((name, x[1]) for name, x in others.items()))


def measure(whole: Prepared, start: Prepared | None) -> dict[str, Any]:
    """Time each way to run, and the same way's `start`: a run that stops after its warm-up.

    A first run is discarded, and so is any way but the plain one that it shows to be far behind.
    """
    ways = {PLAIN: whole.run, **dict(whole.others)}
    starts = {PLAIN: start.run, **dict(start.others)} if start else {}
    first = {name: run() for name, run in ways.items()}
    best = min(seconds for seconds, _ in first.values())
    timings = {
        name: {"seconds": _repeated(run), "start_seconds": []}
        for name, run in ways.items()
        if name == PLAIN or first[name][0] < 1.25 * best
    }
    for name in timings.keys() & starts.keys():
        starts[name]()
        timings[name]["start_seconds"] = _repeated(starts[name])
    counts = first[PLAIN][1]._asdict()
    return {"compile_seconds": whole.compile_seconds, "timings": timings, **counts}


def _repeated(run: Run) -> list[float]:
    """Two runs' times, or up to five while they take under a second and a half in all."""
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < 5 and sum(seconds) < 1.5):
        seconds.append(run()[0])
    return seconds
