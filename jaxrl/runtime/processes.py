"""The little that the processes of a `jax.distributed` job must tell each other."""

import itertools
import pickle
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import distributed  # JAX has no public way to its coordinator's store
from jax.experimental import multihost_utils

from jaxrl.errors import InputError

PIECE = 2**26  # bytes that a process sends at once
_meetings = itertools.count()


class _Failure(NamedTuple):
    error: BaseException


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Join a job. JAX finds out what is not given from SLURM, MPI or a TPU pod."""
    try:
        jax.distributed.initialize(coordinator, count, index)
    except ValueError as error:
        raise InputError(
            f"Cannot join a job: {error} Start it with srun or mpirun, or give --coordinator, "
            "--processes and --process-id."
        ) from error


def owner(wave: int) -> int:
    """The process that trains a wave."""
    return wave % jax.process_count()


def on_each[T](action: Callable[[], T]) -> list[T]:
    """Every process's result. An error in one is raised in all, so that none is left waiting."""
    if jax.process_count() == 1:
        return [action()]
    try:
        data = pickle.dumps(action())
    except BaseException as error:
        _gather(_pickled_failure(error))
        raise
    outcomes = _gather(data)
    for outcome in outcomes:
        if isinstance(outcome, _Failure):
            raise outcome.error
    return outcomes


def on_first(action: Callable[[], object]) -> None:
    """Have the first process act, while the others wait and share its errors."""
    on_each(action if jax.process_index() == 0 else lambda: None)


def _pickled_failure(error: BaseException) -> bytes:
    try:
        data = pickle.dumps(_Failure(error))
        pickle.loads(data)
    except Exception:  # it holds something that cannot travel
        told = "".join(traceback.format_exception(error))
        return pickle.dumps(_Failure(RuntimeError(f"Process {jax.process_index()} failed: {told}")))
    return data


def _gather(data: bytes) -> list[Any]:
    """Every process's value. Only the job's own processes send these pickles; no file holds one."""
    sizes = _meet(len(data))
    received = [bytearray() for _ in sizes]
    for start in range(0, max(sizes), PIECE):
        piece = data[start : start + PIECE].ljust(min(PIECE, max(sizes) - start))
        rows = multihost_utils.process_allgather(np.frombuffer(piece, np.uint8))
        for whole, row, size in zip(received, rows, sizes, strict=True):
            whole += row[: max(0, size - start)].tobytes()
    return [*map(pickle.loads, received)]


def _meet(size: int) -> list[int]:
    """Every process's `size`, however late it comes. A collective would give up waiting."""
    store: Any = distributed.global_state.client
    folder, pause = f"jaxrl/{next(_meetings)}/", 0.001
    store.key_value_set(f"{folder}{jax.process_index():09d}", str(size))
    while len(arrived := store.key_value_dir_get(folder)) < jax.process_count():
        time.sleep(pause := min(2 * pause, 0.5))
    return [int(value) for _, value in sorted(arrived)]
