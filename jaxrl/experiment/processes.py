"""The little that the processes of a `jax.distributed` job must tell each other."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.errors import InputError, StorageError

T = TypeVar("T")


def owner(wave: int) -> int:
    """The process that trains a wave."""
    return wave % jax.process_count()


def _gather(value: T) -> list[T]:
    """Every process's value. Only the job's own processes send these pickles; no file holds one."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def on_each(action: Callable[[], T]) -> list[T]:
    """Every process's result. An error in one is raised in all, so that none is left waiting."""
    outcome: Any
    try:
        outcome = action()
    except (InputError, StorageError) as error:
        outcome = error
    outcomes = _gather(outcome)
    for outcome in outcomes:
        if isinstance(outcome, InputError | StorageError):
            raise outcome
    return outcomes


def on_first(action: Callable[[], object]) -> None:
    """Have the first process act, while the others wait and share its errors."""
    on_each(action if jax.process_index() == 0 else lambda: None)
