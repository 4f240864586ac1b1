"""The little that the processes of a `jax.distributed` job must tell each other."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.errors import InputError, StorageError

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Every process's value. Only the job's own processes send these pickles; no file holds one."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def on_first(action: Callable[[], T]) -> T:
    """Have the first process act, and give all of them its result or its refusal."""
    outcome: Any = None
    if jax.process_index() == 0:
        try:
            outcome = action()
        except (InputError, StorageError) as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, InputError | StorageError):
        raise outcome
    return outcome
