"""A wave of runs on the host, as a checkpoint holds it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.loops.carry import Carry
from jaxrl.loops.log import Log

Scores = dict[int, dict[str, np.ndarray]]  # by the step of the evaluation; a value for each run
BEST = "best"


class Member(NamedTuple):
    """One run of an experiment."""

    run: int
    seed: int
    setting: int  # an index into the plan's settings and setups


class Kept(NamedTuple):
    """Evaluated agents, by their step as text or as `BEST`, and what is known of the best."""

    agents: dict[str, Any]
    best: dict[
        str, np.ndarray
    ]  # `kept_step`, `chosen_by`, and in the end its scores on new episodes


class Snapshot(NamedTuple):
    """Arrays have a leading axis of runs, and keys are their raw data."""

    reached: int  # every run has taken this many steps
    carry: Carry
    log: Log
    scores: Scores
    kept: Kept


def is_key(x: Any) -> bool:
    """Whether an array, or its shape, holds typed random keys, which NumPy cannot."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def with_keys(like: Any, x: jax.Array) -> jax.Array:
    """`x`, as typed random keys again if `like` says that it held them."""
    return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x
