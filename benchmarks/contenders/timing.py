"""What the contenders share: compiling, counting the work that was done, and timing.

A contender is a module with `prepare(work, steps, seeds)`, which compiles and returns a
`Prepared`, and with `NOTES`, which says by algorithm where its work differs from jaxrl's.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Counts(NamedTuple):
    """One seed's work, read from the state that training left."""

    parameters: int
    updates: int
    actor_updates: int | None = None  # where the actor is updated less often


class Prepared(NamedTuple):
    compile_seconds: float
    run: Callable[[], tuple[float, Counts]]  # trains every seed from scratch, in so many seconds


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
    train: Callable[[jax.Array], Any], seeds: int, count: Callable[[Any], Counts] = adam_counts
) -> Prepared:
    """`train(key)` under `jit`, and under `vmap` too unless there is only one seed."""
    keys = jax.random.split(jax.random.key(0), seeds)
    if seeds > 1:
        train = jax.vmap(train)
    else:
        keys = keys[0]
    began = time.perf_counter()
    program = jax.jit(train).lower(keys).compile()
    compile_seconds = time.perf_counter() - began

    size = program.memory_analysis()
    needed = size.temp_size_in_bytes + size.output_size_in_bytes
    if needed > (jax.devices()[0].memory_stats() or {}).get("bytes_limit", np.inf):
        raise MemoryError(f"needs {needed / 2**30:,.0f} GiB of device memory")

    def run() -> tuple[float, Counts]:
        began = time.perf_counter()
        state = jax.block_until_ready(program(keys))
        seconds = time.perf_counter() - began
        if seeds > 1:
            state = jax.tree.map(lambda x: x[0], state)
        return seconds, count(state)

    return Prepared(compile_seconds, run)


def measure(prepared: Prepared) -> dict[str, Any]:
    """Discard one run, then time two, or up to five while they take under a second in all."""
    _, counts = prepared.run()
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < 5 and sum(seconds) < 1):
        seconds.append(prepared.run()[0])
    return {"compile_seconds": prepared.compile_seconds, "seconds": seconds, **counts._asdict()}
